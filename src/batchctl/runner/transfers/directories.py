"""The directories of a job on this node, and the warnings about what its tasks write there and nobody keeps.

    work/           the copy of the working directory, which the job's tasks share
    inputs/NAME/    one attempt's input
    outputs/NAME/   where the runner publishes that attempt's output, which is then stored from here

NAME is new for each attempt, and both are removed when it ends. Only an output that was not stored stays.
"""

import fcntl
import os
import stat
import threading
import time
from collections.abc import Collection
from contextlib import suppress

from batchctl import units
from batchctl.data import artifacts, log_files
from batchctl.errors import quoted
from batchctl.runner import files, linux
from batchctl.runner.launch_options import Transfer
from batchctl.runner.protocol import Assignment, Launch
from batchctl.runner.transfers import server
from batchctl.runner.transfers.remotes import Contents, Operation

_CLOCK_TICK = 0.002  # of the times of files
_MOST_NAMED = 5
_SHARE_FOR_CHECKS = 0.05  # of the time, for searching the copy for new files
_COPY = "work"
_CHECKED = "checked"  # Its time is when the copy was last known to hold nothing new.


class AttemptDirectories:
    """The attempts' directories below `inputs` or `outputs`. Each is for one file, and has the directories above that.

    Renaming an emptied one is several times as fast as removing it and making another, so they are reused.
    """

    def __init__(self, parent: str) -> None:
        self._parent = parent
        self._spares: list[tuple[str, str]] = []  # each path, with the directory of its file

    def path(self, name: str) -> str:
        return f"{self._parent}/{name}"

    def make(self, name: str, file: str) -> None:
        path, subdirectory = self.path(name), file.rpartition("/")[0]
        with suppress(IndexError, OSError):
            spare, its_subdirectory = self._spares.pop()
            if its_subdirectory == subdirectory:
                os.rename(spare, path)
                return
            files.remove_tree(spare)
        os.makedirs(f"{path}/{subdirectory}")

    def contents(self, name: str) -> Contents:
        """What it holds, by relative path. That is nothing if the directory is gone, or a link has taken its place."""
        path = self.path(name)
        with suppress(OSError):
            if stat.S_ISDIR(os.lstat(path).st_mode):
                return {entry[len(path) + 1 :]: status for entry, status in files.walk(path)}
        return {}

    def remove(self, name: str, file: str, contents: Contents) -> None:
        path = self.path(name)
        with suppress(OSError):
            if file in contents and len(contents) == file.count("/") + 1:  # It holds nothing else.
                os.unlink(f"{path}/{file}")
                self._spares.append((path, file.rpartition("/")[0]))
                return
        files.remove_tree(path)

    def remove_spares(self) -> None:
        with suppress(IndexError):
            while True:
                files.remove_tree(self._spares.pop()[0])


class Workdir:
    """A job's working directory on this node: the original where that is shared, and otherwise a copy."""

    def __init__(self, launch: Launch, transfer: Transfer, blobs: server.Blobs) -> None:
        self._original = launch["workdir"]
        self._kind = transfer["workdir"]
        self._blobs = blobs
        self._is_of_workers = bool(launch["worker"])
        self._directory = transfer["directory"]
        self._copy = f"{self._directory}/{_COPY}"
        self._checked = f"{self._directory}/{_CHECKED}"
        self._chosen: str | None = None if self._kind else ""  # what `prepare` returns, once that is known
        self._collected: set[str] = set()
        self._next_check = 0.0
        self._lock = threading.Lock()

    def prepare(self, operation: Operation) -> str:
        """Returns the copy, or nothing if the original is used."""
        with self._lock:
            if self._chosen is None:
                may_be_shared = self._kind == "snapshot" and os.path.isdir(self._original)
                if may_be_shared and not os.path.isdir(self._copy) and server.is_shared(operation, self._original):
                    self._chosen = ""
                else:
                    self._make_copy(operation)
                    self._chosen = self._copy
            return self._chosen

    def find(self, path: str) -> str:
        """The copy of a file, if there is one."""
        if not (self._chosen and files.lies_in(self._original, path)):
            return ""
        in_copy = os.path.join(self._chosen, os.path.relpath(path, self._original))
        return in_copy if os.path.exists(in_copy) else ""

    def note_artifacts(self, assignment: Assignment) -> None:
        with suppress(FileNotFoundError, artifacts.Damaged):
            found = artifacts.items_after(log_files.artifacts_path(assignment["log"]), 0)
            self._collected.update(item.path for _, item in found if isinstance(item, artifacts.Entry))

    def occasional_warnings(self) -> list[str]:
        """As `warnings`, for a caller that asks often. It skips calls, so that searching a large copy costs little."""
        if (began := time.monotonic()) < self._next_check:
            return []
        warnings = self.warnings()
        self._next_check = began + (time.monotonic() - began) / _SHARE_FOR_CHECKS
        return warnings

    def warnings(self) -> list[str]:
        """Warns of the files that tasks have written in the copy since the last call, and that nobody keeps."""
        if not os.path.exists(self._checked):
            return []
        since = os.stat(self._checked).st_mtime_ns
        os.utime(self._checked)
        changed = (
            os.path.relpath(path, self._copy)
            for path, status in files.walk(self._copy)
            if status and status.st_ctime_ns > since and os.path.isfile(path) and "/__pycache__/" not in path
        )
        if not (written := {*changed} - self._collected):
            return []
        warning = warning_of_dropped(written, "in the copy of its working directory")
        return [warning if self._is_of_workers else f"{warning}, or name them with --artifact"]

    def _make_copy(self, operation: Operation) -> None:
        os.makedirs(self._directory, exist_ok=True)
        with open(f"{self._directory}/lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Another runner may have tasks of this job too.
            if not os.path.isdir(self._copy):
                files.remove_tree(unfinished := f"{self._copy}-unfinished")
                os.mkdir(unfinished)
                if self._kind != "empty":
                    self._blobs.copy_workdir(operation, unfinished)
                open(self._checked, "w").close()
                while os.fstat(lock.fileno()).st_ctime_ns <= os.stat(self._checked).st_mtime_ns:
                    time.sleep(_CLOCK_TICK)  # What a task writes must get a later time.
                    os.utime(lock.fileno())
                if self._kind != "empty":  # After a power cut, the job's other tasks would run with empty files.
                    linux.syncfs(lock.fileno())
                os.rename(unfinished, self._copy)


def remove_unchanged(directory: str) -> None:
    """Leaves in a job's copy of its working directory only what its tasks have written. Blocks."""
    with suppress(OSError):
        since = os.stat(f"{directory}/{_CHECKED}").st_mtime_ns
        for path, status in reversed(list(files.walk(f"{directory}/{_COPY}"))):
            if status and status.st_ctime_ns <= since:
                with suppress(OSError):
                    (os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink)(path)


def warning_of_dropped(paths: Collection[str], place: str) -> str:
    names = ", ".join(map(quoted, sorted(paths)[:_MOST_NAMED]))
    if len(paths) > _MOST_NAMED:
        names += ", ..."
    problem = f"the node drops {units.count(len(paths), 'file')} that the job wrote {place}: {names}"
    return f"{problem}. To keep files, write them to $BATCH_OUTPUT"
