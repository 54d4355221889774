"""How an attempt has ended, and what follows: the end of its task, or a retry."""

import math
import zlib

from msgspec.structs import replace

from batchctl import units
from batchctl.core.inputs.job_end import cancel_attempt, end_job_if_done, stop_job
from batchctl.core.model.events import TaskEventType
from batchctl.core.model.records import Attempt, Failure, FailureKind, StopReason
from batchctl.core.model.reports import Ended
from batchctl.core.model.transitions import TaskState
from batchctl.core.scheduler import task_prefetch
from batchctl.core.state.live import LiveJob
from batchctl.core.state.state import State
from batchctl.spec.spec import Policy, Retries

_STOPPED_ELSEWHERE = Failure(FailureKind.LOST, "lost: it was stopped on its node, and not by this server")
_END_EVENTS = {
    TaskState.SUCCEEDED: TaskEventType.SUCCEEDED,
    TaskState.FAILED: TaskEventType.FAILED,
    TaskState.CANCELLED: TaskEventType.CANCELLED,
}
# After these a task is queued again at once, and none of its retries is spent.
_INTERRUPTIONS = (FailureKind.DRAINED, FailureKind.PREEMPTED, FailureKind.REQUEUED, FailureKind.GANG)
_JITTER = 0.25
_MOST_DOUBLINGS = 64


def as_ended(state: State, live: LiveJob, attempt: Attempt, report: Ended) -> Attempt:
    """Returns the attempt with its final state and the report's figures. It stores nothing."""
    interruption = None
    if (attempt.stop_reason or report.stopped or report.failure) and not live.is_cancelled(attempt):
        interruption = _interruption(state, live, attempt, report)

    if interruption:
        final = TaskState.FAILED
    elif report.stopped:
        final = TaskState.CANCELLED
    elif report.failure:
        final = TaskState.FAILED
    else:
        final = TaskState.SUCCEEDED
    return replace(
        attempt,
        state=final,
        stopped_at=report.warned_at or attempt.stopped_at,
        collecting_at=report.collecting_at,
        ended_at=report.time,
        exit_code=report.exit_code,
        signal=report.signal,
        failure=interruption or report.failure,
        peak_memory=report.peak_memory,
        cpu_time=report.cpu_time,
        result=report.result,
        log_size=report.log_size,
    )


def end_task(state: State, live: LiveJob, ended: Attempt, now: float) -> None:
    """Stores a task's last attempt, and ends the job if that was its last task."""
    state.put_attempt(ended)
    state.emit_task_event(_END_EVENTS[ended.state], ended, now)

    policy = live.job.policy
    is_only_task = live.job.total == 1 and not policy.is_open
    is_leader = policy.leader_only and ended.id.task_index == 0
    if is_only_task or is_leader:
        state.put_job(replace(live.job, exit_code=ended.shell_exit_code))
    if ended.failure and ended.state is TaskState.FAILED and not live.job.is_stopping:
        _note_failed_task(state, live, ended.id.task_index, ended.failure, now)
    end_job_if_done(state, live, ended.ended_at or now, now)


def _note_failed_task(state: State, live: LiveJob, index: int, failure: Failure, now: float) -> None:
    """Keeps the first failure as the job's, and stops a job that has reached `max_failures`."""
    job = live.job
    if job.failure:
        failure = job.failure
    elif job.total > 1:
        failure = replace(failure, message=f"task {index}: {failure.message}")

    if job.unfinished and job.failed == job.policy.max_failures:
        message = f"stopped after {units.count(job.failed, 'failed task')}, which is its limit; {failure.message}"
        stop_job(state, live, Failure(FailureKind.MAX_FAILURES, message, failure.in_setup), now)
    else:
        state.put_job(replace(job, failure=failure))


def retry_of(policy: Policy, failed: Attempt, now: float) -> Attempt | None:
    """The attempt that is to follow a failed one. None if the task is not retried."""
    if policy.is_interactive or failed.failure is None:
        return None
    rules, kind = policy.retries, failed.failure.kind
    retry = Attempt(failed.id._replace(number=failed.id.number + 1), losses=failed.losses, requeues=failed.requeues)
    if kind in _INTERRUPTIONS:
        preempted_for = failed.stopped_by if kind is FailureKind.PREEMPTED else None
        return replace(retry, requeues=failed.requeues + 1, stopped_by=preempted_for)
    if kind is FailureKind.LOST:
        if failed.losses >= rules.after_loss:
            return None
        retry = replace(retry, losses=failed.losses + 1)
    elif not _may_retry_failure(rules, failed):
        return None
    return replace(retry, not_before=now + _backoff(rules, failed))


def retry_task(state: State, failed: Attempt, retry: Attempt, now: float) -> None:
    """Stores a failed attempt, and queues the one that follows it."""
    failed = replace(failed, is_retried=True)
    state.put_attempt(failed)
    state.put_attempt(retry)
    delay = math.ceil((retry.not_before or now) - now)
    state.emit_task_event(_END_EVENTS[failed.state], failed, now, delay=delay)


def requeue_unstarted(state: State, live: LiveJob, attempt: Attempt, now: float) -> None:
    """Returns an attempt that its node has given back to the queue, unless it has been cancelled meanwhile."""
    if live.is_cancelled(attempt):
        cancel_attempt(state, attempt, now)
        end_job_if_done(state, live, now, now)
    elif attempt.slot:
        task_prefetch.note_returned(live, attempt.slot)
        attempt = Attempt(attempt.id, losses=attempt.losses, requeues=attempt.requeues, not_before=attempt.not_before)
        state.put_attempt(attempt)
        state.emit_task_event(TaskEventType.REQUEUED, attempt, now, "never started, so it waits again")


def _interruption(state: State, live: LiveJob, attempt: Attempt, report: Ended) -> Failure | None:
    """The failure to record for an attempt that was ended through no fault of its own. None for any other."""
    if attempt.stop_reason is StopReason.REQUEUED:  # A task that requeues itself may exit before the stop reaches it.
        return Failure(FailureKind.REQUEUED, f"requeued by {attempt.stopped_by}")

    node = attempt.slot.node if attempt.slot else ""
    drained = Failure(FailureKind.DRAINED, f"its node, {node}, was drained")
    if not report.stopped:
        # A node that its cloud takes back may be gone before the deadline of its drain.
        is_lost = report.failure is not None and report.failure.kind is FailureKind.LOST
        has_deadline = node in state.drains and state.drains[node].deadline is not None
        return drained if is_lost and has_deadline else None

    match attempt.stop_reason:
        case StopReason.DRAINED:
            return drained
        case StopReason.PREEMPTED:
            return Failure(FailureKind.PREEMPTED, f"preempted for {attempt.stopped_by}")
        case StopReason.GANG:
            return Failure(FailureKind.GANG, "stopped with its gang")
    if live.job.replicas is not None:
        return None  # A replica may leave by itself, as a pool's worker does when it is recycled.
    return _STOPPED_ELSEWHERE


def _may_retry_failure(rules: Retries, failed: Attempt) -> bool:
    code = failed.failure_code
    if code in rules.never_on or (rules.only_on and code not in rules.only_on):
        return False
    retries_spent = failed.id.number - failed.losses - failed.requeues
    return retries_spent < rules.after_failure


def _backoff(rules: Retries, failed: Attempt) -> float:
    # The jitter only has to differ between tasks that fail together, so a hash will do, and keeps `core` pure.
    chance = zlib.crc32(str(failed.id).encode()) / 2**32
    doublings = min(failed.id.number - failed.requeues, _MOST_DOUBLINGS)
    return min(rules.delay * 2.0**doublings, rules.max_delay) * (1 + _JITTER * chance)
