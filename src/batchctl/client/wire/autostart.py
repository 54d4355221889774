"""Starts the server of a home that has none, exactly once however many clients find it missing.

It never does so for another user's home, or for one that is run as a service: that server would have other rights,
limits and settings than the operator gave it.
"""

import fcntl
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from batchctl.client import logger
from batchctl.client.errors import Unavailable, Unreachable
from batchctl.home import WARNING, Home, socket_path

# The server needs these to find the same Python installation. It inherits no other variable.
_KEPT_VARIABLES = ("HOME", "PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "LD_LIBRARY_PATH")
# If we are part of a task, this keeps its runner from ending the server along with it.
_OUTSIDE_ANY_TASK = {"BATCHCTL_ATTEMPT": "none"}
_START_TIMEOUT = 60.0
_POLL_INTERVAL = 0.02


def is_answering(home: Home) -> bool:
    """Whether a server accepts connections on the home's socket."""
    try:
        home_fd = home.open()
    except FileNotFoundError:
        return False
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.connect(socket_path(home_fd))
    except (FileNotFoundError, ConnectionError):
        return False
    finally:
        os.close(home_fd)
    return True


def ensure_server(home: Home, *, dispatch: bool = True) -> None:
    """Returns once the home has a server. Without `dispatch`, a new one starts no tasks."""
    if sys.platform != "linux":
        raise Unavailable("a server needs Linux. Set BATCHCTL_SERVER to the HOST:PORT of one.")
    try:
        if not is_answering(home):
            home.create()
            _check_may_start(home)
            with _start_lock(home):
                _start_unless_answering(home, dispatch)
    except OSError as error:
        raise Unavailable(f"cannot use the home {home.path}: {error.strerror}. Set BATCHCTL_HOME to another.") from None


def restart(home: Home, pid: int) -> None:
    """Replaces that server with one that has this process's hard limits, unless another client just has."""
    with _start_lock(home):  # Held from before the stop, or a client with lower limits could start the next one.
        if home.server_pid() == str(pid):
            logger.warning("restarting the server, whose hard limits (ulimit -H) are too low. Running tasks go on.")
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
            deadline = time.monotonic() + _START_TIMEOUT
            while home.server_pid() == str(pid) and time.monotonic() < deadline:
                time.sleep(_POLL_INTERVAL)
        _start_unless_answering(home, dispatch=True)


@contextmanager
def _start_lock(home: Home) -> Iterator[None]:
    lock = home.open()
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    finally:
        os.close(lock)


def _check_may_start(home: Home) -> None:
    """Raises Unreachable, on which a client waits a little: the service may just be starting."""
    with suppress(FileNotFoundError):
        advice = home.service.read_text(errors="replace").strip()
        raise Unreachable(f"the server of {home.path} runs as a service, and is down. {advice}")
    if home.path.stat().st_uid != os.geteuid():
        raise Unreachable(
            f"no server runs on {home.path}, which belongs to another user. "
            "Start it as that user, or set BATCHCTL_HOME to a home of your own."
        )


def _start_unless_answering(home: Home, dispatch: bool) -> None:
    deadline = time.monotonic() + _START_TIMEOUT
    while not is_answering(home):
        if time.monotonic() > deadline:
            raise Unavailable(f"the server of {home.path} does not answer. See {home.server_log}.")
        if home.has_server():  # It is starting or stopping.
            time.sleep(_POLL_INTERVAL)
        elif lines := _start(home, dispatch):
            if not home.has_server():
                raise Unavailable(f"cannot start a server: {lines[-1]}")
            for line in lines:
                if line.startswith(WARNING):
                    logger.warning("%s", line.removeprefix(WARNING))


def _start(home: Home, dispatch: bool) -> list[str]:
    """Returns the server's stderr once it is ready or has failed: its warnings, or at the end why it failed."""
    arguments = [str(home.path), *([] if dispatch else ["--no-dispatch"])]
    result = subprocess.run(
        [sys.executable, "-P", "-Xutf8", "-m", "batchctl.server.daemon", *arguments],
        env={name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ} | _OUTSIDE_ANY_TASK,
        cwd="/",
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        start_new_session=True,
        check=False,
    )
    return result.stderr.decode(errors="replace").strip().splitlines()
