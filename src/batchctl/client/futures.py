"""Sends an executor's calls to the server, and completes their futures with the results.

The sender thread takes calls from a queue and sends them in batches, so all calls that are submitted during one request
share the next. The receiver thread follows the stream of their states, which also tells the server that the client is
alive. A large argument or result travels as blobs, which the server keeps until this client releases them.
"""

import json
import linecache
import pickle
import re
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError
from concurrent.futures.process import BrokenProcessPool, _RemoteTraceback
from contextlib import contextmanager, suppress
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

# Limits on the unfinished calls that the server has. Too low makes workers wait, and too high uses up the blob quota.
_MAX_SENT_CALLS = 8192
_MAX_SENT_BLOB_BYTES = 512 * 1024 * 1024  # It may be passed if a worker would otherwise be idle.
# Limits on one request
_BATCH_CALLS = 500
_BATCH_BYTES = 512 * 1024
_BATCH_BLOBS = 32
_BATCH_RELEASES = 4000

_SERVER_TIMEOUT = 5.0  # for a cancel, and for the removal of the pool
_LOG_TAIL = 2000
_QUIET_WAIT = 5.0  # for a first worker, before the user is told why there is none
_FRAME_WITHOUT_SOURCE = re.compile(r'^  File "(?P<file>.+)", line (?P<line>\d+), in .+\n(?!    )', re.MULTILINE)

# Returns a call's function and its arguments, pickled.
Pack = Callable[[], Sequence[Packed]]
_Batch = dict["Call", Sequence[Packed]]


class Call(Future[Any]):
    """The future of one call. `task_index` is its index in the executor's job, once it has been sent."""

    def __init__(self, dispatcher: "Dispatcher", pack: Pack) -> None:
        super().__init__()
        self.task_index: int | None = None
        self._dispatcher = dispatcher
        self._pack: Pack | None = pack  # None once the call is sent, or never will be
        self._blobs: dict[str, int] = {}  # the size of each blob that it needs, by hash

    def cancel(self) -> bool:
        """If the call has been sent, this asks the server whether it has started."""
        self._dispatcher.cancel([self])
        return self.cancelled()


class _Blobs:
    """Counts the sent calls that need each blob, and collects those that the next request is to hold or release."""

    def __init__(self, held: Iterable[str]) -> None:
        self.uses: Counter[str] = Counter()
        self.bytes_in_use = 0
        self.to_hold = list(held)
        self.to_release: set[str] = set()

    def add_use(self, sizes: dict[str, int]) -> None:
        for digest, size in sizes.items():
            self.uses[digest] += 1
            self.bytes_in_use += size

    def end_use(self, sizes: dict[str, int]) -> None:
        for digest, size in sizes.items():
            self.to_release.add(digest)
            self.bytes_in_use -= size
            self.uses[digest] -= 1
            if not self.uses[digest]:
                del self.uses[digest]

    def move_changes_to(self, request: pb.AddCallsRequest) -> None:
        request.held_blobs.extend(self.to_hold)
        self.to_hold = []
        for _ in range(min(len(self.to_release), _BATCH_RELEASES)):
            digest = self.to_release.pop()
            if digest not in self.uses:
                request.released_blobs.append(digest)


class Dispatcher:
    """Runs the calls of one executor. It starts its threads at once, and removes the executor's pool at the end."""

    def __init__(self, connection: Connection, job_id: int, pool: str, workers: int, held: Iterable[str]) -> None:
        """`held` are blobs that must last as long as the pool."""
        self.ended = threading.Event()  # set when the pool is gone and every future is done
        self._connection = connection
        self._job_id = job_id
        self._pool = pool
        self._workers = workers
        # It guards all that follows. Its lock is reentrant, as the garbage collector may call `shut_down`.
        self._changed = threading.Condition()
        self._unsent: dict[Call, None] = {}  # an ordered set
        self._queue: deque[Call] = deque()  # the unsent calls that the sender has yet to take, and some cancelled ones
        self._sent: dict[int, Call] = {}  # the unfinished calls that were sent, by index and in order
        self._next_index = 0
        self._confirmed_count = 0  # how many calls the server has. It trails `_next_index` during a request.
        self._blobs = _Blobs(held)
        self._is_shut_down = False
        self._failure: tuple[str, BaseException | None] | None = None  # the message and the cause, once it is broken
        self._sender = threading.Thread(target=self._run_sender, name=f"{pool} sender", daemon=True)
        self._receiver = threading.Thread(target=self._run_receiver, name=f"{pool} receiver", daemon=True)
        self._receiver.start()
        self._sender.start()
        threading.Thread(target=self._warn_if_queued, name=f"{pool} warning", daemon=True).start()

    def submit(self, pack: Pack) -> Call:
        call = Call(self, pack)
        with self._changed:
            if self._is_shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if self._failure:
                raise _broken_pool(*self._failure)
            self._unsent[call] = None
            self._queue.append(call)
            self._changed.notify_all()
        return call

    def cancel(self, calls: Iterable[Call] | None = None) -> None:
        """Cancels those of the calls that have not started. Default: all calls."""
        with self._changed:
            calls = [*self._sent.values(), *self._unsent] if calls is None else list(calls)
            unsent = [call for call in calls if self._take_unsent(call)]
            sent = {call.task_index: call for call in calls if call.task_index is not None and _is_waiting(call)}
            self._changed.notify_all()
        cancelled = self._cancel_on_server(list(sent)) if sent else ()
        for call in unsent:
            _set_cancelled(call)
        for index in cancelled:
            Future.cancel(sent[index])  # The stream reports it too, and the receiver then wakes those who wait.

    def shut_down(self) -> None:
        """Refuses new calls. Those that were submitted go on."""
        with self._changed:
            self._is_shut_down = True
            self._changed.notify_all()

    def wait(self) -> None:
        """Waits for the end, except in a future's callback, which runs in one of the threads that it would wait for."""
        if threading.current_thread() not in (self._sender, self._receiver):
            self.ended.wait()

    def fail(self, message: str, cause: BaseException | None = None) -> None:
        """Fails every unfinished call. The sender then removes the pool."""
        with self._changed:
            self._failure = self._failure or (message, cause)
            unfinished = [*self._sent.values(), *filter(self._take_unsent, list(self._unsent))]
            self._sent.clear()
            self._changed.notify_all()
        for call in unfinished:
            _set_exception(call, _broken_pool(*self._failure))

    # The sender thread

    def _run_sender(self) -> None:
        with self._failing_on_error():
            while self._wait_for_work():
                batch = self._next_batch() if self._has_capacity() else {}
                self._upload_blobs(batch)
                self._send(batch)
        self._delete_pool()

    def _wait_for_work(self) -> bool:
        """Returns False once there will never be anything more to send."""
        with self._changed:
            while not self._failure:
                if (self._queue and self._has_capacity()) or self._blobs.to_release or self._blobs.to_hold:
                    return True
                if self._is_shut_down and not (self._sent or self._unsent):
                    break
                self._changed.wait()
        return False

    def _has_capacity(self) -> bool:
        with self._changed:
            is_within_bytes = self._blobs.bytes_in_use < _MAX_SENT_BLOB_BYTES or len(self._sent) <= self._workers
            return is_within_bytes and len(self._sent) + _BATCH_CALLS <= _MAX_SENT_CALLS

    def _next_batch(self) -> _Batch:
        batch: _Batch = {}
        size = new_blobs = 0
        while self._queue and len(batch) < _BATCH_CALLS and size < _BATCH_BYTES and new_blobs < _BATCH_BLOBS:
            call = self._queue.popleft()
            pack = call._pack
            if pack is None:  # It was cancelled.
                continue
            try:
                batch[call] = pack()
            except Exception as error:
                self._fail_unsent([call], error)
                continue
            for part in batch[call]:
                size += len(part.reference)
                new_blobs += sum(piece.sha256 not in self._blobs.uses for piece in part.pieces)
        return batch

    def _upload_blobs(self, batch: _Batch) -> None:
        """Only this thread releases blobs, so the server keeps those that are in use meanwhile."""
        pieces = {piece.sha256: piece for parts in batch.values() for part in parts for piece in part.pieces}
        new = [piece for digest, piece in pieces.items() if digest not in self._blobs.uses]
        if not new:
            return
        try:
            self._until_answered(lambda: send_pieces(self._connection, new))
        except BatchctlError as error:
            self._fail_unsent([call for call, parts in batch.items() if any(part.pieces for part in parts)], error)
        else:
            self._blobs.to_hold += [piece.sha256 for piece in new]

    def _send(self, batch: _Batch) -> None:
        request = pb.AddCallsRequest(job_id=self._job_id, first_index=self._next_index)
        with self._changed:
            for call, (function, arguments) in batch.items():
                sizes = {piece.sha256: piece.size for piece in (*function.pieces, *arguments.pieces)}
                if not self._take_unsent(call):  # It was cancelled, or has failed, since it was packed.
                    self._blobs.to_release.update(sizes)
                    continue
                call.task_index = self._next_index
                call._blobs = sizes
                self._sent[self._next_index] = call
                self._next_index += 1
                self._blobs.add_use(sizes)
                request.calls.append(f"{function.reference} {arguments.reference}")
            self._blobs.move_changes_to(request)
        self._until_answered(lambda: self._connection.call(lambda stubs: stubs.executors.AddCalls, request))
        with self._changed:
            self._confirmed_count = self._next_index
            self._changed.notify_all()

    def _delete_pool(self) -> None:
        """Keeps trying, as the stream would keep the pool alive. The user waits for that only a few seconds."""
        request = pb.DeleteExecutorRequest(job_id=self._job_id)
        stop_waiting_at = time.monotonic() + _SERVER_TIMEOUT
        with suppress(BatchctlError):
            while True:
                try:
                    run_blocking(
                        self._connection.call_once(lambda stubs: stubs.executors.DeleteExecutor, request, None)
                    )
                    break
                except Unavailable as error:
                    if time.monotonic() > stop_waiting_at:
                        self.ended.set()
                    run_blocking(self._connection.wait_to_retry(error, None))
            self._receiver.join()
        self.ended.set()

    # The receiver thread

    def _run_receiver(self) -> None:
        request = pb.WatchCallsRequest(job_id=self._job_id)
        with self._failing_on_error():
            stream = self._connection.stream(lambda stubs: stubs.executors.WatchCalls, request, follow=True)
            for reply in iterate_blocking(stream):
                for status in reply.calls:
                    self._on_status(status)
                with self._changed:
                    request.first_index = next(iter(self._sent), self._next_index)  # where a broken stream resumes
                    self._changed.notify_all()

    def _on_status(self, status: pb.CallStatus) -> None:
        with self._changed:
            call = self._sent.get(status.index)
            if call is None:
                return
            if status.state == job_pb2.TASK_STATE_RUNNING:
                if _is_waiting(call):
                    call.set_running_or_notify_cancel()
                return
        # A result has one key, which says how the call ended. A task that was killed or cancelled has no result.
        outcome, reference = next(iter(json.loads(status.result or "{}").items()), ("", ""))
        try:
            value = self._unpickle(outcome, reference) if outcome else None
        except Exception as error:
            outcome, value = RAISED, error
        if outcome == NOT_INITIALIZED:
            self.fail(f"the initializer has failed, so the executor cannot be used: {value!r}", value)
        with self._changed:
            self._blobs.end_use(call._blobs)
            self._blobs.to_release.update(digest for digest, _ in pickles.blobs_in(reference))
            if not self._sent.pop(status.index, None):  # `fail` has completed its future meanwhile.
                return
        if outcome == RETURNED:
            call.set_result(value)
        elif outcome == RAISED:
            call.set_exception(value)
        elif status.state == job_pb2.TASK_STATE_CANCELLED:
            _set_cancelled(call)
        else:
            call.set_exception(CallFailed(f"task {status.index} of job {self._job_id}: {status.failure.message}"))

    def _unpickle(self, outcome: str, reference: str) -> Any:
        value = pickle.loads(pickles.unpack(reference, self._read_blob))
        return value if outcome == RETURNED else _exception_from(*value)

    def _read_blob(self, digest: str, _: int) -> list[bytes]:
        async def read() -> None:
            request = blob_service_pb2.ReadBlobRequest(sha256=digest)
            parts[:] = [part async for part in blobs.read(self._connection, request)]

        parts: list[bytes] = []
        self._until_answered(read)
        return parts

    # Cancels, failures and outages

    def _take_unsent(self, call: Call) -> bool:
        """Removes the call from the unsent ones. The one caller that gets True must send it, or complete its future."""
        call._pack = None
        is_unsent = call in self._unsent
        self._unsent.pop(call, None)
        return is_unsent

    def _cancel_on_server(self, indexes: list[int]) -> Sequence[int]:
        """Returns the indexes that the server has cancelled."""
        with self._changed:
            self._changed.wait_for(lambda: max(indexes) < self._confirmed_count or self._failure, _SERVER_TIMEOUT)
        request = pb.CancelCallsRequest(job_id=self._job_id, indexes=indexes)
        try:
            asking = self._connection.call_once(lambda stubs: stubs.executors.CancelCalls, request, _SERVER_TIMEOUT)
            return run_blocking(asking).cancelled_indexes
        except BatchctlError:  # If it has taken effect after all, the stream will say so.
            return ()

    def _fail_unsent(self, calls: Iterable[Call], error: Exception) -> None:
        with self._changed:
            taken = list(filter(self._take_unsent, calls))
        for call in taken:
            call.set_exception(error)

    def _until_answered(self, send: Callable[[], Coroutine[Any, Any, object]]) -> None:
        """Repeats a request through any outage of the server, unless the executor fails meanwhile."""
        while not self._failure:
            try:
                run_blocking(send())
                return
            except Unavailable as error:
                run_blocking(self._connection.wait_to_retry(error, None))

    @contextmanager
    def _failing_on_error(self) -> Iterator[None]:
        """An error in one of the threads fails the executor, unless that has finished its work."""
        try:
            yield
        except BaseException as error:
            has_finished = self._is_shut_down and not (self._sent or self._unsent)
            if not (self._failure or has_finished):
                self.fail(self._explain(error), cause=None if isinstance(error, BatchctlError) else error)

    def _explain(self, error: BaseException) -> str:
        """If the server has given up on workers that cannot start, their log says why."""
        if isinstance(error, InvalidRequest):
            with suppress(BatchctlError):
                pool = AsyncPoolHandle(self._connection, self._pool)
                failure = run_blocking(pool.get()).failure.message
                if failure and (log := b"".join(iterate_blocking(pool.logs()))):
                    output = log[-_LOG_TAIL:].decode(errors="replace").strip()
                    return f"the executor's workers cannot start: {output}\n({failure})"
        return str(error) or repr(error)

    def _warn_if_queued(self) -> None:
        """Says why no worker starts, as when another executor of the same program has all the CPUs."""
        if self.ended.wait(_QUIET_WAIT):
            return
        with suppress(BatchctlError):
            pool = run_blocking(AsyncPoolHandle(self._connection, self._pool).get())
            if pool.wait_reason.message and not pool.workers:
                logger.warning("the executor of job %d has no worker yet: %s", self._job_id, pool.wait_reason.message)


async def send_pieces(connection: Connection, pieces: Sequence[Piece]) -> None:
    def read(piece: Piece, offset: int) -> Iterable[bytes]:
        return blobs.in_pieces(piece.content(), offset)

    contents = [blobs.Content(piece.sha256, piece.size, partial(read, piece)) for piece in pieces]
    wanted = blob_service_pb2.FindMissingBlobsRequest(blobs={piece.sha256 for piece in pieces})
    await blobs.send(connection, wanted, lambda: contents)


def _broken_pool(message: str, cause: BaseException | None) -> BrokenProcessPool:
    error = BrokenProcessPool(message)
    error.__cause__ = cause
    return error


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
    """Rebuilds the exception that a call raised, with the `text` of its traceback as the cause.

    Unpickling it `whole` calls its class with its `args`, which many classes do not take, or take for something else.
    So the worker also sends its `parts`: the class, the arguments and the attributes.
    """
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
    """Adds the source line to a frame of a traceback. The worker may lack the file, as with a notebook's cell."""
    line = linecache.getline(frame["file"], int(frame["line"])).strip() if frame["file"].endswith(".py") else ""
    return f"{frame[0]}    {line}\n" if line else frame[0]
