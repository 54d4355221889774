"""What the runner needs of Linux and Python lacks, or has only in some builds."""

import ctypes
import errno
import fcntl
import gc
import os
import signal
import termios
from contextlib import suppress
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)

_PR_SET_DUMPABLE = 4
_PR_SET_CHILD_SUBREAPER = 36
_FALLOC_FL_KEEP_SIZE = 1
_FALLOC_FL_PUNCH_HOLE = 2
_AT_FDCWD = -100
_RENAME_NOREPLACE = 1
_SYS_PIDFD_SEND_SIGNAL = 424
_SYS_PIDFD_OPEN = 434
_SYS_CLOSE_RANGE = 436
_HIGHEST_FD = 2**31 - 1


def become_dumpable() -> None:
    """After a change of uid, a process's files in /proc stay root's until it asks for them."""
    _checked(_libc.prctl(_PR_SET_DUMPABLE, *map(ctypes.c_ulong, (1, 0, 0, 0))))


def become_subreaper() -> None:
    """Makes orphaned descendants our children, in place of init's."""
    _checked(_libc.prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))))


def give_up_oom_protection(score_file: str = "/proc/self/oom_score_adj") -> None:
    """Drops the runner's OOM protection. Tasks would inherit it, and the kernel would kill other processes instead."""
    with suppress(OSError):
        if int(Path(score_file).read_text()) < 0:
            Path(score_file).write_text("0")


def take_terminal() -> None:
    """Makes stdin, if it is a terminal, that of the session which this process leads. Ctrl-C then reaches it."""
    with suppress(OSError):
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def close_inherited_fds(keep: int | None = None) -> None:
    """Closes the runner's descriptors in a fork of it, but for the standard three and `keep`.

    Above all its socket: a runner counts as alive for as long as anybody has that open.
    """
    gc.freeze()  # The runner's objects must never close a descriptor whose number we have used again.
    signal.set_wakeup_fd(-1)
    try:
        for first, last in [(3, keep - 1), (keep + 1, _HIGHEST_FD)] if keep else [(3, _HIGHEST_FD)]:
            _checked(_libc.syscall(*map(ctypes.c_long, (_SYS_CLOSE_RANGE, first, last, 0))))
    except OSError:  # Linux has that call since 5.9.
        for fd in map(int, os.listdir("/proc/self/fd")):
            if fd > 2 and fd != keep:
                with suppress(OSError):
                    os.close(fd)


def variable_in_place(name: str, length: int) -> "ctypes.Array[ctypes.c_char]":
    """The memory that holds the value of one of our environment variables."""
    _libc.getenv.restype = ctypes.c_void_p
    return (ctypes.c_char * length).from_address(_libc.getenv(name.encode()))


def punch_hole(fd: int, start: int, end: int) -> None:
    fallocate = getattr(_libc, "fallocate64", None) or _libc.fallocate
    mode = _FALLOC_FL_PUNCH_HOLE | _FALLOC_FL_KEEP_SIZE
    _checked(fallocate(fd, mode, ctypes.c_int64(start), ctypes.c_int64(end - start)))


def syncfs(fd: int) -> None:
    _checked(_libc.syncfs(fd))


def file_system_type(fd: int) -> int:
    """Its magic number, as statfs(2) lists them."""
    status = (ctypes.c_ulong * 32)()
    _checked(_libc.fstatfs(fd, status))
    return int(status[0]) & 0xFFFFFFFF


def rename_noreplace(source: str, target: str) -> None:
    """Raises FileExistsError if `target` exists, and EINVAL or ENOSYS where that cannot be asked for, as on NFS."""
    if not hasattr(_libc, "renameat2"):  # glibc before 2.28
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    _checked(_libc.renameat2(_AT_FDCWD, os.fsencode(source), _AT_FDCWD, os.fsencode(target), _RENAME_NOREPLACE))


def unshare(flags: int) -> None:
    _checked(_libc.unshare(flags))


def setns(fd: int, kind: int) -> None:
    _checked(_libc.setns(fd, kind))


def mount(source: str | None, target: str, flags: int, kind: str | None = None, options: str | None = None) -> None:
    texts = [None if text is None else os.fsencode(text) for text in (source, target, kind, options)]
    _checked(_libc.mount(*texts[:3], ctypes.c_ulong(flags), texts[3]))


def pidfd_open(pid: int) -> int:
    return _checked(_libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))


def pidfd_send_signal(pidfd: int, number: int) -> None:
    _checked(_libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0))))


def _checked(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result
