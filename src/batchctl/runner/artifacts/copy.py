"""Copies one attempt's artifacts into their directory, in the format of `batchctl.data.artifacts`. It blocks.

What is not there to be copied makes a warning. A file that is there and cannot be kept also fails the attempt.
"""

import hashlib
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO

from batchctl import durable, units
from batchctl.data import artifacts
from batchctl.data.log_files import artifacts_path
from batchctl.errors import quoted
from batchctl.runner import files, logwriter
from batchctl.runner.artifacts.search import LeftOut, Search
from batchctl.runner.artifacts.siblings import Ownership
from batchctl.runner.launch_options import ArtifactPattern
from batchctl.runner.slots import Work

_MOST_FILES = 100_000  # Their entries are held in memory.
_MOST_WARNINGS = 20
_PIECE_SIZE = 1024 * 1024
_SAME_FOR_ALL_TASKS = {"BATCH_JOB_ID", "BATCH_TASK_COUNT", "BATCH_TASK_RETRY_ATTEMPT"}
_UNKNOWN_OWNER = (
    "another task ran in the same directory, and may have written some. "
    "Put $BATCH_TASK_INDEX in their names and in the pattern"
)


class _NoSpace(Exception):
    """The message continues "cannot keep all its artifacts: "."""


class Copy:
    def __init__(self, work: Work, ownership: Ownership | None) -> None:
        """`ownership` is for a task of an array."""
        launch, log_limits, assignment = work
        self._patterns, self._most_bytes = launch["artifacts"], launch["max_artifacts_size"]
        self._env = {**launch["env"], **assignment["env"], **assignment["identity"]}
        self._own_variables = {*assignment["env"], *assignment["identity"]} - _SAME_FOR_ALL_TASKS
        self._ownership = ownership
        self._disk_floor = log_limits["disk_floor"]
        self._directory = artifacts_path(assignment["log"])
        # A home holds tokens and secrets, and often lies below the directory in which tasks start.
        private = [launch["home"], os.path.dirname(self._directory)]
        self._search = Search(launch["workdir"], private, self._warn)
        self._entries: list[artifacts.Entry] = []
        self._warnings: dict[str, None] = {}  # in order, and each once
        self._failure = ""

    def run(self) -> str:
        """Returns why the attempt must fail, if it must."""
        files.remove_tree(self._directory)
        try:
            os.makedirs(self._directory)
            with open(f"{self._directory}/{artifacts.DATA}", "wb") as data:
                for path in self._paths():
                    self._add(path, data)
                durable.flush(data)
                self._write_manifest(data.tell())
            sync_directories(self._directory)
        except OSError as error:
            files.remove_tree(self._directory)
            return f"cannot keep its artifacts: {error.strerror}"
        return self._failure

    def _paths(self) -> list[str]:
        """In the order of the patterns, so that the first get the space if there is too little."""
        paths: dict[str, None] = {}
        for pattern in self._patterns:
            for path in self._own_matches(pattern):
                if len(paths) == _MOST_FILES and path not in paths:
                    self._fail(path, f"they are more than {_MOST_FILES:,} files, the limit. Pack them with tar")
                    return list(paths)
                paths[path] = None
        return list(paths)

    def _own_matches(self, pattern: ArtifactPattern) -> Iterator[str]:
        """A pattern with a variable of the task's own, such as its index, says itself which files are the task's."""
        matches = self._search.matches(pattern, self._env)
        if not self._ownership or not self._own_variables.isdisjoint(pattern["variables"]):
            yield from matches
            return
        paths = list(matches)
        own, unknown = self._ownership.sort_out(paths)
        for path in unknown:
            self._fail(path, _UNKNOWN_OWNER)
        if paths and not (own or unknown):
            self._warn(f"the pattern {quoted(pattern['text'])} matches only files that other tasks wrote")
        yield from own

    def _add(self, path: str, data: BinaryIO) -> None:
        start = data.tell()
        try:
            with self._search.open(path) as source:
                self._entries.append(self._append(path, source, data))
                return
        except LeftOut as reason:
            self._warn(f"{quoted(path)} {reason}")
        except _NoSpace as reason:
            self._fail(path, str(reason))
        except OSError as error:
            self._fail(path, f"a copy failed: {error.strerror}")
        data.seek(start)
        data.truncate()

    def _append(self, path: str, source: BinaryIO, data: BinaryIO) -> artifacts.Entry:
        status, start, checksum = os.fstat(source.fileno()), data.tell(), hashlib.sha256()
        left = status.st_size  # No further, though another task may still be adding to it.
        if start + left > self._most_bytes:
            limit = units.size(self._most_bytes)
            raise _NoSpace(f"they pass the limit of {limit}. The server's setting max_artifacts_size raises it")
        while left and (piece := source.read(min(left, _PIECE_SIZE))):
            disk = os.fstatvfs(data.fileno())
            reserve = logwriter.reserve(disk, self._disk_floor)
            if disk.f_blocks and disk.f_bavail * disk.f_frsize - left < reserve:
                raise _NoSpace(
                    f"they would leave less than {units.size(reserve)} of the disk free, which is the server's setting "
                    "min_free_disk and a reserve. Free space"
                )
            checksum.update(piece)
            left -= data.write(piece)
        is_executable = bool(status.st_mode & stat.S_IXUSR)
        return artifacts.Entry(path, data.tell() - start, checksum.hexdigest(), is_executable, start)

    def _write_manifest(self, data_size: int) -> None:
        warnings, path = list(self._warnings), f"{self._directory}/{artifacts.MANIFEST}"
        if len(warnings) > _MOST_WARNINGS:
            warnings[_MOST_WARNINGS:] = [f"{len(warnings) - _MOST_WARNINGS:,} more paths or patterns were left out"]
        with open(path, "wb") as manifest:
            manifest.write(artifacts.manifest_of(warnings, self._entries, data_size))
            durable.flush(manifest)

    def _fail(self, path: str, reason: str) -> None:
        # Without the path, so that the tasks of an array which fail alike are shown as one group.
        self._failure = self._failure or f"cannot keep all its artifacts: {reason}"
        self._warn(f"{quoted(path)} was not kept: {reason}")

    def _warn(self, warning: str) -> None:
        self._warnings[warning] = None


def sync_directories(directory: str) -> None:
    """That of the artifacts and those above it, any of which may be new: a group of tasks, the job, and `logs`."""
    for _ in range(4):
        durable.sync(directory)
        directory = os.path.dirname(directory)
