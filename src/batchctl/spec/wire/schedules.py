"""Converts between the proto's ScheduleSpec and our rules, and applies an update to a schedule's job."""

from collections.abc import Collection
from itertools import islice

from google.protobuf.timestamp_pb2 import Timestamp
from msgspec.structs import replace

from batchctl import cron
from batchctl.errors import Invalid, quoted
from batchctl.spec import checks, limits
from batchctl.spec.limits import SpecLimits
from batchctl.spec.options import WHAT_RUNS
from batchctl.spec.schedules import CatchUp, Overlap, ScheduleRules, Timing
from batchctl.spec.spec import JobSpec
from batchctl.spec.wire import sweeps
from batchctl.spec.wire.changes import WHICH_TASKS, with_changes
from batchctl.spec.wire.jobs import DEFAULTS, spec_from
from batchctl.spec.wire.values import duration_to, member_from, member_to, seconds_from, time_from
from batchctl.v1 import schedule_service_pb2 as pb
from batchctl.v1 import spec_pb2

_TIMES_PREVIEWED = 5


def rules_from(message: pb.ScheduleSpec, old: ScheduleRules | None = None) -> ScheduleRules:
    """What the message leaves unset stays as in `old`."""
    checks.check_name("name", message.name)
    rules = old or ScheduleRules(message.name, Timing())
    if message.overlap:
        rules = replace(rules, overlap=member_from("overlap", Overlap, pb.Overlap, message.overlap))
    if message.catch_up:
        rules = replace(rules, catch_up=member_from("catch_up", CatchUp, pb.CatchUp, message.catch_up))
    return replace(rules, timing=_timing_from(message, rules.timing))


def rules_to(rules: ScheduleRules) -> pb.ScheduleSpec:
    timing = rules.timing
    return pb.ScheduleSpec(
        name=rules.name,
        cron=timing.cron,
        tz=(timing.tz or "UTC") if timing.cron else "",
        every=duration_to(timing.every or None),
        overlap=member_to(pb.Overlap, rules.overlap),
        catch_up=member_to(pb.CatchUp, rules.catch_up),
    )


def preview(request: pb.PreviewScheduleRequest, now: float) -> pb.PreviewScheduleResponse:
    count = request.count if request.HasField("count") else _TIMES_PREVIEWED
    checks.check_range("count", count, 1, limits.FIRES)
    after = time_from("from_time", request.from_time) if request.HasField("from_time") else now
    times = islice(_cron_from(request.cron, request.tz).times_after(after), count)
    return pb.PreviewScheduleResponse(times=[Timestamp(seconds=time) for time in times])


def changed_job(spec: JobSpec, changes: spec_pb2.JobSpec, mask: Collection[str], allowed: SpecLimits) -> JobSpec:
    """The spec of a schedule's job after an update. `mask` also names the fields that the update sets to nothing."""
    if unknown := set(mask).difference(changes.DESCRIPTOR.fields_by_name):
        raise Invalid("job_mask", f"{quoted(min(unknown))} is not a field of a job.")
    changed = {*mask, *(field.name for field, _ in changes.ListFields())}
    fixed = {"inputs", "task_env", *sweeps.FIELDS}
    if spec.sweep:
        fixed |= WHICH_TASKS
    if refused := changed & fixed:
        raise Invalid(min(refused), "cannot be changed by itself. Give the whole job again, as with a job file.")
    if spec.policy.membership and changed & {*WHAT_RUNS, "pool", "setup", "image"}:
        raise Invalid("", "what this schedule runs can only be replaced whole. Give its job file again.")
    message = with_changes(spec, changes, mask)
    if not (message.each_file or changes.skip_existing):
        message.skip_existing = False
    new = spec_from(message, DEFAULTS, allowed)
    new = replace(new, policy=replace(new.policy, membership=spec.policy.membership))
    if changed & WHICH_TASKS:
        return new
    return replace(new, inputs=spec.inputs, task_env=spec.task_env, sweep=spec.sweep)


def _timing_from(message: pb.ScheduleSpec, old: Timing) -> Timing:
    has_every = message.HasField("every")
    has_neither = not (message.cron or has_every or old.cron or old.every)
    if has_neither or (message.cron and has_every):
        raise Invalid("cron", "say when it fires, with either `cron` or `every`.", mentions=["cron", "every"])
    if not has_every and (expression := message.cron or old.cron):
        return _cron_from(expression, message.tz or old.tz)
    if message.tz:
        raise Invalid("tz", "applies only to `cron`. An interval is the same in every zone.", mentions=["cron"])
    every = seconds_from("every", message.every) if has_every else float(old.every)
    if every < 1 or not every.is_integer():
        raise Invalid("every", f"must be a whole number of seconds, at least 1s, not {every:g}s.")
    return old if every == old.every else Timing(every=int(every))


def _cron_from(expression: str, tz: str) -> Timing:
    checks.check_label("cron", expression)
    checks.check_label("tz", tz)
    cron.check(expression, tz)
    return Timing(" ".join(expression.split()), tz)
