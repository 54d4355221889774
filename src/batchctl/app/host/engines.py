"""Makes the engine that the settings ask for, and refuses to switch engines while tasks run."""

from importlib.util import find_spec

from batchctl import durable, units
from batchctl.app.config.settings import Settings
from batchctl.app.launching.scratch import user_files_of
from batchctl.core.model.cluster import Node
from batchctl.engines.engine import Engine
from batchctl.engines.local.engine import LocalEngine
from batchctl.engines.local.gpus import LocalGpus
from batchctl.engines.ray import heads
from batchctl.engines.ray.heads import GivenHead, Head
from batchctl.errors import CannotServe
from batchctl.home import Home
from batchctl.runner.protocol import LogLimits

_RAY_SERIES = "2.61"  # The driver imports Ray's internals, which change between minor versions.


def engine_for(home: Home, settings: Settings) -> Engine:
    log_limits = LogLimits(cap=settings.max_log_size, disk_floor=settings.min_free_disk)
    if settings.engine == "local":
        gpus = LocalGpus(settings.capacity.gpus, settings.ignored_gpu_programs)
        user_files = user_files_of(home, settings)
        return LocalEngine(home.runners, home.server_log, user_files, _this_machine(settings), gpus, log_limits)
    _check_ray()
    from batchctl.engines.ray.engine import RayEngine  # A local server does without it.

    head: Head
    if settings.ray_address:
        head = GivenHead(settings.ray_address, settings.ray_token_file)
    else:
        head = heads.OwnHead(home.ray, _this_machine(settings))
    return RayEngine(head, home.ray, home.logs, log_limits, settings.ray_timeout)


def check_handover(home: Home, settings: Settings, attempts_on_nodes: int) -> None:
    """One engine can neither find nor stop the attempts of the other, and nor can one Ray those of another."""
    last = last_engine(home)
    tasks = units.count(attempts_on_nodes, "task")
    remedy = "until they end, or end them with `batchctl stop --kill`."
    if attempts_on_nodes and last not in (None, settings.engine):
        raise CannotServe(f"the {last} engine still has {tasks} of this home. Serve with --engine {last} {remedy}")
    if settings.engine != "ray" or settings.ray_address:
        if attempts_on_nodes and heads.has_own_head(home.ray):
            raise CannotServe(f"the home's own Ray still has {tasks}. Serve with no --ray-address {remedy}")
        heads.stop_own_head(home.ray)
    if last != settings.engine:
        _record_engine(home, settings.engine)


def last_engine(home: Home) -> str | None:
    """The engine of the home's last server. None after a restore, when no engine knows the database's attempts."""
    if not home.last_engine.exists():
        return "local"
    return home.last_engine.read_text() or None


def disown_attempts(home: Home) -> None:
    """For a restore. Ray's agents no longer list the attempts that ended since, which would count as unstarted."""
    heads.record_agent(home.ray, "restored")
    _record_engine(home, "")


def _record_engine(home: Home, name: str) -> None:
    """Synced, since after a power cut an empty or missing file would let the wrong engine take over the attempts."""
    home.last_engine.write_text(name)
    for path in (home.last_engine, home.path):
        durable.sync(path)


def _check_ray() -> None:
    from importlib import metadata  # Slow to load, and a local server needs none of it.

    installed = next(iter(metadata.distributions(name="ray")), None)
    if not (installed and find_spec("ray")):
        raise CannotServe("--engine ray needs Ray. Install batchctl with its `ray` extra.")
    if not installed.version.startswith(f"{_RAY_SERIES}."):
        raise CannotServe(
            f"--engine ray needs Ray {_RAY_SERIES}, and {installed.version} is installed. "
            f"Run `pip install 'ray=={_RAY_SERIES}.*'` here and on every node."
        )


def _this_machine(settings: Settings) -> Node:
    return Node(settings.capacity, dict(settings.node_labels))
