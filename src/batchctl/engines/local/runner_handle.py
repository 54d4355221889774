"""The server's handle on one runner: its directory, its process and the connection to it.

Only the runner keeps its socket listening. So it is alive exactly as long as it can be talked to, and there
is no pid to mistake.

The runner of another OS user is that user's process, which they can stop, debug or replace. So its socket lies where
they cannot write, its own files lie elsewhere, and its messages are checked before anything else sees them.
"""

import asyncio
import json
import logging
import os
import secrets
import shutil
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from batchctl import durable, os_users, units
from batchctl.engines.local import untrusted
from batchctl.engines.local.user_files import PASSABLE, UserFiles, give_to_user
from batchctl.os_users import OsUser
from batchctl.runner import journal, protocol
from batchctl.runner.files import remove_tree
from batchctl.runner.ipc import json_lines

logger = logging.getLogger(__name__)
_READ_SIZE = 64 * 1024
_ERASE_TIMEOUT = 2.0
_UNFINISHED = ".new"
_NAME_BYTES = 6
_NAMES = "[0-9a-f]" * 2 * _NAME_BYTES  # Anything else there is not ours to remove.


class RunnerHandle:
    def __init__(self, directory: Path, process: subprocess.Popen[bytes] | None = None) -> None:
        self.directory = directory
        self.user, self.files = _user_and_files(directory)  # The user is None if it is ours.
        self.has_said_hello = False
        self._process = process
        self._reader: asyncio.StreamReader | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._outbox: list[bytes] = []
        self._erasing = asyncio.Lock()
        self._has_erased = asyncio.Event()  # clear while an answer is outstanding
        self._has_erased.set()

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
        for directory in runners.glob(_NAMES):
            if connection := _connect(directory):
                connection.close()
                return True
        return False

    @classmethod
    async def spawn(
        cls, runners: Path, output: Path, scratch: Path | None = None, as_user: tuple[OsUser, UserFiles] | None = None
    ) -> Self:
        """Starts a runner, and connects to it. What it prints goes to `output`.

        With `scratch`, the runner ends its attempts and removes that directory when we disconnect.
        """
        directory = _make_directory(runners)
        connection = socket.socket(socket.AF_UNIX)
        try:
            with socket.socket(socket.AF_UNIX) as listener, _socket_path(directory) as path:
                listener.bind(path)
                listener.listen()
                connection.connect(path)
                if as_user:
                    _prepare_for_user(directory, *as_user)
                    output = output.with_name(f"{output.name}.{as_user[0].uid}")  # They could write into ours.
                handle = cls(directory, _start_process(directory, listener, output, scratch, is_ours=not as_user))
        except OSError:
            connection.close()
            cls(directory).remove()
            raise
        await handle._attach(connection)
        return handle

    @property
    def os_user(self) -> str | None:
        return self.user.name if self.user else None

    @property
    def format(self) -> int:
        """The version of its messages and its journal. For another user's runner, it reads a header that we wrote."""
        return journal.load(str(self.directory / protocol.JOURNAL)).version

    @property
    def is_connected(self) -> bool:
        return self._writer is not None

    async def messages(self, loads: json_lines.Loads = json.loads) -> AsyncIterator[protocol.FromRunner]:
        """Ends when the runner does, or at `disconnect`."""
        decoder = json_lines.Decoder(loads)
        try:
            while self._reader and (data := await self._reader.read(_READ_SIZE)):
                for message in decoder.feed(data):
                    if message["type"] == "erased":
                        self._has_erased.set()
                    else:
                        yield untrusted.checked(message) if self.user else message
        except ConnectionError:
            pass
        except json_lines.Garbled as error:  # It now counts as dead. Without its socket it starts nothing, and exits.
            logger.error("gave up the runner %s: %s", self.directory.name, error)
            (self.directory / protocol.SOCKET).unlink(missing_ok=True)
        await self.disconnect()

    def send(self, message: protocol.ToRunner, encode: Callable[[object], bytes] = json_lines.encode) -> None:
        """Messages of one turn of the event loop go out in one write. Raises ValueError for one that is too long."""
        line = encode(message)
        if len(line) > json_lines.LONGEST_LINE:
            size, limit = units.size(len(line)), units.size(json_lines.LONGEST_LINE)
            raise ValueError(f"its scripts and variables take {size}, and a runner accepts {limit}. Put data in files.")
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(line)

    async def erase_logs(self) -> None:
        """See `Engine.erase_logs`. A runner that is stopped, or too old to answer, is waited for only once."""
        async with self._erasing:
            will_answer = self.is_connected and self._has_erased.is_set()
            self.send(protocol.Acknowledge(type="acknowledge", ids=[], erase=True))
            if will_answer:
                self._has_erased.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._has_erased.wait(), _ERASE_TIMEOUT)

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
            self._has_erased.set()
            writer.close()
            with suppress(ConnectionError, TimeoutError):
                await asyncio.wait_for(writer.wait_closed(), timeout=1)

    def kill(self) -> None:
        """For another user's runner that we have given up. They could keep it stopped for ever."""
        if self._process:
            self._process.kill()

    async def reap(self) -> None:
        if self._process:
            await asyncio.to_thread(self._process.wait)

    def remove(self) -> None:
        """Deletes the directory of a runner that has no unacknowledged results."""
        self._flush()
        if self._writer:
            self._writer.close()
        if self.user:  # They may have put any number of files there.
            asyncio.get_running_loop().run_in_executor(None, remove_tree, self.files)
        doomed = self.directory.with_suffix(_UNFINISHED)
        with suppress(OSError):
            self.directory.rename(doomed)
        remove_tree(doomed)

    async def _attach(self, connection: socket.socket) -> None:
        self._reader, self._writer = await asyncio.open_unix_connection(sock=connection)

    def _flush(self) -> None:
        """Writes the messages that `send` has collected to the socket."""
        if self._writer and not self._writer.is_closing():
            self._writer.write(b"".join(self._outbox))
        self._outbox.clear()


def _directories(runners: Path) -> list[Path]:
    runners.mkdir(exist_ok=True)
    for unfinished in runners.glob(f"{_NAMES}{_UNFINISHED}"):
        shutil.rmtree(unfinished, ignore_errors=True)
    return sorted(runners.glob(_NAMES))


def _connect(directory: Path) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        with _socket_path(directory) as path:
            connection.connect(path)
    except (ConnectionRefusedError, FileNotFoundError, BlockingIOError):  # A full queue means that it accepts none.
        connection.close()
        return None
    return connection


def _make_directory(runners: Path) -> Path:
    """It is renamed into place when complete, since a runner without a journal makes every missing attempt lost."""
    directory = runners / secrets.token_hex(_NAME_BYTES)
    unfinished = directory.with_suffix(_UNFINISHED)
    try:
        (unfinished / protocol.SCRIPTS).mkdir(parents=True)
        journal.create(str(unfinished / protocol.JOURNAL))
        durable.sync(unfinished)
        durable.rename(unfinished, directory)
        durable.sync(runners.parent)
        return directory
    except OSError:
        shutil.rmtree(unfinished, ignore_errors=True)
        raise


def _prepare_for_user(directory: Path, user: OsUser, user_files: UserFiles) -> None:
    """The runner reads the record before it gives up root. So does every later server."""
    own = user_files.path_of("runners", directory.name)
    record = protocol.UserRecord(user=list(user), files=str(own), logs=str(user_files.logs))
    (directory / protocol.USER).write_text(json.dumps(record))
    (own / protocol.SCRIPTS).mkdir(parents=True)
    journal.create(str(own / protocol.JOURNAL))
    # Without the record, a later server would read the empty journal beside it, and take its word that nothing began.
    for path in (directory / protocol.USER, directory, own, own.parent, own.parent.parent):
        durable.sync(path)
    give_to_user(own, user)
    directory.chmod(PASSABLE)  # The runner checks whether its socket is still there.
    user_files.logs.mkdir(exist_ok=True)
    user_files.logs.chmod(0o755)  # It syncs that directory. Those inside are closed to it, but for its own.


def _user_and_files(directory: Path) -> tuple[OsUser | None, Path]:
    try:
        record: protocol.UserRecord = json.loads((directory / protocol.USER).read_bytes())
    except (FileNotFoundError, ValueError):  # With an unfinished record, no runner has started.
        return None, directory
    return os_users.from_list(record["user"]), Path(record["files"])


@contextmanager
def _socket_path(directory: Path) -> Iterator[str]:
    """A short name for the socket, however long the directory's is."""
    fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{fd}/{protocol.SOCKET}"
    finally:
        os.close(fd)


def _start_process(
    directory: Path, listener: socket.socket, output: Path, scratch: Path | None, is_ours: bool
) -> subprocess.Popen[bytes]:
    arguments = [str(directory), str(listener.fileno())]
    if scratch:
        arguments.append(str(scratch))
    with open(output, "ab") as file:
        return subprocess.Popen(
            [sys.executable, "-P", "-Xutf8", "-m", "batchctl.runner", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            env=None if is_ours else os_users.python_environment(),
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
