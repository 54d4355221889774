"""Renames that replace only what their caller has seen in the target's place, and that can be undone."""

import errno
import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from batchctl.runner import files, linux


class Move(NamedTuple):
    source: str
    target: str
    replaced: os.stat_result | None = None
    backup: str = ""  # where the replaced file stays until the new one is durable


class Moves:
    """The moves that were made for one output, in order, so that they can be undone."""

    def __init__(self) -> None:
        self.done: list[Move] = []

    def make(self, move: Move) -> None:
        """Raises FileExistsError if the target is not what `move` expects."""
        source, target, replaced, backup = move
        if not replaced:
            rename(source, target)
            self.done.append(move)
            return
        with opened(os.path.dirname(target)) as directory:
            with suppress(OSError):  # It keeps other publishers out, as far as the file system has locks.
                fcntl.flock(directory, fcntl.LOCK_EX)
            if not (os.path.lexists(target) and os.path.samestat(os.lstat(target), replaced)):
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target)
            if not stat.S_ISDIR(os.lstat(source).st_mode) and _try_to_link(target, backup):
                os.replace(source, target)  # A reader finds the old file or the new, and never neither.
                self.done += [Move(target, backup), Move(source, target)]
            else:
                self.make(Move(target, backup))
                self.make(Move(source, target))

    def undo(self) -> bool:
        """Returns whether all is as it was."""
        with suppress(OSError):
            while self.done:
                rename(self.done[-1].target, self.done[-1].source)
                self.done.pop()
        return not self.done


def rename(source: str, target: str) -> None:
    """Renames, and raises FileExistsError rather than replace anything."""
    try:
        _rename_to_new_name(source, target)
    except PermissionError:
        if not stat.S_ISDIR(os.lstat(source).st_mode) or os.access(source, os.W_OK):
            raise
        with files.writable(source):  # A directory that moves has its `..` rewritten.
            _rename_to_new_name(source, target)


def _rename_to_new_name(source: str, target: str) -> None:
    try:
        linux.rename_noreplace(source, target)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS):
            raise OSError(error.errno, error.strerror, target) from None
        if _try_to_link(source, target):
            os.unlink(source)
        elif os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target) from None
        else:
            os.rename(source, target)


def _try_to_link(path: str, second_name: str) -> bool:
    """A directory can have no second name, and on some file systems nothing can."""
    with suppress(OSError):
        os.link(path, second_name, follow_symlinks=False)
        return True
    return False


@contextmanager
def opened(path: str) -> Iterator[int]:
    fd = os.open(path, os.O_RDONLY)
    try:
        yield fd
    finally:
        os.close(fd)


def is_on_same_mount(scratch: str, directory: str) -> bool:
    """Two mounts of a disk share a device number. So this renames a missing file, which gives EXDEV between mounts."""
    if os.path.dirname(scratch) == directory:
        return True
    try:
        os.rename(f"{scratch}/absent", f"{directory}/{os.path.basename(scratch)}-absent")
    except OSError as error:
        if error.errno == errno.EXDEV:
            return False
    return os.stat(scratch).st_dev == os.stat(directory).st_dev
