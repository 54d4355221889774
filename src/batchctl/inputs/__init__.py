"""Finds a job's inputs in the file system: in the client at submission, or as the job's owner with `expand_at_start`.

An error is an `Invalid` with no field, which the caller knows. A warning goes to a function that the caller gives.
"""

import errno
import os
from collections.abc import Callable

from batchctl import units
from batchctl.errors import Invalid
from batchctl.spec.limits import LIST_BYTES, MOST_TASKS

Warn = Callable[[str], None]


def normalized(path: str) -> str:
    """Normalizes an absolute path. Links are resolved only where `..` requires it."""
    return os.path.realpath(path) if os.pardir in path.split(os.sep) else os.path.normpath(path)


def raise_if_shortage(error: OSError) -> None:
    """A lack of descriptors or memory says nothing about a path, so no input may be left out or blamed for it."""
    if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
        raise error


def too_many_tasks() -> Invalid:
    return Invalid("", f"that is more than {MOST_TASKS:,} tasks, the limit of one job. Split it into several.")


def list_too_large() -> Invalid:
    limit = units.size(LIST_BYTES)
    return Invalid("", f"the list is larger than {limit}, the limit of one job. Split it, or put long data in files.")
