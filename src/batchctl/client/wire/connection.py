"""Makes calls to one server: the shared channel, deadlines, retries, and the exception for each status."""

from __future__ import annotations

import os
import re
import threading
import time
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import grpc

from batchctl.client import logger
from batchctl.client.errors import (
    BatchctlError,
    DeadlineExceeded,
    Denied,
    InvalidRequest,
    LimitReached,
    NotFound,
    NothingToDo,
    Retriable,
    Unavailable,
    Unreachable,
)
from batchctl.client.wire import autostart
from batchctl.client.wire.endpoint import CHANNEL_OPTIONS, Endpoint
from batchctl.client.wire.transports import Transport
from batchctl.errors import ERROR_DOMAIN
from batchctl.home import socket_path
from batchctl.v1.admin_service_pb2 import GetServerRequest

if TYPE_CHECKING:
    from batchctl.v1.admin_service_pb2_grpc import AdminServiceStub
    from batchctl.v1.artifact_service_pb2_grpc import ArtifactServiceStub
    from batchctl.v1.blob_service_pb2_grpc import BlobServiceStub
    from batchctl.v1.exec_group_service_pb2_grpc import ExecGroupServiceStub
    from batchctl.v1.exec_service_pb2_grpc import ExecServiceStub
    from batchctl.v1.executor_service_pb2_grpc import ExecutorServiceStub
    from batchctl.v1.job_service_pb2_grpc import JobServiceStub
    from batchctl.v1.limit_service_pb2_grpc import LimitServiceStub
    from batchctl.v1.node_service_pb2_grpc import NodeServiceStub
    from batchctl.v1.notifier_service_pb2_grpc import NotifierServiceStub
    from batchctl.v1.pipeline_service_pb2_grpc import PipelineServiceStub
    from batchctl.v1.pool_service_pb2_grpc import PoolServiceStub
    from batchctl.v1.result_service_pb2_grpc import ResultServiceStub
    from batchctl.v1.schedule_service_pb2_grpc import ScheduleServiceStub
    from batchctl.v1.service_service_pb2_grpc import ServiceServiceStub
    from batchctl.v1.token_service_pb2_grpc import TokenServiceStub
    from batchctl.v1.usage_service_pb2_grpc import UsageServiceStub

Request = TypeVar("Request")
Reply = TypeVar("Reply")
_ERRORS: dict[grpc.StatusCode, type[BatchctlError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidRequest,
    grpc.StatusCode.ALREADY_EXISTS: InvalidRequest,
    grpc.StatusCode.FAILED_PRECONDITION: InvalidRequest,
    grpc.StatusCode.RESOURCE_EXHAUSTED: LimitReached,
    grpc.StatusCode.NOT_FOUND: NotFound,
    grpc.StatusCode.OUT_OF_RANGE: NotFound,
    grpc.StatusCode.UNAUTHENTICATED: Denied,
    grpc.StatusCode.PERMISSION_DENIED: Denied,
}


class Channel:
    """A stub is made on first use, from its annotation here, since loading them all would slow every command."""

    jobs: JobServiceStub
    execs: ExecServiceStub
    exec_groups: ExecGroupServiceStub
    artifacts: ArtifactServiceStub
    blobs: BlobServiceStub
    pools: PoolServiceStub
    executors: ExecutorServiceStub
    schedules: ScheduleServiceStub
    services: ServiceServiceStub
    pipelines: PipelineServiceStub
    nodes: NodeServiceStub
    usage: UsageServiceStub
    results: ResultServiceStub
    limits: LimitServiceStub
    notifiers: NotifierServiceStub
    admin: AdminServiceStub
    tokens: TokenServiceStub

    def __init__(self, endpoint: Endpoint, transport: Transport) -> None:
        home_fd = _open_home(endpoint) if endpoint.is_local else None
        self._close_home = weakref.finalize(self, _close_home, home_fd)  # Also for a client that nobody closes.
        self._transport = transport
        # With TLS the certificate names the server, and that name must stay.
        self.address = (not endpoint.credentials and endpoint.verified_address()) or endpoint.address
        target = str(self.address) if home_fd is None else f"unix:{socket_path(home_fd)}"
        self._channel = transport.open(target, CHANNEL_OPTIONS, endpoint.credentials)
        self.users = 0

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if not (stub := Channel.__annotations__.get(name)):
                raise AttributeError(name)
            module = "_".join(re.findall("[A-Z][a-z]+", stub.removesuffix("Stub"))).lower()
            setattr(self, name, getattr(import_module(f"batchctl.v1.{module}_pb2_grpc"), stub)(self._channel))
            return getattr(self, name)

    async def close(self) -> None:
        await self._transport.finish(self._channel.close())
        self._close_home()


class Channels:
    def __init__(self, endpoint: Endpoint, transport: Transport) -> None:
        self._endpoint = endpoint
        self._transport = transport
        self._lock = threading.RLock()  # The garbage collector may end a forgotten stream while it is held.
        self._current: Channel | None = None
        self._retired: set[Channel] = set()  # Calls are still under way on them.
        self._is_closed = False

    @property
    def needs_server(self) -> bool:
        """Whether the next call has to open a new channel."""
        return self._current is None and not self._is_closed

    @asynccontextmanager
    async def use(self) -> AsyncIterator[Channel]:
        with self._lock:
            if self._is_closed:
                raise BatchctlError("the client is closed. Use its jobs inside its `with` block, or make another.")
            channel = self._current = self._current or Channel(self._endpoint, self._transport)
            channel.users += 1
        try:
            yield channel
        finally:
            with self._lock:
                channel.users -= 1
                is_unused = channel is not self._current and not channel.users
                if is_unused:
                    self._retired.discard(channel)
            if is_unused:
                await channel.close()

    def retire(self, channel: Channel) -> None:
        """Later calls get a new channel, which has no back-off to wait out. The last user closes this one."""
        with self._lock:
            if self._current is channel:
                self._current = None
                self._retired.add(channel)

    async def close(self) -> None:
        with self._lock:
            channels = [self._current, *self._retired]
            self._current, self._is_closed = None, True
        for channel in filter(None, channels):
            await channel.close()


def _open_home(endpoint: Endpoint) -> int:
    try:
        return endpoint.home.open()
    except OSError as error:
        raise Unavailable(f"cannot reach {endpoint}: {error.strerror}. Start it with `batchctl serve`.") from None


def _close_home(home_fd: int | None) -> None:
    if home_fd is not None:
        os.close(home_fd)


Unary: TypeAlias = Callable[[Channel], "grpc.UnaryUnaryMultiCallable[Request, Reply]"]
Upload: TypeAlias = Callable[[Channel], "grpc.StreamUnaryMultiCallable[Request, Reply]"]
Stream: TypeAlias = Callable[[Channel], "grpc.UnaryStreamMultiCallable[Request, Reply]"]

DEFAULT_TIMEOUT = 60.0
_RETRY_DELAY = 0.1
# How long to retry a server that has never answered (its address may be wrong), or that sends an error itself.
_SHORT_RETRY_TIME = 5.0
_SECONDS_PER_UPLOADED_MESSAGE = 2.0


class Connection:
    def __init__(self, endpoint: Endpoint, transport: Transport, timeout: float, start_server: bool) -> None:
        self.endpoint = endpoint
        self.transport = transport
        self.timeout = timeout
        self.starts_server = start_server and endpoint.is_local
        self.on_upload: Callable[[Any], None] | None = None  # takes a `client.blobs.Progress`
        self._channels = Channels(endpoint, transport)
        self._has_been_answered = False
        self._sends_environment = False  # over TCP
        self._has_warned = False

    async def close(self) -> None:
        await self._channels.close()

    async def is_local(self) -> bool:
        """Whether jobs run on this machine as our OS user, and so get our directory and environment."""
        if self.endpoint.may_run_jobs_as_us and not self._sends_environment:
            if not self.endpoint.verified_address():
                await self.connect()  # It may be just starting.
            self._sends_environment = bool(self.endpoint.verified_address())
        return self.endpoint.is_local or self._sends_environment

    async def call(self, method: Unary[Request, Reply], request: Request) -> Reply:
        """Makes a short call that is safe to repeat, starting the home's server if need be."""
        reply: Reply = await self._repeat(method, lambda: request, self.timeout)
        return reply

    async def upload(self, method: Upload[Request, Reply], requests: Sequence[Request]) -> Reply:
        """`call` for a stream of requests."""
        deadline = self.timeout + len(requests) * _SECONDS_PER_UPLOADED_MESSAGE
        reply: Reply = await self._repeat(method, lambda: iter(requests), deadline)
        return reply

    async def call_once(self, method: Unary[Request, Reply], request: Request, deadline: float | None) -> Reply:
        """Makes a call that is not repeated, and starts no server."""
        reply: Reply = await self._send(method, request, deadline)
        return reply

    async def send_once(self, method: Upload[Request, Reply], requests: object) -> Reply:
        """`call_once` for a stream of requests, from the transport's `requests_from`, that may take any time."""
        reply: Reply = await self._send(method, requests, deadline=None)
        return reply

    async def connect(self) -> None:
        """Starts or reaches the server, before a call that is not retried."""
        if self.starts_server or not self._has_been_answered:
            await self.call(lambda stubs: stubs.admin.GetServer, GetServerRequest())

    async def stream(
        self, method: Stream[Request, Reply], request: Request, *, follow: bool
    ) -> AsyncGenerator[Reply, None]:
        """Sends `request` again whenever the stream breaks, so the caller must advance its offset with each reply.

        With `follow` it has no deadline, and waits for a stopped server for ever. Keepalive detects a dead peer.
        """
        await self.connect()
        last_reply_at = time.monotonic()
        while True:
            try:
                async with aclosing(self._replies(method, request, None if follow else self.timeout)) as replies:
                    async for reply in replies:
                        yield reply
                        last_reply_at, self._has_warned = time.monotonic(), False
                return
            except Unavailable as error:
                await self.wait_to_retry(error, None if follow else last_reply_at + self.timeout)

    async def download(self, method: Stream[Request, Reply], request: Request) -> AsyncGenerator[Reply, None]:
        """A stream that may take any time, and cannot be resumed."""
        await self.connect()
        async with aclosing(self._replies(method, request, deadline=None)) as replies:
            async for reply in replies:
                yield reply

    def exchange(self, method: Callable[[Channel], Any], outbox: Any) -> AsyncGenerator[Any, None]:
        """A stream in both directions, which sends what is put in a queue of the transport. It is not repeated."""
        return self._replies(method, self.transport.requests(outbox), deadline=None)

    async def wait_to_retry(self, error: Unavailable, until: float | None) -> None:
        """Pauses before a long call is tried again, or raises `error` if `until` has passed.

        It starts no server, so that a long call does not undo `batchctl stop`.
        """
        if until is not None and time.monotonic() > until:
            raise error
        if not self._has_warned and not isinstance(error, DeadlineExceeded):
            self._has_warned = True
            starts_on_demand = self.endpoint.is_local and not os.path.exists(self.endpoint.home.service)  # noqa: ASYNC240
            remedy = " `batchctl ls` starts one." if starts_on_demand else ""
            logger.warning("the server is unreachable. Tasks keep running, and this resumes when it is back.%s", remedy)
        await self.transport.sleep(_RETRY_DELAY)

    async def _repeat(self, method: Callable[[Channel], Any], request: Callable[[], object], deadline: float) -> Any:
        failing_since = None
        while True:
            try:
                if self.starts_server and self._channels.needs_server:
                    await self.transport.offload(lambda: autostart.ensure_server(self.endpoint.home))
                return await self._send(method, request(), deadline)
            except Retriable as error:
                failing_since = failing_since or time.monotonic()
                may_be_restarting = self._has_been_answered and isinstance(error, Unreachable)
                retry_time = self.timeout if may_be_restarting else min(self.timeout, _SHORT_RETRY_TIME)
                if time.monotonic() > failing_since + retry_time:
                    raise
            await self.transport.sleep(_RETRY_DELAY)

    async def _replies(
        self, method: Stream[Request, Reply], request: Request, deadline: float | None
    ) -> AsyncGenerator[Reply, None]:
        async with self._channel() as channel:
            call = method(channel)(request, timeout=deadline, metadata=self._metadata())
            try:
                async with aclosing(self.transport.replies(call)) as replies:
                    async for reply in replies:
                        yield reply
            finally:
                call.cancel()

    async def _send(self, method: Callable[[Channel], Any], request: object, deadline: float | None) -> Any:
        async with self._channel() as channel:
            result = method(channel)(request, timeout=deadline, metadata=self._metadata())
            reply = await self.transport.finish(result)
        self._has_been_answered, self._has_warned = True, False
        return reply

    def _metadata(self) -> tuple[tuple[str, str], ...]:
        trace = ((key, os.environ.get(key.upper(), "")) for key in ("traceparent", "tracestate"))
        sendable = ((key, value) for key, value in trace if 0 < len(value) <= 512 and value.isascii())
        return (*self.endpoint.metadata, *((key, value) for key, value in sendable if value.isprintable()))

    @asynccontextmanager
    async def _channel(self) -> AsyncIterator[Channel]:
        async with self._channels.use() as channel:
            # Before every call: while the server restarts, anybody can take its port, and gRPC reconnects by itself.
            if self._sends_environment and not self.endpoint.is_verified_at(channel.address):
                self._channels.retire(channel)
                raise Unreachable(f"cannot reach {self.endpoint}. Check that it runs, with --run-as submitter.")
            try:
                yield channel
            except grpc.RpcError as error:
                ours = _error_from(error, self.endpoint)
                if isinstance(ours, Retriable):
                    self._channels.retire(channel)
                raise ours from None


def _error_from(error: grpc.RpcError, server: Endpoint) -> BatchctlError:
    code, details = error.code(), error.details() or ""
    if code is grpc.StatusCode.UNIMPLEMENTED:
        return BatchctlError(f"{server} is older than this client, or is not batchctl. Upgrade it, and restart it.")
    if code is grpc.StatusCode.DEADLINE_EXCEEDED:
        return DeadlineExceeded(
            f"{server} did not answer in time. If the call changes a job, check whether it took effect."
        )
    names = _names_in(error)
    if names is None and code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        return Unreachable(f"cannot reach {server}. {_advice(server, details)}")
    field, mentions, setting = ((names or {}).get(key, "") for key in ("field", "mentions", "setting"))
    problem = details.removeprefix(f"{field}: ")
    if code is grpc.StatusCode.ALREADY_EXISTS and field == "unless_running":
        return NothingToDo(problem)
    kind = Retriable if code is grpc.StatusCode.UNAVAILABLE else _ERRORS.get(code, BatchctlError)
    return kind(problem, field=field, mentions=filter(None, mentions.split(",")), setting=setting)


def _names_in(error: grpc.RpcError) -> Mapping[str, str] | None:
    """The data that a server sends with each of its errors. None if the status comes from gRPC or from a proxy."""
    trailers: Any = error.trailing_metadata() or ()  # Pairs, in both the blocking API and the asyncio one.
    if (packed := next((value for key, value in trailers if key == "grpc-status-details-bin"), None)) is None:
        return None
    from google.rpc import error_details_pb2, status_pb2  # Slow to load.

    info = error_details_pb2.ErrorInfo()
    for detail in status_pb2.Status.FromString(packed).details:
        if detail.Unpack(info) and info.domain == ERROR_DOMAIN:
            return dict(info.metadata)
    return None


def _advice(server: Endpoint, details: str) -> str:
    """gRPC has no code for the ways in which a connection fails, only its own text."""
    if server.is_local or "refused" in details:
        return "Check that it runs."
    if not server.credentials:
        return "Check that it runs. If it uses TLS, set BATCHCTL_TLS_CA to its authority's certificate."
    if "CERTIFICATE_VERIFY_FAILED" in details:
        return "Its certificate is not trusted. Set BATCHCTL_TLS_CA to that of its authority."
    if "verification" in details or "not in peer certificate" in details:
        return "Its certificate is for another name. Call it by the name that the certificate has."
    return (
        "If it runs, TLS failed. Set BATCHCTL_TLS_CLIENT_CERT and BATCHCTL_TLS_CLIENT_KEY if it requires a "
        "certificate, or BATCHCTL_TLS=off if it has no TLS."
    )
