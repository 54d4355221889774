"""Small logs, many to a file. A file of its own would cost each of them a block and an inode.

A segment has one line for each log:

    JOB.TASK.ATTEMPT CRC32 OFFSET:TIME,... BYTES

Newlines in the bytes are escaped, so no task can print another's line. The database knows a log's segment but not its
position, so removing logs rewrites a segment and no row. Appends are not synced. A line that a power cut has damaged
fails its checksum, and the other lines are not affected.
"""

import errno
import io
import os
import re
import threading
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Set
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from batchctl import durable

AttemptKey = tuple[int, int, int]  # a job's id, a task's index, and an attempt's number
SEGMENT_NAME = re.compile(r"[1-9][0-9]{0,8}")
# Reading a log reads its segment. Too low, and the last block of each segment wastes much of the space.
_FULL_AT = 128 * 1024
MOST_LOGS_AN_APPEND = 100  # They all go into one segment.
_LARGEST = 16 * 1024 * 1024  # Far more than one append adds. Only a damaged backup has a larger segment.
_UNFINISHED = "new"


class SmallLog(NamedTuple):
    data: bytes = b""
    marks: tuple[tuple[int, float], ...] = ()  # as in `LOG.times`


class Segments:
    """Any thread may use it. Segments are numbered from 1, and only the last is appended to."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._last = 0  # not known yet
        self._file: io.FileIO | None = None  # of the last
        self._inode = 0
        self._appending = threading.Lock()
        self._removing = threading.Lock()

    def numbers(self) -> list[int]:
        return sorted(int(path.name) for path in self.directory.glob("*") if SEGMENT_NAME.fullmatch(path.name))

    def reserve_descriptor(self) -> None:
        """Keeps a file descriptor open for the next append to use, as the server's callers may take all the others."""
        if self._file:
            self._file.close()
        self._file = None
        self._inode = 0
        with suppress(OSError):
            self._file = io.FileIO(os.devnull)

    def append(self, logs: Iterable[tuple[AttemptKey, SmallLog]], disk_floor: int) -> int:
        """Returns the number of the segment that has them all. Raises OSError, and leaves none, if the disk is full."""
        lines = _lines_of(logs)
        with self._appending:
            fd, size = self._open_last()
            disk = os.fstatvfs(fd)
            is_below_floor = disk.f_blocks and disk.f_bavail * disk.f_frsize < disk_floor
            if is_below_floor or os.write(fd, lines) < len(lines):
                os.ftruncate(fd, size)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return self._last

    def find(self, number: int, attempt: AttemptKey) -> SmallLog | None:
        content = self._read(number)
        if (start := content.rfind(b"\n%d.%d.%d " % attempt)) < 0:
            return None
        found = _parse(content[start + 1 : content.find(b"\n", start + 1)])
        return found[1] if found else None

    def logs_in(self, number: int) -> dict[AttemptKey, SmallLog]:
        return dict(log for line in self._read(number).split(b"\n") if (log := _parse(line)))

    def sizes_in(self, number: int) -> Iterator[tuple[AttemptKey, int]]:
        """The bytes that each log takes there, which escapes can make three times its own."""
        for line in self._read(number).split(b"\n"):
            if attempt := _key_of(line):
                yield attempt, len(line) + 1

    def write(self, number: int, logs: Mapping[AttemptKey, SmallLog]) -> None:
        """Replaces a segment that nothing else uses, as in a backup that is being restored."""
        path = self.directory / str(number)
        if logs:
            self.directory.mkdir(0o700, parents=True, exist_ok=True)
            durable.write(path, _lines_of(logs.items()))
        else:
            path.unlink(missing_ok=True)

    def remove(self, numbers: Collection[int], is_removed: Callable[[AttemptKey], bool]) -> None:
        """Erases those logs from these segments, and frees their space. Blocks."""
        for number in numbers:
            with self._removing:
                self._remove_from(number, is_removed)
        if numbers:
            with suppress(OSError):  # Or a power cut could bring back what was erased.
                durable.sync(self.directory)

    def remove_latest(self, attempts: Set[AttemptKey]) -> None:
        """Erases logs whose segment is not known. It searches backwards, until a segment has none of them."""
        numbers = []
        for number in reversed(self.numbers()):
            if (found := self.logs_in(number)) and attempts.isdisjoint(found):
                break
            numbers.append(number)
        self.remove(numbers[::-1], attempts.__contains__)

    def _remove_from(self, number: int, is_removed: Callable[[AttemptKey], bool]) -> None:
        """Writes the other logs to a new file, adds those that were appended meanwhile, and renames it into place."""
        path = self.directory / str(number)
        unfinished = self.directory / _UNFINISHED
        unfinished.unlink(missing_ok=True)
        with self._appending:
            old = self._read(number)
        lines = old.split(b"\n")
        keys = {line: _key_of(line) for line in lines if line}
        gone = {line for line, key in keys.items() if key is None or is_removed(key)}  # A damaged one may be anybody's.
        if not gone:
            return
        kept = b"".join(b"\n" + line for line in lines if line and line not in gone)
        try:
            if kept:
                durable.write(unfinished, kept + b"\n")
            with self._appending:
                if added := self._read(number)[len(old) :]:
                    with open(unfinished, "ab") as file:
                        file.write(added)
                if kept or added:
                    unfinished.replace(path)
                else:
                    path.unlink()
                if self._file and number == self._last:  # It would keep the old file on the disk.
                    self.reserve_descriptor()
        except OSError:  # The disk has no space for a copy. The next removal from this segment frees the space.
            unfinished.unlink(missing_ok=True)
            blanked = (b"\n" * len(line) if line in gone else line for line in lines)
            with suppress(FileNotFoundError), open(path, "r+b") as file:
                file.write(b"\n".join(blanked))

    def _open_last(self) -> tuple[int, int]:
        """A descriptor of a segment that is not full, and its size. The last may have been replaced or deleted."""
        while True:
            with suppress(FileNotFoundError):
                status = os.stat(f"{self.directory}/{self._last}")
                if status.st_size >= _FULL_AT:
                    self._last += 1
                elif self._file and status.st_ino == self._inode:
                    return self._file.fileno(), status.st_size
            if self._file:
                self._file.close()
            self._file = None
            self.directory.mkdir(0o700, parents=True, exist_ok=True)
            self._last = self._last or max(self.numbers(), default=1)
            self._file = io.FileIO(self.directory / str(self._last), "a")
            status = os.fstat(self._file.fileno())
            self._inode = status.st_ino
            if status.st_size < _FULL_AT:
                return self._file.fileno(), status.st_size

    def _read(self, number: int) -> bytes:
        try:
            with open(self.directory / str(number), "rb") as file:
                return file.read(min(os.fstat(file.fileno()).st_size, _LARGEST))
        except FileNotFoundError:
            return b""


def _lines_of(logs: Iterable[tuple[AttemptKey, SmallLog]]) -> bytes:
    """Starts with a newline, in case the segment ends in a line that was cut short."""
    lines = [b""]
    for attempt, (data, marks) in logs:
        key = b"%d.%d.%d" % attempt
        times = b",".join([b"%d:%.6f" % mark for mark in marks])
        rest = b"%b %b" % (times, data.replace(b"%", b"%25").replace(b"\n", b"%0A"))
        lines.append(b"%b %08x %b" % (key, zlib.crc32(key + rest), rest))
    return b"\n".join(lines) + b"\n"


def _key_of(line: bytes) -> AttemptKey | None:
    """None if the line is damaged."""
    with suppress(ValueError):
        key, checksum, rest = line.split(b" ", 2)
        job_id, index, number = map(int, key.split(b"."))
        if int(checksum, 16) == zlib.crc32(key + rest):
            return job_id, index, number
    return None


def _parse(line: bytes) -> tuple[AttemptKey, SmallLog] | None:
    if not (key := _key_of(line)):
        return None
    _, _, times, data = line.split(b" ", 3)
    pairs = (mark.split(b":") for mark in times.split(b",") if mark)
    marks = tuple((int(offset), float(time)) for offset, time in pairs)
    return key, SmallLog(data.replace(b"%0A", b"\n").replace(b"%25", b"%"), marks)
