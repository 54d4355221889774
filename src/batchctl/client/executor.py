"""`Executor`, which runs Python functions on a pool of warm workers."""

import atexit
import concurrent.futures
import os
import sys
import time
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, ParamSpec, TypeVar, Unpack

from batchctl.client import log_warnings, pools, values
from batchctl.client.blocking import Client, JobHandle
from batchctl.client.futures import Call, Dispatcher, send_pieces
from batchctl.client.requests import executors, submission
from batchctl.client.wire.connection import Connection
from batchctl.client.wire.transports import run_blocking
from batchctl.functions import CODE_VARIABLE, SETUP_VARIABLE, pickles
from batchctl.functions.pickles import Packed
from batchctl.spec.options import Duration, Path, PoolOptions, Text
from batchctl.v1 import executor_service_pb2 as pb

P = ParamSpec("P")
T = TypeVar("T")

_LARGEST_INLINE_FUNCTION = 8 * 1024  # It is stored again with each call.
_INTERRUPTED = "the executor was interrupted, and has stopped its calls."
_WAIT_AFTER_INTERRUPT = 3.0  # for the pool to go. The server would remove it later anyway.
# The dispatchers to shut down at exit, each with the id of the process that runs its threads.
_OPEN: dict[Dispatcher, int] = {}


class Executor(concurrent.futures.Executor):
    """Runs each call as a task of one job, on a pool that lasts until the shutdown or the death of this process."""

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        client: Client | None = None,
        python: Path | None = None,
        client_timeout: Duration | None = None,
        name: str = "executor",
        labels: Mapping[str, Text] | None = None,
        timeout: Duration | None = None,
        retries: int | None = None,
        **options: Unpack[PoolOptions],
    ) -> None:
        """Starts up to `max_workers` workers, by default one for each CPU here, and does not wait for them.

        `options`, such as `gpus`, are those of each worker. `name`, `labels`, `timeout` and `retries` are the job's.
        """
        if max_workers is not None and max_workers <= 0:
            raise ValueError("max_workers must be greater than 0")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        submission.check_names(options, PoolOptions.__annotations__.keys() - {"run"})
        client = client or Client()
        connection = client._inner._connection
        pool = f"executor-{uuid.uuid4().hex[:12]}"
        job: Any = {"pool": pool, "name": name, "labels": labels, "timeout": timeout, "retries": retries}
        request = pb.CreateExecutorRequest(job=submission.prepare(None, job, is_local=False).request.spec)
        with values.converting("client_timeout"):
            request.client_timeout.FromMilliseconds(round(1000 * values.seconds(client_timeout or 0)))
        is_local = run_blocking(connection.is_local())
        pickled_setup = executors.worker_setup(initializer, tuple(initargs), is_local=is_local)
        setup = pickles.pack(pickled_setup, os.urandom(pickles.SALT_SIZE))
        command = executors.worker_command(os.fspath(python or ""))
        size = max_workers or os.cpu_count() or 1
        reply = run_blocking(_create(connection, request, command, size, setup, options))

        self.job: JobHandle = client.job(reply.job_id)
        self._max_workers = reply.size  # Dask reads this, to decide how many calls to keep under way.
        self._salt = os.urandom(pickles.SALT_SIZE)
        self._calls = Dispatcher(connection, reply.job_id, pool, reply.size, [piece.sha256 for piece in setup.pieces])
        _shut_down_at_exit(self._calls)
        weakref.finalize(self, self._calls.shut_down).atexit = False

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        _shut_down(self._calls, is_interrupted=kind is KeyboardInterrupt)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> "concurrent.futures.Future[T]":
        """Pickles the function and its arguments at once. If that fails, the future has the error."""
        try:
            parts = self._pack_function(fn), self._pack((args, kwargs))
        except Exception as error:
            return self._calls.submit(partial(_raise, error))
        return self._calls.submit(lambda: parts)

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """Each chunk is one task. With `buffersize`, only so many are submitted ahead of the results that were read."""
        if chunksize < 1 or (buffersize is not None and buffersize < 1):
            raise ValueError("chunksize and buffersize must be >= 1.")
        deadline = None if timeout is None else time.monotonic() + timeout
        function = self._pack_function(fn)
        arguments = zip(*iterables, strict=False)
        chunks = iter(lambda: list(islice(arguments, chunksize)), [])

        def pack(chunk: list[tuple[Any, ...]]) -> Sequence[Packed]:
            return function, self._pack(chunk)

        # A chunk is pickled only when it is sent, as all the pickles together may not fit in memory.
        unsubmitted = (self._calls.submit(partial(pack, chunk)) for chunk in chunks)
        submitted = deque(islice(unsubmitted, buffersize))
        return _results(self._calls, submitted, unsubmitted, deadline)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Removes the pool once the calls have ended. A KeyboardInterrupt while it waits stops them."""
        self._calls.shut_down()
        if cancel_futures:
            self._calls.cancel()
        if wait:
            _shut_down(self._calls, is_interrupted=False)

    def _pack_function(self, function: object) -> Packed:
        return pickles.pack(pickles.dumps(function), self._salt, _LARGEST_INLINE_FUNCTION)

    def _pack(self, value: object) -> Packed:
        return pickles.pack(pickles.dumps(value), self._salt)


async def _create(
    connection: Connection,
    request: pb.CreateExecutorRequest,
    command: str,
    size: int,
    setup: Packed,
    options: PoolOptions,
) -> pb.CreateExecutorResponse:
    if setup.pieces:
        await send_pieces(connection, setup.pieces)
    request.pool.CopyFrom(await pools.prepare(connection, request.job.pool, command, size, options))
    # Secrets are never shown, and the initializer's arguments may hold some.
    request.pool.spec.worker.secrets.update({CODE_VARIABLE: executors.worker_code(), SETUP_VARIABLE: setup.reference})
    reply = await connection.call(lambda stubs: stubs.executors.CreateExecutor, request)
    log_warnings(reply.warnings)
    return reply


def _results(
    calls: Dispatcher, submitted: deque[Call], unsubmitted: Iterator[Call], deadline: float | None
) -> Iterator[Any]:
    try:
        while submitted:
            chunk = submitted[0].result(None if deadline is None else deadline - time.monotonic())
            submitted.popleft()
            submitted.extend(islice(unsubmitted, 1))
            chunk.reverse()
            while chunk:
                yield chunk.pop()  # It keeps no reference to a result that it has given out.
    finally:
        calls.cancel(submitted)


def _raise(error: Exception) -> Sequence[Packed]:
    raise error


def _shut_down(calls: Dispatcher, *, is_interrupted: bool) -> None:
    """Waits for the calls to end. Ctrl-C stops them, as it would reach the workers of a ProcessPoolExecutor."""
    calls.shut_down()
    try:
        if is_interrupted:
            calls.fail(_INTERRUPTED)
        calls.wait()
    except KeyboardInterrupt:
        calls.fail(_INTERRUPTED)
        calls.ended.wait(_WAIT_AFTER_INTERRUPT)
        raise


def _shut_down_at_exit(calls: Dispatcher) -> None:
    for earlier in list(_OPEN):
        if earlier.ended.is_set():
            _OPEN.pop(earlier, None)
    _OPEN[calls] = os.getpid()


@atexit.register
def _shut_down_all() -> None:
    for calls, pid in list(_OPEN.items()):
        if pid == os.getpid():
            _shut_down(calls, is_interrupted=isinstance(getattr(sys, "last_value", None), KeyboardInterrupt))
