"""Writes one attempt's log, in the format of `batchctl.data.log_files`. It never fails and never waits.

A small log has no file. Its pieces go into the journal and to the server, like any other report.

What cannot be kept becomes a gap. A log is cut when it passes its cap or its share of the free disk, whichever is
less, and then keeps its start and its end. So a loud task loses the middle of its own log while there is still space
for the logs of others. Below the floor of free disk, nothing is kept.
"""

import errno
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from batchctl.data import log_files
from batchctl.data.log_files import SMALL_SIZE, TIME_MARK, gaps_path, times_path
from batchctl.runner import linux
from batchctl.runner.event_loop import Reactor
from batchctl.runner.ipc.channels import ServerLink
from batchctl.runner.journal import Journal
from batchctl.runner.protocol import Ended, Printed
from batchctl.runner.slots import LONGEST_REPORT_DELAY, Work

_TIME_STEP = 0.1
_CHECK_DISK_EVERY = 64 * 1024  # Every running task can overshoot its share by this much.
_MOST_GAPS = 1000
_MOST_PIECES = 256  # of a small log. Each costs a report.
# A log may hold this part of the disk that is free above the reserve. Too high, and a few loud tasks leave the next
# job little. Too low cuts logs for which there was space.
_SHARE = 1 / 4
_SHARE_OF_RESERVE = 1 / 256  # Within the reserve it may hold this part, so small logs still fit.
_LEAST_CAP = 4096  # A file takes a block anyway.
_LARGEST_RESERVE = 1024**3
_LARGEST_PIPE = 1024 * 1024
_READ_SIZE = 64 * 1024
_TAIL_SIZE = 4096


def reserve(disk: os.statvfs_result, disk_floor: int) -> int:
    """The bytes that large files must leave free: the floor, and a tenth of the disk or 1 GiB for small logs."""
    return disk_floor + min(disk.f_blocks * disk.f_frsize // 10, _LARGEST_RESERVE)


class LogWriter:
    def __init__(self, path: str, cap: int, disk_floor: int) -> None:
        self.size = 0
        self._path = path
        self._highest_cap = self._cap = cap
        self._disk_floor = disk_floor
        self._fd: int | None = None
        self._truncation = os.O_TRUNC  # After a restore, an attempt can come a second time.
        self._check_disk_at = 0
        self._cut_at: int | None = None  # where the start that is kept ends
        self._can_free_space = True
        self._gaps: list[tuple[int, int]] = []
        self._dropped = 0  # the bytes in the gaps
        self._gaps_are_saved = True

    def resume(self) -> None:
        """Goes on at the end of what an earlier writer left."""
        self.size = log_files.size(self._path)
        self._set_gaps(log_files.gaps(self._path))
        self._truncation = 0

    def skip(self, count: int) -> None:
        """For bytes that are lost already."""
        self.size += count
        self._note_gap(self.size - count, self.size)

    def write(self, data: bytes, written_at: float = 0.0) -> None:
        """`written_at` is 0 if the bytes came at about the time of those before."""
        self.check_not_deleted()
        start, self.size = self.size, self.size + len(data)
        try:
            kept = self._store(data, start, written_at)
        except OSError:
            kept = 0
        if kept < len(data):
            self._note_gap(start + kept, self.size)
        if self.size - self._dropped > self._cap:
            self._trim()

    def close(self) -> None:
        """A later write opens it again."""
        self.check_not_deleted()
        if not self._gaps_are_saved:
            self._save_gaps()
        if self._fd is not None:
            os.close(self._fd)
            self._fd, self._truncation = None, 0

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
        if not self._can_free_space:
            return 0
        if self._fd is None:
            self._fd = self._create()
        if offset + len(data) > self._check_disk_at:
            disk = os.fstatvfs(self._fd)
            is_small = offset + len(data) <= _LEAST_CAP  # Then it is within any share.
            if disk.f_blocks and not is_small:
                self._fit_cap_to(disk, offset - self._dropped)
            if disk.f_blocks and disk.f_bavail * disk.f_frsize < self._disk_floor:
                return 0
            self._check_disk_at = _LEAST_CAP if is_small else offset + _CHECK_DISK_EVERY
        if not self._gaps_are_saved and not self._save_gaps():
            return 0  # Writing past a gap that readers do not know of would show them NUL bytes.
        if written_at:
            with open(times_path(self._path), "ab", buffering=0) as times:
                times.write(TIME_MARK.pack(offset, written_at))
        return os.pwrite(self._fd, data, offset)

    def _fit_cap_to(self, disk: os.statvfs_result, held: int) -> None:
        free = disk.f_bavail * disk.f_frsize
        share = max(
            (free + held - reserve(disk, self._disk_floor)) * _SHARE,
            (free + held - self._disk_floor) * _SHARE_OF_RESERVE,
        )
        least = self._cap if self._cut_at else max(held, _LEAST_CAP)  # A log keeps the space that it has taken.
        self._cap = min(max(int(share), least), self._highest_cap)

    def _create(self) -> int:
        flags = os.O_WRONLY | os.O_CREAT | self._truncation
        try:
            return os.open(self._path, flags, 0o600)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            return os.open(self._path, flags, 0o600)

    def _trim(self) -> None:
        """Keeps half of the cap at the start, and between a quarter and a half of it at the end."""
        start = self._cut_at = self._cut_at or self._cap // 2
        end = self.size - (self._cap - start) // 2
        if self._note_gap(start, end) and self._fd is not None:
            try:
                linux.punch_hole(self._fd, start, end)
            except OSError as error:  # Where a file cannot have holes, going on would fill the disk.
                self._can_free_space = error.errno != errno.EOPNOTSUPP

    def _note_gap(self, start: int, end: int) -> bool:
        if len(self._gaps) >= _MOST_GAPS:  # The last one grows instead.
            start = min(start, self._gaps[-1][1])
        apart = [gap for gap in self._gaps if gap[0] > end or gap[1] < start]
        touching = [(start, end), *(gap for gap in self._gaps if gap[0] <= end and gap[1] >= start)]
        self._set_gaps(sorted([*apart, (min(gap[0] for gap in touching), max(gap[1] for gap in touching))]))
        return self._save_gaps()

    def _set_gaps(self, gaps: list[tuple[int, int]]) -> None:
        self._gaps, self._dropped = gaps, sum(end - start for start, end in gaps)

    def _save_gaps(self) -> bool:
        path = gaps_path(self._path)
        self._gaps_are_saved = False
        with suppress(OSError):
            with open(f"{path}.new", "w") as file:
                json.dump(self._gaps, file)
            os.replace(f"{path}.new", path)
            self._gaps_are_saved = True
        return self._gaps_are_saved


class AttemptLog:
    """An attempt's log, which gets a file when it is no longer small. The server can subscribe to its growth."""

    def __init__(self, work: Work, journal: Journal, link: ServerLink) -> None:
        self._work = work
        self._journal = journal
        self._link = link
        self._attempt_id = work.assignment["id"]
        self._pieces: list[Printed] = []  # until it has a file
        self._file: LogWriter | None = None
        self._size = self._reported_size = 0
        self._marked_at = time.monotonic()
        self._is_watched = self._is_in_line = False
        needs_file = work.launch.get("needs_run_log") and self._attempt_id.endswith(".0.0")
        self._largest_small = 0 if needs_file else min(SMALL_SIZE, work.log_limits["cap"])

    def watch(self, size: int) -> None:
        """Notifies the server once, as soon as the log is longer than `size`."""
        self._is_watched = True
        if self._file:
            self._file.check_not_deleted()
        # Never twice for the same bytes: a reader whose file was emptied would ask again at once, for ever.
        if size < 0 or self._size > max(size, self._reported_size):
            self._notify()

    def write(self, data: bytes) -> None:
        offset, self._size = self._size, self._size + len(data)
        self._is_in_line = not data.endswith(b"\n")
        written_at = 0.0
        if (now := time.monotonic()) - self._marked_at >= _TIME_STEP:
            self._marked_at, written_at = now, time.time()
        if self._size <= self._largest_small and len(self._pieces) < _MOST_PIECES:
            text = data.decode("latin-1")
            piece: Printed = {
                "type": "printed",
                "id": self._attempt_id,
                "offset": offset,
                "text": text,
                "time": written_at,
            }
            self._pieces.append(piece)
            self._link.send_line(self._journal.note(piece), LONGEST_REPORT_DELAY)
        else:
            (self._file or self._move_to_file()).write(data, written_at)
        if self._is_watched:
            self._notify()

    def add_notice(self, text: str) -> None:
        """Appends a line of the runner's own, also to a log that has been closed."""
        self.write(b"\n" * self._is_in_line + os.fsencode(f"batchctl: {text}\n"))
        self.close()

    def close(self) -> None:
        if self._file:
            self._file.close()

    def finish(self, result: Ended) -> None:
        """Adds the result's warning to the log, and the log's size to the result."""
        if warning := result.get("warning"):
            self.add_notice(f"warning: {warning}")
        result["log_size"] = self._size

    def _move_to_file(self) -> LogWriter:
        self._file, self._largest_small = LogWriter(self._work.assignment["log"], **self._work.log_limits), 0
        for piece in self._pieces:
            self._file.write(piece["text"].encode("latin-1"), piece["time"])
        self._pieces = []
        return self._file

    def _notify(self) -> None:
        self._is_watched, self._reported_size = False, self._size
        self._link.send({"type": "log_grew", "id": self._attempt_id})


class OutputPipe:
    """The pipe for an attempt's stdout and stderr, which is copied into its log."""

    def __init__(self, reactor: Reactor, log: AttemptLog, watch_after: float = 0) -> None:
        """Raises OSError, and holds nothing, if there are no descriptors.

        The output of a task that ends within `watch_after` seconds is read only then, which saves a wake-up.
        """
        self._read_end, self.write_end = os.pipe()
        watch = partial(reactor.watch, self._read_end, self._copy)
        self._timer = reactor.after(watch_after, watch) if watch_after else None
        try:
            if not watch_after:
                watch()
        except OSError:
            self._close_ends()
            raise
        os.set_blocking(self._read_end, False)
        self._reactor = reactor
        self._is_open = True
        self.log = log
        self.tail = b""  # the last bytes that were copied
        self.silent_since = 0.0  # on the monotonic clock
        self.on_data: Callable[[bytes], None] | None = None

    def add(self, data: bytes) -> None:
        """Also for output that has come another way, as from a terminal."""
        self.silent_since = time.monotonic()
        self.log.write(data)
        if self.on_data:
            self.on_data(data)
        self.tail = (self.tail + data[-_TAIL_SIZE:])[-_TAIL_SIZE:]

    def drain(self) -> None:
        self._copy(_LARGEST_PIPE)

    def close(self) -> None:
        if not self._is_open:
            return
        self._is_open = False
        if self._timer:
            self._timer.cancel()
        try:
            self.drain()
        finally:
            self._reactor.forget(self._read_end)
            self._close_ends()
            self.log.close()

    def _copy(self, limit: int = _READ_SIZE) -> None:
        """Bounded, so that one loud task cannot keep the runner from the others."""
        while limit > 0:
            try:
                data = os.read(self._read_end, _READ_SIZE)
            except BlockingIOError:
                return
            self.add(data)
            limit = limit - len(data) if len(data) == _READ_SIZE else 0

    def _close_ends(self) -> None:
        os.close(self._read_end)
        os.close(self.write_end)
