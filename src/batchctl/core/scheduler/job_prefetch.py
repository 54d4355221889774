"""Prefetch across jobs: while a user's one-task jobs prove short, their next jobs wait in the slots of those that run.

A prefetched job has no attempt and no event until its node reports on it, so its user sees a job that waits. Only the
first job of the whole queue is prefetched. It is recalled if a job arrives that should go before it, or if the job
ahead of it in its slot turns out to be long.
"""

import heapq
import math
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from batchctl.core.model.decision import Recall
from batchctl.core.model.events import TaskEventType
from batchctl.core.model.records import Attempt, Job, StopReason
from batchctl.core.model.transitions import TaskState
from batchctl.core.scheduler import task_prefetch
from batchctl.core.state.live import SHORT_DURATION, UNKNOWN_DURATION, LiveJob, LiveSlot, RecentJobs, Workload, earliest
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


def refill_or_recall(state: State, new_slots: Iterable[LiveSlot], now: float) -> None:
    """Shares the new slots of short jobs, and then fills each shared slot with more jobs or closes it."""
    # Only the server's own machine comes back with its journal, which proves that a job never started.
    if state.recent_jobs and state.cluster.is_fixed:
        for slot in new_slots:
            workload = workload_of(slot.live.job)
            if workload and _mean_duration(state, workload, now) <= SHORT_DURATION:
                state.slots.shared[slot] = workload

    by_workload: dict[Workload, list[LiveSlot]] = {}
    for slot, workload in list(state.slots.shared.items()):
        if slot.is_sealed or _must_close(state, slot, _mean_duration(state, workload, now), now):
            _close(state, slot)
        else:
            by_workload.setdefault(workload, []).append(slot)
    for workload, slots in by_workload.items():
        _refill(state, workload, slots, now)


def workload_of(job: Job) -> Workload | None:
    """Jobs with the same workload may share a slot. None if the job needs a slot of its own."""
    policy = job.policy
    if job.total != 1 or job.is_internal or policy.is_gang or policy.pool or policy.is_interactive:
        return None
    # An eviction, a lowered total or the end of a replica acts on such a job's slot, and would hit the others in it.
    if policy.preemptible or policy.shape.named or policy.needs:
        return None
    # The end of such a job can release an older job, which must then start before any that was prefetched.
    if policy.singleton_name or policy.takes_turns:
        return None
    return job.user, job.os_user, policy.shape


def note_duration(state: State, job: Job, seconds: float, now: float) -> None:
    """Adds a job that has ended to the mean of its workload, and forgets the workloads that have gone quiet."""
    workload = workload_of(job)
    if workload is None:
        return
    recent_jobs = state.recent_jobs
    while recent_jobs:
        oldest = next(iter(recent_jobs))
        if recent_jobs[oldest].ended_at >= now - _DURATIONS_KEPT_FOR:
            break
        del recent_jobs[oldest]
    before = recent_jobs.pop(workload, None) or RecentJobs(seconds, now)
    mean_duration = task_prefetch.moving_average(before.mean_duration, seconds)
    recent_jobs[workload] = RecentJobs(mean_duration, now, before.count + 1)


def close_all(state: State) -> None:
    """Recalls every prefetched job, for a server that starts nothing more."""
    for slot in list(state.slots.shared):
        _close(state, slot)


def next_deadline(state: State) -> float | None:
    """When the first slot that holds prefetched jobs counts as stalled."""
    return earliest(slot.active_at + _STALLED_AFTER for slot in state.slots.shared if len(slot.queue) > 1)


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
    slot.used_since = slot.used_since or time  # A restart loses this time, if the slot held only prefetched jobs.
    attempt = replace(attempt, state=TaskState.ASSIGNED, assigned_at=time, stop_reason=None)
    state.put_attempt(attempt)
    state.emit_task_event(TaskEventType.ASSIGNED, attempt, now)
    return attempt


def note_returned(state: State, live: LiveJob, attempt: Attempt) -> None:
    """Puts a prefetched job that its node has given back into the queue again."""
    slot = state.take_prefetched(live, has_begun=False)
    if not attempt.stop_reason:  # The node returned it unasked. The jobs behind it in the slot must not overtake it.
        slot.is_sealed = True


def _refill(state: State, workload: Workload, slots: Sequence[LiveSlot], now: float) -> None:
    """Deals jobs to the shortest slots, so that they start in about the order of the queue."""
    mean_duration = _mean_duration(state, workload, now)
    if mean_duration > SHORT_DURATION or _next_job(state, workload) is None:
        return
    depth = task_prefetch.prefetch_depth(mean_duration, len(state.slots.shared))
    by_length = [(len(slot.queue), slot.record.number, slot) for slot in slots]
    heapq.heapify(by_length)
    first_to_come = _first_to_come(state, workload, slots, now)
    while True:
        length, number, slot = by_length[0]
        if length >= depth:
            return
        live = _next_job(state, workload)
        if live is None or live.job.id >= first_to_come:
            return
        state.decision.starts[live.job.id] = [state.prefetch_job(live, slot.record, now)]
        heapq.heapreplace(by_length, (length + 1, number, slot))
        first_to_come = min(first_to_come, _first_dependent(state, live))


def _next_job(state: State, workload: Workload) -> LiveJob | None:
    """The job that would get the next free slot, if it has this workload and may be prefetched."""
    queue = state.queue
    user, _, _ = workload
    job_id = queue.first_of(user)
    if job_id is None:
        return None
    live = state.live[job_id]
    # A job that its user's limit keeps back is never the queue's first, but it would be once a slot of theirs is free.
    first_id = queue.first()
    first = live if first_id is None else state.live[first_id]
    if first is not live and queue.rank_of(first.job) < queue.rank_of(live.job):
        return None
    # A job that has reserved capacity would lose its place in the queue if it were recalled.
    if live.needs_own_slot or live.pending or queue.has_reserved(live.job):
        return None
    return live if workload_of(live.job) == workload else None


def _first_to_come(state: State, workload: Workload, slots: Sequence[LiveSlot], now: float) -> float:
    """The lowest id of the jobs that are about to join the queue, where they will go before all younger jobs.

    Those are the jobs that wait for QueueJob, and those that depend on a job in these slots.
    """
    user, _, _ = workload
    added = state.index.added_since(now - _QUEUE_JOB_EXPECTED_WITHIN)
    ids: list[float] = [job.id for job in added if job.user == user]
    if state.dependents.by_job:
        ids += [_first_dependent(state, live) for slot in slots for live in slot.queue.values()]
    return min(ids, default=math.inf)


def _first_dependent(state: State, live: LiveJob) -> float:
    return min(state.dependents.by_job.get(live.job.id, ()), default=math.inf)


def _mean_duration(state: State, workload: Workload, now: float) -> float:
    recent = state.recent_jobs.get(workload)
    if recent and recent.count >= _LEAST_DURATIONS and recent.ended_at >= now - _DURATIONS_KEPT_FOR:
        return recent.mean_duration
    return UNKNOWN_DURATION


def _must_close(state: State, slot: LiveSlot, mean_duration: float, now: float) -> bool:
    is_stalled = now >= slot.active_at + _STALLED_AFTER
    is_clock_set_back = now <= slot.active_at - _STALLED_AFTER
    if is_stalled or is_clock_set_back or len(slot.queue) * mean_duration > _MOST_SECONDS_IN_A_SLOT:
        return True
    if state.limits.slots_left(slot.user, slot.shape) < 0:
        return True
    last = next(reversed(slot.queue.values()))
    if not last.prefetched:
        return False
    first_ids = (state.queue.first(), state.queue.first_of(slot.user))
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
