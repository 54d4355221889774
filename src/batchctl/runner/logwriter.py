"""Writes one attempt's log, in the format of `batchctl.logs.layout`. It never fails and never waits.

What cannot be kept, because the log has passed its cap or the disk is nearly full, becomes a gap.
"""

import json
import os
import time
from contextlib import suppress

from batchctl.logs import reader
from batchctl.logs.layout import TIME_MARK, gaps_path, times_path
from batchctl.runner import linux

_TIME_STEP = 0.1
_CHECK_DISK_EVERY = 4 * 1024 * 1024


class LogWriter:
    def __init__(self, path: str, cap: int, disk_floor: int) -> None:
        self.size = 0
        self._path = path
        self._cap = cap
        self._disk_floor = disk_floor
        self._fd: int | None = None
        self._truncation = os.O_TRUNC  # After a restore, an attempt can come a second time.
        self._marked_at = time.monotonic()
        self._check_disk_at = 0
        self._trimmed_to = cap // 2
        self._gaps: list[tuple[int, int]] = []
        self._gaps_are_saved = True

    def resume(self) -> None:
        """Goes on at the end of what an earlier writer left."""
        self.size, self._gaps = reader.size(self._path), reader.gaps(self._path)
        self._truncation = 0

    def skip(self, count: int) -> None:
        """For bytes that are lost already."""
        self.size += count
        self._note_gap(self.size - count, self.size)

    def write(self, data: bytes, written_at: float | None = None) -> None:
        """`written_at` is for a copy: the time that the original has for these bytes, or 0 for none."""
        start, self.size = self.size, self.size + len(data)
        try:
            kept = self._store(data, start, written_at)
        except OSError:
            kept = 0
        if kept < len(data):
            self._note_gap(start + kept, self.size)
        if self.size - self._trimmed_to > self._cap // 2:
            self._trim()

    def close(self) -> None:
        """A later write opens it again."""
        if not self._gaps_are_saved:
            self._save_gaps()
        if self._fd is not None:
            os.close(self._fd)
            self._fd, self._truncation = None, 0

    def _store(self, data: bytes, offset: int, written_at: float | None) -> int:
        if self._fd is None:
            self._fd = self._create()
        if offset >= self._check_disk_at:
            disk = os.fstatvfs(self._fd)
            if disk.f_blocks and disk.f_bavail * disk.f_frsize < self._disk_floor:
                return 0
            self._check_disk_at = offset + _CHECK_DISK_EVERY
        if not self._gaps_are_saved and not self._save_gaps():
            return 0  # Writing past a gap that readers do not know of would show them NUL bytes.
        if written_at is None and (now := time.monotonic()) - self._marked_at >= _TIME_STEP:
            self._marked_at, written_at = now, time.time()
        if written_at:
            with open(times_path(self._path), "ab", buffering=0) as times:
                times.write(TIME_MARK.pack(offset, written_at))
        return os.pwrite(self._fd, data, offset)

    def _create(self) -> int:
        flags = os.O_WRONLY | os.O_CREAT | self._truncation
        try:
            return os.open(self._path, flags, 0o600)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            return os.open(self._path, flags, 0o600)

    def _trim(self) -> None:
        """Keeps the first half of the cap, and between a quarter and a half of it at the end."""
        start, self._trimmed_to = self._trimmed_to, self.size - self._cap // 4
        if self._note_gap(start, self._trimmed_to) and self._fd is not None:
            with suppress(OSError):  # Where a file cannot have holes, its space is not given back.
                linux.punch_hole(self._fd, self._cap // 2, self._trimmed_to)

    def _note_gap(self, start: int, end: int) -> bool:
        touching = [gap for gap in self._gaps if gap[0] <= end and gap[1] >= start] + [(start, end)]
        merged = (min(gap[0] for gap in touching), max(gap[1] for gap in touching))
        self._gaps = sorted([gap for gap in self._gaps if gap not in touching] + [merged])
        return self._save_gaps()

    def _save_gaps(self) -> bool:
        path = gaps_path(self._path)
        self._gaps_are_saved = False
        with suppress(OSError):
            with open(f"{path}.new", "w") as file:
                json.dump(self._gaps, file)
            os.replace(f"{path}.new", path)
            self._gaps_are_saved = True
        return self._gaps_are_saved
