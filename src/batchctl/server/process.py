"""Runs a server in this process. It is imported only then, as the server takes long to load."""

import os
import sys
from contextlib import suppress
from urllib.parse import urlsplit

from batchctl import __version__, units
from batchctl.app.config.settings import Settings
from batchctl.app.config.sources import Invocation
from batchctl.app.host import systemd
from batchctl.app.monitoring import server_log
from batchctl.app.monitoring.server_log import logger
from batchctl.client.wire.autostart import WARNING
from batchctl.errors import CannotServe
from batchctl.home import Home
from batchctl.server.grpc_server import Listening, Startup, serve
from batchctl.spec.checks import check_resource_name
from batchctl.spec.spec import MILLI
from batchctl.web.listener import dashboard


def serve_in_foreground(
    home: Home, config: str | None, flags: dict[str, str], totals: dict[str, int], is_service: bool
) -> None:
    def on_ready(listening: Listening) -> None:
        invocation.remember(home)
        _announce(home, settings, listening, _other_ports(settings, listening))

    invocation = Invocation.of_serve(config, flags)
    settings = invocation.settings(home)
    for name in totals:
        check_resource_name("--resource", name)
    server_log.set_up(settings.log_format, settings.log_level)
    serve(home, settings, Startup(on_ready, dashboard, service_advice=systemd.how_to_start(is_service), totals=totals))


def serve_on_demand(home_path: str, dispatch: bool, inherited_limits: list[str]) -> None:
    def on_ready(listening: Listening) -> None:
        warnings = [
            f"tasks keep {one} of the shell that started this server, until `batchctl stop`" for one in inherited_limits
        ]
        warnings += _other_ports(settings, listening)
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
        serve(home, settings, Startup(on_ready, dashboard, on_demand=True, dispatch=dispatch))
    except CannotServe as error:
        sys.exit(str(error))


def _other_ports(settings: Settings, listening: Listening) -> list[str]:
    """A warning for each default port that was taken, unless `listen` asks for any free port."""
    warnings = []
    if settings.listen.port not in (0, listening.grpc.port):
        warnings.append(
            f"{settings.listen} is in use, so this server listens on {listening.grpc}. "
            f"Set `listen` in {settings.file} to give it a fixed port"
        )
    if settings.listen.port and settings.web and settings.web.port not in (0, urlsplit(listening.web_url).port):
        warnings.append(
            f"{settings.web} was in use, so the dashboard is at {listening.web_url}. "
            f"Set `web` in {settings.file} to give it a fixed port"
        )
    return warnings


def _announce(home: Home, settings: Settings, listening: Listening, warnings: list[str]) -> None:
    for warning in warnings:
        logger.warning("%s", warning)
    if listening.metrics:
        logger.info("metrics are at http://%s/metrics", listening.metrics)
    if settings.retention:
        logger.info("retention is on, in seconds, bytes and counts", extra=settings.retention)
    if not (settings.tls_cert or all(address.is_loopback for address in settings.addresses)):
        logger.warning("there is no TLS, so tokens and jobs cross the network in the clear")
    web = f": the dashboard at {listening.web_url} and gRPC" if listening.web_url else ""
    logger.info("batchctl %s serves %s with %s%s on %s", __version__, home.path, _offer(settings), web, listening.grpc)


def _offer(settings: Settings) -> str:
    if settings.ray_address:
        return f"Ray ({settings.ray_address})"
    capacity = settings.capacity
    cpus, gpus = units.count(capacity.cpu_milli / MILLI, "CPU"), units.count(len(capacity.gpus), "GPU")
    return f"{cpus}, {units.size(capacity.memory)} and {gpus}"
