"""Records which task published an output, in an extended attribute of each of its files.

The runner reads it to distinguish another task's output from an earlier run's, and the client to find the outputs of
an input. It moves with the file, every node sees it, and it adds nothing to a listing. Standard library only.
"""

import errno
import hashlib
import os
import re
import sys
from contextlib import suppress
from typing import NamedTuple

SCRATCH_PREFIX = ".batchctl-"  # of the directories that hold what is not published
UNFINISHED_PREFIX = f"{SCRATCH_PREFIX}unfinished-"  # of the object that marks an output as half stored in a bucket

_ATTRIBUTE = "user.batchctl"
_VALUE = re.compile(rb"(\w+) (\d{1,19}) (\w+) (\d{1,19})")


class Provenance(NamedTuple):
    """Short enough for ext4 to keep it in the inode, where it takes no block."""

    run: str  # the same for a job and its retries
    task_index: int
    source: str  # see `source_of`
    parts: int  # how many files and directories the output consists of. 0 on a file that is not counted among them


def source_of(name: str) -> str:
    """Stands for an input in every run. `name` is its path below the input root."""
    return hashlib.blake2b(os.fsencode(name), digest_size=8).hexdigest()


def is_scratch(entry: os.DirEntry[str]) -> bool:
    """Whether it is a scratch directory, or the link to one that has the same name but for the dot."""
    if f".{entry.name}".startswith(SCRATCH_PREFIX) and entry.is_symlink():
        with suppress(OSError):
            return os.readlink(entry.path) == f".{entry.name}"
    return entry.name.startswith(SCRATCH_PREFIX)


def read(path: str) -> Provenance | None:
    if sys.platform != "linux":
        return None
    try:
        match = _VALUE.fullmatch(os.getxattr(path, _ATTRIBUTE, follow_symlinks=False))
    except OSError:
        return None
    return match and Provenance(match[1].decode(), int(match[2]), match[3].decode(), int(match[4]))


def write(path: str, provenance: Provenance) -> None:
    os.setxattr(path, _ATTRIBUTE, " ".join(map(str, provenance)).encode(), follow_symlinks=False)


def is_supported(directory: str) -> bool:
    """NFS before 4.2, FAT and most FUSE file systems have no extended attributes."""
    if sys.platform != "linux":
        return False
    try:
        os.getxattr(directory, _ATTRIBUTE)
    except OSError as error:
        return error.errno != errno.ENOTSUP
    return True
