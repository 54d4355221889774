"""Starts the server of a home that has none, exactly once however many clients find it missing."""

import fcntl
import os
import socket
import subprocess
import sys
import time

from batchctl.client.errors import Unavailable
from batchctl.home import Home, socket_path

# What the server needs in order to be the same Python program. It keeps nothing else of whoever starts it.
_KEPT_VARIABLES = ("HOME", "PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "LD_LIBRARY_PATH")
# If we are part of a task, this keeps its runner from ending the server along with it.
_NOBODYS_TO_END = {"BATCHCTL_ATTEMPT": "none"}
_PATIENCE = 60.0
_LOOK_AGAIN_DELAY = 0.02


def is_answering(home: Home) -> bool:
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
    if sys.platform != "linux":
        raise Unavailable("a server needs Linux. Set BATCHCTL_SERVER to the HOST:PORT of one.")
    try:
        if not is_answering(home):
            home.create()
            with open(home.start_lock, "a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                _start_unless_answering(home, dispatch)
    except OSError as error:
        raise Unavailable(f"cannot use the home {home.path}: {error.strerror}. Set BATCHCTL_HOME to another.") from None


def _start_unless_answering(home: Home, dispatch: bool) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not is_answering(home):
        if time.monotonic() > deadline:
            raise Unavailable(f"the server of {home.path} does not answer. See {home.server_log}.")
        if home.has_server():  # It is just starting or leaving.
            time.sleep(_LOOK_AGAIN_DELAY)
        elif (complaint := _start(home, dispatch)) and not home.has_server():
            raise Unavailable(f"cannot start a server: {complaint}")


def _start(home: Home, dispatch: bool) -> str:
    """Returns once the server is ready, or with why it is not. It lets go of its stderr either way."""
    arguments = [str(home.path), *([] if dispatch else ["--no-dispatch"])]
    result = subprocess.run(
        [sys.executable, "-P", "-Xutf8", "-m", "batchctl.cli.daemon", *arguments],
        env={name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ} | _NOBODYS_TO_END,
        cwd="/",
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        start_new_session=True,
        check=False,
    )
    return result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
