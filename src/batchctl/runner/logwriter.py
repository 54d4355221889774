"""Writes one log file, in the format of `batchctl.data.log_files`. It never raises for a full disk, and never waits.

Bytes that cannot be kept are recorded as a gap. When a log passes its cap or its share of the free disk, whichever is
less, it keeps only its start and its end. So a task that prints a lot loses the middle of its own log, while there is
still space for the logs of others. Below the floor of free disk, nothing is kept.
"""

import errno
import json
import os
from contextlib import suppress

from batchctl.data import log_files
from batchctl.data.log_files import TIME_MARK, gaps_path, times_path
from batchctl.runner import linux

# The free space is checked whenever a log has grown by a hundredth of its size, within these bounds. Every running task
# can overshoot its share by that much.
_LEAST_BETWEEN_CHECKS = 64 * 1024
_MOST_BETWEEN_CHECKS = 1024 * 1024
_LARGE_LOG = 1024 * 1024
_MOST_GAPS = 1000
# A log may take this fraction of the disk that is free above the reserve. If it is too high, a few large logs leave
# little for the next job. If it is too low, logs are cut although there was space.
_SHARE = 1 / 4
_SHARE_OF_RESERVE = 1 / 256  # Within the reserve it may take this fraction, so small logs still fit.
_LEAST_CAP = 4096  # A file takes a block anyway.
_LARGEST_RESERVE = 1024**3


def reserve(disk: os.statvfs_result, disk_floor: int) -> int:
    """The bytes that large files must leave free: the floor, and a tenth of the disk or 1 GiB for small logs."""
    return disk_floor + min(disk.f_blocks * disk.f_frsize // 10, _LARGEST_RESERVE)


class LogWriter:
    def __init__(self, path: str, cap: int, disk_floor: int) -> None:
        self.size = 0  # all that was written, including the gaps
        self._path = path
        self._highest_cap = cap
        self._cap = cap  # It is lowered when the disk fills up.
        self._disk_floor = disk_floor
        self._fd: int | None = None
        self._must_truncate = True  # After a restore from a backup, an attempt's id can be used a second time.
        self._check_disk_at = 0
        self._cut_at: int | None = None  # where the first gap starts, once the log has passed its cap
        self._can_free_space = True
        self._gaps: list[tuple[int, int]] = []
        self._dropped = 0  # the bytes in the gaps
        self._gaps_are_saved = True

    def resume(self) -> None:
        """Continues at the end of what an earlier writer left."""
        self.size = log_files.size(self._path)
        self._set_gaps(log_files.gaps(self._path))
        self._must_truncate = False

    def skip(self, count: int) -> None:
        """Records a gap for bytes that were lost before they got here."""
        self.size += count
        self._note_gap(self.size - count, self.size)

    def write(self, data: bytes, written_at: float = 0.0) -> None:
        """`written_at` is when the task printed the bytes, or 0 if that was about when it printed the last ones."""
        # An fstat before every write would slow a fast writer by a tenth. So a large log is checked only with each new
        # `written_at`, which comes up to ten times a second.
        if written_at or self.size < _LARGE_LOG or self._fd is None:
            self.check_not_deleted()
        start = self.size
        self.size += len(data)
        try:
            kept = self._store(data, start, written_at)
        except OSError:
            kept = 0
        if kept < len(data):
            self._note_gap(start + kept, self.size)
        if self.size - self._dropped > self._cap:
            self._trim()

    def close(self) -> None:
        """Closes the file. A later write opens it again."""
        self.check_not_deleted()
        if not self._gaps_are_saved:
            self._save_gaps()
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
            self._must_truncate = False

    def check_not_deleted(self) -> None:
        """If somebody has deleted the log, what it held becomes a gap, so that it does not read as empty."""
        if self._fd is None and not self.size:
            return
        with suppress(OSError):
            if self._fd is not None and not os.fstat(self._fd).st_nlink:
                deleted, self._fd = self._fd, self._create()
                os.close(deleted)
                self._note_gap(0, self.size)
            elif self._fd is None and not os.path.lexists(self._path):  # It was closed between writes.
                os.close(self._create())
                self._note_gap(0, self.size)

    def _store(self, data: bytes, offset: int, written_at: float) -> int:
        """Returns how many of the bytes were kept. Raises OSError."""
        if not self._can_free_space:
            return 0
        if self._fd is None:
            self._fd = self._create()
        end = offset + len(data)
        if end > self._check_disk_at and not self._check_disk(os.fstatvfs(self._fd), offset, end):
            return 0
        if not self._gaps_are_saved and not self._save_gaps():
            return 0  # Writing past a gap that readers do not know of would show them NUL bytes.
        if written_at:
            with open(times_path(self._path), "ab", buffering=0) as times:
                times.write(TIME_MARK.pack(offset, written_at))
        return os.pwrite(self._fd, data, offset)

    def _check_disk(self, disk: os.statvfs_result, offset: int, end: int) -> bool:
        """Fits the cap to the free space, and returns whether the bytes from `offset` to `end` may be written."""
        is_small = end <= _LEAST_CAP  # Then it is within any share.
        if disk.f_blocks:  # Some file systems report no size.
            if not is_small:
                self._fit_cap_to(disk, stored=offset - self._dropped)
            if disk.f_bavail * disk.f_frsize < self._disk_floor:
                return False
        step = min(max((offset - self._dropped) // 100, _LEAST_BETWEEN_CHECKS), _MOST_BETWEEN_CHECKS)
        self._check_disk_at = _LEAST_CAP if is_small else offset + step
        return True

    def _fit_cap_to(self, disk: os.statvfs_result, stored: int) -> None:
        available = disk.f_bavail * disk.f_frsize + stored
        share = max(
            (available - reserve(disk, self._disk_floor)) * _SHARE,
            (available - self._disk_floor) * _SHARE_OF_RESERVE,
        )
        least = self._cap if self._cut_at else max(stored, _LEAST_CAP)  # A log keeps the space that it has taken.
        self._cap = min(max(int(share), least), self._highest_cap)

    def _create(self) -> int:
        flags = os.O_WRONLY | os.O_CREAT | (os.O_TRUNC if self._must_truncate else 0)
        try:
            return os.open(self._path, flags, 0o600)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            return os.open(self._path, flags, 0o600)

    def _trim(self) -> None:
        """Keeps half of the cap at the start, and between a quarter and a half of it at the end."""
        if not self._cut_at:
            self._cut_at = self._cap // 2
        start = self._cut_at
        end = self.size - (self._cap - start) // 2
        if self._note_gap(start, end) and self._fd is not None:
            try:
                linux.punch_hole(self._fd, start, end)
            except OSError as error:  # Where a file cannot have holes, going on would fill the disk.
                self._can_free_space = error.errno != errno.EOPNOTSUPP

    def _note_gap(self, start: int, end: int) -> bool:
        """Adds a gap, merged with those that it touches. Returns whether the file of gaps could be written."""
        if len(self._gaps) >= _MOST_GAPS:  # The last one grows instead.
            start = min(start, self._gaps[-1][1])
        others = []
        for other_start, other_end in self._gaps:
            if other_start > end or other_end < start:
                others.append((other_start, other_end))
            else:
                start = min(start, other_start)
                end = max(end, other_end)
        self._set_gaps(sorted([*others, (start, end)]))
        return self._save_gaps()

    def _set_gaps(self, gaps: list[tuple[int, int]]) -> None:
        self._gaps = gaps
        self._dropped = sum(end - start for start, end in gaps)

    def _save_gaps(self) -> bool:
        path = gaps_path(self._path)
        self._gaps_are_saved = False
        with suppress(OSError):
            with open(f"{path}.new", "w") as file:
                json.dump(self._gaps, file)
            os.replace(f"{path}.new", path)
            self._gaps_are_saved = True
        return self._gaps_are_saved
