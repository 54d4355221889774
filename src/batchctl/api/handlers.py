"""The one door into every service of ours: who may call, how much, and what an exception becomes.

Handlers are made from a service's descriptor, so no method can be served without passing through here.
gRPC's own interceptors would do the same at several times the cost.
"""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message

from batchctl import units
from batchctl.api import statuses
from batchctl.api.access import Call, Gatekeeper, role_needed
from batchctl.api.extras import Extra
from batchctl.api.statuses import Context
from batchctl.app.app import App
from batchctl.core.errors import Exhausted, Invalid
from batchctl.store.tokens import Role


class Door:
    def __init__(self, app: App, gatekeeper: Gatekeeper) -> None:
        self._app = app
        self._gatekeeper = gatekeeper
        self._open_streams = 0

    def handler_for(self, service: ServiceDescriptor, servicer: object) -> grpc.GenericRpcHandler:
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}
        for method in service.methods:
            handle = self._handle(method, servicer, counted_as=method.name)
            if method.server_streaming:
                handlers[method.name] = grpc.unary_stream_rpc_method_handler(handle)
            elif method.client_streaming:
                handlers[method.name] = grpc.stream_unary_rpc_method_handler(handle)
            else:
                handlers[method.name] = grpc.unary_unary_rpc_method_handler(handle)
        return grpc.method_handlers_generic_handler(service.full_name, handlers)

    def handler_for_extra(self, extra: Extra) -> grpc.GenericRpcHandler:
        """Its methods take one request and give one reply. Which there are shows only once it is loaded."""
        handles: dict[str, Any] = {}

        async def handle(path: str, sent: bytes, context: Context) -> Any:
            if path not in handles:
                try:
                    self._gatekeeper.admit(context, Role.READ_ONLY)
                    for service, servicer in (await extra.servicers()).items():
                        for method in service.methods:
                            # Its short names are also those of our own methods.
                            one = self._handle(method, servicer, counted_as=f"{service.name}.{method.name}")
                            handles.setdefault(f"/{service.full_name}/{method.name}", one)
                except Exception as error:
                    await statuses.abort(context, error)
            if path not in handles:
                await context.abort(grpc.StatusCode.UNIMPLEMENTED, "this service has no such method.")
            return await handles[path](sent, context)

        return _EveryMethodOf(extra.service_names, handle)

    def _handle(self, method: MethodDescriptor, servicer: object, counted_as: str) -> Any:
        behaviour, needed = getattr(servicer, method.name), role_needed(getattr(type(servicer), method.name))
        request_type = message_factory.GetMessageClass(method.input_type)
        parse = partial(self._parse_all if method.client_streaming else self._parse, request_type)
        if method.server_streaming:
            behaviour = partial(_write_all, behaviour)
        if is_stream := method.client_streaming or method.server_streaming:
            behaviour = partial(self._as_stream, behaviour)
        tokens, metrics = self._app.tokens, self._app.metrics

        async def handle(sent: Any, context: Context) -> bytes | None:
            start, code = time.perf_counter(), grpc.StatusCode.CANCELLED
            try:
                by = self._gatekeeper.admit(context, needed)
                work = behaviour(parse(sent), Call(by, context))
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
        if self._open_streams >= (most := self._app.settings.max_streams):
            raise Exhausted(f"{most:,} streams are open, the limit. The server's setting max_streams raises it.")
        self._open_streams += 1
        try:
            return await behaviour(request, call)
        finally:
            self._open_streams -= 1

    def _parse(self, request_type: type[Message], data: bytes) -> Message:
        if len(data) > (most := self._app.settings.max_request_size):
            raise Exhausted(
                f"the request has {len(data):,} bytes, and the limit is {units.size(most)}. Put long data in a file, "
                "or send inputs with CreateLargeJob. The server's setting max_request_size raises the limit."
            )
        try:
            return request_type.FromString(data)
        except DecodeError:
            raise Invalid("request", f"is no valid {request_type.DESCRIPTOR.full_name} message.") from None

    async def _parse_all(self, request_type: type[Message], stream: AsyncIterator[bytes]) -> AsyncIterator[Message]:
        async for data in stream:
            yield self._parse(request_type, data)


class _EveryMethodOf(grpc.GenericRpcHandler):
    def __init__(self, service_names: Iterable[str], handle: Callable[[str, bytes, Context], Awaitable[Any]]) -> None:
        self._prefixes = tuple(f"/{name}/" for name in service_names)
        self._handle = handle

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any] | None":
        if not (path := handler_call_details.method).startswith(self._prefixes):
            return None
        handle: Any = partial(self._handle, path)
        return grpc.unary_unary_rpc_method_handler(handle)


async def _write_all(behaviour: Callable[[Any, Call], AsyncGenerator[Message]], request: Any, call: Call) -> None:
    async with aclosing(behaviour(request, call)) as replies:
        with suppress(grpc.aio.BaseError):  # A write failed: the caller has left.
            async for reply in replies:
                await call.context.write(reply.SerializeToString())
