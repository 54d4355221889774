"""Takes what an attempt prints, from its pipe to its log.

A small log has no file. Its pieces go into the journal and to the server, like any other report. Once it is larger,
`LogWriter` writes all of it to a file.
"""

import os
import time
from collections.abc import Callable
from functools import partial

from batchctl.data.log_files import SMALL_SIZE
from batchctl.runner.event_loop import Reactor
from batchctl.runner.ipc.channels import ServerLink
from batchctl.runner.journal import Journal
from batchctl.runner.logwriter import LogWriter
from batchctl.runner.protocol import Ended, Printed
from batchctl.runner.slots import LONGEST_REPORT_DELAY, Work

_TIME_STEP = 0.1  # A log records the time of its output at most this often.
_MOST_PIECES = 256  # of a small log. Each costs a report.
_LARGEST_PIPE = 1024 * 1024
_READ_SIZE = 64 * 1024
_TAIL_SIZE = 4096


class AttemptLog:
    """An attempt's log, which gets a file when it is no longer small. The server can subscribe to its growth."""

    def __init__(self, work: Work, journal: Journal, link: ServerLink) -> None:
        self._work = work
        self._journal = journal
        self._link = link
        self._attempt_id = work.assignment["id"]
        self._pieces: list[Printed] = []  # until it has a file
        self._file: LogWriter | None = None
        self._size = 0
        self._reported_size = 0
        self._time_recorded_at = time.monotonic()
        self._is_watched = False
        self._ends_mid_line = False
        needs_file = work.launch.get("needs_run_log") and self._attempt_id.endswith(".0.0")
        self._largest_without_file = 0 if needs_file else min(SMALL_SIZE, work.log_limits["cap"])

    def watch(self, size: int) -> None:
        """Notifies the server once, as soon as the log is longer than `size`. If that is negative, it does so now."""
        self._is_watched = True
        if self._file:
            self._file.check_not_deleted()
        # The same bytes are never reported twice: a reader whose file was emptied would ask again at once, for ever.
        if size < 0 or self._size > max(size, self._reported_size):
            self._notify()

    def write(self, data: bytes) -> None:
        offset = self._size
        self._size += len(data)
        self._ends_mid_line = not data.endswith(b"\n")
        written_at = 0.0
        if (now := time.monotonic()) - self._time_recorded_at >= _TIME_STEP:
            self._time_recorded_at = now
            written_at = time.time()

        if self._file:
            self._file.write(data, written_at)
        elif self._size > self._largest_without_file or len(self._pieces) >= _MOST_PIECES:
            self._move_to_file().write(data, written_at)
        else:
            text = data.decode("latin-1")
            piece = Printed(type="printed", id=self._attempt_id, offset=offset, text=text, time=written_at)
            self._pieces.append(piece)
            self._link.send_line(self._journal.note(piece), LONGEST_REPORT_DELAY)
        if self._is_watched:
            self._notify()

    def add_notice(self, text: str) -> None:
        """Appends a line of the runner's own, also to a log that has been closed."""
        line_break = "\n" if self._ends_mid_line else ""
        self.write(os.fsencode(f"{line_break}batchctl: {text}\n"))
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
        self._file = LogWriter(self._work.assignment["log"], **self._work.log_limits)
        for piece in self._pieces:
            self._file.write(piece["text"].encode("latin-1"), piece["time"])
        self._pieces = []
        return self._file

    def _notify(self) -> None:
        self._is_watched = False
        self._reported_size = self._size
        self._link.send({"type": "log_grew", "id": self._attempt_id})


class OutputPipe:
    """The pipe for an attempt's stdout and stderr, which is copied into its log."""

    def __init__(self, reactor: Reactor, log: AttemptLog, watch_after: float = 0) -> None:
        """Raises OSError if there are no free descriptors, and then leaves none open.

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
        """Adds output to the log. A terminal calls this too, for output that does not pass through the pipe."""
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
        """Copies about `limit` bytes at most, so that a task that prints a lot cannot hold up the others."""
        while limit > 0:
            try:
                data = os.read(self._read_end, _READ_SIZE)
            except BlockingIOError:
                return
            self.add(data)
            if len(data) < _READ_SIZE:  # The pipe is empty.
                return
            limit -= len(data)

    def _close_ends(self) -> None:
        os.close(self._read_end)
        os.close(self.write_end)
