"""The controller that submits a job's `on_failure` or `on_success` line, in the commit in which the job ends."""

from collections.abc import Iterator

from batchctl.core.controllers.controller import Action, Controller, Submit
from batchctl.core.model.records import Job
from batchctl.core.model.transitions import JobState
from batchctl.core.state.state import State
from batchctl.spec import limits
from batchctl.spec.spec import ENDED_JOB_VARIABLE, MILLI, JobSpec, Policy, Shape, Step, Submission


def observe(state: State, now: float, may_start: bool) -> Iterator[tuple[Submission, Job]]:
    while state.ended_with_follow_ups:
        job = state.ended_with_follow_ups.popleft()
        yield state.submission(job.id), job


def reconcile(desired: Submission, observed: Job, now: float) -> list[Action]:
    follow_up = _follow_up(desired, observed)
    return [Submit(follow_up)] if follow_up else []


CONTROLLER = Controller(observe, reconcile, has_changes=lambda state: bool(state.ended_with_follow_ups))


def _follow_up(ended: Submission, job: Job) -> Submission | None:
    """The job to submit, if any. It runs in the ended job's directory and with its variables.

    It needs no check against limits, as it takes the place of a job that needed at least as much.
    """
    spec = ended.spec
    if job.state is JobState.SUCCEEDED:
        line, suffix = spec.on_success, "on-success"
    elif job.state is JobState.FAILED and not job.is_unneeded:
        line, suffix = spec.on_failure, "on-failure"
    else:
        return None
    if not line:
        return None
    follow_up = JobSpec(
        name=f"{spec.name[: limits.NAME_LENGTH] or job.id}-{suffix}",
        labels=spec.labels,
        steps=(Step(script=line),),
        env={**spec.env, ENDED_JOB_VARIABLE: str(job.id)},
        secrets=spec.secrets,
        secret_refs=spec.secret_refs,
        trace=spec.trace,
        workdir=spec.workdir,
        snapshot=spec.snapshot,
        workdir_tree=spec.workdir_tree,
        policy=Policy(Shape(min(job.policy.shape.cpu_milli, MILLI)), job.policy.priority),
    )
    return Submission(follow_up, job.user, ended.inheritance, claimed_user=job.claimed_user, os_user=job.os_user)
