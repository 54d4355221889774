"""Makes calls to one server, with their deadlines and retries."""

from __future__ import annotations

import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import Any, TypeAlias, TypeVar

import grpc

from batchctl.client import logger
from batchctl.client.errors import DeadlineExceeded, Retriable, Unavailable, Unreachable
from batchctl.client.wire import autostart
from batchctl.client.wire.channels import Channel, Channels
from batchctl.client.wire.endpoint import Endpoint
from batchctl.client.wire.statuses import error_from
from batchctl.client.wire.transports import Transport, offloaded
from batchctl.v1.admin_service_pb2 import GetServerRequest

Request = TypeVar("Request")
Reply = TypeVar("Reply")


Unary: TypeAlias = Callable[[Channel], "grpc.UnaryUnaryMultiCallable[Request, Reply]"]
Upload: TypeAlias = Callable[[Channel], "grpc.StreamUnaryMultiCallable[Request, Reply]"]
Stream: TypeAlias = Callable[[Channel], "grpc.UnaryStreamMultiCallable[Request, Reply]"]

DEFAULT_TIMEOUT = 60.0
_RETRY_DELAY = 0.1
# How long to retry a server that has never answered (its address may be wrong), or that sends an error itself.
_SHORT_RETRY_TIME = 5.0
_SECONDS_PER_UPLOADED_MESSAGE = 2.0
_LONGEST_TRACE_HEADER = 512


class Connection:
    """A client's connection to one server. An RPC is named by a function, as in `lambda stubs: stubs.jobs.GetJob`."""

    def __init__(self, endpoint: Endpoint, transport: Transport, timeout: float, start_server: bool) -> None:
        self.endpoint = endpoint
        self.transport = transport
        self.timeout = timeout
        self.starts_server = start_server and endpoint.is_local
        self.on_upload: Callable[[Any], None] | None = None  # A command sets it, to be given each `blobs.Progress`.
        self._channels = Channels(endpoint, transport)
        self._has_been_answered = False
        self._sends_environment = False  # over TCP, to a server that we have verified as local
        self._has_warned = False  # of the present outage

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

    async def connect_and_call_once(
        self, method: Unary[Request, Reply], request: Request, *, has_deadline: bool = True
    ) -> Reply:
        """Makes a call that must not happen twice, starting the home's server if need be."""
        await self.connect()
        return await self.call_once(method, request, self.timeout if has_deadline else None)

    async def send_once(self, method: Upload[Request, Reply], requests: Iterator[Request]) -> Reply:
        """`call_once` for a stream of requests, which may block and may take any time."""
        messages = self.transport.requests(offloaded(self.transport, requests))
        reply: Reply = await self._send(method, messages, deadline=None)
        return reply

    async def connect(self) -> None:
        """Starts or reaches the server, before a call that is not retried."""
        if self.starts_server or not self._has_been_answered:
            await self.call(lambda stubs: stubs.admin.GetServer, GetServerRequest())

    async def stream(
        self, method: Stream[Request, Reply], request: Request, *, follow: bool
    ) -> AsyncGenerator[Reply, None]:
        """A stream that resumes. It sends `request` again after a break, so advance its offset with each reply.

        With `follow` it has no deadline, and waits for a stopped server for ever. Keepalive detects a dead peer.
        """
        await self.connect()
        last_reply_at = time.monotonic()
        while True:
            try:
                async with aclosing(self._replies(method, request, None if follow else self.timeout)) as replies:
                    async for reply in replies:
                        yield reply
                        last_reply_at = time.monotonic()
                        self._has_warned = False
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
        """A stream in both directions, which is not repeated. It sends the items of the queue, up to a None."""

        async def requests() -> AsyncGenerator[Any, None]:
            while (request := await self.transport.finish(outbox.get())) is not None:
                yield request

        return self._replies(method, self.transport.requests(requests()), deadline=None)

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
        self._has_been_answered = True
        self._has_warned = False
        return reply

    def _metadata(self) -> tuple[tuple[str, str], ...]:
        """The headers of each call: the token, and the trace context of $TRACEPARENT and $TRACESTATE."""
        metadata = list(self.endpoint.metadata)
        for key in ("traceparent", "tracestate"):
            value = os.environ.get(key.upper(), "")
            if 0 < len(value) <= _LONGEST_TRACE_HEADER and value.isascii() and value.isprintable():
                metadata.append((key, value))
        return tuple(metadata)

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
                ours = error_from(error, self.endpoint)
                if isinstance(ours, Retriable):
                    self._channels.retire(channel)
                raise ours from None
