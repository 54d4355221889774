"""The runner's sockets: one to its server, and one to each pool worker and publisher. None of them ever blocks."""

import errno
import math
import os
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from batchctl.runner import linux
from batchctl.runner.event_loop import Callback, Reactor
from batchctl.runner.ipc.json_lines import Decoder, encode
from batchctl.runner.protocol import FromRunner, Hello, Started, ToRunner

_READ_SIZE = 64 * 1024
# How long a report that frees no slot is delayed, so that a short task starts and ends in one commit. Too high, and
# `status` lags behind what runs.
REPORT_DELAY = 0.01
_LONGEST_LINE = 65 * 1024  # A worker's largest result fits.
_ONE_DESCRIPTOR = socket.CMSG_LEN(4)


class Outbox:
    """Sends on a watched socket, and keeps what does not fit. Its owner calls `send` again at each event."""

    def __init__(self, reactor: Reactor, end: socket.socket) -> None:
        self.is_backed_up = False
        self._reactor, self._socket = reactor, end
        self._unsent = bytearray()

    def send(self, data: bytes = b"") -> None:
        self._unsent += data
        if not self._unsent:
            return
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.ENOMEM, errno.ENOBUFS):
                self._unsent.clear()  # The other end is gone, which reading will find.
        if self.is_backed_up != bool(self._unsent):
            self.is_backed_up = bool(self._unsent)
            self._reactor.watch_writable(self._socket.fileno(), self.is_backed_up)


class ServerLink:
    """The runner's connection to its server. It talks to one server at a time.

    The next server is accepted only after all messages of the previous one are read. So an attempt that `hello`
    leaves out was never sent, and will never start.
    """

    def __init__(
        self,
        reactor: Reactor,
        listener: socket.socket,
        hello: Callable[[], Hello],
        on_message: Callable[[ToRunner], None],
        on_stream: Callable[[socket.socket], None],
    ) -> None:
        """`on_stream` gets each socket that the server hands over."""
        self._on_stream = on_stream
        self._reactor = reactor
        self._listener = listener
        self._hello = hello
        self._on_message = on_message
        self._server: socket.socket | None = None
        self._decoder = Decoder()
        self._queued: list[bytes] = []
        self._queued_at = 0.0
        self._starts: dict[str, tuple[int, Started]] = {}  # by attempt, each with its place among the queued lines
        self._outbox: Outbox | None = None
        self.due_at = math.inf  # when `flush` must next be called, on the monotonic clock
        listener.setblocking(False)
        reactor.watch(listener.fileno(), self._accept)
        self._accept()  # The server that started us connected before it did so.

    @property
    def is_connected(self) -> bool:
        return self._server is not None

    def send(self, message: FromRunner, within: float = 0) -> None:
        """The message may be delayed by `within` seconds to share a write."""
        self.send_line(encode(message), within)

    def send_line(self, line: bytes, within: float) -> None:
        if self._server:
            if not self._queued:
                self._queued_at = time.monotonic()
            self._queued.append(line)
            if (due_at := time.monotonic() + within) < self.due_at:
                self.due_at = due_at

    def send_start(self, started: Started, within: float) -> None:
        """Like `send`, for a report that `take_back_start` may yet ask for."""
        if self._server:
            self._starts[started["id"]] = len(self._queued), started
            self.send_line(b"", within)

    def take_back_start(self, attempt_id: str) -> Started | None:
        """Returns the report that `send_start` has queued, unless it has been sent."""
        queued = self._starts.pop(attempt_id, None)
        return queued[1] if queued else None

    def postpone(self, longest: float) -> None:
        """Lets the messages that are not due yet wait until the first of them is that old."""
        if time.monotonic() < self.due_at:
            self.due_at = max(self.due_at, self._queued_at + longest)

    def flush(self) -> None:
        if self._outbox and (self._outbox.is_backed_up or time.monotonic() >= self.due_at):
            for position, started in self._starts.values():
                self._queued[position] = encode(started)
            self._outbox.send(b"".join(self._queued))
            self._clear_queue()

    def _clear_queue(self) -> None:
        self._queued, self._starts, self.due_at = [], {}, math.inf

    def _accept(self) -> None:
        try:
            self._server, _ = self._listener.accept()
        except OSError:
            return
        self._server.setblocking(False)
        self._outbox = Outbox(self._reactor, self._server)
        self._reactor.forget(self._listener.fileno())
        self._reactor.watch(self._server.fileno(), self._receive)
        self.send(self._hello())

    def _receive(self) -> None:
        if not self._server:
            return
        try:
            data, passed, _, _ = self._server.recvmsg(_READ_SIZE, _ONE_DESCRIPTOR, socket.MSG_CMSG_CLOEXEC)
        except BlockingIOError:
            return
        except OSError:
            data, passed = b"", []
        for message in self._decoder.feed(data):
            self._on_message(message)
        for _, _, fd in passed:
            if fd:  # It is dropped if we have no descriptor left.
                self._on_stream(socket.socket(fileno=int.from_bytes(fd, sys.byteorder)))
        if not data:
            self._disconnect(self._server)

    def _disconnect(self, server: socket.socket) -> None:
        """Drops the unsent messages, since the next server gets them all in `hello`."""
        self._reactor.forget(server.fileno())
        server.close()
        self._server = self._outbox = None
        self._decoder = Decoder()
        self._clear_queue()
        self._reactor.watch(self._listener.fileno(), self._accept)


class Channel:
    """A socket pair that carries lines between the runner and one of its children."""

    def __init__(self, reactor: Reactor, on_lines: Callable[[list[bytes]], None], on_end: Callback) -> None:
        """`on_end` is called when the child has closed its end. Raises OSError if there are no descriptors."""
        self._socket, self.child_end = socket.socketpair()
        self._socket.setblocking(False)
        self._reactor, self._on_lines, self._on_end = reactor, on_lines, on_end
        self._unread = b""
        self._outbox = Outbox(reactor, self._socket)
        self._is_skipping = False  # the rest of a line that was too long
        self._is_open = True
        reactor.watch(self._socket.fileno(), self.receive)

    def receive(self) -> None:
        if not self._is_open:
            return
        self._outbox.send()
        try:
            data = self._socket.recv(_LONGEST_LINE)
        except BlockingIOError:
            return
        except ConnectionError:  # It closed with something unread.
            data = b""
        *lines, rest = (self._unread + data).split(b"\n")
        if self._is_skipping and lines:
            self._is_skipping = False
            del lines[0]
        self._unread = b"" if self._is_skipping else rest
        if self._unread and (not data or len(self._unread) > _LONGEST_LINE):
            lines.append(self._unread)
            self._unread = b""
            self._is_skipping = True
        if lines:
            self._on_lines(lines)
        if not data and self._is_open:
            self.close()
            self._on_end()

    def send(self, data: bytes) -> None:
        self._outbox.send(data)

    def send_descriptor(self, data: bytes, fd: int) -> None:
        """Only for a child that has asked for the descriptor and waits, since this cannot queue behind other data."""
        with suppress(ConnectionError):
            socket.send_fds(self._socket, [data], [fd])

    def finish_sending(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._reactor.forget(self._socket.fileno())
            self._socket.close()
            self.child_end.close()


class Fork(Channel):
    """A fork of the runner for work that blocks, with the channel to it.

    It keeps the runner's signal handlers, which do nothing, so a logout does not cut it short.
    """

    def __init__(
        self,
        reactor: Reactor,
        work: Callable[[socket.socket], None],
        on_lines: Callable[[list[bytes]], None],
        on_end: Callback,
        directory: int | None = None,
    ) -> None:
        """`work` runs in `directory`, in a session of its own. Raises OSError, and holds nothing, on a shortage."""
        super().__init__(reactor, on_lines, on_end)
        try:
            self.pid = os.fork()
        except OSError:
            self.close()
            raise
        if self.pid:
            self.child_end.close()
            return
        try:
            if directory is not None:
                os.fchdir(directory)
            linux.close_inherited_fds(keep=self.child_end.fileno())
            os.setsid()
            work(self.child_end)
        finally:
            os._exit(0)
