"""Submits, reads, cancels and retries pipelines. Each change is one commit."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from msgspec import Struct
from msgspec.structs import replace

from batchctl.app.commits.loop import CommitLoop
from batchctl.app.jobs.operations import Jobs
from batchctl.app.submitting.retries import Retries
from batchctl.app.submitting.submissions import Submissions
from batchctl.core.controllers import job_retries, pipelines
from batchctl.core.controllers.job_retries import JobRetry
from batchctl.core.controllers.pipelines import Link, Outline, Pipeline
from batchctl.core.controllers.service_requests import about_service
from batchctl.core.model.declared import NewService
from batchctl.core.model.principal import Principal
from batchctl.core.state.state import State
from batchctl.errors import NotFound, unknown_job
from batchctl.spec.spec import Lists, Submission
from batchctl.store.job_cache import JobCache
from batchctl.store.reader import JobFilter, JobView


class PipelineView(Struct, frozen=True):
    pipeline: Pipeline
    jobs: dict[int, JobView]  # by id, with those that a retry has replaced
    names_of_deleted: dict[int, str]  # by id


class Pipelines:
    def __init__(
        self, submissions: Submissions, retries: Retries, jobs: Jobs, commits: CommitLoop, job_cache: JobCache
    ) -> None:
        self._submissions = submissions
        self._request_ids = submissions.request_ids
        self._retries = retries
        self._jobs = jobs
        self._commits = commits
        self._job_cache = job_cache

    async def submit(
        self,
        jobs: Sequence[tuple[Submission, Sequence[Link]]],
        services: Sequence[NewService],
        lists: Lists,
        request_id: str | None,
        by: Principal,
    ) -> list[int]:
        """Returns the id of each job, in the order given. The pipeline's id is that of the job at position 0."""
        memberships = pipelines.memberships([Outline(submission.spec.name, after) for submission, after in jobs])
        for index, service in enumerate(services):
            with about_service(index):
                self._submissions.admission.check(service.submission, by)
        members = []
        for index, ((submission, _), membership) in enumerate(zip(jobs, memberships, strict=True)):
            with pipelines.about_job(index):
                self._submissions.admission.check(submission, by)
            spec = replace(submission.spec, policy=replace(submission.spec.policy, membership=membership))
            members.append(replace(submission, spec=spec, request_id=request_id if membership.position == 0 else None))
        async with self._request_ids.lock(request_id, members[0].user) as earlier_id:
            if earlier_id is None:
                pipeline_id = await self._create(members, services, lists, by)
            elif await self._is_repeat(members, earlier_id):
                pipeline_id = earlier_id
            else:
                raise self._request_ids.conflict(request_id, earlier_id)
        return [pipeline_id + membership.position for membership in memberships]

    async def view(self, job_id: int, by: Principal) -> PipelineView:
        """`job_id` is the id of the pipeline, or of any of its jobs."""
        pipeline_id = self._pipeline_id_of(job_id)
        jobs = {view.job.id: view async for view in self._jobs.all_views(JobFilter(pipeline_id=pipeline_id))}
        if not jobs:
            raise unknown_job(job_id)
        for view in jobs.values():
            by.check_may_read(view.job)
        # Read second, so that a job which is deleted meanwhile is found at least once.
        deleted = await self._jobs.deleted_from_pipeline(pipeline_id)
        pipeline = Pipeline.from_jobs(pipeline_id, (view.job for view in jobs.values()), [job for job, _ in deleted])
        return PipelineView(pipeline, jobs, {job.id: name for job, name in deleted})

    async def cancel(self, job_id: int, by: Principal) -> list[int]:
        """Returns the jobs that had not been stopped yet."""
        async with self._locked(job_id, by) as view:
            return await self._jobs.cancel_known(sorted(view.jobs), by)

    async def retry(self, job_id: int, request_id: str | None, by: Principal) -> list[int]:
        """Returns the ids of the new jobs."""
        async with self._request_ids.lock(request_id, by.user) as earlier_id, self._locked(job_id, by) as view:
            if earlier_id is not None:
                return self._earlier_retry(view, earlier_id, request_id)
            retries = [
                await self._retries.submission_for(rerun, request_id if index == 0 else None, by)
                for index, rerun in enumerate(self.to_retry(view))
            ]

            def create(state: State, prepared: Sequence[Submission], now: float) -> list[int]:
                return pipelines.on_retry(state, prepared, self._commits.find, now)

            return await self._submissions.create_jobs(retries, {}, by, create)

    def to_retry(self, view: PipelineView) -> list[JobRetry]:
        """The jobs that `retry` would run again. Raises WrongState if it would be refused."""
        own_ids = view.jobs.keys() | view.names_of_deleted.keys()
        return job_retries.plan_for_pipeline(view.pipeline, own_ids, self._retries.find_even_deleted)

    async def _create(
        self, members: list[Submission], services: Sequence[NewService], lists: Lists, by: Principal
    ) -> int:
        def create(state: State, prepared: Sequence[Submission], now: float) -> int:
            replicas, jobs = prepared[: len(services)], prepared[len(services) :]
            own = [NewService(service.rules, replica) for service, replica in zip(services, replicas, strict=True)]
            return pipelines.on_create(state, jobs, self._commits.find, now, own)

        submissions = [service.submission for service in services] + members
        return await self._submissions.create_jobs(submissions, lists, by, create)

    async def _is_repeat(self, members: list[Submission], pipeline_id: int) -> bool:
        """Whether the pipeline was made of these members. Those that have been deleted cannot be compared."""
        views = self._jobs.all_views(JobFilter(pipeline_id=pipeline_id))
        stored_ids = {view.job.id async for view in views if not view.job.retry_of}
        deleted_ids = {job.id for job, _ in await self._jobs.deleted_from_pipeline(pipeline_id)}
        sent = dict(enumerate(pipelines.placed(members, pipeline_id), start=pipeline_id))
        remaining_ids = stored_ids - deleted_ids
        if remaining_ids != sent.keys() - deleted_ids:
            return False
        return all(self._request_ids.is_repeat(sent[job_id], job_id) for job_id in remaining_ids)

    def _earlier_retry(self, view: PipelineView, first_id: int, request_id: str | None) -> list[int]:
        """The jobs that a request has already made. Only the first has its id, and all have the same creation time."""
        first = view.jobs.get(first_id)
        if first is None or not first.job.retry_of:
            raise self._request_ids.conflict(request_id, first_id)
        return sorted(job_id for job_id, other in view.jobs.items() if other.job.created_at == first.job.created_at)

    @asynccontextmanager
    async def _locked(self, job_id: int, by: Principal) -> AsyncIterator[PipelineView]:
        """Yields a pipeline that the caller may change. Retries wait meanwhile, so a cancel misses no job."""
        async with self._retries.lock(self._pipeline_id_of(job_id)):
            view = await self.view(job_id, by)
            for member in view.jobs.values():
                by.check_may_change(member.job)
            yield view

    def _pipeline_id_of(self, job_id: int) -> int:
        job = self._job_cache.find([job_id]).get(job_id)
        if job is None:
            return job_id  # The first job may be deleted while the others go on.
        if job.policy.membership is None:
            raise NotFound(f"job {job_id} is in no pipeline. Act on the job itself.", field="job_id")
        return job.policy.membership.pipeline_id
