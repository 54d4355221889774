"""The two ways to run a server in this process, and what each prints once it is ready.

Import this module only to run a server, since it takes long to load.
"""

import os
import sys
from contextlib import suppress

from batchctl import __version__, units
from batchctl.app.config.settings import Settings
from batchctl.app.config.sources import Invocation
from batchctl.app.host import systemd
from batchctl.app.monitoring import server_log
from batchctl.app.monitoring.server_log import logger
from batchctl.errors import CannotServe
from batchctl.home import WARNING, Home
from batchctl.server import ports
from batchctl.server.lifecycle import Startup, serve
from batchctl.server.ports import Addresses
from batchctl.spec.checks import check_resource_name
from batchctl.spec.spec import MILLI


def serve_in_foreground(
    home: Home, config: str | None, flags: dict[str, str], totals: dict[str, int], is_service: bool
) -> None:
    """For `batchctl serve`. `totals` are those of named resources."""

    def on_ready(listening: Addresses) -> None:
        invocation.remember(home)
        _announce(home, settings, listening, ports.warnings(settings, listening))

    invocation = Invocation.of_serve(config, flags)
    settings = invocation.settings(home)
    for name in totals:
        check_resource_name("--resource", name)
    server_log.set_up(settings.log_format, settings.log_level)
    serve(home, settings, Startup(on_ready, service_advice=systemd.how_to_start(is_service), resource_totals=totals))


def serve_on_demand(home_path: str, dispatch: bool, inherited_limits: list[str]) -> None:
    """For a server that a client has started. Its stderr is that client's pipe until it is ready."""

    def on_ready(listening: Addresses) -> None:
        warnings = [
            f"tasks keep {limit} of the shell that started this server, until `batchctl stop`"
            for limit in inherited_limits
        ]
        warnings += ports.warnings(settings, listening)
        with suppress(OSError):  # The client may have left.
            sys.stderr.writelines(f"{WARNING}{warning}\n" for warning in warnings)
            sys.stderr.flush()
        server_log.set_up(settings.log_format, settings.log_level, home.server_log)
        with open(home.server_log, "ab") as log:
            os.dup2(log.fileno(), sys.stderr.fileno())
        _announce(home, settings, listening, warnings)

    home = Home.locate(home_path)
    try:
        settings = Invocation.of_last_serve(home).settings(home)
        serve(home, settings, Startup(on_ready, on_demand=True, dispatch=dispatch))
    except CannotServe as error:
        sys.exit(str(error))


def _announce(home: Home, settings: Settings, listening: Addresses, warnings: list[str]) -> None:
    for warning in warnings:
        logger.warning("%s", warning)
    if listening.metrics:
        logger.info("metrics are at http://%s/metrics", listening.metrics)
    if settings.retention:
        logger.info("retention is on, in seconds, bytes and counts", extra=settings.retention)
    if not (settings.tls_cert or all(address.is_loopback for address in settings.addresses)):
        logger.warning("there is no TLS, so tokens and jobs cross the network in the clear")
    web = f": the dashboard at {listening.web_url} and gRPC" if listening.web_url else ""
    capacity = _describe_capacity(settings)
    logger.info("batchctl %s serves %s with %s%s on %s", __version__, home.path, capacity, web, listening.grpc)


def _describe_capacity(settings: Settings) -> str:
    if settings.ray_address:
        return f"Ray ({settings.ray_address})"
    capacity = settings.capacity
    cpus = units.count(capacity.cpu_milli / MILLI, "CPU")
    gpus = units.count(len(capacity.gpus), "GPU")
    return f"{cpus}, {units.size(capacity.memory)} and {gpus}"
