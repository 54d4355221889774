"""The `schedule` commands."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Annotated, Any, cast

import click

from batchctl import cron as cron_times
from batchctl import units
from batchctl.cli import exit_codes
from batchctl.cli.arguments import parsing
from batchctl.cli.arguments.job_flags import JobFlags, flag_for, flags_for
from batchctl.cli.arguments.parsing import Json
from batchctl.cli.arguments.signatures import Argument, Option
from batchctl.cli.command_client import CommandClient
from batchctl.cli.display import formatting
from batchctl.cli.display.output import local_time, print_json, print_listing, print_table, printable, report, say
from batchctl.cli.submitting.sending import show_dry_run
from batchctl.client import schedules
from batchctl.client.errors import NotFound
from batchctl.client.pipelines import Members
from batchctl.client.wire.transports import run_blocking
from batchctl.errors import UserError, with_field
from batchctl.spec.options import JobOptions, ScheduleRuleOptions
from batchctl.v1 import schedule_service_pb2 as pb

ScheduleName = Annotated[str, Argument("NAME", help="The schedule's name.")]
Rules = Annotated[dict[str, Any], flags_for(ScheduleRuleOptions)]
_NO_DEPENDENCIES = "a schedule's jobs cannot wait for others with --after. Put them in one pipeline."


def create(schedule: ScheduleName, rules: Rules, flags: JobFlags, as_json: Json = False) -> None:
    """Submit a job or a pipeline at set times.

    Each job gets this shell's directory and environment as they are now, and its time in $BATCH_SCHEDULED_TIME.
    --each-file, --each-line and --each-row are read again for each job.
    """
    from batchctl.spec.wire.schedules import rules_from  # Slow to load.

    with _not_blaming_name_flag():
        spec = schedules.rules_message(schedule, rules)
        rules_from(spec)  # Bad input must not start a server.
    if flags.dry_run:
        show_dry_run(flags.with_options(expand_at_start=True), as_json)
        return
    with CommandClient() as client, _members_of(client, flags) as members, _not_blaming_name_flag():
        reply = run_blocking(schedules.create(client.connection, spec, members, flags.given.get("request_id")))
    report(reply, as_json, f"made the schedule {schedule}, which {_next_fire(reply.schedule)}")


def update(schedule: ScheduleName, rules: Rules, flags: JobFlags, as_json: Json = False) -> None:
    """Change a schedule.

    Options that you leave out keep their values, and its jobs keep their directory and environment. -f replaces
    everything that the schedule runs, and takes the directory and environment from this shell.
    """
    spec = schedules.rules_message(schedule, rules)
    if flags.dry_run:
        raise click.UsageError("--dry-run shows a whole job. Use it with `batchctl schedule create`.")
    if not rules and flags == JobFlags():
        raise click.UsageError("say what to change, as with --cron, --every, -c or -f.")
    if flags.dependencies():
        raise click.UsageError(_NO_DEPENDENCIES)
    with CommandClient() as client, _not_blaming_name_flag(NotFound):
        if flags.file is None:
            changes = cast(JobOptions, flags.given)
            reply = run_blocking(schedules.change_job(client.connection, spec, flags.command, changes))
        else:
            with _members_of(client, flags) as members:
                reply = run_blocking(schedules.replace_jobs(client.connection, spec, members))
    report(reply, as_json, f"updated the schedule {schedule}, which {_next_fire(reply.schedule)}")


def ls(as_json: Json = False) -> None:
    """List the schedules."""
    with CommandClient() as client:
        found = client.schedules()
    header = ("NAME", "USER", "STATE", "WHEN", "NEXT", "LAST", "COMMAND")
    hint = "no schedules yet. Try: batchctl schedule create --help"
    print_listing(pb.ListSchedulesResponse(schedules=found), as_json, header, map(_row, found), if_empty=hint)


def status(
    schedule: ScheduleName,
    fire_count: Annotated[
        int | None, parsing.count_option("--fire-count", "Show this many of the times that it fired. Default: 20.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show a schedule, and what happened the last times that it fired."""
    with CommandClient() as client:
        found = client.schedule(schedule).get(fire_count or 0)
    if as_json:
        print_json(pb.GetScheduleResponse(schedule=found))
        return
    print(printable(f"schedule {schedule} of {found.user} {_next_fire(found)}"))
    spec = found.spec
    if spec.overlap:  # Otherwise it is another user's.
        overlap, catch_up = formatting.enum_words(spec, "overlap"), formatting.enum_words(spec, "catch_up")
        print_table([("when", _when(spec)), ("overlap", overlap), ("catch-up", catch_up), ("runs", found.summary)])
    if found.fires:
        print()
        print_table([("DUE", "OUTCOME", "JOB", "NOTE"), *map(_fire_row, found.fires)], fit=False)


def pause(schedule: ScheduleName, as_json: Json = False) -> None:
    """Stop a schedule from firing. Its jobs go on."""
    with CommandClient() as client:
        paused = client.schedule(schedule).pause()
    message = f"paused {schedule}. `batchctl schedule resume {schedule}` lets it fire again."
    report(pb.PauseScheduleResponse(schedule=paused), as_json, message)


def resume(schedule: ScheduleName, as_json: Json = False) -> None:
    """Let a paused schedule fire again. Times that were missed during the pause are skipped."""
    with CommandClient() as client:
        resumed = client.schedule(schedule).resume()
    report(pb.ResumeScheduleResponse(schedule=resumed), as_json, f"{schedule} {_next_fire(resumed)}")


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
    report(pb.DeleteScheduleResponse(), as_json, f"removed {schedule}")


def preview(
    cron: Annotated[str, flag_for("cron")],
    tz: Annotated[str | None, flag_for("tz")] = None,
    from_time: Annotated[
        datetime | None,
        Option(
            "--from", metavar="TIME", parser=parsing.moment, help="Start here, as in 2030-03-30T12:00Z. Default: now."
        ),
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
        in_utc = cron_times.rfc3339(one.seconds)
        print(f"{in_utc}  {cron_times.rfc3339(one.seconds, tz)}" if tz else in_utc)


@contextmanager
def _not_blaming_name_flag(kind: type[UserError] = UserError) -> Iterator[None]:
    """An error of this kind in the field `name` is about the schedule's name, and not about --name, its jobs'."""
    try:
        yield
    except kind as error:
        if error.field == "name":
            raise with_field(error, "") from None
        raise


@contextmanager
def _members_of(client: CommandClient, flags: JobFlags) -> Iterator[Members]:
    """Yields what the schedule is to run. Inside, an error about a field gets its file and line."""
    from batchctl.cli.submitting import files  # Slow to load.

    flags = flags.with_options(expand_at_start=True)
    documents = files.read_jobs(flags)
    if any(document.after for document in documents):
        raise click.UsageError(_NO_DEPENDENCIES)
    if all(document.service for document in documents):
        raise click.UsageError("the file has no job to schedule. Start a service with `batchctl service create`.")
    members = files.pipeline_members(documents, files.prepare_all(flags, documents, is_local=client.is_local))
    with files.locating_errors(*documents):
        yield members


def _next_fire(schedule: pb.Schedule) -> str:
    if not schedule.HasField("next_fire_time"):
        return f"is {formatting.enum_name(schedule).lower()}"
    seconds = schedule.next_fire_time.seconds
    left = units.duration(max(round(seconds - time.time()), 1))
    return f"fires next at {cron_times.rfc3339(seconds)}, in {left}"


def _when(spec: pb.ScheduleSpec) -> str:
    return f"every {units.duration(spec.every.seconds)}" if spec.every.seconds else f"{spec.cron} {spec.tz}"


def _outcome(fire: pb.Fire) -> str:
    return formatting.enum_words(fire, "job_state" if fire.job_state else "outcome")


def _row(schedule: pb.Schedule) -> tuple[str, ...]:
    next_time = local_time(schedule.next_fire_time) if schedule.HasField("next_fire_time") else ""
    last = ""
    for fire in schedule.fires[:1]:
        last = f"{_outcome(fire)} (job {fire.job_ids[0]})" if fire.job_ids else _outcome(fire)
    state = formatting.enum_name(schedule)
    return schedule.spec.name, schedule.user, state, _when(schedule.spec), next_time, last, schedule.summary


def _fire_row(fire: pb.Fire) -> tuple[str, ...]:
    ids = fire.job_ids
    notes = ["triggered"] if fire.triggered else []
    if fire.count != 1:
        which = units.count(fire.count, "fire") if fire.count else "all"
        notes.append(f"{which} until {local_time(fire.last_scheduled_time)}")
    jobs = f"{ids[0]}-{ids[-1]}" if len(ids) > 1 else "".join(map(str, ids))
    return local_time(fire.scheduled_time), _outcome(fire), jobs, ": ".join(filter(None, [*notes, fire.reason]))
