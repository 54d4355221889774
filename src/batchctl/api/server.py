"""Serves one home over gRPC, on a loopback port and on the Unix socket in the home."""

import asyncio
import errno
import os
import resource
import signal
import socket
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from batchctl.api import admin_service, job_service, node_service, reflection
from batchctl.api.handlers import handler_for
from batchctl.api.peers import Peers
from batchctl.api.skypilot import service as skypilot_service
from batchctl.app import tenancy
from batchctl.app.app import App, running_app
from batchctl.app.settings import Address, Settings
from batchctl.core.errors import CannotServe
from batchctl.home import Home, socket_path

_OPTIONS = [
    ("grpc.so_reuseport", 0),
    # Keepalive is set together with the client's: a ping that the other end finds too frequent is fatal.
    ("grpc.keepalive_time_ms", 300_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.http2.max_ping_strikes", 0),
    # Past its default of 1,000 calls that wait for the event loop, gRPC starts to cancel them.
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
]
_DESCRIPTORS_WANTED = 65_536
_LEAVING_GRACE = 1.0


@dataclass(frozen=True, slots=True)
class Startup:
    on_ready: Callable[[Address, App], None]
    # A server that a client starts takes a free port if its own is taken, and leaves the settings as they are.
    on_demand: bool = False
    dispatch: bool = True
    totals: Mapping[str, int] = field(default_factory=dict)  # of named resources, to set first


def serve(home: Home, settings: Settings, startup: Startup) -> None:
    """Returns when the server is told to leave. Raises CannotServe."""
    os.umask(0o077)
    _raise_descriptor_limit()
    try:
        tenancy.check_vacant(home)
        address = _free_address(settings.listen, startup.on_demand)
        tenancy.occupy(home)
        os.chdir("/")
        asyncio.run(_serve(home, settings, startup, address))
    except OSError as error:
        raise CannotServe(f"cannot use {error.filename or home.path}: {error.strerror}.") from error


async def _serve(home: Home, settings: Settings, startup: Startup, address: Address) -> None:
    server = grpc.aio.server(options=_OPTIONS)
    try:
        address = address._replace(port=server.add_insecure_port(str(address)))
    except RuntimeError:
        raise _port_taken(address) from None
    async with running_app(home, settings, dispatch=startup.dispatch) as app:
        with closing(Peers(address)) as peers:
            health_service = await _add_services(server, app, address, peers)
            server.add_insecure_port(f"unix:{socket_path(home.open())}")
            if not startup.on_demand:
                settings.remember(home)
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, app.should_leave.set)
            tenancy.watch_for_eviction(home, app.should_leave.set)
            for name, total in startup.totals.items():
                await app.commands.set_total(name, total)
            await server.start()
            startup.on_ready(address, app)
            await app.should_leave.wait()
            await health_service.enter_graceful_shutdown()
            app.watchers.close()
            await server.stop(_LEAVING_GRACE)


async def _add_services(server: grpc.aio.Server, app: App, address: Address, peers: Peers) -> health.aio.HealthServicer:
    services = {
        skypilot_service.DESCRIPTOR: skypilot_service.JobsService(app),
        job_service.DESCRIPTOR: job_service.JobService(app),
        node_service.DESCRIPTOR: node_service.NodeService(app),
        admin_service.DESCRIPTOR: admin_service.AdminService(app, address),
    }
    server.add_generic_rpc_handlers([handler_for(service, servicer, peers) for service, servicer in services.items()])
    names = [service.full_name for service in services]
    health_service = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    for name in names:
        await health_service.set(name, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable(server, [*names, health.SERVICE_NAME])
    return health_service


def _free_address(wanted: Address, or_any: bool) -> Address:
    """Tried before anything is touched, and because gRPC's own refusal is a page of logging with no cause."""
    with socket.socket(socket.AF_INET6 if ":" in wanted.host else socket.AF_INET) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(wanted)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise CannotServe(f"cannot listen on {wanted}: {error.strerror}. Choose another --listen.") from None
            if not or_any:
                raise _port_taken(wanted) from None
            return wanted._replace(port=0)
    return wanted


def _port_taken(address: Address) -> CannotServe:
    return CannotServe(f"{address} is already in use. Choose another port with --listen; port 0 takes a free one.")


def _raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _DESCRIPTORS_WANTED)), hard))
