"""The files that hold the scripts of steps. Making and deleting one costs as much as a short task, so they are reused.

A file is lent to one attempt at a time, since a script may change or delete itself. It gets a new name with each new
text, since a script may have passed on `$0`, which must never lead to another job's script.
"""

import itertools
import os
from contextlib import suppress
from typing import NamedTuple

from batchctl.runner.errors import as_start_error
from batchctl.runner.event_loop import Reactor

_IDLE_TIME = 0.5  # after which the files that nobody has are deleted, as a script may hold a secret


class ScriptFile(NamedTuple):
    path: str
    text: str
    status: tuple[int, ...]  # as it was once written


class Scripts:
    def __init__(self, reactor: Reactor, directory: str) -> None:
        self._reactor = reactor
        self._paths = (f"{directory}/{number}" for number in itertools.count())
        self._idle: list[ScriptFile] = []
        self._will_delete = False

    def take(self, text: str) -> ScriptFile:
        """Raises CannotStart or Shortage."""
        file = self._idle.pop() if self._idle else None
        if file and _status(file.path) != file.status:
            _delete(file.path)
            file = None
        if file and file.text == text:
            return file
        path = next(self._paths)
        if file:
            try:
                os.rename(file.path, path)
            except OSError:
                _delete(file.path)
        try:
            # Without O_TRUNC, at which ext4 would write the file to the disk when it is closed.
            with (
                as_start_error("cannot save the script"),
                open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as new,
            ):
                new.write(os.fsencode(text))
                new.truncate()
        except Exception:
            _delete(path)
            raise
        return ScriptFile(path, text, _status(path))

    def give_back(self, file: ScriptFile) -> None:
        self._idle.append(file)
        if not self._will_delete:
            self._will_delete = True
            self._reactor.after(_IDLE_TIME, self.delete_idle)

    def delete_idle(self) -> None:
        self._will_delete = False
        while self._idle:
            _delete(self._idle.pop().path)


def _status(path: str) -> tuple[int, ...]:
    try:
        status = os.lstat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_mode, status.st_nlink, status.st_size, status.st_ctime_ns


def _delete(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)
