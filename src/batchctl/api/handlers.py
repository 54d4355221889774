"""The one door into every service of ours: who may call, and what an exception becomes.

Handlers are made from a service's descriptor, so no method can be served without passing through here.
gRPC's own interceptors would do the same at several times the cost.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import DecodeError, Message

from batchctl.api.peers import Peers
from batchctl.api.statuses import Context, Stranger, abort
from batchctl.core.errors import Invalid, Refusal

# Lets a caller in, and turns what it sent into the request of the servicer's method.
_Admit = Callable[[Any, Context], Any]


def handler_for(service: ServiceDescriptor, servicer: object, peers: Peers) -> grpc.GenericRpcHandler:
    handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}
    for method in service.methods:
        request_type, behaviour = message_factory.GetMessageClass(method.input_type), getattr(servicer, method.name)
        admit = _admission(partial(_parse_all if method.client_streaming else _parse, request_type), peers)
        if method.server_streaming:
            handlers[method.name] = grpc.unary_stream_rpc_method_handler(_streaming(admit, behaviour))
        elif method.client_streaming:
            handlers[method.name] = grpc.stream_unary_rpc_method_handler(_unary(admit, behaviour))
        else:
            handlers[method.name] = grpc.unary_unary_rpc_method_handler(_unary(admit, behaviour))
    return grpc.method_handlers_generic_handler(service.full_name, handlers)


def _admission(parse: Callable[[Any], object], peers: Peers) -> _Admit:
    def admit(sent: Any, context: Context) -> object:
        if not peers.is_own_user(context.peer()):
            raise Stranger("only the OS user who runs this server may call it. Start a server of your own.")
        return parse(sent)

    return admit


def _parse(request_type: type[Message], data: bytes) -> Message:
    try:
        return request_type.FromString(data)
    except DecodeError:
        raise Invalid("request", f"is no valid {request_type.DESCRIPTOR.full_name} message.") from None


async def _parse_all(request_type: type[Message], stream: AsyncIterator[bytes]) -> AsyncIterator[Message]:
    async for data in stream:
        yield _parse(request_type, data)


def _unary(admit: _Admit, behaviour: Callable[[Any, Context], Awaitable[Message]]) -> Any:
    async def handle(sent: Any, context: Context) -> bytes:
        try:
            return (await behaviour(admit(sent, context), context)).SerializeToString()
        except Exception as error:
            await abort(context, error)

    return handle


def _streaming(admit: _Admit, behaviour: Callable[[Any, Context], AsyncGenerator[Message]]) -> Any:
    async def handle(sent: bytes, context: Context) -> None:
        try:
            async with aclosing(behaviour(admit(sent, context), context)) as replies:
                async for reply in replies:
                    await context.write(reply.SerializeToString())
        except grpc.aio.BaseError:
            pass  # A write failed: the caller has left.
        except Exception as error:
            if isinstance(error, Refusal) or not context.done():
                await abort(context, error)

    return handle
