"""The commands that watch jobs: `wait`, `logs` and `events`."""

import itertools
import sys
import time
from typing import Annotated

import click

from batchctl.cli import exit_codes
from batchctl.cli.arguments import completion
from batchctl.cli.arguments.parsing import JsonLines, count, count_option, duration_option
from batchctl.cli.arguments.selection import JobId, Selection, TaskIndex, WholePipeline, resolve_id, selected_pipelines
from batchctl.cli.arguments.signatures import Argument, Option
from batchctl.cli.command_client import CommandClient
from batchctl.cli.display import formatting
from batchctl.cli.display.output import local_time, print_error, print_json, printable, say
from batchctl.cli.following import print_log, wait_and_report, wait_for_pipelines
from batchctl.client import values
from batchctl.client.calls import FINAL_STATES, has_ended
from batchctl.client.errors import NotFound, Unavailable
from batchctl.v1 import event_pb2, job_pb2
from batchctl.v1 import job_service_pb2 as pb

_JOB_EVENTS = {
    event_pb2.JOB_EVENT_TYPE_COMMITTED: "submitted",
    event_pb2.JOB_EVENT_TYPE_PREPARED: "admitted",
    event_pb2.JOB_EVENT_TYPE_TASKS_CREATED: "queued",
    event_pb2.JOB_EVENT_TYPE_CANCELLED: "stopping",
    event_pb2.JOB_EVENT_TYPE_CHECK_TIMEOUT: "timed out",
    event_pb2.JOB_EVENT_TYPE_CLEANUP: "cleaned up",
}
_TASK_EVENTS = {
    event_pb2.TASK_EVENT_TYPE_START: "assigned",
    event_pb2.TASK_EVENT_TYPE_RUNNING: "started",
    event_pb2.TASK_EVENT_TYPE_FINISHED: "succeeded",
    event_pb2.TASK_EVENT_TYPE_FAILED: "failed",
    event_pb2.TASK_EVENT_TYPE_CLEANUP: "cancelled",
}


def wait(
    selection: Selection,
    timeout: Annotated[float | None, duration_option("--timeout", "Give up after this long.")] = None,
    pipeline: WholePipeline = False,
    as_json: JsonLines = False,
) -> None:
    """Wait until jobs have ended.

    Exits with 0 if all succeeded. Otherwise the code is the first of these that applies: 102 (no such job),
    101 (not finished), 100 (failed), 103 (cancelled).
    """
    with CommandClient() as client:
        client.connect_to_watch()
        until = values.deadline(timeout)
        try:
            job_ids = selection.resolve(client)
            # It is not an error that no job is in a given state.
            if not job_ids and (selection.ids or selection.name or selection.labels):
                raise NotFound("no job matches. `batchctl ls` lists them.")
            if not pipeline:
                code = wait_and_report(client, job_ids, until, as_json)
            elif (found := selected_pipelines(client, job_ids)) or not job_ids:
                code = wait_for_pipelines(client, found, until, as_json)
            else:
                raise NotFound("none of these jobs is in a pipeline. Leave out --pipeline.")
        except NotFound as error:
            print_error(error)
            code = exit_codes.UNKNOWN
        except Unavailable:
            if until is None or time.monotonic() < until:
                raise
            say("it is not known whether the jobs have ended: the server was unreachable when the time ran out")
            code = exit_codes.NOT_FINISHED
    sys.exit(code)


def logs(
    job: JobId,
    task: TaskIndex = None,
    every: Annotated[bool, Option("--all", help="Print every task's log, in the order of their indexes.")] = False,
    attempt: Annotated[
        int | None, count_option("--attempt", "This attempt, counted from 0. Default: the latest.")
    ] = None,
    follow: Annotated[
        bool, Option("--follow", "-f", help="Follow the log to its end, and exit as `wait` does.")
    ] = False,
    tail: Annotated[int | None, count_option("--tail", "Only the last N lines.")] = None,
    timestamps: Annotated[bool, Option("--timestamps", help="Start each line with its time.")] = False,
) -> None:
    """Print a task's stdout and stderr, byte for byte."""
    if every and (task is not None or attempt is not None):
        raise click.UsageError("--all is the latest attempt of every task. Leave out --task and --attempt.")
    request = pb.ReadLogRequest(task_index=task, attempt=attempt, follow=follow, timestamps=timestamps)
    request.through_retries = follow and attempt is None
    if tail is not None:
        request.tail_lines = tail
    with CommandClient() as client:
        try:
            request.job_id = resolve_id(client, job)
            client.connect_to_watch()
            if every:
                _print_all(client, request)
            else:
                if task is None:
                    _note_other_tasks(client, request.job_id)
                print_log(client, request)
            if follow:
                code = wait_and_report(client, [request.job_id]) if task is None else _wait_for_task(client, request)
                sys.exit(code)
        except NotFound as error:
            if not follow:
                raise
            print_error(error)
            sys.exit(exit_codes.UNKNOWN)


def _note_other_tasks(client: CommandClient, job_id: int) -> None:
    if (total := client.poll(job_id, 0).tasks.total) > 1:
        first = client.task(job_id).task_index
        say(f"this is task {first}, the first of {total:,}. For others, add --task N or --all.")


def _print_all(client: CommandClient, template: pb.ReadLogRequest) -> None:
    job = client.job(template.job_id)
    # Of ten million tasks, only a few may ever have started.
    is_growing = template.follow and not has_ended(client.poll(job.id, 0))
    candidates = job.tasks() if is_growing else job.attempts()
    for index, _ in itertools.groupby(one.task_index for one in candidates):
        if sys.stdout.isatty():
            say(f"==> task {index} <==")
        request = pb.ReadLogRequest(task_index=index)
        request.MergeFrom(template)
        print_log(client, request)


def _wait_for_task(client: CommandClient, request: pb.ReadLogRequest) -> int:
    job = client.job(request.job_id)
    index = request.task_index
    if not request.through_retries:
        for _ in job.logs(index, follow=True, tail=0):  # It ends when the task has.
            pass
    task = client.task(job.id, index)
    if code := exit_codes.for_ended_task(task):
        outcome = f"failed: {task.latest_attempt.failure.message}" if code == exit_codes.FAILED else "was cancelled"
        say(f"task {index} of job {job.id} {outcome}")
    return code


def events(
    job: Annotated[
        str | None,
        Argument("ID", help="A job's id, or `last`. Default: all jobs.", choices=completion.job_ids),
    ] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Keep printing new events.")] = False,
    after_sequence: Annotated[
        int,
        Option(
            "--after-sequence",
            "--after",
            metavar="N",
            parser=lambda text: count(text, 10**18 - 1),
            help="Print only the events after this number, which is the first column.",
        ),
    ] = 0,
    as_json: JsonLines = False,
) -> None:
    """Print the history of one job, or of all."""
    with CommandClient() as client:
        source = client if job is None else client.job(resolve_id(client, job))
        for event in source.events(after_sequence=after_sequence, follow=follow):
            if as_json:
                print_json(pb.WatchEventsResponse(event=event), one_line=True)
            else:
                print(_event_line(event), flush=follow)


def _event_line(event: event_pb2.Event) -> str:
    if event.HasField("task"):
        subject, state = f"job {event.job_id} task {event.task_index}", formatting.enum_name(event, "task_state")
    elif event.HasField("service"):
        subject, state = f"service {event.service.name}", ""
    elif event.HasField("pool"):
        subject, state = f"pool {event.pool_name}", ""
    else:
        subject, state = f"job {event.job_id}", formatting.enum_name(event, "job_state")
    when = local_time(event.time, "milliseconds")
    message = printable(event.task.message or event.job.message or event.service.message or event.pool_message)
    if event.caused_by:
        message = f"{message} (by {printable(event.caused_by)})".lstrip()
    return f"{event.sequence:>6}  {when}  {subject:<18}  {_event_name(event):<10}  {state:<10}  {message}".rstrip()


def _event_name(event: event_pb2.Event) -> str:
    """A plain word for the event. The types on the wire are Qwak's, and some stand for several things."""
    if event.HasField("service"):
        return formatting.enum_words(event.service, "type")
    if event.HasField("pool"):
        return "starting" if event.pool.type == event_pb2.WARMUP_EVENT_TYPE_COMMITTED else "stopping"
    if event.task.type == event_pb2.TASK_EVENT_TYPE_CHECK_STATUS and event.task.message.startswith("exec "):
        return "exec"
    if event.HasField("task"):
        is_pending = event.task_state == job_pb2.TASK_STATE_PENDING
        return _TASK_EVENTS.get(event.task.type, "requeued" if is_pending else "adopted")
    if event.job.type in _JOB_EVENTS:
        return _JOB_EVENTS[event.job.type]
    if event.job_state in FINAL_STATES:
        return "ended"
    return "updated" if event.job.message else "started"
