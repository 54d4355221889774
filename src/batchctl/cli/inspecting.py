"""`status`, `ls` and `events`."""

from typing import Annotated

from typer import Argument, Option

from batchctl.cli.output import connect, local_time, print_json, print_table, printable, say
from batchctl.cli.selecting import All, Labels, Name, OneId, States, job_filter, one_id
from batchctl.cli.words import enum_name, run_time_of, state_of
from batchctl.client import jobs
from batchctl.v1 import event_pb2, job_pb2
from batchctl.v1 import job_service_pb2 as pb

Json = Annotated[bool, Option("--json", help="Print the server's reply as JSON.")]


def status(job: OneId, as_json: Json = False) -> None:
    """Show one job."""
    with connect() as connection:
        found = jobs.get(connection, one_id(connection, job))
    if as_json:
        print_json(pb.GetJobResponse(job=found))
    else:
        print_table([row for row in _facts(found) if row[1]], state_column=1, fit=False)


def ls(
    every: All = False,
    name: Name = None,
    labels: Labels = None,
    states: States = None,
    limit: Annotated[int, Option("--limit", min=1, metavar="N", help="At most this many, unless --all.")] = 100,
    as_json: Json = False,
) -> None:
    """List jobs, newest first."""
    wanted, listing = job_filter(name, labels, states), pb.ListJobsResponse()
    with connect() as connection:
        for page in jobs.pages(connection, wanted, None if every else limit):
            listing.jobs.extend(page.jobs)
            listing.next_page_token = page.next_page_token
    if as_json:
        print_json(listing)
    elif listing.jobs:
        header = ("ID", "NAME", "USER", "STATE", "CREATED", "TIME", "COMMAND")
        print_table([header, *map(_row, listing.jobs)], state_column=header.index("STATE"))
    else:
        say("no job matches." if wanted.ByteSize() else "no jobs yet. Try: batchctl run -- echo hello")
    if listing.next_page_token:
        say(f"these are the newest {len(listing.jobs)}. Add --all for the rest.")


def events(
    job: Annotated[str | None, Argument(metavar="[ID]", help="A job's id, or `last`. Default: all jobs.")] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on printing new ones.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print each as one line of JSON.")] = False,
) -> None:
    """Print the history of one job, or of all."""
    with connect() as connection:
        request = pb.WatchEventsRequest(job_id=None if job is None else one_id(connection, job), follow=follow)
        for event in jobs.watch_events(connection, request):
            if as_json:
                print_json(pb.WatchEventsResponse(event=event), one_line=True)
            else:
                print(_event_line(event), flush=follow)


def _facts(job: job_pb2.Job) -> list[tuple[str, str]]:
    return [
        ("job", str(job.job_id)),
        ("name", job.name),
        ("state", state_of(job)),
        ("reason", job.failure.message),
        ("exit code", str(job.exit_code) if job.HasField("exit_code") else ""),
        ("command", job.summary),
        ("directory", job.spec.workdir),
        ("cpus", f"{job.spec.resources.cpus:g}"),
        ("labels", ", ".join(f"{key}={value}" for key, value in sorted(job.labels.items()))),
        ("user", job.user),
        ("created", local_time(job.create_time)),
        ("started", local_time(job.start_time) if job.HasField("start_time") else ""),
        ("ended", local_time(job.end_time) if job.HasField("end_time") else ""),
        ("run time", run_time_of(job)),
    ]


def _row(job: job_pb2.Job) -> tuple[str, ...]:
    name, user = (text if len(text) <= 32 else f"{text[:29]}..." for text in (job.name, job.user))
    created = local_time(job.create_time)
    return (str(job.job_id), name or "-", user or "-", state_of(job), created, run_time_of(job) or "-", job.summary)


def _event_line(event: event_pb2.Event) -> str:
    if event.HasField("task"):
        subject = f"job {event.job_id} task {event.task.task_id}"
        kind = enum_name(event_pb2.TaskEventType, event.task.type, "TASK_EVENT_TYPE_")
        state = enum_name(job_pb2.TaskState, event.task_state, "TASK_STATE_")
    else:
        subject = f"job {event.job_id}"
        kind = enum_name(event_pb2.JobEventType, event.job.type, "JOB_EVENT_TYPE_")
        state = enum_name(job_pb2.JobState, event.job_state, "JOB_STATE_")
    when, message = local_time(event.time, "milliseconds"), printable(event.task.message or event.job.message)
    return f"{event.sequence:>6}  {when}  {subject:<18}  {kind:<14}  {state:<10}  {message}".rstrip()
