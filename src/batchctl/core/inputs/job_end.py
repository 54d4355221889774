"""How a job ends: with its last task, or because it is stopped."""

from msgspec.structs import replace

from batchctl.core.model.decision import Stop
from batchctl.core.model.events import JobEventType, TaskEventType
from batchctl.core.model.records import Attempt, Failure, Job, StopReason
from batchctl.core.model.transitions import JobState, TaskState
from batchctl.core.state.live import LiveJob
from batchctl.core.state.state import State


def end_job_if_done(state: State, live: LiveJob, end_time: float, now: float) -> None:
    """Gives the job its final state if none of its tasks is left. `end_time` is when the last one ended."""
    job = live.job
    if job.policy.is_open and not job.is_stopping:
        return  # An executor's job waits for more calls.
    if not job.unfinished and not job.state.is_final:
        job = _with_final_state(job, end_time)
        state.put_job(job)
        _emit_end(state, job, now)
    elif job.policy.has_unmet_tasks and not (live.on_nodes or live.pending or job.is_stopping):
        stop_job(state, live, job.failure, now)  # The tasks that are left can never start.


def stop_job(
    state: State, live: LiveJob, failure: Failure | None, now: float, event: JobEventType = JobEventType.STOPPING
) -> None:
    """Cancels the job's waiting tasks and stops those on nodes. It ends FAILED with a `failure`, or else CANCELLED.

    That holds even if a task turns out to have ended just before: the task keeps its own outcome, and the job does not.
    A job that is already being stopped stays as it is, so the first stop decides how it ends.
    """
    if live.job.is_stopping:
        return
    for attempt in list(live.pending.values()):
        cancel_attempt(state, attempt, now)
    for slot in live.slots.values():
        # From the end of the slot, so that stopping one attempt does not start the next.
        state.decision.orders += [Stop(attempt.id) for attempt in reversed(slot.attempts(live))]
    on_nodes = len(live.on_nodes)
    if live.prefetched:
        live.prefetched = replace(live.prefetched, stop_reason=StopReason.CANCELLED)
        state.decision.orders.insert(0, Stop(live.prefetched.id))
        on_nodes += 1

    job = live.job
    cancelled = job.cancelled + job.unfinished - on_nodes
    job = replace(job, stopped_at=now, stopped_by=state.by or None, failure=failure, cancelled=cancelled)
    if not on_nodes:
        job = _with_final_state(job, now)
    elif failure is None:
        job = replace(job, state=JobState.CANCELLING)
    state.put_job(job)
    state.emit_job_event(event, job, now)
    if job.state.is_final:
        _emit_end(state, job, now)


def cancel_attempt(state: State, attempt: Attempt, now: float) -> None:
    """Ends an attempt that never started."""
    attempt = replace(attempt, state=TaskState.CANCELLED, ended_at=now)
    state.put_attempt(attempt)
    state.emit_task_event(TaskEventType.CANCELLED, attempt, now)


def _with_final_state(job: Job, end_time: float) -> Job:
    if job.failure:
        final = JobState.FAILED
    elif job.is_stopping or job.cancelled:
        final = JobState.CANCELLED
    else:
        final = JobState.SUCCEEDED
    return replace(job, state=final, ended_at=max(end_time, job.stopped_at or end_time))


def _emit_end(state: State, job: Job, now: float) -> None:
    state.emit_job_event(JobEventType.ENDED, job, now)
    state.emit_job_event(JobEventType.CLEANED_UP, job, now)
