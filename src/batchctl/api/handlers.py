"""The one door into every service of ours: who may call, how much, and what an exception becomes.

Handlers are made from a service's descriptor, so no method can be served without passing through here.
gRPC's own interceptors would do the same at several times the cost.
"""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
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
from batchctl.api.statuses import Context
from batchctl.app.app import App
from batchctl.core.errors import Exhausted, Invalid


class Door:
    def __init__(self, app: App, gatekeeper: Gatekeeper) -> None:
        self._app = app
        self._gatekeeper = gatekeeper
        self._open_streams = 0

    def handler_for(self, service: ServiceDescriptor, servicer: object) -> grpc.GenericRpcHandler:
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}
        for method in service.methods:
            handle = self._handle(method, servicer)
            if method.server_streaming:
                handlers[method.name] = grpc.unary_stream_rpc_method_handler(handle)
            elif method.client_streaming:
                handlers[method.name] = grpc.stream_unary_rpc_method_handler(handle)
            else:
                handlers[method.name] = grpc.unary_unary_rpc_method_handler(handle)
        return grpc.method_handlers_generic_handler(service.full_name, handlers)

    def _handle(self, method: MethodDescriptor, servicer: object) -> Any:
        behaviour, needed = getattr(servicer, method.name), role_needed(getattr(type(servicer), method.name))
        request_type = message_factory.GetMessageClass(method.input_type)
        parse = partial(self._parse_all if method.client_streaming else self._parse, request_type)
        name, is_stream, writes = (
            method.name,
            method.client_streaming or method.server_streaming,
            method.server_streaming,
        )
        admit, tokens, metrics = self._gatekeeper.admit, self._app.tokens, self._app.metrics

        async def handle(sent: Any, context: Context) -> bytes | None:
            start, code = time.perf_counter(), grpc.StatusCode.CANCELLED
            try:
                by = admit(context, needed)
                if is_stream:
                    self._check_room_for_stream()
                work = behaviour(parse(sent), Call(by, context))
                if is_stream:
                    work = self._as_stream(_write_all(work, context) if writes else work)
                reply: Message | None = await (tokens.until_revoked(by, work) if by.has_token else work)
                code = grpc.StatusCode.OK
                return None if reply is None else reply.SerializeToString()
            except Exception as error:
                code = statuses.code_of(error)
                await statuses.abort(context, error)
            finally:
                if metrics:
                    metrics.on_call(name, code.name, None if is_stream else time.perf_counter() - start)

        return handle

    def _check_room_for_stream(self) -> None:
        if self._open_streams >= (most := self._app.settings.max_streams):
            raise Exhausted(
                f"{most:,} streams are open, which is the limit. The server's setting max_streams raises it."
            )

    async def _as_stream(self, work: Awaitable[Message | None]) -> Message | None:
        self._open_streams += 1
        try:
            return await work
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


async def _write_all(replies: AsyncGenerator[Message], context: Context) -> None:
    async with aclosing(replies):
        with suppress(grpc.aio.BaseError):  # A write failed: the caller has left.
            async for reply in replies:
                await context.write(reply.SerializeToString())
