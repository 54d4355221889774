"""The controller that releases or fails a job, or one of its tasks, when a job that it waits for starts or ends.

A dependency is settled in the commit of that start or end, and what follows is stored in the waiting job's record. So a
new server has nothing to catch up with.
"""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from batchctl.core.controllers.controller import Action, Controller, Fail
from batchctl.core.inputs.job_end import cancel_attempt, end_job_if_done
from batchctl.core.model.records import Attempt, AttemptId, Failure, FailureKind, Job
from batchctl.core.state.live import LiveJob
from batchctl.core.state.state import State
from batchctl.spec.spec import Condition, Dependency

# These go by the names of the final states, which jobs and tasks have in common.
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
    """A job that others wait for, just after it or one of its attempts has started or ended."""

    job: Job
    attempt: Attempt | None  # None if it is the job itself that has started or ended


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
        verdict = _verdict_on(dependency, observed, now)
        if verdict is None:
            continue
        is_last_chance = len(desired.awaited) == 1 and len(actions) == len(awaited) - 1
        if not verdict.problem:
            start_after = verdict.time + dependency.delay if dependency.delay else None
            actions.append(Release(job.id, dependency, start_after, is_enough=job.policy.after_any))
            if job.policy.after_any:
                break
        elif job.policy.after_any and not is_last_chance:  # Another dependency may still be met.
            actions.append(Release(job.id, dependency))
        elif job.policy.wait_if_unmet:
            return [WaitForever(job.id, other.id)]
        else:
            is_unneeded = dependency.task_index is None and makes_unneeded(other, dependency.condition)
            return [Fail(job.id, Failure(FailureKind.DEPENDENCY, verdict.problem), is_unneeded)]
    if other.id in desired.same_index_jobs:
        actions += _for_same_index(desired, observed)
    return actions


CONTROLLER = Controller(observe, reconcile, has_changes=lambda state: bool(state.dependents.changes))


def is_met(condition: Condition, ended: Job) -> bool:
    """Whether the way in which the job has ended meets the condition."""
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
    """Whether the dependency is now met or has failed. None while that is open."""
    job, attempt = observed
    condition = dependency.condition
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


def _for_same_index(live: LiveJob, observed: Observed) -> list[Action]:
    """Releases or cancels the task whose counterpart has ended, or all that are left once the other job has."""
    other, attempt = observed
    if attempt is None:
        return _after_same_index_job(live, other) if other.state.is_final else []

    index = attempt.id.task_index
    if not attempt.state.is_final or attempt.is_retried or live.has_ended(index):
        return []
    if problem := _by_outcome(Dependency(other.id, task_index=index), attempt.state, 0).problem:
        return [SkipTask(live.job.id, index, Failure(FailureKind.DEPENDENCY, problem))]
    for further in live.same_index_jobs.values():
        if further.job.id != other.id and (not further.has_ended(index) or further.job.policy.awaits_inputs):
            return []
    return [ReleaseTask(live.job.id, index)] if live.is_untried(index) else []


def _after_same_index_job(live: LiveJob, ended: Job) -> list[Action]:
    """The tasks that still wait have no counterpart, or one that never ran, or they wait for a further job too."""
    may_wait_for_further_job = len(live.same_index_jobs) > 1 and not ended.is_stopping
    if is_met(Condition.SUCCEEDED, ended) or may_wait_for_further_job:
        return [ReleaseFromSameIndex(live.job.id, ended.id)]
    failure = Failure(FailureKind.DEPENDENCY, describe_unmet(Dependency(ended.id), ended))
    return [FailRemainingTasks(live.job.id, failure)]


def _unmet(dependency: Dependency, outcome: str) -> str:
    return f"its dependency, {dependency.subject}, had to {dependency.condition.verb}, but {outcome}"


class Release(Struct, frozen=True):
    """The job no longer waits for this dependency."""

    job_id: int
    dependency: Dependency
    start_after: float | None = None  # the end of the dependency's delay
    is_enough: bool = False  # Nor does the job wait for any other dependency.

    def apply(self, state: State, now: float) -> None:
        live = state.live[self.job_id]
        live.settle(self.dependency)
        state.mark_changed(live)
        if self.is_enough:
            live.awaited.clear()
        if self.is_enough or self.start_after:
            policy = replace(live.job.policy, is_after_met=self.is_enough)
            if self.start_after:
                policy = replace(policy, start_after=max(self.start_after, policy.start_after or 0))
            state.put_job(replace(live.job, policy=policy))


class WaitForever(Struct, frozen=True):
    """The job stays queued and never starts, because of how the other job has ended."""

    job_id: int
    other_id: int

    def apply(self, state: State, now: float) -> None:
        live = state.live[self.job_id]
        live.awaited.clear()
        live.same_index_jobs.clear()
        state.put_job(replace(live.job, policy=replace(live.job.policy, unmet_dependency=self.other_id)))


class ReleaseTask(Struct, frozen=True):
    """Queues one task, whose counterparts have all succeeded."""

    job_id: int
    index: int

    def apply(self, state: State, now: float) -> None:
        state.put_attempt(Attempt(AttemptId(self.job_id, self.index, 0)))


class SkipTask(Struct, frozen=True):
    """Cancels a task that has not started. Its job goes on, and fails in the end."""

    job_id: int
    index: int
    failure: Failure

    def apply(self, state: State, now: float) -> None:
        live = state.live[self.job_id]
        state.put_job(replace(live.job, failure=live.job.failure or self.failure))
        cancel_attempt(state, Attempt(AttemptId(self.job_id, self.index, 0), failure=self.failure), now)
        end_job_if_done(state, live, now, now)


class ReleaseFromSameIndex(Struct, frozen=True):
    """No task of the job waits for a task of the other job any longer."""

    job_id: int
    other_id: int

    def apply(self, state: State, now: float) -> None:
        live = state.live[self.job_id]
        del live.same_index_jobs[self.other_id]
        state.mark_changed(live)


class FailRemainingTasks(Struct, frozen=True):
    """The job fails once the tasks that have been released have ended."""

    job_id: int
    failure: Failure

    def apply(self, state: State, now: float) -> None:
        live = state.live[self.job_id]
        live.same_index_jobs.clear()
        if live.has_untried_tasks:
            policy = replace(live.job.policy, has_unmet_tasks=True)
            state.put_job(replace(live.job, policy=policy, failure=live.job.failure or self.failure))
            end_job_if_done(state, live, now, now)
