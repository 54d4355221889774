"""`wait` and `logs`."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import Annotated

import typer
from typer import Option

from batchctl.cli import exit_codes, parsing
from batchctl.cli.output import connect, local_time, say
from batchctl.cli.selecting import All, Ids, Labels, Name, OneId, Selection, States, one_id
from batchctl.cli.words import outcome_of
from batchctl.client import jobs
from batchctl.client.connection import Connection
from batchctl.client.errors import NotFound, Unavailable
from batchctl.v1 import job_service_pb2 as pb

_INT32_MAX = 2**31 - 1


def wait(
    ids: Ids = None,
    timeout: Annotated[
        float | None, Option("--timeout", parser=parsing.duration, metavar="D", help="Give up after this long.")
    ] = None,
    every: All = False,
    name: Name = None,
    labels: Labels = None,
    states: States = None,
) -> None:
    """Wait until jobs have ended.

    Exits with 0 if all succeeded, or with the first that applies of 102 (unknown), 101 (not finished),
    100 (failed) and 103 (cancelled).
    """
    selection = Selection.of(ids, every, name, labels, states)
    with connect() as connection:
        try:
            job_ids = selection.resolve(connection)
            until = None if timeout is None else time.monotonic() + timeout
            for job_id in job_ids[1:]:  # A mistyped id must not show only after hours of waiting for others.
                jobs.wait(connection, job_id, time.monotonic())
            codes = {_wait_for(connection, job_id, until) for job_id in job_ids}
        except NotFound as error:
            say(f"error: {error}")
            codes = {exit_codes.UNKNOWN}
    raise typer.Exit(exit_codes.worst(codes))


def logs(
    job: OneId,
    task: Annotated[int | None, Option("--task", min=0, max=_INT32_MAX, metavar="N", help="The task's index.")] = None,
    attempt: Annotated[
        int | None, Option("--attempt", min=0, max=_INT32_MAX, metavar="N", help="From 0. Default: the latest.")
    ] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until it ends, and exit as `wait` does.")] = False,
    tail: Annotated[
        int | None, Option("--tail", min=0, max=_INT32_MAX, metavar="N", help="Only the last lines.")
    ] = None,
    timestamps: Annotated[bool, Option("--timestamps", help="Start each line with its time.")] = False,
) -> None:
    """Print what a task wrote to stdout and stderr, byte for byte."""
    with connect() as connection:
        try:
            job_id = one_id(connection, job)
            request = pb.ReadLogRequest(
                job_id=job_id, task_index=task, attempt=attempt, follow=follow, timestamps=timestamps
            )
            if tail is not None:
                request.tail_lines = tail
            print_log(connection, request)
        except NotFound as error:
            if not follow:
                raise
            say(f"error: {error}")
            raise typer.Exit(exit_codes.UNKNOWN) from None
        if follow:
            raise typer.Exit(_wait_for(connection, job_id, None))


def print_log(connection: Connection, request: pb.ReadLogRequest) -> None:
    pieces = _noting_gaps(jobs.read_log(connection, request))
    for data in _stamped(pieces) if request.timestamps else (piece.data for piece in pieces):
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def _wait_for(connection: Connection, job_id: int, until: float | None) -> int:
    try:
        job = jobs.wait(connection, job_id, until)
    except Unavailable:
        if until is None or time.monotonic() < until or not connection.has_been_answered:
            raise
        say(f"job {job_id} is not known to have ended: the server was away when the time ran out")
        return exit_codes.NOT_FINISHED
    if code := exit_codes.of_job(job):
        say(outcome_of(job))
    return code


def _noting_gaps(pieces: Iterable[pb.ReadLogResponse]) -> Iterator[pb.ReadLogResponse]:
    for piece in pieces:
        if piece.dropped_bytes:
            say(f"warning: {piece.dropped_bytes:,} bytes were not kept: the log passed its cap, or the disk filled")
        yield piece


def _stamped(pieces: Iterable[pb.ReadLogResponse]) -> Iterator[bytes]:
    at_line_start = True
    for piece in pieces:
        if data := piece.data:
            stamp = f"{local_time(piece.time, 'milliseconds')} ".encode()
            yield (stamp if at_line_start else b"") + data[:-1].replace(b"\n", b"\n" + stamp) + data[-1:]
            at_line_start = data.endswith(b"\n")
