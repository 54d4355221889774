"""Where inputs come from and outputs go. Methods block, and several threads call them at once."""

import os
import threading
from typing import Protocol

from batchctl.runner.protocol import Assignment

Contents = dict[str, os.stat_result | None]  # of a directory, at any depth. What cannot be read has no status.


class TransferError(Exception):
    """Fails the attempt. The message gives the cause, and what to do."""


class Operation:
    """The transfers of one attempt."""

    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.cancelled = threading.Event()

    def check(self) -> None:
        """Raises TransferError if the attempt was stopped. A long transfer calls it between pieces."""
        if self.cancelled.is_set():
            raise TransferError("it was stopped")


class Source(Protocol):
    def fetch(self, operation: Operation, input_path: str, place: str) -> bool:
        """Copies the input to the new file `place`. Returns False instead if the task can use it where it is."""


class Sink(Protocol):
    def is_reachable(self, operation: Operation) -> bool:
        """Whether this node can publish into the output directory itself, so that nothing needs to be stored."""

    def store(self, operation: Operation, directory: str, contents: Contents) -> None:
        """Stores all that is in `directory`, which stands for the output directory. It appears whole or not at all."""
