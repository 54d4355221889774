"""Applies an engine's reports to attempts: one starts, makes progress, and ends.

`outcomes` decides how an attempt has ended and whether its task is retried. The tasks of a gang end in `gangs`.
"""

from msgspec.structs import replace

from batchctl.core.inputs import gangs, outcomes
from batchctl.core.inputs.job_end import end_job_if_done
from batchctl.core.model.decision import Recall, Stop
from batchctl.core.model.events import JobEventType, TaskEventType
from batchctl.core.model.records import Attempt, Failure, FailureKind, Slot, StopReason
from batchctl.core.model.reports import (
    Adopted,
    AtBarrier,
    Ended,
    Placed,
    Probed,
    Pull,
    Report,
    SetUp,
    Started,
    Unstarted,
)
from batchctl.core.model.transitions import JobState, TaskState
from batchctl.core.scheduler import job_prefetch, task_prefetch
from batchctl.core.state.live import LiveJob
from batchctl.core.state.state import State

_FORGOTTEN = Failure(FailureKind.LOST, "lost: its node has no record of it, so its outcome is unknown")
# Cached, because looking up an enum's member is slow.
_ASSIGNED, _RUNNING, _FAILED = TaskState.ASSIGNED, TaskState.RUNNING, TaskState.FAILED


def on_report(state: State, report: Report, now: float) -> None:
    attempt = state.attempt_on_node(report.attempt_id)
    if attempt is None:
        # The result is stored already, but an earlier server may have died before it acknowledged the result.
        if isinstance(report, Ended):
            state.decision.acknowledged.append(report.attempt_id)
        return
    live = state.live[attempt.id.job_id]
    if live.prefetched:
        if isinstance(report, Adopted | Unstarted):
            _on_prefetched_job_not_begun(state, live, attempt, report, now)
            return
        first = report.started if isinstance(report, Ended) and report.started else report
        attempt = job_prefetch.note_begun(state, live, attempt, getattr(first, "time", now), now)
    if live.unconfirmed and isinstance(report, Ended | Adopted | Unstarted):
        live.unconfirmed.pop(attempt.id.task_index, None)
        state.mark_changed(live)

    match report:
        case Ended():
            _on_ended(state, live, attempt, report, now)
        case Started():
            _on_started(state, live, attempt, report, now)
        case Pull():
            state.put_attempt(replace(attempt, pull_started_at=report.time, pulled_at=report.end))
        case SetUp():
            state.put_attempt(replace(attempt, set_up_at=report.time))
        case Probed():
            _on_probed(state, attempt, report)
        case Placed():
            _on_placed(state, live, attempt, report)
        case AtBarrier():
            gangs.on_barrier(state, live, report)
        case Adopted():
            _on_adopted(state, live, attempt, now)
        case Unstarted():
            _on_unstarted(state, live, attempt, report, now)


def _on_started(state: State, live: LiveJob, attempt: Attempt, report: Started, now: float) -> None:
    if attempt.state is _RUNNING:
        return
    if attempt.stop_reason and attempt.stop_reason is StopReason.WITHDRAWN:  # The recall came too late.
        attempt = replace(attempt, stopped_at=None, stop_reason=None)
    set_up_at = None if live.job.policy.has_setup else report.time
    attempt = replace(attempt, state=_RUNNING, pid=report.pid, started_at=report.time, set_up_at=set_up_at)
    state.put_attempt(attempt)
    state.emit_task_event(TaskEventType.STARTED, attempt, now)
    if live.job.started_at is None:
        state.put_job(replace(live.job, started_at=report.time))
    if live.job.state is JobState.QUEUED:
        state.put_job(replace(live.job, state=JobState.RUNNING))
        state.emit_job_event(JobEventType.STARTED, live.job, now)


def _on_ended(state: State, live: LiveJob, attempt: Attempt, report: Ended, now: float) -> None:
    if attempt.state is _ASSIGNED and (started := _start_implied_by(report)):
        _on_started(state, live, attempt, started, now)
        attempt = live.on_nodes[attempt.id.task_index]
    if report.warning and not live.job.warning:
        state.put_job(replace(live.job, warning=report.warning))
    if live.job.policy.is_gang:
        gangs.on_task_left(state, live, report, now)
        return

    state.decision.acknowledged.append(attempt.id)
    ended = outcomes.as_ended(state, live, attempt, report)
    changes = state.changes_for(live.job)
    if changes and not live.job.is_stopping:
        changes.ended.append(ended)
    if live.job.replicas is not None:  # A replica is not retried: the job's next task replaces it.
        state.put_attempt(ended)
        end_job_if_done(state, live, report.time, now)
        return

    if attempt.started_at is not None:
        duration = report.time - attempt.started_at
        live.mean_duration = task_prefetch.moving_average(live.mean_duration, duration)
        job_prefetch.note_duration(state, live.job, duration, now)

    retry = None
    if ended.state is _FAILED and not live.is_cancelled(attempt):
        retry = outcomes.retry_of(live.job.policy, ended, now)
    if retry:
        outcomes.retry_task(state, ended, retry, now)
    else:
        outcomes.end_task(state, live, ended, now)


def _start_implied_by(report: Ended) -> Started | None:
    if report.started or report.stopped or report.failure:
        return report.started
    return Started(report.attempt_id, report.time, pid=None)  # It succeeded, so it started, and that report was lost.


def _on_probed(state: State, attempt: Attempt, report: Probed) -> None:
    """A replica's setup is over when its probe first passes."""
    if not attempt.set_up_at and not report.error:
        attempt = replace(attempt, set_up_at=report.time)
    state.put_attempt(replace(attempt, address=report.address, probe_error=report.error))


def _on_placed(state: State, live: LiveJob, attempt: Attempt, report: Placed) -> None:
    """Moves the attempt's slot, with all that is in it, to where the engine has put it."""
    assert attempt.slot
    moved = Slot(attempt.slot.number, report.node, report.gpus)
    if moved == attempt.slot:
        return
    slot = live.slots[attempt.slot]
    for in_slot in slot.attempts():
        state.put_attempt(replace(in_slot, slot=moved))
    live.slots[moved].is_sealed = slot.is_sealed


def _on_adopted(state: State, live: LiveJob, attempt: Attempt, now: float) -> None:
    """Repeats the orders that an earlier server may have committed and died before it could send."""
    state.emit_task_event(TaskEventType.ADOPTED, attempt, now, "found again on its node")
    if attempt.slot:
        live.slots[attempt.slot].drain_order = None
    if attempt.stop_reason is StopReason.WITHDRAWN and not live.job.is_stopping:
        state.decision.orders.append(Recall(attempt.id))
    elif live.is_cancelled(attempt) or attempt.stop_reason:
        state.decision.orders.append(Stop(attempt.id))
    elif live.job.policy.held and not live.job.policy.is_gang:
        state.decision.orders.append(Recall(attempt.id))


def _on_unstarted(state: State, live: LiveJob, attempt: Attempt, report: Unstarted, now: float) -> None:
    if attempt.state is _RUNNING:
        _on_ended(state, live, attempt, Ended(attempt.id, now, failure=_FORGOTTEN), now)
    elif live.job.policy.is_gang:
        gangs.on_task_left(state, live, report, now)
    else:
        outcomes.requeue_unstarted(state, live, attempt, now)


def _on_prefetched_job_not_begun(
    state: State, live: LiveJob, attempt: Attempt, report: Adopted | Unstarted, now: float
) -> None:
    if isinstance(report, Adopted):
        # A new server does not know the order of a slot's jobs, and so takes them all back.
        order = Stop(attempt.id) if live.job.is_stopping else Recall(attempt.id)
        state.decision.orders.insert(0, order)
        return
    job_prefetch.note_returned(state, live, attempt)
    if live.job.is_stopping:
        state.put_job(replace(live.job, cancelled=1))
        end_job_if_done(state, live, now, now)
