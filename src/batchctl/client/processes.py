"""The client's side of one Exec stream: a program that runs beside a task, or a job that reads our stdin."""

import threading
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, BinaryIO, NamedTuple, Self, TypeAlias

from batchctl.client import values
from batchctl.client.errors import BatchctlError, InvalidRequest, Unavailable
from batchctl.client.requests import specs
from batchctl.client.wire.connection import Connection
from batchctl.client.wire.transports import offloaded
from batchctl.errors import quoted
from batchctl.spec.options import Text
from batchctl.v1.exec_service_pb2 import ExecExit, ExecRequest, ExecResponse, ExecStart, WindowSize

Input: TypeAlias = bytes | BinaryIO | Iterable[bytes] | AsyncIterable[bytes]

PIECE_SIZE = 1024 * 1024  # the most that one request may hold
_WINDOW = 4 * 1024 * 1024  # With more than this unconfirmed, a signal would wait behind the input.


class Output(NamedTuple):
    """What a process wrote. A terminal has only `stdout`."""

    stdout: bytes
    stderr: bytes


class AsyncProcess:
    """A process in a task. Read its output or wait for it, or it stalls. Closing it early ends the process."""

    def __init__(self, connection: Connection, first: ExecRequest, stdin: Input, /) -> None:
        self._connection = connection
        self._first = first
        self._sender = _Sender(connection, stdin)
        self._replies = self._replies_across_outages()
        self._exit: ExecExit | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def output(self) -> AsyncGenerator[Output, None]:
        """Yields the output in pieces, as it comes, until the process has ended."""
        async for reply in self._replies:
            if reply.stdout or reply.stderr:
                yield Output(reply.stdout, reply.stderr)

    async def read(self) -> Output:
        """Returns the rest of the output, once the process has ended."""
        pieces = [piece async for piece in self.output()]
        return Output(b"".join(piece.stdout for piece in pieces), b"".join(piece.stderr for piece in pieces))

    async def wait(self) -> ExecExit:
        """Returns how the process has ended. Output that was not read yet is dropped."""
        async for _ in self._replies:
            pass
        if self._exit is None:
            raise BatchctlError("the stream was closed before the process had ended, so there is no exit code.")
        return self._exit

    async def signal(self, signal: str | int) -> None:
        """Sends a signal, such as "INT", to the program's process group or to the attached task."""
        self._sender.send(ExecRequest(signal=values.signal_name(signal)))

    async def resize(self, rows: int, columns: int) -> None:
        """Sets the size of the terminal."""
        size = window_size((rows, columns))
        if self._first.HasField("attach"):  # It is sent again after an outage.
            self._first.attach.size.CopyFrom(size)
        self._sender.send(ExecRequest(resize=size))

    async def close(self) -> None:
        """Ends a program that still runs. An attached job fails, unless it has all of its input and no terminal."""
        await self._replies.aclose()

    async def _replies_across_outages(self) -> AsyncGenerator[ExecResponse, None]:
        """Opens the stream again after an outage, if the process outlives one."""
        await self._connection.connect()
        try:
            while self._exit is None:
                try:
                    async with aclosing(self._replies_of_one_stream()) as replies:
                        async for reply in replies:
                            yield reply
                    return
                except BatchctlError as error:
                    if self._sender.error:
                        raise self._sender.error from None
                    if not isinstance(error, Unavailable):
                        raise
                    if self._first.HasField("start") and not self._first.start.request_id:
                        raise Unavailable(f"{error} The program is ended, if it had started.") from None
                    await self._connection.wait_to_retry(error, None)
        finally:
            self._sender.stop()

    async def _replies_of_one_stream(self) -> AsyncGenerator[ExecResponse, None]:
        outbox = self._connection.transport.queue()
        outbox.put_nowait(self._first)
        try:
            async with aclosing(self._connection.exchange(lambda stubs: stubs.execs.Exec, outbox)) as replies:
                async for reply in replies:
                    if reply.HasField("started"):
                        self._sender.resume(outbox, reply.started.stdin_offset)
                        if self._first.start.request_id:
                            self._first.start.resume = True
                    elif reply.HasField("stdin_offset"):
                        self._sender.confirm(reply.stdin_offset)
                    elif reply.HasField("exit"):
                        self._exit = reply.exit
                    yield reply
        finally:
            outbox.put_nowait(None)


async def start(connection: Connection, first: ExecRequest, stdin: Input) -> AsyncProcess:
    """Returns once the process has started, so that a refusal is raised here."""
    if isinstance(stdin, str):
        raise InvalidRequest("give bytes, a binary file, or an iterable of bytes.", field="stdin")
    process = AsyncProcess(connection, first, stdin)
    await anext(process._replies, None)
    return process


def program(
    command: Sequence[Text], env: Mapping[str, Text] | None, tty: bool, size: tuple[int, int] | None
) -> ExecStart:
    """The message that starts a program. The caller adds the task or the replica beside which it runs."""
    start = ExecStart(stdin=True, tty=bool(tty), size=window_size(size))
    with values.converting("command"):
        start.command.extend(specs.arguments(command))
    with values.converting("env"):
        start.env.update(values.texts(env or {}))
    return start


def window_size(size: tuple[int, int] | None) -> WindowSize:
    with values.converting("size"):
        return WindowSize(rows=size[0], columns=size[1]) if size else WindowSize()


class _Sender:
    """Sends the input, in a thread or a task. It keeps what is unconfirmed, to send it again after an outage."""

    def __init__(self, connection: Connection, stdin: Input) -> None:
        self.error: Exception | None = None  # from reading the input
        self._transport = connection.transport
        self._stdin = stdin
        self._lock = threading.Lock()
        self._outbox: Any = None
        self._wakeups = self._transport.queue()  # It gets an item whenever the window may have opened.
        self._unconfirmed: deque[bytes] = deque()
        self._read = 0  # bytes of the input
        self._confirmed = 0  # those of them that the server has
        self._is_whole = False  # All of the input has been read.
        self._is_stopped = False
        self._cancel: Callable[[], object] | None = None

    def send(self, request: ExecRequest) -> None:
        """It takes no lock, so a signal handler may call it."""
        if self._outbox:
            self._outbox.put_nowait(request)

    def resume(self, outbox: Any, offset: int) -> None:
        """Sends the input from `offset` on, to the queue of a stream that has just been opened."""
        if not self._confirmed <= offset <= self._read:
            raise InvalidRequest("another client has sent the job a part of its input, so this one cannot go on.")
        self.confirm(offset)
        with self._lock:
            self._outbox = outbox
            for piece in self._unconfirmed:
                self.send(ExecRequest(stdin=piece))
            if self._is_whole or self.error:
                self._end()
        self._cancel = self._cancel or self._transport.spawn(self._send_all())

    def confirm(self, offset: int) -> None:
        with self._lock:
            while self._confirmed < offset:
                piece = self._unconfirmed.popleft()
                if rest := piece[offset - self._confirmed :]:
                    self._unconfirmed.appendleft(rest)
                self._confirmed += len(piece) - len(rest)
        self._wakeups.put_nowait(None)

    def stop(self) -> None:
        self._is_stopped = True
        self._wakeups.put_nowait(None)
        if self._cancel:
            self._cancel()

    async def _send_all(self) -> None:
        try:
            async for piece in self._pieces():
                while self._read - self._confirmed >= _WINDOW and not self._is_stopped:
                    await self._transport.finish(self._wakeups.get())
                if self._is_stopped:
                    return
                with self._lock:
                    self._unconfirmed.append(piece)
                    self._read += len(piece)
                    self.send(ExecRequest(stdin=piece))
        except Exception as error:
            self.error = error
        with self._lock:
            self._is_whole = not self.error
            self._end()

    def _end(self) -> None:
        """Requests that end without `close_stdin` tell the server that the input is cut short."""
        self._outbox.put_nowait(ExecRequest(close_stdin=True) if self._is_whole else None)

    async def _pieces(self) -> AsyncIterator[bytes]:
        source = self._stdin if isinstance(self._stdin, AsyncIterable) else self._blocking(self._stdin)
        async for data in source:
            if not isinstance(data, bytes | bytearray | memoryview):
                raise InvalidRequest(f"{quoted(data)} is not bytes. Encode text first.", field="stdin")
            for offset in range(0, len(data), PIECE_SIZE):
                yield bytes(data[offset : offset + PIECE_SIZE])

    def _blocking(self, stdin: bytes | BinaryIO | Iterable[bytes]) -> AsyncIterator[bytes]:
        if hasattr(stdin, "read1"):  # A file yields lines, and one line can be larger than the memory.
            return offloaded(self._transport, iter(partial(stdin.read1, PIECE_SIZE), b""))
        return offloaded(self._transport, iter([stdin] if isinstance(stdin, bytes | bytearray) else stdin))
