"""Reads the requests that come as a stream: a job with long lists, and a pipeline."""

import asyncio
from collections.abc import AsyncIterator

from batchctl import units
from batchctl.api.lists import SpecWithLists
from batchctl.api.policies import condition_from
from batchctl.core.errors import Invalid
from batchctl.core.jobs import pipeline_plans
from batchctl.core.jobs.pipeline_plans import Link, about_job
from batchctl.core.specs import limits
from batchctl.core.specs.limits import SpecLimits
from batchctl.core.specs.spec import JobSpec
from batchctl.v1.job_service_pb2 import CreateJobRequest, CreateLargeJobRequest
from batchctl.v1.pipeline_service_pb2 import CreatePipelineRequest


async def read_job(
    parts: AsyncIterator[CreateLargeJobRequest], allowed: SpecLimits
) -> tuple[CreateJobRequest, SpecWithLists]:
    part = await anext(parts, None)
    if part is None or not part.HasField("job"):
        raise Invalid("job", "must be in the first message.")
    request, lists = part.job, SpecWithLists(part.job.spec, JobSpec(), allowed)
    while True:
        await asyncio.to_thread(lists.extend, part.inputs, part.task_env)
        if part.last:
            break
        if (part := await anext(parts, None)) is None:
            raise Invalid("last", "the stream ended without it, so the lists may be cut short. Set it at the end.")
        if part.HasField("job"):
            raise Invalid("job", "may be only in the first message.")
    if lists.is_empty:
        raise Invalid("inputs", "the list is empty, so there is nothing to run. Give at least one.")
    return request, lists


class PipelineUpload:
    """The jobs of one CreatePipeline. The lists of each may go on until the next job arrives."""

    def __init__(self, allowed: SpecLimits) -> None:
        self.jobs: list[tuple[JobSpec, list[Link]]] = []
        self.lists: dict[str, list[bytes]] = {}
        self._allowed = allowed
        self._open: tuple[SpecWithLists, list[Link]] | None = None

    async def read(self, parts: AsyncIterator[CreatePipelineRequest]) -> CreatePipelineRequest:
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

    def _take(self, part: CreatePipelineRequest) -> None:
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
