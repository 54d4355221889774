"""The live jobs, sorted by what the next commit may have to do for them, so that no commit scans them all."""

from collections import Counter
from collections.abc import Callable

from batchctl.core.model.records import Job
from batchctl.core.model.transitions import JobState
from batchctl.core.state.live import LiveJob
from batchctl.core.state.queue import Queue
from batchctl.core.state.ranked_set import RankedSet


class JobIndex:
    def __init__(self, queue: Queue, workers_held_by: Callable[[str], float]) -> None:
        self.queue = queue  # of the jobs that wait for capacity on a node
        self.timers: RankedSet[int] = RankedSet()  # by `LiveJob.next_timer`
        self.queued: Counter[str] = Counter()  # how many jobs each user has of which no task has begun
        self.expandable: dict[int, LiveJob] = {}  # They wait for nothing but the list of their inputs.
        self.unschedulable: dict[int, LiveJob] = {}  # They are oversized, want a slot and run nothing.
        self.prefetching: dict[int, LiveJob] = {}  # They have slots, and their tasks have proved short.
        self.gpu_jobs: dict[int, LiveJob] = {}  # They hold GPUs, or would take them now.
        self.preemptible: RankedSet[int] = RankedSet()  # those that have slots, by priority
        self._added: dict[int, LiveJob] = {}  # They wait for QueueJob.
        self._workers_held_by = workers_held_by
        self._pool_queues: dict[str, Queue] = {}

    def queue_of(self, pool: str) -> Queue:
        """The jobs that wait for this pool's workers."""
        if pool not in self._pool_queues:
            self._pool_queues[pool] = Queue(self._workers_held_by)
        return self._pool_queues[pool]

    def added_since(self, time: float) -> list[Job]:
        """The jobs that wait for QueueJob. Older ones are forgotten, so that no commit looks at them again."""
        self._added = {job_id: live for job_id, live in self._added.items() if live.job.created_at >= time}
        return [live.job for live in self._added.values()]

    def update(self, live: LiveJob) -> None:
        """After any change to the job, including its end."""
        job, policy = live.job, live.job.policy
        is_live = not job.state.is_final
        wants_a_slot = is_live and live.wants_a_slot
        queue = self.queue_of(policy.pool) if policy.pool else self.queue
        if wants_a_slot:
            queue.put(job)
        else:
            queue.discard(job)

        if is_live and (timer := live.next_timer):
            self.timers.put(job.id, (timer,))
        else:
            self.timers.discard(job.id)

        is_queued = is_live and job.started_at is None and not live.slots and not job.is_internal
        if is_queued != live.is_queued:
            live.is_queued = is_queued
            self.queued[job.user] += 1 if is_queued else -1

        if policy.preemptible and live.slots:
            self.preemptible.put(job.id, (policy.priority,))
        elif policy.preemptible:
            self.preemptible.discard(job.id)

        _keep_if(job.state is JobState.CREATED, self._added, live)
        _keep_if(policy.awaits_inputs and is_live and live.may_start_tasks, self.expandable, live)
        _keep_if(live.is_oversized and wants_a_slot and not live.on_nodes, self.unschedulable, live)
        _keep_if(live.slots and live.prefetches, self.prefetching, live)
        _keep_if(policy.shape.gpu_milli and (live.slots or live.prefetched or wants_a_slot), self.gpu_jobs, live)


def _keep_if(condition: object, jobs: dict[int, LiveJob], live: LiveJob) -> None:
    if condition:
        jobs[live.job.id] = live
    elif jobs:
        jobs.pop(live.job.id, None)
