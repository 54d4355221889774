"""Prefetch within a job: once its tasks have proved short, several attempts are sent to each of its slots at once, so
that no slot waits for a commit.

A slot gets a tenth of a second of work. It gets no more while a job that is ahead in the queue waits for its capacity.
The attempts are recalled for a job of higher priority, or when a user's limit or the total of a named resource is
lowered below what is held.
"""

from batchctl.core.model.records import Job, Slot
from batchctl.core.scheduler.dispatch import assign, scheduling
from batchctl.core.state.capacity import amounts
from batchctl.core.state.live import UNKNOWN_DURATION, LiveJob
from batchctl.core.state.state import State

_SECONDS_OF_WORK = 0.1
# A Ray node that dies cannot prove that a prefetched attempt never started. So each slot can lose up to this many.
_MOST_ATTEMPTS = 64
_MOST_ATTEMPTS_FOR_A_WORKER = 512  # A pool's worker can finish half as many before the next commit.
# Over all slots. Too low makes slots wait for commits; too high makes one commit of a large cluster take seconds.
_MOST_ATTEMPTS_IN_ALL = 8192
_WEIGHT_OF_THE_LATEST = 0.25


def refill_or_recall(state: State, now: float) -> None:
    """Goes through the jobs that prefetch, and fills their slots unless another job should have the capacity."""
    prefetching = list(state.index.prefetching.values())
    if not prefetching:
        return
    slot_count = sum(len(live.slots) for live in prefetching)
    for live in prefetching:
        job = live.job
        rivals = _rivals_of(state, job)
        if _holds_too_much(state, job) or any(rival.policy.priority > job.policy.priority for rival in rivals):
            recall(state, live)
        elif not rivals and live.may_start_tasks and len(live.slots) <= job.max_slots:
            with scheduling(live):
                _refill(state, live, slot_count, now)


def _refill(state: State, live: LiveJob, slot_count: int, now: float) -> None:
    most = _MOST_ATTEMPTS_FOR_A_WORKER if live.job.policy.pool else _MOST_ATTEMPTS
    depth = prefetch_depth(live.mean_duration, slot_count, most)
    if depth <= 1:  # Every slot has one attempt already. This spares a large cluster a pass through all its slots.
        return
    for slot in live.slots.values():
        while not slot.is_sealed and len(slot.queue) < depth:
            if not assign(state, live, slot.record, now):
                return


def recall(state: State, live: LiveJob) -> None:
    """Takes back every attempt of the job that waits behind another in its slot."""
    for slot in live.slots.values():
        if not slot.is_sealed:
            slot.is_sealed = True
            _, *waiting = slot.queue
            state.decision.recall(waiting)


def note_returned(live: LiveJob, slot: Slot) -> None:
    """Stops prefetching into a slot whose node returned attempts, because the task ahead of them ran long."""
    if not live.slots[slot].is_sealed:
        live.slots[slot].is_sealed = True
        live.mean_duration = UNKNOWN_DURATION


def prefetch_depth(mean_duration: float, slot_count: int, most: int = _MOST_ATTEMPTS) -> int:
    """How many attempts each slot should hold, when `slot_count` slots prefetch."""
    most = max(min(most, _MOST_ATTEMPTS_IN_ALL // slot_count), 1)
    return int(_SECONDS_OF_WORK / max(mean_duration, _SECONDS_OF_WORK / most))


def moving_average(mean_duration: float, latest: float) -> float:
    return mean_duration + _WEIGHT_OF_THE_LATEST * (max(latest, 0) - mean_duration)


def _holds_too_much(state: State, job: Job) -> bool:
    """Whether a named resource's total, or the user's limit, is now below what is in use."""
    shape = job.policy.shape
    if any(state.ledger.free.named[name] < 0 for name, _ in shape.named):
        return True
    return not job.policy.pool and state.limits.slots_left(job.user, shape) < 0


def _rivals_of(state: State, job: Job) -> list[Job]:
    """The jobs that are ahead of this one in the queue, and wait for resources that it holds."""
    if job.policy.pool:
        first_id = state.index.queue_of(job.policy.pool).first()
        if first_id is None or first_id == job.id:
            return []
        return [state.live[first_id].job]

    rivals = _rivals_for_the_limit(state, job)
    for reservation in state.reservations_before(job):
        other = reservation.live.job
        # A node can fit one task of a gang and not the next, so a gang counts whatever it seems to lack.
        if other.policy.is_gang or not reservation.lacking_anywhere.isdisjoint(amounts(job.policy.shape)):
            rivals.append(other)
    return rivals


def _rivals_for_the_limit(state: State, job: Job) -> list[Job]:
    """The user's first job, if it is ahead of this one and waits for their limit. Such a job has no reservation."""
    limits, queue = state.limits, state.queue
    if not limits.ceilings(job.user):
        return []
    first_id = queue.first_of(job.user)
    if first_id is None:
        return []
    first = state.live[first_id].job
    if queue.rank_of(first) < queue.rank_of(job) and limits.could_allow_later(first):
        return [first]
    return []
