"""Converts between the proto's ScheduleSpec and our rules, and applies an update to a schedule's job."""

from collections.abc import Collection, Mapping
from itertools import islice
from typing import Any, TypeVar

from google.protobuf.timestamp_pb2 import Timestamp
from msgspec.structs import replace

from batchctl import cron
from batchctl.errors import Invalid, quoted
from batchctl.spec import checks, limits, sweep_wire, wire
from batchctl.spec.limits import SpecLimits
from batchctl.spec.schedules import CatchUp, Overlap, ScheduleRules, Timing
from batchctl.spec.spec import JobSpec
from batchctl.v1 import schedule_service_pb2 as pb
from batchctl.v1 import spec_pb2

_Member = TypeVar("_Member")
_OVERLAPS: dict[Overlap, Any] = {member: pb.Overlap.Value(f"OVERLAP_{member.name}") for member in Overlap}
_CATCH_UPS: dict[CatchUp, Any] = {member: pb.CatchUp.Value(f"CATCH_UP_{member.name}") for member in CatchUp}
_TIMES_PREVIEWED = 5


def rules_from(message: pb.ScheduleSpec, old: ScheduleRules | None = None) -> ScheduleRules:
    """What the message leaves unset stays as in `old`."""
    checks.check_name("name", message.name)
    rules = old or ScheduleRules(message.name, Timing())
    return replace(
        rules,
        timing=_timing_from(message, rules.timing),
        overlap=_member_from("overlap", message.overlap, _OVERLAPS) or rules.overlap,
        catch_up=_member_from("catch_up", message.catch_up, _CATCH_UPS) or rules.catch_up,
    )


def rules_to(rules: ScheduleRules) -> pb.ScheduleSpec:
    timing = rules.timing
    return pb.ScheduleSpec(
        name=rules.name,
        cron=timing.cron,
        time_zone=timing.cron and (timing.time_zone or "UTC"),
        every=wire.duration_to(timing.every or None),
        overlap=_OVERLAPS[rules.overlap],
        catch_up=_CATCH_UPS[rules.catch_up],
    )


def preview(request: pb.PreviewScheduleRequest, now: float) -> pb.PreviewScheduleResponse:
    count = request.count if request.HasField("count") else _TIMES_PREVIEWED
    checks.check_range("count", count, 1, limits.FIRES)
    after = wire.time_from("from_time", request.from_time) if request.HasField("from_time") else now
    times = islice(_cron_from(request.cron, request.time_zone).times_after(after), count)
    return pb.PreviewScheduleResponse(times=[Timestamp(seconds=time) for time in times])


def changed_job(spec: JobSpec, changes: spec_pb2.JobSpec, mask: Collection[str], allowed: SpecLimits) -> JobSpec:
    """`changes` apply as flags do over a job file."""
    if unknown := set(mask).difference(changes.DESCRIPTOR.fields_by_name):
        raise Invalid("job_mask", f"{quoted(min(unknown))} is not a field of a job.")
    names = {*mask, *(field.name for field, _ in changes.ListFields())}
    if lists := names & {"inputs", "task_env", *sweep_wire.FIELDS, *(wire.WHICH_TASKS if spec.sweep else ())}:
        raise Invalid(min(lists), "cannot be changed by itself. Give the whole job again, as with a job file.")
    if spec.policy.membership and names & {"command", "run", "steps", "pool", "setup", "image"}:
        raise Invalid("", "what this schedule runs can only be replaced whole. Give its job file again.")
    message = wire.with_changes(spec, changes, mask)
    message.skip_existing &= bool(message.each_file) or changes.skip_existing
    new = wire.spec_from(message, wire.DEFAULTS, allowed)
    new = replace(new, policy=replace(new.policy, membership=spec.policy.membership))
    return (
        new if names & wire.WHICH_TASKS else replace(new, inputs=spec.inputs, task_env=spec.task_env, sweep=spec.sweep)
    )


def _timing_from(message: pb.ScheduleSpec, old: Timing) -> Timing:
    has_every = message.HasField("every")
    if (message.cron and has_every) or not (message.cron or has_every or old.cron or old.every):
        raise Invalid("cron", "say when it fires, with either `cron` or `every`.", mentions=["cron", "every"])
    if not has_every and (expression := message.cron or old.cron):
        return _cron_from(expression, message.time_zone or old.time_zone)
    if message.time_zone:
        raise Invalid("time_zone", "applies only to `cron`. An interval is the same in every zone.", mentions=["cron"])
    every = wire.seconds_from("every", message.every) if has_every else float(old.every)
    if every < 1 or not every.is_integer():
        raise Invalid("every", f"must be a whole number of seconds from 1s on, not {every:g}s.")
    return old if every == old.every else Timing(every=int(every))


def _cron_from(expression: str, time_zone: str) -> Timing:
    checks.check_label("cron", expression)
    checks.check_label("time_zone", time_zone)
    cron.check(expression, time_zone)
    return Timing(" ".join(expression.split()), time_zone)


def _member_from(field: str, given: int, known: Mapping[_Member, int]) -> _Member | None:
    if given and given not in known.values():
        raise Invalid(field, f"{given} is not one of its values.")
    return next((member for member, value in known.items() if value == given), None)
