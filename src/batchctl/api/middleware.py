"""What every RPC passes through: authentication, the caller's limits, and the status that an exception becomes.

Start at `MethodHandler.handle`. Handlers are made from a service's descriptor, so no method can be served without one.
gRPC's own interceptors would do the same at several times the cost.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from contextvars import ContextVar
from typing import Any

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message

from batchctl.api import statuses
from batchctl.api.auth import Authenticator, Call, is_open_to_all, role_needed
from batchctl.api.request_reader import CallerQuota, RequestReader
from batchctl.api.statuses import Context
from batchctl.app.app import App
from batchctl.app.submitting import tracing
from batchctl.core.model.principal import Principal, Role
from batchctl.spec import checks

IDEMPOTENCY_KEY = "idempotency-key"
_idempotency_key = ContextVar(IDEMPOTENCY_KEY, default="")


class MethodHandler:
    """Serves the calls of one RPC, with the servicer's method of the same name."""

    def __init__(
        self,
        method: MethodDescriptor,
        servicer: object,
        app: App,
        authenticator: Authenticator,
        quotas: dict[Principal, CallerQuota],
        metric_name: str,
    ) -> None:
        self._app = app
        self._authenticator = authenticator
        self._quotas = quotas
        self._metric_name = metric_name
        self._servicer_method = getattr(servicer, method.name)
        self._request_type = message_factory.GetMessageClass(method.input_type)
        self._streams_requests = method.client_streaming
        self._streams_replies = method.server_streaming
        self._is_stream = method.client_streaming or method.server_streaming
        function = getattr(type(servicer), method.name)
        self._role = None if is_open_to_all(function) else role_needed(function)
        # Methods that need no role are not counted, since health checks would drown the real calls.
        self._metrics = None if self._role is None else app.metrics

    async def handle(self, _requests: object, context: Context) -> bytes | None:
        """gRPC calls this for each call. The requests are read from `context`, once the caller is known."""
        start = time.perf_counter()
        code = grpc.StatusCode.CANCELLED
        try:
            caller = self._authenticate(context)
            if self._role is Role.READ_WRITE:
                _remember_headers_for_new_jobs(context)
            serving = self._serve_stream(caller, context) if self._is_stream else self._serve_unary(caller, context)
            if caller.has_token:
                serving = self._app.tokens.until_revoked(caller, serving)
            reply = await serving
            code = grpc.StatusCode.OK
            return None if reply is None else reply.SerializeToString()
        except Exception as error:
            code = statuses.code_of(error)
            await statuses.abort(context, error)
        finally:
            if self._metrics:
                duration = None if self._is_stream else time.perf_counter() - start
                self._metrics.on_call(self._metric_name, code.name, duration)

    def _authenticate(self, context: Context) -> Principal:
        if self._role is None:
            return self._authenticator.admit_anybody(context, to_stream=self._is_stream)
        return self._authenticator.admit(context, self._role)

    async def _serve_unary(self, caller: Principal, context: Context) -> Message | None:
        with RequestReader(context, self._request_type, self._quotas[caller], self._app.settings) as reader:
            request = await reader.read_message()
            reply: Message = await self._servicer_method(request, Call(caller, context, reader.count_memory))
            return reply

    async def _serve_stream(self, caller: Principal, context: Context) -> Message | None:
        """Returns the reply, unless the method sends a stream of them."""
        # A caller's stdin can be idle for as long as it likes, and must not make the caller's other calls wait.
        is_interactive = self._streams_requests and self._streams_replies and self._role is not None
        quota, settings = self._quotas[caller], self._app.settings
        with RequestReader(context, self._request_type, quota, settings, is_throttled=not is_interactive) as reader:
            request = reader.read_stream() if self._streams_requests else await reader.read_message()
            with self._app.streams.stream_of(caller):
                result = self._servicer_method(request, Call(caller, context, reader.count_memory))
                if self._streams_replies:
                    await _write_replies(result, context)
                    return None
                reply: Message = await result
                return reply


class Middleware:
    """Makes the `MethodHandler`s of a server, which share each caller's quota."""

    def __init__(self, app: App, authenticator: Authenticator) -> None:
        # Each method with its servicer, by the names of the service and the method.
        self.served: dict[tuple[str, str], tuple[MethodDescriptor, object]] = {}
        self._app = app
        self._authenticator = authenticator
        self._quotas: dict[Principal, CallerQuota] = defaultdict(CallerQuota)

    def handler_for(
        self, service: ServiceDescriptor, servicer: object, methods: Iterable[str] | None = None
    ) -> grpc.GenericRpcHandler:
        """Serves the named `methods` of a service, or else all."""
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}
        for name in methods or service.methods_by_name:
            method = service.methods_by_name[name]
            self.served[service.full_name, name] = method, servicer
            handle = self.method_handler(method, servicer, metric_name=name)
            # gRPC is told that every method takes a stream, which looks the same on the wire. Otherwise it would
            # receive the whole request before we know who sends it.
            if method.server_streaming:
                handlers[name] = grpc.stream_stream_rpc_method_handler(handle)
            else:
                handlers[name] = grpc.stream_unary_rpc_method_handler(handle)
        return grpc.method_handlers_generic_handler(service.full_name, handlers)

    def method_handler(
        self, method: MethodDescriptor, servicer: object, metric_name: str, authenticator: Authenticator | None = None
    ) -> Any:
        """Returns the function that serves a call of the method. Give `authenticator` for calls on another port."""
        authenticator = authenticator or self._authenticator
        return MethodHandler(method, servicer, self._app, authenticator, self._quotas, metric_name).handle


def metadata_of(context: Context) -> dict[str, str]:
    return {key: str(value) for key, value in context.invocation_metadata() or ()}


def idempotency_key() -> str | None:
    """The present call's header of that name. It stands in for `request_id`, which SkyPilot's messages lack."""
    key = _idempotency_key.get()
    checks.check_label(IDEMPOTENCY_KEY, key)
    return key or None


def _remember_headers_for_new_jobs(context: Context) -> None:
    """Keeps the call's trace context and idempotency key in context variables, for any job that it creates."""
    metadata = metadata_of(context)
    tracing.note_call(metadata)
    _idempotency_key.set(metadata.get(IDEMPOTENCY_KEY, ""))


async def _write_replies(replies: AsyncGenerator[Message], context: Context) -> None:
    async with aclosing(replies):
        async for reply in replies:
            data = reply.SerializeToString()
            del reply  # Free it now: the write lasts for as long as the caller does not read.
            try:
                await context.write(data)
            except grpc.aio.BaseError:  # The caller has hung up. gRPC would log a failure to send it a status.
                raise asyncio.CancelledError from None
