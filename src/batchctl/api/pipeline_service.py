"""`batchctl.v1.PipelineService`."""

import asyncio
from collections.abc import AsyncIterator

from batchctl import units
from batchctl.api.access import Call, for_readers, for_writers
from batchctl.api.job_requests import request_id_from
from batchctl.api.lists import SpecWithLists
from batchctl.api.policies import condition_from, dependency_to
from batchctl.api.records import JOB_STATES, job_to
from batchctl.api.specs import inheritance_from
from batchctl.app.app import App
from batchctl.core import limits, pipeline_plans
from batchctl.core.errors import Invalid
from batchctl.core.limits import SpecLimits
from batchctl.core.pipeline_plans import Link, about_job
from batchctl.core.spec import JobSpec, Submission
from batchctl.v1 import pipeline_service_pb2 as pb

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["PipelineService"]


class PipelineService:
    def __init__(self, app: App) -> None:
        self._app = app

    @for_writers
    async def CreatePipeline(
        self, parts: AsyncIterator[pb.CreatePipelineRequest], call: Call
    ) -> pb.CreatePipelineResponse:
        upload = _Upload(self._app.settings.spec_limits)
        first = await upload.read(parts)
        inheritance = inheritance_from(first.inheritance) if first.HasField("inheritance") else None
        jobs = [(Submission(spec, call.by.user, inheritance), after) for spec, after in upload.jobs]
        job_ids = await self._app.pipelines.submit(jobs, upload.lists, request_id_from(first))
        warnings = [
            f"jobs[{index}].spec.{warning}"
            for index, (spec, _) in enumerate(upload.jobs)
            for warning in self._app.launches.warnings(spec)
        ]
        return pb.CreatePipelineResponse(pipeline=await self._pipeline(job_ids[0]), job_ids=job_ids, warnings=warnings)

    @for_readers
    async def GetPipeline(self, request: pb.GetPipelineRequest, call: Call) -> pb.GetPipelineResponse:
        return pb.GetPipelineResponse(pipeline=await self._pipeline(request.job_id))

    @for_writers
    async def CancelPipeline(self, request: pb.CancelPipelineRequest, call: Call) -> pb.CancelPipelineResponse:
        cancelled = await self._app.pipelines.cancel(request.job_id, call.by)
        return pb.CancelPipelineResponse(pipeline=await self._pipeline(request.job_id), cancelled_job_ids=cancelled)

    @for_writers
    async def RetryPipeline(self, request: pb.RetryPipelineRequest, call: Call) -> pb.RetryPipelineResponse:
        job_ids = await self._app.pipelines.retry(request.job_id, request_id_from(request), call.by)
        return pb.RetryPipelineResponse(pipeline=await self._pipeline(request.job_id), job_ids=job_ids)

    async def _pipeline(self, job_id: int) -> pb.Pipeline:
        view = await self._app.pipelines.view(job_id)
        message = pb.Pipeline(pipeline_id=view.pipeline.id, state=JOB_STATES[view.pipeline.state])
        for member in view.pipeline.members:
            job = job_to(view.jobs[member.job.id], self._app.queries.wait_reason(member.job.id))
            job.ClearField("labels")  # Those of a thousand jobs may not fit a message.
            message.members.add(job=job, after=map(dependency_to, member.after), unneeded=member.is_unneeded)
        return message


class _Upload:
    """The jobs of one CreatePipeline. The lists of each may go on until the next job arrives."""

    def __init__(self, allowed: SpecLimits) -> None:
        self.jobs: list[tuple[JobSpec, list[Link]]] = []
        self.lists: dict[str, list[bytes]] = {}
        self._allowed = allowed
        self._open: tuple[SpecWithLists, list[Link]] | None = None

    async def read(self, parts: AsyncIterator[pb.CreatePipelineRequest]) -> pb.CreatePipelineRequest:
        """Returns the first message."""
        first = None
        async for part in parts:
            if first is None:
                first = part
            elif part.request_id or part.HasField("inheritance"):
                raise Invalid("request_id" if part.request_id else "inheritance", "may be only in the first message.")
            await asyncio.to_thread(self._take, part)
            if part.last:
                return first
        raise Invalid("last", "the stream ended without it, so jobs may be missing. Set it in the last message.")

    def _take(self, part: pb.CreatePipelineRequest) -> None:
        for job in part.jobs:
            self._close_job()
            index = len(self.jobs)
            pipeline_plans.check_size(index + 1)
            after = [Link(other.name, condition_from(f"jobs[{index}].after", other.condition)) for other in job.after]
            with about_job(index):
                self._open = SpecWithLists(job.spec, JobSpec(), self._allowed), after
        if part.inputs or part.task_env:
            if self._open is None:
                raise Invalid("jobs", "must come before the lists that belong to them.")
            with about_job(len(self.jobs)):
                self._open[0].extend(part.inputs, part.task_env)
        if part.last:
            self._close_job()

    def _close_job(self) -> None:
        if self._open is None:
            return
        with about_job(len(self.jobs)):
            spec, lists = self._open[0].finish()
        self.jobs.append((spec, self._open[1]))
        self.lists.update(lists)
        if lists and sum(len(chunk) for chunks in self.lists.values() for chunk in chunks) > limits.LIST_BYTES:
            raise Invalid("jobs", f"their lists take more than {units.size(limits.LIST_BYTES)}, the limit. Split them.")
