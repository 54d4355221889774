"""The two reasons why a step does not start: the step is wrong, or the machine is short of a resource for now."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

SHORTAGES = {errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EDQUOT}
SHORTAGE_DELAY = 0.2  # how long to wait before trying again
NOT_FOUND, NOT_RUNNABLE = 127, 126  # a shell's exit codes
RUNTIME_FAILED = 125  # the exit code of `docker run`


class CannotStart(Exception):
    """The step itself is at fault, so trying again would not help."""

    def __init__(self, message: str, exit_code: int = NOT_RUNNABLE) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class NotRunning(CannotStart):
    """The attempt has no step just now beside which a program could run."""


class Shortage(Exception):
    """The machine is out of processes, memory, descriptors or disk for now."""


@contextmanager
def as_start_error(what: str, program: str | None = None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise start_error(error, what, program) from error


def start_error(error: OSError, what: str, program: str | None = None) -> CannotStart | Shortage:
    if error.errno in SHORTAGES:
        return Shortage()
    cause = error.strerror
    if error.errno == errno.ENOEXEC:
        cause = "it is no program for this machine, and has no #! line"
    elif error.errno == errno.ENOENT and program and os.path.exists(program):
        cause = "the interpreter on its #! line does not exist. Check that line, also for a CRLF ending"
    return CannotStart(f"{what}: {cause}", NOT_FOUND if error.errno == errno.ENOENT else NOT_RUNNABLE)
