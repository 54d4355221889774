"""`batchctl.v1.PipelineService`: jobs that are submitted together, and depend on each other by name."""

import asyncio
from collections.abc import AsyncIterator

from batchctl.api.auth import Call, for_readers, for_writers
from batchctl.api.requests import inheritance_in, request_id_from
from batchctl.api.responses import JOB_STATES, job_to
from batchctl.api.spec_readers import PipelineReader
from batchctl.app.app import App
from batchctl.core.model.declared import NewService
from batchctl.spec.spec import Submission
from batchctl.spec.wire import dependency_to
from batchctl.store.reader import JobView
from batchctl.v1 import pipeline_service_pb2 as pb

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["PipelineService"]
# A large reply is built in steps, so that the event loop can start the pipeline's first jobs meanwhile.
_MEMBERS_PER_STEP = 16


class PipelineService:
    def __init__(self, app: App) -> None:
        self._app = app

    @for_writers
    async def CreatePipeline(
        self, parts: AsyncIterator[pb.CreatePipelineRequest], call: Call
    ) -> pb.CreatePipelineResponse:
        reader = PipelineReader(self._app.settings.spec_limits)
        first = await reader.read(parts, call.count_memory)
        inheritance = inheritance_in(first)
        jobs = [(Submission(spec, call.by.user, inheritance), after) for spec, after in reader.jobs]
        services = [NewService(rules, Submission(spec, call.by.user, inheritance)) for rules, spec in reader.services]
        job_ids = await self._app.pipelines.submit(jobs, services, reader.lists, request_id_from(first), call.by)
        warnings = [
            f"jobs[{index}].spec.{warning}"
            for index, (spec, _) in enumerate(reader.jobs)
            for warning in self._app.admission.warnings(spec)
        ]
        pipeline = await self._pipeline(job_ids[0], call)
        return pb.CreatePipelineResponse(pipeline=pipeline, job_ids=job_ids, warnings=warnings)

    @for_readers
    async def GetPipeline(self, request: pb.GetPipelineRequest, call: Call) -> pb.GetPipelineResponse:
        return pb.GetPipelineResponse(pipeline=await self._pipeline(request.job_id, call))

    @for_writers
    async def CancelPipeline(self, request: pb.CancelPipelineRequest, call: Call) -> pb.CancelPipelineResponse:
        cancelled = await self._app.pipelines.cancel(request.job_id, call.by)
        pipeline = await self._pipeline(request.job_id, call)
        return pb.CancelPipelineResponse(pipeline=pipeline, cancelled_job_ids=cancelled)

    @for_writers
    async def RetryPipeline(self, request: pb.RetryPipelineRequest, call: Call) -> pb.RetryPipelineResponse:
        job_ids = await self._app.pipelines.retry(request.job_id, request_id_from(request), call.by)
        return pb.RetryPipelineResponse(pipeline=await self._pipeline(request.job_id, call), job_ids=job_ids)

    async def _pipeline(self, job_id: int, call: Call) -> pb.Pipeline:
        view = await self._app.pipelines.view(job_id, call.by)
        message = pb.Pipeline(pipeline_id=view.pipeline.id, state=JOB_STATES[view.pipeline.state])
        for number, member in enumerate(view.pipeline.members, 1):
            if number % _MEMBERS_PER_STEP == 0:
                await asyncio.sleep(0)
            job = job_to(view.jobs[member.job.id], self._app.jobs.wait_reason(member.job.id))
            job.ClearField("labels")  # Those of a thousand jobs may not fit a message.
            message.members.add(job=job, after=map(dependency_to, member.after), unneeded=member.is_unneeded)
        for member in view.pipeline.deleted:
            job = job_to(JobView(member.job, view.names_of_deleted[member.job.id], "", {}, None, None), None)
            message.deleted_members.add(job=job, unneeded=member.is_unneeded)
        return message
