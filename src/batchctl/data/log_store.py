"""Finds, reads, measures and removes logs by attempt. The server learns where a log lies from here alone.

A small log is in memory while its attempt runs, and afterwards in a segment. Any other has a file.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from batchctl.data import log_files
from batchctl.data.log_files import Piece
from batchctl.data.log_segments import AttemptKey, Segments, SmallLog

JOB_DIRECTORY = re.compile(r"-?[1-9][0-9]{0,17}")
SEGMENTS = "segments"
NOT_KEPT = 0  # in place of a segment's number, if the disk was full

# Gives the size that an attempt's log had at its end, and its segment. Either is None if there is none.
Locator = Callable[[AttemptKey], tuple[int | None, int | None]]


class Log:
    """One attempt's log, which may still grow, move or not exist. It holds nothing open.

    If it is shorter than when its attempt ended, as after a power cut, the rest reads as a gap.
    """

    def __init__(self, store: "LogStore", attempt: AttemptKey) -> None:
        self._store = store
        self._attempt = attempt
        self._path = store.path_for_writing(attempt)
        self._final_size = 0
        self._has_file = False
        self._stored: SmallLog | None = None

    @property
    def has_final_size(self) -> bool:
        """Whether it is known by now that the attempt has ended, and had printed something."""
        return self._final_size > 0

    def exists(self) -> bool:
        """A task that has printed nothing has no log."""
        return self._small() is not None or os.path.lexists(self._path) or log_files.size(self._path) > 0

    def has_file(self) -> bool:
        return self._small() is None and self._has_file

    def is_missing(self) -> bool:
        """Whether its attempt printed something, of which nothing is left."""
        return not self.exists() and self._final_size > 0

    def size(self) -> int:
        """How much the task has written, whether or not it was kept."""
        return max(self._kept_until(), self._final_size)

    def load_final_size(self) -> None:
        """A reader calls this when it learns that the attempt has ended. Only the final size shows a lost end."""
        self._final_size = self._store.locate(self._attempt)[0] or 0

    def read(self, offset: int, limit: int) -> Piece:
        """See `log_files.read`."""
        if small := self._small():
            piece = Piece(offset, small.data[offset : offset + limit])
        else:
            piece = log_files.read(self._path, offset, limit)
        if limit and not piece.data and piece.end < self._final_size and self.exists():
            return Piece(self._final_size, b"", self._final_size - offset)
        return piece

    def read_ahead(self, offset: int, limit: int) -> None:
        log_files.read_ahead(self._path, offset, limit)

    def gaps(self) -> list[tuple[int, int]]:
        end = self._kept_until()
        lacking = [(end, self._final_size)] if end < self._final_size else []
        return lacking if self._small() else log_files.gaps(self._path) + lacking

    def start_of_last_lines(self, lines: int, end: int) -> int:
        """The offset of the last `lines` lines before `end`. Reads only those lines."""
        if lines == 0:
            return end
        # The last byte belongs to the last line even if it is a newline.
        for offset, block in self._blocks_backwards(max(end - 1, 0)):
            count = block.count(b"\n")
            if count >= lines:
                return offset + len(block.rsplit(b"\n", lines)[0]) + 1
            lines -= count
        return 0

    def with_times(self, piece: Piece, start_time: float) -> Iterator[Piece]:
        small = self._small()
        marks = small.marks if small else log_files.marks_from(self._path, piece.offset)
        return log_files.with_times(piece, marks, start_time)

    def _blocks_backwards(self, end: int) -> Iterable[tuple[int, bytes]]:
        small = self._small()
        return [(0, small.data[:end])] if small else log_files.blocks_backwards(self._path, end)

    def _kept_until(self) -> int:
        return len(small.data) if (small := self._small()) else log_files.size(self._path)

    def _small(self) -> SmallLog | None:
        """The log's bytes if they are in memory or in a segment. None if the log has a file, or is empty.

        A log in memory is looked up anew each time, as it will move into a segment or a file.
        """
        if self._stored or self._has_file:
            return self._stored
        # Memory first: a log leaves it only after the commit that names its segment.
        if not (running := self._store.running.get(self._attempt)):
            size, segment = self._store.locate(self._attempt)
            self._final_size = size or 0
            if segment == NOT_KEPT:
                self._stored = SmallLog()
            elif segment is not None:
                self._stored = self._store.segments.find(segment, self._attempt)
        if not self._stored and os.path.lexists(self._path):  # A new file may not yet have all that memory has.
            self._has_file = not running or log_files.size(self._path) >= len(running.data)
        if self._has_file:
            return None
        return self._stored or running


class LogStore:
    def __init__(self, directory: Path, locate: Locator = lambda _: (None, None)) -> None:
        """Without `locate`, it finds only the logs that have a file."""
        self._directory = directory
        self.locate = locate
        self.segments = Segments(directory / SEGMENTS)
        self.running: dict[AttemptKey, SmallLog] = {}  # what attempts have printed while they had no file

    def log(self, attempt: AttemptKey) -> Log:
        return Log(self, attempt)

    def path_for_writing(self, attempt: AttemptKey) -> str:
        """Where the attempt's runner is to write."""
        return log_files.log_path(self._directory, *attempt)

    def artifacts_directory(self, attempt: AttemptKey) -> str:
        return log_files.artifacts_path(self.path_for_writing(attempt))

    def job_directory(self, job_id: int) -> Path:
        """It holds the job's artifacts, and those of its logs that have a file."""
        return log_files.job_directory(self._directory, job_id)

    def has_job(self, job_id: int) -> bool:
        """Whether the job has a directory."""
        return os.access(f"{self._directory}/{job_id}", os.F_OK)

    def disk_usage_of_job(self, job_id: int) -> int:
        return _disk_usage(_tree(str(self.job_directory(job_id))))

    def disk_usage(self, attempt: AttemptKey) -> int:
        return _disk_usage(log_files.files_of(self.path_for_writing(attempt)))

    def remove(self, attempts: Collection[AttemptKey]) -> None:
        """Removes their logs, and leaves their artifacts. Blocks."""
        self.segments.remove(self.segments_of(attempts), attempts.__contains__)
        for attempt in attempts:
            self._remove_files(attempt)

    def segments_of(self, attempts: Iterable[AttemptKey]) -> set[int]:
        return {segment for _, segment in map(self.locate, attempts) if segment}

    def copy_into_file(self, attempt: AttemptKey, segment: int) -> None:
        """Gives a small log the file that a larger one would have. Raises OSError, and leaves no part of it."""
        path = Path(self.path_for_writing(attempt))
        if os.path.lexists(path) or not (log := self.segments.find(segment, attempt)):
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            path.write_bytes(log.data)
        except OSError:
            path.unlink(missing_ok=True)
            raise
        # A removal takes the segment's line first and the files next. If it ran meanwhile, it may have missed this one.
        if not self.segments.find(segment, attempt):
            path.unlink(missing_ok=True)
            path.parent.rmdir()

    def _remove_files(self, attempt: AttemptKey) -> None:
        paths = log_files.files_of(self.path_for_writing(attempt))
        with suppress(OSError):
            parent = os.open(os.path.dirname(paths[0]), os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
            for path in paths:
                with suppress(OSError):
                    os.unlink(os.path.basename(path), dir_fd=parent)
            os.close(parent)

    def files_of_other_attempts(self, job_id: int, attempts: Iterable[AttemptKey]) -> Iterator[Path]:
        """The job's logs and artifacts that belong to none of these attempts."""
        known = {self.path_for_writing(attempt) for attempt in attempts}
        directory = self.job_directory(job_id)
        for path in (*directory.glob("*.log*"), *directory.glob("[0-9]*/*.log*")):
            if f"{path.parent}/{path.name.partition('.log')[0]}.log" not in known:
                yield path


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
