"""Sends a pipeline, and acts on one."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, cast

from batchctl.client import calls, logger, values
from batchctl.client.errors import InvalidRequest, JobFailed, NotFinished, NotFound
from batchctl.client.submitting import inheritance, specs, submission
from batchctl.client.submitting.submission import Submission
from batchctl.client.wire.connection import Connection
from batchctl.errors import quoted
from batchctl.ostext import from_wire
from batchctl.spec.options import Duration, JobOptions
from batchctl.v1 import job_pb2
from batchctl.v1 import pipeline_service_pb2 as pb
from batchctl.v1.service_service_pb2 import ServiceSpec
from batchctl.v1.spec_pb2 import Condition

_NOT_FOR_MEMBERS = ("name", "request_id")


class Draft(NamedTuple):
    """One job of a pipeline that has not been sent yet."""

    prepared: Submission
    follows: Sequence[tuple[str, str]]  # names and conditions


def prepare(jobs: Mapping[str, Mapping[str, Any]], *, is_local: bool) -> list[Draft]:
    if not isinstance(jobs, Mapping) or not jobs:
        raise InvalidRequest("give a mapping from the name of each job to its options, with at least one job.")
    drafts = []
    for name, given in jobs.items():
        with values.field(f"jobs[{quoted(name)}]"):
            options = dict(given)
            if refused := options.keys() & _NOT_FOR_MEMBERS:
                raise InvalidRequest(f"a job of a pipeline takes no `{min(refused)}`. Leave it out.")
            command, after = options.pop("command", None), options.pop("after", None)
            pairs = [specs.with_condition(one) for one in specs.listed(() if after is None else after)]
            options |= {"name": name, "after": [pair for pair in pairs if not isinstance(pair[0], str)] or None}
            prepared = submission.prepare(command, cast(JobOptions, options), is_local=is_local)
        drafts.append(Draft(prepared, [(job, how) for job, how in pairs if isinstance(job, str)]))
    return drafts


async def create(
    connection: Connection, drafts: Sequence[Draft], request_id: str | None, services: Sequence[ServiceSpec] = ()
) -> pb.CreatePipelineResponse:
    first = drafts[0].prepared.request
    await inheritance.ensure_rlimits(connection, first.inheritance)
    inherited = first.inheritance if first.HasField("inheritance") else None
    parts = [pb.CreatePipelineRequest(request_id=submission.request_id_of(request_id), inheritance=inherited)]
    for prepared, follows in drafts:
        await calls.send_uploads(connection, prepared.request.spec, prepared.lists)
        with values.field("after"):
            after = [named_dependency(*one) for one in follows]
        parts.append(pb.CreatePipelineRequest(jobs=[pb.PipelineJob(spec=prepared.request.spec, after=after)]))
        parts += [pb.CreatePipelineRequest(inputs=part.inputs, task_env=part.task_env) for part in prepared.lists]
    for service in services:
        await calls.send_uploads(connection, service.replica)
        parts.append(pb.CreatePipelineRequest(services=[service]))
    parts[-1].last = True
    reply = await connection.upload(lambda stubs: stubs.pipelines.CreatePipeline, parts)
    names = {f"jobs[{index}]": from_wire(draft.prepared.request.spec.name) for index, draft in enumerate(drafts)}
    for warning in reply.warnings:
        place, _, rest = warning.partition(".spec.")  # The server knows a job by its place in the request.
        logger.warning("%s", f"job {quoted(names[place])}: {rest}" if names.get(place) else warning)
    return reply


def unfinished_jobs(pipeline: pb.Pipeline) -> list[job_pb2.Job]:
    return [member.job for member in pipeline.members if not calls.has_ended(member.job)]


class AsyncPipelineHandle:
    """One pipeline on one server. It holds nothing but the id of one of its jobs, so every answer is fresh."""

    def __init__(self, connection: Connection, job_id: int, /) -> None:
        self._connection = connection
        with values.field("job_id"):
            self._job_id = pb.GetPipelineRequest(job_id=job_id).job_id

    def __repr__(self) -> str:
        return f"<pipeline of job {self._job_id} on {self._connection.endpoint}>"

    async def get(self) -> pb.Pipeline:
        """The pipeline as it is now, with the newest job of each member."""
        request = pb.GetPipelineRequest(job_id=self._job_id)
        return (await self._connection.call(lambda stubs: stubs.pipelines.GetPipeline, request)).pipeline

    async def job_id(self, name: str) -> int:
        """The id of the newest job of this name."""
        pipeline = await self.get()
        for member in pipeline.members:
            if member.job.name == name:
                return member.job.job_id
        raise NotFound(f"pipeline {pipeline.pipeline_id} has no job named {quoted(name)}. `get` lists its jobs.")

    async def wait(self, timeout: Duration | None = None, *, check: bool = False) -> pb.Pipeline:
        """Returns the pipeline once all of its jobs have ended, also those that a retry adds meanwhile.

        Raises NotFinished after `timeout`, and with `check` JobFailed unless it succeeded. Both carry the job.
        """
        until = values.deadline(timeout)
        while unfinished := unfinished_jobs(pipeline := await self.get()):
            if until is not None and time.monotonic() >= until:
                problem = f"job {unfinished[0].job_id} of pipeline {pipeline.pipeline_id} has not ended yet."
                raise NotFinished(f"{problem} Wait again, or cancel it.", unfinished[0])
            with suppress(NotFound):  # It was deleted, and the others go on.
                await calls.wait(self._connection, unfinished[-1].job_id, until)
        if check and pipeline.state != job_pb2.JOB_STATE_SUCCEEDED:
            members = [*pipeline.members, *pipeline.deleted_members]
            job = next(one.job for one in members if one.job.state == pipeline.state and not one.unneeded)
            raise JobFailed(f"job {job.job_id} of pipeline {pipeline.pipeline_id} {calls.describe_failure(job)}", job)
        return pipeline

    async def cancel(self) -> list[int]:
        """Cancels every unfinished job, and returns their ids. It does not wait until the processes are gone."""
        request = pb.CancelPipelineRequest(job_id=self._job_id)
        reply = await self._connection.call(lambda stubs: stubs.pipelines.CancelPipeline, request)
        return list(reply.cancelled_job_ids)

    async def retry(self, *, request_id: str | None = None) -> list[int]:
        """Runs again what failed or was cancelled, and what follows that. Returns the ids of the new jobs."""
        request = pb.RetryPipelineRequest(job_id=self._job_id, request_id=submission.request_id_of(request_id))
        return list((await self._connection.call(lambda stubs: stubs.pipelines.RetryPipeline, request)).job_ids)


def named_dependency(name: str, condition: str) -> pb.NamedDependency:
    [member] = values.members(Condition.DESCRIPTOR, condition)
    return pb.NamedDependency(name=values.text(name), condition=member)
