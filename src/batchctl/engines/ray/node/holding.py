"""What an agent holds of one attempt until the server has stored its result, and how that is shipped."""

import os
from collections.abc import Iterator
from contextlib import suppress

from batchctl.engines.ray.node.wire import FromAgent, LogPiece, Tag
from batchctl.logs import layout, reader
from batchctl.runner.protocol import Ended, Progress

_PIECE_SIZE = 1024 * 1024


class Holding:
    def __init__(self, attempt_id: str, log: str, tag: Tag, copy: str | None) -> None:
        self.id = attempt_id
        self.log = log
        self.tag = tag
        self.copy = copy
        self.ended: Ended | None = None
        self.is_forgotten = False
        self._reports: list[Progress] = []
        self.resume(0)

    def resume(self, offset: int) -> None:
        """Starts over with the reports, and at `offset` with the log."""
        self.offset = offset
        self._told = 0
        self._time = 0.0
        self._has_told_the_end = False

    def note(self, report: Progress) -> None:
        if report["type"] == "ended":
            self.ended = self.ended or report
        else:
            self._reports.append(report)

    def news(self) -> Iterator[FromAgent]:
        """What is not shipped yet. It may be left at any point. The end comes last, so the log is whole by then."""
        while self._told < len(self._reports):
            self._told += 1
            yield self._reports[self._told - 1]
        if not self._has_told_the_end:
            yield from self._log_pieces()
            if self.ended:
                self._has_told_the_end = True
                yield self.ended

    def remove_files(self) -> None:
        for path in (self.log, layout.times_path(self.log), layout.gaps_path(self.log)):
            with suppress(FileNotFoundError):
                os.unlink(path)

    def _log_pieces(self) -> Iterator[LogPiece]:
        while (piece := reader.read(self.log, self.offset, _PIECE_SIZE)).end > self.offset:
            for part in reader.with_times(self.log, piece, start_time=0.0):
                mark = part.time if part.time and part.time != self._time else 0.0
                self.offset, self._time = part.end, part.time or 0.0
                yield LogPiece(type="log_piece", id=self.id, data=part.data, dropped=part.dropped, time=mark)
