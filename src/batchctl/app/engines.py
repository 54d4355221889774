"""Makes the engine that the settings ask for."""

from batchctl import units
from batchctl.app.settings import Settings
from batchctl.core.cluster import Node
from batchctl.core.errors import CannotServe
from batchctl.engines.engine import Engine
from batchctl.engines.local.engine import LocalEngine
from batchctl.engines.ray.engine import RayEngine
from batchctl.engines.ray.heads import GivenHead, Head, OwnHead
from batchctl.home import Home
from batchctl.runner.protocol import LogLimits
from batchctl.store.reader import Reader


def engine_for(home: Home, settings: Settings, reader: Reader) -> Engine:
    log_limits = LogLimits(cap=settings.max_log_size, disk_floor=settings.min_free_disk)
    if settings.engine == "local":
        return LocalEngine(home.runners, home.server_log, _this_machine(settings), log_limits)
    head: Head
    if settings.ray_address:
        head = GivenHead(settings.ray_address, settings.ray_token_file)
    else:
        head = OwnHead(home.ray, _this_machine(settings))
    return RayEngine(head, home.ray, home.logs, log_limits, settings.ray_patience, reader.snapshot)


def check_handover(home: Home, settings: Settings, attempts_on_nodes: int) -> None:
    """One engine can neither find nor stop the attempts of the other."""
    last = home.last_engine.read_text() if home.last_engine.exists() else "local"
    if last != settings.engine:
        if attempts_on_nodes:
            raise CannotServe(
                f"the {last} engine still has {units.count(attempts_on_nodes, 'task')} of this home. Serve with "
                f"--engine {last} until they end, or end them with `batchctl stop --kill`."
            )
        home.last_engine.write_text(settings.engine)


def _this_machine(settings: Settings) -> Node:
    return Node(settings.capacity, dict(settings.labels))
