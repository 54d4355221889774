"""Prepares and sends a pipeline, and has the handle of one."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, cast

from batchctl.client import calls, log_warnings, values
from batchctl.client.errors import InvalidRequest, JobFailed, NotFinished, NotFound
from batchctl.client.requests import inheritance, service_specs, specs, submission
from batchctl.client.requests.submission import PreparedJob
from batchctl.client.wire.connection import Connection
from batchctl.errors import quoted
from batchctl.spec.options import Duration, JobOptions
from batchctl.v1 import job_pb2
from batchctl.v1 import pipeline_service_pb2 as pb
from batchctl.v1.service_service_pb2 import ServiceSpec
from batchctl.v1.spec_pb2 import Condition
from batchctl.wire_text import from_wire

_NOT_FOR_MEMBERS = ("name", "request_id")
_NO_JOBS = "give a mapping from the name of each job to its options, with at least one job."


class Members(NamedTuple):
    """The jobs and services of a pipeline that has not been sent yet."""

    jobs: list[PreparedJob]
    services: list[ServiceSpec]


def prepare(members: Mapping[str, Mapping[str, Any]], *, is_local: bool, expand_at_start: bool = False) -> Members:
    """Prepares each member from its options. It is a job, unless its `kind` is "service"."""
    if not isinstance(members, Mapping):
        raise InvalidRequest(_NO_JOBS)
    found = Members([], [])
    for name, given in members.items():
        with values.converting(f"jobs[{quoted(name)}]"):
            options = dict(given)
            kind, command = options.pop("kind", "job"), options.pop("command", None)
            if kind == "service":
                found.services.append(service_specs.prepare(name, command, options, is_local=is_local).spec)
            elif kind == "job":
                if expand_at_start:
                    options["expand_at_start"] = True
                found.jobs.append(_prepare_job(name, command, options, is_local))
            else:
                raise InvalidRequest(f"{quoted(kind)} is neither 'job' nor 'service'.", field="kind")
    if not found.jobs:
        raise InvalidRequest(_NO_JOBS)
    return found


def _prepare_job(name: str, command: Any, options: dict[str, Any], is_local: bool) -> PreparedJob:
    if refused := options.keys() & _NOT_FOR_MEMBERS:
        raise InvalidRequest(f"a job of a pipeline takes no `{min(refused)}`. Leave it out.")
    after = [] if options.get("after") is None else specs.dependency_list(options["after"])
    pairs = list(map(specs.with_condition, after))
    by_id = [(job, how) for job, how in pairs if not isinstance(job, str)]
    options |= {"name": name, "after": by_id or None}
    prepared = submission.prepare(command, cast(JobOptions, options), is_local=is_local)
    return replace(prepared, follows=[(job, how) for job, how in pairs if isinstance(job, str)])


async def send_uploads(connection: Connection, members: Members) -> None:
    """Sends the members' uploads, and puts their hashes in the specs."""
    await inheritance.ensure_rlimits(connection, members.jobs[0].request.inheritance)
    for job in members.jobs:
        await calls.send_uploads(connection, job.spec, job.lists)
    for service in members.services:
        await calls.send_uploads(connection, service.replica)


def job_to(job: PreparedJob) -> pb.PipelineJob:
    """The job as a member of a pipeline, without its lists."""
    message = pb.PipelineJob(spec=job.spec)
    with values.converting("after"):
        for name, how in job.follows:
            message.after.add(name=values.text(name), condition=values.member(Condition.DESCRIPTOR, how))
    return message


async def create(connection: Connection, members: Members, request_id: str | None) -> pb.CreatePipelineResponse:
    request_id = submission.request_id_or_new(request_id)
    await send_uploads(connection, members)
    parts = [pb.CreatePipelineRequest(request_id=request_id, inheritance=members.jobs[0].inheritance)]
    for job in members.jobs:
        parts.append(pb.CreatePipelineRequest(jobs=[job_to(job)]))
        parts += [pb.CreatePipelineRequest(inputs=part.inputs, task_env=part.task_env) for part in job.lists]
    parts += [pb.CreatePipelineRequest(services=[service]) for service in members.services]
    parts[-1].last = True
    reply = await connection.upload(lambda stubs: stubs.pipelines.CreatePipeline, parts)
    names = {f"jobs[{index}]": from_wire(job.spec.name) for index, job in enumerate(members.jobs)}
    for warning in reply.warnings:
        place, _, rest = warning.partition(".spec.")  # The server knows a job by its place in the request.
        log_warnings([f"job {quoted(names[place])}: {rest}" if names.get(place) else warning])
    return reply


def unfinished_jobs(pipeline: pb.Pipeline) -> list[job_pb2.Job]:
    return [member.job for member in pipeline.members if not calls.has_ended(member.job)]


class AsyncPipelineHandle:
    """One pipeline on one server. It holds nothing but the id of one of its jobs, so every answer is fresh."""

    def __init__(self, connection: Connection, job_id: int, /) -> None:
        self._connection = connection
        with values.converting("job_id"):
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
        request = pb.RetryPipelineRequest(job_id=self._job_id, request_id=submission.request_id_or_new(request_id))
        return list((await self._connection.call(lambda stubs: stubs.pipelines.RetryPipeline, request)).job_ids)
