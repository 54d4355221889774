"""Submits, reads, cancels and retries pipelines. Each change is one commit."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from msgspec.structs import replace

from batchctl.app.commits.committed import Committed
from batchctl.app.commits.loop import CommitLoop
from batchctl.app.jobs.operations import Jobs
from batchctl.app.submitting.submissions import Submissions, request_fingerprint
from batchctl.core import reruns
from batchctl.core.controllers import pipelines
from batchctl.core.controllers.pipelines import Link, Outline, Pipeline
from batchctl.core.controllers.service_inputs import about_service
from batchctl.core.principal import Principal
from batchctl.core.reruns import Rerun
from batchctl.core.service_lifecycle import NewService
from batchctl.core.state import State
from batchctl.errors import NotFound, unknown_job
from batchctl.spec.spec import Lists, Submission
from batchctl.store.reader import JobFilter, JobView


@dataclass(frozen=True, slots=True)
class PipelineView:
    pipeline: Pipeline
    jobs: dict[int, JobView]  # by id, with those that a retry has replaced
    names_of_deleted: dict[int, str]  # by id


class Pipelines:
    def __init__(self, submissions: Submissions, jobs: Jobs, commits: CommitLoop, committed: Committed) -> None:
        self._submissions = submissions
        self._jobs = jobs
        self._commits = commits
        self._committed = committed

    async def submit(
        self,
        jobs: Sequence[tuple[Submission, Sequence[Link]]],
        services: Sequence[NewService],
        lists: Lists,
        request_id: str | None,
        by: Principal,
    ) -> list[int]:
        """Returns the id of each job."""
        places = pipelines.memberships([Outline(one.spec.name, after) for one, after in jobs])
        for index, service in enumerate(services):
            with about_service(index):
                self._submissions.check(service.submission, by)
        submissions = []
        for index, ((one, _), place) in enumerate(zip(jobs, places, strict=True)):
            with pipelines.about_job(index):
                self._submissions.check(one, by)
            spec = replace(one.spec, policy=replace(one.spec.policy, membership=place))
            submissions.append(replace(one, spec=spec, request_id=None if place.position else request_id))
        # Shielded: a caller who gives up must keep the lock until the commit, or its retry would not find it.
        pipeline_id = await asyncio.shield(self._submit_once(submissions, services, lists, request_id, by))
        return [pipeline_id + place.position for place in places]

    async def view(self, job_id: int, by: Principal) -> PipelineView:
        """Of the pipeline that has this job, or this id."""
        pipeline_id = self._id_of(job_id)
        jobs = {view.job.id: view async for view in self._jobs.all_views(JobFilter(pipeline_id=pipeline_id))}
        if not jobs:
            raise unknown_job(job_id)
        for view in jobs.values():
            by.check_may_read(view.job)
        # Read second, so that a job which is deleted meanwhile is found at least once.
        deleted = await self._jobs.deleted_from_pipeline(pipeline_id)
        pipeline = Pipeline.of(pipeline_id, (view.job for view in jobs.values()), [job for job, _ in deleted])
        return PipelineView(pipeline, jobs, {job.id: name for job, name in deleted})

    async def cancel(self, job_id: int, by: Principal) -> list[int]:
        """Returns the jobs that had not been stopped yet."""
        async with self._to_change(job_id, by) as view:
            return await self._jobs.cancel_known(sorted(view.jobs), by)

    async def retry(self, job_id: int, request_id: str | None, by: Principal) -> list[int]:
        """Returns the new jobs."""
        return await asyncio.shield(self._retry_once(job_id, request_id, by))

    def to_retry(self, view: PipelineView) -> list[Rerun]:
        """Raises WrongState if a retry would be refused."""
        own_ids = view.jobs.keys() | view.names_of_deleted.keys()
        return reruns.of_pipeline(view.pipeline, own_ids, self._submissions.find_or_deleted)

    async def _submit_once(
        self,
        submissions: list[Submission],
        services: Sequence[NewService],
        lists: Lists,
        request_id: str | None,
        by: Principal,
    ) -> int:
        def submit_to_core(state: State, packed: Sequence[Submission], now: float) -> int:
            own = [NewService(service.rules, one) for service, one in zip(services, packed, strict=False)]
            return pipelines.on_create(state, packed[len(own) :], self._commits.find, now, own)

        async with self._submissions.lock_request_id(request_id, submissions[0].user) as earlier:
            if earlier is None:
                everything = [*(service.submission for service in services), *submissions]
                return await self._submissions.create(everything, lists, by, submit_to_core)
        made = {view.job.id: view.job async for view in self._jobs.all_views(JobFilter(pipeline_id=earlier))}
        stored = {n: request_fingerprint(self._committed.submission(n)) for n, job in made.items() if not job.retry_of}
        deleted = {job.id for job, _ in await self._jobs.deleted_from_pipeline(earlier)}
        sent = enumerate(pipelines.placed(submissions, earlier), earlier)
        if stored != {n: request_fingerprint(one) for n, one in sent if n not in deleted}:
            raise self._submissions.taken_request_id(request_id, earlier)
        return earlier

    async def _retry_once(self, job_id: int, request_id: str | None, by: Principal) -> list[int]:
        async with (
            self._submissions.lock_request_id(request_id, by.user) as earlier,
            self._to_change(job_id, by) as view,
        ):
            if earlier is not None:
                if earlier not in view.jobs or not (first := view.jobs[earlier].job).retry_of:
                    raise self._submissions.taken_request_id(request_id, earlier)
                return sorted(n for n, one in view.jobs.items() if one.job.created_at == first.created_at)
            retries = [
                await self._submissions.submission_for_rerun(rerun, None if number else request_id, by)
                for number, rerun in enumerate(self.to_retry(view))
            ]

            def submit_to_core(state: State, submissions: Sequence[Submission], now: float) -> list[int]:
                return pipelines.on_retry(state, submissions, self._commits.find, now)

            return await self._submissions.create(retries, {}, by, submit_to_core)

    @asynccontextmanager
    async def _to_change(self, job_id: int, by: Principal) -> AsyncIterator[PipelineView]:
        """Yields a pipeline that the caller may change. Retries wait meanwhile, so a cancel misses no job."""
        async with self._submissions.retry_lock(self._id_of(job_id)):
            view = await self.view(job_id, by)
            for one in view.jobs.values():
                by.check_may_change(one.job)
            yield view

    def _id_of(self, job_id: int) -> int:
        job = self._committed.find([job_id]).get(job_id)
        if job is None:
            return job_id  # The first job may be deleted while the others go on.
        if job.policy.membership is None:
            raise NotFound(f"job {job_id} is in no pipeline. Act on the job itself.", field="job_id")
        return job.policy.membership.pipeline_id
