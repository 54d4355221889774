"""Reads a job's spec with its lists, and a pipeline. Both may arrive as a stream of many messages."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Sequence, Sized
from typing import Self

from google.protobuf.message import Message
from msgspec.structs import replace

from batchctl import units
from batchctl.core.controllers import pipelines
from batchctl.core.controllers.pipelines import Link, about_job
from batchctl.core.controllers.service_inputs import about_service
from batchctl.errors import Invalid
from batchctl.spec import checks, limits
from batchctl.spec.limits import SpecLimits
from batchctl.spec.spec import JobSpec, Lists, ServiceRules
from batchctl.spec.wire import (
    DEFAULTS,
    condition_from,
    inputs_from,
    spec_from,
    task_env_from,
    with_task_count,
)
from batchctl.spec.wire.services import service_from
from batchctl.store.lists import ListBuilder
from batchctl.v1 import spec_pb2
from batchctl.v1.job_service_pb2 import CreateJobRequest, CreateLargeJobRequest
from batchctl.v1.pipeline_service_pb2 import CreatePipelineRequest, PipelineJob

_QUICK_TO_READ = 32 * 1024  # bytes of a spec. Megabytes of tiny entries take seconds.


class SpecReader:
    def __init__(self, message: spec_pb2.JobSpec, defaults: JobSpec, allowed: SpecLimits) -> None:
        self._spec = spec_from(message, defaults, allowed)
        self._most_tasks = allowed.tasks
        self._message = message
        self._inputs, self._task_env = ListBuilder(), ListBuilder()
        self.extend(message.inputs, message.task_env)

    @classmethod
    async def read(cls, message: spec_pb2.JobSpec, allowed: SpecLimits, defaults: JobSpec = DEFAULTS) -> Self:
        """Reads a large spec off the event loop."""
        if message.ByteSize() <= _QUICK_TO_READ:
            return cls(message, defaults, allowed)
        return await asyncio.to_thread(cls, message, defaults, allowed)

    @property
    def is_empty(self) -> bool:
        return not self._inputs.length and not self._task_env.length

    @property
    def memory(self) -> int:
        """About how many bytes its lists hold."""
        return self._inputs.memory + self._task_env.memory

    def extend(self, inputs: Sequence[str], task_env: Sequence[spec_pb2.TaskEnv]) -> None:
        if inputs:
            self._inputs.extend(inputs_from(inputs, self._inputs.length, self._spec.input_root))
        if task_env:
            numbered = enumerate(task_env, self._task_env.length)
            columns = self._spec.sweep.columns if self._spec.sweep else ()
            rows = (task_env_from(entry, at, columns) for at, entry in numbered)
            self._task_env.extend(json.dumps(row, sort_keys=True) for row in rows)
        for field, built in self._by_field().items():
            checks.check_limit(field, built.length, "entries or more", self._most_tasks)
            if built.size > limits.LIST_BYTES:
                raise Invalid(field, f"takes more than {units.size(limits.LIST_BYTES)}, the limit. Split the job.")

    def finish(self) -> tuple[JobSpec, Lists]:
        """Returns the spec with its lists named, and the lists."""
        lengths = {field: built.length for field, built in self._by_field().items()}
        spec = with_task_count(self._spec, self._message, lengths)
        lists, names = {}, {}
        for field, built in self._by_field().items():
            if built.length:
                digest, chunks = built.finish()
                names[field], lists[digest] = digest, chunks
        return replace(spec, **names) if lists else spec, lists

    def _by_field(self) -> dict[str, ListBuilder]:
        return {"inputs": self._inputs, "task_env": self._task_env}


def entries_in(message: Message, most: int) -> int:
    """Counts the entries of all repeated fields and maps, at any depth. Past `most`, it may stop counting."""
    count = 0
    for _, value in message.ListFields():
        if isinstance(value, Message):
            count += entries_in(value, most)
        elif isinstance(value, Sized) and not isinstance(value, str | bytes):
            count += len(value)
            if count <= most and isinstance(value, Sequence) and isinstance(value[0], Message):
                count += sum(entries_in(entry, most) for entry in value)
    return count


async def read_job(
    parts: AsyncIterator[CreateLargeJobRequest], allowed: SpecLimits, hold: Callable[[int], None]
) -> tuple[CreateJobRequest, SpecReader]:
    part = await anext(parts, None)
    if part is None or not part.HasField("job"):
        raise Invalid("job", "must be in the first message.")
    request, lists = part.job, await SpecReader.read(part.job.spec, allowed)
    size = part.ByteSize()
    while True:
        await asyncio.to_thread(lists.extend, part.inputs, part.task_env)
        hold(size + lists.memory)
        if part.last:
            break
        if (part := await anext(parts, None)) is None:
            raise Invalid("last", "the stream ended without it, so the lists may be cut short. Set it at the end.")
        if part.HasField("job"):
            raise Invalid("job", "may be only in the first message.")
    if lists.is_empty:
        raise Invalid("inputs", "the list is empty, so there is nothing to run. Give at least one.")
    return request, lists


class PipelineReader:
    """The jobs of one CreatePipeline. The lists of each may go on until the next job arrives."""

    def __init__(self, allowed: SpecLimits) -> None:
        self.jobs: list[tuple[JobSpec, list[Link]]] = []
        self.services: list[tuple[ServiceRules, JobSpec]] = []
        self.lists: dict[str, list[bytes]] = {}
        self._allowed = allowed
        self._open: tuple[SpecReader, list[Link]] | None = None
        self._spec_bytes = self._entries = self._list_bytes = 0

    async def read(
        self, parts: AsyncIterator[CreatePipelineRequest], hold: Callable[[int], None]
    ) -> CreatePipelineRequest:
        """Returns the first message."""
        first, size = None, 0
        async for part in parts:
            if first is None:
                first, size = part, part.ByteSize()
            elif part.request_id or part.HasField("inheritance"):
                raise Invalid("request_id" if part.request_id else "inheritance", "may be only in the first message.")
            await asyncio.to_thread(self._take, part)
            hold(size + self._spec_bytes + self._list_bytes + (self._open[0].memory if self._open else 0))
            if part.last:
                return first
        raise Invalid("last", "the stream ended without it, so jobs may be missing. Set it in the last message.")

    def _take(self, part: CreatePipelineRequest) -> None:
        for service in part.services:
            checks.check_range("services", len(self.services) + 1, 0, limits.SERVICES)
            self._count(PipelineJob(spec=service.replica))
            with about_service(len(self.services)):
                self.services.append(service_from(service, self._allowed))
        for job in part.jobs:
            self._close_job()
            index = len(self.jobs)
            pipelines.check_size(index + 1)
            self._count(job)
            after = [Link(other.name, condition_from(f"jobs[{index}].after", other.condition)) for other in job.after]
            with about_job(index):
                self._open = SpecReader(job.spec, DEFAULTS, self._allowed), after
        if part.inputs or part.task_env:
            if self._open is None:
                raise Invalid("jobs", "must come before the lists that belong to them.")
            with about_job(len(self.jobs)):
                self._open[0].extend(part.inputs, part.task_env)
        if part.last:
            self._close_job()

    def _count(self, job: PipelineJob) -> None:
        bare = PipelineJob()
        bare.CopyFrom(job)
        for field in ("inputs", "task_env"):
            bare.spec.ClearField(field)
        self._spec_bytes += bare.ByteSize()
        if self._spec_bytes > limits.PIPELINE_BYTES:
            problem = f"their specs take more than {units.size(limits.PIPELINE_BYTES)} together, the limit."
            raise Invalid("jobs", f"{problem} Put long scripts and data in files, or split the pipeline.")
        self._entries += entries_in(bare, limits.PIPELINE_ENTRIES)
        if self._entries > limits.PIPELINE_ENTRIES:
            problem = f"have more than {limits.PIPELINE_ENTRIES:,} arguments, variables and other entries together"
            raise Invalid("jobs", f"{problem}, the limit. Give long lists as inputs, or split the pipeline.")

    def _close_job(self) -> None:
        if self._open is None:
            return
        with about_job(len(self.jobs)):
            spec, lists = self._open[0].finish()
        self.jobs.append((spec, self._open[1]))
        self._open = None
        self._list_bytes += sum(len(chunk) for digest in lists.keys() - self.lists.keys() for chunk in lists[digest])
        self.lists.update(lists)
