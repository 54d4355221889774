"""Makes a schedule, and acts on one."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Literal, TypedDict, Unpack, cast

from batchctl.client import calls, logger, pipelines, values
from batchctl.client.errors import InvalidRequest
from batchctl.client.pipelines import Draft
from batchctl.client.submitting import inheritance, service_specs, submission
from batchctl.client.wire.connection import Connection
from batchctl.ostext import from_wire
from batchctl.spec.options import Duration, JobOptions, Text
from batchctl.v1 import schedule_service_pb2 as pb
from batchctl.v1.spec_pb2 import JobSpec


class Rules(TypedDict, total=False):
    cron: str | None
    tz: str | None
    every: Duration | None
    overlap: Literal["skip", "queue", "replace", "allow"] | None
    catch_up: Literal["none", "last", "all"] | None


class ScheduleOptions(Rules, JobOptions, total=False):
    pipeline: Mapping[str, Mapping[str, Any]] | None  # as for `submit_pipeline`, in place of a job


def spec_of(name: str, rules: Rules) -> pb.ScheduleSpec:
    spec = pb.ScheduleSpec()
    for field, text in (("name", name), ("cron", rules.get("cron")), ("tz", rules.get("tz"))):
        with values.field(field):
            if text == "":
                raise InvalidRequest("is empty, as from a variable that is not set. Give a value.")
            setattr(spec, field, "" if text is None else values.text(text))
    with values.field("every"):
        spec.MergeFrom(pb.ScheduleSpec(every=values.duration(rules.get("every"))))
    for field, enum in (("overlap", pb.Overlap), ("catch_up", pb.CatchUp)):
        with values.field(field):
            if (word := rules.get(field)) is not None:
                setattr(spec, field, values.members(enum.DESCRIPTOR, [str(word)])[0])
    return spec


def preview_request(
    cron: str, tz: str | None, from_time: datetime | None, count: int | None
) -> pb.PreviewScheduleRequest:
    spec = spec_of("preview", {"cron": cron, "tz": tz})
    with values.field("count"):
        request = pb.PreviewScheduleRequest(cron=spec.cron, tz=spec.tz, count=count)
    if from_time is not None:
        with values.field("from_time"):
            request.from_time.FromDatetime(values.moment(from_time))
    return request


def job_options_in(options: ScheduleOptions) -> JobOptions:
    submission.check_names(options, ScheduleOptions.__annotations__)
    given = {name: value for name, value in options.items() if name in JobOptions.__annotations__ and value is not None}
    return cast(JobOptions, given)


def prepare(
    spec: pb.ScheduleSpec, command: Sequence[Text] | None, options: ScheduleOptions, *, is_local: bool
) -> list[Draft]:
    """Returns the jobs, and adds a pipeline's services to `spec`."""
    of_job, jobs = job_options_in(options), options.get("pipeline")
    if jobs is None:
        return [Draft(submission.prepare(command, {**of_job, "expand_at_start": True}, is_local=is_local), ())]
    if command or of_job.keys() - {"request_id"}:
        raise InvalidRequest("takes the place of a job. Give each of its jobs its own options.", field="pipeline")
    jobs, services = service_specs.split_off(jobs, is_local=is_local)
    spec.services.extend(services)
    with values.field("pipeline"):
        jobs = {name: {**given, "expand_at_start": True} for name, given in dict(jobs).items()}
    return pipelines.prepare(jobs, is_local=is_local)


async def create(
    connection: Connection, spec: pb.ScheduleSpec, drafts: Sequence[Draft], request_id: str | None
) -> pb.CreateScheduleResponse:
    request = pb.CreateScheduleRequest(spec=spec, request_id=submission.request_id_of(request_id))
    await _add_jobs(connection, request, drafts)
    reply = await connection.call(lambda stubs: stubs.schedules.CreateSchedule, request)
    _warn(reply.warnings)
    return reply


async def update(
    connection: Connection,
    spec: pb.ScheduleSpec,
    drafts: Sequence[Draft],
    command: Sequence[Text] | None,
    changes: JobOptions,
) -> pb.UpdateScheduleResponse:
    """`drafts` replace what the schedule runs. Without any, `command` and `changes` apply to that."""
    request = pb.UpdateScheduleRequest(spec=spec)
    if drafts:
        await _add_jobs(connection, request, drafts)
    else:
        message, fields = submission.prepare_changes(command, changes, is_local=await connection.is_local())
        request.job_changes.CopyFrom(message)
        request.job_mask.paths.extend(fields)
    reply = await connection.call(lambda stubs: stubs.schedules.UpdateSchedule, request)
    _warn(reply.warnings)
    return reply


async def _add_jobs(
    connection: Connection, request: pb.CreateScheduleRequest | pb.UpdateScheduleRequest, drafts: Sequence[Draft]
) -> None:
    if (first := drafts[0].prepared.request).HasField("inheritance"):
        request.inheritance.CopyFrom(first.inheritance)
        await inheritance.ensure_rlimits(connection, first.inheritance)
    for service in request.spec.services:
        await calls.send_uploads(connection, service.replica)
    for prepared, follows in drafts:
        spec: JobSpec = request.spec.job
        if len(drafts) > 1 or follows or request.spec.services:
            with values.field("after"):
                spec = request.spec.pipeline.add(after=[pipelines.named_dependency(*one) for one in follows]).spec
        await calls.send_uploads(connection, prepared.request.spec, prepared.lists)
        spec.CopyFrom(prepared.request.spec)
        for part in prepared.lists:
            spec.inputs.extend(part.inputs)
            spec.task_env.extend(part.task_env)


def _warn(warnings: Sequence[str]) -> None:
    for warning in warnings:
        logger.warning("%s", from_wire(warning))


class AsyncScheduleHandle:
    """One schedule on one server. It holds nothing but the name, so every answer is fresh."""

    def __init__(self, connection: Connection, name: str, /) -> None:
        self._connection = connection
        with values.field("name"):
            self._name = values.text(name)

    def __repr__(self) -> str:
        return f"<schedule {self.name} on {self._connection.endpoint}>"

    @property
    def name(self) -> str:
        return self._name

    async def get(self, fire_count: int = 20) -> pb.Schedule:
        """The schedule as it is now, with what it runs and that many of its latest fires."""
        with values.field("fire_count"):
            request = pb.GetScheduleRequest(name=self.name, fire_count=fire_count)
        return (await self._connection.call(lambda stubs: stubs.schedules.GetSchedule, request)).schedule

    async def update(self, command: Sequence[Text] | None = None, **options: Unpack[ScheduleOptions]) -> pb.Schedule:
        """Changes what is given, and keeps the rest. A `pipeline` or a `spec` replaces all that the schedule runs."""
        spec, drafts = spec_of(self.name, options), []
        if options.get("pipeline") is not None or options.get("spec") is not None:
            drafts = prepare(spec, command, options, is_local=await self._connection.is_local())
        return (await update(self._connection, spec, drafts, command, job_options_in(options))).schedule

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
        request = pb.TriggerScheduleRequest(name=self.name, request_id=submission.request_id_of(request_id))
        return (await self._connection.call(lambda stubs: stubs.schedules.TriggerSchedule, request)).fire

    async def delete(self) -> None:
        """Removes the schedule. Its jobs go on."""
        await self._connection.connect()
        request = pb.DeleteScheduleRequest(name=self.name)
        await self._connection.call_once(
            lambda stubs: stubs.schedules.DeleteSchedule, request, self._connection.timeout
        )
