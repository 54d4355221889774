"""Pools: what users do to them, and the controller that keeps their workers running.

A pool's workers are the replicas of one internal job. So they are queued, placed, drained and adopted like any other
task. The controller sets how many there are, and offers the free ones to the jobs that wait for the pool.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import StrEnum, auto

from msgspec import Struct
from msgspec.structs import replace

from batchctl import units
from batchctl.core.controllers.controller import Action, Controller, Retire, Scale, Update
from batchctl.core.inputs.job_end import stop_job
from batchctl.core.inputs.submit import add_replicated
from batchctl.core.model.declared import Pool
from batchctl.core.model.events import PoolEvent, PoolEventType
from batchctl.core.model.principal import Principal
from batchctl.core.model.records import Attempt, AttemptId, Failure, FailureKind, Job, JobKind
from batchctl.core.model.transitions import TaskState
from batchctl.core.scheduler.dispatch import dispatch_to_workers
from batchctl.core.scheduler.wait_reasons import WaitKind, WaitReason, wait_reason
from batchctl.core.state.live import LiveSlot, earliest
from batchctl.core.state.state import Changes, State
from batchctl.errors import AlreadyExists, Exhausted, Invalid
from batchctl.spec import checks, limits
from batchctl.spec.spec import JobSpec, Policy, PoolRules, Submission

# Beyond one for each worker, as a single cause may crash all of them at once.
_EXTRA_CRASHES_ALLOWED = 3
# Before a worker that never got ready, or was lost, is replaced. It doubles, since neither need stop the pool.
_FIRST_BACKOFF, _MOST_DOUBLINGS = 0.02, 10
_STABLE_AFTER = 60.0  # A worker that is lost later than this after its start was not part of a crash loop.
_CRASHES = (FailureKind.EXIT_CODE, FailureKind.SIGNAL, FailureKind.MEMORY_LIMIT, FailureKind.PROTOCOL)


class Observed(Struct, frozen=True):
    job: Job  # the job whose tasks are the workers
    workers: Sequence[Attempt]
    changes: Changes
    busy: Mapping[AttemptId, LiveSlot]  # the workers that have tasks
    unconfirmed: Collection[int]  # the workers on which no engine has reported since a restart
    draining: Collection[str]  # nodes
    has_waiting_tasks: bool
    may_start: bool


def observe(state: State, now: float, may_start: bool) -> Iterator[tuple[Pool, Observed]]:
    changed = state.take_changes(JobKind.POOL)
    for name, pool in state.pools.items():
        deadline = _deadline(pool)
        if name in changed or (deadline and deadline <= now):
            live = state.live[pool.job_id]
            observed = Observed(
                job=live.job,
                workers=list(live.on_nodes.values()),
                changes=changed.get(name) or Changes(),
                busy=state.slots.by_worker,
                unconfirmed=live.unconfirmed,
                draining=state.drains,
                has_waiting_tasks=state.index.queue_of(name).first() is not None,
                may_start=may_start,
            )
            yield pool, observed


def reconcile(desired: Pool, observed: Observed, now: float) -> list[Action]:
    pool = desired
    for attempt in observed.changes.ended:
        if attempt.id.job_id == pool.job_id:
            pool = _after_worker(pool, attempt, observed, now)
        else:
            pool = _after_task(pool, attempt)
    if observed.changes.start_failure and pool.is_up:
        pool = replace(pool, failure=observed.changes.start_failure)
    if pool.backoff_until and pool.backoff_until <= now:
        pool = replace(pool, backoff_until=None)
    pool = _sleep_or_wake(pool, observed, now)

    size = pool.size if pool.is_up else 0
    kept, surplus = _split_off_surplus(observed, size)
    if pool.failed_starts and sum(worker.is_ready for worker in kept) == pool.size:
        pool = replace(pool, failed_starts=0, last_crash=None)

    actions: list[Action] = [Retire(worker) for worker in surplus]
    if pool != desired:
        actions.append(Update(pool, _events_between(desired, pool, observed.job, now)))
    if pool.failure and not desired.failure:
        message = f"its pool, {pool.name}, has stopped, as {pool.failure.message}"
        actions.append(FailJobsOfPool(pool.name, replace(pool.failure, message=message)))
    replicas = min(size, len(observed.workers)) if pool.backoff_until else size
    if replicas != observed.job.replicas:
        actions.append(Scale(pool.job_id, replicas))
    if observed.has_waiting_tasks and observed.may_start:
        idle = [worker for worker in kept if worker.id not in observed.busy and worker.is_ready]
        confirmed = [worker for worker in idle if worker.id.task_index not in observed.unconfirmed]
        actions.append(OfferWorkers(pool.name, confirmed))
    return actions


def next_deadline(state: State) -> float | None:
    return earliest(_deadline(pool) for pool in state.pools.values())


CONTROLLER = Controller(observe, reconcile, next_deadline)


class OfferWorkers(Struct, frozen=True):
    """Lets the scheduler put the tasks that wait for the pool into these workers."""

    pool: str
    workers: Sequence[Attempt]

    def apply(self, state: State, now: float) -> None:
        dispatch_to_workers(state, self.pool, self.workers, now)


class FailJobsOfPool(Struct, frozen=True):
    pool: str
    failure: Failure

    def apply(self, state: State, now: float) -> None:
        for live in list(state.live.values()):
            if live.job.policy.pool == self.pool:
                stop_job(state, live, self.failure, now)


def _deadline(pool: Pool) -> float | None:
    if pool.idle_since is None:
        return pool.backoff_until
    return earliest((pool.idle_since + (pool.rules.idle_timeout or 0), pool.backoff_until))


def _after_worker(pool: Pool, worker: Attempt, observed: Observed, now: float) -> Pool:
    """Counts a worker that has crashed or was lost. The pool then backs off, or stops if it is in a crash loop."""
    failure = worker.failure
    if failure is None or worker.state is not TaskState.FAILED or not pool.is_up:
        return pool
    if failure.kind is FailureKind.LOST:
        losses = pool.losses + 1 if now - (worker.assigned_at or now) < _STABLE_AFTER else 0
        return replace(pool, losses=losses, last_crash=failure, backoff_until=now + _backoff(pool, losses))
    # A crash during a task is that task's failure. On a cluster, the worker's end can be reported before the task's.
    slot = observed.busy.get(worker.id)
    if failure.kind is FailureKind.DRAINED or (slot and slot.first.state is TaskState.RUNNING):
        return pool
    pool = replace(pool, crashes=pool.crashes + 1, last_crash=failure)
    if pool.crashes > pool.size + _EXTRA_CRASHES_ALLOWED:
        message = f"{units.count(pool.crashes, 'worker')} in a row crashed. The last one: {failure.message}"
        return replace(pool, failure=Failure(FailureKind.CRASH_LOOP, message))
    if worker.set_up_at is None:
        failed_starts = pool.failed_starts + 1
        return replace(pool, failed_starts=failed_starts, backoff_until=now + _backoff(pool, failed_starts))
    return pool


def _after_task(pool: Pool, task: Attempt) -> Pool:
    """Resets the counts of a crash loop, if the task's end shows that a worker got as far as taking it."""
    if not pool.crashes and not pool.losses:
        return pool
    kind = task.failure.kind if task.failure else None
    if task.state is TaskState.SUCCEEDED or kind is FailureKind.WORKER_REPORTED:
        return replace(pool, crashes=0, losses=0)
    return replace(pool, crashes=0) if kind in _CRASHES else pool


def _backoff(pool: Pool, failures: int) -> float:
    return _FIRST_BACKOFF * 2.0 ** min(failures // pool.size, _MOST_DOUBLINGS)


def _sleep_or_wake(pool: Pool, observed: Observed, now: float) -> Pool:
    if pool.is_asleep and not pool.failure and observed.has_waiting_tasks and observed.may_start:
        return replace(pool, is_asleep=False)
    if not (timeout := pool.rules.idle_timeout):
        return pool
    has_work = observed.has_waiting_tasks or any(
        worker.set_up_at is None or worker.id in observed.busy for worker in observed.workers
    )
    if has_work or not pool.is_up or not observed.may_start:
        return replace(pool, idle_since=None)
    if pool.idle_since is None:
        return replace(pool, idle_since=now)
    if pool.idle_since + timeout <= now:
        return replace(pool, idle_since=None, is_asleep=True)
    return pool


def _split_off_surplus(observed: Observed, size: int) -> tuple[list[Attempt], list[Attempt]]:
    """Returns the workers to keep, and those to retire. Busy workers are kept first, and then those that are ready."""
    usable, draining = [], []
    for worker in observed.workers:
        if worker.stopped_at is not None:
            continue
        if worker.slot and worker.slot.node in observed.draining:
            draining.append(worker)
        else:
            usable.append(worker)
    if len(usable) > size:
        usable.sort(key=lambda worker: (worker.id not in observed.busy, worker.set_up_at is None, worker.id))
    return usable[:size], draining + usable[size:]


def _events_between(old: Pool, new: Pool, job: Job, now: float) -> list[PoolEvent]:
    if new.failure and not old.failure:
        return [_event(PoolEventType.STOPPED, f"stopped, as {new.failure.message}", new, job, now)]
    if new.is_asleep and not old.is_asleep:
        return [_event(PoolEventType.SLEPT, f"idle for {units.duration(new.rules.idle_timeout or 0)}", new, job, now)]
    if old.is_asleep and not new.is_asleep:
        return [_event(PoolEventType.WOKEN, "woken by a task", new, job, now)]
    return []


def _event(kind: PoolEventType, message: str, pool: Pool, job: Job, now: float, by: str = "") -> PoolEvent:
    return PoolEvent(
        type=kind,
        time=now,
        job_id=job.id,
        message=message,
        failures=pool.crashes,
        failure=pool.failure,
        user=job.user,
        size=pool.size,
        shape=job.policy.shape,
        rules=pool.rules,
        by=by,
    )


# What users do


def spec_of_workers(worker: JobSpec, size: int) -> JobSpec:
    """The spec to submit with a new pool. A worker counts as set up once it asks for a task."""
    checks.check_range("size", size, 1, limits.POOL_SIZE)
    return replace(worker, policy=replace(worker.policy, max_parallel=size, has_setup=True))


def on_create(state: State, submission: Submission, now: float) -> None:
    """Creates a pool from a submission that has the pool's rules, and a spec from `spec_of_workers`."""
    rules, size = submission.pool, submission.spec.policy.max_slots
    assert rules
    if rules.name in state.pools:
        raise AlreadyExists(f"there is a pool {rules.name} already. Remove it, or choose another name.", field="name")
    if len(state.pools) >= limits.POOLS:
        raise Exhausted(f"there are {limits.POOLS} pools, which is the limit. Remove some with `batchctl pool rm`.")
    check_fits(state, submission.user, submission.spec.policy, size)
    state.limits.check(submission)
    job_id = add_replicated(state, JobKind.POOL, rules.name, submission, now)
    _declare(state, Pool(rules, size, job_id), PoolEventType.CREATED, "created", now)


def on_resize(state: State, name: str, size: int, by: Principal, now: float) -> None:
    """Sets the pool's size, and starts the pool if it sleeps or has stopped."""
    checks.check_range("size", size, 1, limits.POOL_SIZE)
    pool = state.pool(name)
    job = state.live[pool.job_id].job
    by.check_may_change(job)
    check_fits(state, job.user, job.policy, size)
    _declare(state, Pool(pool.rules, size, job.id), PoolEventType.RESIZED, f"resized to {size:,}", now)


def on_remove(state: State, name: str, by: Principal, now: float) -> list[int]:
    """Returns the jobs whose replicas it stops, which is the workers' job. That is deleted once they have ended."""
    pool = state.pool(name)
    by.check_may_change(state.live[pool.job_id].job)
    remove(state, pool, now)
    return [pool.job_id]


def remove(state: State, pool: Pool, now: float) -> None:
    """Fails the pool's jobs and stops its workers."""
    workers = state.live[pool.job_id]
    failure = Failure(FailureKind.POOL_DELETED, f"its pool, {pool.name}, was removed")
    FailJobsOfPool(pool.name, failure).apply(state, now)
    state.decision.events.append(_event(PoolEventType.REMOVED, "removed", pool, workers.job, now, state.by))
    state.remove_declared(pool)
    stop_job(state, workers, None, now)


def on_sleep_all(state: State, why: str, now: float) -> None:
    for pool in state.pools.values():
        if pool.is_up:
            _declare(state, replace(pool, is_asleep=True, idle_since=None), PoolEventType.SLEPT, why, now)


def _declare(state: State, pool: Pool, event: PoolEventType, message: str, now: float) -> None:
    workers = state.live[pool.job_id]
    state.put_declared(pool)
    state.decision.events.append(_event(event, message, pool, workers.job, now, state.by))
    state.mark_changed(workers)


def check_fits(state: State, user: str, policy: Policy, size: int) -> None:
    """Refuses a pool whose workers could not all run at once."""
    state.limits.check_fits(user, policy.shape, size, "the pool")
    all_at_once = replace(policy, is_gang=True, task_count=size)
    if refusal := state.ledger.refusal(all_at_once, are_nodes_fixed=state.cluster.is_fixed, noun="workers"):
        if refusal.field == "gang":
            remedy = "Lower its size, or ask for less for each worker, as with `cpus`."
            raise Invalid("size", f"the pool {refusal.need}. {remedy}", mentions=["cpus"])
        raise Invalid(refusal.field, f"the pool {refusal.need}. {refusal.remedy}", mentions=refusal.mentions)


# What users see


class PoolState(StrEnum):
    WARMING = auto()
    READY = auto()
    ASLEEP = auto()
    STOPPED = auto()


class PoolView(Struct, frozen=True):
    job: Job  # that of its workers
    rules: PoolRules
    size: int
    state: PoolState
    failure: Failure | None
    wait_reason: WaitReason | None
    workers: list[tuple[Attempt, int | None]]  # each with the id of the job whose tasks it runs


def view_of(state: State, name: str, now: float) -> PoolView:
    pool = state.pool(name)
    live = state.live[pool.job_id]
    ready = sum(worker.is_ready for worker in live.on_nodes.values())
    if pool.is_up:
        pool_state = PoolState.READY if ready else PoolState.WARMING
    else:
        pool_state = PoolState.STOPPED if pool.failure else PoolState.ASLEEP

    reason = None
    if pool.is_up and ready < pool.size:
        if len(live.on_nodes) < live.job.max_slots:
            reason = wait_reason(state, pool.job_id, now)
        elif (pool.failed_starts or pool.backoff_until) and pool.last_crash:
            fate = "was lost" if pool.last_crash.kind is FailureKind.LOST else "crashed"
            reason = WaitReason(WaitKind.BACKOFF, f"replaces one that {fate}: {pool.last_crash.message}")

    workers = []
    for _, worker in sorted(live.on_nodes.items()):
        slot = state.slots.by_worker.get(worker.id)
        workers.append((worker, slot.live.job.id if slot else None))
    return PoolView(live.job, pool.rules, pool.size, pool_state, pool.failure, reason, workers)
