"""Python loads this into the server and its runners, from their PYTHONPATH. So the product needs no hooks.

In the directory $FAULTS_CONTROL, `clock` holds the seconds to add to the time. A file in `armed` has the signal that
a process is to send itself at the point of that name. It is moved to `fired` as proof, with what the point has found.
"""

import functools
import importlib
import json
import mmap
import os
import struct
import sys
import time

from points import POINTS

# So that what is slow or rare happens often.
_SHORTENED = {
    "server": {
        "store.connections:BUSY_TIMEOUT": 0.2,
        "app.commits.loop:_RECOVERY_DELAY": 0.1,
        "engines.local.engine:_RESPAWN_DELAY": 0.1,
        "engines.local.placement:_CORES_FOR_THE_SERVER": -1,
        "data.log_segments:_FULL_AT": 4096,
    },
    "runner": {"runner.journal:_COMPACT_AT": 8 * 1024},
}


def _with_unsynced_commits(init):
    def unsynced(store, *arguments):
        init(store, *arguments)
        store.writing.connection.driver_connection.execute("PRAGMA synchronous=OFF")

    return unsynced


# $FAULTS_UNSYNCED names one of these, to show that power cuts find what was not synced.
_UNSYNCED = {
    ("server", "commits"): {"store.store:Store.__init__": _with_unsynced_commits},
    ("runner", "marks"): {
        "runner.journal:Journal.sync_written": lambda _: lambda journal: True,
        "runner.journal:_COMPACT_AT": lambda _: sys.maxsize,
    },
    ("runner", "outputs"): dict.fromkeys(["runner.linux:syncfs", "runner.linux:os.fsync"], lambda _: lambda fd: None),
}


def _replace(name, change):
    """Raises if there is no such name."""
    module, _, path = name.partition(":")
    *owners, attribute = path.split(".")
    owner = functools.reduce(getattr, owners, importlib.import_module(f"batchctl.{module}"))
    setattr(owner, attribute, change(getattr(owner, attribute)))


def _with_point(control, name, point, function):
    armed = f"{control}/armed/{name}"

    def fire(found):
        try:
            os.rename(armed, taken := f"{armed}.taken")
        except FileNotFoundError:
            return  # Another runner came first.
        with open(taken, "r+") as file:
            number = int(file.read())
            file.write(f" {json.dumps([os.getpid(), found])}")
        os.rename(taken, f"{control}/fired/{name}")
        os.kill(os.getpid(), number)

    @functools.wraps(function)
    def wrapper(*arguments, **options):
        found = os.access(armed, os.F_OK) and point.applies(*arguments)
        if found and point.when == "before":
            fire(found)
        result = function(*arguments, **options)
        if found:
            fire(found)
        return result

    return wrapper


def _install(control, process):
    with open(f"{control}/clock", "rb") as file:
        offset = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    true_time = time.time
    time.time = lambda: true_time() + struct.unpack_from("q", offset)[0]
    for name, value in _SHORTENED[process].items():
        _replace(name, lambda _, value=value: value)
    for name, change in _UNSYNCED.get((process, os.environ.get("FAULTS_UNSYNCED")), {}).items():
        _replace(name, change)
    for name, point in POINTS.items():
        if point.process == process:
            _replace(point.function, functools.partial(_with_point, control, name, point))
    if process == "server":
        importlib.import_module("restarts").fork_on_request()


try:
    if "batchctl.runner" in sys.orig_argv and "FAULTS_CONTROL" in os.environ:  # That of another OS user lacks it.
        _install(os.environ["FAULTS_CONTROL"], "runner")
    elif "serve" in sys.orig_argv:
        _install(os.environ["FAULTS_CONTROL"], "server")
except Exception:
    sys.excepthook(*sys.exc_info())
    os._exit(1)  # Python would go on without us.
