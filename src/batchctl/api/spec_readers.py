"""Reads specs from requests: one job from one message, or a large job or a pipeline from a stream of many.

A job's *lists* are its `inputs` and its `task_env`, which have an entry for each task. They can be very long, so they
are compressed and kept beside the spec, which names each by its hash.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Sequence, Sized

from google.protobuf.message import Message
from msgspec.structs import replace

from batchctl import units
from batchctl.core.controllers import pipelines
from batchctl.core.controllers.pipelines import Link, about_job
from batchctl.core.controllers.service_requests import about_service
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

# A larger spec is read in a thread, because megabytes of tiny entries would block the event loop for seconds.
_LARGEST_QUICK_SPEC = 32 * 1024


async def read_spec(
    message: spec_pb2.JobSpec, allowed: SpecLimits, defaults: JobSpec = DEFAULTS
) -> tuple[JobSpec, Lists]:
    """Checks each field of the message, and applies the defaults."""
    if message.ByteSize() <= _LARGEST_QUICK_SPEC:
        return SpecReader(message, defaults, allowed).finish()
    reader = await asyncio.to_thread(SpecReader, message, defaults, allowed)
    return reader.finish()


class SpecReader:
    """Holds one job's spec while its lists arrive."""

    def __init__(self, message: spec_pb2.JobSpec, defaults: JobSpec, allowed: SpecLimits) -> None:
        self._spec = spec_from(message, defaults, allowed)
        self._most_tasks = allowed.tasks
        self._message = message
        self._inputs = ListBuilder()
        self._task_env = ListBuilder()
        self._lists = {"inputs": self._inputs, "task_env": self._task_env}
        self.extend(message.inputs, message.task_env)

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
            rows = (task_env_from(entry, position, columns) for position, entry in numbered)
            self._task_env.extend(json.dumps(row, sort_keys=True) for row in rows)
        for field, builder in self._lists.items():
            checks.check_limit(field, builder.length, "entries or more", self._most_tasks)
            if builder.size > limits.LIST_BYTES:
                raise Invalid(field, f"takes more than {units.size(limits.LIST_BYTES)}, the limit. Split the job.")

    def finish(self) -> tuple[JobSpec, Lists]:
        """Returns the spec, which now has its task count and the hashes of its lists, and the lists by hash."""
        lengths = {field: builder.length for field, builder in self._lists.items()}
        spec = with_task_count(self._spec, self._message, lengths)
        lists = {}
        for field, builder in self._lists.items():
            if builder.length:
                digest, chunks = builder.finish()
                lists[digest] = chunks
                spec = replace(spec, **{field: digest})
        return spec, lists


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


async def read_large_job(
    parts: AsyncIterator[CreateLargeJobRequest], allowed: SpecLimits, count_memory: Callable[[int], None]
) -> tuple[CreateJobRequest, JobSpec, Lists]:
    """`count_memory` is told how many bytes have been kept so far, and raises if the caller has reached its limit."""
    part = await anext(parts, None)
    if part is None or not part.HasField("job"):
        raise Invalid("job", "must be in the first message.")
    request = part.job
    first_size = part.ByteSize()
    reader = await asyncio.to_thread(SpecReader, request.spec, DEFAULTS, allowed)
    while True:
        await asyncio.to_thread(reader.extend, part.inputs, part.task_env)
        count_memory(first_size + reader.memory)
        if part.last:
            break
        if (part := await anext(parts, None)) is None:
            raise Invalid("last", "the stream ended without it, so the lists may be cut short. Set it at the end.")
        if part.HasField("job"):
            raise Invalid("job", "may be only in the first message.")
    if reader.is_empty:
        raise Invalid("inputs", "the list is empty, so there is nothing to run. Give at least one.")
    spec, lists = reader.finish()
    return request, spec, lists


class PipelineReader:
    """Collects a pipeline's jobs and services. A job's lists may continue in later messages, until the next job."""

    def __init__(self, allowed: SpecLimits) -> None:
        self.jobs: list[tuple[JobSpec, list[Link]]] = []
        self.services: list[tuple[ServiceRules, JobSpec]] = []
        self.lists: dict[str, list[bytes]] = {}
        self._allowed = allowed
        self._current: SpecReader | None = None  # the last job, whose lists may continue
        self._current_links: list[Link] = []
        self._spec_bytes = self._entries = self._list_bytes = 0

    async def read(
        self, parts: AsyncIterator[CreatePipelineRequest], count_memory: Callable[[int], None]
    ) -> CreatePipelineRequest:
        """Reads the whole stream, and returns its first message. `count_memory` is as for `read_large_job`."""
        first = None
        first_size = 0
        async for part in parts:
            if first is None:
                first = part
                first_size = part.ByteSize()
            elif part.request_id or part.HasField("inheritance"):
                raise Invalid("request_id" if part.request_id else "inheritance", "may be only in the first message.")
            await asyncio.to_thread(self.add, part)
            open_lists = self._current.memory if self._current else 0
            count_memory(first_size + self._spec_bytes + self._list_bytes + open_lists)
            if part.last:
                return first
        raise Invalid("last", "the stream ended without it, so jobs may be missing. Set it in the last message.")

    def add(self, part: CreatePipelineRequest) -> None:
        """Reads one message. Call it off the event loop."""
        for service in part.services:
            checks.check_range("services", len(self.services) + 1, 0, limits.SERVICES)
            self._check_size(PipelineJob(spec=service.replica))
            with about_service(len(self.services)):
                self.services.append(service_from(service, self._allowed))
        for job in part.jobs:
            self._finish_current()
            index = len(self.jobs)
            pipelines.check_size(index + 1)
            self._check_size(job)
            after = [Link(other.name, condition_from(f"jobs[{index}].after", other.condition)) for other in job.after]
            with about_job(index):
                self._current = SpecReader(job.spec, DEFAULTS, self._allowed)
            self._current_links = after
        if part.inputs or part.task_env:
            if self._current is None:
                raise Invalid("jobs", "must come before the lists that belong to them.")
            with about_job(len(self.jobs)):
                self._current.extend(part.inputs, part.task_env)
        if part.last:
            self._finish_current()

    def _check_size(self, job: PipelineJob) -> None:
        """Counts the job, without its lists, against the limits of the whole pipeline."""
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

    def _finish_current(self) -> None:
        if self._current is None:
            return
        with about_job(len(self.jobs)):
            spec, lists = self._current.finish()
        self.jobs.append((spec, self._current_links))
        self._current = None
        self._list_bytes += sum(len(chunk) for digest in lists.keys() - self.lists.keys() for chunk in lists[digest])
        self.lists.update(lists)
