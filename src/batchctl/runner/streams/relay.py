"""Copies between a stream and the pipes or the terminal of a process, without ever blocking.

Output is read only while the stream takes it, so a slow caller slows the process down and costs no memory.
"""

import fcntl
import json
import os
import select
import socket
import struct
import termios
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from batchctl.runner.event_loop import Callback, Reactor, Timer
from batchctl.runner.ipc.channels import Outbox
from batchctl.runner.processes.spawn import Stdio
from batchctl.runner.streams import frames
from batchctl.runner.streams.frames import HEADER, Kind

_PIPE_SIZE = 1024 * 1024  # the most that Linux allows by default
_READS_A_TURN = 8  # Bounded, so that one stream cannot keep the runner from the others.
_CONFIRM_EVERY = frames.STDIN_WINDOW // 4
# A terminal has no lasting end of input, and Ctrl-D is lost if the program changes the terminal's mode before it reads.
_REPEAT_END_EVERY = 0.25


class Stream:
    """The runner's end of a stream. Its first message goes to `on_open`, and the rest to its `relay`."""

    def __init__(
        self,
        reactor: Reactor,
        end: socket.socket,
        on_open: Callable[["Stream", frames.Open], None],
        on_closed: Callable[["Stream"], None],
    ) -> None:
        self.reactor = reactor
        self.relay: Relay | None = None
        self._socket = end
        self._on_open, self._on_closed = on_open, on_closed
        self._kind: int | None = None  # None while a header is being read
        self._missing = HEADER.size  # the bytes that the header or the frame still lacks
        self._partial = b""
        self._outbox = Outbox(reactor, end)
        end.setblocking(False)
        reactor.watch(end.fileno(), self._on_event)

    @property
    def is_backed_up(self) -> bool:
        return self._outbox.is_backed_up

    def send(self, frame: bytes) -> None:
        was_backed_up = self.is_backed_up
        self._outbox.send(frame)
        if self.relay and self.is_backed_up != was_backed_up:
            self.relay.update_watches()

    def refuse(self, problem: str, may_pass: bool = False) -> None:
        if not self.is_closed:
            self.send(frames.message_frame({"type": "refused", "problem": problem, "may_pass": may_pass}))

    @property
    def is_closed(self) -> bool:
        return self._socket.fileno() < 0

    def close(self) -> None:
        if not self.is_closed:
            self.reactor.forget(self._socket.fileno())
            self._socket.close()
            self._on_closed(self)
            if self.relay:
                self.relay.on_stream_closed()

    def _on_event(self) -> None:
        self.send(b"")
        for _ in range(_READS_A_TURN):
            try:
                data = self._socket.recv(self._missing)
            except BlockingIOError:
                return
            except OSError:
                data = b""
            if not data:
                self.close()
                return
            self._on_data(data)

    def _on_data(self, data: bytes) -> None:
        self._missing -= len(data)
        if self._kind != Kind.STDIN:
            self._partial += data
        elif self.relay:
            self.relay.on_stdin(data)
        if self._missing:
            return
        whole, self._partial = self._partial, b""
        if self._kind is None:
            self._kind, self._missing = HEADER.unpack(whole)
            return
        kind = self._kind
        self._kind, self._missing = None, HEADER.size
        if kind == Kind.MESSAGE:
            message: frames.ToRunner = json.loads(whole)
            if message["type"] == "open":
                self._on_open(self, message)
            elif self.relay:
                self.relay.on_message(message)


class Relay:
    """Owns the pipes or the terminal of one process, and copies between them and the stream that is attached.

    It keeps the process's ends open too. So the process sees an end of its input only when the caller says so.
    """

    def __init__(
        self,
        reactor: Reactor,
        is_terminal: bool,
        on_signal: Callable[[int], None],
        on_detached: Callback,
        output: int | None = None,
        on_output: Callable[[bytes], None] | None = None,
    ) -> None:
        """With `output` and no terminal, the process writes there, and not to the stream. Raises OSError."""
        self.is_terminal = is_terminal
        self.has_whole_input = False
        self.holds_output = False  # Without a stream, output is otherwise dropped.
        self.stream: Stream | None = None
        self._reactor = reactor
        self._on_signal, self._on_detached, self._on_output = on_signal, on_detached, on_output
        self._fds: set[int] = set()
        self._watched: set[int] = set()
        self._outputs: dict[int, Kind] = {}
        self._unwritten: deque[memoryview] = deque()
        self._received = self._written = self._confirmed = 0
        self._end_timer: Timer | None = None
        try:
            self.stdio = self._open_terminal() if is_terminal else self._open_pipes(output)
        except OSError:
            self._close(*self._fds)
            raise
        for fd in (self._input, *self._outputs):
            os.set_blocking(fd, False)

    def attach(self, stream: Stream) -> None:
        if self.stream:
            self.stream.close()
        self.stream, stream.relay = stream, self
        self._confirmed = self._received
        stream.send(
            frames.message_frame({"type": "opened", "offset": self._received, "is_whole": self.has_whole_input})
        )
        self.update_watches()

    def finish(self, code: int, message: str = "") -> None:
        """Sends the rest of the output, and the exit. The server closes the stream once it has read them."""
        for fd in self._outputs:
            left = _PIPE_SIZE  # A process that was left behind may go on writing.
            while left > 0 and (count := self._copy(fd)):
                left -= count
        if stream := self.stream:
            self.stream = stream.relay = None
            stream.send(frames.message_frame({"type": "exited", "code": code, "message": message}))
        self.close()

    def close(self) -> None:
        if self._end_timer:
            self._end_timer.cancel()
        self._outputs = {}
        self._unwritten.clear()
        self._close(*self._fds)

    def on_stream_closed(self) -> None:
        self.stream = None
        self.update_watches()
        self._on_detached()

    def on_stdin(self, data: bytes) -> None:
        self._received += len(data)
        self._unwritten.append(memoryview(data))
        self._write_input()

    def on_message(self, message: frames.Resize | frames.Signal | frames.CloseStdin) -> None:
        if message["type"] == "signal":
            self._on_signal(message["number"])
        elif message["type"] == "close_stdin" and not self.has_whole_input:
            self.has_whole_input = True
            self._write_input()
        elif message["type"] == "resize" and self.is_terminal:
            fcntl.ioctl(self._input, termios.TIOCSWINSZ, struct.pack("HH4x", message["rows"], message["columns"]))

    def update_watches(self) -> None:
        is_paused = self.stream.is_backed_up if self.stream else self.holds_output
        wanted = set() if is_paused else set(self._outputs)
        if self._unwritten:
            wanted.add(self._input)
        for fd in self._watched - wanted:
            self._reactor.forget(fd)
        for fd in wanted - self._watched:
            if fd in self._outputs:
                self._reactor.watch(fd, partial(self._on_readable, fd))
            else:
                self._reactor.watch(fd, self._write_input, select.EPOLLOUT)
        self._watched = wanted

    def _open_terminal(self) -> Stdio:
        ours, theirs = self._own(*os.openpty())
        self._outputs[ours] = Kind.STDOUT
        (self._input,) = self._own(os.dup(ours))  # so that reading and writing can be watched apart
        return Stdio(theirs, theirs, theirs)

    def _open_pipes(self, output: int | None) -> Stdio:
        stdin, self._input = self._own(*os.pipe())
        with suppress(OSError):  # A user may have only so many large pipes.
            fcntl.fcntl(stdin, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
        if output is not None:
            return Stdio(stdin, output, output)
        (from_stdout, stdout), (from_stderr, stderr) = self._own(*os.pipe()), self._own(*os.pipe())
        self._outputs = {from_stdout: Kind.STDOUT, from_stderr: Kind.STDERR}
        return Stdio(stdin, stdout, stderr)

    def _own(self, *fds: int) -> tuple[int, ...]:
        self._fds.update(fds)
        return fds

    def _close(self, *fds: int) -> None:
        for fd in fds:
            self._reactor.forget(fd)
            self._watched.discard(fd)
            self._fds.remove(fd)
            os.close(fd)

    def _on_readable(self, fd: int) -> None:
        self._copy(fd)

    def _copy(self, fd: int) -> int:
        try:
            data = os.read(fd, frames.LARGEST_OUTPUT)
        except BlockingIOError:
            return 0
        if self._on_output:
            self._on_output(data)
        if self.stream and data:
            self.stream.send(frames.data_frame(self._outputs[fd], data))
        return len(data)

    def _write_input(self) -> None:
        with suppress(BlockingIOError):
            while self._unwritten:
                count = os.write(self._input, self._unwritten[0])
                self._written += count
                if rest := self._unwritten.popleft()[count:]:
                    self._unwritten.appendleft(rest)
        if self.stream and self._written >= self._confirmed + _CONFIRM_EVERY:
            self._confirmed = self._written
            self.stream.send(frames.message_frame({"type": "confirmed", "offset": self._written}))
        self.update_watches()
        if self.has_whole_input and not self._unwritten:
            self._end_input()

    def _end_input(self) -> None:
        if not self.is_terminal:
            self._close(self._input)
            return
        with suppress(BlockingIOError):
            os.write(self._input, termios.tcgetattr(self._input)[6][termios.VEOF])
        self._end_timer = self._reactor.after(_REPEAT_END_EVERY, self._end_input)
