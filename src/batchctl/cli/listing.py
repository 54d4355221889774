"""`ls`, `tasks` and `events`."""

import itertools
import os
import sys
from typing import Annotated

from typer import Argument, Option

from batchctl.cli import completing, parsing, words
from batchctl.cli.connecting import CommandClient
from batchctl.cli.output import Json, cut, local_time, print_json, print_table, printable, say, short_time
from batchctl.cli.selecting import All, Labels, Name, OneId, States, job_filter, one_id
from batchctl.client.calls import has_ended
from batchctl.v1 import event_pb2, job_pb2
from batchctl.v1 import job_service_pb2 as pb

_LONGEST_NAME = 32
_TASKS_PER_TABLE = 10_000
_WAITS = {
    job_pb2.WAIT_KIND_HELD: "held",
    job_pb2.WAIT_KIND_DEPENDENCY: "dependency",
    job_pb2.WAIT_KIND_START_TIME: "start time",
    job_pb2.WAIT_KIND_BACKOFF: "back-off",
    job_pb2.WAIT_KIND_RESOURCES: "no room",
    job_pb2.WAIT_KIND_QUEUE: "in line",
    job_pb2.WAIT_KIND_DRAINING: "drain",
    job_pb2.WAIT_KIND_NODES_STARTING: "new nodes",
    job_pb2.WAIT_KIND_NO_NODE: "no such node",
    job_pb2.WAIT_KIND_ENGINE: "engine",
    job_pb2.WAIT_KIND_POOL: "pool",
}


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
    with CommandClient() as client:
        for page in client.job_pages(wanted, None if every else limit):
            listing.jobs.extend(page.jobs)
            listing.next_page_token = page.next_page_token
    if as_json:
        print_json(listing)
    elif listing.jobs:
        header = ("ID", "NAME", "USER", "STATE", "DONE", "WAITING", "CREATED", "TIME", "COMMAND")
        rows = list(map(_job_row, listing.jobs))
        is_one_user = len({job.user for job in listing.jobs}) == 1
        _print_used_columns(header, rows, hidden="USER" if is_one_user else "")
    else:
        say("no job matches." if wanted.ByteSize() else "no jobs yet. Try: batchctl run -- echo hello")
    if listing.next_page_token:
        say(f"these are the newest {len(listing.jobs)}. Add --all for the rest.")


def tasks(
    job: OneId,
    states: Annotated[list[str] | None, Option("--state", metavar="STATE", help="Tasks in this state.")] = None,
    as_json: Json = False,
) -> None:
    """List the tasks of a job, by index."""
    wanted = parsing.states(job_pb2.TaskState.DESCRIPTOR, states)
    with CommandClient() as client:
        found = client.job(one_id(client, job)).tasks(state=wanted)
        if as_json:
            print_json(pb.ListTasksResponse(tasks=found))
            return
        # There may be millions, so each table is printed before the next is fetched.
        rows = map(_task_row, found)
        table = list(itertools.islice(rows, _TASKS_PER_TABLE))
        if not table:
            say("no task matches.")
        while table:
            _print_used_columns(("TASK", "STATE", "ATTEMPT", "EXIT", "TIME", "CAUSE", "INPUT"), table, fit=False)
            table = list(itertools.islice(rows, _TASKS_PER_TABLE))


def events(
    job: Annotated[
        str | None,
        Argument(metavar="ID", help="A job's id, or `last`. Default: all jobs.", autocompletion=completing.job_ids),
    ] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on printing new ones.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print each as one line of JSON.")] = False,
) -> None:
    """Print the history of one job, or of all."""
    with CommandClient() as client:
        found = client.events(follow=follow) if job is None else client.job(one_id(client, job)).events(follow=follow)
        for event in found:
            if as_json:
                print_json(pb.WatchEventsResponse(event=event), one_line=True)
            else:
                print(_event_line(event), flush=follow)


def _print_used_columns(
    header: tuple[str, ...], rows: list[tuple[str, ...]], hidden: str = "", fit: bool = True
) -> None:
    used = [at for at, title in enumerate(header) if title != hidden and any(row[at] for row in rows)]
    table = [[row[at] or "-" for at in used] for row in (header, *rows)]
    print_table(table, state_column=table[0].index("STATE"), fit=fit)


def _job_row(job: job_pb2.Job) -> tuple[str, ...]:
    failed = f", {job.tasks.failed} failed" if job.tasks.failed else ""
    done = f"{job.tasks.succeeded + job.tasks.failed}/{job.tasks.total}{failed}"
    waits_for = "" if job.tasks.running else _WAITS.get(job.wait_reason.kind, "")
    return (
        str(job.job_id),
        cut(job.name, _LONGEST_NAME),
        cut(job.user, _LONGEST_NAME),
        words.state_of(job),
        done if job.tasks.total > 1 else "",
        "held" if job.held and not has_ended(job) else waits_for,
        short_time(job.create_time),
        words.run_time_of(job),
        job.summary,
    )


def _task_row(task: job_pb2.Task) -> tuple[str, ...]:
    attempt = task.attempt
    is_told_by_exit = attempt.failure.kind == job_pb2.FAILURE_KIND_EXIT_CODE and not attempt.failure.in_setup
    return (
        str(task.task_index),
        words.task_state(task.state),
        str(attempt.attempt) if task.HasField("attempt") else "",
        words.exit_of(attempt),
        words.run_time_of(attempt),
        "" if is_told_by_exit else cut(attempt.failure.message, 60),
        _near(words.input_of(task)),
    )


def _near(path: str) -> str:
    """For people, a file below the current directory goes by its shorter name."""
    return path.removeprefix(f"{os.environ.get('PWD', '/')}/") if sys.stdout.isatty() else path


def _event_line(event: event_pb2.Event) -> str:
    if event.HasField("task"):
        subject = f"job {event.job_id} task {event.task.task_id}"
        kind = words.enum_name(event_pb2.TaskEventType.DESCRIPTOR, event.task.type)
        state = words.task_state(event.task_state)
    elif event.HasField("warmup"):
        subject, state = f"pool {event.pool}", ""
        kind = words.enum_name(event_pb2.WarmupEventType.DESCRIPTOR, event.warmup.type)
    else:
        subject = f"job {event.job_id}"
        kind = words.enum_name(event_pb2.JobEventType.DESCRIPTOR, event.job.type)
        state = words.enum_name(job_pb2.JobState.DESCRIPTOR, event.job_state)
    when = local_time(event.time, "milliseconds")
    message = printable(event.task.message or event.job.message or event.pool_message)
    return f"{event.sequence:>6}  {when}  {subject:<18}  {kind:<14}  {state:<10}  {message}".rstrip()
