"""Carries the server's streams to the runners on nodes.

The server hands the driver one end of each stream, over a socket of its own, as their pipe cannot carry descriptors.
"""

import asyncio
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from ray.exceptions import RayError

from batchctl.core.model.records import AttemptId
from batchctl.engines.ray.node import tunnels

_LONGEST_ID = 64


async def handed_over(handover: socket.socket) -> AsyncIterator[tuple[AttemptId, socket.socket]]:
    """Ends when the server does."""
    while True:
        attempt_id, fds, _, _ = await asyncio.to_thread(socket.recv_fds, handover, _LONGEST_ID, 1)
        if not attempt_id:
            return
        for fd in fds:
            yield AttemptId.parse(attempt_id.decode()), socket.socket(fileno=fd)


async def carry(end: socket.socket, agent: Any, attempt_id: AttemptId) -> None:
    """Copies both ways until either side ends. An agent of a release without streams raises AttributeError."""
    name, loop = secrets.token_hex(8), asyncio.get_running_loop()

    async def to_node() -> None:
        while data := await tunnels.receive(end):
            await agent.write_stream.remote(name, data)

    async def to_server() -> None:
        while data := await agent.read_stream.remote(name):
            with suppress(ConnectionError):  # The server has gone, and the last of its input may still be on its way.
                await loop.sock_sendall(end, data)

    with end, suppress(RayError, AttributeError):
        end.setblocking(False)
        await agent.open_stream.remote(name, str(attempt_id))
        copying = [asyncio.create_task(to_node()), asyncio.create_task(to_server())]
        await asyncio.wait(copying, return_when=asyncio.FIRST_COMPLETED)
        for task in copying:
            task.cancel()
        await asyncio.gather(*copying, return_exceptions=True)
        await agent.close_stream.remote(name)
