"""A channel to a server, and the rules for trying a call again."""

import os
import time
from collections.abc import Callable, Iterator
from typing import Any, Self

import grpc

from batchctl.client import autostart
from batchctl.client.errors import BatchctlError, InvalidRequest, NotFound, Unavailable
from batchctl.home import Home, socket_path
from batchctl.v1.admin_service_pb2 import GetServerRequest
from batchctl.v1.admin_service_pb2_grpc import AdminServiceStub
from batchctl.v1.job_service_pb2_grpc import JobServiceStub

_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
]
_RETRY_DELAY = 0.1
_CALL_DEADLINE = 60.0
_CALL_PATIENCE = 5.0
_ERRORS: dict[grpc.StatusCode, type[BatchctlError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidRequest,
    grpc.StatusCode.ALREADY_EXISTS: InvalidRequest,
    grpc.StatusCode.FAILED_PRECONDITION: InvalidRequest,
    grpc.StatusCode.RESOURCE_EXHAUSTED: InvalidRequest,
    grpc.StatusCode.NOT_FOUND: NotFound,
}
_SERVER_IS_AWAY = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


class Stubs:
    def __init__(self, channel: grpc.Channel) -> None:
        self.jobs = JobServiceStub(channel)
        self.admin = AdminServiceStub(channel)


class Connection:
    """To the server at $BATCHCTL_SERVER, or else to the home's."""

    def __init__(self, on_notice: Callable[[str], None]) -> None:
        self.address = os.environ.get("BATCHCTL_SERVER")
        self.home = Home.locate()
        self._on_notice = on_notice
        self._channel: grpc.Channel | None = None
        self._home_fd: int | None = None
        self.has_been_answered = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._drop()

    def call(self, method: Callable[[Stubs], Any], request: object) -> Any:
        """Makes a short call that is safe to repeat, starting the home's server if need be."""
        give_up_at = time.monotonic() + _CALL_PATIENCE
        while True:
            if not self.address and not self._channel:
                autostart.ensure_server(self.home)
            try:
                reply = method(self._stubs())(request, timeout=_CALL_DEADLINE)
                self.has_been_answered = True
                return reply
            except grpc.RpcError as error:
                if error.code() not in _SERVER_IS_AWAY or time.monotonic() > give_up_at:
                    raise self._explain(error) from None
            self._drop()
            time.sleep(_RETRY_DELAY)

    def call_once(self, method: Callable[[Stubs], Any], request: object) -> Any:
        """Makes a call that may take long and must not be repeated."""
        try:
            return method(self._stubs())(request)
        except grpc.RpcError as error:
            raise self._explain(error) from None

    def persist(self, attempt: Callable[[Stubs], Iterator[Any]], until: float | None = None) -> Iterator[Any]:
        """Yields what `attempt` does, calling it again for as long as the server is away, or up to `until`.

        Once a server has answered, it starts no other: whoever stopped that one meant to.
        """
        if not self.has_been_answered:
            self.call(lambda stubs: stubs.admin.GetServer, GetServerRequest())
        has_said_so = False
        while True:
            try:
                yield from attempt(self._stubs())
                return
            except grpc.RpcError as error:
                if error.code() not in _SERVER_IS_AWAY or (until is not None and time.monotonic() > until):
                    raise self._explain(error) from None
            if not has_said_so:
                self._on_notice("the server is away. Jobs go on, and so will this command once it is back.")
                has_said_so = True
            self._drop()  # A new channel has no back-off to wait out.
            time.sleep(_RETRY_DELAY)

    def _stubs(self) -> Stubs:
        if self._channel is None:
            if not self.address:
                self._home_fd = self.home.open()
            target = self.address if self._home_fd is None else f"unix:{socket_path(self._home_fd)}"
            self._channel = grpc.insecure_channel(str(target), _OPTIONS)
            self._open_stubs = Stubs(self._channel)
        return self._open_stubs

    def _drop(self) -> None:
        if self._channel:
            self._channel.close()
        if self._home_fd is not None:
            os.close(self._home_fd)
        self._channel = self._home_fd = None

    def _explain(self, error: grpc.RpcError) -> BatchctlError:
        code, details, where = error.code(), error.details() or "", self.address or f"of {self.home.path}"
        if code is grpc.StatusCode.UNIMPLEMENTED:
            return BatchctlError(f"the server {where} is older than this client, or is not batchctl. Upgrade it.")
        if code is grpc.StatusCode.DEADLINE_EXCEEDED:
            return Unavailable(f"the server {where} did not answer in time.")
        if code in _SERVER_IS_AWAY:
            is_ours = details.startswith("the server")
            return Unavailable(details if is_ours else f"cannot reach the server {where}. Check that it runs.")
        return _ERRORS.get(code, BatchctlError)(details)
