"""The gRPC channel that a connection's calls share, with its stubs. A channel that has failed is replaced."""

from __future__ import annotations

import os
import re
import threading
import weakref
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import import_module
from typing import TYPE_CHECKING

from batchctl.client.errors import BatchctlError, Unavailable
from batchctl.client.wire.endpoint import CHANNEL_OPTIONS, Endpoint
from batchctl.client.wire.transports import Transport
from batchctl.home import socket_path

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


class Channel:
    """A gRPC channel and its stubs. A stub is made on first use, since loading them all would slow every command."""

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
        verified = None if endpoint.credentials else endpoint.verified_address()
        self.address = verified or endpoint.address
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
    """A connection's current channel, and the failed ones that calls are still using."""

    def __init__(self, endpoint: Endpoint, transport: Transport) -> None:
        self._endpoint = endpoint
        self._transport = transport
        self._lock = threading.RLock()  # The garbage collector may end a forgotten stream while it is held.
        self._current: Channel | None = None
        self._retired: set[Channel] = set()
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
