"""What an agent keeps of one attempt until the server has stored its result: reports, log and artifacts."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from batchctl.data import artifacts, log_files
from batchctl.engines.ray.node.wire import ArtifactsPiece, FromAgent, LogPiece, Placement
from batchctl.os_users import OsUser
from batchctl.runner.files import remove_tree
from batchctl.runner.protocol import Ended, Progress

_PIECE_SIZE = 1024 * 1024


class NodeAttempt:
    def __init__(self, attempt_id: str, log: str, placement: Placement, user: OsUser | None) -> None:
        self.id = attempt_id
        self.log = log
        self.placement = placement
        self.user = user  # whose runner has it, if not our own
        self.ended: Ended | None = None
        self.is_forgotten = False
        self._reports: list[Progress] = []
        self._printed = 0  # how many bytes of its log are in those reports
        self.resume(0)

    def resume(self, offset: int) -> None:
        """Starts over with the reports, and at `offset` with the log."""
        self.offset = offset
        self._reports_sent = 0
        self._time = 0.0
        self._rest: Iterator[FromAgent] | None = None  # once the whole log is sent

    def add_report(self, report: Progress) -> None:
        if report["type"] == "ended":
            self.ended = self.ended or report
        else:
            self._reports.append(report)
        if report["type"] == "printed":
            self._printed = report["offset"] + len(report["text"])

    @property
    def _may_have_file(self) -> bool:
        return not self.ended or self.ended.get("log_size") != self._printed

    def unsent(self) -> Iterator[FromAgent]:
        """Yields what the driver lacks, and the result last, after all files. The caller may stop at any point."""
        while self._reports_sent < len(self._reports):
            self._reports_sent += 1
            yield self._reports[self._reports_sent - 1]
        if self._rest is None:
            if self._may_have_file:
                yield from self._log_pieces()
            if self.ended:
                self._rest = chain(self._artifacts_pieces() if self.ended["collecting_at"] else (), [self.ended])
        yield from self._rest or ()

    def remove_files(self) -> None:
        if self._may_have_file:
            for path in log_files.files_of(self.log):
                with suppress(OSError):
                    os.unlink(path)
        if self.ended and self.ended["collecting_at"]:
            remove_tree(log_files.artifacts_path(self.log))

    def _log_pieces(self) -> Iterator[LogPiece]:
        size = log_files.size(self.log)  # Most are tiny, and a read costs by how much it asks for.
        while (wanted := min(size - self.offset, _PIECE_SIZE)) > 0:
            if (piece := log_files.read(self.log, self.offset, wanted)).end <= self.offset:
                return
            for part in log_files.with_times(piece, log_files.marks_from(self.log, piece.offset), start_time=0.0):
                mark = part.time if part.time and part.time != self._time else 0.0
                self.offset, self._time = part.end, part.time or 0.0
                yield LogPiece(type="log_piece", id=self.id, data=part.data, dropped=part.dropped, time=mark)

    def _artifacts_pieces(self) -> Iterator[ArtifactsPiece]:
        for name in (artifacts.DATA, artifacts.MANIFEST):
            is_first, is_last = True, False
            parts = *os.path.split(log_files.artifacts_path(self.log)), name
            with suppress(OSError), open(log_files.open_plain(*parts), "rb") as file:
                while not is_last:
                    data = file.read(_PIECE_SIZE)
                    is_last = len(data) < _PIECE_SIZE
                    yield ArtifactsPiece(
                        type="artifacts_piece",
                        id=self.id,
                        is_manifest=name == artifacts.MANIFEST,
                        data=data,
                        is_first=is_first,
                        is_last=is_last,
                    )
                    is_first = False
