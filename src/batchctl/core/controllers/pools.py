"""Pools: what users do to them, and the controller that keeps their workers running.

A pool's workers are the replicas of one internal job. So they are queued, placed, drained and adopted like any other
task. The controller sets how many there are, and offers the free ones to the jobs that wait for the pool.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import StrEnum, auto

from msgspec import Struct
from msgspec.structs import replace

from batchctl import units
from batchctl.core.controllers.controller import (
    Action,
    Controller,
    FailJobsOfPool,
    OfferWorkers,
    Retire,
    Scale,
    Update,
    apply,
)
from batchctl.core.inputs.job_end import stop_job
from batchctl.core.inputs.submit import add_replicated
from batchctl.core.model.declared import Pool
from batchctl.core.model.events import PoolEvent, PoolEventType
from batchctl.core.model.principal import Principal
from batchctl.core.model.records import Attempt, AttemptId, Failure, FailureKind, Job, JobKind
from batchctl.core.model.transitions import TaskState
from batchctl.core.scheduler.wait_reasons import WaitKind, WaitReason, wait_reason
from batchctl.core.state.live import LiveSlot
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
    job: Job  # that of the workers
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
        if name in changed or ((deadline := _deadline(pool)) and deadline <= now):
            live, changes = state.live[pool.job_id], changed.get(name) or Changes()
            workers, is_needed = list(live.on_nodes.values()), state.index.queue_of(name).first() is not None
            busy, unconfirmed = state.slots.by_worker, live.unconfirmed
            yield pool, Observed(live.job, workers, changes, busy, unconfirmed, state.drains, is_needed, may_start)


def reconcile(desired: Pool, observed: Observed, now: float) -> list[Action]:
    pool = desired
    for attempt in observed.changes.ended:
        is_worker = attempt.id.job_id == pool.job_id
        pool = _after_worker(pool, attempt, observed, now) if is_worker else _after_task(pool, attempt)
    if observed.changes.start_failure and pool.is_up:
        pool = replace(pool, failure=observed.changes.start_failure)
    if pool.backoff_until and pool.backoff_until <= now:
        pool = replace(pool, backoff_until=None)
    pool = _sleep_or_wake(pool, observed, now)

    size = pool.size if pool.is_up else 0
    kept, surplus = _split_off_surplus(observed, size)
    if pool.failed_starts and sum(worker.is_ready for worker in kept) == pool.size:
        pool = replace(pool, failed_starts=0, last_crash=None)

    actions: list[Action] = list(map(Retire, surplus))
    if pool != desired:
        actions.append(Update(pool, _events_between(desired, pool, observed.job, now)))
    if pool.failure and not desired.failure:
        message = f"its pool, {pool.name}, has stopped, as {pool.failure.message}"
        actions.append(FailJobsOfPool(pool.name, replace(pool.failure, message=message)))
    if (replicas := min(size, len(observed.workers)) if pool.backoff_until else size) != observed.job.replicas:
        actions.append(Scale(pool.job_id, replicas))
    if observed.has_waiting_tasks and observed.may_start:
        idle = [worker for worker in kept if worker.id not in observed.busy and worker.is_ready]
        actions.append(OfferWorkers(pool.name, [one for one in idle if one.id.task_index not in observed.unconfirmed]))
    return actions


def next_deadline(state: State) -> float | None:
    return min(filter(None, map(_deadline, state.pools.values())), default=None)


CONTROLLER = Controller(observe, reconcile, next_deadline)


def _deadline(pool: Pool) -> float | None:
    sleeps_at = pool.idle_since and pool.idle_since + (pool.rules.idle_timeout or 0)
    return min(filter(None, (sleeps_at, pool.backoff_until)), default=None)


def _after_worker(pool: Pool, worker: Attempt, observed: Observed, now: float) -> Pool:
    failure, slot = worker.failure, observed.busy.get(worker.id)
    if failure is None or worker.state is not TaskState.FAILED or not pool.is_up:
        return pool
    if failure.kind is FailureKind.LOST:
        losses = pool.losses + 1 if now - (worker.assigned_at or now) < _STABLE_AFTER else 0
        return replace(pool, losses=losses, last_crash=failure, backoff_until=now + _backoff(pool, losses))
    # On a cluster, a worker's end can be reported before that of the task which crashed it.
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
    """A crash on a task is that task's failure. Its worker did start, so the pool is in no crash loop."""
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
    return replace(pool, idle_since=None, is_asleep=True) if pool.idle_since + timeout <= now else pool


def _split_off_surplus(observed: Observed, size: int) -> tuple[list[Attempt], list[Attempt]]:
    """Returns the workers to keep, and those to retire."""
    kept = [worker for worker in observed.workers if worker.stopped_at is None]
    draining = [worker for worker in kept if worker.slot and worker.slot.node in observed.draining]
    if draining:
        kept = [worker for worker in kept if not (worker.slot and worker.slot.node in observed.draining)]
    if len(kept) > size:
        kept.sort(key=lambda worker: (worker.id not in observed.busy, worker.set_up_at is None, worker.id))
    return kept[:size], draining + kept[size:]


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
        kind, now, job.id, message, pool.crashes, pool.failure, job.user, pool.size, job.policy.shape, pool.rules, by
    )


def spec_of_workers(worker: JobSpec, size: int) -> JobSpec:
    """The spec to submit with a new pool. A worker counts as set up once it asks for a task."""
    checks.check_range("size", size, 1, limits.POOL_SIZE)
    return replace(worker, policy=replace(worker.policy, max_parallel=size, has_setup=True))


def on_create(state: State, submission: Submission, now: float) -> None:
    """The submission has the pool's rules, and a spec from `spec_of_workers`."""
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
    """It also starts a pool that sleeps or has stopped."""
    checks.check_range("size", size, 1, limits.POOL_SIZE)
    pool = state.pool(name)
    job = state.live[pool.job_id].job
    by.check_may_change(job)
    check_fits(state, job.user, job.policy, size)
    _declare(state, Pool(pool.rules, size, job.id), PoolEventType.RESIZED, f"resized to {size:,}", now)


def on_remove(state: State, name: str, by: Principal, now: float) -> int:
    """Returns the id of the workers' job, which is deleted once they have ended."""
    pool = state.pool(name)
    by.check_may_change(state.live[pool.job_id].job)
    return remove(state, pool, now)


def remove(state: State, pool: Pool, now: float) -> int:
    name, workers = pool.name, state.live[pool.job_id]
    apply(state, FailJobsOfPool(name, Failure(FailureKind.POOL_DELETED, f"its pool, {name}, was removed")), now)
    state.decision.events.append(_event(PoolEventType.REMOVED, "removed", pool, workers.job, now, state.by))
    del state.pools[name]
    state.decision.pools[pool.job_id] = None
    stop_job(state, workers, None, now)
    return pool.job_id


def on_sleep_all(state: State, why: str, now: float) -> None:
    for pool in state.pools.values():
        if pool.is_up:
            _declare(state, replace(pool, is_asleep=True, idle_since=None), PoolEventType.SLEPT, why, now)


def _declare(state: State, pool: Pool, event: PoolEventType, message: str, now: float) -> None:
    workers = state.live[pool.job_id]
    apply(state, Update(pool, [_event(event, message, pool, workers.job, now, state.by)]), now)
    state.touch(workers)


def check_fits(state: State, user: str, policy: Policy, size: int) -> None:
    state.limits.check_fits(user, policy.shape, size, "the pool")
    all_at_once = replace(policy, is_gang=True, task_count=size)
    if refusal := state.ledger.refusal(all_at_once, are_nodes_fixed=state.cluster.is_fixed, noun="workers"):
        if refusal.field == "gang":
            remedy = "Lower its size, or ask for less for each worker, as with `cpus`."
            raise Invalid("size", f"the pool {refusal.need}. {remedy}", mentions=["cpus"])
        raise Invalid(refusal.field, f"the pool {refusal.need}. {refusal.remedy}", mentions=refusal.mentions)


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
    workers: list[tuple[Attempt, int | None]]  # each with the job whose tasks it has


def view_of(state: State, name: str, now: float) -> PoolView:
    pool = state.pool(name)
    live = state.live[pool.job_id]
    ready, reason = sum(worker.is_ready for worker in live.on_nodes.values()), None
    if pool.is_up:
        pool_state = PoolState.READY if ready else PoolState.WARMING
    else:
        pool_state = PoolState.STOPPED if pool.failure else PoolState.ASLEEP
    if pool.is_up and ready < pool.size:
        if len(live.on_nodes) < live.job.max_slots:
            reason = wait_reason(state, pool.job_id, now)
        elif (pool.failed_starts or pool.backoff_until) and pool.last_crash:
            fate = "was lost" if pool.last_crash.kind is FailureKind.LOST else "crashed"
            reason = WaitReason(WaitKind.BACKOFF, f"replaces one that {fate}: {pool.last_crash.message}")
    slots = ((worker, state.slots.by_worker.get(worker.id)) for _, worker in sorted(live.on_nodes.items()))
    workers = [(worker, slot.live.job.id if slot else None) for worker, slot in slots]
    return PoolView(live.job, pool.rules, pool.size, pool_state, pool.failure, reason, workers)
