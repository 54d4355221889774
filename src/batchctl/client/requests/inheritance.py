"""What a job inherits from the submitting process: its directory, environment, umask and resource limits."""

import math
import os
import sys
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet

from batchctl.client import logger
from batchctl.client.errors import InvalidRequest
from batchctl.client.wire import autostart
from batchctl.client.wire.connection import Connection
from batchctl.home import Home
from batchctl.inputs import normalized
from batchctl.v1.spec_pb2 import Inheritance
from batchctl.wire_text import to_wire

_LIMITS = ("as", "core", "cpu", "data", "fsize", "memlock", "nofile", "nproc", "stack")
_COERCED_LOCALES = ("C.UTF-8", "C.utf8", "UTF-8")
_checked: WeakSet[Connection] = WeakSet()


def from_this_process() -> Inheritance:
    import resource  # Not on every system, but on every one that has a local server.

    status = dict(line.split(b":", 1) for line in Path("/proc/self/status").read_bytes().split(b"\n") if line)
    soft = {name: resource.getrlimit(getattr(resource, f"RLIMIT_{name.upper()}"))[0] for name in _LIMITS}
    return Inheritance(
        env={to_wire(key): to_wire(value) for key, value in _environment().items() if key},
        umask=int(status[b"Umask"], 8),  # os.umask could read it only by changing it, under other threads.
        # From Python 3.15 on, RLIM_INFINITY is 2**64 - 1, which the field cannot hold.
        limits={name: -1 if limit == resource.RLIM_INFINITY else limit for name, limit in soft.items()},
    )


def _environment() -> dict[str, str]:
    """Our variables, without the LC_CTYPE that Python gives itself when it starts in the C locale (PEP 538)."""
    env = dict(os.environ)
    if env.get("LC_CTYPE") in _COERCED_LOCALES and (sys.flags.utf8_mode or "PYTHONUTF8" in env):
        del env["LC_CTYPE"]
        for variable in Path("/proc/self/environ").read_bytes().split(b"\0"):  # as the process was started
            if variable.startswith(b"LC_CTYPE="):
                env["LC_CTYPE"] = os.fsdecode(variable.partition(b"=")[2])
    return env


def working_directory() -> str:
    """The working directory as the shell names it, without resolving symbolic links."""
    try:
        actual = os.getcwd()
    except FileNotFoundError:
        raise InvalidRequest("the current directory no longer exists. Change to one that does.") from None
    named = os.environ.get("PWD", "")
    return named if os.path.isabs(named) and os.path.realpath(named) == actual else actual


def absolute(path: str | os.PathLike[str]) -> str:
    """Makes the path absolute from the working directory."""
    whole = os.path.expanduser(path)
    if not os.path.isabs(whole):
        whole = os.path.join(working_directory(), whole)
    return normalized(whole)


async def ensure_rlimits(connection: Connection, inheritance: Inheritance) -> None:
    """Makes sure that the server's hard limits allow the job's soft ones, or warns. It checks once for each client.

    A server that started on demand has the hard limits of the first caller's shell, and only root could raise them. A
    caller with higher limits therefore restarts it. Running tasks go on and other clients reconnect.
    """
    if not (inheritance.limits and connection.endpoint.is_local) or connection in _checked:
        return
    _checked.add(connection)
    home = connection.endpoint.home
    if not _server_pid(home):  # Start it first, as another client with lower limits may be the one that does.
        await connection.connect()
    pid = _server_pid(home)
    if connection.starts_server and _capped(inheritance, pid) and _may_restart(home, pid, inheritance):
        await connection.transport.offload(lambda: autostart.restart(home, pid))
        pid = _server_pid(home)
    for name, highest in _capped(inheritance, pid).items():
        problem = f"tasks get {highest:,} for RLIMIT_{name.upper()}, as that is the server's hard limit"
        logger.warning("%s. This process has more. Start the server with a higher limit.", problem)


def _server_pid(home: Home) -> int:
    """0 if there is no server. The `resource` module then reports this process's own limits."""
    with suppress(OSError, ValueError):  # The submission will report what is wrong with the home.
        return int(home.server_pid() or 0)
    return 0


def _capped(inheritance: Inheritance, server: int) -> dict[str, float]:
    """The server's hard limits that are below the job's soft ones."""
    hard = _hard_limits(server, inheritance)
    return {name: limit for name, limit in hard.items() if limit < _amount(inheritance.limits[name])}


def _may_restart(home: Home, server: int, inheritance: Inheritance) -> bool:
    """Whether we may restart the server: only our own on-demand one, and only if no limit gets lower.

    Otherwise two shells would keep restarting it.
    """
    try:
        command = Path(f"/proc/{server}/cmdline").read_bytes()
        is_ours = home.path.stat().st_uid == os.geteuid()
    except OSError:
        return False
    is_on_demand = command.endswith(b"batchctl.server.daemon\0%s\0" % os.fsencode(home.path))
    ours, theirs = _hard_limits(os.getpid(), inheritance), _hard_limits(server, inheritance)
    return is_ours and is_on_demand and all(ours[name] >= limit for name, limit in theirs.items())


def _hard_limits(pid: int, inheritance: Inheritance) -> dict[str, float]:
    """That process's hard limit for each inherited one. Empty if it has gone, or is another user's."""
    import resource  # Not on every system, but on every one that has a local server.

    with suppress(OSError):
        numbers = {name: getattr(resource, f"RLIMIT_{name.upper()}") for name in inheritance.limits}
        return {name: _amount(resource.prlimit(pid, number)[1]) for name, number in numbers.items()}
    return {}


def _amount(limit: int) -> float:
    """A limit for comparing. No limit is -1, or 2**64 - 1 in the `resource` module of Python 3.15 and later."""
    return limit if 0 <= limit < 2**63 else math.inf
