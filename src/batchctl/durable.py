"""Writes that survive a power cut. Each blocks until its data is on the disk."""

import errno
import os
from typing import IO, Any

_Path = str | os.PathLike[str]


def sync(path: _Path) -> None:
    """A file's content, or a directory's entries."""
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems cannot sync a directory.
            raise
    finally:
        os.close(fd)


def flush(file: IO[Any]) -> None:
    file.flush()
    os.fsync(file.fileno())


def write(path: _Path, content: bytes) -> None:
    """In place, so a crash can leave a part. To prevent that, write under another name and `rename`."""
    with open(path, "wb") as file:
        file.write(content)
        flush(file)


def rename(source: _Path, target: _Path) -> None:
    """Replaces any file at `target`. The content of `source` must be on the disk already."""
    os.replace(source, target)
    sync(os.path.dirname(target) or ".")
