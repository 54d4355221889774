"""`batchctl.v1.ScheduleService`: submits a job or a pipeline at set times."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial

from batchctl.api import paging
from batchctl.api.auth import Call, for_readers, for_writers
from batchctl.api.requests import inheritance_in, request_id_from
from batchctl.api.responses import FIRE_OUTCOMES, JOB_STATES
from batchctl.api.spec_readers import PipelineReader, read_spec
from batchctl.app.app import App
from batchctl.app.workloads.schedules import FireView, ScheduleView, Work
from batchctl.errors import Invalid
from batchctl.spec import checks, limits
from batchctl.spec.spec import Dependency, JobSpec
from batchctl.spec.wire import dependency_to, spec_to, time_to
from batchctl.spec.wire.schedules import changed_job, preview, rules_from, rules_to
from batchctl.spec.wire.services import service_to
from batchctl.v1 import schedule_service_pb2 as pb
from batchctl.v1.job_pb2 import JOB_STATE_UNSPECIFIED
from batchctl.v1.pipeline_service_pb2 import CreatePipelineRequest, PipelineJob
from batchctl.wire_text import to_wire

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["ScheduleService"]
_FIRES_SHOWN = 20


class ScheduleService:
    def __init__(self, app: App) -> None:
        self._app = app
        self._schedules = app.schedules

    @for_writers
    async def CreateSchedule(self, request: pb.CreateScheduleRequest, call: Call) -> pb.CreateScheduleResponse:
        rules = rules_from(request.spec)
        await self._schedules.create(rules, await self._work_from(request), request_id_from(request), call.by)
        view = await self._schedules.get(rules.name, _FIRES_SHOWN, call.by)
        warnings = self._warnings(view) + self._schedules.reboot_warnings()
        return pb.CreateScheduleResponse(schedule=_schedule_to(view), warnings=map(to_wire, warnings))

    @for_readers
    async def GetSchedule(self, request: pb.GetScheduleRequest, call: Call) -> pb.GetScheduleResponse:
        checks.check_range("fire_count", request.fire_count, 0, limits.FIRES)
        return pb.GetScheduleResponse(schedule=await self._schedule(request.name, call, request.fire_count))

    @for_readers
    async def ListSchedules(self, request: pb.ListSchedulesRequest, call: Call) -> pb.ListSchedulesResponse:
        size = paging.page_size(request.page_size)
        found = await self._schedules.page(request.page_token, size + 1, call.by)
        page, has_more = paging.cut(map(_schedule_to, found), size)
        return pb.ListSchedulesResponse(schedules=page, next_page_token=page[-1].spec.name if has_more else "")

    @for_writers
    async def UpdateSchedule(self, request: pb.UpdateScheduleRequest, call: Call) -> pb.UpdateScheduleResponse:
        spec = request.spec
        mask = request.job_mask.paths
        replaces_work = spec.HasField("job") or bool(spec.pipeline or spec.services)
        changes_jobs = bool(request.job_changes.ListFields() or mask)
        if replaces_work and changes_jobs:
            raise Invalid("job_changes", "cannot go with a new job or pipeline. Put the changes in that.")
        work: Work | Callable[[JobSpec], JobSpec] | None = None
        if replaces_work:
            work = await self._work_from(request)
        elif changes_jobs:
            work = partial(changed_job, changes=request.job_changes, mask=mask, allowed=self._app.settings.spec_limits)
        await self._schedules.update(spec.name, partial(rules_from, spec), work, call.by)
        view = await self._schedules.get(spec.name, _FIRES_SHOWN, call.by)
        return pb.UpdateScheduleResponse(schedule=_schedule_to(view), warnings=self._warnings(view) if work else ())

    @for_writers
    async def PauseSchedule(self, request: pb.PauseScheduleRequest, call: Call) -> pb.PauseScheduleResponse:
        await self._schedules.set_paused(request.name, call.by, is_paused=True)
        return pb.PauseScheduleResponse(schedule=await self._schedule(request.name, call))

    @for_writers
    async def ResumeSchedule(self, request: pb.ResumeScheduleRequest, call: Call) -> pb.ResumeScheduleResponse:
        await self._schedules.set_paused(request.name, call.by, is_paused=False)
        return pb.ResumeScheduleResponse(schedule=await self._schedule(request.name, call))

    @for_writers
    async def TriggerSchedule(self, request: pb.TriggerScheduleRequest, call: Call) -> pb.TriggerScheduleResponse:
        fire = await self._schedules.trigger(request.name, request_id_from(request), call.by)
        return pb.TriggerScheduleResponse(fire=_fire_to(fire))

    @for_writers
    async def DeleteSchedule(self, request: pb.DeleteScheduleRequest, call: Call) -> pb.DeleteScheduleResponse:
        await self._schedules.remove(request.name, call.by)
        return pb.DeleteScheduleResponse()

    @for_readers
    async def PreviewSchedule(self, request: pb.PreviewScheduleRequest, call: Call) -> pb.PreviewScheduleResponse:
        return await asyncio.to_thread(preview, request, time.time())

    async def _schedule(self, name: str, call: Call, fire_count: int = 0) -> pb.Schedule:
        return _schedule_to(await self._schedules.get(name, fire_count or _FIRES_SHOWN, call.by))

    def _warnings(self, view: ScheduleView) -> list[str]:
        warnings = (warning for job in view.templates.jobs for warning in self._app.admission.warnings(job.spec))
        return list(dict.fromkeys(warnings))

    async def _work_from(self, request: pb.CreateScheduleRequest | pb.UpdateScheduleRequest) -> Work:
        message = request.spec
        allowed = self._app.settings.spec_limits
        inheritance = inheritance_in(request)
        if message.HasField("job") == bool(message.pipeline):
            raise Invalid("job", "say what each fire submits, with either `job` or `pipeline`.")
        if message.services and not message.pipeline:
            raise Invalid("services", "belong to a pipeline. Give the job in `pipeline`.")
        if message.HasField("job"):
            spec, lists = await read_spec(message.job, allowed)
            return Work([spec], None, lists, inheritance)
        reader = PipelineReader(allowed)
        await asyncio.to_thread(
            reader.add, CreatePipelineRequest(jobs=message.pipeline, services=message.services, last=True)
        )
        specs, links = zip(*reader.jobs, strict=True)
        return Work(specs, links, reader.lists, inheritance, reader.services)


def _schedule_to(view: ScheduleView) -> pb.Schedule:
    schedule = view.schedule
    state = pb.SCHEDULE_STATE_PAUSED if schedule.is_paused else pb.SCHEDULE_STATE_ACTIVE
    if not view.is_readable:
        return pb.Schedule(spec=pb.ScheduleSpec(name=schedule.name), user=schedule.user, state=state)
    message = pb.Schedule(
        spec=rules_to(schedule.rules),
        user=schedule.user,
        state=state,
        summary=schedule.summary,
        create_time=time_to(schedule.created_at),
        next_fire_time=time_to(schedule.next_time),
        fires=map(_fire_to, view.fires),
    )
    message.spec.services.extend(service_to(rules, replica.spec) for rules, replica in view.templates.services)
    specs = [job.spec for job in view.templates.jobs]
    for spec in specs:
        if spec.policy.membership:
            message.spec.pipeline.append(_member_to(spec, specs))
        else:
            message.spec.job.CopyFrom(spec_to(spec))
    return message


def _fire_to(view: FireView) -> pb.Fire:
    fire = view.fire
    return pb.Fire(
        scheduled_time=time_to(fire.time),
        last_scheduled_time=time_to(fire.last_time),
        count=fire.count,
        outcome=FIRE_OUTCOMES[fire.outcome],
        reason=to_wire(fire.reason),
        job_ids=fire.job_ids,
        job_state=JOB_STATES[view.job_state] if view.job_state else JOB_STATE_UNSPECIFIED,
        triggered=fire.is_triggered,
    )


def _member_to(spec: JobSpec, by_position: Sequence[JobSpec]) -> PipelineJob:
    member = PipelineJob(spec=spec_to(spec))
    assert spec.policy.membership
    for position, condition in spec.policy.membership.after:
        member.after.add(name=by_position[position].name, condition=dependency_to(Dependency(0, condition)).condition)
    return member
