"""Removes an attempt's containers, images and networks, and takes back the files that root wrote in them.

Before anything is made outside the attempt's directory, the command that removes it is recorded there. So one function
cleans up after a cancel, a timeout, a dead runner and a reboot, whatever the runtime. A server also cleans up after
the runners of earlier versions, so the records must stay readable.

The server's user cannot move an output, remove a volume or read an artifact that belongs to root. Only the engine may
change the owner, so `chown` runs in a container. It is the node's own program, as an image may have none.
"""

import json
import os
import re
import shlex
import shutil
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from batchctl.runner import files
from batchctl.runner.artifacts.search import Search
from batchctl.runner.containers.client import Client
from batchctl.runner.protocol import Launch

CHOWN_TIMEOUT = 300.0  # for one `chown`, of maybe millions of files
_LOADER = re.compile(r" (/\S*/ld-[^/\s]*\.so[\d.]*)$", re.MULTILINE)
_NO_SUCH = re.compile(
    r"no such (container|object|image|network)|no container with|image not known|network (\S+ )?not found", re.I
)
_SUFFIX = ".undo"
_TRIES, _PAUSE, _REMOVE_TIMEOUT = 4, 0.5, 30.0


def chown_command() -> tuple[list[str], list[str]]:
    """Returns the command, and the paths of the node that a container needs for it."""
    program = shutil.which("chown", path=os.defpath) or "/bin/chown"
    loader = _LOADER.search(Path("/proc/self/maps").read_text(errors="replace"))
    if not loader:
        return [program], [program]
    libraries = os.path.dirname(loader[1])
    return [loader[1], "--library-path", libraries, program], [libraries, program]


def has_foreign_files(top: str) -> bool:
    """Whether anything below the directory belongs to another user, or cannot be searched."""
    return os.path.isdir(top) and any(not status or status.st_uid != os.geteuid() for _, status in files.walk(top))


def unreadable_artifacts(launch: Launch, env: Mapping[str, str]) -> set[str]:
    """The files that match the job's patterns, and the directories on the way to them, that our user cannot read."""
    search = Search(launch["workdir"], [launch["home"]], warn=lambda _: None)
    found = [path for pattern in launch["artifacts"] for path in search.matches(pattern, env)]
    paths = (Path(launch["workdir"], path) for path in (*found, *search.denied))
    visible = (next(filter(os.path.exists, (path, *path.parents))) for path in paths)
    return {str(path) for path in visible if not os.access(path, os.R_OK)}


def record(directory: Path, name: str, client: Client, arguments: Sequence[str], if_foreign: str = "") -> None:
    """Commands run in the order of their names. One with `if_foreign` runs only if another user has files there."""
    command = {"program": client.program, "arguments": arguments, "env": client.env, "if_foreign": if_foreign}
    (directory / f"{name}{_SUFFIX}").write_text(json.dumps(command))


def undo(directory: Path, name: str) -> str | None:
    """Runs one recorded command. Returns a message for the user if that fails. Blocks."""
    path = directory / f"{name}{_SUFFIX}"
    try:
        command = json.loads(path.read_text())
    except (OSError, ValueError):  # The record is incomplete, so nothing was made.
        return None
    if (top := command.get("if_foreign")) and not has_foreign_files(top):
        return None
    client, arguments = Client(command["program"], command["env"]), command["arguments"]
    deadline = time.monotonic() + _REMOVE_TIMEOUT
    for _ in range(_TRIES):
        reply = client.call(arguments, CHOWN_TIMEOUT if top else _REMOVE_TIMEOUT)
        if reply.succeeded or _NO_SUCH.search(reply.errors):
            path.unlink(missing_ok=True)
            return None
        if time.monotonic() > deadline:
            break
        time.sleep(_PAUSE)  # Somebody else may be removing it.
    line = shlex.join([os.path.basename(client.program), *arguments])
    return f"`{line}` failed, so run it by hand: {reply.reason}"


def clean_up(directory: Path) -> list[str]:
    """Runs every recorded command, and removes the directory. Returns messages for the user. Blocks."""
    problems = [undo(directory, path.stem) for path in sorted(directory.glob(f"*{_SUFFIX}"))]
    files.remove_tree(directory)
    return [problem for problem in problems if problem]
