"""`logs`."""

import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Annotated

import typer
from typer import Option

from batchctl.cli import exit_codes, parsing
from batchctl.cli.complaints import complain
from batchctl.cli.connecting import CommandClient
from batchctl.cli.output import local_time, say
from batchctl.cli.progress import Progress
from batchctl.cli.selecting import OneId, TaskIndex, one_id
from batchctl.cli.waiting import wait_and_report
from batchctl.client.calls import has_ended
from batchctl.client.errors import NotFound
from batchctl.v1 import job_pb2
from batchctl.v1 import job_service_pb2 as pb


def logs(
    job: OneId,
    task: TaskIndex = None,
    every: Annotated[bool, Option("--all", help="Every task's log, by index.")] = False,
    attempt: Annotated[
        int | None, Option("--attempt", parser=parsing.count, metavar="N", help="From 0. Default: the latest.")
    ] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until it ends, and exit as `wait` does.")] = False,
    tail: Annotated[
        int | None, Option("--tail", parser=parsing.count, metavar="N", help="Only the last lines.")
    ] = None,
    timestamps: Annotated[bool, Option("--timestamps", help="Start each line with its time.")] = False,
) -> None:
    """Print what a task wrote to stdout and stderr, byte for byte."""
    if every and (task is not None or attempt is not None):
        raise typer.BadParameter("--all is the latest attempt of every task. Leave out --task and --attempt.")
    request = pb.ReadLogRequest(task_index=task, attempt=attempt, follow=follow, timestamps=timestamps)
    request.through_retries = follow and attempt is None
    if tail is not None:
        request.tail_lines = tail
    with CommandClient() as client:
        try:
            request.job_id = one_id(client, job)
            client.attach()
            if every:
                _print_all(client, request)
            else:
                if task is None:
                    _note_other_tasks(client, request.job_id)
                print_log(client, request)
            if follow:
                ended = wait_and_report(client, [request.job_id]) if task is None else _wait_for_task(client, request)
                raise typer.Exit(ended)
        except NotFound as error:
            if not follow:
                raise
            complain(error)
            raise typer.Exit(exit_codes.UNKNOWN) from None


def print_log(client: CommandClient, request: pb.ReadLogRequest) -> None:
    pieces = _noting_retries(client, request)
    for data in _stamped(pieces) if request.timestamps else (piece.data for piece in pieces):
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def wait_for_start(client: CommandClient, job: job_pb2.Job) -> None:
    """Says why, if that takes more than a moment."""
    with Progress() as progress:
        while job.HasField("wait_reason") and not job.HasField("start_time") and not has_ended(job):
            progress.show([job])
            job = client.poll(job.job_id, progress.pause)


def _note_other_tasks(client: CommandClient, job_id: int) -> None:
    if (total := client.poll(job_id, 0).tasks.total) > 1:
        first = client.task(job_id).task_index
        say(f"this is task {first}, the first of {total:,}. For others, add --task N or --all.")


def _print_all(client: CommandClient, template: pb.ReadLogRequest) -> None:
    job = client.job(template.job_id)
    # Of ten million tasks, only a few may ever have started.
    is_growing = template.follow and not has_ended(client.poll(job.id, 0))
    for index, _ in itertools.groupby(found.task_index for found in (job.tasks() if is_growing else job.attempts())):
        if sys.stdout.isatty():
            say(f"==> task {index} <==")
        request = pb.ReadLogRequest(task_index=index)
        request.MergeFrom(template)
        print_log(client, request)


def _wait_for_task(client: CommandClient, request: pb.ReadLogRequest) -> int:
    job, index = client.job(request.job_id), request.task_index
    if not request.through_retries:
        for _ in job.logs(index, follow=True, tail=0):  # It ends when the task has.
            pass
    task = client.task(job.id, index)
    if code := exit_codes.of_ended_task(task):
        outcome = f"failed: {task.attempt.failure.message}" if code == exit_codes.FAILED else "was cancelled"
        say(f"task {index} of job {job.id} {outcome}")
    return code


def _noting_retries(client: CommandClient, request: pb.ReadLogRequest) -> Iterator[pb.ReadLogResponse]:
    current = None
    for piece in client.read_log(request):
        if current is not None and piece.attempt != current:
            say(f"attempt {current} {_fate(client, request, current)}. Attempt {piece.attempt} follows.")
        current = piece.attempt
        yield piece


def _fate(client: CommandClient, request: pb.ReadLogRequest, number: int) -> str:
    # Attempts are listed by task, so without an index the first of that number is the first task's.
    attempts = client.job(request.job_id).attempts(request.task_index if request.HasField("task_index") else None)
    cause = next((attempt.failure.message for attempt in attempts if attempt.attempt == number), "")
    return f"failed: {cause.rstrip('.')}" if cause else "has ended"


def _stamped(pieces: Iterable[pb.ReadLogResponse]) -> Iterator[bytes]:
    at_line_start = True
    for piece in pieces:
        if data := piece.data:
            stamp = f"{local_time(piece.time, 'milliseconds')} ".encode()
            yield (stamp if at_line_start else b"") + data[:-1].replace(b"\n", b"\n" + stamp) + data[-1:]
            at_line_start = data.endswith(b"\n")
