"""The attempts that a runner was sent and has not begun, in a queue for each slot. A slot runs one at a time."""

import math
import resource
import time
from collections import OrderedDict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from batchctl.runner.protocol import Assignment, Launch, LogLimits

LONGEST_REPORT_DELAY = 0.05  # Too high, and `status` lags behind an array.
_OWN_DESCRIPTORS = 28
_DESCRIPTORS_PER_ATTEMPT = 3  # both ends of its pipe, and its log


def capacity() -> int:
    """How many attempts a runner can hold under this process's limit on descriptors. A worker counts twice."""
    return max((resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _OWN_DESCRIPTORS) // _DESCRIPTORS_PER_ATTEMPT, 1)


class Work(NamedTuple):
    """All that the server has sent about one attempt."""

    launch: Launch
    log_limits: LogLimits
    assignment: Assignment


class SlotQueues:
    def __init__(self) -> None:
        self._slot_of: dict[str, str] = {}  # by attempt
        self._waiting: dict[str, dict[str, Work]] = {}  # by slot, then by attempt
        self._busy_since: dict[str, float] = {}  # by slot
        self._durations: dict[str, float] = {}  # of the latest attempt, in each slot that has gone on to another
        self._ready: OrderedDict[str, None] = OrderedDict()  # the slots that are not busy and have work
        self._deferred: OrderedDict[str, None] = OrderedDict()  # those of them that came up while the runner was full

    def __bool__(self) -> bool:
        return bool(self._slot_of)

    def __iter__(self) -> Iterator[str]:
        return iter(self._slot_of)

    def add(self, work: Work) -> None:
        attempt_id, slot = work.assignment["id"], work.assignment["slot"]
        if attempt_id not in self._slot_of:
            self._slot_of[attempt_id] = slot
            self._waiting.setdefault(slot, {})[attempt_id] = work
            if slot not in self._busy_since and slot not in self._deferred:
                self._ready[slot] = None

    def remove(self, attempt_id: str) -> Work | None:
        slot = self._slot_of.pop(attempt_id, None)
        if slot is None:
            return None
        work = self._waiting[slot].pop(attempt_id)
        if not self._waiting[slot]:
            del self._waiting[slot]
            self._durations.pop(slot, None)
            self._unqueue(slot)
        else:
            self.resume(slot)  # It may have paused for this attempt.
        return work

    def waiting_work(self, slot: str) -> Collection[Work]:
        return self._waiting[slot].values()

    def pause(self, slot: str) -> None:
        """Passes over the slot until `resume`, while its first attempt waits for a transfer or a sync."""
        self._unqueue(slot)

    def resume(self, slot: str) -> None:
        if slot in self._waiting and slot not in self._busy_since and slot not in self._deferred:
            self._ready[slot] = None

    def next_ready(self, is_full: bool) -> Work | None:
        """The next attempt to begin. A full runner begins only a gang's tasks, and a pool's, which take no capacity."""
        while True:
            queue = self._deferred if self._deferred and not is_full else self._ready
            if not queue:
                return None
            slot = next(iter(queue))
            work = next(iter(self._waiting[slot].values()))
            if not is_full or work.assignment["is_for_worker"] or work.assignment["hosts"]:
                return work
            self._deferred[slot] = self._ready.pop(slot)

    def occupy(self, assignment: Assignment) -> None:
        """For an attempt that begins. Its slot is busy until `vacate`."""
        self.remove(assignment["id"])
        self.block(assignment["slot"])

    def block(self, slot: str) -> None:
        """Makes the slot busy until `vacate`."""
        self._unqueue(slot)
        self._busy_since[slot] = time.monotonic()

    def waiting_ids(self, slot: str) -> Collection[str]:
        return self._waiting.get(slot, ())

    def vacate(self, slot: str) -> None:
        since = self._busy_since.pop(slot)
        if slot in self._waiting:
            self._ready[slot] = None
            self._durations[slot] = time.monotonic() - since

    def latest_duration(self, slot: str, if_unknown: float = math.inf) -> float:
        return self._durations.get(slot) or if_unknown

    def report_delay(self, slot: str) -> float:
        """How long the result of the slot's attempt may wait for others: half the time of the work queued behind it."""
        if slot not in self._waiting or slot not in self._busy_since:
            return 0
        return min((time.monotonic() - self._busy_since[slot]) * len(self._waiting[slot]) / 2, LONGEST_REPORT_DELAY)

    def stuck_for(self, seconds: float) -> list[str]:
        """The attempts that are queued behind one that has run for that long."""
        latest = time.monotonic() - seconds
        slots = (slot for slot in self._waiting if self._busy_since.get(slot, latest) < latest)
        return [attempt_id for slot in slots for attempt_id in self._waiting[slot]]

    def _unqueue(self, slot: str) -> None:
        self._ready.pop(slot, None)
        self._deferred.pop(slot, None)
