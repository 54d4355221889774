"""The server's handle on one runner: its directory, its process and the connection to it.

Only the runner keeps its socket listening. So it is alive exactly as long as it can be talked to, and there
is no pid to mistake.
"""

import asyncio
import logging
import os
import secrets
import shutil
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from batchctl import units
from batchctl.runner import journal, json_lines, protocol
from batchctl.runner.files import remove_tree

logger = logging.getLogger(__name__)
_READ_SIZE = 64 * 1024
_UNFINISHED = ".new"
_NAME_BYTES = 6
_NAMES = "[0-9a-f]" * 2 * _NAME_BYTES  # Anything else there is not ours to remove.


class RunnerHandle:
    def __init__(self, directory: Path, process: subprocess.Popen[bytes] | None = None) -> None:
        self.directory = directory
        self._process = process
        self._reader: asyncio.StreamReader | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._outbox: list[bytes] = []

    @classmethod
    async def find_all(cls, runners: Path) -> list[Self]:
        """Connects to the runners that earlier servers left. A dead one has no messages."""
        handles = []
        for directory in _directories(runners):
            handle = cls(directory)
            if connection := _connect(directory):
                await handle._attach(connection)
            handles.append(handle)
        return handles

    @staticmethod
    def any_alive(runners: Path) -> bool:
        connections = list(filter(None, map(_connect, runners.glob(_NAMES))))
        for connection in connections:
            connection.close()
        return bool(connections)

    @classmethod
    async def spawn(cls, runners: Path, output: Path, scratch: Path | None = None) -> Self:
        """With `scratch`, the runner ends its attempts and removes that directory when we disconnect."""
        directory = _make_directory(runners)
        connection = socket.socket(socket.AF_UNIX)
        try:
            with socket.socket(socket.AF_UNIX) as listener, _socket_path(directory) as path:
                listener.bind(path)
                listener.listen()
                connection.connect(path)
                handle = cls(directory, _start_process(directory, listener, output, scratch))
        except OSError:
            connection.close()
            remove_tree(directory)
            raise
        await handle._attach(connection)
        return handle

    @property
    def journal_path(self) -> str:
        return str(self.directory / protocol.JOURNAL)

    @property
    def is_connected(self) -> bool:
        return self._writer is not None

    async def messages(self) -> AsyncIterator[protocol.FromRunner]:
        """Ends when the runner does, or at `disconnect`."""
        decoder = json_lines.Decoder()
        try:
            while self._reader and (data := await self._reader.read(_READ_SIZE)):
                for message in decoder.feed(data):
                    yield message
        except ConnectionError:
            pass
        except json_lines.Garbled as error:  # It now counts as dead. Without its socket it starts nothing, and exits.
            logger.error("gave up the runner %s: %s", self.directory.name, error)
            (self.directory / protocol.SOCKET).unlink(missing_ok=True)
        await self.disconnect()

    def send(self, message: protocol.ToRunner) -> None:
        """Messages of one turn of the event loop go out in one write. Raises ValueError for one that is too long."""
        line = json_lines.encode(message)
        if len(line) > json_lines.LONGEST_LINE:
            size, limit = units.size(len(line)), units.size(json_lines.LONGEST_LINE)
            raise ValueError(f"its scripts and variables take {size}, and a runner accepts {limit}. Put data in files.")
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(line)

    def hand_over(self, end: socket.socket) -> None:
        """Gives the runner a copy of one end of a stream. Does nothing while the runner is behind with reading.

        A descriptor needs a byte to carry it. That is a space between two lines, which JSON ignores.
        """
        if self._writer and not self._writer.transport.get_write_buffer_size():
            with suppress(OSError), self._writer.get_extra_info("socket").dup() as link:
                socket.send_fds(link, [b" "], [end.fileno()])

    async def disconnect(self) -> None:
        self._flush()
        if writer := self._writer:
            self._writer = None
            writer.close()
            with suppress(ConnectionError, TimeoutError):
                await asyncio.wait_for(writer.wait_closed(), timeout=1)

    async def reap(self) -> None:
        if self._process:
            await asyncio.to_thread(self._process.wait)

    def remove(self) -> None:
        """Deletes the directory of a runner that has no unacknowledged results."""
        self._flush()
        if self._writer:
            self._writer.close()
        doomed = self.directory.with_suffix(_UNFINISHED)
        with suppress(OSError):
            self.directory.rename(doomed)
        remove_tree(doomed)

    async def _attach(self, connection: socket.socket) -> None:
        self._reader, self._writer = await asyncio.open_unix_connection(sock=connection)

    def _flush(self) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(b"".join(self._outbox))
        self._outbox.clear()


def _directories(runners: Path) -> list[Path]:
    runners.mkdir(exist_ok=True)
    for unfinished in runners.glob(f"{_NAMES}{_UNFINISHED}"):
        shutil.rmtree(unfinished, ignore_errors=True)
    return sorted(runners.glob(_NAMES))


def _connect(directory: Path) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    try:
        with _socket_path(directory) as path:
            connection.connect(path)
    except (ConnectionRefusedError, FileNotFoundError):
        connection.close()
        return None
    return connection


def _make_directory(runners: Path) -> Path:
    """It is renamed into place when complete, since a runner without a journal makes every missing attempt lost."""
    directory = runners / secrets.token_hex(_NAME_BYTES)
    unfinished = directory.with_suffix(_UNFINISHED)
    try:
        (unfinished / protocol.SCRIPTS).mkdir(parents=True)
        journal.create(str(unfinished / protocol.JOURNAL), {})
        return unfinished.rename(directory)
    except OSError:
        shutil.rmtree(unfinished, ignore_errors=True)
        raise


@contextmanager
def _socket_path(directory: Path) -> Iterator[str]:
    """A short name for the socket, however long the directory's is."""
    fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{fd}/{protocol.SOCKET}"
    finally:
        os.close(fd)


def _start_process(
    directory: Path, listener: socket.socket, output: Path, scratch: Path | None
) -> subprocess.Popen[bytes]:
    arguments = filter(None, (directory, listener.fileno(), scratch))
    with open(output, "ab") as file:
        return subprocess.Popen(
            [sys.executable, "-P", "-Xutf8", "-m", "batchctl.runner", *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
