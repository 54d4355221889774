"""Starts the parts of a server in order, waits until it is told to stop, and stops them in reverse."""

import asyncio
import gc
import os
import signal
import sys
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack, closing

import grpc
from msgspec import Struct

from batchctl.api import tls
from batchctl.api.auth import Authenticator, Peers, announced
from batchctl.api.middleware import Middleware
from batchctl.app.app import running_app
from batchctl.app.config.settings import Settings
from batchctl.app.host import home_lock
from batchctl.app.principals import own_user
from batchctl.engines.local.machine import raise_descriptor_limit
from batchctl.errors import CannotServe
from batchctl.home import Home, socket_path
from batchctl.server import grpc_server, ports
from batchctl.server.ports import Addresses
from batchctl.web.listener import dashboard

_GC_THRESHOLD = 20_000
# The event loop gives up the GIL at each system call, and a busy thread then keeps it for this long. Python's is 5 ms.
_SWITCH_INTERVAL = 0.0005
_SHUTDOWN_GRACE = 1.0


class Startup(Struct, frozen=True):
    """What differs between `batchctl serve` and a server that a client starts on demand."""

    on_ready: Callable[[Addresses], None]
    on_demand: bool = False  # Such a server takes a free port if the default one is taken.
    service_advice: str = ""  # how to start the server, if a service manager runs it
    dispatch: bool = True  # whether it starts tasks
    resource_totals: Mapping[str, int] = {}  # of named resources, which are set before the first call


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
        wanted = ports.choose(settings, on_demand=startup.on_demand)
        home_lock.lock(home)
        if startup.service_advice:
            home_lock.mark_as_service(home, startup.service_advice)
        os.chdir("/")
        asyncio.run(_serve(home, settings, startup, wanted, credentials))
    except OSError as error:
        raise CannotServe(f"cannot use {error.filename or home.path}: {error.strerror}.") from error


async def _serve(
    home: Home, settings: Settings, startup: Startup, wanted: Addresses, credentials: grpc.ServerCredentials | None
) -> None:
    server = grpc_server.create(settings)
    address = grpc_server.add_port(server, wanted.grpc, credentials)
    async with AsyncExitStack() as stack:
        running = running_app(home, settings, dispatch=startup.dispatch, address=str(address))
        app = await stack.enter_async_context(running)
        peers = None if settings.needs_token else stack.enter_context(closing(Peers(address)))
        authenticator = Authenticator(app, peers)
        middleware = Middleware(app, authenticator)

        web_url = ""
        if settings.web:
            web_url = await stack.enter_async_context(dashboard(home, app, middleware, settings.web))
        app.notifiers.web_url = web_url
        stack.enter_context(grpc_server.services_added(server, app, middleware, authenticator, address, web_url))
        server.add_insecure_port(f"unix:{socket_path(home.open())}")
        metrics_address = None
        if app.metrics and wanted.metrics:
            metrics_address = stack.enter_context(app.metrics.served_on(wanted.metrics))

        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, app.stopping.set)
        home_lock.watch_for_deletion(home, app.stopping.set)
        for name, total in startup.resource_totals.items():
            await app.nodes.set_total(name, total, own_user())
        _tune_garbage_collector()

        await server.start()
        stack.push_async_callback(server.stop, _SHUTDOWN_GRACE)
        if peers and settings.runs_as_submitter:
            stack.enter_context(announced(address))  # Last, so that it ends before anybody else can take the port.
        startup.on_ready(Addresses(address, metrics_address, web_url))
        await app.stopping.wait()
        app.watchers.close()


def _tune_garbage_collector() -> None:
    """Keeps the collector away from what is loaded so far, and makes it run less often.

    Each commit holds thousands of short-lived records, for which it would otherwise walk all modules again and again.
    """
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)
    gc.enable()
