"""Asks what jobs have used, and what running tasks use now."""

import time
from contextlib import aclosing, suppress
from datetime import datetime

from google.protobuf.timestamp_pb2 import Timestamp

from batchctl.client import values
from batchctl.client.errors import InvalidRequest
from batchctl.client.wire.connection import Connection
from batchctl.errors import quoted
from batchctl.spec.options import Duration
from batchctl.v1.usage_service_pb2 import Load, ReadLoadsRequest, ReadUsageRequest, Usage


async def report(
    connection: Connection, since: datetime | Duration, until: datetime | Duration | None, by: str
) -> list[Usage]:
    with values.field("by"):
        request = ReadUsageRequest(by=values.text(by))
    for name, value in (("since", since), ("until", until)):
        if value is not None:
            with values.field(name):
                getattr(request, name).CopyFrom(_past(value))
    async with aclosing(connection.download(lambda stubs: stubs.usage.ReadUsage, request)) as replies:
        return [group async for reply in replies for group in reply.groups]


async def loads(connection: Connection) -> list[Load]:
    async with aclosing(connection.download(lambda stubs: stubs.usage.ReadLoads, ReadLoadsRequest())) as replies:
        return [load async for reply in replies for load in reply.loads]


def _past(value: datetime | Duration) -> Timestamp:
    """A duration counts back from now. Without a zone, a time is local."""
    stamp = Timestamp()
    stamp.FromMicroseconds(round(1e6 * (value.timestamp() if isinstance(value, datetime) else _read(value))))
    return stamp


def _read(value: Duration) -> float:
    if not isinstance(value, str):
        return time.time() - values.seconds(value)
    with suppress(InvalidRequest):
        return _read(values.seconds(value))
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(value.strip()).timestamp()
    raise InvalidRequest(f"{quoted(value)} is not a time. Write it as 30d (ago), 2030-01-31 or 2030-01-31T23:30.")
