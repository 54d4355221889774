"""Listens in a runner's directory for the requests of its transfers, which `runner.transfers.server` sends."""

import asyncio
import json
import os
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from batchctl import os_users
from batchctl.errors import WrongState
from batchctl.runner import protocol
from batchctl.runner.ipc import json_lines
from batchctl.runner.ipc.gateway import FRAME, TRANSFER_SIZE

Message = tuple[dict[str, Any], bytes]
# Takes a request, and the OS user whose runner sends it. It never fails.
Answerer = Callable[[Message, str | None], Awaitable[Message]]
UNAVAILABLE: Message = {"is_unavailable": True}, b""

_LONGEST_HEADER = 1024 * 1024
_MOST_AT_ONCE = 16  # Each holds a request or a reply in memory.
_RETRY_DELAY = 1.0


@contextmanager
def serving(directory: Path, os_user: str | None, answer: Answerer) -> Iterator[None]:
    """Answers the requests of the runner in `directory`, in the background."""
    listening = asyncio.create_task(_listen(directory, os_user, answer))
    try:
        yield
    finally:
        listening.cancel()


async def _listen(directory: Path, os_user: str | None, answer: Answerer) -> None:
    calls: set[asyncio.Task[None]] = set()
    try:
        while True:
            # An error is most likely a shortage of descriptors or disk. The transfers wait meanwhile.
            with suppress(OSError, WrongState), socket.socket(socket.AF_UNIX) as listener:
                _bind(listener, directory, os_user)
                while True:
                    peer, _ = await asyncio.get_running_loop().sock_accept(listener)
                    calls.add(call := asyncio.create_task(_serve(peer, os_user, answer)))
                    call.add_done_callback(calls.discard)
                    if len(calls) >= _MOST_AT_ONCE:
                        await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.sleep(_RETRY_DELAY)
    finally:
        for call in calls:
            call.cancel()


def _bind(listener: socket.socket, directory: Path, os_user: str | None) -> None:
    """The directory is ours, even if the runner is another user's."""
    fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with suppress(FileNotFoundError):
            os.unlink(protocol.TRANSFERS, dir_fd=fd)
        listener.bind(f"/proc/self/fd/{fd}/{protocol.TRANSFERS}")
        os.chmod(protocol.TRANSFERS, 0o600, dir_fd=fd)
        if os_user:
            os.chown(protocol.TRANSFERS, os_users.named(os_user).uid, -1, dir_fd=fd)
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
    finally:
        os.close(fd)


async def _serve(peer: socket.socket, os_user: str | None, answer: Answerer) -> None:
    """A connection carries one request."""
    with peer, suppress(OSError, ValueError, RecursionError):
        header_size, data_size = FRAME.unpack(await _receive(peer, FRAME.size))
        if header_size <= _LONGEST_HEADER and data_size <= TRANSFER_SIZE:
            request = json.loads(await _receive(peer, header_size))
            reply, data = await answer((request, await _receive(peer, data_size)), os_user)
            header = json_lines.encode(reply)
            await asyncio.get_running_loop().sock_sendall(peer, FRAME.pack(len(header), len(data)) + header + data)


async def _receive(peer: socket.socket, size: int) -> bytes:
    rest = memoryview(data := bytearray(size))
    while rest:
        if not (count := await asyncio.get_running_loop().sock_recv_into(peer, rest)):
            raise ConnectionError
        rest = rest[count:]
    return bytes(data)
