"""Fits the paths of a launch, which are the server's, to this node."""

import os

from batchctl.runner.protocol import Assignment, Launch
from batchctl.runner.spawn import quoted


def settle_in(launch: Launch, copy: str | None) -> None:
    env = launch["env"]
    if not os.path.isdir(env.get("HOME", "/")):
        if launch["workdir"].rstrip("/") == env["HOME"].rstrip("/"):
            copy = copy or os.path.expanduser("~")
        env["HOME"] = os.path.expanduser("~")
    if copy:
        launch["workdir"] = env["PWD"] = copy
    # The node's programs, such as its Python, may lie elsewhere than the submitter's.
    directories = [*env.get("PATH", os.defpath).split(":"), *os.environ.get("PATH", os.defpath).split(":")]
    env["PATH"] = ":".join(dict.fromkeys(directories))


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
