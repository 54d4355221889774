"""Keeps a node's directories for jobs, and fits a launch, whose paths are the server's, to the node."""

import asyncio
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from batchctl import os_users
from batchctl.engines.local.user_files import give_to_user
from batchctl.errors import WrongState, quoted
from batchctl.runner import files
from batchctl.runner.launch_options import Transfer
from batchctl.runner.protocol import Launch
from batchctl.runner.transfers.relocation import relocated

_IDLE_TIMEOUT = 60.0
# Has `batchctl/worker.py` and no `__init__.py`, so Python prefers a full installation wherever on its path that is.
_WORKER_ONLY = str(Path(__file__).parents[3] / "worker_only")


class JobDirectories:
    """Each holds a job's copy of its working directory, and its inputs and outputs while they are on their way."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._wanted_at: dict[str, float] = {}  # by job id
        self._lock = asyncio.Lock()

    def add_to(self, launch: Launch, job_id: str) -> Launch:
        """Gives the launch's transfers their places here, if it needs any."""
        transfer, os_user = launch.get("transfer"), launch.get("os_user")
        # The server makes a scratch directory in its home, which most nodes do not see.
        if launch["is_scratch"] and not (transfer and transfer["workdir"]) and not os.path.isdir(launch["workdir"]):
            nothing = Transfer(directory="", workdir="", source="", sink="", is_remote=True, cache="", cache_size=0)
            transfer = (transfer or nothing) | {"workdir": "empty"}
        if not transfer:
            return launch
        self._wanted_at[job_id] = time.monotonic()
        directory, cache = self._make(job_id, os_user), self._make(f"cache-{os_user or ''}", os_user)
        return launch | {"transfer": transfer | {"directory": directory, "cache": cache, "is_remote": True}}

    def _make(self, name: str, os_user: str | None) -> str:
        with suppress(OSError, WrongState):  # The attempt will say that it cannot write there.
            if user := os_users.other(os_user):
                give_to_user(self._directory / name, user)
            else:
                (self._directory / name).mkdir(parents=True, exist_ok=True)
        return str(self._directory / name)

    async def sweep(self, in_use: Callable[[], Iterable[str]]) -> None:
        """Removes the directories of the jobs that have had no attempt here for a while."""
        async with self._lock:
            now = time.monotonic()
            for job_id in self._wanted_at.keys() & in_use():
                self._wanted_at[job_id] = now
            unwanted = [name for name, wanted_at in self._wanted_at.items() if now - wanted_at > _IDLE_TIMEOUT]
            for name in unwanted:  # All before the first wait, in which an attempt could begin in one of them.
                del self._wanted_at[name]
                with suppress(OSError):  # Under another name, so that `add_to` may take this one again meanwhile.
                    (self._directory / name).rename(self._directory / f"{name}.unwanted")
            for name in unwanted:
                await asyncio.to_thread(files.remove_tree, self._directory / f"{name}.unwanted")


def for_this_node(launch: Launch) -> Launch:
    """Adds the node's own PATH, and replaces a home directory that the node does not have."""
    env, transfer = launch["env"], launch.get("transfer")
    # The node's programs, such as its Python, may lie elsewhere than the submitter's.
    directories = [*env.get("PATH", os.defpath).split(":"), *os.environ.get("PATH", os.defpath).split(":")]
    own = {"PATH": ":".join(dict.fromkeys(directories))}
    if launch["worker"]:
        own["PYTHONPATH"] = ":".join(filter(None, (env.get("PYTHONPATH"), _WORKER_ONLY)))
    if not os.path.isdir(env.get("HOME", "/")):
        own["HOME"] = os.path.expanduser(f"~{launch.get('os_user') or ''}")
    launch = launch | {"env": env | own}
    is_in_home = "HOME" in own and launch["workdir"].rstrip("/") == env["HOME"].rstrip("/")
    return relocated(launch, own["HOME"]) if is_in_home and not (transfer and transfer["workdir"]) else launch


def check_output_dir(launch: Launch) -> str | None:
    """Returns the problem if the output directory should be shared, and is not here. The driver has made it."""
    if is_output_dir_shared(launch) and not os.path.isdir(launch["output_dir"]):
        problem = f"cannot see the output directory {quoted(launch['output_dir'])}"
        return f"{problem}. Mount it there, or take it out of the server's setting shared_paths."
    return None


def is_output_dir_shared(launch: Launch) -> bool:
    """Whether the job publishes straight into a directory that the server and its nodes all see."""
    if launch.get("os_user") not in (None, "root"):  # Only that user's runner may touch the path.
        return False
    transfer = launch.get("transfer")
    return bool(launch["output_dir"]) and not (transfer and transfer["sink"])
