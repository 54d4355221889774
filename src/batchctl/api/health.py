"""gRPC's health service. The server is healthy while it can commit, until it begins to leave."""

import asyncio
from collections.abc import Collection

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckResponse

from batchctl.app.app import App

SERVICE_NAME = health.SERVICE_NAME


def start(server: grpc.aio.Server, names: Collection[str], app: App) -> asyncio.Task[None]:
    """Adds the service. Returns the task that keeps it current."""
    service = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(service, server)

    async def keep_current() -> None:
        async for is_writable in app.queries.writability():
            for name in (health.OVERALL_HEALTH, *names):
                await service.set(name, HealthCheckResponse.SERVING if is_writable else HealthCheckResponse.NOT_SERVING)
        await service.enter_graceful_shutdown()

    return asyncio.create_task(keep_current())
