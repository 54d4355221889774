"""The tasks of a gang pass barriers, end and are retried together.

One task's result means nothing until all have left their nodes, so it is held in memory until then, and is not
acknowledged. After a restart the engine reports it again, so a gang needs no stored record.
"""

import math
from enum import IntEnum, auto

from msgspec.structs import replace

from batchctl.core.inputs import outcomes
from batchctl.core.model.decision import Pass
from batchctl.core.model.records import Attempt, Failure, FailureKind, StopReason
from batchctl.core.model.reports import AtBarrier, Ended, Unstarted
from batchctl.core.model.transitions import TaskState
from batchctl.core.state.live import Gang, LiveJob
from batchctl.core.state.state import State

_NOT_STARTED = Failure(FailureKind.GANG, "not started: its node gave it back")


class _Blame(IntEnum):
    """Ranks a gang's results. The task whose result comes first in this order is blamed for the gang's end.

    A task that loses a peer fails too, often before the loss is reported, so a loss ranks above a failure.
    """

    EVICTED = auto()
    LOST = auto()
    FAILED = auto()
    UNSTARTED = auto()
    STOPPED = auto()
    NONE = auto()


def on_barrier(state: State, live: LiveJob, report: AtBarrier) -> None:
    gang = live.gang = live.gang or Gang()
    if report.attempt_id.task_index not in gang.results:
        _advance(state, live, gang, report.attempt_id.task_index, report.step)


def on_task_left(state: State, live: LiveJob, report: Ended | Unstarted, now: float) -> None:
    """Holds the task's result. The last result ends the gang, and the first failure stops its other tasks."""
    index = report.attempt_id.task_index
    gang = live.gang = live.gang or Gang()
    report = gang.results.setdefault(index, report)  # Keep the task's first result, even if its node dies afterwards.
    if len(gang.results) == len(live.on_nodes):
        _end_gang(state, live, gang, now)
    elif isinstance(report, Ended) and not report.failure and not report.stopped:
        _advance(state, live, gang, index, math.inf)  # A task that has succeeded is past every barrier.
    elif not gang.is_failing:
        gang.is_failing = True
        for other in list(live.on_nodes.values()):
            if other.id.task_index not in gang.results:
                state.stop_attempt(other, StopReason.GANG)


def _advance(state: State, live: LiveJob, gang: Gang, index: int, step: float) -> None:
    """Records that a task has reached a barrier, and lets the tasks pass once all have reached it."""
    passed_before = _reached_by_all(live, gang)
    gang.positions[index] = max(step, gang.positions.get(index, step))
    passed = _reached_by_all(live, gang)
    # A node that was out of reach reports its barriers again, and may have missed the order to pass the last one.
    to_notify = [index] if passed == passed_before else list(gang.positions)
    for task in to_notify:
        if gang.positions[task] == passed and task not in gang.results:
            state.decision.orders.append(Pass(live.on_nodes[task].id, int(gang.positions[task])))


def _reached_by_all(live: LiveJob, gang: Gang) -> float | None:
    """The step of the last barrier that every task of the gang has reached."""
    if len(gang.positions) < len(live.on_nodes):
        return None
    return min(gang.positions.values())


def _end_gang(state: State, live: LiveJob, gang: Gang, now: float) -> None:
    results = [(live.on_nodes[index], report) for index, report in gang.results.items()]
    live.gang = None
    state.decision.acknowledged += [attempt.id for attempt, report in results if isinstance(report, Ended)]
    if live.job.is_stopping or all(isinstance(report, Unstarted) for _, report in results):
        _end_separately(state, live, results, now)
        return

    attempts = [_as_ended(state, live, attempt, report, now) for attempt, report in results]
    attempts.sort(key=lambda attempt: (_blame(attempt), attempt.ended_at))
    culprit = attempts[0]
    retry = outcomes.retry_of(live.job.policy, culprit, now)
    stopped = Failure(FailureKind.GANG, f"stopped with its gang, because of task {culprit.id.task_index}")
    for attempt in attempts:
        is_bystander = attempt is not culprit and _blame(attempt) in (_Blame.UNSTARTED, _Blame.STOPPED)
        ended = replace(attempt, failure=stopped) if is_bystander else attempt
        if retry:
            retry_id = retry.id._replace(task_index=attempt.id.task_index)
            outcomes.retry_task(state, ended, replace(retry, id=retry_id), now)
        else:
            outcomes.end_task(state, live, ended, now)


def _end_separately(state: State, live: LiveJob, results: list[tuple[Attempt, Ended | Unstarted]], now: float) -> None:
    """For a gang that is being stopped or never started, where no task is to blame."""
    for attempt, report in sorted(results, key=lambda result: getattr(result[1], "time", now)):
        if isinstance(report, Ended):
            outcomes.end_task(state, live, outcomes.as_ended(state, live, attempt, report), now)
        else:
            outcomes.requeue_unstarted(state, live, attempt, now)


def _as_ended(state: State, live: LiveJob, attempt: Attempt, report: Ended | Unstarted, now: float) -> Attempt:
    if isinstance(report, Ended):
        return outcomes.as_ended(state, live, attempt, report)
    return replace(attempt, state=TaskState.FAILED, ended_at=now, failure=_NOT_STARTED)


def _blame(attempt: Attempt) -> _Blame:
    if attempt.failure is None:
        return _Blame.NONE
    match attempt.failure.kind:
        case FailureKind.LOST:
            return _Blame.LOST
        case FailureKind.GANG:
            return _Blame.UNSTARTED if attempt.failure is _NOT_STARTED else _Blame.STOPPED
        case FailureKind.DRAINED | FailureKind.PREEMPTED | FailureKind.REQUEUED:
            return _Blame.EVICTED
        case _:
            return _Blame.FAILED
