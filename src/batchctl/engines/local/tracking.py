"""Which runner has each attempt, and what it has reported, until the server has committed the attempt's result."""

import time
from collections import Counter

from msgspec import Struct

from batchctl.core.model.records import AttemptId, Failure, FailureKind
from batchctl.core.model.reports import Ended, Progress, Unstarted
from batchctl.engines.engine import Listener
from batchctl.engines.local.placement import Placement
from batchctl.engines.local.runner_handle import RunnerHandle


class _Tracked(Struct):
    runner: RunnerHandle | None  # None if the engine itself has ended the attempt
    slot: int | None = None  # its number, if this server has started the runner
    reports: list[Progress] = []
    has_ended: bool = False


class TrackedAttempts:
    def __init__(self, listener: Listener, placement: Placement) -> None:
        self._listener = listener
        self._placement = placement
        self._by_id: dict[AttemptId, _Tracked] = {}
        self._counts: Counter[RunnerHandle | None] = Counter()

    def __contains__(self, attempt_id: AttemptId) -> bool:
        return attempt_id in self._by_id

    def add(self, attempt_id: AttemptId, runner: RunnerHandle | None, slot: int | None = None) -> None:
        if attempt_id in self._by_id:
            self.remove(attempt_id)
        self._by_id[attempt_id] = _Tracked(runner, slot)
        self._counts[runner] += 1
        if runner and slot is not None:
            self._placement.count(runner, slot, 1)

    def remove(self, attempt_id: AttemptId) -> RunnerHandle | None:
        """Returns the runner that had the attempt."""
        if not (tracked := self._by_id.pop(attempt_id, None)):
            return None
        self._counts[tracked.runner] -= 1
        if not self._counts[tracked.runner]:
            del self._counts[tracked.runner]
        if tracked.runner and tracked.slot is not None:
            self._placement.count(tracked.runner, tracked.slot, -1)
        return tracked.runner

    def report(self, runner: RunnerHandle | None, report: Progress) -> None:
        """Passes the report to the listener, unless its attempt has ended already."""
        if report.attempt_id not in self._by_id:
            self.add(report.attempt_id, runner)
        tracked = self._by_id[report.attempt_id]
        if not tracked.has_ended:
            tracked.reports.append(report)
            tracked.has_ended = isinstance(report, Ended)
            self._listener.on_report(report)

    def report_failure(self, attempt_id: AttemptId, kind: FailureKind, message: str) -> None:
        self.report(None, Ended(attempt_id, time.time(), failure=Failure(kind, message)))

    def report_unstarted(self, attempt_id: AttemptId) -> None:
        self.remove(attempt_id)
        self._listener.on_report(Unstarted(attempt_id))

    def report_all_again(self) -> None:
        for tracked in self._by_id.values():
            for report in tracked.reports:
                self._listener.on_report(report)

    def may_report(self, runner: RunnerHandle, id_text: str) -> bool:
        """Whether we accept the runner's reports on the attempt. Another OS user's may report only on that user's."""
        if not runner.user:
            return True
        attempt_id = AttemptId.parse(id_text)
        if tracked := self._by_id.get(attempt_id):
            return tracked.runner is runner
        return self._listener.os_user_of(attempt_id.job_id) == runner.os_user

    def runner_of(self, attempt_id: AttemptId) -> RunnerHandle | None:
        tracked = self._by_id.get(attempt_id)
        return tracked.runner if tracked else None

    def has_reports(self, attempt_id: AttemptId) -> bool:
        return bool(self._by_id[attempt_id].reports)

    def has_ended(self, attempt_id: AttemptId) -> bool:
        return self._by_id[attempt_id].has_ended

    @property
    def has_unstored_failures(self) -> bool:
        """Whether the engine has failed an attempt that no runner has, and the server has yet to commit that."""
        return None in self._counts

    def any_in(self, runner: RunnerHandle) -> bool:
        return runner in self._counts

    def unended_in(self, runner: RunnerHandle) -> list[AttemptId]:
        return [key for key, tracked in self._by_id.items() if tracked.runner is runner and not tracked.has_ended]
