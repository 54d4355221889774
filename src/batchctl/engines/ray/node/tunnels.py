"""An agent's ends of the streams to its runner. A driver carries their bytes to the server, and reads none of them."""

import asyncio
import socket
from contextlib import suppress

PIECE_SIZE = 1024 * 1024


class Tunnels:
    """A driver makes one `read` and one `write` of a tunnel at a time, which keeps the order and the back-pressure."""

    def __init__(self) -> None:
        self._sockets: dict[str, socket.socket] = {}

    def open(self, name: str) -> socket.socket:
        """Returns the runner's end."""
        self._sockets[name], theirs = socket.socketpair()
        self._sockets[name].setblocking(False)
        return theirs

    async def read(self, name: str) -> bytes:
        """Empty at the end."""
        with suppress(KeyError):
            return await receive(self._sockets[name])
        return b""

    async def write(self, name: str, data: bytes) -> None:
        with suppress(KeyError, ConnectionError):
            await asyncio.get_running_loop().sock_sendall(self._sockets[name], data)

    def close(self, name: str) -> None:
        """The socket itself is closed when the calls that wait on it have returned, and dropped it."""
        if end := self._sockets.pop(name, None):
            end.shutdown(socket.SHUT_RDWR)

    def close_all(self) -> None:
        for name in list(self._sockets):
            self.close(name)


async def receive(end: socket.socket) -> bytes:
    """Empty at the end of the stream."""
    with suppress(ConnectionError):
        return await asyncio.get_running_loop().sock_recv(end, PIECE_SIZE)
    return b""
