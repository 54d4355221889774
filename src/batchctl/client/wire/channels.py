"""Keeps one channel to a server for all threads and tasks, and replaces it when the server goes away."""

import os
import threading
import weakref
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from batchctl.client.errors import BatchctlError, Unavailable
from batchctl.client.wire.endpoint import CHANNEL_OPTIONS, Endpoint
from batchctl.client.wire.transports import Transport
from batchctl.home import socket_path
from batchctl.v1.admin_service_pb2_grpc import AdminServiceStub
from batchctl.v1.artifact_service_pb2_grpc import ArtifactServiceStub
from batchctl.v1.job_service_pb2_grpc import JobServiceStub
from batchctl.v1.node_service_pb2_grpc import NodeServiceStub
from batchctl.v1.pipeline_service_pb2_grpc import PipelineServiceStub
from batchctl.v1.pool_service_pb2_grpc import PoolServiceStub
from batchctl.v1.token_service_pb2_grpc import TokenServiceStub


class Channel:
    def __init__(self, endpoint: Endpoint, transport: Transport) -> None:
        home_fd = _open_home(endpoint) if endpoint.is_local else None
        self._close_home = weakref.finalize(self, _close_home, home_fd)  # Also for a client that nobody closes.
        self._transport = transport
        target = str(endpoint.address) if home_fd is None else f"unix:{socket_path(home_fd)}"
        self._channel = transport.open(target, CHANNEL_OPTIONS, endpoint.credentials)
        self.jobs = JobServiceStub(self._channel)
        self.artifacts = ArtifactServiceStub(self._channel)
        self.pools = PoolServiceStub(self._channel)
        self.pipelines = PipelineServiceStub(self._channel)
        self.nodes = NodeServiceStub(self._channel)
        self.admin = AdminServiceStub(self._channel)
        self.tokens = TokenServiceStub(self._channel)
        self.borrowers = 0

    async def close(self) -> None:
        await self._transport.finish(self._channel.close())
        self._close_home()


class Channels:
    def __init__(self, endpoint: Endpoint, transport: Transport) -> None:
        self._endpoint = endpoint
        self._transport = transport
        self._lock = threading.RLock()  # The garbage collector may end a forgotten stream while it is held.
        self._current: Channel | None = None
        self._retired: set[Channel] = set()  # Calls are still under way on them.
        self._is_closed = False

    @property
    def needs_server(self) -> bool:
        """Whether the next call has to find the server anew."""
        return self._current is None and not self._is_closed

    @asynccontextmanager
    async def borrowed(self) -> AsyncIterator[Channel]:
        with self._lock:
            if self._is_closed:
                raise BatchctlError("the client is closed. Use its jobs inside its `with` block, or make another.")
            channel = self._current = self._current or Channel(self._endpoint, self._transport)
            channel.borrowers += 1
        try:
            yield channel
        finally:
            with self._lock:
                channel.borrowers -= 1
                is_unused = channel is not self._current and not channel.borrowers
                if is_unused:
                    self._retired.discard(channel)
            if is_unused:
                await channel.close()

    def retire(self, channel: Channel) -> None:
        """Later calls get a new channel, which has no back-off to wait out. The last borrower closes this one."""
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
