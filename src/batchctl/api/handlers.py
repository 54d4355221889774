"""The one door into every service of ours: who may call, and what an exception becomes.

Handlers are made from a service's descriptor, so no method can be served without passing through here.
gRPC's own interceptors would do the same at several times the cost.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import DecodeError, Message

from batchctl.api.peers import Peers
from batchctl.api.statuses import Context, Stranger, abort
from batchctl.core.errors import Invalid, Refusal

_Admit = Callable[[bytes, Context], Message]


def handler_for(service: ServiceDescriptor, servicer: object, peers: Peers) -> grpc.GenericRpcHandler:
    handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}
    for method in service.methods:
        admit = _admission(message_factory.GetMessageClass(method.input_type), peers)
        behaviour = getattr(servicer, method.name)
        if method.server_streaming:
            handlers[method.name] = grpc.unary_stream_rpc_method_handler(_streaming(admit, behaviour))
        else:
            handlers[method.name] = grpc.unary_unary_rpc_method_handler(_unary(admit, behaviour))
    return grpc.method_handlers_generic_handler(service.full_name, handlers)


def _admission(request_type: type[Message], peers: Peers) -> _Admit:
    def admit(request: bytes, context: Context) -> Message:
        if not peers.is_own_user(context.peer()):
            raise Stranger("only the OS user who runs this server may call it. Start a server of your own.")
        try:
            return request_type.FromString(request)
        except DecodeError:
            raise Invalid("request", f"is no valid {request_type.DESCRIPTOR.full_name} message.") from None

    return admit


def _unary(admit: _Admit, behaviour: Callable[[Message, Context], Awaitable[Message]]) -> Any:
    async def handle(request: bytes, context: Context) -> bytes:
        try:
            return (await behaviour(admit(request, context), context)).SerializeToString()
        except Exception as error:
            await abort(context, error)

    return handle


def _streaming(admit: _Admit, behaviour: Callable[[Message, Context], AsyncGenerator[Message]]) -> Any:
    async def handle(request: bytes, context: Context) -> None:
        try:
            async with aclosing(behaviour(admit(request, context), context)) as replies:
                async for reply in replies:
                    await context.write(reply.SerializeToString())
        except grpc.aio.BaseError:
            pass  # A write failed: the caller has left.
        except Exception as error:
            if isinstance(error, Refusal) or not context.done():
                await abort(context, error)

    return handle
