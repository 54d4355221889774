"""The controller that releases or fails a job, or one of its tasks, when a job that it waits for starts or ends.

A dependency is reconciled in the commit that settles it. So after a restart, those that the live records show as
settled need nothing more: what followed from them is in the waiting job's own record.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from batchctl.core.controllers.controller import (
    Action,
    Controller,
    Fail,
    FailRemainingTasks,
    Release,
    ReleaseCounterparts,
    ReleaseTask,
    SkipTask,
    WaitForever,
)
from batchctl.core.model.records import Attempt, Failure, FailureKind, Job
from batchctl.core.state.live import LiveJob
from batchctl.core.state.state import State
from batchctl.spec.spec import Condition, Dependency

# By the name of a final state, which jobs and tasks have in common.
_OUTCOMES = {"succeeded": "succeeded", "failed": "failed", "cancelled": "was cancelled"}
_MET_BY = {
    Condition.SUCCEEDED: {"succeeded"},
    Condition.SAME_INDEX: {"succeeded"},
    Condition.FAILED: {"failed"},
    Condition.UNSUCCESSFUL: {"failed", "cancelled"},
    Condition.FINISHED: set(_OUTCOMES),
    Condition.STARTED: set(_OUTCOMES),
}
_NEED_A_FAILURE = (Condition.FAILED, Condition.UNSUCCESSFUL)


class Observed(NamedTuple):
    job: Job
    attempt: Attempt | None  # None if it is the job that has started or ended


class _Verdict(NamedTuple):
    time: float
    problem: str = ""  # empty if the dependency is met


def observe(state: State, now: float, may_start: bool) -> Iterator[tuple[LiveJob, Observed]]:
    while state.dependents.changes:  # It grows whenever a job or a task is ended here.
        job_id, other, attempt = state.dependents.changes.popleft()
        if (live := state.live.get(job_id)) and not live.job.is_stopping:
            yield live, Observed(other, attempt)


def reconcile(desired: LiveJob, observed: Observed, now: float) -> list[Action]:
    job, other = desired.job, observed.job
    actions: list[Action] = []
    awaited = desired.awaited.get(other.id, ())
    for dependency in awaited:
        if not (verdict := _verdict_on(dependency, observed, now)):
            continue
        is_last_chance = len(desired.awaited) == 1 and len(actions) == len(awaited) - 1
        if not verdict.problem:
            start_after = verdict.time + dependency.delay if dependency.delay else None
            actions.append(Release(job.id, dependency, start_after, is_enough=job.policy.after_any))
            if job.policy.after_any:
                break
        elif job.policy.after_any and not is_last_chance:
            actions.append(Release(job.id, dependency))
        elif job.policy.wait_if_unmet:
            return [WaitForever(job.id, other.id)]
        else:
            is_unneeded = dependency.task_index is None and makes_unneeded(other, dependency.condition)
            return [Fail(job.id, Failure(FailureKind.DEPENDENCY, verdict.problem), is_unneeded)]
    return [*actions, *_for_same_index(desired, observed)] if other.id in desired.counterparts else actions


CONTROLLER = Controller(observe, reconcile)


def is_met(condition: Condition, ended: Job) -> bool:
    if condition in _NEED_A_FAILURE and ended.is_unneeded:  # Its state is FAILED only because it never ran.
        return False
    return ended.state in _MET_BY[condition]


def describe_unmet(dependency: Dependency, ended: Job) -> str:
    return _unmet(dependency, "was not needed" if ended.is_unneeded else _OUTCOMES[ended.state])


def makes_unneeded(ended: Job, condition: Condition) -> bool:
    """Whether a job with this dependency on `ended` only waited for a failure that did not come."""
    if condition in _NEED_A_FAILURE and ended.state == "succeeded":
        return True
    return condition not in (Condition.FINISHED, Condition.STARTED) and ended.is_unneeded


def _verdict_on(dependency: Dependency, observed: Observed, now: float) -> _Verdict | None:
    """None while it may still be met."""
    (job, attempt), condition = observed, dependency.condition
    if attempt:
        if dependency.task_index != attempt.id.task_index:
            return None
        if condition is Condition.STARTED and attempt.has_begun:
            return _Verdict(attempt.started_at or now)
        if not attempt.state.is_final or attempt.is_retried:
            return None
        return _by_outcome(dependency, attempt.state, attempt.ended_at or now)
    if dependency.task_index is not None:  # Every task that had an attempt was observed before its job's end.
        return _by_outcome(dependency, "cancelled", job.ended_at or now) if job.state.is_final else None
    if condition is Condition.STARTED and job.started_at is not None:
        return _Verdict(job.started_at)
    if not job.state.is_final:
        return None
    return _Verdict(job.ended_at or now, "" if is_met(condition, job) else describe_unmet(dependency, job))


def _by_outcome(dependency: Dependency, state: str, time: float) -> _Verdict:
    return _Verdict(time, "" if state in _MET_BY[dependency.condition] else _unmet(dependency, _OUTCOMES[state]))


def _for_same_index(live: LiveJob, observed: Observed) -> Sequence[Action]:
    job_id, (other, attempt) = live.job.id, observed
    if attempt is None:
        if not other.state.is_final:
            return ()
        # The tasks that are still fresh have no counterpart, or one that never ran, or wait for a further job.
        if is_met(Condition.SUCCEEDED, other) or not (other.is_stopping or len(live.counterparts) == 1):
            return [ReleaseCounterparts(job_id, other.id)]
        return [
            FailRemainingTasks(job_id, Failure(FailureKind.DEPENDENCY, describe_unmet(Dependency(other.id), other)))
        ]
    index = attempt.id.task_index
    if not attempt.state.is_final or attempt.is_retried or live.has_ended(index):
        return ()
    if problem := _by_outcome(Dependency(other.id, task_index=index), attempt.state, 0).problem:
        return [SkipTask(job_id, index, Failure(FailureKind.DEPENDENCY, problem))]
    others = (one for one in live.counterparts.values() if one.job.id != other.id)
    is_last = all(one.has_ended(index) and not one.job.policy.awaits_inputs for one in others)
    return [ReleaseTask(job_id, index)] if is_last and live.is_fresh(index) else ()


def _unmet(dependency: Dependency, outcome: str) -> str:
    return f"its dependency, {dependency.subject}, had to {dependency.condition.verb}, but {outcome}"
