"""Prefetches across jobs: while a user's one-task jobs prove short, the next ones wait in the slots of those that run.

A prefetched job has no attempt and no event until its node reports on it, so to its user it is a job that waits. Only
the first job of the whole queue is prefetched. It is recalled if a job comes that should go before it, or if the job
ahead of it in its slot turns out to be long.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from batchctl.core.model.decision import Recall
from batchctl.core.model.events import TaskEventType
from batchctl.core.model.records import Attempt, Job, StopReason
from batchctl.core.model.transitions import TaskState
from batchctl.core.scheduler import task_prefetch
from batchctl.core.state.live import SHORT_DURATION, UNKNOWN_DURATION, LiveJob, LiveSlot, RecentJobs, Workload
from batchctl.core.state.state import State

# A slot in which no job has ended for this long returns its prefetched jobs. It must be above the time for which a
# runner delays results. Too high keeps a short job behind a long one.
_STALLED_AFTER = 0.1
_MOST_SECONDS_IN_A_SLOT = 0.5  # A slot is recalled if its jobs get so much slower that it holds this much work.
# Younger jobs are not prefetched for this long after an AddJob whose QueueJob has not come. Too low recalls them when
# it does come, and too high lets a job that is never queued slow down the others.
_QUEUE_JOB_EXPECTED_WITHIN = 1.0
_DURATIONS_KEPT_FOR = 1.0  # Older ones say little about the user's next jobs.
_LEAST_DURATIONS = 4  # Too low prefetches jobs that are recalled at once, and too high delays a batch by commits.


def workload_of(job: Job) -> Workload | None:
    """Jobs with the same workload may share a slot. None if the job needs one of its own."""
    policy = job.policy
    if job.total != 1 or job.is_internal or policy.is_gang or policy.pool or policy.is_interactive:
        return None
    # Others act on the slot of such a job: by evicting it, by a total, or by the end of a replica.
    if policy.preemptible or policy.shape.named or policy.needs:
        return None
    # The end of such a job lets an older one go on.
    return None if policy.singleton_name or policy.takes_turns else (job.user, job.os_user, policy.shape)


def note_duration(state: State, job: Job, seconds: float, now: float) -> None:
    if not (workload := workload_of(job)):
        return
    known = state.recent_jobs
    while known and next(iter(known.values())).ended_at < now - _DURATIONS_KEPT_FOR:
        del known[next(iter(known))]
    before = known.pop(workload, None) or RecentJobs(seconds, now)
    known[workload] = RecentJobs(task_prefetch.new_mean(before.mean_duration, seconds), now, before.count + 1)


def offer(state: State, slot: LiveSlot, now: float) -> None:
    """Opens a new slot to the jobs that follow, if those before it were short."""
    # Only the server's own machine comes back with its journal, which proves that a job never started.
    workload = workload_of(slot.live.job) if state.recent_jobs and state.cluster.is_fixed else None
    if workload and _mean_duration(state, workload, now) <= SHORT_DURATION:
        state.slots.shared[slot] = workload


def review(state: State, now: float) -> None:
    """Refills or recalls each shared slot."""
    by_workload: defaultdict[Workload, list[LiveSlot]] = defaultdict(list)
    for slot, workload in list(state.slots.shared.items()):
        if slot.is_sealed or _must_close(state, slot, _mean_duration(state, workload, now), now):
            _close(state, slot)
        else:
            by_workload[workload].append(slot)
    for workload, slots in by_workload.items():
        _refill(state, workload, slots, now)


def close_all(state: State) -> None:
    for slot in list(state.slots.shared):
        _close(state, slot)


def next_deadline(state: State) -> float | None:
    return min((slot.active_at + _STALLED_AFTER for slot in state.slots.shared if len(slot.queue) > 1), default=None)


def prefetched_among(state: State, job_ids: Iterable[int]) -> list[int]:
    return [job_id for job_id in job_ids if job_id in state.prefetched_jobs]


def on_recall(state: State, job_ids: Iterable[int]) -> None:
    """Takes back these jobs, which a user is changing. They are not prefetched again."""
    for job_id in sorted(prefetched_among(state, job_ids), reverse=True):
        state.live[job_id].needs_own_slot = True
        recall(state, state.live[job_id])


def recall(state: State, live: LiveJob) -> None:
    if live.prefetched and not live.prefetched.stop_reason:
        live.prefetched = replace(live.prefetched, stop_reason=StopReason.WITHDRAWN)
        state.decision.orders.insert(0, Recall(live.prefetched.id))  # Before any stop of the attempt ahead of it.


def note_begun(state: State, live: LiveJob, attempt: Attempt, time: float, now: float) -> Attempt:
    """Stores the attempt of a prefetched job whose turn has come."""
    slot = state.take_prefetched(live, has_begun=True)
    slot.drain_order = None  # A drain has yet to reach this attempt.
    slot.used_since = slot.used_since or time  # It is not stored for a slot that has only prefetched jobs.
    attempt = replace(attempt, state=TaskState.ASSIGNED, assigned_at=time, stop_reason=None)
    state.put_attempt(attempt)
    state.emit_task_event(TaskEventType.ASSIGNED, attempt, now)
    return attempt


def note_returned(state: State, live: LiveJob, attempt: Attempt) -> None:
    slot = state.take_prefetched(live, has_begun=False)
    if not attempt.stop_reason:  # The jobs behind it must not overtake it.
        slot.is_sealed = True


def _mean_duration(state: State, workload: Workload, now: float) -> float:
    recent = state.recent_jobs.get(workload)
    if recent and recent.count >= _LEAST_DURATIONS and recent.ended_at >= now - _DURATIONS_KEPT_FOR:
        return recent.mean_duration
    return UNKNOWN_DURATION


def _must_close(state: State, slot: LiveSlot, mean_duration: float, now: float) -> bool:
    if now >= slot.active_at + _STALLED_AFTER or now <= slot.active_at - _STALLED_AFTER:  # The clock may be set back.
        return True
    if len(slot.queue) * mean_duration > _MOST_SECONDS_IN_A_SLOT or state.limits.slots_left(slot.user, slot.shape) < 0:
        return True
    last = next(reversed(slot.queue.values()))
    first_ids = (state.queue.first(), state.queue.first_of(slot.user)) if last.prefetched else ()
    return any(_goes_before(state.live[job_id].job, last.job) for job_id in first_ids if job_id is not None)


def _goes_before(job: Job, prefetched: Job) -> bool:
    if job.policy.priority != prefetched.policy.priority:
        return job.policy.priority > prefetched.policy.priority
    # Another user's job of the same priority waits until the slot's work is done, as it does behind an array.
    return job.user == prefetched.user and job.id < prefetched.id


def _close(state: State, slot: LiveSlot) -> None:
    slot.is_sealed = True
    del state.slots.shared[slot]
    for live in slot.queue.values():  # The orders end up last first, so that one recall does not start the next job.
        recall(state, live)


def _refill(state: State, workload: Workload, slots: Sequence[LiveSlot], now: float) -> None:
    """Deals the jobs to the shortest slots, so that they start in about the order of the queue."""
    if (mean_duration := _mean_duration(state, workload, now)) > SHORT_DURATION:
        return
    length = task_prefetch.length_for(mean_duration, len(state.slots.shared))
    shortest = [(len(slot.queue), slot.record.number, slot) for slot in slots]
    heapq.heapify(shortest)
    first_to_come = _first_to_come(state, workload, slots, now)
    while shortest[0][0] < length and (live := _next_job(state, workload)) and live.job.id < first_to_come:
        count, number, slot = shortest[0]
        state.decision.starts[live.job.id] = [state.prefetch_job(live, slot.record, now)]
        heapq.heapreplace(shortest, (count + 1, number, slot))
        first_to_come = min(first_to_come, _first_dependent(state, live))


def _first_to_come(state: State, workload: Workload, slots: Sequence[LiveSlot], now: float) -> float:
    """The lowest id of the jobs that are about to join the queue, where they will go before all younger jobs.

    They have just been added, or wait for a job in these slots.
    """
    added = state.index.added_since(now - _QUEUE_JOB_EXPECTED_WITHIN)
    ids: list[float] = [job.id for job in added if job.user == workload[0]]
    if state.dependents.by_job:
        ids += [_first_dependent(state, live) for slot in slots for live in slot.queue.values()]
    return min(ids, default=math.inf)


def _first_dependent(state: State, live: LiveJob) -> float:
    return min(state.dependents.by_job.get(live.job.id, ()), default=math.inf)


def _next_job(state: State, workload: Workload) -> LiveJob | None:
    """The job that would get the next free slot, if it has this workload and has never had an attempt."""
    queue = state.queue
    if (job_id := queue.first_of(workload[0])) is None:
        return None
    live, first = state.live[job_id], queue.first()
    # A job that its user's limit keeps back is never the queue's first, but it would be once a slot of theirs is free.
    if first is not None and first != job_id and queue.rank_of(state.live[first].job) < queue.rank_of(live.job):
        return None
    # A job that has reserved capacity would lose its place in the queue if it were recalled.
    needs_own_slot = live.needs_own_slot or live.pending or queue.has_reserved(live.job)
    return live if workload_of(live.job) == workload and not needs_own_slot else None
