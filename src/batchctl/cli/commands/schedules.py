"""`schedule`."""

import dataclasses
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Annotated, cast

import click

from batchctl import cron as cron_times
from batchctl import units
from batchctl.cli import exit_codes
from batchctl.cli.arguments import parsing
from batchctl.cli.arguments.job_flags import JobFlags, flag_for
from batchctl.cli.arguments.parsing import Json
from batchctl.cli.arguments.signatures import Argument, Option
from batchctl.cli.command_client import CommandClient
from batchctl.cli.display import formatting
from batchctl.cli.display.output import local_time, print_json, print_table, printable, say
from batchctl.cli.submitting.sending import show_only
from batchctl.client import schedules
from batchctl.client.pipelines import Draft
from batchctl.client.submitting import service_specs
from batchctl.client.wire.transports import drive
from batchctl.errors import UserError, quoted, with_field
from batchctl.spec.options import JobOptions
from batchctl.v1 import job_pb2
from batchctl.v1 import schedule_service_pb2 as pb

ScheduleName = Annotated[str, Argument("NAME", help="The schedule's name.")]
_CRON = Option("--cron", metavar="EXPR", help="Fire at these times, as in crontab: '30 2 * * MON-FRI'.")
Zone = Annotated[str | None, Option("--tz", metavar="ZONE", help="Of --cron, such as Europe/Berlin. Default: UTC.")]
_NO_DEPENDENCIES = "a schedule's jobs cannot wait for others with --after. Put them in one pipeline."


@dataclasses.dataclass(frozen=True)
class RuleFlags:
    cron: Annotated[str | None, _CRON] = None
    tz: Zone = None
    every: Annotated[float | None, parsing.duration_option("--every", "Fire at this interval, from 1s on.")] = None
    overlap: Annotated[
        str | None,
        Option("--overlap", metavar="skip|queue|replace|allow", help="If the last job has not ended. Default: skip."),
    ] = None
    catch_up: Annotated[
        str | None, Option("--catch-up", metavar="none|last|all", help="Which missed fires to run. Default: last.")
    ] = None

    def to_spec(self, name: str) -> pb.ScheduleSpec:
        return schedules.spec_of(name, cast(schedules.Rules, dataclasses.asdict(self)))


def create(schedule: ScheduleName, rules: RuleFlags, flags: JobFlags, as_json: Json = False) -> None:
    """Submit a job or a pipeline at set times.

    Each job gets this shell's directory and environment as they are now, and its time in $BATCH_SCHEDULED_TIME.
    --each-file and --each-line are read anew for each.
    """
    from batchctl.spec.wire.schedules import rules_from  # Slow to load.

    with _naming(schedule):
        rules_from(spec := rules.to_spec(schedule))  # Bad input must not start a server.
    if flags.dry_run:
        show_only(_expanded_at_start(flags))
        return
    with CommandClient() as client, _drafts_of(client, flags, spec) as drafts, _naming(schedule):
        reply = drive(schedules.create(client.connection, spec, drafts, flags.given.get("request_id")))
    if as_json:
        print_json(reply)
    else:
        say(f"made the schedule {schedule}, which {_outlook(reply.schedule)}")


def update(schedule: ScheduleName, rules: RuleFlags, flags: JobFlags, as_json: Json = False) -> None:
    """Change a schedule.

    What is not given stays, also the directory and environment of its jobs. -f replaces all that it runs, and takes
    those from this shell.
    """
    spec = rules.to_spec(schedule)
    if flags.dry_run:
        raise click.UsageError("--dry-run shows a whole job. Use it with `batchctl schedule create`.")
    if rules == RuleFlags() and flags == JobFlags():
        raise click.UsageError("say what to change, as with --cron, --every, -c or -f.")
    if flags.dependencies():
        raise click.UsageError(_NO_DEPENDENCIES)
    with CommandClient() as client, _naming(schedule):
        if flags.file is None:
            changes = cast(JobOptions, flags.given)
            reply = drive(schedules.update(client.connection, spec, [], flags.command, changes))
        else:
            with _drafts_of(client, flags, spec) as drafts:
                reply = drive(schedules.update(client.connection, spec, drafts, None, {}))
    if as_json:
        print_json(reply)
    else:
        say(f"updated the schedule {schedule}, which {_outlook(reply.schedule)}")


def ls(as_json: Json = False) -> None:
    """List the schedules."""
    with CommandClient() as client:
        found = client.schedules()
    if as_json:
        print_json(pb.ListSchedulesResponse(schedules=found))
    elif found:
        print_table([("NAME", "USER", "STATE", "WHEN", "NEXT", "LAST", "COMMAND"), *map(_row, found)])
    else:
        say("no schedules yet. Try: batchctl schedule create --help")


def status(
    schedule: ScheduleName,
    fire_count: Annotated[
        int | None, parsing.count_option("--fire-count", "Show this many fires. Default: 20.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show a schedule and its latest fires, with the reason for each that made no job."""
    with CommandClient() as client:
        found = client.schedule(schedule).get(fire_count or 0)
    if as_json:
        print_json(pb.GetScheduleResponse(schedule=found))
        return
    print(printable(f"schedule {schedule} of {found.user} {_outlook(found)}"))
    spec = found.spec
    if spec.overlap:  # Otherwise it is another user's.
        overlap = formatting.enum_name(pb.Overlap.DESCRIPTOR, spec.overlap).lower()
        catch_up = formatting.enum_name(pb.CatchUp.DESCRIPTOR, spec.catch_up).lower()
        print_table([("when", _when(spec)), ("overlap", overlap), ("catch-up", catch_up), ("runs", found.summary)])
    if found.fires:
        print()
        print_table([("DUE", "OUTCOME", "JOB", "NOTE"), *map(_fire_row, found.fires)], fit=False)


def pause(schedule: ScheduleName, as_json: Json = False) -> None:
    """Stop a schedule from firing. Its jobs go on."""
    with CommandClient() as client:
        paused = client.schedule(schedule).pause()
    if as_json:
        print_json(pb.PauseScheduleResponse(schedule=paused))
    else:
        say(f"paused {schedule}. `batchctl schedule resume {schedule}` lets it fire again.")


def resume(schedule: ScheduleName, as_json: Json = False) -> None:
    """Let a paused schedule fire again. It does not catch up on the pause."""
    with CommandClient() as client:
        resumed = client.schedule(schedule).resume()
    if as_json:
        print_json(pb.ResumeScheduleResponse(schedule=resumed))
    else:
        say(f"{schedule} {_outlook(resumed)}")


def trigger(
    schedule: ScheduleName, request_id: Annotated[str | None, flag_for("request_id")] = None, as_json: Json = False
) -> None:
    """Fire a schedule now, even a paused one, and print the job's id. Its --overlap applies."""
    with CommandClient() as client:
        fire = client.schedule(schedule).trigger(request_id=request_id)
    if as_json:
        print_json(pb.TriggerScheduleResponse(fire=fire))
    elif fire.job_ids:
        print(*fire.job_ids, sep="\n")
    else:
        say(f"{_outcome(fire)}: {fire.reason}")
    if fire.outcome == pb.FIRE_OUTCOME_REFUSED:
        sys.exit(exit_codes.OUR_ERROR)


def rm(schedule: ScheduleName, as_json: Json = False) -> None:
    """Remove a schedule. Its jobs go on."""
    with CommandClient() as client:
        client.schedule(schedule).delete()
    if as_json:
        print_json(pb.DeleteScheduleResponse())
    else:
        say(f"removed {schedule}")


def preview(
    cron: Annotated[str, _CRON],
    tz: Zone = None,
    from_time: Annotated[
        datetime | None,
        Option("--from", metavar="TIME", parser=parsing.moment, help="Such as 2030-03-30T12:00Z. Default: now."),
    ] = None,
    count: Annotated[int | None, parsing.count_option("--count", "How many times. Default: 5.")] = None,
    as_json: Json = False,
) -> None:
    """Print when a cron expression would fire, in UTC and then in its zone. It needs no server."""
    from batchctl.spec.wire.schedules import preview  # Slow to load.

    reply = preview(schedules.preview_request(cron, tz, from_time, count), time.time())
    if as_json:
        print_json(reply)
        return
    for one in reply.times:
        print(cron_times.rfc3339(one.seconds), *([cron_times.rfc3339(one.seconds, tz)] if tz else []), sep="  ")


@contextmanager
def _naming(schedule: str) -> Iterator[None]:
    """An error about the schedule's name must not blame --name, which is that of its jobs."""
    try:
        yield
    except UserError as error:
        is_about_it = error.field == "name" and (schedule in error.problem or quoted(schedule) in error.problem)
        raise (with_field(error, "") if is_about_it else error) from None


def _expanded_at_start(flags: JobFlags) -> JobFlags:
    return dataclasses.replace(flags, given=flags.given | {"expand_at_start": True})


@contextmanager
def _drafts_of(client: CommandClient, flags: JobFlags, spec: pb.ScheduleSpec) -> Iterator[list[Draft]]:
    """Yields the jobs, and adds a pipeline's services to `spec`. An error about a field gets its file and line."""
    from batchctl.cli.submitting import drafts  # Slow to load.

    flags = _expanded_at_start(flags)
    documents = drafts.jobs_of(flags, with_services=True)
    if any(document.after for document in documents):
        raise click.UsageError(_NO_DEPENDENCIES)
    if all(document.service for document in documents):
        raise click.UsageError("the file has no job to schedule. Start a service with `batchctl service create`.")
    jobs = []
    all_prepared = drafts.prepare_all(flags, documents, is_local=drive(client.connection.is_local()))
    for document, prepared in zip(documents, all_prepared, strict=True):
        if document.service:
            spec.services.append(service_specs.request_for(document.service, prepared).spec)
        else:
            jobs.append(Draft(prepared, document.follows))
    with drafts.pointing_into(*documents):
        yield jobs


def _outlook(schedule: pb.Schedule) -> str:
    if not schedule.HasField("next_fire_time"):
        return f"is {_state(schedule).lower()}"
    seconds = schedule.next_fire_time.seconds
    left = units.duration(max(round(seconds - time.time()), 1))
    return f"fires next at {cron_times.rfc3339(seconds)}, in {left}"


def _state(schedule: pb.Schedule) -> str:
    return formatting.enum_name(pb.ScheduleState.DESCRIPTOR, schedule.state)


def _when(spec: pb.ScheduleSpec) -> str:
    return f"every {units.duration(spec.every.seconds)}" if spec.every.seconds else f"{spec.cron} {spec.tz}"


def _outcome(fire: pb.Fire) -> str:
    if fire.job_state:
        return formatting.enum_name(job_pb2.JobState.DESCRIPTOR, fire.job_state).lower()
    return formatting.enum_name(pb.FireOutcome.DESCRIPTOR, fire.outcome).lower()


def _row(schedule: pb.Schedule) -> tuple[str, ...]:
    next_time = local_time(schedule.next_fire_time) if schedule.HasField("next_fire_time") else ""
    last = ""
    for fire in schedule.fires[:1]:
        last = f"{_outcome(fire)} (job {fire.job_ids[0]})" if fire.job_ids else _outcome(fire)
    return schedule.spec.name, schedule.user, _state(schedule), _when(schedule.spec), next_time, last, schedule.summary


def _fire_row(fire: pb.Fire) -> tuple[str, ...]:
    ids, notes = fire.job_ids, ["triggered"] if fire.triggered else []
    if fire.count != 1:
        which = units.count(fire.count, "fire") if fire.count else "all"
        notes.append(f"{which} until {local_time(fire.last_scheduled_time)}")
    jobs = f"{ids[0]}-{ids[-1]}" if len(ids) > 1 else "".join(map(str, ids))
    return local_time(fire.scheduled_time), _outcome(fire), jobs, ": ".join(filter(None, [*notes, fire.reason]))
