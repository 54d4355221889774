"""Which live jobs wait for which, and the starts and ends that `controllers.dependencies` has yet to look at."""

from bisect import insort
from collections import deque
from collections.abc import Mapping, Sequence

from batchctl.core.model.records import Attempt, Job
from batchctl.core.state.live import LiveJob


class Dependents:
    def __init__(self) -> None:
        self.by_job: dict[int, list[int]] = {}  # the ids of the jobs that wait for each job
        # The same for those that wait for single tasks, by job and then by index. None stands for every task.
        self.by_task: dict[int, dict[int | None, list[int]]] = {}
        # Each has a waiting job's id, the job that it waits for, and the attempt that started or ended, if it was one.
        self.changes: deque[tuple[int, Job, Attempt | None]] = deque()
        self.singleton_queues: dict[tuple[str, str], list[int]] = {}  # by user and name: see `LiveJob.singleton_queue`

    def add(self, live: LiveJob, live_jobs: Mapping[int, LiveJob]) -> None:
        """Makes the job wait for those of its dependencies that have not ended."""
        job = live.job
        if job.policy.is_after_met or job.policy.unmet_dependency:
            return
        for dependency in job.policy.after:
            if other := live_jobs.get(dependency.job_id):
                live.wait_for(dependency, other)
                if dependency.is_about_tasks:
                    self.by_task.setdefault(other.job.id, {}).setdefault(dependency.task_index, []).append(job.id)
        for other_id in live.awaited | live.same_index_jobs:
            self.by_job.setdefault(other_id, []).append(job.id)

    def note_started(self, job: Job) -> None:
        self.changes += [(dependent, job, None) for dependent in self.by_job.get(job.id, ())]

    def note_ended(self, job: Job) -> None:
        self.changes += [(dependent, job, None) for dependent in self.by_job.pop(job.id, ())]
        self.by_task.pop(job.id, None)

    def note_attempt(self, job: Job, attempt: Attempt) -> None:
        """Records that an attempt runs or has ended, for a job that is in `by_task`."""
        by_index = self.by_task[job.id]
        waiting = (*by_index.get(attempt.id.task_index, ()), *by_index.get(None, ()))
        self.changes += [(dependent, job, attempt) for dependent in waiting]

    def join_singleton_queue(self, live: LiveJob) -> Sequence[int]:
        """Returns the id of the job that was first in that queue before, if there was one."""
        queue = live.singleton_queue = self.singleton_queues.setdefault(_singleton_key(live.job), [])
        first = queue[:1]
        insort(queue, live.job.id)
        return first

    def leave_singleton_queue(self, job: Job) -> Sequence[int]:
        """Returns the id of the job that is first in that queue now, if there is one."""
        queue = self.singleton_queues[_singleton_key(job)]
        queue.remove(job.id)
        if not queue:
            del self.singleton_queues[_singleton_key(job)]
        return queue[:1]


def _singleton_key(job: Job) -> tuple[str, str]:
    return job.user, job.policy.singleton_name
