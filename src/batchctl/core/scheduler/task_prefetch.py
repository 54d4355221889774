"""Assigns attempts to slots. Once a job's tasks have proved short, it prefetches: several attempts are sent to each
slot at once, so that no slot waits for a commit.

A slot gets a tenth of a second of work. It gets no more while a job that is ahead wants its capacity. The work is
recalled for a job of higher priority, or if a user's limit or the total of a named resource is lowered below what is
held.
"""

from msgspec.structs import replace

from batchctl.core.model.decision import Recall
from batchctl.core.model.events import TaskEventType
from batchctl.core.model.records import Attempt, Job, Slot
from batchctl.core.model.reports import Placed
from batchctl.core.model.transitions import TaskState
from batchctl.core.state.capacity import amounts
from batchctl.core.state.live import UNKNOWN_DURATION, LiveJob
from batchctl.core.state.state import State

_SECONDS = 0.1
# A Ray node that dies cannot prove that a prefetched attempt never started. So each slot can lose up to this many.
_MOST_ATTEMPTS = 64
_MOST_ATTEMPTS_FOR_A_WORKER = 256  # A pool's worker would finish 64 before the next commit.
# Over all slots. Too low makes slots wait for commits; too high makes one commit of a large cluster take seconds.
_MOST_ATTEMPTS_IN_ALL = 8192
_WEIGHT_OF_THE_LATEST = 0.25


class SchedulingError(Exception):
    """A bug was hit while scheduling one job. The state must be reloaded, and that job failed."""

    def __init__(self, job_id: int) -> None:
        super().__init__(f"while scheduling job {job_id}")
        self.job_id = job_id


def assign(state: State, live: LiveJob, slot: Slot, now: float) -> bool:
    """Puts the job's next attempt at the end of the slot. Returns whether it had one."""
    try:
        if attempt := live.next_attempt():
            attempt = replace(
                attempt,
                state=TaskState.ASSIGNED,
                slot=slot,
                assigned_at=now,
                stopped_by=None,
                is_prefetched=slot in live.slots,
            )
            if live.needs:
                attempt = replace(attempt, endpoints=" ".join(service.next_address() for service in live.needs))
            state.put_attempt(attempt)
            state.emit_task_event(TaskEventType.ASSIGNED, attempt, now)
            state.decision.starts.setdefault(live.job.id, []).append(attempt)
    except Exception as error:
        raise SchedulingError(live.job.id) from error
    return attempt is not None


def move(state: State, live: LiveJob, attempt: Attempt, report: Placed) -> None:
    """Moves the attempt's slot, with all that is in it, to where the engine has put it."""
    if (old := attempt.slot) and (new := Slot(old.number, report.node, report.gpus)) != old:
        slot = live.slots[old]
        for one in slot.attempts():
            state.put_attempt(replace(one, slot=new))
        live.slots[new].is_sealed = slot.is_sealed


def note_duration(live: LiveJob, seconds: float) -> None:
    live.mean_duration = new_mean(live.mean_duration, seconds)


def new_mean(mean_duration: float, seconds: float) -> float:
    return mean_duration + _WEIGHT_OF_THE_LATEST * (max(seconds, 0) - mean_duration)


def length_for(mean_duration: float, slots: int, most: int = _MOST_ATTEMPTS) -> int:
    """How many attempts each of so many slots should have."""
    most = max(min(most, _MOST_ATTEMPTS_IN_ALL // slots), 1)
    return int(_SECONDS / max(mean_duration, _SECONDS / most))


def note_returned(live: LiveJob, slot: Slot) -> None:
    """Stops prefetching into a slot whose node returned attempts, because the task ahead of them ran long."""
    if not live.slots[slot].is_sealed:
        live.slots[slot].is_sealed = True
        live.mean_duration = UNKNOWN_DURATION


def review(state: State, now: float) -> None:
    """Refills or recalls the slots of every job that prefetches."""
    jobs = state.index.prefetching.values()
    slots = sum(len(live.slots) for live in jobs)
    for live in list(jobs):
        job = live.job
        rivals = _rivals_of(state, job)
        is_overdrawn = any(state.ledger.free.named[name] < 0 for name, _ in job.policy.shape.named)
        is_overdrawn |= not job.policy.pool and state.limits.slots_left(job.user, job.policy.shape) < 0
        if is_overdrawn or any(other.policy.priority > job.policy.priority for other in rivals):
            recall(state, live)
        elif not rivals and live.may_start_tasks and len(live.slots) <= job.max_slots:
            _refill(state, live, slots, now)


def recall(state: State, live: LiveJob) -> None:
    """Recalls every attempt that waits behind another in its slot."""
    for slot in live.slots.values():
        if not slot.is_sealed:
            slot.is_sealed = True
            state.decision.orders += map(Recall, list(slot.queue)[:0:-1])


def _rivals_of(state: State, job: Job) -> list[Job]:
    """The jobs that are ahead of this one in the queue, and wait for resources that it holds."""
    if job.policy.pool:
        first = state.index.queue_of(job.policy.pool).first()
        return [state.live[first].job] if first is not None and first != job.id else []
    # A node can fit one task of a gang and not the next, so a gang counts whatever it seems to lack.
    return _rivals_for_the_limit(state, job) + [
        ahead.live.job
        for ahead in state.reservations_before(job)
        if ahead.live.job.policy.is_gang or not ahead.lacking_anywhere.isdisjoint(amounts(job.policy.shape))
    ]


def _rivals_for_the_limit(state: State, job: Job) -> list[Job]:
    """The user's first job, if it is ahead and waits for their limit. Such a job has no reservation."""
    limits, queue = state.limits, state.queue
    if not limits.ceilings(job.user) or (first_id := queue.first_of(job.user)) is None:
        return []
    first = state.live[first_id].job
    return [first] if queue.rank_of(first) < queue.rank_of(job) and limits.could_allow_later(first) else []


def _refill(state: State, live: LiveJob, slots: int, now: float) -> None:
    most = _MOST_ATTEMPTS_FOR_A_WORKER if live.job.policy.pool else _MOST_ATTEMPTS
    length = length_for(live.mean_duration, slots, most)
    for slot in live.slots.values():
        while not slot.is_sealed and len(slot.queue) < length:
            if not assign(state, live, slot.record, now):
                return
