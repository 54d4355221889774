"""The pipe into which an attempt's processes write, and its copying into the log."""

import os
from contextlib import suppress

from batchctl.runner.logwriter import LogWriter
from batchctl.runner.reactor import Callback, Reactor

_LARGEST_PIPE = 1024 * 1024
_READ_SIZE = 64 * 1024


class OutputPipe:
    def __init__(self, reactor: Reactor, log: LogWriter, on_growth: Callback) -> None:
        """Raises OSError, with nothing taken, if a pipe cannot be had now."""
        self._read_end, self.write_end = os.pipe()
        try:
            reactor.watch(self._read_end, self._copy)
        except OSError:
            self._close_ends()
            raise
        os.set_blocking(self._read_end, False)
        self._reactor = reactor
        self._log = log
        self._on_growth = on_growth
        self._is_watched = False
        self._size_told = 0

    def watch(self, size: int) -> None:
        """Calls `on_growth` once, as soon as the log is longer than `size`."""
        self._is_watched = True
        # Never twice for the same bytes: a reader whose file was emptied would ask again at once, for ever.
        if self._log.size > max(size, self._size_told):
            self._tell()

    def close(self) -> None:
        self._is_watched = False
        self._copy(_LARGEST_PIPE)
        self._reactor.forget(self._read_end)
        self._close_ends()
        self._log.close()

    def _copy(self, limit: int = _READ_SIZE) -> None:
        """Bounded, so that one loud task cannot keep the runner from the others."""
        with suppress(BlockingIOError):
            while limit > 0:
                data = os.read(self._read_end, _READ_SIZE)
                self._log.write(data)
                if self._is_watched:
                    self._tell()
                limit = limit - len(data) if len(data) == _READ_SIZE else 0

    def _tell(self) -> None:
        self._is_watched, self._size_told = False, self._log.size
        self._on_growth()

    def _close_ends(self) -> None:
        os.close(self._read_end)
        os.close(self.write_end)
