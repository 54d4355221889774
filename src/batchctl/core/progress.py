"""How attempts move on, as their engine reports on them."""

from dataclasses import replace

from batchctl.core.decision import Acknowledge, Stop
from batchctl.core.ending import cancel_attempt, end_if_done
from batchctl.core.events import JobEventType, TaskEventType
from batchctl.core.records import Attempt
from batchctl.core.reports import Adopted, Ended, Report, Started, Unstarted
from batchctl.core.state import LiveJob, State
from batchctl.core.states import JobState, TaskState

_END_EVENTS = {
    TaskState.SUCCEEDED: TaskEventType.FINISHED,
    TaskState.FAILED: TaskEventType.FAILED,
    TaskState.CANCELLED: TaskEventType.CLEANUP,
}


def on_report(state: State, report: Report, now: float) -> None:
    if isinstance(report, Ended):
        # Also for a result that is stored already: the first acknowledgement may have died with a server.
        state.decision.effects.append(Acknowledge(report.attempt_id))
    attempt = state.attempt_on_node(report.attempt_id)
    if attempt is None:
        return
    live = state.live[attempt.id.job_id]
    match report:
        case Started():
            _on_started(state, live, attempt, report, now)
        case Ended():
            _on_ended(state, live, attempt, report, now)
        case Adopted():
            _on_adopted(state, live, attempt, now)
        case Unstarted():
            _on_unstarted(state, live, attempt, now)


def _on_started(state: State, live: LiveJob, attempt: Attempt, report: Started, now: float) -> None:
    if attempt.state is TaskState.RUNNING:
        return
    attempt = replace(attempt, state=TaskState.RUNNING, pid=report.pid, started_at=report.time)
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
    attempt = replace(
        attempt,
        state=final,
        ended_at=report.time,
        exit_code=report.exit_code,
        signal=report.signal,
        failure=report.failure,
    )
    state.put_attempt(attempt)
    state.tell_task(_END_EVENTS[final], attempt, now)
    job = live.job
    if job.policy.task_count == 1:
        job = replace(job, exit_code=attempt.shell_exit_code)
    if not job.is_stopping:
        job = replace(job, failure=job.failure or attempt.failure)
    state.put_job(job)
    end_if_done(state, live, report.time, now)


def _on_adopted(state: State, live: LiveJob, attempt: Attempt, now: float) -> None:
    state.tell_task(TaskEventType.CHECK_STATUS, attempt, now, "found again on its node")
    if live.job.is_stopping:
        # The server may have died between committing the stop and sending it.
        state.decision.effects.append(Stop(attempt.id))


def _on_unstarted(state: State, live: LiveJob, attempt: Attempt, now: float) -> None:
    if live.job.is_stopping:
        cancel_attempt(state, attempt, now)
        end_if_done(state, live, now, now)
    else:
        attempt = Attempt(attempt.id)
        state.put_attempt(attempt)
        state.tell_task(TaskEventType.CHECK_STATUS, attempt, now, "never started, so it waits again")
