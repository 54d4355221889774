"""Applies engines' reports to attempts, and decides what follows an end: the end of the task, or a retry.

The tasks of a gang pass barriers, end and are retried together.
"""

import math
import zlib
from enum import IntEnum, auto

from msgspec.structs import replace

from batchctl import units
from batchctl.core.inputs.job_end import cancel_attempt, end_job_if_done, stop_job
from batchctl.core.model.decision import Pass, Recall, Stop
from batchctl.core.model.events import JobEventType, TaskEventType
from batchctl.core.model.records import Attempt, Failure, FailureKind, StopReason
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
from batchctl.core.state.live import Gang, LiveJob
from batchctl.core.state.state import State
from batchctl.spec.spec import Retries

_FORGOTTEN = Failure(FailureKind.LOST, "lost: its node has no record of it, so its outcome is unknown")
_STOPPED_ELSEWHERE = Failure(FailureKind.LOST, "lost: it was stopped on its node, and not by this server")
_NOT_STARTED = Failure(FailureKind.GANG, "not started: its node gave it back")
_END_EVENTS = {
    TaskState.SUCCEEDED: TaskEventType.SUCCEEDED,
    TaskState.FAILED: TaskEventType.FAILED,
    TaskState.CANCELLED: TaskEventType.CANCELLED,
}
# After these a task is queued again at once, and no retry is spent.
_BLAMELESS = (FailureKind.DRAINED, FailureKind.PREEMPTED, FailureKind.REQUEUED, FailureKind.GANG)
_JITTER = 0.25
_MOST_DOUBLINGS = 64


def on_report(state: State, report: Report, now: float) -> None:
    live = state.live.get(report.attempt_id.job_id)
    attempt = (live.on_nodes.get(report.attempt_id.task_index) or live.prefetched) if live else None
    if live is None or attempt is None or attempt.id != report.attempt_id:
        # The result is already stored, but an earlier server may have died before acknowledging it.
        if isinstance(report, Ended):
            state.decision.acknowledged.append(report.attempt_id)
        return
    if live.prefetched:
        if isinstance(report, Adopted | Unstarted):
            _on_still_waiting(state, live, attempt, report, now)
            return
        attempt = job_prefetch.note_begun(state, live, attempt, getattr(report, "time", now), now)
    if live.unconfirmed and isinstance(report, Ended | Adopted | Unstarted):
        live.unconfirmed.pop(attempt.id.task_index, None)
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
        case Probed():
            set_up_at = attempt.set_up_at or (None if report.error else report.time)
            state.put_attempt(replace(attempt, set_up_at=set_up_at, address=report.address, probe_error=report.error))
        case Placed():
            task_prefetch.move(state, live, attempt, report)
        case AtBarrier():
            _on_barrier(state, live, report)
        case Adopted():
            _on_adopted(state, live, attempt, now)
        case Unstarted():
            _on_unstarted(state, live, attempt, report, now)


def _on_still_waiting(state: State, live: LiveJob, attempt: Attempt, report: Adopted | Unstarted, now: float) -> None:
    """For a prefetched job. A new server does not know the order of a slot's jobs, and so takes them all back."""
    if isinstance(report, Adopted):
        state.decision.orders.insert(0, Stop(attempt.id) if live.job.is_stopping else Recall(attempt.id))
        return
    job_prefetch.note_returned(state, live, attempt)
    if live.job.is_stopping:
        state.put_job(replace(live.job, cancelled=1))
        end_job_if_done(state, live, now, now)


def _on_started(state: State, live: LiveJob, attempt: Attempt, report: Started, now: float) -> None:
    if attempt.state is TaskState.RUNNING:
        return
    if attempt.stop_reason and attempt.stop_reason is StopReason.WITHDRAWN:
        attempt = replace(attempt, stopped_at=None, stop_reason=None)
    set_up_at = None if live.job.policy.has_setup else report.time
    attempt = replace(attempt, state=TaskState.RUNNING, pid=report.pid, started_at=report.time, set_up_at=set_up_at)
    state.put_attempt(attempt)
    state.emit_task_event(TaskEventType.STARTED, attempt, now)
    if live.job.started_at is None:
        state.put_job(replace(live.job, started_at=report.time))
    if live.job.state is JobState.QUEUED:
        state.put_job(replace(live.job, state=JobState.RUNNING))
        state.emit_job_event(JobEventType.STARTED, live.job, now)


def _on_ended(state: State, live: LiveJob, attempt: Attempt, report: Ended, now: float) -> None:
    if report.warning and not live.job.warning:
        state.put_job(replace(live.job, warning=report.warning))
    if attempt.state is TaskState.ASSIGNED and not report.stopped and not report.failure:
        # The Started report was lost.
        _on_started(state, live, attempt, Started(attempt.id, report.time, pid=None), now)
        attempt = live.on_nodes[attempt.id.task_index]
    if live.job.policy.is_gang:
        _on_gang_task_left(state, live, report, now)
        return

    state.decision.acknowledged.append(attempt.id)
    ended = _with_outcome(state, live, attempt, report)
    if (changes := state.changes_for(live.job)) and not live.job.is_stopping:
        changes.ended.append(ended)
    if live.job.replicas is not None:  # A replica is not retried: the job's next task replaces it.
        state.put_attempt(ended)
        end_job_if_done(state, live, report.time, now)
        return
    if attempt.started_at is not None:
        task_prefetch.note_duration(live, report.time - attempt.started_at)
        job_prefetch.note_duration(state, live.job, report.time - attempt.started_at, now)
    may_retry = ended.state is TaskState.FAILED and not (_is_unwanted(live, attempt) or live.job.policy.is_interactive)
    _store(state, live, ended, _successor(live.job.policy.retries, ended, now) if may_retry else None, now)


def _on_adopted(state: State, live: LiveJob, attempt: Attempt, now: float) -> None:
    state.emit_task_event(TaskEventType.ADOPTED, attempt, now, "found again on its node")
    # The server may have died between committing a change and acting on it.
    if attempt.slot:
        live.slots[attempt.slot].drain_order = None
    if attempt.stop_reason is StopReason.WITHDRAWN and not live.job.is_stopping:
        state.decision.orders.append(Recall(attempt.id))
    elif _is_unwanted(live, attempt) or attempt.stop_reason:
        state.decision.orders.append(Stop(attempt.id))
    elif live.job.policy.held and not live.job.policy.is_gang:
        state.decision.orders.append(Recall(attempt.id))


def _on_unstarted(state: State, live: LiveJob, attempt: Attempt, report: Unstarted, now: float) -> None:
    if attempt.state is TaskState.RUNNING:
        _on_ended(state, live, attempt, Ended(attempt.id, now, failure=_FORGOTTEN), now)
    elif live.job.policy.is_gang:
        _on_gang_task_left(state, live, report, now)
    else:
        _requeue(state, live, attempt, now)


def _is_unwanted(live: LiveJob, attempt: Attempt) -> bool:
    return live.job.is_stopping or attempt.stopped_at is not None


def _with_outcome(state: State, live: LiveJob, attempt: Attempt, report: Ended) -> Attempt:
    """The attempt as the report leaves it. It is not stored yet."""
    failure = report.failure
    may_be_interrupted = (attempt.stop_reason or report.stopped or failure) and not _is_unwanted(live, attempt)
    if may_be_interrupted and (interruption := _interruption(state, live, attempt, report)):
        final, failure = TaskState.FAILED, interruption
    elif report.stopped:
        final = TaskState.CANCELLED
    else:
        final = TaskState.FAILED if failure else TaskState.SUCCEEDED
    return replace(
        attempt,
        state=final,
        stopped_at=report.warned_at or attempt.stopped_at,
        collecting_at=report.collecting_at,
        ended_at=report.time,
        exit_code=report.exit_code,
        signal=report.signal,
        failure=failure,
        peak_memory=report.peak_memory,
        cpu_time=report.cpu_time,
        result=report.result,
        log_size=report.log_size,
    )


def _store(state: State, live: LiveJob, attempt: Attempt, successor: Attempt | None, now: float) -> None:
    if successor:
        attempt = replace(attempt, is_retried=True)
        state.put_attempt(attempt)
        state.put_attempt(successor)
        delay = math.ceil((successor.not_before or now) - now)
        state.emit_task_event(_END_EVENTS[attempt.state], attempt, now, delay=delay)
        return

    state.put_attempt(attempt)
    state.emit_task_event(_END_EVENTS[attempt.state], attempt, now)
    if (live.job.total == 1 and not live.job.policy.is_open) or (
        live.job.policy.leader_only and not attempt.id.task_index
    ):
        state.put_job(replace(live.job, exit_code=attempt.shell_exit_code))
    if attempt.failure and attempt.state is TaskState.FAILED and not live.job.is_stopping:
        _on_task_failed(state, live, attempt.id.task_index, attempt.failure, now)
    end_job_if_done(state, live, attempt.ended_at or now, now)


def _requeue(state: State, live: LiveJob, attempt: Attempt, now: float) -> None:
    """Returns an attempt that never started to the queue."""
    if _is_unwanted(live, attempt):
        cancel_attempt(state, attempt, now)
        end_job_if_done(state, live, now, now)
    elif attempt.slot:
        task_prefetch.note_returned(live, attempt.slot)
        attempt = Attempt(attempt.id, losses=attempt.losses, requeues=attempt.requeues, not_before=attempt.not_before)
        state.put_attempt(attempt)
        state.emit_task_event(TaskEventType.REQUEUED, attempt, now, "never started, so it waits again")


def _interruption(state: State, live: LiveJob, attempt: Attempt, report: Ended) -> Failure | None:
    """The failure of an attempt that is still wanted, if it was ended through no fault of its own."""
    if attempt.stop_reason is StopReason.REQUEUED:  # A task that requeues itself may exit before the stop reaches it.
        return Failure(FailureKind.REQUEUED, f"requeued by {attempt.stopped_by}")
    node = attempt.slot.node if attempt.slot else ""
    if report.stopped:
        reason = attempt.stop_reason
    elif report.failure and report.failure.kind is FailureKind.LOST and node in state.drains:
        reason = None if state.drains[node].deadline is None else StopReason.DRAINED  # A preempted node may go early.
    else:
        return None
    if reason is StopReason.DRAINED:
        return Failure(FailureKind.DRAINED, f"its node, {node}, was drained")
    if reason is StopReason.PREEMPTED:
        return Failure(FailureKind.PREEMPTED, f"preempted for {attempt.stopped_by}")
    if reason is StopReason.GANG:
        return Failure(FailureKind.GANG, "stopped with its gang")
    # A replica may leave by itself, as a pool's worker does when it is recycled.
    return _STOPPED_ELSEWHERE if report.stopped and live.job.replicas is None else None


def _on_task_failed(state: State, live: LiveJob, index: int, failure: Failure, now: float) -> None:
    job = live.job
    first = job.failure or (replace(failure, message=f"task {index}: {failure.message}") if job.total > 1 else failure)
    if job.unfinished and job.failed == job.policy.max_failures:
        message = f"stopped after {units.count(job.failed, 'failed task')}, which is its limit; {first.message}"
        stop_job(state, live, Failure(FailureKind.MAX_FAILURES, message, first.in_setup), now)
    else:
        state.put_job(replace(job, failure=first))


def _successor(rules: Retries, failed: Attempt, now: float) -> Attempt | None:
    kind = failed.failure and failed.failure.kind
    attempt_id = failed.id._replace(number=failed.id.number + 1)
    if kind in _BLAMELESS:
        preempted_for = failed.stopped_by if kind is FailureKind.PREEMPTED else None
        return Attempt(attempt_id, losses=failed.losses, requeues=failed.requeues + 1, stopped_by=preempted_for)
    was_lost = kind is FailureKind.LOST
    if not (failed.losses < rules.after_loss if was_lost else _may_follow_failure(rules, failed)):
        return None
    return Attempt(
        attempt_id, losses=failed.losses + was_lost, requeues=failed.requeues, not_before=now + _delay(rules, failed)
    )


def _may_follow_failure(rules: Retries, failed: Attempt) -> bool:
    code = failed.failure_code
    is_ruled_out = code in rules.never_on or (bool(rules.only_on) and code not in rules.only_on)
    return failed.id.number - failed.losses - failed.requeues < rules.after_failure and not is_ruled_out


def _delay(rules: Retries, failed: Attempt) -> float:
    # The jitter only has to differ between tasks that fail together, so a hash will do, and keeps `core` pure.
    chance = zlib.crc32(str(failed.id).encode()) / 2**32
    doublings = min(failed.id.number - failed.requeues, _MOST_DOUBLINGS)
    return min(rules.delay * 2.0**doublings, rules.max_delay) * (1 + _JITTER * chance)


class _Blame(IntEnum):
    """Ranks a gang's results: the first in this order is blamed for the gang's end.

    A task that loses a peer fails too, often before the loss is reported, so a loss ranks above a failure.
    """

    EVICTED = auto()
    LOST = auto()
    FAILED = auto()
    UNSTARTED = auto()
    STOPPED = auto()
    NONE = auto()


def _on_barrier(state: State, live: LiveJob, report: AtBarrier) -> None:
    gang = live.gang = live.gang or Gang()
    if report.attempt_id.task_index not in gang.results:
        _note_position(state, live, gang, report.attempt_id.task_index, report.step)


def _on_gang_task_left(state: State, live: LiveJob, report: Ended | Unstarted, now: float) -> None:
    """One task's result means nothing until all have left their nodes, so it is held in memory until then.

    It is not acknowledged either. After a restart the engine reports it again, and the gang needs no record.
    """
    index = report.attempt_id.task_index
    gang = live.gang = live.gang or Gang()
    report = gang.results.setdefault(index, report)  # Keep the task's first result, even if its node dies afterwards.
    if len(gang.results) == len(live.on_nodes):
        _end_gang(state, live, gang, now)
    elif isinstance(report, Ended) and not report.failure and not report.stopped:
        _note_position(state, live, gang, index, math.inf)
    elif not gang.is_broken:
        gang.is_broken = True
        for other in [attempt for n, attempt in live.on_nodes.items() if n not in gang.results]:
            state.stop_attempt(other, StopReason.GANG)


def _note_position(state: State, live: LiveJob, gang: Gang, index: int, step: float) -> None:
    """A node that was out of reach reports its barriers again, and may have missed the order to pass the last."""
    was_open = _open_barrier(live, gang)
    gang.positions[index] = max(step, gang.positions.get(index, step))
    is_open = _open_barrier(live, gang)
    for n in gang.positions if is_open != was_open else [index]:
        if gang.positions[n] == is_open and n not in gang.results:
            state.decision.orders.append(Pass(live.on_nodes[n].id, int(gang.positions[n])))


def _open_barrier(live: LiveJob, gang: Gang) -> float | None:
    """The step of the last barrier that every task of the gang has reached."""
    return min(gang.positions.values()) if len(gang.positions) == len(live.on_nodes) else None


def _end_gang(state: State, live: LiveJob, gang: Gang, now: float) -> None:
    results = [(live.on_nodes[index], report) for index, report in gang.results.items()]
    live.gang = None
    state.decision.acknowledged += [attempt.id for attempt, report in results if isinstance(report, Ended)]
    if live.job.is_stopping or all(isinstance(report, Unstarted) for _, report in results):
        for attempt, report in sorted(results, key=lambda result: getattr(result[1], "time", now)):
            if isinstance(report, Ended):
                _store(state, live, _with_outcome(state, live, attempt, report), None, now)
            else:
                _requeue(state, live, attempt, now)
        return

    attempts = [_gang_outcome(state, live, attempt, report, now) for attempt, report in results]
    attempts.sort(key=lambda attempt: (_blame(attempt), attempt.ended_at))
    culprit = attempts[0]
    may_retry = culprit.failure and not live.job.policy.is_interactive
    successor = _successor(live.job.policy.retries, culprit, now) if may_retry else None
    with_it = Failure(FailureKind.GANG, f"stopped with its gang, because of task {culprit.id.task_index}")
    for attempt in attempts:
        is_bystander = attempt is not culprit and _blame(attempt) in (_Blame.UNSTARTED, _Blame.STOPPED)
        own = successor and replace(successor, id=successor.id._replace(task_index=attempt.id.task_index))
        _store(state, live, replace(attempt, failure=with_it) if is_bystander else attempt, own, now)


def _gang_outcome(state: State, live: LiveJob, attempt: Attempt, report: Ended | Unstarted, now: float) -> Attempt:
    if isinstance(report, Ended):
        return _with_outcome(state, live, attempt, report)
    return replace(attempt, state=TaskState.FAILED, ended_at=now, failure=_NOT_STARTED)


def _blame(attempt: Attempt) -> _Blame:
    match attempt.failure and attempt.failure.kind:
        case None:
            return _Blame.NONE
        case FailureKind.LOST:
            return _Blame.LOST
        case FailureKind.GANG:
            return _Blame.UNSTARTED if attempt.failure is _NOT_STARTED else _Blame.STOPPED
        case FailureKind.DRAINED | FailureKind.PREEMPTED | FailureKind.REQUEUED:
            return _Blame.EVICTED
        case _:
            return _Blame.FAILED
