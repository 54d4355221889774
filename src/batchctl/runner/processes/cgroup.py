"""Lets the kernel hold attempts to their memory limits and CPUs, where a cgroup v2 subtree is delegated to us.

A cgroup cannot both have processes and give a controller to its children. So the first attempt that gets one moves
every process at the top into a leaf, and the subtree then looks like this, for every runner that works in it:

    batchctl.service/           delegated, and empty
        main/                   the server, the runners, and attempts that have only just started
        attempt-RUNNER-ID/      one attempt
        user-NAME/              with --run-as, a subtree like this one for the runners of each OS user

CPUs are a weight and not a quota, so an attempt may use idle ones.
"""

import os
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from batchctl.runner.processes import proc

_LEAF, _ATTEMPT, _USER = "main", "attempt-", "user-"
_WEIGHT_OF_A_CPU, _MOST_WEIGHT = 100, 10_000  # The first is the kernel's default, so the leaf counts as one CPU.
_OWNED_BY_A_DELEGATEE = (".", "cgroup.procs", "cgroup.subtree_control", "cgroup.threads")
_DELEGATION_MARKS = ("user.delegate", "trusted.delegate")
_UNITS = (".service", ".scope", ".slice")
_MOVE_ROUNDS = 5  # A process can fork between being listed and being moved.
_KILL_AGAIN_DELAY = 0.01


class Cgroup:
    """The cgroup of one attempt."""

    def __init__(self, path: Path, leaf: Path) -> None:
        self.path = path
        self.has_every_step = True
        self._leaf = leaf

    def join(self) -> bool:
        """Moves this process in, and returns whether it could."""
        try:
            _write(self.path / "cgroup.procs", os.getpid())
        except OSError:
            return False
        return True

    def admit(self, processes: Callable[[], Iterable[proc.Process]]) -> None:
        """Moves in processes that run already, unless they are in a cgroup other than the leaf, as a container is."""
        for _ in range(_MOVE_ROUNDS):
            if not (pids := {process.pid for process in processes()}.intersection(_pids(self._leaf))):
                return
            for pid in pids:
                with suppress(OSError):
                    _write(self.path / "cgroup.procs", pid)

    def resident(self) -> int:
        """Its bytes in memory, as `proc.resident` counts them. `memory.peak` would count the page cache too."""
        counts = _counts(self.path / "memory.stat")
        return counts["anon"] + counts["shmem"]

    def was_killed_at_limit(self) -> bool:
        """`oom_kill` alone also counts the victims of a limit above ours, and of a machine out of memory."""
        return bool(
            _counts(self.path / "memory.events")["oom_kill"] and _counts(self.path / "memory.events.local")["oom"]
        )

    def kill(self, timeout: float) -> None:
        """Kills its processes, and blocks. Unlike `cgroup.kill`, it spares a server that the task has started."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            pids = {pid for directory in self._directories() for pid in _pids(directory)}
            roots = (process.pid for process in map(proc.inspect, pids) if process and process.parent not in pids)
            processes = proc.parents_first(proc.trees(roots))
            if not [process for process in processes if proc.send(process, signal.SIGKILL)]:
                return
            time.sleep(_KILL_AGAIN_DELAY)

    def remove(self) -> None:
        """Removes the cgroup. A process still in it, such as a server that the task started, loses the limit."""
        for directory in self._directories():
            with suppress(OSError):
                _move_all(directory, self._leaf)
                directory.rmdir()

    def _directories(self) -> list[Path]:
        """The task may have made cgroups of its own. The deepest come first."""
        return [Path(directory) for directory, _, _ in os.walk(self.path, topdown=False)]


@dataclass(frozen=True, slots=True)
class Subtree:
    """The delegated cgroup, and the leaf in it that has the server and the runners."""

    top: Path
    leaf: Path

    def create(self, runner: str, attempt_id: str, memory: int, cpus: float) -> Cgroup | None:
        """A `memory` of 0 is no limit. Returns None if the cgroup cannot be made."""
        cgroup = Cgroup(self.top / f"{_ATTEMPT}{runner}-{attempt_id}", self.leaf)
        try:
            self.enable_controllers()
            cgroup.path.mkdir()
            _weigh(cgroup.path, cpus)
            if memory:
                _write(cgroup.path / "memory.max", memory)
                _write(cgroup.path / "memory.oom.group", 1)
                with suppress(FileNotFoundError):  # The kernel does not count swap.
                    _write(cgroup.path / "memory.swap.max", 0)
        except OSError:
            cgroup.remove()
            return None
        return cgroup

    def enable_controllers(self) -> None:
        control = self.top / "cgroup.subtree_control"
        if "memory" not in (enabled := _words(control)):
            self.leaf.mkdir(exist_ok=True)
            _move_all(self.top, self.leaf)
            _write(control, "+memory")
        if "cpu" not in enabled:
            with suppress(OSError):  # It was not delegated, or the subtree has a real-time process.
                _write(control, "+cpu")

    def weigh_user(self, os_user: str, cpus: float) -> bool:
        """Sets the CPUs of all that an OS user runs, and returns whether it could. The user cannot change them."""
        return _weigh(self.top / f"{_USER}{os_user}", cpus)


def hand_over(os_user: str, uid: int, gid: int, root: Path = Path("/")) -> None:
    """Moves this runner, which is still root, into a subtree that is delegated to the user whom it will become."""
    if subtree := delegated(root):
        top = subtree.top / f"{_USER}{os_user}"
        with suppress(OSError):
            subtree.enable_controllers()
            for directory in (top, top / _LEAF):
                directory.mkdir(exist_ok=True)
                directory.chmod(0o755)
                for name in _OWNED_BY_A_DELEGATEE:
                    os.chown(directory / name, uid, gid)
            os.setxattr(top, _DELEGATION_MARKS[0], b"1")
            _write(top / _LEAF / "cgroup.procs", os.getpid())


def delegated(root: Path = Path("/")) -> Subtree | None:
    """The subtree that systemd has delegated to us, if any. Write access is no proof, as root always has it."""
    with suppress(OSError):
        for membership in os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines():
            if membership.startswith("0::/"):
                own = root / "sys/fs/cgroup" / membership.removeprefix("0::/")
                if ".." in own.parts:  # outside our cgroup namespace
                    return None
                if _is_delegated(own):
                    return Subtree(own, own / _LEAF)
                # Above a unit, the subtree is another systemd's. Beside an attempt, we would escape its limit.
                if _is_delegated(own.parent) and own.suffix not in _UNITS and not own.name.startswith(_ATTEMPT):
                    return Subtree(own.parent, own)
    return None


def remove_leftovers(runner: str, timeout: float, root: Path = Path("/")) -> None:
    """Kills and removes the cgroups of a runner that is dead. Blocks."""
    if subtree := delegated(root):
        pattern = f"{_ATTEMPT}{runner}-*"
        own = [Cgroup(path, subtree.leaf) for path in subtree.top.glob(pattern)]
        of_users = [Cgroup(path, path.with_name(_LEAF)) for path in subtree.top.glob(f"{_USER}*/{pattern}")]
        for cgroup in own + of_users:
            cgroup.kill(timeout)
            cgroup.remove()


def _is_delegated(directory: Path) -> bool:
    for mark in _DELEGATION_MARKS:
        with suppress(OSError):
            if os.getxattr(directory, mark) == b"1":
                return "memory" in _words(directory / "cgroup.controllers")
    return False


def _words(file: Path) -> list[str]:
    return file.read_text().split()


def _weigh(directory: Path, cpus: float) -> bool:
    try:
        _write(directory / "cpu.weight", min(max(round(cpus * _WEIGHT_OF_A_CPU), 1), _MOST_WEIGHT))
    except OSError:
        return False
    return True


def _move_all(source: Path, destination: Path) -> None:
    for _ in range(_MOVE_ROUNDS):
        if not (pids := _pids(source)):
            return
        for pid in pids:
            with suppress(ProcessLookupError):
                _write(destination / "cgroup.procs", pid)


def _pids(directory: Path) -> list[int]:
    try:
        return [int(pid) for pid in _words(directory / "cgroup.procs")]
    except OSError:
        return []


def _counts(file: Path) -> dict[str, int]:
    return {name: int(count) for name, count in map(str.split, file.read_text().splitlines())}


def _write(file: Path, value: int | str) -> None:
    fd = os.open(file, os.O_WRONLY)  # With O_CREAT, a file that this kernel lacks would be EACCES.
    try:
        os.write(fd, str(value).encode())
    finally:
        os.close(fd)
