"""Creates and updates a schedule, and has the handle of one."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Unpack

from batchctl.client import calls, log_warnings, pipelines, values
from batchctl.client.errors import InvalidRequest
from batchctl.client.pipelines import Members
from batchctl.client.requests import specs, submission
from batchctl.client.wire.connection import Connection
from batchctl.spec.options import JobOptions, ScheduleOptions, ScheduleRuleOptions, Text
from batchctl.v1 import schedule_service_pb2 as pb


def rules_message(name: str, options: Mapping[str, Any]) -> pb.ScheduleSpec:
    """The schedule's name and rules, without what it runs."""
    submission.check_names(options, ScheduleOptions.__annotations__)
    given = {**options, "name": name}
    for field in ("name", "cron", "tz"):
        if given.get(field) == "":
            raise InvalidRequest("is empty, as from a variable that is not set. Give a value.", field=field)
    spec = pb.ScheduleSpec()
    specs.apply(spec, {key: given.get(key) for key in ("name", *ScheduleRuleOptions.__annotations__)})
    return spec


def preview_request(
    cron: str, tz: str | None, from_time: datetime | None, count: int | None
) -> pb.PreviewScheduleRequest:
    spec = rules_message("preview", {"cron": cron, "tz": tz})
    with values.converting("count"):
        request = pb.PreviewScheduleRequest(cron=spec.cron, tz=spec.tz, count=count)
    if from_time is not None:
        with values.converting("from_time"):
            request.from_time.FromDatetime(values.moment(from_time))
    return request


def prepare(command: Sequence[Text] | None, options: ScheduleOptions, *, is_local: bool) -> Members:
    """What the schedule runs: one job, or the members of a pipeline."""
    job_options = submission.job_options_in(options)
    pipeline = options.get("pipeline")
    if pipeline is None:
        return Members([submission.prepare(command, {**job_options, "expand_at_start": True}, is_local=is_local)], [])
    if command or job_options.keys() - {"request_id"}:
        raise InvalidRequest("takes the place of a job. Give each of its jobs its own options.", field="pipeline")
    return pipelines.prepare(pipeline, is_local=is_local, expand_at_start=True)


async def create(
    connection: Connection, spec: pb.ScheduleSpec, members: Members, request_id: str | None
) -> pb.CreateScheduleResponse:
    request = pb.CreateScheduleRequest(
        spec=spec, request_id=submission.request_id_or_new(request_id), inheritance=members.jobs[0].inheritance
    )
    await _add_members(connection, request.spec, members)
    reply = await connection.call(lambda stubs: stubs.schedules.CreateSchedule, request)
    log_warnings(reply.warnings)
    return reply


async def replace_jobs(connection: Connection, spec: pb.ScheduleSpec, members: Members) -> pb.UpdateScheduleResponse:
    request = pb.UpdateScheduleRequest(spec=spec, inheritance=members.jobs[0].inheritance)
    await _add_members(connection, request.spec, members)
    return await _update(connection, request)


async def change_job(
    connection: Connection, spec: pb.ScheduleSpec, command: Sequence[Text] | None, changes: JobOptions
) -> pb.UpdateScheduleResponse:
    message, fields = submission.prepare_changes(command, changes, is_local=await connection.is_local())
    request = pb.UpdateScheduleRequest(spec=spec, job_changes=message)
    request.job_mask.paths.extend(fields)
    return await _update(connection, request)


async def _update(connection: Connection, request: pb.UpdateScheduleRequest) -> pb.UpdateScheduleResponse:
    reply = await connection.call(lambda stubs: stubs.schedules.UpdateSchedule, request)
    log_warnings(reply.warnings)
    return reply


async def _add_members(connection: Connection, spec: pb.ScheduleSpec, members: Members) -> None:
    await pipelines.send_uploads(connection, members)
    spec.services.extend(members.services)
    for job in members.jobs:
        message = pipelines.job_to(job)
        for part in job.lists:
            message.spec.inputs.extend(part.inputs)
            message.spec.task_env.extend(part.task_env)
        if len(members.jobs) > 1 or job.follows or members.services:
            spec.pipeline.append(message)
        else:
            spec.job.CopyFrom(message.spec)


class AsyncScheduleHandle(calls.NamedHandle):
    """One schedule on one server. It holds nothing but the name, so every answer is fresh."""

    _noun = "schedule"

    async def get(self, fire_count: int = 20) -> pb.Schedule:
        """The schedule as it is now, with what it runs and that many of its latest fires."""
        with values.converting("fire_count"):
            request = pb.GetScheduleRequest(name=self.name, fire_count=fire_count)
        return (await self._connection.call(lambda stubs: stubs.schedules.GetSchedule, request)).schedule

    async def update(self, command: Sequence[Text] | None = None, **options: Unpack[ScheduleOptions]) -> pb.Schedule:
        """Changes what is given, and keeps the rest. A `pipeline` or a `spec` replaces all that the schedule runs."""
        spec = rules_message(self.name, options)
        if options.get("pipeline") is None and options.get("spec") is None:
            return (await change_job(self._connection, spec, command, submission.job_options_in(options))).schedule
        members = prepare(command, options, is_local=await self._connection.is_local())
        return (await replace_jobs(self._connection, spec, members)).schedule

    async def pause(self) -> pb.Schedule:
        """Stops it from firing. Its jobs go on."""
        request = pb.PauseScheduleRequest(name=self.name)
        return (await self._connection.call(lambda stubs: stubs.schedules.PauseSchedule, request)).schedule

    async def resume(self) -> pb.Schedule:
        """Lets it fire again, from its next time on."""
        request = pb.ResumeScheduleRequest(name=self.name)
        return (await self._connection.call(lambda stubs: stubs.schedules.ResumeSchedule, request)).schedule

    async def trigger(self, *, request_id: str | None = None) -> pb.Fire:
        """Fires it now, even if it is paused. The fire has its `job_ids`, or the `reason` why it made no job."""
        request = pb.TriggerScheduleRequest(name=self.name, request_id=submission.request_id_or_new(request_id))
        return (await self._connection.call(lambda stubs: stubs.schedules.TriggerSchedule, request)).fire

    async def delete(self) -> None:
        """Removes the schedule. Its jobs go on."""
        request = pb.DeleteScheduleRequest(name=self.name)
        await self._connection.connect_and_call_once(lambda stubs: stubs.schedules.DeleteSchedule, request)
