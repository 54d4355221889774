"""Keeps a task's output out of sight until its attempt has succeeded.

The task writes into a scratch directory inside the output directory, and so on the same file system. Whatever
lies there afterwards is renamed into place, also what the task put beside the name that it was given.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from batchctl.runner.spawn import CannotStart, quoted


class Staging:
    def __init__(self, output_dir: str, output: str, name: str, umask: int) -> None:
        """`output` is the final path below `output_dir`, and `name` one that no other attempt has."""
        subdirectory, file_name = os.path.split(output)
        self.scratch = os.path.join(output_dir, f".batchctl-{name}")
        self.path = os.path.join(self.scratch, file_name)
        self._destination = os.path.join(output_dir, subdirectory)
        self._umask = umask

    def prepare(self) -> None:
        try:
            with masked(self._umask):
                os.makedirs(self.scratch, exist_ok=True)
        except OSError as error:  # Also a full disk: it is the user's, so waiting would not help.
            directory = quoted(os.path.dirname(self.scratch))
            raise CannotStart(f"cannot write in the output directory {directory}: {error.strerror}") from error

    def publish(self) -> None:
        with masked(self._umask):
            _move_contents(self.scratch, self._destination)


def discard(scratch: str) -> None:
    shutil.rmtree(scratch, ignore_errors=True)


def _move_contents(source: str, destination: str) -> None:
    """A directory that is there already is added to, since other tasks may have put their outputs in it."""
    for entry in list(os.scandir(source)):
        os.makedirs(destination, exist_ok=True)
        target = os.path.join(destination, entry.name)
        if entry.is_dir(follow_symlinks=False) and os.path.isdir(target):
            _move_contents(entry.path, target)
        else:
            os.replace(entry.path, target)
    os.rmdir(source)


@contextmanager
def masked(umask: int) -> Iterator[None]:
    own = os.umask(umask)
    try:
        yield
    finally:
        os.umask(own)
