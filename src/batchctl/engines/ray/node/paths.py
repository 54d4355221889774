"""Fits the paths of a launch, which are the server's, to this node."""

import os
from pathlib import Path
from typing import Any

from batchctl.runner.protocol import Assignment, Launch
from batchctl.runner.spawn import quoted

# The keys, at any depth of a launch, whose values are paths.
_PATHS = {"workdir", "script_path", "source", "target", "copy_of", "roots", "PWD"}
# Has `batchctl/worker.py` and no `__init__.py`, so Python prefers a full installation wherever on its path that is.
_LENT = str(Path(__file__).parents[3] / "lent")


def fitted(launch: Launch, copy: str | None) -> Launch:
    """`copy` takes the place of the working directory."""
    env, workdir = launch["env"], launch["workdir"].rstrip("/")
    # The node's programs, such as its Python, may lie elsewhere than the submitter's.
    directories = [*env.get("PATH", os.defpath).split(":"), *os.environ.get("PATH", os.defpath).split(":")]
    own = {"PATH": ":".join(dict.fromkeys(directories))}
    if launch["worker"]:
        own["PYTHONPATH"] = ":".join(filter(None, (env.get("PYTHONPATH"), _LENT)))
    if not os.path.isdir(env.get("HOME", "/")):
        own["HOME"] = os.path.expanduser("~")
        copy = copy or (own["HOME"] if workdir == env["HOME"].rstrip("/") else None)
    moved: Launch = _moved(launch, workdir, copy, is_path=False) if copy else launch
    return moved | {"env": moved["env"] | own}


def _moved(value: Any, old: str, new: str, is_path: bool) -> Any:
    if isinstance(value, dict):
        return {key: _moved(part, old, new, key in _PATHS) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_moved(part, old, new, is_path) for part in value]
    return f"{new}{value.removeprefix(old)}" if is_path and f"{value}/".startswith(f"{old}/") and value else value


def find_input(assignment: Assignment, workdir: str, copy: str | None) -> str | None:
    """Points BATCH_INPUT at the copy if only that has the file. Returns what is wrong, if neither has."""
    path = assignment["identity"]["BATCH_INPUT"]
    if os.path.lexists(path):
        return None
    in_copy = copy and path.startswith(f"{workdir}/") and f"{copy}{path.removeprefix(workdir)}"
    if in_copy and os.path.lexists(in_copy):
        assignment["identity"]["BATCH_INPUT"] = in_copy
        return None
    return f"cannot see the input {quoted(path)}. Put it on a shared file system, or in the working directory."


def check_output_dir(launch: Launch) -> str | None:
    """The driver has made it, so a node that shares it finds it."""
    if launch["output_dir"] and not os.path.isdir(launch["output_dir"]):
        directory = quoted(launch["output_dir"])
        return f"cannot see the output directory {directory}. Put it on a shared file system, or use --artifact."
    return None
