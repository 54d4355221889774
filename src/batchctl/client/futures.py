"""Sends an executor's calls to the server, and gives their futures what comes back.

One thread sends. All the calls that are submitted during one request share the next. Another thread follows the stream
of their states, which also tells the server that the client lives.
"""

import json
import linecache
import pickle
import re
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Coroutine, Iterable, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError
from concurrent.futures.process import BrokenProcessPool, _RemoteTraceback
from contextlib import suppress
from functools import partial
from typing import Any

from batchctl.client import blobs, logger
from batchctl.client.errors import BatchctlError, CallFailed, InvalidRequest, Unavailable
from batchctl.client.pools import AsyncPoolHandle
from batchctl.client.wire.connection import Connection
from batchctl.client.wire.transports import iterate_blocking, run_blocking
from batchctl.functions import NOT_INITIALIZED, RAISED, RETURNED, pickles
from batchctl.functions.pickles import Packed, Piece
from batchctl.v1 import blob_service_pb2, job_pb2
from batchctl.v1 import executor_service_pb2 as pb

# How far the server may be ahead of the workers. Too low makes them wait. Too many blobs would use up the user's quota.
_MOST_SENT = 8192
_MOST_BLOB_BYTES = 512 * 1024 * 1024  # unless the workers would be idle
_CALLS_A_REQUEST, _BYTES_A_REQUEST, _BLOBS_A_REQUEST = 500, 512 * 1024, 32
_MOST_RELEASED = 4000  # in one request
_SERVER_TIMEOUT = 5.0  # for a cancel, and for the removal of the pool
_LOG_TAIL = 2000
_QUIET_WAIT = 5.0  # for a first worker, before the user is told why there is none
_FRAME_WITHOUT_SOURCE = re.compile(r'^  File "(?P<file>.+)", line (?P<line>\d+), in .+\n(?!    )', re.MULTILINE)


class Call(Future[Any]):
    """`task_index` is its index in the executor's job, once it has been sent."""

    def __init__(self, calls: "Calls", pack: Callable[[], Sequence[Packed]]) -> None:
        super().__init__()
        self.task_index: int | None = None
        self._calls = calls
        self._pack: Callable[[], Sequence[Packed]] | None = pack  # None once it is sent, or will not be
        self._blobs: dict[str, int] = {}  # the sizes of those that it needs

    def cancel(self) -> bool:
        """If it has been sent, this asks the server whether it has started."""
        self._calls.cancel([self])
        return self.cancelled()


class Calls:
    def __init__(self, connection: Connection, job_id: int, pool: str, workers: int, held: Iterable[str]) -> None:
        """`held` are blobs that must last as long as the pool."""
        self.ended = threading.Event()  # The pool is gone, and every future is done.
        self._connection, self._job_id, self._pool, self._workers = connection, job_id, pool, workers
        self._changed = threading.Condition()  # It is reentrant, as the garbage collector may call `shut_down`.
        self._unsent: dict[Call, None] = {}
        self._queue: deque[Call] = deque()  # those of them that the sender has not taken, and some cancelled ones
        self._sent: dict[int, Call] = {}  # the unfinished ones, in order
        self._next_index = self._added = 0  # They differ while a request is under way.
        self._uses: Counter[str] = Counter()  # of blobs
        self._blob_bytes = 0
        self._to_hold, self._to_release = list(held), set[str]()
        self._is_shut_down = False
        self._failure: Callable[[], BaseException] | None = None  # makes an error for each future
        self._sender = threading.Thread(target=self._send_and_delete, name=f"{pool} sender", daemon=True)
        self._receiver = threading.Thread(
            target=self._guarded, args=[self._receive], name=f"{pool} receiver", daemon=True
        )
        self._receiver.start()
        self._sender.start()
        threading.Thread(target=self._warn_if_queued, name=f"{pool} warning", daemon=True).start()

    def add(self, pack: Callable[[], Sequence[Packed]]) -> Call:
        call = Call(self, pack)
        with self._changed:
            if self._is_shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if self._failure:
                raise self._failure()
            self._unsent[call] = None
            self._queue.append(call)
            self._changed.notify_all()
        return call

    def cancel(self, calls: Iterable[Call] | None = None) -> None:
        """Cancels those that have not started, by default of all."""
        with self._changed:
            calls = [*self._sent.values(), *self._unsent] if calls is None else list(calls)
            unsent = [call for call in calls if self._take_unsent(call)]
            sent = {call.task_index: call for call in calls if call.task_index is not None and _is_waiting(call)}
            self._changed.notify_all()
        cancelled: Sequence[int] = ()
        if sent:
            with self._changed:
                self._changed.wait_for(lambda: max(sent) < self._added or self._failure, _SERVER_TIMEOUT)
            request = pb.CancelCallsRequest(job_id=self._job_id, indexes=sent)
            with suppress(BatchctlError):  # If it has taken effect after all, the stream will say so.
                asking = self._connection.call_once(lambda stubs: stubs.executors.CancelCalls, request, _SERVER_TIMEOUT)
                cancelled = run_blocking(asking).cancelled_indexes
        for call in unsent:
            _set_cancelled(call)
        for index in cancelled:
            Future.cancel(sent[index])  # The stream reports it too, and that tells those who wait.

    def shut_down(self) -> None:
        """The calls that are under way go on."""
        with self._changed:
            self._is_shut_down = True
            self._changed.notify_all()

    def wait(self) -> None:
        """A future's callback runs in one of our threads, and would wait for itself."""
        if threading.current_thread() not in (self._sender, self._receiver):
            self.ended.wait()

    def fail(self, message: str, cause: BaseException | None = None) -> None:
        """Fails every unfinished call. The sender then removes the pool."""

        def new_error() -> BaseException:
            error = BrokenProcessPool(message)
            error.__cause__ = cause
            return error

        with self._changed:
            self._failure = self._failure or new_error
            unfinished = [*self._sent.values(), *filter(self._take_unsent, list(self._unsent))]
            self._sent.clear()
            self._changed.notify_all()
        for call in unfinished:
            _set_exception(call, self._failure())

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            if not self._failure and (self._sent or self._unsent or not self._is_shut_down):
                self.fail(self._explained(error), None if isinstance(error, BatchctlError) else error)

    def _warn_if_queued(self) -> None:
        """As when another executor of the same program has all the CPUs, and the calls would wait for ever."""
        if not self.ended.wait(_QUIET_WAIT):
            with suppress(BatchctlError):
                pool = run_blocking(AsyncPoolHandle(self._connection, self._pool).get())
                if pool.wait_reason.message and not pool.workers:
                    reason = pool.wait_reason.message
                    logger.warning("the executor of job %d has no worker yet: %s", self._job_id, reason)

    def _send_and_delete(self) -> None:
        self._guarded(self._send)
        self._delete()

    def _explained(self, error: BaseException) -> str:
        """Workers that cannot start say why in their log."""
        if isinstance(error, InvalidRequest):
            with suppress(BatchctlError):
                handle = AsyncPoolHandle(self._connection, self._pool)
                if (failure := run_blocking(handle.get()).failure.message) and (
                    log := b"".join(iterate_blocking(handle.logs()))
                ):
                    output = log[-_LOG_TAIL:].decode(errors="replace").strip()
                    return f"the executor's workers cannot start: {output}\n({failure.partition('. Its last')[0]})"
        return str(error) or repr(error)

    def _delete(self) -> None:
        """The stream would keep the pool alive, so this goes on trying, though nobody waits for a stopped server."""
        request = pb.DeleteExecutorRequest(job_id=self._job_id)
        give_up_at = time.monotonic() + _SERVER_TIMEOUT
        with suppress(BatchctlError):
            while True:
                try:
                    run_blocking(
                        self._connection.call_once(lambda stubs: stubs.executors.DeleteExecutor, request, None)
                    )
                    break
                except Unavailable as error:
                    if time.monotonic() > give_up_at:
                        self.ended.set()
                    run_blocking(self._connection.wait_to_retry(error, None))
            self._receiver.join()
        self.ended.set()

    def _take_unsent(self, call: Call) -> bool:
        """Whoever gets True has to settle its future, or send it."""
        call._pack = None
        return self._unsent.pop(call, True) is None

    @property
    def _has_capacity(self) -> bool:
        is_within = self._blob_bytes < _MOST_BLOB_BYTES or len(self._sent) <= self._workers
        return is_within and len(self._sent) + _CALLS_A_REQUEST <= _MOST_SENT

    def _send(self) -> None:
        while True:
            with self._changed:
                while not ((self._queue and self._has_capacity) or self._to_release or self._to_hold or self._failure):
                    if self._is_shut_down and not (self._sent or self._unsent):
                        return
                    self._changed.wait()
                if self._failure:
                    return
                has_capacity = self._has_capacity
            self._add(self._upload(self._next_batch()) if has_capacity else {})

    def _next_batch(self) -> dict[Call, Sequence[Packed]]:
        batch: dict[Call, Sequence[Packed]] = {}
        size = pieces = 0
        while self._queue and len(batch) < _CALLS_A_REQUEST and size < _BYTES_A_REQUEST and pieces < _BLOBS_A_REQUEST:
            if pack := (call := self._queue.popleft())._pack:
                try:
                    batch[call] = pack()
                except Exception as error:
                    self._fail_unsent([call], error)
                    continue
                for part in batch[call]:
                    size += len(part.reference)
                    pieces += sum(piece.sha256 not in self._uses for piece in part.pieces)
        return batch

    def _upload(self, batch: dict[Call, Sequence[Packed]]) -> dict[Call, Sequence[Packed]]:
        """Returns the calls that can be sent. Only this thread releases blobs, so those in use stay meanwhile."""
        pieces = {piece.sha256: piece for parts in batch.values() for part in parts for piece in part.pieces}
        if new := [piece for digest, piece in pieces.items() if digest not in self._uses]:
            try:
                self._until_answered(partial(send_pieces, self._connection, new))
            except BatchctlError as error:
                self._fail_unsent([call for call, parts in batch.items() if any(one.pieces for one in parts)], error)
            else:
                self._to_hold += [piece.sha256 for piece in new]
        return batch

    def _add(self, batch: dict[Call, Sequence[Packed]]) -> None:
        request = pb.AddCallsRequest(job_id=self._job_id, first_index=self._next_index, held_blobs=self._to_hold)
        with self._changed:
            for call, (function, arguments) in batch.items():
                sizes = {piece.sha256: piece.size for piece in (*function.pieces, *arguments.pieces)}
                if not self._take_unsent(call):
                    self._to_release.update(sizes)
                    continue
                call.task_index, call._blobs, self._sent[self._next_index] = self._next_index, sizes, call
                self._next_index += 1
                request.calls.append(f"{function.reference} {arguments.reference}")
                if sizes:
                    self._uses.update(sizes.keys())
                    self._blob_bytes += sum(sizes.values())
            released = [self._to_release.pop() for _ in range(min(len(self._to_release), _MOST_RELEASED))]
            request.released_blobs.extend(digest for digest in released if digest not in self._uses)
            self._to_hold = []
        self._until_answered(lambda: self._connection.call(lambda stubs: stubs.executors.AddCalls, request))
        with self._changed:
            self._added = self._next_index
            self._changed.notify_all()

    def _until_answered(self, send: Callable[[], Coroutine[Any, Any, object]]) -> None:
        while not self._failure:
            try:
                run_blocking(send())
                return
            except Unavailable as error:
                run_blocking(self._connection.wait_to_retry(error, None))

    def _fail_unsent(self, calls: Iterable[Call], error: Exception) -> None:
        with self._changed:
            taken = list(filter(self._take_unsent, calls))
        for call in taken:
            call.set_exception(error)

    def _receive(self) -> None:
        request = pb.WatchCallsRequest(job_id=self._job_id)
        for reply in iterate_blocking(
            self._connection.stream(lambda stubs: stubs.executors.WatchCalls, request, follow=True)
        ):
            for status in reply.calls:
                self._on_status(status)
            with self._changed:
                request.first_index = next(iter(self._sent), self._next_index)
                self._changed.notify_all()

    def _on_status(self, status: pb.CallStatus) -> None:
        with self._changed:
            if not (call := self._sent.get(status.index)):
                return
            if status.state == job_pb2.TASK_STATE_RUNNING:
                if _is_waiting(call):
                    call.set_running_or_notify_cancel()
                return
        key, reference = next(iter(json.loads(status.result or "{}").items()), ("", ""))
        try:
            value = self._load(key, reference) if key else None
        except Exception as error:
            key, value = RAISED, error
        if key == NOT_INITIALIZED:
            self.fail(f"the initializer has failed, so the executor cannot be used: {value!r}", value)
        if not self._finish(call, [digest for digest, _ in pickles.blobs_in(reference)]):
            return
        if key == RETURNED:
            call.set_result(value)
        elif key == RAISED:
            call.set_exception(value)
        elif status.state == job_pb2.TASK_STATE_CANCELLED:
            _set_cancelled(call)
        else:
            call.set_exception(CallFailed(f"task {status.index} of job {self._job_id}: {status.failure.message}"))

    def _finish(self, call: Call, result_blobs: Iterable[str]) -> bool:
        """Whoever gets True has to settle its future."""
        with self._changed:
            self._to_release.update(call._blobs, result_blobs)
            for digest, size in call._blobs.items():
                self._uses[digest] -= 1
                if not self._uses[digest]:
                    del self._uses[digest]
                self._blob_bytes -= size
            return call.task_index is not None and self._sent.pop(call.task_index, None) is not None

    def _load(self, key: str, reference: str) -> Any:
        value = pickle.loads(pickles.unpack(reference, self._read_blob))
        return value if key == RETURNED else _exception_from(*value)

    def _read_blob(self, digest: str, _: int) -> list[bytes]:
        async def read() -> None:
            request = blob_service_pb2.ReadBlobRequest(sha256=digest)
            parts[:] = [part async for part in blobs.read(self._connection, request)]

        parts: list[bytes] = []
        self._until_answered(read)
        return parts


async def send_pieces(connection: Connection, pieces: Sequence[Piece]) -> None:
    def read(piece: Piece, offset: int) -> Iterable[bytes]:
        return blobs.in_pieces(piece.content(), offset)

    contents = [blobs.Content(piece.sha256, piece.size, partial(read, piece)) for piece in pieces]
    wanted = blob_service_pb2.FindMissingBlobsRequest(blobs={piece.sha256 for piece in pieces})
    await blobs.send(connection, wanted, lambda: contents)


def _is_waiting(call: Call) -> bool:
    return not (call.running() or call.done())


def _set_cancelled(call: Call) -> None:
    if Future.cancel(call):
        call.set_running_or_notify_cancel()  # Only this wakes `wait` and `as_completed`.
    else:
        call.set_exception(CancelledError("its task was cancelled while it ran"))


def _set_exception(call: Call, error: BaseException) -> None:
    try:
        call.set_exception(error)
    except InvalidStateError:  # It has just been cancelled.
        call.set_running_or_notify_cancel()


def _exception_from(text: str, whole: bytes | None, parts: bytes | None) -> BaseException:
    """Pickle calls an exception's class with its `args`, which many classes do not take, or take for something else."""
    error: BaseException | None = None
    with suppress(Exception):
        error = pickle.loads(whole or b"")
    with suppress(Exception):
        kind, arguments, attributes = pickle.loads(parts or b"")
        if type(error) is not kind:
            error = kind.__new__(kind, *arguments)
            vars(error).update(attributes)
        if error is not None:
            error.args = arguments
    if error is None:
        error = CallFailed(f"the call raised an exception that cannot be rebuilt here: {text.splitlines()[-1]}")
    cause = _RemoteTraceback(_FRAME_WITHOUT_SOURCE.sub(_with_source, text))  # type: ignore[arg-type]
    BaseException.__setattr__(error, "__cause__", cause)  # Its class may be frozen.
    return error


def _with_source(frame: re.Match[str]) -> str:
    """A worker cannot read the cells of a notebook, or a script on another machine."""
    line = linecache.getline(frame["file"], int(frame["line"])).strip() if frame["file"].endswith(".py") else ""
    return f"{frame[0]}    {line}\n" if line else frame[0]
