"""Copies a task's log to stdout, and says on stderr where one attempt gives way to the next."""

import sys
from collections.abc import Iterable, Iterator

from batchctl.cli.command_client import CommandClient
from batchctl.cli.display.output import local_time, say
from batchctl.v1 import job_service_pb2 as pb


def print_log(client: CommandClient, request: pb.ReadLogRequest) -> None:
    pieces = _noting_retries(client, request)
    for data in _stamped(pieces) if request.timestamps else (piece.data for piece in pieces):
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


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
