"""Runs a server in this process. It is imported only then, as the server takes long to load."""

import logging
import os
import sys
from dataclasses import dataclass, replace

from batchctl import __version__, units
from batchctl.api.server import Startup, serve
from batchctl.app.app import App
from batchctl.app.settings import Address, Settings
from batchctl.client.errors import BatchctlError
from batchctl.core.checks import check_resource_name
from batchctl.core.errors import CannotServe, Refusal
from batchctl.core.spec import MILLI
from batchctl.home import Home

logger = logging.getLogger("batchctl")


@dataclass(frozen=True)
class Offer:
    """What the server is to offer. None is all that it finds."""

    cpus: float | None
    memory: int | None
    gpus: int | None
    gpu_ids: list[str] | None
    totals: dict[str, int]


def serve_in_foreground(home: Home, listen: str, offer: Offer, queue_within: float | None) -> None:
    _set_up_logging()
    try:
        path = os.environ.get("PATH", Settings().path)
        settings = Settings(listen=Address.parse(listen), cpus=offer.cpus, memory=offer.memory, path=path)
        settings = settings.with_gpus(offer.gpus, offer.gpu_ids)
        if queue_within is not None:
            settings = replace(settings, queue_within=queue_within)
        for name in offer.totals:
            check_resource_name("--resource", name)
        serve(home, settings, Startup(lambda address, app: _announce(home, address, app), totals=offer.totals))
    except Refusal as error:
        raise BatchctlError(str(error)) from None


def serve_on_demand(home_path: str, dispatch: bool, handicaps: list[str]) -> None:
    home = Home.locate(home_path)

    def on_ready(address: Address, app: App) -> None:
        with open(home.server_log, "ab") as log:
            os.dup2(log.fileno(), sys.stderr.fileno())
        _announce(home, address, app)
        for handicap in handicaps:
            logger.warning("tasks keep %s of the shell that started this server, until `batchctl stop`", handicap)

    _set_up_logging()
    try:
        serve(home, Settings.of_last_serve(home), Startup(on_ready, on_demand=True, dispatch=dispatch))
    except CannotServe as error:
        sys.exit(str(error))


def _set_up_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logger.setLevel(logging.INFO)


def _announce(home: Home, address: Address, app: App) -> None:
    cpus, gpus = units.count(app.capacity.cpu_milli / MILLI, "CPU"), units.count(len(app.capacity.gpus), "GPU")
    offer = f"{cpus}, {units.size(app.capacity.memory)} and {gpus}"
    logger.info("batchctl %s serves %s with %s on %s", __version__, home.path, offer, address)
