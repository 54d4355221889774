"""Serves one home over gRPC, on a port and on the Unix socket in the home."""

import asyncio
import errno
import gc
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, closing, contextmanager
from dataclasses import dataclass, field

import grpc

from batchctl.api import health, reflection, tls
from batchctl.api.auth import Authenticator, Peers, announced
from batchctl.api.middleware import Middleware
from batchctl.api.services import (
    admin_service,
    artifact_service,
    blob_service,
    exec_group_service,
    exec_service,
    executor_service,
    job_service,
    limit_service,
    node_service,
    notifier_service,
    pipeline_service,
    pool_service,
    result_service,
    schedule_service,
    service_service,
    token_service,
    usage_service,
)
from batchctl.app.app import App, running_app
from batchctl.app.config.settings import DEFAULT_WEB, Settings
from batchctl.app.config.values import Address
from batchctl.app.host import home_lock
from batchctl.app.principals import own_user
from batchctl.compat.cloudbatch.loading import CloudBatch
from batchctl.compat.skypilot import service as skypilot_service
from batchctl.engines.local.machine import raise_descriptor_limit
from batchctl.errors import CannotServe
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
    # With its probing, gRPC buffers megabytes of each message that nobody has asked for yet. Without, 64 KiB.
    ("grpc.http2.bdp_probe", 0),
]
# Older versions of gRPC may inflate a compressed message whole before they check its size: 16 MiB can become 16 GiB.
if tuple(map(int, grpc.__version__.split(".")[:2])) < (1, 86):
    _OPTIONS.append(("grpc.compression_enabled_algorithms_bitset", 1 << grpc.Compression.NoCompression))
_GC_THRESHOLD = 20_000
# The event loop gives up the GIL at each system call, and a busy thread then keeps it for this long. Python's is 5 ms.
_SWITCH_INTERVAL = 0.0005
_SHUTDOWN_GRACE = 1.0
_LEAST_SIZE_FOR_GRPC_TO_REFUSE = 16 * 1024 * 1024


@dataclass(frozen=True, slots=True)
class Listening:
    grpc: Address
    metrics: Address | None
    web_url: str = ""


@dataclass(frozen=True, slots=True)
class Startup:
    on_ready: Callable[[Listening], None]
    # Serves the dashboard at an address, or near it if that is taken, and yields its URL.
    dashboard: Callable[[Home, App, Middleware, Address], AbstractAsyncContextManager[str]]
    on_demand: bool = False  # A server that a client starts takes a free port if the default one is taken.
    service_advice: str = ""  # how to start the server, if a service manager runs it
    dispatch: bool = True
    totals: Mapping[str, int] = field(default_factory=dict)  # of named resources, to set first


def serve(home: Home, settings: Settings, startup: Startup) -> None:
    """Returns when the server has shut down. Raises CannotServe."""
    os.umask(0o077)
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # Otherwise anybody could fill the log with failed handshakes.
    raise_descriptor_limit()
    sys.setswitchinterval(_SWITCH_INTERVAL)
    _tune_garbage_collector()
    try:
        home_lock.check_owner(home)
        home_lock.check_no_server(home)
        home_lock.check_whole(home)
        credentials = tls.credentials(settings)
        # Only the default address falls back to a free port. A configured one is another object, even if equal.
        wanted = Listening(
            _free_address(settings.listen, "listen", startup.on_demand and settings.listen is Settings.listen),
            settings.metrics and _free_address(settings.metrics, "metrics", or_any=False),
        )
        if settings.web:
            _free_address(settings.web, "web", settings.web is DEFAULT_WEB)
        home_lock.lock(home)
        if startup.service_advice:
            home_lock.mark_as_service(home, startup.service_advice)
        os.chdir("/")
        asyncio.run(_serve(home, settings, startup, wanted, credentials))
    except OSError as error:
        raise CannotServe(f"cannot use {error.filename or home.path}: {error.strerror}.") from error


async def _serve(
    home: Home, settings: Settings, startup: Startup, wanted: Listening, credentials: grpc.ServerCredentials | None
) -> None:
    # gRPC's own refusal of a large request names no setting, so it is left only the very large.
    largest = max(2 * settings.max_request_size, _LEAST_SIZE_FOR_GRPC_TO_REFUSE)
    server = grpc.aio.server(options=[*_OPTIONS, ("grpc.max_receive_message_length", largest)])
    address = _add_port(server, wanted.grpc, credentials)
    async with AsyncExitStack() as stack:
        running = running_app(home, settings, dispatch=startup.dispatch, address=str(address))
        app = await stack.enter_async_context(running)
        peers = None if settings.needs_token else stack.enter_context(closing(Peers(address)))
        authenticator = Authenticator(app, peers)
        middleware, web_url = Middleware(app, authenticator), ""
        if settings.web:
            web_url = await stack.enter_async_context(startup.dashboard(home, app, middleware, settings.web))
        app.notifiers.web_url = web_url
        stack.enter_context(_services(server, app, address, web_url, middleware, authenticator))
        server.add_insecure_port(f"unix:{socket_path(home.open())}")
        metrics = stack.enter_context(app.metrics.served_on(wanted.metrics)) if app.metrics and wanted.metrics else None
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, app.stopping.set)
        home_lock.watch_for_deletion(home, app.stopping.set)
        for name, total in startup.totals.items():
            await app.nodes.set_total(name, total, own_user())
        _tune_garbage_collector()
        await server.start()
        stack.push_async_callback(server.stop, _SHUTDOWN_GRACE)
        if peers and settings.runs_as_submitter:
            stack.enter_context(announced(address))  # Last, so that it ends before anybody else can take the port.
        startup.on_ready(Listening(address, metrics, web_url))
        await app.stopping.wait()
        app.watchers.close()


def _add_port(server: grpc.aio.Server, wanted: Address, credentials: grpc.ServerCredentials | None) -> Address:
    try:
        port = (
            server.add_secure_port(str(wanted), credentials) if credentials else server.add_insecure_port(str(wanted))
        )
    except RuntimeError:
        raise _port_taken(wanted, "listen") from None
    return wanted._replace(port=port)


@contextmanager
def _services(
    server: grpc.aio.Server,
    app: App,
    address: Address,
    web_url: str,
    middleware: Middleware,
    authenticator: Authenticator,
) -> Iterator[None]:
    services = {
        skypilot_service.DESCRIPTOR: skypilot_service.JobsService(app),
        job_service.DESCRIPTOR: job_service.JobService(app),
        exec_service.DESCRIPTOR: exec_service.ExecService(app),
        exec_group_service.DESCRIPTOR: exec_group_service.ExecGroupService(app),
        artifact_service.DESCRIPTOR: artifact_service.ArtifactService(app),
        blob_service.DESCRIPTOR: blob_service.BlobService(app),
        pipeline_service.DESCRIPTOR: pipeline_service.PipelineService(app),
        pool_service.DESCRIPTOR: pool_service.PoolService(app),
        schedule_service.DESCRIPTOR: schedule_service.ScheduleService(app),
        service_service.DESCRIPTOR: service_service.ServiceService(app),
        node_service.DESCRIPTOR: node_service.NodeService(app),
        usage_service.DESCRIPTOR: usage_service.UsageService(app),
        result_service.DESCRIPTOR: result_service.ResultService(app),
        executor_service.DESCRIPTOR: executor_service.ExecutorService(app),
        limit_service.DESCRIPTOR: limit_service.LimitService(app),
        notifier_service.DESCRIPTOR: notifier_service.NotifierService(app),
        token_service.DESCRIPTOR: token_service.TokenService(app),
        admin_service.DESCRIPTOR: admin_service.AdminService(app, address, web_url),
    }
    cloud_batch = CloudBatch(app, middleware, authenticator)
    names = [service.full_name for service in services]
    described = reflection.Reflection([*names, health.DESCRIPTOR.full_name], cloud_batch)
    checks = health.Health(app, [*names, *cloud_batch.service_names])
    server.add_generic_rpc_handlers(
        [
            *(middleware.handler_for(service, servicer) for service, servicer in services.items()),
            middleware.handler_for(health.DESCRIPTOR, checks, health.METHODS),
            middleware.handler_for(reflection.DESCRIPTOR, described),
            cloud_batch,
        ]
    )
    with closing(cloud_batch):
        yield


def _free_address(wanted: Address, setting: str, or_any: bool) -> Address:
    """Tried before anything is touched, and because gRPC's own refusal is a page of logging with no cause."""
    with socket.socket(wanted.family) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(wanted)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise CannotServe(f"cannot listen on {wanted}: {error.strerror}. Choose another --{setting}.") from None
            if not or_any:
                raise _port_taken(wanted, setting) from None
            return wanted._replace(port=0)
    return wanted


def _port_taken(address: Address, setting: str) -> CannotServe:
    return CannotServe(
        f"{address} is already in use. Free it, or choose another port with `batchctl serve --{setting}` or the "
        f"setting {setting}; port 0 takes a free one."
    )


def _tune_garbage_collector() -> None:
    """Each commit holds thousands of short-lived records, for which Python would walk all modules again and again."""
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)
    gc.enable()
