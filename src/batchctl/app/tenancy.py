"""Makes a home this server's alone, or says why it cannot be."""

import os
import stat
import sys
from pathlib import Path

from batchctl.core.errors import CannotServe
from batchctl.home import Home
from batchctl.runner import linux

# SQLite's write-ahead log needs shared memory and locks that these do not give reliably.
_NETWORK_FILE_SYSTEMS = {
    *("nfs", "nfs4", "cifs", "smb3", "afs", "9p", "ceph", "lustre", "gpfs", "beegfs"),
    *("fuse.sshfs", "fuse.glusterfs", "fuse.ceph-fuse", "fuse.s3fs", "fuse.gcsfuse"),
}


def check_vacant(home: Home) -> None:
    if (pid := home.server_pid()) is not None:
        raise CannotServe(
            f"another server (pid {pid or 'unknown'}) is already running on {home.path}. "
            "Use that one, end it with `batchctl stop`, or choose another --home."
        )


def occupy(home: Home) -> None:
    """Takes the home's lock for the rest of this process's life. The kernel releases it, however that ends."""
    _check_kernel()
    home.create()
    _check_directory(home)
    lock = os.open(home.server_lock, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        os.lockf(lock, os.F_TLOCK, 0)
    except (BlockingIOError, PermissionError):
        check_vacant(home)
        raise
    os.pwrite(lock, f"{os.getpid():<10}\n".encode(), 0)
    if not home.database.exists() and home.logs.exists():
        raise CannotServe(
            f"the database {home.database} is missing, but the home has logs, which new jobs would take for "
            f"their own. Restore it from a backup, or move {home.path} aside."
        )


def _check_kernel() -> None:
    try:
        if sys.platform == "linux":
            os.close(linux.pidfd_open(os.getpid()))
            return
    except OSError:
        pass
    raise CannotServe("the server needs Linux 5.3 or later. Run it there, and point BATCHCTL_SERVER at it.")


def _check_directory(home: Home) -> None:
    status = home.path.stat()
    if status.st_uid != os.geteuid():
        raise CannotServe(f"{home.path} belongs to another user. Choose a home of your own with --home.")
    if (kind := file_system_of(status.st_dev)) in _NETWORK_FILE_SYSTEMS:
        raise CannotServe(
            f"{home.path} is on {kind}, where SQLite can lose data. Set BATCHCTL_HOME to a local directory."
        )
    if stat.S_IMODE(status.st_mode) != 0o700:
        home.path.chmod(0o700)  # This mode is all that keeps strangers from the Unix socket.


def file_system_of(device: int, mounts: Path = Path("/proc/self/mountinfo")) -> str | None:
    for line in mounts.read_text(errors="replace").splitlines():
        mount, _, source = line.partition(" - ")
        if mount.split()[2] == f"{os.major(device)}:{os.minor(device)}":
            return source.split()[0]
    return None
