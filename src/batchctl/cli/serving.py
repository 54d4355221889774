"""Runs a server in this process. It is imported only then, as the server takes long to load."""

import logging
import os
import sys
from dataclasses import replace

from batchctl import __version__
from batchctl.api.server import Startup, serve
from batchctl.app.app import App
from batchctl.app.settings import Address, Settings
from batchctl.client.errors import BatchctlError
from batchctl.core.errors import CannotServe
from batchctl.core.spec import MILLI
from batchctl.home import Home

logger = logging.getLogger("batchctl")


def serve_in_foreground(home: Home, listen: str, cpus: float | None, queue_within: float | None) -> None:
    _set_up_logging()
    try:
        settings = Settings(listen=Address.parse(listen), cpus=cpus, path=os.environ.get("PATH", Settings().path))
        if queue_within is not None:
            settings = replace(settings, queue_within=queue_within)
        serve(home, settings, Startup(lambda address, app: _announce(home, address, app)))
    except CannotServe as error:
        raise BatchctlError(str(error)) from None


def serve_on_demand(home_path: str, dispatch: bool) -> None:
    home = Home.locate(home_path)

    def on_ready(address: Address, app: App) -> None:
        with open(home.server_log, "ab") as log:
            os.dup2(log.fileno(), sys.stderr.fileno())
        _announce(home, address, app)

    _set_up_logging()
    try:
        serve(home, Settings.of_last_serve(home), Startup(on_ready, on_demand=True, dispatch=dispatch))
    except CannotServe as error:
        sys.exit(str(error))


def _set_up_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logger.setLevel(logging.INFO)


def _announce(home: Home, address: Address, app: App) -> None:
    cpus = app.capacity.cpu_milli / MILLI
    logger.info("batchctl %s serves %s with %g CPUs on %s", __version__, home.path, cpus, address)
