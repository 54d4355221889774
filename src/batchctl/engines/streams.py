"""The server's end of a stream to a runner, whose frames `runner.streams.frames` describes."""

import asyncio
import json
import socket
from contextlib import suppress
from typing import NamedTuple

from batchctl import trees
from batchctl.core.model.records import AttemptId
from batchctl.engines.engine import Engine
from batchctl.runner.ipc import json_lines
from batchctl.runner.streams import frames
from batchctl.runner.streams.frames import HEADER, Kind


class Output(NamedTuple):
    kind: Kind
    data: bytes


class RunnerStream:
    def __init__(self, engine: Engine, attempt_id: AttemptId) -> None:
        trees.keep_freed_pieces()
        self._loop = asyncio.get_running_loop()
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, frames.STDIN_WINDOW // 4)
        engine.connect(attempt_id, theirs)

    async def send(self, message: frames.ToRunner | bytes) -> None:
        """Bytes are stdin. If the runner is gone, `receive` finds that."""
        with suppress(ConnectionError):
            if isinstance(message, bytes):  # Joining it to its header would cost a copy.
                await self._loop.sock_sendall(self._socket, HEADER.pack(Kind.STDIN, len(message)))
                await self._loop.sock_sendall(self._socket, message)
            else:
                await self._loop.sock_sendall(self._socket, frames.message_frame(message))

    async def receive(self) -> frames.FromRunner | Output | None:
        """Returns None once the stream has ended. So does a bad frame, since another user's runner is not trusted."""
        with suppress(EOFError, ConnectionError, ValueError, RecursionError):
            kind, length = HEADER.unpack(await self._read(HEADER.size))
            if length <= frames.LARGEST_OUTPUT:
                data = await self._read(length)
                if kind != Kind.MESSAGE:
                    return Output(Kind(kind), data)
                message: frames.FromRunner = json.loads(data)
                return message if json_lines.has_type(message, frames.FromRunner) else None
        return None

    def interrupt(self) -> None:
        """Ends the stream, and so a `receive` that is waiting."""
        self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    async def _read(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            if not (piece := await self._loop.sock_recv(self._socket, count - len(data))):
                raise EOFError
            data += piece
        return data
