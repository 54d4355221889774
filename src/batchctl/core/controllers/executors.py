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
from batchctl.core.model.principal import Principal
from batchctl.core.model.records import Attempt, AttemptId, Failure, FailureKind, Job, StopReason
from batchctl.core.model.transitions import TaskState
from batchctl.core.state.live import LiveJob
from batchctl.core.state.state import State
from batchctl.errors import Exhausted, Invalid, UserError, WrongState
from batchctl.spec import limits
from batchctl.spec.spec import Submission


def on_create(state: State, workers: Submission, calls: Submission, now: float) -> None:
    """Creates the pool and the open job."""
    state.limits.check(calls)
    state.limits.check_queued(calls.user, state.index.queued[calls.user], 1)
    spec = pools.spec_of_workers(workers.spec, _largest_size_that_fits(state, workers))
    pools.on_create(state, replace(workers, spec=spec), now)
    job_id = submit.submit_checked(state, calls, state.live_job, now)
    job = state.live[job_id].job
    state.put_job(replace(job, total=0, policy=replace(job.policy, is_open=True)))


def _largest_size_that_fits(state: State, workers: Submission) -> int:
    """At most the size that was asked for. It is 1 if none fits, so that creating the pool says why."""

    def is_too_large(size: int) -> bool:
        try:
            pools.check_fits(state, workers.user, workers.spec.policy, size)
        except UserError:
            return True
        return False

    sizes = range(1, workers.spec.policy.max_slots + 1)
    return max(bisect_left(sizes, True, key=is_too_large), 1)


def on_add(state: State, job: Job, first_index: int, count: int) -> bool:
    """Adds a task for each call. Returns False if an earlier try of the request has added them already."""
    live = open_job(state, job)
    total = first_index + count
    if total <= live.job.total:
        return False
    if first_index != live.job.total:
        raise Invalid("first_index", f"must be {live.job.total}, the number of calls that job {job.id} has.")
    if total > limits.HIGHEST_INDEX:
        raise Exhausted(f"an executor takes {limits.HIGHEST_INDEX:,} calls. Make a new one.")
    spec = state.submission(job.id).spec
    policy = replace(live.job.policy, task_count=total)
    live.indexes = policy.indexes
    state.put_job(replace(live.job, policy=policy, total=total))
    state.decision.specs[job.id] = replace(spec, policy=replace(spec.policy, task_count=total))
    return True


def on_cancel_unstarted(state: State, job: Job, indexes: Collection[int], now: float) -> list[AttemptId]:
    """Cancels the calls that wait, and recalls those that have been sent to a worker.

    Returns the recalled attempts. Each is cancelled if its node returns it, and otherwise runs on.
    """
    live = open_job(state, job)
    recalled = []
    for index in sorted(set(indexes)):
        attempt = live.on_nodes.get(index) or live.pending.get(index)
        if attempt is None and live.is_untried(index):
            attempt = Attempt(AttemptId(job.id, index, 0))
        if attempt is None or attempt.id.number:
            continue
        if attempt.state is TaskState.PENDING:
            cancel_attempt(state, attempt, now)
        elif attempt.state is TaskState.ASSIGNED:
            reason = attempt.stop_reason or StopReason.WITHDRAWN
            state.put_attempt(replace(attempt, stopped_at=now, stop_reason=reason))
            recalled.append(attempt.id)
    state.decision.recall(recalled)
    return recalled


def on_delete(state: State, job: Job, by: Principal, now: float) -> list[int]:
    """Ends the job and removes its pool. Returns what `pools.on_remove` does, or nothing if the pool is gone."""
    by.check_may_change(job)
    if live := state.live.get(job.id):
        _close(state, live, None, now)
    pool = state.pools.get(job.policy.pool)
    # A later pool may have taken the name. The executor's own was created in the same instant as its job.
    if pool and pool.rules.client_timeout and state.live[pool.job_id].job.created_at == job.created_at:
        return pools.on_remove(state, pool.name, by, now)
    return []


def on_client_gone(name: str, state: State, now: float) -> list[int]:
    """Fails the job and removes the pool of an executor whose client has timed out. Returns what `on_delete` does."""
    pool = state.pools.get(name)
    if pool is None or not pool.rules.client_timeout:
        return []
    if live := job_of(state, name):
        message = f"its client has been gone for {units.duration(pool.rules.client_timeout)}, so its pool was removed"
        _close(state, live, Failure(FailureKind.DISCONNECTED, message), now)
    pools.remove(state, pool, now)
    return [pool.job_id]


def job_of(state: State, pool: str) -> LiveJob | None:
    """The open job of the executor that has this pool."""
    for live in state.live.values():
        if live.job.policy.is_open and live.job.policy.pool == pool:
            return live
    return None


def open_job(state: State, job: Job) -> LiveJob:
    """Returns the live job, and raises if it takes no more calls."""
    if (live := state.live.get(job.id)) and live.job.policy.is_open and not live.job.is_stopping:
        return live
    raise closed(live.job if live else job)


def closed(job: Job) -> WrongState:
    """The refusal of a call to a job that is not open."""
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
