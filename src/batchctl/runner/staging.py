"""Keeps a task's output out of sight until its attempt has succeeded.

The task writes into a scratch directory inside the output directory, and so on the same file system. Whatever
lies there afterwards is renamed into place, also what the task put beside the name that it was given.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from batchctl.runner.errors import CannotStart, quoted
from batchctl.runner.protocol import Assignment, Launch
from batchctl.runner.verdict import Verdict

SCRATCH_PREFIX = ".batchctl-"


class Staging:
    def __init__(self, output_dir: str, output: str, name: str, umask: int) -> None:
        """`output` is the final path below `output_dir`, and `name` one that no other attempt has."""
        subdirectory, file_name = os.path.split(output)
        self.scratch = os.path.join(output_dir, f"{SCRATCH_PREFIX}{name}")
        self.path = os.path.join(self.scratch, file_name)
        self._destination = os.path.join(output_dir, subdirectory)
        self._umask = umask

    def prepare(self) -> None:
        try:
            make_directory(self.scratch, self._umask)
        except OSError as error:  # Also a full disk: it is the user's, so waiting would not help.
            directory = quoted(os.path.dirname(self.scratch))
            raise CannotStart(f"cannot write in the output directory {directory}: {error.strerror}") from error

    def settle(self, verdict: Verdict) -> None:
        """Moves the output into place if the attempt has succeeded, and otherwise drops it."""
        if verdict.is_good:
            try:
                with masked(self._umask):
                    _move_contents(self.scratch, self._destination)
                return
            except OSError as error:
                verdict.fail("output", f"cannot move its output into place: {error.strerror}", code=0)
        discard(self.scratch)


def of(launch: Launch, assignment: Assignment, runner: str) -> Staging | None:
    if not launch["output_dir"]:
        return None
    return Staging(launch["output_dir"], assignment["output"], f"{runner}-{assignment['id']}", launch["umask"])


def make_directory(path: str, umask: int) -> None:
    with masked(umask):
        os.makedirs(path, exist_ok=True)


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
