"""The controller that keeps a service's replicas running, and replaces them in an update.

Each revision of a service is one internal job, whose tasks are its replicas. So they are queued, placed, drained and
adopted like any other task. The controller keeps replicas of the wanted revision, and an older one for each of those
that has not been ready yet. It routes new tasks to the ready ones, and stops any other once no task has its address.

A failed update is no special case: the fallback becomes the wanted revision again.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from batchctl import units
from batchctl.core.controllers import service_capacity
from batchctl.core.controllers.controller import Action, Cancel, Controller, Fail, Retire, Scale, Update
from batchctl.core.inputs.job_end import stop_job
from batchctl.core.model.decision import Alert, Recall
from batchctl.core.model.declared import ReplicaFailure, Service
from batchctl.core.model.events import ServiceEvent, ServiceEventType
from batchctl.core.model.records import Attempt, AttemptId, Failure, FailureKind, Job, JobKind
from batchctl.core.model.transitions import TaskState
from batchctl.core.state.live import earliest
from batchctl.core.state.services import LiveService
from batchctl.core.state.state import Changes, State

_FIRST_BACKOFF, _MOST_DOUBLINGS = 0.25, 8  # up to about a minute
_STABLE_AFTER = 60.0  # A replica that fails after it has been ready for this long was not part of a crash loop.
_CRASHES_ALLOWED_IN_A_PIPELINE = 4  # for each replica. A pipeline must end, so its jobs do not wait for ever.
# How long a new replica waits for other jobs' tasks to end, before it takes the place of an old one that no task uses.
_WAIT_FOR_CAPACITY = 10.0
_KEPT_FOR_A_RETRY = 7 * 24 * 3600.0


class Observed(Struct, frozen=True):
    jobs: Mapping[int, Job]  # the jobs of its revisions, by id
    replicas: Sequence[Attempt]
    changes: Changes
    in_use: Collection[str]  # the addresses that tasks have
    unconfirmed: Collection[AttemptId]  # the replicas on which no engine has reported since a restart
    draining: Collection[str]  # nodes
    active_jobs: Collection[int]  # the jobs that need it, and run tasks or would start some
    must_sleep: bool  # Other services leave no capacity for it and its job.
    has_members: bool  # Its pipeline has unfinished jobs.
    has_failed_member: bool
    lacks_capacity: bool  # One more replica fits only if older ones go.
    lacks_capacity_now: bool  # One more replica fits only if older ones go, or if other jobs' tasks end.
    may_start: bool


class _Plan(NamedTuple):
    kept: list[Attempt]
    wanted: dict[int, int]  # by job: up to how many replicas it should start


class _History:
    """The events and alerts of one call of `reconcile`."""

    def __init__(self, now: float) -> None:
        self._now = now
        self._events: list[ServiceEvent] = []
        self._alerts: list[Alert] = []

    def add(self, service: Service, kind: ServiceEventType, message: str, failure: Failure | None = None) -> None:
        self._events.append(ServiceEvent.about(service, kind, message, self._now, failure))

    def alert(self, service: Service, job: Job, message: str, replica: AttemptId | None) -> None:
        if notify := job.policy.notify:
            self._alerts.append(Alert("service", service.name, service.user, notify, message, replica, service.os_user))

    def update(self, service: Service) -> Update:
        return Update(service, self._events, self._alerts)


def observe(state: State, now: float, may_start: bool) -> Iterator[tuple[Service, Observed]]:
    changed = state.take_changes(JobKind.SERVICE)
    touched, state.services.changed = state.services.changed, {}
    for service in list(state.services):
        state.update_index()  # What was done for the last service may have ended jobs that need this one too.
        record = service.record
        deadline = _deadline(record)
        is_due = deadline is not None and deadline <= now
        # Whether an update fits, or a job that waits for this service, changes with other jobs and services too.
        may_lack_capacity = record.fallback or (service.active and not service.tasks)
        if record.name in changed or record.name in touched or is_due or may_lack_capacity:
            yield record, _observed(state, service, changed.get(record.name) or Changes(), may_start)


def reconcile(desired: Service, observed: Observed, now: float) -> list[Action]:
    history = _History(now)
    service = _after_failures(desired, observed, history, now)
    if service.pipeline_id:
        service = _with_pipeline(service, observed, now)
        if service.ended_at and not desired.ended_at:
            history.add(service, ServiceEventType.ENDED, "ended with its pipeline")
        if service.ended_at and (not service.has_failed_job or service.ended_at + _KEPT_FOR_A_RETRY <= now):
            return [history.update(service), RemoveService(service.name)]
    if abandoned := _abandoned_jobs(service, observed):
        return [history.update(replace(_without_backoff(service), is_asleep=True)), *abandoned]

    service = _sleep_or_wake(service, observed, now)
    if service.is_asleep and not desired.is_asleep:
        why = f"idle for {units.duration(service.idle_timeout or 0)}"
        if observed.must_sleep:
            why = "frees capacity for other services"
        history.add(service, ServiceEventType.SLEPT, why)
    elif desired.is_asleep and not service.is_asleep:
        history.add(service, ServiceEventType.WOKEN, "woken by a job")

    service = _with_displaced(service, observed, now)
    plan = _plan(service, observed)
    service = _with_readiness(service, plan.kept, history)
    unused = _unused_jobs(service, observed)
    service = replace(service, retired=tuple(old for old in service.retired if old.job_id not in unused))

    actions: list[Action] = [history.update(service)] if service != desired else []
    actions += _carry_out(service, plan, observed)
    actions += [Cancel(job_id) for job_id in unused]
    return actions


def next_deadline(state: State) -> float | None:
    return earliest(_deadline(service.record) for service in state.services)


CONTROLLER = Controller(observe, reconcile, next_deadline, has_changes=lambda state: state.has_changed_services)


class Route(Struct, frozen=True):
    """Gives new tasks only these addresses of the service, and recalls the unstarted tasks that have another."""

    service: str
    addresses: Sequence[str]
    retiring: Sequence[AttemptId]

    def apply(self, state: State, now: float) -> None:
        service = state.services.named(self.service)
        if bool(service.addresses) != bool(self.addresses):  # Its jobs join or leave the queue.
            for job_id in service.active:
                if live := state.live.get(job_id):
                    state.mark_changed(live)
        dropped = set(service.addresses).difference(self.addresses)
        service.addresses = self.addresses
        service.retiring = self.retiring
        if not dropped:
            return
        for attempt_id, address in service.tasks.items():
            live = state.live[attempt_id.job_id]
            has_started = live.on_nodes[attempt_id.task_index].started_at
            if address in dropped and not has_started and not live.job.policy.is_gang:
                state.decision.orders.append(Recall(attempt_id))


class RemoveService(Struct, frozen=True):
    name: str

    def apply(self, state: State, now: float) -> None:
        service = state.declared(Service)[self.name]
        state.remove_declared(service)
        for revision in service.revisions:
            stop_job(state, state.live[revision.job_id], None, now)


def _observed(state: State, service: LiveService, changes: Changes, may_start: bool) -> Observed:
    revision_jobs = [state.live[revision.job_id] for revision in service.record.revisions]
    has_failed_member, service.has_failed_member = service.has_failed_member, False
    return Observed(
        jobs={live.job.id: live.job for live in revision_jobs},
        replicas=[replica for live in revision_jobs for replica in live.on_nodes.values()],
        changes=changes,
        in_use=service.load,
        unconfirmed={live.on_nodes[index].id for live in revision_jobs for index in live.unconfirmed},
        draining=state.drains,
        active_jobs=service.active,
        must_sleep=service_capacity.must_sleep(state, service),
        has_members=bool(service.members),
        has_failed_member=has_failed_member,
        lacks_capacity=service_capacity.lacks_capacity(state, service.record, state.ledger.reservable),
        lacks_capacity_now=service_capacity.lacks_capacity(state, service.record, state.ledger.free),
        may_start=may_start,
    )


def _deadline(service: Service) -> float | None:
    if service.ended_at:
        return service.ended_at + _KEPT_FOR_A_RETRY
    deadlines = [service.backoff_until]
    if service.idle_since:
        deadlines.append(service.idle_since + (service.idle_timeout or 0))
    if service.blocked_since:
        deadlines.append(service.blocked_since + _WAIT_FOR_CAPACITY)
    return earliest(deadlines)


def _after_failures(service: Service, observed: Observed, history: _History, now: float) -> Service:
    """Gives up an update whose replica has failed, and backs off after the failure of any other replica."""
    for failed, ready_for in _failures(service, observed.changes, now):
        job = observed.jobs[failed.revision.job_id]
        if service.fallback and failed.revision == service.revision and failed.failure.kind is not FailureKind.LOST:
            service = _rolled_back(service, failed)
            message = f"the update to revision {failed.revision.number} is given up, as {failed}"
            history.add(service, ServiceEventType.UPDATE_FAILED, message, failed.failure)
            history.alert(service, job, message, failed.attempt_id)
        elif failed.revision not in service.retired:
            service = _backed_off(service, failed, ready_for, now)
            history.add(service, ServiceEventType.REPLICA_FAILED, str(failed), failed.failure)
            if service.crashes == 1:
                history.alert(service, job, str(failed), failed.attempt_id)
    if service.backoff_until and service.backoff_until <= now:
        return replace(service, backoff_until=None)
    return service


def _failures(service: Service, changes: Changes, now: float) -> Iterator[tuple[ReplicaFailure, float]]:
    """The new failures of replicas, each with how long its replica had been ready. A drain does not count as one."""
    revisions = {revision.job_id: revision for revision in service.revisions}
    for replica in changes.ended:
        revision = revisions.get(replica.id.job_id)
        if not service.is_up or revision is None or replica.state is not TaskState.FAILED:
            continue
        if replica.failure and replica.failure.kind is not FailureKind.DRAINED:
            ended_at = replica.ended_at or now
            ready_for = ended_at - (replica.set_up_at or ended_at)
            yield ReplicaFailure(revision, replica.id, replica.failure, ended_at), ready_for
    if changes.start_failure:
        yield ReplicaFailure(service.revision, None, changes.start_failure, now), 0


def _rolled_back(service: Service, failed: ReplicaFailure) -> Service:
    assert service.fallback
    retired = (*service.retired, service.revision)
    return replace(
        service, revision=service.fallback, fallback=None, retired=retired, displaced=0, failed_update=failed
    )


def _backed_off(service: Service, failed: ReplicaFailure, ready_for: float, now: float) -> Service:
    earlier = 0 if ready_for >= _STABLE_AFTER else service.crashes
    backoff = _FIRST_BACKOFF * 2.0 ** min(earlier // max(service.size, 1), _MOST_DOUBLINGS)
    restarts = service.restarts + 1
    return replace(service, crashes=earlier + 1, restarts=restarts, backoff_until=now + backoff, last_failure=failed)


def _without_backoff(service: Service) -> Service:
    return replace(service, crashes=0, backoff_until=None, idle_since=None)


def _with_pipeline(service: Service, observed: Observed, now: float) -> Service:
    """Ends the service with its pipeline's last job, and revives it if the pipeline is retried."""
    if service.ended_at and observed.has_members:
        service = replace(_without_backoff(service), ended_at=None, has_failed_job=False)
    if observed.has_failed_member:
        service = replace(service, has_failed_job=True)
    if not observed.has_members:
        service = replace(_without_backoff(service), ended_at=service.ended_at or now)
    return service


def _abandoned_jobs(service: Service, observed: Observed) -> list[Fail]:
    """Fails the jobs that wait for a pipeline's service, once its replicas have crashed too often."""
    is_hopeless = service.crashes >= _CRASHES_ALLOWED_IN_A_PIPELINE * max(service.size, 1)
    if not (service.pipeline_id and is_hopeless and service.last_failure) or service.is_serving:
        return []
    cause = service.last_failure.failure.message
    message = f"{service.crashes} replicas in a row of its service, {service.name}, failed. The last one: {cause}"
    return [Fail(job_id, Failure(FailureKind.CRASH_LOOP, message)) for job_id in observed.active_jobs]


def _sleep_or_wake(service: Service, observed: Observed, now: float) -> Service:
    if not observed.may_start or service.ended_at:
        return replace(service, idle_since=None)
    if observed.active_jobs:
        return replace(service, is_asleep=observed.must_sleep, idle_since=None)
    # A model that is still loading is not idle yet. One that never gets ready must give its GPU back all the same.
    is_starting = service.size and not (service.is_serving or service.crashes)
    if service.idle_timeout is None or service.is_asleep or service.fallback or is_starting:
        return replace(service, idle_since=None)
    idle_since = service.idle_since or now
    if idle_since + service.idle_timeout <= now:
        return replace(_without_backoff(service), is_asleep=True)
    return replace(service, idle_since=idle_since)


def _with_displaced(service: Service, observed: Observed, now: float) -> Service:
    """Gives up one more old replica, if the next new one would otherwise not start."""
    plan = _plan(service, observed)
    job_id = service.revision.job_id
    old = sum(replica.id.job_id != job_id for replica in plan.kept)
    if not old and not service.fallback:
        return replace(service, blocked_since=None, displaced=0)
    is_any_leaving = len(plan.kept) < len(observed.replicas)
    has_enough_new = len(plan.kept) - old >= plan.wanted[job_id]
    if not old or is_any_leaving or has_enough_new:
        return replace(service, blocked_since=None)

    blocked_since = None
    if observed.lacks_capacity_now and not observed.in_use:
        blocked_since = service.blocked_since or now
    if observed.lacks_capacity or (blocked_since and blocked_since + _WAIT_FOR_CAPACITY <= now):
        return replace(service, blocked_since=None, displaced=service.size - old + 1)
    return replace(service, blocked_since=blocked_since)


def _plan(service: Service, observed: Observed) -> _Plan:
    """Which replicas stay, and how many each revision should have. An update adds one new replica at a time."""
    size = service.size if service.is_up else 0
    revision, fallback = service.revision, service.fallback
    usable = [
        replica
        for replica in observed.replicas
        if replica.stopped_at is None and replica.slot and replica.slot.node not in observed.draining
    ]
    usable.sort(key=lambda replica: (not replica.is_ready, replica.address not in observed.in_use, replica.id))
    new = [replica for replica in usable if replica.id.job_id == revision.job_id][:size]
    passed = sum(replica.set_up_at is not None for replica in new)

    # Two revisions cannot listen on one port, so there the old replicas go first.
    same_port = {other.job_id for other in service.revisions[1:] if other.port and other.port == revision.port}
    most_old = max(size - max(passed, service.displaced), 0)
    old = [
        replica
        for replica in usable
        if replica.id.job_id not in (revision.job_id, *same_port)
        and (replica.set_up_at is not None or (fallback and replica.id.job_id == fallback.job_id))
    ][:most_old]

    wanted = dict.fromkeys(observed.jobs, 0)
    if not any(replica.id.job_id in same_port for replica in observed.replicas):
        wanted[revision.job_id] = min(size, max(passed + 1, size - len(old))) if fallback else size
    if fallback and fallback.job_id not in same_port:
        wanted[fallback.job_id] = most_old - sum(replica.id.job_id != fallback.job_id for replica in old)
    if service.backoff_until:  # An update is often the cure for a crash loop, so it does not wait.
        wanted[(fallback or revision).job_id] = 0
    return _Plan(new + old, wanted)


def _with_readiness(service: Service, kept: Sequence[Attempt], history: _History) -> Service:
    """Records that the service is ready, and ends an update once every new replica has passed its probe."""
    passed = [replica for replica in kept if replica.set_up_at is not None]
    if passed and not service.is_serving:
        history.add(service, ServiceEventType.READY, f"ready at {passed[0].address}")
    service = replace(service, is_serving=bool(passed))
    new = sum(replica.id.job_id == service.revision.job_id for replica in passed)
    if service.fallback and (new >= service.size or service.ended_at):
        retired = (*service.retired, service.fallback)
        service = replace(_without_backoff(service), fallback=None, retired=retired, last_failure=None, restarts=0)
        history.add(service, ServiceEventType.UPDATED, f"updated to revision {service.revision.number}")
    return service


def _unused_jobs(service: Service, observed: Observed) -> list[int]:
    """The jobs of retired revisions that can go. One that a failure points to stays, as its logs would go with it."""
    used = {replica.id.job_id for replica in observed.replicas}
    used |= {failed.revision.job_id for failed in (service.last_failure, service.failed_update) if failed}
    return [revision.job_id for revision in service.retired if revision.job_id not in used]


def _carry_out(service: Service, plan: _Plan, observed: Observed) -> Iterator[Action]:
    kept_ids = {replica.id for replica in plan.kept}
    retiring = [replica for replica in observed.replicas if replica.id not in kept_ids]
    ready = [replica for replica in plan.kept if replica.is_ready and replica.id not in observed.unconfirmed]
    addresses = sorted(replica.address for replica in ready if replica.address)
    yield Route(service.name, addresses, [replica.id for replica in retiring])

    for replica in retiring:
        if replica.stopped_at is None and replica.address not in observed.in_use:
            yield Retire(replica)

    placed = Counter(replica.id.job_id for replica in observed.replicas)
    kept = Counter(replica.id.job_id for replica in plan.kept)
    for job_id, job in observed.jobs.items():
        missing = max(plan.wanted[job_id] - kept[job_id], 0)
        if placed[job_id] + missing != job.replicas:
            yield Scale(job_id, placed[job_id] + missing)
