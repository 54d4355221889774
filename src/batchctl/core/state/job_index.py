"""The live jobs, grouped by what the next commit may have to do for them, so that no commit scans them all."""

from collections import Counter

from batchctl.core.model.records import Job
from batchctl.core.model.transitions import JobState
from batchctl.core.state.live import LiveJob
from batchctl.core.state.queue import Queue
from batchctl.core.state.ranked_set import RankedSet


class JobIndex:
    def __init__(self, queue: Queue, workers_held: Counter[str]) -> None:
        self.queue = queue  # the jobs that wait for capacity on a node
        self.timers: RankedSet[int] = RankedSet()  # by `LiveJob.next_timer`
        self.queued: Counter[str] = Counter()  # how many jobs each user has of which no task has begun
        self.expandable: dict[int, LiveJob] = {}  # the jobs that wait for nothing but the list of their inputs
        self.unschedulable: dict[int, LiveJob] = {}  # the idle jobs that want a slot, and are too large for the nodes
        self.prefetching: dict[int, LiveJob] = {}  # the jobs that have slots, and whose tasks have proved short
        self.gpu_jobs: dict[int, LiveJob] = {}  # the jobs that hold GPUs, or would take some now
        self.preemptible: RankedSet[int] = RankedSet()  # the preemptible jobs that have slots, by priority
        self._added: dict[int, LiveJob] = {}  # the jobs that wait for QueueJob
        self._workers_held = workers_held
        self._pool_queues: dict[str, Queue] = {}

    @property
    def next_timer(self) -> float | None:
        job_id = self.timers.first()
        return None if job_id is None else self.timers.rank_of(job_id)[0]

    def first_due(self, now: float) -> int | None:
        """The job whose timer is first, if that time has come."""
        time = self.next_timer
        return self.timers.first() if time is not None and time <= now else None

    def queue_of(self, pool: str) -> Queue:
        """The jobs that wait for this pool's workers."""
        if pool not in self._pool_queues:
            self._pool_queues[pool] = Queue(share_of=lambda user: self._workers_held[user])
        return self._pool_queues[pool]

    def added_since(self, time: float) -> list[Job]:
        """The jobs that were added since then and wait for QueueJob. It forgets the older ones."""
        self._added = {job_id: live for job_id, live in self._added.items() if live.job.created_at >= time}
        return [live.job for live in self._added.values()]

    def update(self, live: LiveJob) -> None:
        """Puts a job that has changed or ended into the groups in which it now belongs."""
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
    """Puts the job into the group, or takes it out."""
    if condition:
        jobs[live.job.id] = live
    elif jobs:
        jobs.pop(live.job.id, None)
