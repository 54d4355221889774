"""The middleware of every gRPC service: who may call, how much, and which status an exception becomes.

Handlers are made from a service's descriptor, so no method can be served without passing through here.
gRPC's own interceptors would do the same at several times the cost.

To gRPC, every method takes a stream of requests, which looks the same on the wire. It would otherwise receive a whole
message before we know who sends it.

gRPC's flow control keeps a message at its sender until it is read. So only a few calls of one caller read at a time,
and what a call keeps in memory afterwards counts against its caller's `max_upload_size`.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import aclosing, closing
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message

from batchctl import units
from batchctl.api import statuses
from batchctl.api.auth import Authenticator, Call, is_open_to_all, role_needed
from batchctl.api.statuses import Context
from batchctl.app.app import App
from batchctl.app.config.settings import Settings
from batchctl.app.submitting import tracing
from batchctl.core.principal import Principal, Role
from batchctl.errors import Exhausted, Invalid
from batchctl.spec import checks, limits

_READS_AT_ONCE = 16
# Large messages are converted in threads. More of those at once would not be quicker, and would keep the GIL from the
# event loop, which answers everybody else.
_LARGE_MESSAGES_AT_ONCE = 2
SMALL_MESSAGE = 64 * 1024
IDEMPOTENCY_KEY = "idempotency-key"
_idempotency_key = ContextVar(IDEMPOTENCY_KEY, default="")
# A sender that is slower than this goes on without its turn, so that it cannot block its user's other calls.
_LONGEST_TURN = 0.5


class Middleware:
    def __init__(self, app: App, authenticator: Authenticator) -> None:
        # Each method with its servicer, by the names of the service and the method.
        self.served: dict[tuple[str, str], tuple[MethodDescriptor, object]] = {}
        self._app = app
        self._authenticator = authenticator
        self._usage: dict[Principal, Usage] = defaultdict(Usage)

    def handler_for(
        self, service: ServiceDescriptor, servicer: object, methods: Iterable[str] | None = None
    ) -> grpc.GenericRpcHandler:
        """Serves the named `methods`, or else all."""
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}
        for name in methods or service.methods_by_name:
            method = service.methods_by_name[name]
            self.served[service.full_name, name] = method, servicer
            handle = self.method_handler(method, servicer, counted_as=name)
            if method.server_streaming:
                handlers[name] = grpc.stream_stream_rpc_method_handler(handle)
            else:
                handlers[name] = grpc.stream_unary_rpc_method_handler(handle)
        return grpc.method_handlers_generic_handler(service.full_name, handlers)

    def method_handler(
        self, method: MethodDescriptor, servicer: object, counted_as: str, authenticator: Authenticator | None = None
    ) -> Any:
        """`counted_as` is the method's name in the metrics. `authenticator` is for calls on another port."""
        authenticator = authenticator or self._authenticator
        behaviour, declared = getattr(servicer, method.name), getattr(type(servicer), method.name)
        request_type, takes_stream = message_factory.GetMessageClass(method.input_type), method.client_streaming
        if method.server_streaming:
            behaviour = partial(_write_all, behaviour)
        if is_stream := takes_stream or method.server_streaming:
            behaviour = partial(self._as_stream, behaviour)
        tokens, settings = self._app.tokens, self._app.settings
        # A caller's stdin is idle or stalled for as long as it likes, and must not keep a turn from its other calls.
        takes_turns = not (takes_stream and method.server_streaming) or is_open_to_all(declared)
        if is_open_to_all(declared):  # Probes of health would drown the real calls in the metrics.
            admit, metrics = partial(authenticator.admit_anybody, to_stream=is_stream), None
        else:
            admit, metrics = partial(authenticator.admit, needed=role_needed(declared)), self._app.metrics

        may_make_jobs = not is_open_to_all(declared) and role_needed(declared) is Role.READ_WRITE

        async def serve(by: Principal, context: Context) -> Any:
            if may_make_jobs:
                tracing.note_call(metadata := metadata_of(context))
                _idempotency_key.set(metadata.get(IDEMPOTENCY_KEY, ""))
            with closing(RequestReader(context, self._usage[by], settings, takes_turns)) as reader:
                request = reader.all(request_type) if takes_stream else await reader.one(request_type)
                return await behaviour(request, Call(by, context, reader.hold))

        async def handle(_requests: object, context: Context) -> bytes | None:
            start, code = time.perf_counter(), grpc.StatusCode.CANCELLED
            try:
                by = admit(context)
                work = serve(by, context)
                reply: Message | None = await (tokens.until_revoked(by, work) if by.has_token else work)
                code = grpc.StatusCode.OK
                return None if reply is None else reply.SerializeToString()
            except Exception as error:
                code = statuses.code_of(error)
                await statuses.abort(context, error)
            finally:
                if metrics:
                    metrics.on_call(counted_as, code.name, None if is_stream else time.perf_counter() - start)

        return handle

    async def _as_stream(self, behaviour: Callable[[Any, Call], Awaitable[Any]], request: Any, call: Call) -> Any:
        with self._app.streams.stream_of(call.by):
            return await behaviour(request, call)


def metadata_of(context: Context) -> dict[str, str]:
    return {key: str(value) for key, value in context.invocation_metadata() or ()}


def idempotency_key() -> str | None:
    """That of the present call. It stands in for `request_id`, which SkyPilot's messages do not have."""
    checks.check_label(IDEMPOTENCY_KEY, key := _idempotency_key.get())
    return key or None


async def _write_all(behaviour: Callable[[Any, Call], AsyncGenerator[Message]], request: Any, call: Call) -> None:
    async with aclosing(behaviour(request, call)) as replies:
        async for reply in replies:
            data = reply.SerializeToString()
            del reply  # The write lasts for as long as the caller stalls.
            try:
                await call.context.write(data)
            except grpc.aio.BaseError:  # The caller has hung up. gRPC would log a failure to send it a status.
                raise asyncio.CancelledError from None


@dataclass(slots=True)
class Usage:
    """What one caller's calls take together."""

    calls: int = 0
    memory: int = 0
    turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_READS_AT_ONCE))
    large_turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_LARGE_MESSAGES_AT_ONCE))
    _reading: dict["RequestReader", float] = field(default_factory=dict)  # with the end of each one's turn, in order
    _timer: asyncio.TimerHandle | None = None

    def begin_read(self, reader: "RequestReader") -> None:
        self._reading[reader] = time.monotonic() + _LONGEST_TURN
        if not self._timer and self.turns.locked():  # While a turn is free, a slow sender holds nobody up.
            self._end_slow_turns()

    def end_read(self, reader: "RequestReader") -> None:
        self._reading.pop(reader, None)
        if self._timer and not self._reading:
            self._timer.cancel()
            self._timer = None

    def _end_slow_turns(self) -> None:
        self._timer = None
        for reader, end in list(self._reading.items()):
            if (left := end - time.monotonic()) > 0:
                self._timer = asyncio.get_running_loop().call_later(left, self._end_slow_turns)
                return
            del self._reading[reader]
            reader.end_turn()


class RequestReader:
    """Reads for one call. It must be closed when the call ends."""

    def __init__(self, context: Context, usage: Usage, settings: Settings, takes_turns: bool) -> None:
        if usage.calls >= limits.CALLS_PER_CALLER:
            raise Exhausted(f"you have {usage.calls:,} calls under way, the limit. Wait for some to end.")
        usage.calls += 1
        self._context = context
        self._usage = usage
        self._settings = settings
        self._takes_turns = takes_turns
        self._turns: list[asyncio.Semaphore] = []  # those that it holds
        self._memory = 0

    async def one(self, request_type: type[Message]) -> Message:
        if (message := await self._next(request_type, is_kept=True)) is None:
            raise Invalid("request", "is missing. Send one message.")
        return message

    async def all(self, request_type: type[Message]) -> AsyncIterator[Message]:
        """Yields each request. A caller that keeps any of them in memory must account for that with `hold`."""
        while (message := await self._next(request_type, is_kept=False)) is not None:
            yield message

    def hold(self, size: int) -> None:
        """Notes how many bytes the call now holds in all. Raises Exhausted."""
        self._usage.memory += size - self._memory
        self._memory = size
        if size and self._usage.memory > (most := self._settings.max_upload_size):
            raise Exhausted(
                f"your requests under way take more than {units.size(most)} in the server, the limit. Send fewer at a "
                "time, or split the job. The server's setting max_upload_size raises the limit.",
                setting="max_upload_size",
            )

    def close(self) -> None:
        self.end_turn()
        self.hold(0)
        self._usage.calls -= 1

    def end_turn(self) -> None:
        while self._turns:
            self._turns.pop().release()

    async def _next(self, request_type: type[Message], is_kept: bool) -> Message | None:
        self.end_turn()
        await self._wait_for_turn(self._usage.turns)
        self._usage.begin_read(self)
        try:
            data = await self._context.read()
        finally:
            self._usage.end_read(self)
        if data is grpc.aio.EOF:
            return None
        if len(data) > (most := self._settings.max_request_size):
            raise Exhausted(
                f"the request has {len(data):,} bytes, and the limit is {units.size(most)}. Put long data in a file, "
                "or send inputs with CreateLargeJob. The server's setting max_request_size raises the limit.",
                setting="max_request_size",
            )
        if len(data) <= SMALL_MESSAGE:  # A larger one keeps its turn until it has been dealt with.
            self.end_turn()
        else:
            if is_kept:
                self.hold(len(data))
            await self._wait_for_turn(self._usage.large_turns)
        try:
            return request_type.FromString(data)
        except DecodeError:
            raise Invalid("request", f"is no valid {request_type.DESCRIPTOR.full_name} message.") from None

    async def _wait_for_turn(self, turns: asyncio.Semaphore) -> None:
        if self._takes_turns:
            await turns.acquire()
            self._turns.append(turns)
