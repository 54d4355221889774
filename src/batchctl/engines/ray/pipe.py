"""The connection between a server and its driver. Both run the same code, so what they send is simply pickled."""

import asyncio
import pickle
import socket
import struct
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, Self

from msgspec import Struct

from batchctl.core.model.cluster import Cluster, Demand
from batchctl.core.model.decision import Order
from batchctl.core.model.records import AttemptId
from batchctl.core.model.reports import Report
from batchctl.engines.engine import Assignment
from batchctl.engines.gateway import Message
from batchctl.engines.sampling import Sample, Target
from batchctl.runner.protocol import Launch, LogLimits

_LENGTH = struct.Struct("!Q")


class Setup(Struct, frozen=True):
    """A driver's first message."""

    address: str
    directory: str  # in the home
    logs: str
    log_limits: LogLimits
    expected: list[AttemptId]  # the attempts that are on nodes, according to the store


class Start(Struct, frozen=True):
    launch: Launch
    assignments: list[Assignment]


class Acknowledge(Struct, frozen=True):
    attempt_ids: list[AttemptId]


class WatchLog(Struct, frozen=True):
    attempt_id: AttemptId
    size: int


class Demands(Struct, frozen=True):
    demand: list[Demand]


class Relayed(Struct, frozen=True):
    """The request of a node's transfers, or the server's answer to it."""

    number: int
    message: Message
    os_user: str | None = None


class TakeSamples(Struct, frozen=True):
    number: int  # which the answer repeats
    targets: dict[AttemptId, Target]
    with_processes: bool


class Samples(Struct, frozen=True):
    number: int
    samples: dict[AttemptId, Sample]


class LogGrew(Struct, frozen=True):
    attempt_id: AttemptId


ToDriver = Setup | Start | Order | Acknowledge | WatchLog | Demands | Relayed | TakeSamples
FromDriver = Report | LogGrew | Cluster | Relayed | Samples


class Pipe:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._outbox: list[ToDriver | FromDriver] = []

    @classmethod
    async def over(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end))

    def send(self, message: ToDriver | FromDriver) -> None:
        """Messages of one turn of the event loop go out in one write."""
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(message)

    async def messages(self) -> AsyncIterator[Any]:
        """Ends when the other side does."""
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                (length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
                for message in pickle.loads(await self._reader.readexactly(length)):
                    yield message

    async def close(self) -> None:
        self._flush()
        self._writer.close()
        with suppress(ConnectionError, TimeoutError):
            await asyncio.wait_for(self._writer.wait_closed(), timeout=1)

    def _flush(self) -> None:
        if self._outbox and not self._writer.is_closing():
            data = pickle.dumps(self._outbox, pickle.HIGHEST_PROTOCOL)
            self._writer.write(_LENGTH.pack(len(data)) + data)
        self._outbox.clear()
