"""Locks a home for one server, and checks that the home can be served."""

import asyncio
import fcntl
import os
import signal
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from batchctl.data.log_store import SEGMENTS
from batchctl.errors import CannotServe
from batchctl.home import Home
from batchctl.runner import linux

# SQLite's write-ahead log needs shared memory and locks that these do not give reliably.
_NETWORK_FILE_SYSTEMS = {
    *("nfs", "nfs4", "cifs", "smb3", "afs", "9p", "ceph", "lustre", "gpfs", "beegfs"),
    *("fuse.sshfs", "fuse.glusterfs", "fuse.ceph-fuse", "fuse.s3fs", "fuse.gcsfuse"),
}
_TIME_TO_DELETE = 1.0


def check_no_server(home: Home) -> None:
    if (pid := home.server_pid()) is not None:
        raise CannotServe(
            f"another server (pid {pid or 'unknown'}) is already running on {home.path}. "
            "Use that one, end it with `batchctl stop`, or choose another --home."
        )


def check_owner(home: Home) -> None:
    with suppress(FileNotFoundError):
        if home.path.stat().st_uid != os.geteuid():
            raise CannotServe(f"{home.path} belongs to another user. Run this as that user, or choose another --home.")


def check_whole(home: Home) -> None:
    """Refuses a home that has lost its database, as a new one would hand out the ids of its jobs again."""
    if not home.database.exists() and any(log.name.isdecimal() or log.name == SEGMENTS for log in home.logs.glob("*/")):
        raise CannotServe(
            f"the database {home.database} is missing, but the home has logs of jobs. Put a backup in with "
            f"`batchctl restore`, or move {home.path} aside."
        )


def lock(home: Home) -> None:
    """Takes the home's lock for the rest of this process's life. The kernel releases it, however that ends."""
    _check_kernel()
    home.create()
    _check_directory(home)
    if stat.S_IMODE(home.path.stat().st_mode) != 0o700:
        home.path.chmod(0o700)  # This mode is all that keeps other users from the Unix socket.
    lock = os.open(home.server_lock, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        os.lockf(lock, os.F_TLOCK, 0)
    except (BlockingIOError, PermissionError):
        check_no_server(home)
        raise
    os.pwrite(lock, f"{os.getpid():<10}\n".encode(), 0)


def mark_as_service(home: Home, advice: str) -> None:
    """Leaves a file that keeps clients from starting a server here. A `serve` by hand does not remove it."""
    text = f"{advice} To let commands start a server here again, delete {home.service}.\n".encode(errors="replace")
    with suppress(FileNotFoundError):
        if home.service.read_bytes() == text:  # A full disk must not keep the server from starting again.
            return
    home.service.write_bytes(text)


def watch_for_deletion(home: Home, on_deleted: Callable[[], None]) -> None:
    """Calls back if the lock is deleted, as it is with the whole home: nobody could reach or stop this server."""

    def on_change() -> None:
        if not home.server_lock.exists():
            # Stopping removes the socket, which would fail an `rm -r` that is still under way.
            asyncio.get_running_loop().call_later(_TIME_TO_DELETE, on_deleted)

    asyncio.get_running_loop().add_signal_handler(signal.SIGIO, on_change)
    with suppress(OSError):  # A kernel can be built without this.
        fcntl.fcntl(home.open(), fcntl.F_NOTIFY, fcntl.DN_DELETE | fcntl.DN_MULTISHOT)


def _check_kernel() -> None:
    try:
        if sys.platform == "linux":
            os.close(linux.pidfd_open(os.getpid()))
            return
    except OSError:
        pass
    raise CannotServe("the server needs Linux 5.3 or later. Run it there, and point BATCHCTL_SERVER at it.")


def _check_directory(home: Home) -> None:
    check_owner(home)
    status = home.path.stat()
    if (kind := file_system_of(status.st_dev)) in _NETWORK_FILE_SYSTEMS:
        raise CannotServe(
            f"{home.path} is on {kind}, where SQLite can lose data. Set BATCHCTL_HOME to a local directory."
        )
    if status.st_mode & stat.S_ISVTX or home.path == home.path.parent:
        raise CannotServe(
            f"{home.path} is shared by all users, and a home is closed to them. Choose a directory in it."
        )


def file_system_of(device: int, mounts: Path = Path("/proc/self/mountinfo")) -> str | None:
    for line in mounts.read_text(errors="replace").splitlines():
        mount, _, source = line.partition(" - ")
        if mount.split()[2] == f"{os.major(device)}:{os.minor(device)}":
            return source.split()[0]
    return None
