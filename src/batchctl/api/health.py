"""gRPC's health service. The server is healthy while it can commit, until it begins to stop.

grpcio's own servicer remembers every name that was ever watched, so unauthenticated callers could fill memory with it.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Collection
from contextlib import aclosing
from typing import Any

from grpc_health.v1 import health_pb2
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from batchctl.api.auth import Call, for_anybody
from batchctl.app.app import App
from batchctl.errors import NotFound, quoted

DESCRIPTOR: Any = health_pb2.DESCRIPTOR.services_by_name["Health"]
METHODS = ("Check", "Watch")


class Health:
    def __init__(self, app: App, service_names: Collection[str]) -> None:
        self._app = app
        self._names = {"", *service_names}  # The empty name is the server as a whole.

    @for_anybody
    async def Check(self, request: HealthCheckRequest, call: Call) -> HealthCheckResponse:
        if request.service not in self._names:
            raise NotFound(
                f"there is no service {quoted(request.service)}. Leave it empty for the server.", field="service"
            )
        async with aclosing(self._statuses(request.service)) as statuses:
            return await anext(statuses)

    @for_anybody
    async def Watch(self, request: HealthCheckRequest, call: Call) -> AsyncIterator[HealthCheckResponse]:
        last = None
        async for status in self._statuses(request.service):
            if status != last:
                last = status
                yield status

    async def _statuses(self, name: str) -> AsyncGenerator[HealthCheckResponse]:
        """Yields the present status, and again whenever it may have changed."""
        async for is_writable in self._app.jobs.writability():
            if name not in self._names:
                yield HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN)
            elif is_writable and not self._app.stopping.is_set():
                yield HealthCheckResponse(status=HealthCheckResponse.SERVING)
            else:
                yield HealthCheckResponse(status=HealthCheckResponse.NOT_SERVING)
        yield HealthCheckResponse(status=HealthCheckResponse.NOT_SERVING)
