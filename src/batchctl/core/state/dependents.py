"""Which live jobs wait for which, and the starts and ends that `controllers.dependencies` has yet to look at."""

from bisect import insort
from collections import deque
from collections.abc import Mapping, Sequence

from batchctl.core.model.records import Attempt, Job
from batchctl.core.state.live import LiveJob


class Dependents:
    def __init__(self) -> None:
        self.by_job: dict[int, list[int]] = {}
        self.by_task: dict[int, dict[int | None, list[int]]] = {}  # by job and index; None is every task
        # A waiting job's id, and the job or the attempt of it that has started or ended.
        self.changes: deque[tuple[int, Job, Attempt | None]] = deque()
        self.singleton_queues: dict[tuple[str, str], list[int]] = {}  # by user and name: see `LiveJob.singleton_queue`

    def add(self, live: LiveJob, others: Mapping[int, LiveJob]) -> None:
        """Makes the job wait for those of its dependencies that are among the others."""
        job = live.job
        for dependency in () if job.policy.is_after_met or job.policy.unmet_dependency else job.policy.after:
            if other := others.get(dependency.job_id):
                live.wait_for(dependency, other)
                if dependency.is_about_tasks:
                    self.by_task.setdefault(other.job.id, {}).setdefault(dependency.task_index, []).append(job.id)
        for other_id in live.awaited | live.counterparts:
            self.by_job.setdefault(other_id, []).append(job.id)

    def note_started(self, job: Job) -> None:
        self.changes += [(dependent, job, None) for dependent in self.by_job.get(job.id, ())]

    def note_ended(self, job: Job) -> None:
        self.changes += [(dependent, job, None) for dependent in self.by_job.pop(job.id, ())]
        self.by_task.pop(job.id, None)

    def note_attempt(self, job: Job, attempt: Attempt) -> None:
        """For one that runs or has ended."""
        if by_index := self.by_task.get(job.id):
            waiting = (*by_index.get(attempt.id.task_index, ()), *by_index.get(None, ()))
            self.changes += [(dependent, job, attempt) for dependent in waiting]

    def join_singleton_queue(self, live: LiveJob) -> Sequence[int]:
        """Returns the job that was first there, if any."""
        queue = live.singleton_queue = self.singleton_queues.setdefault(_singleton_key(live.job), [])
        first = queue[:1]
        insort(queue, live.job.id)
        return first

    def leave_singleton_queue(self, job: Job) -> Sequence[int]:
        """Returns the job that is first there now, if any."""
        queue = self.singleton_queues[_singleton_key(job)]
        queue.remove(job.id)
        if not queue:
            del self.singleton_queues[_singleton_key(job)]
        return queue[:1]


def _singleton_key(job: Job) -> tuple[str, str]:
    return job.user, job.policy.singleton_name
