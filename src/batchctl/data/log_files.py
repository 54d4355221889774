"""Logs that have a file of their own: where they lie, what lies beside one, and reading one that may still be growing.

A log holds the task's bytes alone, each at the offset at which the task wrote it.

`LOG.times` has a mark for each tenth of a second in which output arrived: the offset of its first byte, and
the time. Bytes before the first mark were written as the attempt started, so a short task has no such file.

`LOG.gaps` is a JSON list of the `[start, end]` ranges that were not kept. They are holes in the log.

`LOG.artifacts/` holds all that was collected when the attempt ended, in the format of `batchctl.data.artifacts`.
"""

import bisect
import errno
import json
import os
import stat
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

TIME_MARK = struct.Struct("<Qd")
# A log gets a file when it passes this size. Until then it costs memory in its runner and in the server.
SMALL_SIZE = 4096
_TASKS_PER_DIRECTORY = 10_000
_SCAN_BLOCK = 64 * 1024
_MARKS_PER_READ = 1024
_LARGEST_GAPS_FILE = 1024 * 1024  # The writer notes 1,000 gaps at most.


def job_directory(logs: Path, job_id: int) -> Path:
    return logs / str(job_id)


def log_path(logs: Path, job_id: int, task_index: int, attempt: int) -> str:
    if task_index == attempt == 0:
        return f"{logs}/{job_id}/run.log"  # where SkyPilot's clients look
    if task_index < _TASKS_PER_DIRECTORY:
        return f"{logs}/{job_id}/{task_index}.{attempt}.log"
    return f"{logs}/{job_id}/{task_index // _TASKS_PER_DIRECTORY}/{task_index}.{attempt}.log"


def times_path(log: str) -> str:
    return f"{log}.times"


def gaps_path(log: str) -> str:
    return f"{log}.gaps"


def files_of(log: str) -> tuple[str, ...]:
    return log, times_path(log), gaps_path(log)


def artifacts_path(log: str) -> str:
    return f"{log}.artifacts"


class Piece(NamedTuple):
    offset: int
    data: bytes
    dropped: int = 0  # how many bytes just before `offset` were not kept
    time: float | None = None

    @property
    def end(self) -> int:
        return self.offset + len(self.data)


def size(log: str) -> int:
    """How much the task has written, whether or not it was kept."""
    stored = 0
    if os.access(log, os.F_OK, follow_symlinks=False):  # Most logs have no file, and this is quick.
        with _opened(log) as fd:
            stored = 0 if fd is None else os.fstat(fd).st_size
    return max([stored, *(end for _, end in gaps(log))])


def read(log: str, offset: int, limit: int) -> Piece:
    """At most `limit` bytes in one run, from `offset` or from the end of the gap in which it lies."""
    position = offset
    with _opened(log) as fd:
        while True:
            data = b"" if fd is None else os.pread(fd, limit, position)
            # A gap is noted before its bytes are dropped, so looking afterwards cannot miss one.
            gap = next(((start, end) for start, end in gaps(log) if end > position), None)
            if gap is None or gap[0] > position:
                return Piece(position, data[: gap[0] - position] if gap else data, position - offset)
            position = gap[1]


def read_ahead(log: str, offset: int, limit: int) -> None:
    """Waits until that part is in the page cache, and copies nothing."""
    with suppress(OSError), _opened(log) as fd, open(os.devnull, "wb", buffering=0) as nowhere:
        if fd is not None:
            os.sendfile(nowhere.fileno(), fd, offset, limit)


def with_times(piece: Piece, marks: Iterable[tuple[int, float]], start_time: float) -> Iterator[Piece]:
    """Cuts `piece` wherever the time at which it was written changes."""
    offset, dropped, time = piece.offset, piece.dropped, start_time
    for mark_offset, mark_time in marks:
        if mark_offset >= piece.end:
            break
        if mark_offset > offset:
            yield Piece(offset, piece.data[offset - piece.offset : mark_offset - piece.offset], dropped, time)
            offset, dropped = mark_offset, 0
        time = mark_time
    yield Piece(offset, piece.data[offset - piece.offset :], dropped, time)


def open_plain(directory: str, *names: str) -> int:
    """Opens a file for reading, below a directory in which a task may have left a link, a FIFO or another's file.

    Raises OSError, with ELOOP or ENOTDIR for any of those. The directory's own parents are trusted.
    """
    fd = os.open(directory, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        owner = os.fstat(fd).st_uid
        for name in names:
            parent, fd = fd, os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=fd)
            os.close(parent)
        status = os.fstat(fd)
        # A hard link would get the directory's owner a file that only we can read.
        if not stat.S_ISREG(status.st_mode) or owner not in (status.st_uid, os.geteuid()):
            raise OSError(errno.ELOOP, "it is no plain file of the task's", os.path.join(directory, *names))
        return os.open(f"/proc/self/fd/{fd}", os.O_RDONLY | os.O_NONBLOCK)
    finally:
        os.close(fd)


@contextmanager
def _opened(path: str) -> Iterator[int | None]:
    try:
        fd = open_plain(*os.path.split(path))
    except OSError as error:
        # With EAGAIN, the file's owner has taken a lease on it.
        if error.errno not in (errno.ENOENT, errno.ELOOP, errno.ENOTDIR, errno.EAGAIN):
            raise
        yield None
        return
    try:
        yield fd
    finally:
        os.close(fd)


def gaps(log: str) -> list[tuple[int, int]]:
    if not os.access(path := gaps_path(log), os.F_OK, follow_symlinks=False):  # Few logs have any, and this is quick.
        return []
    with _opened(path) as fd:
        if fd is None:
            return []
        text = os.read(fd, min(os.fstat(fd).st_size, _LARGEST_GAPS_FILE))
    try:
        return [(int(start), int(end)) for start, end in json.loads(text)]
    except (ValueError, TypeError, OverflowError, RecursionError):  # A power cut can leave the file empty.
        return []


def blocks_backwards(log: str, end: int) -> Iterator[tuple[int, bytes]]:
    with _opened(log) as fd:
        for gap_start, gap_end in reversed([(0, 0), *gaps(log)]):
            while fd is not None and end > gap_end:
                start = max(gap_end, end - _SCAN_BLOCK)
                yield start, os.pread(fd, end - start, start)
                end = start
            end = min(end, gap_start)


def marks_from(log: str, offset: int) -> Iterator[tuple[int, float]]:
    """The marks, starting with the one in force at `offset`."""
    with _opened(times_path(log)) as fd:
        if fd is None:
            return

        def marks(first: int, count: int) -> list[tuple[int, float]]:
            data = os.pread(fd, count * TIME_MARK.size, first * TIME_MARK.size)
            return list(TIME_MARK.iter_unpack(data))

        total = os.fstat(fd).st_size // TIME_MARK.size
        after = bisect.bisect_right(range(total), offset, key=lambda index: marks(index, 1)[0][0])
        for first in range(max(after - 1, 0), total, _MARKS_PER_READ):
            yield from marks(first, min(_MARKS_PER_READ, total - first))
