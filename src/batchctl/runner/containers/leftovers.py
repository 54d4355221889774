"""Whatever is made outside an attempt's directory is first noted in it, with the command that removes it.

So one function cleans up after a cancel, a timeout, a dead runner and a reboot, and needs to know no runtime.
A server clears up after the runners of earlier versions too, so the notes must stay readable.
"""

import json
import os
import re
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from batchctl.runner.containers.client import Client

_NO_SUCH = re.compile(r"no such (container|object|image)|no container with|image not known", re.IGNORECASE)
_SUFFIX = ".undo"
_TRIES, _PAUSE, _PATIENCE = 4, 0.5, 30.0


def note(directory: Path, name: str, client: Client, arguments: Sequence[str]) -> None:
    """Things are removed in the order of their names."""
    command = {"program": client.program, "arguments": arguments, "env": client.env}
    (directory / f"{name}{_SUFFIX}").write_text(json.dumps(command))


def remove(directory: Path, name: str) -> str | None:
    """Blocks. Returns what to tell the user, if it is still there."""
    path = directory / f"{name}{_SUFFIX}"
    try:
        command = json.loads(path.read_text())
    except (OSError, ValueError):  # The note is not whole, so the thing was never made.
        return None
    client, arguments = Client(command["program"], command["env"]), command["arguments"]
    deadline = time.monotonic() + _PATIENCE
    for _ in range(_TRIES):
        reply = client.call(arguments, _PATIENCE)
        if reply.is_good or _NO_SUCH.search(reply.errors):
            path.unlink(missing_ok=True)
            return None
        if time.monotonic() > deadline:
            break
        time.sleep(_PAUSE)  # Somebody else may be removing it.
    line = " ".join([os.path.basename(client.program), *arguments])
    return f"`{line}` failed, so run it by hand: {reply.complaint}"


def clear_away(directory: Path) -> list[str]:
    """Blocks. Returns what to tell the user."""
    troubles = [remove(directory, path.stem) for path in sorted(directory.glob(f"*{_SUFFIX}"))]
    shutil.rmtree(directory, ignore_errors=True)
    if directory.exists():
        _open_up(directory)
        shutil.rmtree(directory, ignore_errors=True)
    return [trouble for trouble in troubles if trouble]


def _open_up(directory: Path) -> None:
    """An overlay leaves a directory that nobody may enter, and a task may too."""
    for parent, names, _ in os.walk(directory):
        for path in (os.path.join(parent, name) for name in names):
            if not os.path.islink(path):
                with suppress(OSError):
                    os.chmod(path, 0o700)
