"""Serves the RPCs over HTTP by the Connect protocol (https://connectrpc.com/docs/protocol), so that curl can call them.

A request gets a context that acts as gRPC's does, and goes to the same handler as a call by gRPC. So it meets the
same checks, limits and errors, and a new RPC needs no code here. The dashboard's sessions count for nothing here.
"""

import asyncio
import base64
import json
import struct
import zlib
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any, NoReturn

import grpc
from google.protobuf import json_format, message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.rpc import status_pb2
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from batchctl import units
from batchctl.api.auth import Authenticator, peer_name
from batchctl.api.middleware import Middleware
from batchctl.api.request_reader import SMALL_MESSAGE
from batchctl.app.config.values import Address
from batchctl.errors import Exhausted, Invalid, quoted
from batchctl.web.middleware import SECURITY_HEADERS, host_is_an_address

_Code = grpc.StatusCode
_Metadata = Iterable[tuple[str, Any]]
_ENVELOPE = struct.Struct("!BI")  # what comes before each message of a stream: flags, and its length
_IS_COMPRESSED, _IS_END = 1, 2
_GZIP = 16 + zlib.MAX_WBITS
_HTTP_STATUSES = {
    _Code.INVALID_ARGUMENT: 400,
    _Code.FAILED_PRECONDITION: 400,
    _Code.OUT_OF_RANGE: 400,
    _Code.UNAUTHENTICATED: 401,
    _Code.PERMISSION_DENIED: 403,
    _Code.NOT_FOUND: 404,
    _Code.ALREADY_EXISTS: 409,
    _Code.ABORTED: 409,
    _Code.RESOURCE_EXHAUSTED: 429,
    _Code.UNIMPLEMENTED: 501,
    _Code.UNAVAILABLE: 503,
    _Code.DEADLINE_EXCEEDED: 504,
}


class _Failed(Exception):
    """An error as the Connect protocol sends it: an HTTP status, and a JSON body."""

    def __init__(self, code: grpc.StatusCode, message: str, details: Iterable[Any] = (), status: int = 0) -> None:
        """The HTTP status follows from `code`, unless `status` gives one for a request that is no valid call."""
        self.status = status or _HTTP_STATUSES.get(code, 500)
        self.content: dict[str, object] = {"code": code.name.lower(), "message": message}
        if packed := [{"type": one.TypeName(), "value": _base64(one.value)} for one in details]:
            self.content["details"] = packed


class Connect:
    """An ASGI application. It passes the requests that name no service on to `pages`."""

    def __init__(self, rpcs: Middleware, authenticator: Authenticator, most_bytes: int, pages: ASGIApp) -> None:
        self._rpcs = rpcs
        self._authenticator = authenticator
        self._most_bytes = most_bytes
        self._pages = pages

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, _, name = scope["path"][1:].partition("/")
        if "." not in service or not name:
            await self._pages(scope, receive, send)
            return
        request = Request(scope, receive)
        try:
            method, servicer = self._rpcs.served.get((service, name), (None, None))
            context = _Context(request, send, _check_request(request, method), self._most_bytes)
        except _Failed as error:
            await _start(send, error.status, "application/json", [("allow", "POST")])
            await send({"type": "http.response.body", "body": _json(error.content)})
            return
        await context.serve(self._rpcs.method_handler(context.method, servicer, name, self._authenticator))


def _check_request(request: Request, method: MethodDescriptor | None) -> MethodDescriptor:
    """Returns the method, if it exists and the request is a valid call of it."""
    headers = request.headers
    # None of our pages calls an RPC, and a browser sends `origin` with every POST. It would connect as its user.
    if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
        raise _Failed(_Code.PERMISSION_DENIED, "a web page may not call this API. Call it from a program.")
    if method is None:
        problem = f"there is no RPC {quoted(request.scope['path'])}. The path is as in /batchctl.v1.JobService/GetJob."
        raise _Failed(_Code.UNIMPLEMENTED, problem, status=404)
    if method.client_streaming and method.server_streaming:
        raise _Failed(_Code.UNIMPLEMENTED, f"{method.name} streams in both directions, so it needs gRPC.")
    if request.method != "POST":
        raise _Failed(_Code.UNIMPLEMENTED, "an RPC is called with POST.", status=405)
    prefix = "application/connect+" if method.client_streaming or method.server_streaming else "application/"
    if _content_type_of(request) not in (f"{prefix}json", f"{prefix}proto"):
        framing = ", and put a zero byte and its length in 4 bytes before each message" if "+" in prefix else ""
        raise _Failed(_Code.INVALID_ARGUMENT, f"send `content-type: {prefix}json`{framing}.", status=415)
    return method


class _Context:
    """One call. It has those methods of `grpc.aio.ServicerContext` that the middleware and the servicers use."""

    def __init__(self, request: Request, send: Send, method: MethodDescriptor, most_bytes: int) -> None:
        self.method = method
        self._request = request
        self._send = send
        self._most_bytes = most_bytes
        self._content_type = _content_type_of(request)
        self._is_stream = method.client_streaming or method.server_streaming
        self._encoding = request.headers.get("connect-content-encoding" if self._is_stream else "content-encoding")
        self._body, self._buffer = request.stream(), bytearray()
        self._headers: _Metadata = ()
        self._trailers: _Metadata = ()
        self._has_started = False
        self._end = asyncio.timeout(None)
        self._hang_up: asyncio.Task[None] | None = None

    async def serve(self, handle: Callable[[None, Any], Awaitable[bytes | None]]) -> None:
        error, reply = None, None
        try:
            async with self._end:
                self._apply_headers()
                reply = await handle(None, self)
        except _Failed as failure:
            error = failure
        except TimeoutError:  # Or the caller has hung up, and will read nothing.
            error = _Failed(_Code.DEADLINE_EXCEEDED, "the call took longer than its connect-timeout-ms.")
        finally:
            if self._hang_up:
                self._hang_up.cancel()
        if self._is_stream:
            await self._end_stream(reply, error)
        else:
            await self._answer(reply, error)

    def invocation_metadata(self) -> _Metadata:
        return self._request.headers.items()

    def peer(self) -> str:
        """With DNS rebinding a page could have any host name, so a caller who uses one needs a token."""
        client = self._request.client
        return peer_name(Address(*client)) if client and host_is_an_address(self._request) else ""

    def done(self) -> bool:
        return False  # The end of a call is a cancel of its task.

    async def send_initial_metadata(self, metadata: _Metadata) -> None:
        self._headers = metadata
        if self._is_stream:
            await self._start_stream()

    def set_trailing_metadata(self, metadata: _Metadata) -> None:
        self._trailers = metadata

    async def abort(self, code: grpc.StatusCode, message: str, metadata: _Metadata) -> NoReturn:
        raise _Failed(code, message, status_pb2.Status.FromString(dict(metadata)["grpc-status-details-bin"]).details)

    async def read(self) -> Any:
        """The next request, in protobuf's encoding."""
        message = await (self._read_envelope() if self._is_stream else self._read_whole_body())
        if message is None:
            return grpc.aio.EOF
        if not self.method.client_streaming:
            if await self._take(1):
                raise Invalid("request", "is followed by more. Send one message, with its exact length.")
            self._hang_up = asyncio.create_task(self._end_when_caller_leaves())
        return await self._convert(self._from_json, message)

    async def write(self, reply: bytes) -> None:
        await self._write_envelope(0, await self._convert(self._to_json, reply))
        await asyncio.sleep(0)  # A send to a closed socket returns at once, and would never let its end be noticed.

    def _apply_headers(self) -> None:
        headers = self._request.headers
        if headers.get("connect-protocol-version", "1") != "1":
            raise _Failed(_Code.INVALID_ARGUMENT, "connect-protocol-version must be 1.")
        if self._encoding not in (None, "identity", "gzip"):
            raise _Failed(_Code.UNIMPLEMENTED, f"{quoted(self._encoding)} is not supported. Use gzip or identity.")
        if (timeout := headers.get("connect-timeout-ms")) is not None:
            if not (timeout.isascii() and timeout.isdecimal() and len(timeout) <= 10):
                raise _Failed(_Code.INVALID_ARGUMENT, "connect-timeout-ms must be a whole number of up to 10 digits.")
            self._end.reschedule(asyncio.get_running_loop().time() + int(timeout) / 1000)

    async def _read_whole_body(self) -> bytes:
        data = await self._take(self._most_bytes + 1)
        self._check_size(len(data))
        return self._decompress(data) if self._encoding == "gzip" else data

    async def _read_envelope(self) -> bytes | None:
        """The next message of a stream, or None at its end."""
        envelope = await self._take(_ENVELOPE.size)
        if not envelope:
            return None
        flags, size = _ENVELOPE.unpack(envelope.ljust(_ENVELOPE.size, b"\0"))
        if flags > _IS_COMPRESSED:
            raise Invalid("request", "must start with a zero byte, and then its length in 4 bytes, big-endian.")
        self._check_size(size)
        data = await self._take(size)
        if len(envelope) + len(data) < _ENVELOPE.size + size:
            raise Invalid("request", "is shorter than the length before it says.")
        return self._decompress(data) if flags == _IS_COMPRESSED else data

    async def _take(self, size: int) -> bytes:
        """Reads `size` bytes of the body, or fewer if it ends before that."""
        try:
            while len(self._buffer) < size and (part := await anext(self._body, None)) is not None:
                self._buffer += part
        except ClientDisconnect:
            raise Invalid("request", "was cut off.") from None
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data

    def _check_size(self, size: int) -> None:
        if size > self._most_bytes:
            raise Exhausted(
                f"a message may have up to {units.size(self._most_bytes)}. Put long data in a file, or send inputs "
                "with CreateLargeJob. The server's setting max_request_size raises the limit.",
                setting="max_request_size",
            )

    def _decompress(self, compressed: bytes) -> bytes:
        inflater = zlib.decompressobj(_GZIP)
        with suppress(zlib.error):
            data = inflater.decompress(compressed, self._most_bytes + 1)
            self._check_size(len(data))
            if inflater.eof:
                return data
        raise Invalid("request", "is not valid gzip.")

    async def _end_when_caller_leaves(self) -> None:
        await self._request.receive()  # The body has been read, so the only message left is the disconnect.
        if not self._end.expired():
            self._end.reschedule(0)

    async def _convert(self, convert: Callable[[bytes], bytes], data: bytes) -> bytes:
        if self._content_type.endswith("proto"):
            return data
        return convert(data) if len(data) <= SMALL_MESSAGE else await asyncio.to_thread(convert, data)

    def _from_json(self, data: bytes) -> bytes:
        message = message_factory.GetMessageClass(self.method.input_type)()
        try:
            if not data.lstrip().startswith(b"{"):  # Protobuf would take an empty list or string for a message.
                raise Invalid("request", "must be a JSON object. An empty one is {}.")
            return json_format.Parse(data, message).SerializeToString()
        except (json_format.ParseError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise Invalid("request", f"is no valid {message.DESCRIPTOR.full_name} in JSON: {cause}") from None

    def _to_json(self, data: bytes) -> bytes:
        message = message_factory.GetMessageClass(self.method.output_type).FromString(data)
        return _json(json_format.MessageToDict(message))

    async def _answer(self, reply: bytes | None, error: _Failed | None) -> None:
        if error:
            status, content_type, body = error.status, "application/json", _json(error.content)
        else:
            status, content_type, body = 200, self._content_type, await self._convert(self._to_json, reply or b"")
        trailers = ((f"trailer-{key}", value) for key, value in self._trailers)
        headers = [*self._headers, *trailers, ("content-length", str(len(body)))]
        await _start(self._send, status, content_type, headers)
        await self._send({"type": "http.response.body", "body": body})

    async def _end_stream(self, reply: bytes | None, error: _Failed | None) -> None:
        if reply is not None:
            await self.write(reply)
        trailers: dict[str, list[str]] = {}
        for key, value in self._trailers:
            trailers.setdefault(key, []).append(value)
        end: dict[str, object] = {}
        if error:
            end["error"] = error.content
        if trailers:
            end["metadata"] = trailers
        await self._write_envelope(_IS_END, _json(end))

    async def _start_stream(self) -> None:
        if not self._has_started:
            self._has_started = True
            await _start(self._send, 200, self._content_type, [*self._headers, ("x-accel-buffering", "no")])

    async def _write_envelope(self, flags: int, data: bytes) -> None:
        await self._start_stream()
        body = _ENVELOPE.pack(flags, len(data)) + data
        await self._send({"type": "http.response.body", "body": body, "more_body": flags != _IS_END})


async def _start(send: Send, status: int, content_type: str, metadata: _Metadata) -> None:
    headers = [("content-type", content_type), ("cache-control", "no-store"), *SECURITY_HEADERS.items(), *metadata]
    encoded = [(key.encode(), value.encode()) for key, value in headers]
    await send({"type": "http.response.start", "status": status, "headers": encoded})


def _content_type_of(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def _json(content: object) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode()


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode().rstrip("=")
