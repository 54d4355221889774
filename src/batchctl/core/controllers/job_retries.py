"""Which jobs `batchctl retry` may run again, and what the new jobs wait for.

The `find` that these functions take must know deleted jobs too.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from batchctl.core.controllers.dependencies import describe_unmet, is_met
from batchctl.core.controllers.pipelines import Pipeline
from batchctl.core.inputs.submit import FindJob
from batchctl.core.model.records import Job
from batchctl.errors import WrongState
from batchctl.spec.spec import Dependency

_IDS_ECHOED = 5


class JobRetry(NamedTuple):
    """A job that is to run again, as a new job."""

    job: Job
    after: tuple[Dependency, ...]  # without the jobs that run again with it
    is_whole: bool  # It runs all of its tasks, and not only those that did not succeed.


def plan_for_job(job: Job, find: FindJob, *, again: bool, ignore_dependencies: bool) -> JobRetry:
    """Refuses a job that cannot be retried. With `again`, one that has been retried before can."""
    if not job.state.is_final:
        raise WrongState(f"job {job.id} has not ended. Wait for it, or cancel it first.", field="job_id")
    if job.succeeded == job.total:
        raise WrongState(f"every task of job {job.id} succeeded, so there is nothing to retry.", field="job_id")
    if job.policy.is_interactive:
        raise WrongState(f"job {job.id} read a client's stdin, which is not kept. Run it anew.", field="job_id")
    if job.retried_by and not again:
        raise WrongState(
            f"job {job.id} was already retried by job {job.retried_by}. To run the same tasks once more, use `again`.",
            mentions=["again"],
            field="job_id",
        )
    if ignore_dependencies:
        return JobRetry(job, (), is_whole=False)
    try:
        return JobRetry(job, _kept(job, job.policy.after, find), is_whole=False)
    except WrongState as error:
        problem = f"{error.problem} To run it anyway, use `ignore_dependencies`."
        raise WrongState(problem, field="job_id", mentions=["ignore_dependencies"]) from None


def plan_for_pipeline(pipeline: Pipeline, own_ids: Collection[int], find: FindJob) -> list[JobRetry]:
    """The members that failed or were cancelled, and those that follow them, unless a dependency forbids it.

    `own_ids` are all jobs that the pipeline ever had.
    """
    retries: dict[int, JobRetry] = {}
    refusals = []
    for member in pipeline.members:
        job = member.job
        # It used the results of a job that runs again, so its own are out of date, even where it succeeded.
        is_stale = any(other.job_id in retries for other in member.after)
        if not (member.has_failed or is_stale):
            continue
        if not job.state.is_final:
            problem = f"job {job.id} follows one that did not succeed, and has not ended."
            raise WrongState(f"{problem} Wait for it, or cancel it first.", field="job_id")
        inside = tuple(other for other in member.after if other.job_id not in retries)
        outside = [other for other in job.policy.after if other.job_id not in own_ids]
        try:
            after = _kept(job, [*outside, *member.after_deleted], find)
            # A member that is not needed keeps the dependency that says so, and its new job ends at once.
            after += inside if member.is_spared else _kept(job, inside, find)
        except WrongState as refusal:
            refusals.append(refusal)
            continue
        # A job can be stopped just as its last task succeeds.
        retries[job.id] = JobRetry(job, after, is_whole=is_stale or job.succeeded == job.total)
    if not retries:
        raise refusals[0] if refusals else _nothing_to_retry(pipeline)
    return list(retries.values())


def _kept(job: Job, after: Iterable[Dependency], find: FindJob) -> tuple[Dependency, ...]:
    """The dependencies that a retry keeps. An unmet one whose job was retried is replaced by that retry."""
    if job.policy.is_after_met:
        return ()
    kept = []
    for dependency in after:
        if dependency.task_index is not None and job.started_at is not None:  # The job started, so this was met.
            continue
        other = find(dependency.job_id)
        while other and other.retried_by and not is_met(dependency.condition, other):
            other = find(other.retried_by)
        if other is None:  # Format 1 kept nothing of a deleted job.
            if job.started_at is None and not job.failed:
                problem = f"its dependency, job {dependency.job_id}, was deleted, and how it ended is not known"
                raise WrongState(f"job {job.id} cannot run again: {problem}.", field="job_id")
            continue
        renewed = replace(dependency, job_id=other.id)
        # Only the controller can judge a dependency on one task, or whether any of several is met.
        is_decided = dependency.task_index is None and not job.policy.after_any and other.state.is_final
        if is_decided and not is_met(dependency.condition, other):
            raise WrongState(f"job {job.id} cannot run again: {describe_unmet(renewed, other)}.", field="job_id")
        kept.append(renewed)
    return tuple(kept)


def _nothing_to_retry(pipeline: Pipeline) -> WrongState:
    if deleted := next((member.job for member in pipeline.deleted if member.has_failed), None):
        problem = f"job {deleted.id} did not succeed, but it was deleted and cannot run again."
        earlier = f"Retry job {deleted.retry_of} with `again`, or submit" if deleted.retry_of else "Submit"
        return WrongState(f"{problem} {earlier} the pipeline again.", field="job_id", mentions=["again"])
    if retries := [str(member.job.id) for member in pipeline.members if member.job.retry_of]:
        named = ", ".join(retries[:_IDS_ECHOED]) + (" and more" if len(retries) > _IDS_ECHOED else "")
        retried = f"pipeline {pipeline.id} was already retried by job{'s' if len(retries) > 1 else ''} {named}"
        return WrongState(f"{retried}. No job has failed or been cancelled since, so none is retried.", field="job_id")
    return WrongState(f"no job of pipeline {pipeline.id} failed or was cancelled, so none is retried.", field="job_id")
