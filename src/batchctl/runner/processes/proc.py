"""What /proc says of processes. Any of them can vanish at any moment, and its pid be used again."""

import errno
import functools
import os
import re
import resource
import stat
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from batchctl.runner import linux
from batchctl.runner.protocol import MARKER, NOBODY

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_MARKER_PREFIX = f"\0{MARKER}=".encode()
_RLIMIT_LOCKS = 10
_PF_FORKNOEXEC = 0x40
_LEAST_PAGE = 4096
_LARGEST_FILE = 8 * 1024 * 1024  # Linux starts no program with more than 6 MiB of arguments and variables.
_READ_SIZE = 64 * 1024
_MAY_STAMP = resource.getrlimit(_RLIMIT_LOCKS)[1] == resource.RLIM_INFINITY
_STAMP = re.compile(rb"^Max file locks +(\d+)", re.MULTILINE)
_CAUGHT = re.compile(rb"^SigCgt:\s+(\w+)", re.MULTILINE)
_RESIDENT = re.compile(rb"^Rss(?:Anon|Shmem):\s+(\d+)", re.MULTILINE)
_RESIDENT_SHARE = re.compile(rb"^Pss_(?:Anon|Shmem):\s+(\d+)", re.MULTILINE)
_SEVERAL_PIDS = re.compile(rb"^NSpid:\t\d+\t", re.MULTILINE)
_KERNEL_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")
# How long to wait for a descriptor. Too low loses a runner's attempts to a passing shortage; too high keeps them
# running, unwatched, under a limit that was lowered for good.
_DESCRIPTOR_TIMEOUT = 60.0
_DESCRIPTOR_DELAY = 0.05
_Result = TypeVar("_Result")


@dataclass(frozen=True, slots=True)
class Process:
    """Equal to another only if it is the same process: a pid alone is not enough."""

    pid: int
    start_tick: int
    parent: int = field(compare=False)
    group: int = field(compare=False)
    session: int = field(compare=False)
    is_zombie: bool = field(compare=False)


@functools.cache
def boot_id() -> str:
    return _read("/proc/sys/kernel/random/boot_id").decode().strip()


def tick_now() -> int:
    """The present, on the scale of `Process.start_tick`."""
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME) * _TICKS_PER_SECOND // 1_000_000_000


def inspect(pid: int) -> Process | None:
    """None if there is no such process."""
    if not (fields := _stat_fields(pid)):
        return None
    # A process whose first thread has left reads as a zombie while its other threads run.
    is_zombie = fields[0] in (b"Z", b"X") and int(fields[17]) <= 1
    return Process(pid, int(fields[19]), int(fields[1]), int(fields[2]), int(fields[3]), is_zombie)


def all_processes() -> list[Process]:
    return _inspect_all(int(name) for name in _wait_for_descriptor(lambda: os.listdir("/proc")) if name.isdigit())


class OwnChildren:
    """Lists the children of our main thread, which gets the orphans. It keeps its file open, as it is read often."""

    def __init__(self) -> None:
        self._fd = os.open("/proc/thread-self/children", os.O_RDONLY) if _KERNEL_LISTS_CHILDREN else None

    def pids(self) -> set[int]:
        if self._fd is None:
            return {process.pid for process in all_processes() if process.parent == os.getpid()}
        listed = piece = os.pread(self._fd, _LEAST_PAGE, 0)
        while len(piece) > _LEAST_PAGE // 2:  # A read gives whole numbers, and a page of them at most.
            listed += (piece := os.pread(self._fd, _LEAST_PAGE, len(listed)))
        return set(map(int, listed.split()))


def trees(roots: Iterable[int]) -> set[Process]:
    """The live processes among `roots` and their descendants, except a batchctl server that one of them started."""
    children_of = _children_lookup()
    found: set[Process] = set()
    waiting = _inspect_all(roots)
    while waiting:
        process = waiting.pop()
        if process not in found and not process.is_zombie and marker_of(process.pid) != NOBODY:
            found.add(process)
            waiting += children_of(process.pid)
    return found


def parents_first(processes: Collection[Process]) -> list[Process]:
    """The order in which to stop them. A shell whose child ends before it would go on to its next command."""
    children = defaultdict(list)
    for process in processes:
        children[process.parent].append(process)
    pids = {process.pid for process in processes}
    ordered = [process for process in processes if process.parent not in pids]
    for process in ordered:  # The list grows meanwhile.
        ordered += children.pop(process.pid, ())
    return ordered


def command_line(pid: int) -> str:
    """Its arguments, each followed by a NUL."""
    return os.fsdecode(_read(f"/proc/{pid}/cmdline"))


def name_of(pid: int) -> str:
    return command_line(pid).partition("\0")[0]


def is_fork(pid: int) -> bool:
    """Whether it still runs the program of the process that forked it, as a subshell does."""
    fields = _stat_fields(pid)
    return bool(fields and int(fields[6]) & _PF_FORKNOEXEC)


def cpu_time(pid: int) -> float:
    """The seconds of CPU that the process has used, with those of the children that it has waited for."""
    return sum(map(int, _stat_fields(pid)[11:15])) / _TICKS_PER_SECOND


def writes_in(pid: int, directory: str) -> bool:
    """Whether the process has a file below that real path open for writing."""
    with suppress(OSError):
        for entry in list(os.scandir(f"/proc/{pid}/fd")):
            with suppress(OSError):
                # The link's own mode says how the file was opened.
                if os.readlink(entry.path).startswith(f"{directory}/") and os.lstat(entry.path).st_mode & stat.S_IWUSR:
                    return True
    return False


def environment_of(pid: int) -> dict[str, str]:
    """The variables with which it started."""
    entries = os.fsdecode(_read(f"/proc/{pid}/environ")).split("\0")
    return dict(entry.split("=", 1) for entry in entries if "=" in entry)


def marker_of(pid: int) -> str | None:
    _, found, rest = (b"\0" + _read(f"/proc/{pid}/environ")).partition(_MARKER_PREFIX)
    return os.fsdecode(rest.partition(b"\0")[0]) if found else None


def unmark_forks() -> None:
    """The runner of an on-demand server inherits the marker NOBODY, which exempts it from kills. Its forks must not.

    /proc shows the memory in which a process first got its variables, so the marker is overwritten there for each fork.
    """
    if os.environ.get(MARKER) != NOBODY:
        return
    value, runner = linux.variable_in_place(MARKER, len(NOBODY)), os.getpid()
    del os.environ[MARKER]

    def write(text: str) -> None:
        if os.getpid() == runner:  # A fork inherits these calls, and may fork too.
            value.raw = text.encode()

    os.register_at_fork(before=lambda: write("-" * len(NOBODY)), after_in_parent=lambda: write(NOBODY))


def stamp_children(stamp: int) -> None:
    """Marks the processes that we start from now on, and theirs, in a limit that Linux inherits and ignores.

    A daemon loses the marker in its environment when it sets its title, as nginx, Redis and PostgreSQL do.
    """
    if _MAY_STAMP:
        resource.setrlimit(_RLIMIT_LOCKS, (stamp, resource.RLIM_INFINITY))


def stamp_of(pid: int) -> int | None:
    match = _STAMP.search(_read(f"/proc/{pid}/limits"))
    return int(match[1]) if match else None


def is_in_container(pid: int) -> bool:
    """Whether it has a pid in a namespace below ours too."""
    return _SEVERAL_PIDS.search(_read(f"/proc/{pid}/status")) is not None


def handles(pid: int, signal: int) -> bool:
    """Whether the process has installed a handler for the signal."""
    match = _CAUGHT.search(_read(f"/proc/{pid}/status"))
    return bool(match and int(match[1], 16) >> (signal - 1) & 1)


def resident(pid: int) -> int:
    """Its bytes in memory, less those of mapped files, which the kernel can drop. Shared ones count in full."""
    return 1024 * sum(map(int, _RESIDENT.findall(_read(f"/proc/{pid}/status"))))


def resident_share(pid: int) -> int:
    """As `resident`, with shared bytes split among the processes that share them. It takes far longer to read."""
    shares = _RESIDENT_SHARE.findall(_read(f"/proc/{pid}/smaps_rollup"))
    return 1024 * sum(map(int, shares)) if shares else resident(pid)


def send(process: Process, *signals: int) -> bool:
    """Signals the process, and never a later one with its pid. Returns False if that is not permitted."""
    try:
        pidfd = _wait_for_descriptor(lambda: linux.pidfd_open(process.pid))
    except OSError:
        return True
    try:
        if inspect(process.pid) == process:
            for signal in signals:
                linux.pidfd_send_signal(pidfd, signal)
    except ProcessLookupError:
        pass
    except PermissionError:
        return False
    finally:
        os.close(pidfd)
    return True


def _children_lookup() -> Callable[[int], list[Process]]:
    if _KERNEL_LISTS_CHILDREN:
        return _listed_children
    by_parent = defaultdict(list)
    for process in all_processes():
        by_parent[process.parent].append(process)
    return by_parent.__getitem__


def _listed_children(pid: int) -> list[Process]:
    try:
        threads = _wait_for_descriptor(lambda: os.listdir(f"/proc/{pid}/task"))
    except OSError:
        return []
    lists = (_read(f"/proc/{pid}/task/{thread}/children") for thread in threads)
    return _inspect_all(int(child) for listed in lists for child in listed.split())


def _inspect_all(pids: Iterable[int]) -> list[Process]:
    return [process for process in map(inspect, pids) if process]


def _stat_fields(pid: int) -> list[bytes]:
    """Those of proc(5) from the third on. The name before them is in parentheses, and can hold anything."""
    return _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def _read(path: str) -> bytes:
    content = b""
    try:
        fd = _wait_for_descriptor(lambda: os.open(path, os.O_RDONLY))
        try:
            while len(content) < _LARGEST_FILE and (piece := os.read(fd, max(len(content), _READ_SIZE))):
                content += piece
        finally:
            os.close(fd)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""
    return content


def _wait_for_descriptor(call: Callable[[], _Result]) -> _Result:
    """Retries the call while no descriptor is free. Giving up would make a live process look dead."""
    for _ in range(int(_DESCRIPTOR_TIMEOUT / _DESCRIPTOR_DELAY)):
        try:
            return call()
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
        time.sleep(_DESCRIPTOR_DELAY)
    return call()
