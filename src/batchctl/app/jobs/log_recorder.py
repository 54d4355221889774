"""Collects the small logs of running attempts, and stores each with the commit of its attempt's end.

Until that commit is acknowledged, the runner's journal has the log too. So a new server is sent all of it again.
"""

import os
from contextlib import suppress

from msgspec.structs import replace

from batchctl.app.commits.loop import CommitLoop
from batchctl.app.commits.watchers import Watchers
from batchctl.app.principals import own_user
from batchctl.core.model.decision import Decision
from batchctl.core.model.records import Attempt, AttemptId
from batchctl.core.model.reports import Printed
from batchctl.data import log_files
from batchctl.data.log_segments import MOST_LOGS_AN_APPEND, AttemptKey, SmallLog
from batchctl.data.log_store import NOT_KEPT, LogStore
from batchctl.inputs import raise_if_shortage

_EMPTY = SmallLog()


class LogRecorder:
    def __init__(self, logs: LogStore, commits: CommitLoop, watchers: Watchers, disk_floor: int) -> None:
        self._logs = logs
        self._running = logs.running
        self._commits = commits
        self._watchers = watchers
        self._disk_floor = disk_floor
        self._own_user = own_user().account.name
        # A commit that failed, or that a crash cut short, may have left the logs of these attempts in the last
        # segments. No row names such a copy, so `rm` would not find it.
        self._uncommitted: set[AttemptKey] = set(commits.state.attempts_on_nodes())
        self._remove_uncommitted()
        logs.segments.reserve_descriptor()

    def on_printed(self, piece: Printed) -> None:
        """Adds a piece to its log in memory. It ignores one that comes again, as each does after a restart."""
        attempt_id = piece.attempt_id
        data, marks = self._running.get(attempt_id, _EMPTY)
        is_next = piece.offset == len(data) and 0 < len(piece.data) <= log_files.SMALL_SIZE - len(data)
        if is_next and self._commits.state.attempt_on_node(attempt_id):
            marks = (*marks, (piece.offset, piece.time)) if piece.time else marks
            self._running[attempt_id] = SmallLog(data + piece.data, marks)
            self._watchers.wake_task(attempt_id)

    def before_commit(self, decision: Decision) -> None:
        """Appends the small logs of the attempts that end to a segment, and adds its number to their records."""
        ended = [attempt for attempt in decision.attempts.values() if attempt.ended_at is not None]
        if not ended:
            return
        self._remove_uncommitted()
        small: list[tuple[AttemptId, SmallLog]] = []
        for attempt in ended:
            if (size := attempt.log_size) is None:
                size = self._measure(attempt)
                decision.attempts[attempt.id] = replace(attempt, log_size=size)
            if (log := self._running.get(attempt.id)) and len(log.data) == size:
                small.append((attempt.id, log))
        self._uncommitted = {attempt_id for attempt_id, _ in small}
        for first in range(0, len(small), MOST_LOGS_AN_APPEND):
            batch = small[first : first + MOST_LOGS_AN_APPEND]
            segment = self._append(batch)
            for attempt_id, _ in batch:
                decision.attempts[attempt_id] = replace(decision.attempts[attempt_id], log_segment=segment)

    def after_commit(self, decision: Decision) -> None:
        for attempt in decision.attempts.values():
            if attempt.ended_at is not None:
                self._running.pop(attempt.id, None)
                self._uncommitted.discard(attempt.id)
        for job in decision.jobs.values():
            if job.os_user not in (None, self._own_user) and job.state.is_final:
                with suppress(OSError):  # Another user's runner gets the directory in advance. It may still be empty.
                    os.rmdir(self._logs.job_directory(job.id))

    def _remove_uncommitted(self) -> None:
        if self._uncommitted:
            with suppress(OSError):
                self._logs.segments.remove_latest(self._uncommitted)
            self._uncommitted = set()

    def _measure(self, attempt: Attempt) -> int:
        """The size of a log, where no runner has reported it.

        That is so if the attempt never started, was lost, or had a runner of an earlier version.
        """
        in_file = 0
        if attempt.slot:
            with suppress(OSError):
                in_file = os.lstat(self._logs.path_for_writing(attempt.id)).st_size
        return max(in_file, len(self._running.get(attempt.id, _EMPTY).data))

    def _append(self, logs: list[tuple[AttemptId, SmallLog]]) -> int:
        """Returns the number of their segment."""
        try:
            return self._logs.segments.append(logs, self._disk_floor)
        except OSError as error:
            raise_if_shortage(error)  # The commit fails, and the runner reports these logs again.
            return NOT_KEPT
