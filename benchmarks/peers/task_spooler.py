"""task-spooler, whose clients run the jobs themselves, each when its server says so."""

import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.machine import SLOTS, TASK_ENVIRONMENT
from benchmarks.peers import starters


def rate(directory: Path, count: int) -> float:
    """A waiting job is a process with a connection, and each slows the server. So its queue is fed as it drains."""
    with _serving(directory) as env:
        command = ["xargs", "-n1", f"-P{2 * SLOTS}", "tsp", "-f", *starters.COMMAND]
        took = starters.seconds_for_lines(command, count, directory / "ids", **env)
    starters.check_outputs(directory.glob("ts-out.*"), count)
    return count / took


@contextmanager
def running_true(directory: Path) -> Iterator[Callable[[], None]]:
    """Gives a function that submits one job of `true` and returns at its end."""
    program, quiet = shutil.which("tsp"), [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]

    def run() -> None:
        assert os.waitpid(os.posix_spawn(program, ["tsp", "-f", "true"], env, file_actions=quiet), 0)[1] == 0

    with _serving(directory) as env:
        yield run


@contextmanager
def _serving(directory: Path) -> Iterator[dict[str, str]]:
    # It walks the list of finished jobs at the end of each.
    env = {**TASK_ENVIRONMENT, "TS_SOCKET": f"{directory}/socket", "TMPDIR": str(directory), "TS_MAXFINISHED": "10"}
    subprocess.run(["tsp", "-S", str(SLOTS)], env=env, check=True)
    try:
        yield env
    finally:
        subprocess.run(["tsp", "-K"], env=env, check=False)
