"""The blocking SDK. Each method runs the asyncio method of the same name, and has its signature and docstring."""

import functools
import os
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from batchctl.client.asynchronous import AsyncClient
from batchctl.client.calls import NamedHandle
from batchctl.client.jobs import AsyncJobHandle
from batchctl.client.pipelines import AsyncPipelineHandle
from batchctl.client.pools import AsyncPoolHandle
from batchctl.client.processes import AsyncProcess
from batchctl.client.schedules import AsyncScheduleHandle
from batchctl.client.services import AsyncServiceHandle
from batchctl.client.wire.connection import DEFAULT_TIMEOUT
from batchctl.client.wire.endpoint import Tls
from batchctl.client.wire.transports import BlockingTransport, iterate_blocking, run_blocking
from batchctl.spec.options import Duration

P = ParamSpec("P")
T = TypeVar("T")
_Named = TypeVar("_Named", bound=NamedHandle)


def _call(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate[Any, P], T]:
    """The blocking form of a coroutine method."""
    return _adapted(method, run_blocking)


def _stream(
    method: Callable[Concatenate[Any, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate[Any, P], Generator[T, None, None]]:
    """The blocking form of a method that yields."""
    return _adapted(method, iterate_blocking)


def _new(
    handle: Callable[[Any], T], method: Callable[Concatenate[Any, P], Coroutine[Any, Any, Any]]
) -> Callable[Concatenate[Any, P], T]:
    """The blocking form of a coroutine method that returns a handle, which `handle` wraps."""
    return _adapted(method, lambda coroutine: handle(run_blocking(coroutine)))


def _job_handle(inner: AsyncJobHandle) -> "JobHandle":
    return JobHandle(inner)


def _adapted(
    method: Callable[Concatenate[Any, P], Any], finish: Callable[[Any], T]
) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(method, assigned=("__name__", "__doc__"))
    def blocking(self: Any, /, *arguments: P.args, **options: P.kwargs) -> T:
        return finish(method(self._inner, *arguments, **options))

    return blocking


class _BlockingAsyncClient(AsyncClient):
    _transport = BlockingTransport()


class _Handle(Generic[T]):
    def __init__(self, inner: T, /) -> None:
        self._inner = inner

    def __repr__(self) -> str:
        return repr(self._inner)


class _NamedHandle(_Handle[_Named]):
    @property
    def name(self) -> str:
        return self._inner.name


class Process(_Handle[AsyncProcess]):
    """A process in a task. Read its output or wait for it, or it stalls. Closing it early ends the process."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    output = _stream(AsyncProcess.output)
    read = _call(AsyncProcess.read)
    wait = _call(AsyncProcess.wait)
    signal = _call(AsyncProcess.signal)
    resize = _call(AsyncProcess.resize)
    close = _call(AsyncProcess.close)


class JobHandle(_Handle[AsyncJobHandle]):
    """One job on one server. It holds nothing but the id, so every answer is fresh."""

    @property
    def id(self) -> int:
        return self._inner.id

    get = _call(AsyncJobHandle.get)
    wait = _call(AsyncJobHandle.wait)
    logs = _stream(AsyncJobHandle.logs)
    artifacts = _stream(AsyncJobHandle.artifacts)
    read_artifact = _stream(AsyncJobHandle.read_artifact)
    download = _call(AsyncJobHandle.download)
    download_outputs = _call(AsyncJobHandle.download_outputs)
    tasks = _stream(AsyncJobHandle.tasks)
    attempts = _stream(AsyncJobHandle.attempts)
    results = _call(AsyncJobHandle.results)
    failures = _call(AsyncJobHandle.failures)
    usage = _call(AsyncJobHandle.usage)
    events = _stream(AsyncJobHandle.events)
    cancel = _call(AsyncJobHandle.cancel)
    hold = _call(AsyncJobHandle.hold)
    release = _call(AsyncJobHandle.release)
    update = _call(AsyncJobHandle.update)
    signal = _call(AsyncJobHandle.signal)
    requeue = _call(AsyncJobHandle.requeue)
    exec = _new(Process, AsyncJobHandle.exec)
    attach = _new(Process, AsyncJobHandle.attach)
    retry = _new(_job_handle, AsyncJobHandle.retry)
    delete = _call(AsyncJobHandle.delete)


class PipelineHandle(_Handle[AsyncPipelineHandle]):
    """One pipeline on one server. It holds nothing but the id of one of its jobs, so every answer is fresh."""

    get = _call(AsyncPipelineHandle.get)
    job_id = _call(AsyncPipelineHandle.job_id)
    wait = _call(AsyncPipelineHandle.wait)
    cancel = _call(AsyncPipelineHandle.cancel)
    retry = _call(AsyncPipelineHandle.retry)


class PoolHandle(_NamedHandle[AsyncPoolHandle]):
    """One pool on one server. It holds nothing but the name, so every answer is fresh."""

    get = _call(AsyncPoolHandle.get)
    resize = _call(AsyncPoolHandle.resize)
    logs = _stream(AsyncPoolHandle.logs)
    delete = _call(AsyncPoolHandle.delete)


class ScheduleHandle(_NamedHandle[AsyncScheduleHandle]):
    """One schedule on one server. It holds nothing but the name, so every answer is fresh."""

    get = _call(AsyncScheduleHandle.get)
    update = _call(AsyncScheduleHandle.update)
    pause = _call(AsyncScheduleHandle.pause)
    resume = _call(AsyncScheduleHandle.resume)
    trigger = _call(AsyncScheduleHandle.trigger)
    delete = _call(AsyncScheduleHandle.delete)


class ServiceHandle(_NamedHandle[AsyncServiceHandle]):
    """One service on one server. It holds nothing but the name, so every answer is fresh."""

    get = _call(AsyncServiceHandle.get)
    wait = _call(AsyncServiceHandle.wait)
    update = _call(AsyncServiceHandle.update)
    restart = _call(AsyncServiceHandle.restart)
    scale = _call(AsyncServiceHandle.scale)
    logs = _stream(AsyncServiceHandle.logs)
    exec = _new(Process, AsyncServiceHandle.exec)
    delete = _call(AsyncServiceHandle.delete)


class Client:
    """A client of one server. Threads may share it."""

    def __init__(
        self,
        address: str | None = None,
        *,
        home: str | os.PathLike[str] | None = None,
        token: str | None = None,
        tls: Tls | bool | None = None,
        timeout: Duration = DEFAULT_TIMEOUT,
        start_server: bool = True,
    ) -> None:
        """Connects on first use: to `address`, `home`, $BATCHCTL_SERVER or $BATCHCTL_HOME, in that order.

        `token` and `tls` stand in for $BATCHCTL_TOKEN and the variables of TLS. `timeout` is the deadline of each
        call. With `start_server`, a home that has no server gets one.
        """
        self._inner = _BlockingAsyncClient(
            address, home=home, token=token, tls=tls, timeout=timeout, start_server=start_server
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    close = _call(AsyncClient.close)
    job = _adapted(AsyncClient.job, JobHandle)
    pipeline = _adapted(AsyncClient.pipeline, PipelineHandle)
    pool = _adapted(AsyncClient.pool, PoolHandle)
    schedule = _adapted(AsyncClient.schedule, ScheduleHandle)
    service = _adapted(AsyncClient.service, ServiceHandle)
    submit = _new(JobHandle, AsyncClient.submit)
    submit_pipeline = _new(PipelineHandle, AsyncClient.submit_pipeline)
    create_pool = _new(PoolHandle, AsyncClient.create_pool)
    pools = _call(AsyncClient.pools)
    create_service = _new(ServiceHandle, AsyncClient.create_service)
    services = _call(AsyncClient.services)
    create_schedule = _new(ScheduleHandle, AsyncClient.create_schedule)
    schedules = _call(AsyncClient.schedules)
    preview_schedule = _call(AsyncClient.preview_schedule)
    limits = _call(AsyncClient.limits)
    set_limit = _call(AsyncClient.set_limit)
    delete_limit = _call(AsyncClient.delete_limit)
    create_notifier = _call(AsyncClient.create_notifier)
    notifiers = _call(AsyncClient.notifiers)
    test_notifier = _call(AsyncClient.test_notifier)
    delete_notifier = _call(AsyncClient.delete_notifier)
    usage = _call(AsyncClient.usage)
    top = _call(AsyncClient.top)
    jobs = _stream(AsyncClient.jobs)
    events = _stream(AsyncClient.events)
