"""Runs what listens on every address in namespaces of its own.

It has no network there but loopback, it can see and signal no process but its own, and none of those outlives it.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]

_NAMESPACES = ["--net", "--uts", "--pid", "--mount-proc", "--kill-child", *["--map-root-user"] * bool(os.geteuid())]
# The shell stays, as process 1, to reap orphans.
_SET_UP = 'hostname localhost && PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && "$@"; exit'
ENTER = ["unshare", *_NAMESPACES, "sh", "-c", _SET_UP, "sh"]


def call(function: Callable[..., Any], *arguments: object) -> Any:
    with tempfile.NamedTemporaryFile() as result:
        command = [*ENTER, sys.executable, "-m", __name__, result.name]
        subprocess.run(command, input=pickle.dumps((function, arguments)), stdout=sys.stderr, cwd=ROOT, check=True)
        return pickle.load(result)


if __name__ == "__main__":
    function, arguments = pickle.load(sys.stdin.buffer)
    Path(sys.argv[1]).write_bytes(pickle.dumps(function(*arguments)))
