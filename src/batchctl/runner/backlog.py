"""The attempts that a runner was sent and has not begun. Those of one slot run one after another."""

import time
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from batchctl.runner.protocol import Assignment, Launch, LogLimits

MOST_SLACK = 0.05  # Too high, and `status` lags behind an array.


class Work(NamedTuple):
    launch: Launch
    log_limits: LogLimits
    assignment: Assignment


class Backlog:
    def __init__(self) -> None:
        self._slot_of: dict[str, str] = {}  # by attempt
        self._waiting: dict[str, dict[str, Work]] = {}  # by slot, then by attempt
        self._busy_since: dict[str, float] = {}  # by slot
        self._ready: dict[str, None] = {}  # the slots that are not busy and have work

    def __bool__(self) -> bool:
        return bool(self._slot_of)

    def __iter__(self) -> Iterator[str]:
        return iter(self._slot_of)

    def add(self, work: Work) -> None:
        attempt_id, slot = work.assignment["id"], work.assignment["slot"]
        if attempt_id not in self._slot_of:
            self._slot_of[attempt_id] = slot
            self._waiting.setdefault(slot, {})[attempt_id] = work
            if slot not in self._busy_since:
                self._ready[slot] = None

    def remove(self, attempt_id: str) -> bool:
        """Returns whether it was here."""
        slot = self._slot_of.pop(attempt_id, None)
        if slot is None:
            return False
        del self._waiting[slot][attempt_id]
        if not self._waiting[slot]:
            del self._waiting[slot]
            self._ready.pop(slot, None)
        return True

    def next(self, may_begin: Callable[[Work], bool]) -> Work | None:
        """One that may begin."""
        for slot in self._ready:
            if may_begin(work := next(iter(self._waiting[slot].values()))):
                return work
        return None

    def occupy(self, assignment: Assignment) -> None:
        self.remove(assignment["id"])
        self.block(assignment["slot"])

    def block(self, slot: str) -> None:
        self._ready.pop(slot, None)
        self._busy_since[slot] = time.monotonic()

    def behind(self, slot: str) -> Collection[str]:
        return self._waiting.get(slot, ())

    def vacate(self, slot: str) -> None:
        del self._busy_since[slot]
        if slot in self._waiting:
            self._ready[slot] = None

    def slack(self, slot: str) -> float:
        """For how long the server need not hear that the slot's attempt has ended: half of the work behind it."""
        if slot not in self._waiting:
            return 0
        return min((time.monotonic() - self._busy_since[slot]) * len(self._waiting[slot]) / 2, MOST_SLACK)

    def stuck_for(self, seconds: float) -> list[str]:
        """Those behind an attempt that has run for that long."""
        latest = time.monotonic() - seconds
        slots = (slot for slot in self._waiting if self._busy_since.get(slot, latest) < latest)
        return [attempt_id for slot in slots for attempt_id in self._waiting[slot]]
