"""Pipelines: jobs that are submitted together, with dependencies on each other.

A pipeline has no record of its own. Each of its jobs stores its position and the positions that it follows, and a job
that retries another takes over its position. A deleted job keeps its position and its outcome, and never runs again.
"""

import heapq
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from batchctl.core.controllers import service_requests
from batchctl.core.controllers.dependencies import makes_unneeded
from batchctl.core.inputs.submit import FindJob, check, submit_checked
from batchctl.core.model.declared import NewService
from batchctl.core.model.records import FailureKind, Job
from batchctl.core.model.transitions import JobState
from batchctl.core.state.state import State
from batchctl.errors import Invalid, NotFound, quoted, with_field
from batchctl.spec import job_checks, limits
from batchctl.spec.spec import Condition, Dependency, PipelineMembership, Submission

_MOST_JOBS = 1000
_NAMES_ECHOED = 8


class Member(Struct, frozen=True):
    """One position of a pipeline."""

    job: Job  # the newest in its position
    after: tuple[Dependency, ...]  # on the newest jobs of other members
    after_deleted: tuple[Dependency, ...]  # the same, for the members that have been deleted
    is_spared: bool  # It runs only after a failure, and that failure did not happen.

    @property
    def is_unneeded(self) -> bool:
        return self.job.is_unneeded or (self.is_spared and _could_not_run(self.job))

    @property
    def has_failed(self) -> bool:
        return self.job.state in (JobState.FAILED, JobState.CANCELLED) and not self.is_unneeded


class Pipeline(Struct, frozen=True):
    id: int
    members: tuple[Member, ...]  # Each comes after those that it follows.
    deleted: tuple[Member, ...]

    @classmethod
    def from_jobs(cls, pipeline_id: int, jobs: Iterable[Job], deleted: Collection[Job] = ()) -> "Pipeline":
        """Builds the pipeline from all the jobs that it has had."""
        newest: dict[int, tuple[PipelineMembership, Job]] = {}
        for job in sorted([*jobs, *deleted], key=lambda job: job.id):
            if membership := job.policy.membership:
                newest[membership.position] = membership, job
        gone = {job.id for job in deleted}
        members: dict[int, Member] = {}
        for position, (membership, job) in sorted(newest.items()):
            links = [(members[other], condition) for other, condition in membership.after if other in members]
            after = [Dependency(other.job.id, condition) for other, condition in links]
            members[position] = Member(
                job,
                after=tuple(other for other in after if other.job_id not in gone),
                after_deleted=tuple(other for other in after if other.job_id in gone),
                is_spared=any(_spares(other, condition) for other, condition in links),
            )
        return cls(
            pipeline_id,
            members=tuple(member for member in members.values() if member.job.id not in gone),
            deleted=tuple(member for member in members.values() if member.job.id in gone),
        )

    @property
    def state(self) -> JobState:
        jobs = [member.job for member in (*self.members, *self.deleted) if not member.is_unneeded]
        states = {job.state for job in jobs}
        if unfinished := {state for state in states if not state.is_final}:
            if unfinished == {JobState.CANCELLING}:
                return JobState.CANCELLING
            return JobState.QUEUED if states == {JobState.QUEUED} else JobState.RUNNING
        has_own_failure = any(job.state is JobState.FAILED and not _could_not_run(job) for job in jobs)
        if JobState.CANCELLED in states and not has_own_failure:
            return JobState.CANCELLED
        return JobState.FAILED if JobState.FAILED in states else JobState.SUCCEEDED


class Link(NamedTuple):
    """An entry of `after` that names another job of the same pipeline."""

    name: str
    condition: Condition


class Outline(NamedTuple):
    """The name and the links of a job, which are all that decides its position."""

    name: str
    after: Sequence[Link]


def memberships(jobs: Sequence[Outline]) -> list[PipelineMembership]:
    """Each job's position, in a pipeline that has no id yet. The given order is kept where the links allow."""
    if not jobs:
        raise Invalid("jobs", "there are none, so there is nothing to run. Give at least one.")
    check_size(len(jobs))
    if (links := sum(len(job.after) for job in jobs)) > limits.DEPENDENCIES:
        raise Invalid("jobs", f"have {links:,} dependencies together, and the limit is {limits.DEPENDENCIES:,}.")
    index_of = _indexes_by_name(jobs)
    graph = {index: [index_of[link.name] for link in job.after] for index, job in enumerate(jobs)}
    position_of = {index: position for position, index in enumerate(_in_order(graph, jobs))}
    found = []
    for index, job in enumerate(jobs):
        after = tuple((position_of[index_of[link.name]], link.condition) for link in job.after)
        found.append(PipelineMembership(pipeline_id=0, position=position_of[index], after=after))
    return found


def check_size(count: int) -> None:
    if count > _MOST_JOBS:
        raise Invalid("jobs", f"a pipeline has at most {_MOST_JOBS:,} jobs. Make one job of many tasks, or split it.")


@contextmanager
def about_job(index: int) -> Iterator[None]:
    """Adds the job's index in the request to the field of an error about its spec."""
    try:
        yield
    except (Invalid, NotFound) as error:
        if error.field.startswith("inheritance"):  # It belongs to the whole request.
            raise
        field = "spec" if error.field == "spec" else f"spec.{error.field}"
        raise with_field(error, f"jobs[{index}].{field}") from None


def on_create(
    state: State, submissions: Sequence[Submission], find: FindJob, now: float, services: Sequence[NewService] = ()
) -> int:
    """Submits the jobs, each of which has its membership, or refuses all of them. Returns the pipeline's id."""
    policies = [submission.spec.policy for submission in submissions]
    footprints = [service.footprint for service in services]
    service_requests.check_for_pipeline(state, services, policies)
    for index, submission in enumerate(submissions):
        with about_job(index):
            check(state, submission, find, ahead=index, new_services=footprints)
            links = tuple(Dependency(0, condition) for _, condition in _membership_of(submission).after)
            job_checks.check_dependencies(replace(submission.spec.policy, after=links))
    return create_checked(state, submissions, services, find, now)


def create_checked(
    state: State, submissions: Sequence[Submission], services: Sequence[NewService], find: FindJob, now: float
) -> int:
    """Creates the services and submits the jobs of a pipeline that has passed its checks. Returns its id."""
    pipeline_id = state.last_job_id + 1
    service_requests.add_to_pipeline(state, services, [job.spec.policy for job in submissions], pipeline_id, now)
    for submission in placed(submissions, pipeline_id):
        submit_checked(state, submission, find, now)
    return pipeline_id


def on_retry(state: State, submissions: Sequence[Submission], find: FindJob, now: float) -> list[int]:
    """Submits the jobs that retry members of a pipeline, given in the order of their positions. Returns their ids.

    Each is made to wait for those among them that it follows.
    """
    for index, submission in enumerate(submissions):
        try:
            check(state, submission, find, ahead=index)
        except Invalid as error:
            problem = f"job {submission.retry_of} cannot run again: {error.problem}"
            raise Invalid(error.field, problem, mentions=error.mentions) from None
    ids = {_membership_of(job).position: job_id for job_id, job in enumerate(submissions, state.last_job_id + 1)}
    return [submit_checked(state, _linked(job, _membership_of(job), ids), find, now) for job in submissions]


def placed(submissions: Sequence[Submission], pipeline_id: int) -> list[Submission]:
    """Sorts a new pipeline's jobs by position, and links them by the ids that they will get from `pipeline_id` on."""
    ids = {position: pipeline_id + position for position in range(len(submissions))}
    jobs = sorted(submissions, key=lambda job: _membership_of(job).position)
    notify = tuple(sorted(set.intersection(*(set(job.spec.policy.notify) for job in jobs))))
    return [_linked(job, replace(_membership_of(job), pipeline_id=pipeline_id, notify=notify), ids) for job in jobs]


def _membership_of(submission: Submission) -> PipelineMembership:
    assert submission.spec.policy.membership
    return submission.spec.policy.membership


def _linked(submission: Submission, membership: PipelineMembership, ids: dict[int, int]) -> Submission:
    """Adds a dependency for each position that the job follows, and to which `ids` gives a job."""
    policy = submission.spec.policy
    inside = (Dependency(ids[position], condition) for position, condition in membership.after if position in ids)
    policy = replace(policy, membership=membership, after=(*policy.after, *inside))
    return replace(submission, spec=replace(submission.spec, policy=policy))


def _indexes_by_name(jobs: Sequence[Outline]) -> dict[str, int]:
    index_of: dict[str, int] = {}
    for index, job in enumerate(jobs):
        if job.name and index_of.setdefault(job.name, index) != index:
            raise Invalid(f"jobs[{index}].spec.name", f"another job is named {quoted(job.name)} too. Rename one.")
    for index, job in enumerate(jobs):
        for name, _ in job.after:
            if name not in index_of:
                problem = f"no job of this pipeline is named {quoted(name)}. It has {_listed(list(index_of), ', ')}."
                raise Invalid(f"jobs[{index}].after", problem)
    return index_of


def _in_order(graph: dict[int, list[int]], jobs: Sequence[Outline]) -> Iterator[int]:
    sorter = TopologicalSorter(graph)
    try:
        sorter.prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        names = _listed([jobs[index].name for index in cycle], " after ")
        problem = f"these jobs form a cycle, so none could start: {names}. Remove one of the links."
        raise Invalid(f"jobs[{cycle[0]}].after", problem) from None
    ready = sorted(sorter.get_ready())
    while ready:
        first = heapq.heappop(ready)
        yield first
        sorter.done(first)
        for index in sorter.get_ready():
            heapq.heappush(ready, index)


def _listed(names: Sequence[str], between: str) -> str:
    more = f" and {len(names) - _NAMES_ECHOED:,} more" if len(names) > _NAMES_ECHOED else ""
    return between.join(map(quoted, names[:_NAMES_ECHOED])) + more or "no names"


def _could_not_run(job: Job) -> bool:
    return job.failure is not None and job.failure.kind is FailureKind.DEPENDENCY


def _spares(followed: Member, condition: Condition) -> bool:
    """Whether a job that follows this member on this condition turns out not to be needed."""
    needs_an_outcome = condition not in (Condition.FINISHED, Condition.STARTED)
    return makes_unneeded(followed.job, condition) or (needs_an_outcome and followed.is_unneeded)
