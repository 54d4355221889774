"""Linux namespaces that no runtime makes for us: mounts for a step with no container, and a network for Apptainer."""

import errno
import fcntl
import os
import socket
import struct
import tempfile
from contextlib import ExitStack
from pathlib import Path

from batchctl.errors import quoted
from batchctl.runner import linux
from batchctl.runner.containers import volumes
from batchctl.runner.errors import CannotStart
from batchctl.runner.launch_options import Bind
from batchctl.runner.processes import proc

_CLONE_NEWNS, _CLONE_NEWUSER, _CLONE_NEWNET = 0x20000, 0x10000000, 0x40000000
_SIOCSIFFLAGS, _LOOPBACK_UP = 0x8914, struct.pack("16sH22x", b"lo", 0x1)
_RDONLY, _REMOUNT, _BIND, _MOVE, _REC = 0x1, 0x20, 0x1000, 0x2000, 0x4000
_UNBINDABLE, _PRIVATE, _SLAVE = 0x20000, 0x40000, 0x80000
# A user namespace may not drop these from a mount. They have the same values for `statvfs` and `mount`.
_LOCKED = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC
_NOT_WRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS)


def is_needed(bind: Bind) -> bool:
    """Whether the volume needs a mount. One that is writable and lies at its own path does not."""
    return bind["read_only"] or os.path.normpath(bind["source"]) != bind["target"]


def mount_privately(binds: list[Bind], directory: Path) -> None:
    """Mounts the volumes for this process and its children. It stays in its directory, even if a volume hides that."""
    binds = volumes.outermost_first(binds)
    try:
        _unshare(_CLONE_NEWNS)
        linux.mount(None, "/", _SLAVE | _REC)
    except OSError as error:
        raise CannotStart(
            f"cannot mount a volume at {quoted(binds[0]['target'])}, as its node allows no user namespaces "
            f"({error.strerror}). Allow them, give the step an image, or use the source's own path."
        ) from error
    # Opened first, since one volume may come to hide the source of the next.
    own = os.open(directory, os.O_PATH)
    sources = [os.open(directory / bind["source"], os.O_PATH) for bind in binds]
    here = os.open(".", os.O_PATH)
    covers: list[int] = []
    for bind, source in zip(binds, map(_path_of, sources), strict=True):
        try:
            _make_mount_point(Path(bind["target"]).resolve(), os.path.isdir(source), _path_of(own), covers)
            linux.mount(source, bind["target"], _BIND | _REC)
            if bind["read_only"]:
                _forbid_writing(bind["target"])
        except (OSError, RuntimeError) as error:  # The second is a loop of links.
            reason = error.strerror if isinstance(error, OSError) else error
            raise CannotStart(f"cannot mount a volume at {quoted(bind['target'])}: {reason}") from error
    for cover in covers:
        _forbid_writing(_path_of(cover))  # What was written there would be lost.
    os.fchdir(here)


def enter_user_namespace() -> None:
    """Moves this process to a new user namespace as the same user, who may mount there until the next `exec`."""
    uid, gid = os.geteuid(), os.getegid()
    linux.unshare(_CLONE_NEWUSER | _CLONE_NEWNS)
    for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
        Path("/proc/self", name).write_text(text)


def enter(pid: int) -> None:
    """Moves this process to the namespaces of another, and to its root. Only our children join its PID namespace."""
    kinds = ("user", "mnt", "net", "ipc", "uts", "pid")  # The first gives the right to join the others.
    foreign = [kind for kind in kinds if not os.path.samefile(f"/proc/{pid}/ns/{kind}", f"/proc/self/ns/{kind}")]
    root, directory = (os.open(f"/proc/{pid}/{name}", os.O_PATH) for name in ("root", "cwd"))
    for fd in [os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in foreign]:
        linux.setns(fd, 0)
    if "mnt" in foreign:
        os.fchdir(root)
        os.chroot(".")
        os.fchdir(directory)


def join_internal_network(directory: Path) -> None:
    """Moves this process to a network with only a loopback, which all callers with this directory share."""
    with open(directory / "network-members", "a+") as members:
        fcntl.flock(members, fcntl.LOCK_EX)
        members.seek(0)
        if not any(_join_network_of(*map(int, line.split())) for line in members.readlines()):
            _unshare(_CLONE_NEWNET)
            with socket.socket() as handle:
                fcntl.ioctl(handle, _SIOCSIFFLAGS, _LOOPBACK_UP)
        if own := proc.inspect(os.getpid()):
            members.write(f"{own.pid} {own.start_tick}\n")


def _join_network_of(pid: int, start_tick: int) -> bool:
    """False if that process has ended."""
    with ExitStack() as opened:
        try:
            user, network = (opened.enter_context(open(f"/proc/{pid}/ns/{kind}")).fileno() for kind in ("user", "net"))
        except OSError:
            return False
        if (process := proc.inspect(pid)) is None or process.start_tick != start_tick:
            return False
        if not os.path.samestat(os.fstat(user), os.stat("/proc/self/ns/user")):
            linux.setns(user, _CLONE_NEWUSER)
        linux.setns(network, _CLONE_NEWNET)
        return True


def _unshare(kind: int) -> None:
    try:
        linux.unshare(kind)  # Root needs no user namespace, and would lose its rights in one.
    except PermissionError:
        enter_user_namespace()
        linux.unshare(kind)


def _make_mount_point(target: Path, is_directory: bool, scratch: str, covers: list[int]) -> None:
    def make() -> None:
        (target if is_directory else target.parent).mkdir(parents=True, exist_ok=True)
        if not is_directory:
            target.touch()

    if target.exists():
        return
    try:
        make()
    except OSError as error:
        if error.errno not in _NOT_WRITABLE:
            raise
        covers.append(_cover(next(parent for parent in target.parents if parent.exists()), scratch))
        make()


def _cover(directory: Path, scratch: str) -> int:
    """Covers a directory such as /mnt with one that has the same entries, and that we may add to."""
    new = tempfile.mkdtemp(dir=scratch)
    linux.mount("tmpfs", new, 0, "tmpfs", "mode=755")
    linux.mount(None, new, _UNBINDABLE)  # It may lie in one of the entries.
    for entry in directory.iterdir():
        copy = Path(new, entry.name)
        if entry.is_symlink():
            copy.symlink_to(os.readlink(entry))
        else:
            (copy.mkdir if entry.is_dir() else copy.touch)()
            linux.mount(str(entry), str(copy), _BIND | _REC)
    linux.mount(None, new, _PRIVATE)
    top = os.open(new, os.O_PATH)
    linux.mount(new, str(directory), _MOVE)
    if directory == directory.parent:  # A process keeps its root, even when that is covered.
        os.fchdir(top)
        os.chroot(".")
    return top


def _forbid_writing(path: str) -> None:
    linux.mount(None, path, _REMOUNT | _BIND | _RDONLY | os.statvfs(path).f_flag & _LOCKED)


def _path_of(fd: int) -> str:
    return f"/proc/self/fd/{fd}"
