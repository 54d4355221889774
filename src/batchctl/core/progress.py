"""How attempts move on, as their engine reports on them."""

import math

from msgspec.structs import replace

from batchctl import units
from batchctl.core import leases, retries
from batchctl.core.decision import Recall, Stop
from batchctl.core.ending import cancel_attempt, end_if_done, stop
from batchctl.core.events import JobEventType, TaskEventType
from batchctl.core.live import LiveJob
from batchctl.core.records import Attempt, Failure, FailureKind
from batchctl.core.reports import Adopted, Ended, Pull, Report, SetUp, Started, Unstarted
from batchctl.core.state import State
from batchctl.core.states import JobState, TaskState

_END_EVENTS = {
    TaskState.SUCCEEDED: TaskEventType.FINISHED,
    TaskState.FAILED: TaskEventType.FAILED,
    TaskState.CANCELLED: TaskEventType.CLEANUP,
}
_FORGOTTEN = Failure(FailureKind.LOST, "lost: its node has no record of it, so its outcome is unknown")


def on_report(state: State, report: Report, now: float) -> None:
    if isinstance(report, Ended):
        # Also for a result that is stored already: the first acknowledgement may have died with a server.
        state.decision.acknowledged.append(report.attempt_id)
    live = state.live.get(report.attempt_id.job_id)
    attempt = live.on_nodes.get(report.attempt_id.task_index) if live else None
    if live is None or attempt is None or attempt.id != report.attempt_id:
        return
    if live.unheard and not isinstance(report, Started | Pull | SetUp):
        live.unheard.pop(attempt.id.task_index, None)
        state.touch(live)
    match report:
        case Started():
            _on_started(state, live, attempt, report, now)
        case Ended():
            _on_ended(state, live, attempt, report, now)
        case Pull():
            state.put_attempt(replace(attempt, pull_started_at=report.time, pulled_at=report.end))
        case SetUp():
            state.put_attempt(replace(attempt, set_up_at=report.time))
        case Adopted():
            _on_adopted(state, live, attempt, now)
        case Unstarted():
            _on_unstarted(state, live, attempt, now)


def _on_started(state: State, live: LiveJob, attempt: Attempt, report: Started, now: float) -> None:
    if attempt.state is TaskState.RUNNING:
        return
    set_up_at = None if live.job.policy.has_setup else report.time
    attempt = replace(attempt, state=TaskState.RUNNING, pid=report.pid, started_at=report.time, set_up_at=set_up_at)
    state.put_attempt(attempt)
    state.tell_task(TaskEventType.RUNNING, attempt, now)
    if live.job.started_at is None:
        state.put_job(replace(live.job, started_at=report.time))
    if live.job.state is JobState.QUEUED:
        state.put_job(replace(live.job, state=JobState.RUNNING))
        state.tell_job(JobEventType.CHECK_FINISHED, live.job, now)


def _on_ended(state: State, live: LiveJob, attempt: Attempt, report: Ended, now: float) -> None:
    if report.stopped:
        final = TaskState.CANCELLED
    else:
        final = TaskState.FAILED if report.failure else TaskState.SUCCEEDED
    if final is TaskState.SUCCEEDED and attempt.state is TaskState.ASSIGNED:  # The news of its start was lost.
        _on_started(state, live, attempt, Started(attempt.id, report.time, pid=None), now)
        attempt = live.on_nodes[attempt.id.task_index]
    may_retry = final is TaskState.FAILED and not _is_unwanted(live, attempt)
    attempt = replace(
        attempt,
        state=final,
        stopped_at=report.warned_at or attempt.stopped_at,
        ended_at=report.time,
        exit_code=report.exit_code,
        signal=report.signal,
        failure=report.failure,
        peak_memory=report.peak_memory,
        cpu_time=report.cpu_time,
    )
    if attempt.started_at is not None:
        leases.note_duration(state, live, report.time - attempt.started_at)
    if may_retry and (retry := retries.successor(live.job.policy.retries, attempt, now)):
        attempt = replace(attempt, is_retried=True)
        state.put_attempt(attempt)
        state.put_attempt(retry)
        state.tell_task(TaskEventType.FAILED, attempt, now, delay=math.ceil((retry.not_before or now) - now))
        return
    state.put_attempt(attempt)
    state.tell_task(_END_EVENTS[final], attempt, now)
    if live.job.total == 1:
        state.put_job(replace(live.job, exit_code=attempt.shell_exit_code))
    if attempt.failure and final is TaskState.FAILED and not live.job.is_stopping:
        _on_task_failed(state, live, attempt.id.task_index, attempt.failure, now)
    end_if_done(state, live, report.time, now)


def _on_task_failed(state: State, live: LiveJob, index: int, failure: Failure, now: float) -> None:
    job = live.job
    first = job.failure or (replace(failure, message=f"task {index}: {failure.message}") if job.total > 1 else failure)
    if job.unfinished and job.failed == job.policy.max_failures:
        message = f"stopped after {units.count(job.failed, 'failed task')}, which is its limit; {first.message}"
        stop(state, live, Failure(FailureKind.MAX_FAILURES, message, first.in_setup), now)
    else:
        state.put_job(replace(job, failure=first))


def _on_adopted(state: State, live: LiveJob, attempt: Attempt, now: float) -> None:
    state.tell_task(TaskEventType.CHECK_STATUS, attempt, now, "found again on its node")
    # The server may have died between committing a change and acting on it.
    if _is_unwanted(live, attempt):
        state.decision.orders.append(Stop(attempt.id))
    elif live.job.policy.held:
        state.decision.orders.append(Recall(attempt.id))


def _on_unstarted(state: State, live: LiveJob, attempt: Attempt, now: float) -> None:
    if attempt.state is TaskState.RUNNING:
        _on_ended(state, live, attempt, Ended(attempt.id, now, failure=_FORGOTTEN), now)
    elif _is_unwanted(live, attempt):
        cancel_attempt(state, attempt, now)
        end_if_done(state, live, now, now)
    elif attempt.slot:
        leases.note_returned(state, live, attempt.slot)
        attempt = Attempt(attempt.id, losses=attempt.losses, not_before=attempt.not_before)
        state.put_attempt(attempt)
        state.tell_task(TaskEventType.CHECK_STATUS, attempt, now, "never started, so it waits again")


def _is_unwanted(live: LiveJob, attempt: Attempt) -> bool:
    return live.job.is_stopping or attempt.stopped_at is not None
