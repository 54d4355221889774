"""What users do to services, and what they see of one."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import StrEnum, auto
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from batchctl import units
from batchctl.core.controllers.controller import Retire
from batchctl.core.controllers.services import RemoveService
from batchctl.core.inputs import needed_services
from batchctl.core.inputs.job_end import stop_job
from batchctl.core.inputs.submit import add_replicated
from batchctl.core.model.declared import Footprint, NewService, Revision, Service
from batchctl.core.model.events import ServiceEvent, ServiceEventType
from batchctl.core.model.principal import Principal
from batchctl.core.model.records import Attempt, Failure, FailureKind, Job, JobKind
from batchctl.core.scheduler.wait_reasons import WaitReason, reason_of_service
from batchctl.core.state.services import LiveService, qualified
from batchctl.core.state.state import State
from batchctl.errors import AlreadyExists, Exhausted, Invalid, NotFound, WrongState, quoted, with_field
from batchctl.spec import checks, limits
from batchctl.spec.spec import Policy, ServiceRules, Submission


def on_create(state: State, new: NewService, now: float) -> None:
    if state.services.get(name := new.rules.name):
        remedy = f"Change it with `batchctl service update {name}`, or choose another name."
        raise AlreadyExists(f"there is a service {name} already. {remedy}", field="name")
    _check_count(state, 1)
    _check_new(state, new)
    _add(state, new, now)


def add_to_pipeline(
    state: State, services: Sequence[NewService], jobs: Sequence[Policy], pipeline_id: int, now: float
) -> None:
    """Creates a pipeline's services, which have passed `check_for_pipeline`.

    A service that jobs need sleeps until the first of them is ready to start, since it may serve what an earlier job
    makes.
    """
    if not services:
        return
    footprints = [new.footprint for new in services]
    # A job that does not fit beside all the services would wait for them, and they for the pipeline's end.
    is_crowded = not all(needed_services.fits_beside(state, footprints[0].user, job, footprints) for job in jobs)
    for new in services:
        is_needed = any(new.rules.name in job.needs for job in jobs)
        rules = replace(new.rules, idle_timeout=0.0) if is_needed and is_crowded else new.rules
        _add(state, NewService(rules, new.submission), now, pipeline_id, is_asleep=is_needed)


def check_for_pipeline(state: State, services: Sequence[NewService], jobs: Sequence[Policy]) -> None:
    """Refuses a pipeline's services if they cannot be created. `submit.check` checks the jobs that need them."""
    _check_count(state, len(services))
    names = [new.rules.name for new in services]
    for index, new in enumerate(services):
        with about_service(index):
            if new.rules.name in names[:index]:
                raise Invalid("name", f"another service is named {quoted(new.rules.name)} too. Rename one.")
            _check_new(state, new)
    # A service that no job needs runs until the pipeline ends.
    always_up = [new.footprint for new in services if not any(new.rules.name in job.needs for job in jobs)]
    if always_up and not all(needed_services.fits_beside(state, always_up[0].user, job, always_up) for job in jobs):
        raise needed_services.too_large(
            f"services[{names.index(always_up[0].name)}]", "a job of the pipeline", always_up
        )


@contextmanager
def about_service(index: int) -> Iterator[None]:
    """Adds the service's index among those of a pipeline to the field of an error."""
    try:
        yield
    except (Invalid, NotFound) as error:
        raise with_field(error, f"services[{index}].{error.field}") from None


def on_update(state: State, name: str, new: NewService, based_on: int, by: Principal, now: float) -> int:
    """Starts an update, and returns the new revision's number.

    `based_on` is the job of the revision from which the caller derived the new one.
    """
    service = _changeable(state, name, by)
    if service.revision.job_id != based_on:
        raise WrongState(f"{service.title} has just been changed. Look at it, and try again.", field="name")
    state.limits.check(new.submission)
    _check_change(state, name, new.footprint._replace(name=name))
    revision = _new_revision(state, name, service.last_revision + 1, new.submission, now)
    # An update that is under way is dropped, so that a failure of this one still leads back to what has worked.
    retired = (*service.retired, service.revision) if service.fallback else service.retired
    service = replace(
        service,
        size=new.rules.replicas,
        idle_timeout=new.rules.idle_timeout,
        revision=revision,
        last_revision=revision.number,
        fallback=service.fallback or service.revision,
        retired=retired,
        failed_update=None,
        displaced=0,
        is_asleep=False,
    )
    _declare(state, service, ServiceEventType.UPDATING, f"updating to revision {revision.number}", now)
    return revision.number


def on_scale(state: State, name: str, size: int, by: Principal, now: float) -> None:
    on_set_rules(state, replace(rules_of(state.services.named(name).record), replicas=size), by, now)


def on_set_rules(state: State, rules: ServiceRules, by: Principal, now: float) -> None:
    """Sets the size and the idle timeout. It also wakes a service that sleeps, and ends a back-off."""
    checks.check_range("replicas", rules.replicas, 0, limits.REPLICAS)
    service = _changeable(state, rules.name, by)
    if rules.replicas > service.size:
        _check_change(state, service.name, needed_services.footprint_of(state, service)._replace(size=rules.replicas))
    service = replace(service, size=rules.replicas, idle_timeout=rules.idle_timeout)
    service = replace(service, is_asleep=False, idle_since=None, backoff_until=None)
    _declare(state, service, ServiceEventType.SCALED, f"scaled to {units.count(rules.replicas, 'replica')}", now)


def on_remove(state: State, name: str, by: Principal, now: float) -> list[int]:
    """Returns the jobs of its revisions, which are deleted once their replicas have ended."""
    service = _changeable(state, name, by)
    failure = Failure(FailureKind.SERVICE_DELETED, f"its service, {service.name}, was removed")
    for job_id in state.jobs_needing(service.name):
        stop_job(state, state.live[job_id], failure, now)
    state.decision.events.append(ServiceEvent.about(service, ServiceEventType.REMOVED, "removed", now, by=state.by))
    RemoveService(service.name).apply(state, now)
    return [revision.job_id for revision in service.revisions]


def on_stop_replicas(state: State, now: float) -> list[int]:
    """Stops all replicas for a shutdown, and returns their jobs. The next server starts new replicas."""
    jobs = [live for live in state.live.values() if live.job.kind is JobKind.SERVICE]
    for replica in [replica for live in jobs for replica in live.on_nodes.values()]:
        Retire(replica).apply(state, now)
    return [live.job.id for live in jobs]


def on_sleep_all(state: State, why: str, now: float) -> None:
    for service in [live.record for live in state.services if live.record.is_up]:
        _declare(state, replace(service, is_asleep=True, idle_since=None), ServiceEventType.SLEPT, why, now)


def rules_of(service: Service) -> ServiceRules:
    return ServiceRules(service.name, service.size, service.idle_timeout)


def _add(state: State, new: NewService, now: float, pipeline_id: int | None = None, is_asleep: bool = False) -> None:
    ended = [service for service in state.declared(Service).values() if service.ended_at]
    if len(ended) >= limits.SERVICES:  # These are kept only in case their pipelines are retried.
        oldest = min(ended, key=lambda service: service.ended_at or 0)
        RemoveService(oldest.name).apply(state, now)
    name = qualified(new.rules.name, pipeline_id)
    service = Service(
        name=name,
        user=new.submission.user,
        os_user=new.submission.os_user,
        created_at=now,
        size=new.rules.replicas,
        idle_timeout=new.rules.idle_timeout,
        revision=_new_revision(state, name, 1, new.submission, now),
        pipeline_id=pipeline_id,
        is_asleep=is_asleep,
    )
    _declare(state, service, ServiceEventType.CREATED, "created", now)


def _new_revision(state: State, name: str, number: int, submission: Submission, now: float) -> Revision:
    assert submission.spec.probe
    job_id = add_replicated(state, JobKind.SERVICE, name, submission, now)
    return Revision(number, job_id, submission.spec.probe.port)


def _check_new(state: State, new: NewService) -> None:
    state.limits.check(new.submission)
    _check_fits(state, new.footprint)


def _check_fits(state: State, service: Footprint) -> None:
    state.limits.check_fits(service.user, service.policy.shape, service.size, "the service")
    all_at_once = replace(service.policy, is_gang=True, task_count=max(service.size, 1))
    if not (refusal := state.ledger.refusal(all_at_once, are_nodes_fixed=state.cluster.is_fixed, noun="replicas")):
        return
    if refusal.field != "gang":
        raise Invalid(refusal.field, f"the service {refusal.need}. {refusal.remedy}", mentions=refusal.mentions)
    if service.policy.max_per_node == 1:
        remedy = "A node holds only one, as with a fixed `port`. Leave that out, and listen on $BATCH_PORT."
    else:
        remedy = "Have fewer, or ask for less for each, as with `cpus`."
    raise Invalid("replicas", f"the service {refusal.need}. {remedy}", mentions=["cpus", "port"])


def _check_count(state: State, more: int) -> None:
    if more and sum(live.record.ended_at is None for live in state.services) + more > limits.SERVICES:
        raise Exhausted(f"a server has at most {limits.SERVICES} services. Remove some with `batchctl service rm`.")


def _check_change(state: State, name: str, changed: Footprint) -> None:
    """Refuses a change after which the service would not fit, or a job that needs it would not fit beside it."""
    _check_fits(state, changed)
    service = state.services.named(name)
    by_policy = {state.live[job_id].job.policy: state.live[job_id] for job_id in state.jobs_needing(name)}
    for live in by_policy.values():
        beside = [
            changed if needed is service else needed_services.footprint_of(state, needed.record)
            for needed in live.services
        ]
        if not needed_services.fits_beside(state, live.job.user, live.job.policy, beside):
            raise needed_services.too_large("replicas", f"{live.job.title}, which needs it,", beside)


def _changeable(state: State, name: str, by: Principal) -> Service:
    service = state.services.named(name).record
    by.check_may_change(service, service.title)
    return service


def _declare(state: State, service: Service, event: ServiceEventType, message: str, now: float) -> None:
    state.put_declared(service)
    state.decision.events.append(ServiceEvent.about(service, event, message, now, by=state.by))


# What users see


class ServiceState(StrEnum):
    STARTING = auto()
    READY = auto()
    FAILING = auto()
    ASLEEP = auto()
    STOPPED = auto()
    ENDED = auto()


class ReplicaView(NamedTuple):
    revision: int
    attempt: Attempt
    is_ready: bool
    is_retiring: bool
    tasks: int


class ServiceView(Struct, frozen=True):
    record: Service
    jobs: Mapping[int, Job]  # by revision
    state: ServiceState
    wait_reason: WaitReason | None
    replicas: list[ReplicaView]
    needed_by: list[int]

    @property
    def job(self) -> Job:
        return self.jobs[self.record.revision.number]

    @property
    def stops_old_first(self) -> bool:
        """Whether an update has to stop old replicas before new ones are ready, for their capacity or their port."""
        service = self.record
        if service.fallback is None:
            return False
        has_same_port = service.revision.port > 0 and service.revision.port == service.fallback.port
        return service.displaced > 0 or has_same_port


def view_of(state: State, name: str, now: float) -> ServiceView:
    live = state.services.named(name)
    service = live.record
    jobs = {revision.number: state.live[revision.job_id] for revision in service.revisions}
    replicas = [
        ReplicaView(
            number,
            replica,
            is_ready=replica.address in live.addresses,
            is_retiring=replica.id in live.retiring,
            tasks=live.load[replica.address or ""],
        )
        for number, job in sorted(jobs.items())
        for _, replica in sorted(job.on_nodes.items())
    ]
    is_short = service.is_up and (service.fallback or len(live.addresses) < service.size)
    reason = reason_of_service(state, service, now) if is_short else None
    records = {number: job.job for number, job in jobs.items()}
    return ServiceView(service, records, _state_of(live), reason, replicas, list(live.jobs))


def _state_of(live: LiveService) -> ServiceState:
    service = live.record
    if service.ended_at:
        return ServiceState.ENDED
    if not service.size:
        return ServiceState.STOPPED
    if service.is_asleep:
        return ServiceState.ASLEEP
    if live.addresses:
        return ServiceState.READY
    return ServiceState.FAILING if service.crashes and not service.is_serving else ServiceState.STARTING


def listed(state: State) -> list[str]:
    """The names of the services, without those that have ended with their pipeline."""
    return sorted(live.record.name for live in state.services if live.record.ended_at is None)
