"""An executor is a pool that belongs to one client, and an open job, which gains a task for each call.

An open job does not end when its last task does. Until its first call it has no task, though its policy counts one.
"""

from bisect import bisect_left
from collections.abc import Collection

from msgspec.structs import replace

from batchctl import units
from batchctl.core.controllers import pools
from batchctl.core.inputs import submit
from batchctl.core.inputs.job_end import cancel_attempt, end_job_if_done, stop_job
from batchctl.core.model.decision import Recall
from batchctl.core.model.principal import Principal
from batchctl.core.model.records import Attempt, AttemptId, Failure, FailureKind, Job, StopReason
from batchctl.core.model.transitions import TaskState
from batchctl.core.state.live import LiveJob
from batchctl.core.state.state import State
from batchctl.errors import Exhausted, Invalid, UserError, WrongState
from batchctl.spec import limits
from batchctl.spec.spec import Submission


def on_create(state: State, workers: Submission, calls: Submission, now: float) -> None:
    def is_too_large(size: int) -> bool:
        try:
            pools.check_fits(state, workers.user, workers.spec.policy, size)
        except UserError:
            return True
        return False

    state.limits.check(calls)
    state.limits.check_queued(calls.user, state.index.queued[calls.user], 1)
    size = bisect_left(range(1, workers.spec.policy.max_slots + 1), True, key=is_too_large) or 1
    pools.on_create(state, replace(workers, spec=pools.spec_of_workers(workers.spec, size)), now)
    live = state.live[submit.submit_checked(state, calls, state.live_job, now)]
    state.put_job(replace(live.job, total=0, policy=replace(live.job.policy, is_open=True)))


def on_add(state: State, job: Job, first_index: int, count: int) -> bool:
    """Returns whether the calls are new."""
    live, total = open_job(state, job), first_index + count
    if total <= live.job.total:
        return False
    if first_index != live.job.total:
        raise Invalid("first_index", f"must be {live.job.total}, the number of calls that job {job.id} has.")
    if total > limits.HIGHEST_INDEX:
        raise Exhausted(f"an executor takes {limits.HIGHEST_INDEX:,} calls. Make a new one.")
    spec, policy = state.submission(job.id).spec, replace(live.job.policy, task_count=total)
    live.indexes = policy.indexes
    state.put_job(replace(live.job, policy=policy, total=total))
    state.decision.specs[job.id] = replace(spec, policy=replace(spec.policy, task_count=total))
    return True


def on_cancel_unstarted(state: State, job: Job, indexes: Collection[int], now: float) -> list[AttemptId]:
    """Returns the attempts that are on nodes. Each is cancelled if its node returns it, and otherwise runs on."""
    live, recalled = open_job(state, job), []
    for index in sorted(set(indexes)):
        attempt = live.on_nodes.get(index) or live.pending.get(index)
        if attempt is None and live.is_fresh(index):
            attempt = Attempt(AttemptId(job.id, index, 0))
        if attempt is None or attempt.id.number:
            continue
        if attempt.state is TaskState.PENDING:
            cancel_attempt(state, attempt, now)
        elif attempt.state is TaskState.ASSIGNED:
            reason = attempt.stop_reason or StopReason.WITHDRAWN
            state.put_attempt(replace(attempt, stopped_at=now, stop_reason=reason))
            recalled.append(attempt.id)
    state.decision.orders += map(Recall, reversed(recalled))  # Otherwise the recall of one could start the next.
    return recalled


def on_delete(state: State, job: Job, by: Principal, now: float) -> int | None:
    """Returns the id of the workers' job, unless the pool is gone already."""
    by.check_may_change(job)
    if live := state.live.get(job.id):
        _close(state, live, None, now)
    pool = state.pools.get(job.policy.pool)
    is_its_own = pool and pool.rules.client_timeout and state.live[pool.job_id].job.created_at == job.created_at
    return pools.on_remove(state, job.policy.pool, by, now) if is_its_own else None


def on_client_gone(name: str, state: State, now: float) -> int | None:
    """Returns what `on_delete` does."""
    if not ((pool := state.pools.get(name)) and (timeout := pool.rules.client_timeout)):
        return None
    if live := job_of(state, name):
        message = f"its client has been gone for {units.duration(timeout)}, so its pool was removed"
        _close(state, live, Failure(FailureKind.DISCONNECTED, message), now)
    return pools.remove(state, pool, now)


def job_of(state: State, pool: str) -> LiveJob | None:
    return next((one for one in state.live.values() if one.job.policy.is_open and one.job.policy.pool == pool), None)


def open_job(state: State, job: Job) -> LiveJob:
    if (live := state.live.get(job.id)) and live.job.policy.is_open and not live.job.is_stopping:
        return live
    raise closed(live.job if live else job)


def closed(job: Job) -> WrongState:
    if job.is_stopping:
        fate = f"has failed: {job.failure.message}" if job.failure else "was cancelled"
        return WrongState(f"the executor's job, {job.id}, {fate}.")
    return WrongState(f"job {job.id} takes no calls. Make a new executor.")


def _close(state: State, live: LiveJob, failure: Failure | None, now: float) -> None:
    if live.job.is_stopping:
        return
    if live.job.unfinished or failure:
        stop_job(state, live, failure, now)
    else:
        state.put_job(replace(live.job, policy=replace(live.job.policy, is_open=False)))
        end_job_if_done(state, live, now, now)
