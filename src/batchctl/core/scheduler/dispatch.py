"""Gives free capacity to waiting jobs, in the order of the queue.

A job that fits gets a slot, and its next attempt is assigned to that slot. `blocked_jobs` deals with a job that does
not fit. The queue skips the jobs for which nothing can be done, so a dispatch takes no longer for a longer queue.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from msgspec.structs import replace

from batchctl.core.model.events import TaskEventType
from batchctl.core.model.records import Attempt, Slot
from batchctl.core.model.transitions import TaskState
from batchctl.core.scheduler.blocked_jobs import BlockedJobs
from batchctl.core.scheduler.placement import Placer, has_placement_rule
from batchctl.core.state.capacity import Place
from batchctl.core.state.live import LiveJob, LiveSlot
from batchctl.core.state.state import State
from batchctl.core.state.subqueues import SlotRequest


def dispatch(state: State, now: float) -> list[LiveSlot]:
    """Starts as many queued tasks as fit, and returns their new slots."""
    if state.fair_share.decay(now):
        state.queue.rerank_users()
    first_id = state.queue.first()
    if first_id is None:
        return []
    return _Dispatch(state, state.live[first_id].job.policy.priority, now).run()


class _Dispatch:
    """One pass through the queue."""

    def __init__(self, state: State, priority: int, now: float) -> None:
        self._state = state
        self._queue = state.queue  # Unlike `state.queue`, it does not first rank the jobs that have changed.
        self._now = now
        self._priority = priority  # No job that is still to come has a higher one.
        self._placer = Placer(state.reservations)
        self._blocked = BlockedJobs(state, now)
        self._new_slots: list[LiveSlot] = []
        self._rejected: set[SlotRequest] = set()  # Capacity only shrinks during a pass, so these stay rejected.

    def run(self) -> list[LiveSlot]:
        state, blocked = self._state, self._blocked
        while (job_id := state.queue.search(self._is_worth_trying)) is not None:
            live = state.live[job_id]
            self._priority = live.job.policy.priority
            with scheduling(live):
                if blocked.is_limit_promised(live):
                    state.queue.skip(live.job)
                elif not self._start(live):
                    blocked.evict_or_reserve(live)
                elif len(live.slots) > 1:
                    self._start_more_if_alone(live)
            if blocked.is_nothing_left:
                break
        blocked.park()
        return self._new_slots

    def _start(self, live: LiveJob) -> bool:
        """Gives the job one more slot, or all those of its gang. Returns False if they do not fit."""
        if places := self._placer.take(live):
            for place in places:
                self._open_slot(live, place)
        elif places := self._placer.take_for_backfill(live):
            for place in places:
                slot = self._open_slot(live, place)
                slot.is_sealed = True  # A second task might not end before the reserved capacity is needed.
        return bool(places)

    def _start_more_if_alone(self, live: LiveJob) -> None:
        """Gives further slots to the only job that is left, which need not be ranked and searched for after each."""
        state = self._state
        if state.queue.is_alone(live.job) and not state.limits.ceilings(live.job.user):
            while live.wants_a_slot and self._start(live):
                pass

    def _open_slot(self, live: LiveJob, place: Place) -> LiveSlot:
        state = self._state
        self._queue.note_served(live.job)
        self._blocked.note_started(live, place)
        record = Slot(state.slots.next_number, place.node, place.gpus)
        assign(state, live, record, self._now)
        if has_placement_rule(live.job.policy):
            state.decision.pinned.add(live.job.id)
        slot = live.slots[record]
        self._new_slots.append(slot)
        return slot

    def _is_worth_trying(self, request: SlotRequest) -> bool:
        """Whether a job with this request could start, reserve capacity or evict other tasks."""
        if request in self._rejected:
            return False
        if self._placer.fits(request) or self._blocked.can_help(request, self._priority):
            return True
        self._rejected.add(request)
        return False


def assign(state: State, live: LiveJob, slot: Slot, now: float) -> bool:
    """Puts the job's next attempt in the slot, for the engine to start. Returns False if no attempt is waiting."""
    attempt = live.next_attempt()
    if attempt is None:
        return False
    attempt = replace(
        attempt,
        state=TaskState.ASSIGNED,
        slot=slot,
        assigned_at=now,
        stopped_by=None,
        is_prefetched=slot in live.slots,
    )
    if live.services:
        attempt = replace(attempt, endpoints=" ".join(service.next_address() for service in live.services))
    state.put_attempt(attempt)
    state.emit_task_event(TaskEventType.ASSIGNED, attempt, now)
    state.decision.starts.setdefault(live.job.id, []).append(attempt)
    return True


def dispatch_to_workers(state: State, pool: str, idle_workers: Sequence[Attempt], now: float) -> None:
    """Gives the jobs that wait for a pool a slot inside each of its idle workers."""
    hosts = [(worker.id, worker.slot) for worker in idle_workers if worker.slot]
    while hosts:
        queue = state.index.queue_of(pool)
        job_id = queue.first()
        if job_id is None:
            return
        live = state.live[job_id]
        number = state.slots.next_number
        # The workers take turns, so that a task which a slow worker has returned goes to another one.
        worker_id, host = hosts.pop(number % len(hosts))
        queue.note_served(live.job)
        with scheduling(live):
            assign(state, live, Slot(number, host.node, host.gpus, str(worker_id)), now)


class SchedulingError(Exception):
    """A bug was hit while scheduling one job. The state must be reloaded, and that job failed."""

    def __init__(self, job_id: int) -> None:
        super().__init__(f"while scheduling job {job_id}")
        self.job_id = job_id


@contextmanager
def scheduling(live: LiveJob) -> Iterator[None]:
    """Blames the job for any bug in the block, so that the other jobs can go on."""
    try:
        yield
    except Exception as error:
        raise SchedulingError(live.job.id) from error
