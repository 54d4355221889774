"""How a job ends: with its last task, or because it is stopped."""

from msgspec.structs import replace

from batchctl.core.model.decision import Stop
from batchctl.core.model.events import JobEventType, TaskEventType
from batchctl.core.model.records import Attempt, Failure, Job, StopReason
from batchctl.core.model.transitions import JobState, TaskState
from batchctl.core.state.live import LiveJob
from batchctl.core.state.state import State


def stop_job(
    state: State, live: LiveJob, failure: Failure | None, now: float, event: JobEventType = JobEventType.STOPPING
) -> None:
    """Stops a job, to end FAILED with `failure`, or CANCELLED without one."""
    for attempt in list(live.pending.values()):
        cancel_attempt(state, attempt, now)
    job = live.job
    on_nodes = len(live.on_nodes) + bool(live.prefetched)
    job = replace(
        job,
        state=JobState.CANCELLING if on_nodes and failure is None else job.state,
        stopped_at=now,
        stopped_by=state.by or None,
        failure=failure,
        cancelled=job.cancelled + job.unfinished - on_nodes,
    )
    # From the end of each slot, so that stopping one attempt does not start the next.
    for slot in live.slots.values():
        state.decision.orders += [Stop(attempt.id) for attempt in reversed(slot.attempts(live))]
    if live.prefetched:
        live.prefetched = replace(live.prefetched, stop_reason=StopReason.CANCELLED)
        state.decision.orders.insert(0, Stop(live.prefetched.id))
    if not on_nodes:
        job = _final(job, now)
    state.put_job(job)
    state.emit_job_event(event, job, now)
    if job.state.is_final:
        _emit_end(state, job, now)


def cancel_attempt(state: State, attempt: Attempt, now: float) -> None:
    """Ends an attempt that never started."""
    attempt = replace(attempt, state=TaskState.CANCELLED, ended_at=now)
    state.put_attempt(attempt)
    state.emit_task_event(TaskEventType.CANCELLED, attempt, now)


def end_job_if_done(state: State, live: LiveJob, end_time: float, now: float) -> None:
    if live.job.policy.is_open and not live.job.is_stopping:
        return
    if not live.job.unfinished and not live.job.state.is_final:
        job = _final(live.job, end_time)
        state.put_job(job)
        _emit_end(state, job, now)
    elif live.job.policy.has_unmet_tasks and not (live.on_nodes or live.pending or live.job.is_stopping):
        stop_job(state, live, live.job.failure, now)


def _final(job: Job, end_time: float) -> Job:
    if job.failure:
        final = JobState.FAILED
    else:
        final = JobState.CANCELLED if job.is_stopping or job.cancelled else JobState.SUCCEEDED
    return replace(job, state=final, ended_at=max(end_time, job.stopped_at or end_time))


def _emit_end(state: State, job: Job, now: float) -> None:
    state.emit_job_event(JobEventType.ENDED, job, now)
    state.emit_job_event(JobEventType.CLEANED_UP, job, now)
