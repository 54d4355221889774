"""Records on disk which prefetched attempts may have begun, so that after a reboot the others can be queued again.

Such a record in the journal is called a mark. A prefetched attempt begins only when its mark is synced.
While a slot's tasks are short, its next few attempts are marked in advance, so that it does not wait for the disk.
Those marks are withdrawn as soon as a task turns out to be long.
"""

import itertools
import math
import os
import queue
import signal
import threading
import time
from dataclasses import dataclass, field

from batchctl.runner.errors import SHORTAGE_DELAY
from batchctl.runner.event_loop import Reactor
from batchctl.runner.journal import Journal
from batchctl.runner.protocol import Assignment
from batchctl.runner.slots import SlotQueues

_GROUP_TIME = 0.025  # of work for one sync. Too low spends CPU on syncs, and too high loses more in a power cut.
_LEAST_LEAD = 0.005  # The next group is marked when this much work is left, or twice the time of the last sync.
_LONG_TASK = 0.05


@dataclass(slots=True)
class _Group:
    """The marked attempts that wait in one slot."""

    syncs: dict[str, int] = field(default_factory=dict)  # by attempt, the number of the sync that saves its mark
    duration: float = math.inf  # of the slot's tasks, which is kept while its queue runs empty for a moment
    least_marked: float = 0  # With fewer, the slot could use up its marks before the next sync has finished.
    active_at: float = 0  # when the slot last began an attempt, or could have


class Marks:
    def __init__(self, reactor: Reactor, journal: Journal, slots: SlotQueues) -> None:
        self._reactor = reactor
        self._journal = journal
        self._slots = slots
        self._groups: dict[str, _Group] = {}  # by slot
        self._paused: set[str] = set()  # the slots that wait for a sync
        # Syncs are numbered from 1 and run one at a time. These are the latest that has begun, finished and is needed.
        self._begun = self._finished = self._wanted = 0
        self._begun_at = 0.0
        self._lead = _LEAST_LEAD  # how many seconds of marked work a slot should have left when a sync begins
        self._is_watching = False
        self._thread: threading.Thread | None = None
        self._requests: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._answers, self._answer_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        reactor.watch(self._answers, self._on_synced)

    def allow(self, assignment: Assignment) -> bool:
        """Whether the first attempt in a slot may begin. If not, the slot pauses until it may. Raises OSError."""
        if not assignment.get("is_prefetched"):  # The server has stored that it may begin at once.
            return True
        attempt_id, slot = assignment["id"], assignment["slot"]
        group = self._groups.get(slot) or self._groups.setdefault(slot, _Group())
        group.active_at = time.monotonic()
        runs_low = len(group.syncs) < group.least_marked and len(group.syncs) < len(self._slots.waiting_ids(slot))
        if runs_low or attempt_id not in group.syncs:
            self._mark_more(slot, group)
        if group.syncs[attempt_id] > self._finished:
            self._paused.add(slot)
            self._slots.pause(slot)
            return False
        del group.syncs[attempt_id]
        return True

    def withdraw(self, assignment: Assignment) -> None:
        """For an attempt that has left its slot without beginning."""
        if group := self._groups.get(assignment["slot"]):
            group.syncs.pop(assignment["id"], None)
        if assignment["id"] in self._journal.marked:
            self._unmark([assignment["id"]])

    def _mark_more(self, slot: str, group: _Group) -> None:
        duration = group.duration = self._slots.latest_duration(slot, group.duration)
        group.least_marked = 1 + self._lead / duration
        count = 1 if duration > _LONG_TASK else 2 + int((self._lead + _GROUP_TIME) / duration)
        upcoming = itertools.islice(self._slots.waiting_ids(slot), count)
        ids = [attempt_id for attempt_id in upcoming if attempt_id not in group.syncs]
        if not self._is_watching:
            self._is_watching = True
            self._reactor.after(_LONG_TASK / 2, self._withdraw_behind_long_tasks)
        if ids:
            self._start_thread()
            self._journal.mark(ids)
            group.syncs.update(dict.fromkeys(ids, self._sync_soon()))

    def _unmark(self, attempt_ids: list[str]) -> None:
        self._journal.note({"type": "unmarked", "ids": attempt_ids})
        self._sync_soon()

    def _withdraw_behind_long_tasks(self) -> None:
        latest = time.monotonic() - _LONG_TASK
        for slot, group in list(self._groups.items()):
            if group.active_at < latest and slot not in self._paused:
                del self._groups[slot]
                if group.syncs:
                    self._unmark(list(group.syncs))
        self._is_watching = bool(self._groups)
        if self._is_watching:
            self._reactor.after(_LONG_TASK / 2, self._withdraw_behind_long_tasks)

    def _sync_soon(self) -> int:
        """Returns the number of the sync that will save what is in the journal now."""
        self._wanted = self._begun + 1
        if self._begun == self._finished:
            self._journal.flush()
            self._begun, self._begun_at = self._wanted, time.monotonic()
            self._journal.is_syncing = True
            self._requests.put(None)
        return self._wanted

    def _on_synced(self) -> None:
        try:
            has_succeeded = os.read(self._answers, 1) == b"1"
        except BlockingIOError:
            return
        self._journal.is_syncing = False
        self._finished = self._begun
        self._lead = min(max(2 * (time.monotonic() - self._begun_at), _LEAST_LEAD), _LONG_TASK)
        if has_succeeded:
            self._resume()
        else:  # Linux may have dropped what it could not write, so the marks are written anew.
            self._groups.clear()
            self._reactor.after(SHORTAGE_DELAY, self._resume)
        if self._wanted > self._finished:
            self._sync_soon()

    def _resume(self) -> None:
        while self._paused:
            self._slots.resume(slot := self._paused.pop())
            if group := self._groups.get(slot):
                group.active_at = time.monotonic()

    def _start_thread(self) -> None:
        """Starts the thread that syncs, unless it runs. It holds no lock that a fork of the runner needs."""

        def sync_on_request() -> None:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            while True:
                self._requests.get()
                os.write(self._answer_end, b"1" if self._journal.sync_written() else b"0")

        if not self._thread:
            thread = threading.Thread(target=sync_on_request, daemon=True)
            try:
                thread.start()
            except RuntimeError as error:  # The user has reached their limit on processes.
                raise OSError(str(error)) from error
            self._thread = thread
