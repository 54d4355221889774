"""Finds, measures and removes logs by attempt. The server learns where a log lies from here alone."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from batchctl.data import log_files
from batchctl.data.log_files import Piece

AttemptKey = tuple[int, int, int]  # a job's id, a task's index, and an attempt's number
JOB_DIRECTORY = re.compile(r"-?[1-9][0-9]{0,17}")


@dataclass(frozen=True, slots=True)
class Log:
    """One attempt's log, which may still grow or not exist. It holds nothing open. `log_files` explains each method."""

    _path: str

    def exists(self) -> bool:
        """A task that has printed nothing has no log."""
        return os.path.lexists(self._path) or self.size() > 0

    def size(self) -> int:
        return log_files.size(self._path)

    def read(self, offset: int, limit: int) -> Piece:
        return log_files.read(self._path, offset, limit)

    def gaps(self) -> list[tuple[int, int]]:
        return log_files.gaps(self._path)

    def start_of_last_lines(self, lines: int, end: int) -> int:
        return log_files.start_of_last_lines(self._path, lines, end)

    def with_times(self, piece: Piece, start_time: float) -> Iterator[Piece]:
        return log_files.with_times(self._path, piece, start_time)


class LogStore:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def log(self, attempt: AttemptKey) -> Log:
        return Log(log_files.log_path(self._directory, *attempt))

    def path_for_writing(self, attempt: AttemptKey) -> str:
        """Where the attempt's runner is to write."""
        return log_files.log_path(self._directory, *attempt)

    def artifacts_directory(self, attempt: AttemptKey) -> str:
        return log_files.artifacts_path(self.path_for_writing(attempt))

    def job_directory(self, job_id: int) -> Path:
        """It holds all the logs and artifacts of the job."""
        return log_files.job_directory(self._directory, job_id)

    def has_job(self, job_id: int) -> bool:
        """Whether anything of the job is stored."""
        return os.access(f"{self._directory}/{job_id}", os.F_OK)

    def with_logs(self, attempts: Iterable[AttemptKey]) -> set[AttemptKey]:
        """Those of the attempts that have one. It is in the path of each commit, so a silent job costs one look-up."""
        found, has_directory = set(), dict[int, bool]()
        for attempt in attempts:
            if (job_id := attempt[0]) not in has_directory:
                has_directory[job_id] = self.has_job(job_id)
            if has_directory[job_id] and os.access(log_files.log_path(self._directory, *attempt), os.F_OK):
                found.add(attempt)
        return found

    def disk_usage_of_job(self, job_id: int) -> int:
        return _disk_usage(_tree(str(self.job_directory(job_id))))

    def disk_usage(self, attempt: AttemptKey) -> int:
        return _disk_usage(self._files_of(attempt))

    def remove(self, attempt: AttemptKey) -> None:
        paths = self._files_of(attempt)
        with suppress(OSError):
            parent = os.open(os.path.dirname(paths[0]), os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
            for path in paths:
                with suppress(OSError):
                    os.unlink(os.path.basename(path), dir_fd=parent)
            os.close(parent)

    def files_of_other_attempts(self, job_id: int, attempts: Iterable[AttemptKey]) -> Iterator[Path]:
        """The job's logs and artifacts that belong to none of these attempts."""
        known, directory = set(map(self.path_for_writing, attempts)), self.job_directory(job_id)
        for path in (*directory.glob("*.log*"), *directory.glob("[0-9]*/*.log*")):
            if f"{path.parent}/{path.name.partition('.log')[0]}.log" not in known:
                yield path

    def _files_of(self, attempt: AttemptKey) -> tuple[str, ...]:
        log = self.path_for_writing(attempt)
        return log, log_files.times_path(log), log_files.gaps_path(log)


def job_directories(parent: Path) -> dict[int, Path]:
    """The entries that are named for a job, by its id."""
    return {int(path.name): path for path in parent.glob("*") if JOB_DIRECTORY.fullmatch(path.name)}


def _tree(top: str) -> Iterator[str]:
    """A directory and all below it. A task can leave a tree there that is too deep for `os.walk`."""
    waiting = [top]
    while waiting:
        yield (directory := waiting.pop())
        with suppress(OSError), os.scandir(directory) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)
                else:
                    yield entry.path


def _disk_usage(paths: Iterable[str]) -> int:
    total = 0
    for path in paths:
        with suppress(OSError):
            total += 512 * os.lstat(path).st_blocks
    return total
