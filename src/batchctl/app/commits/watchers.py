"""Wakes the callers that wait for a change, so that nobody polls."""

import asyncio
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager

from batchctl.core.model.decision import Decision
from batchctl.core.model.records import AttemptId
from batchctl.errors import Unavailable

ANY_JOB = "any job"  # A commit has been made.
NODES = "nodes"  # The cluster has changed.
GPU_JOBS = "GPU jobs"  # The first job has come that holds or wants a GPU, or the last one has gone.
EXPANDABLE = "expandable"  # The set of jobs that wait only for the list of their inputs may have changed.
BLOBS_ADDED = "blobs added"
WRITABILITY = "writability"  # Commits have begun to fail, or work again.


def end_of(job_id: int) -> Hashable:
    """The topic that wakes when a job ends or is deleted. Its id, as a topic, wakes at every change."""
    return "end", job_id


def _is_task(topic: Hashable) -> bool:
    return isinstance(topic, tuple) and isinstance(topic[0], int)


class Watch:
    """Remembers a change that comes while its owner is busy, so none is missed between a read and a wait."""

    def __init__(self) -> None:
        self._changed = asyncio.Event()
        self._is_closed = False

    async def changed(self) -> None:
        await self._changed.wait()
        if self._is_closed:
            raise Unavailable("the server is stopping. Call again when it is back.")
        self._changed.clear()

    def wake(self) -> None:
        self._changed.set()

    def close(self) -> None:
        self._is_closed = True
        self.wake()


class Watchers:
    """A topic is a job's id, `end_of(job_id)`, a task as (job id, task index), or a constant such as those above.

    A task's topic wakes when one of its attempts changes or its log grows. Watch the narrowest topic that will do: if
    the followers of N tasks all watched their job, each of its N commits would wake them all.
    """

    def __init__(self) -> None:
        self._watches: dict[Hashable, set[Watch]] = defaultdict(set)

    @contextmanager
    def watch(self, *topics: Hashable) -> Iterator[Watch]:
        watch = Watch()
        for topic in topics:
            self._watches[topic].add(watch)
        try:
            yield watch
        finally:
            for topic in topics:
                self._watches[topic].remove(watch)
                if not self._watches[topic]:
                    del self._watches[topic]

    def wake(self, topics: Iterable[Hashable]) -> None:
        if self._watches:
            for topic in topics:
                for watch in self._watches.get(topic, ()):
                    watch.wake()

    def wake_task(self, attempt_id: AttemptId) -> None:
        self.wake([attempt_id[:2]])

    def after_commit(self, decision: Decision) -> None:
        """Wakes the topics of the jobs and tasks that the decision has changed."""
        if self._watches:
            self.wake([ANY_JOB, *decision.jobs, *decision.deleted])
            # A commit can have thousands of attempts, while its one watcher waits for the end of their job.
            if len(self._watches) > len(decision.attempts) or any(map(_is_task, self._watches)):
                self.wake(attempt_id[:2] for attempt_id in decision.attempts)
            self.wake(end_of(job.id) for job in decision.jobs.values() if job.state.is_final)
            self.wake(map(end_of, decision.deleted))

    def wake_all(self) -> None:
        self.wake(self._watches)

    def close(self) -> None:
        """Makes every present watch raise Unavailable, as the server is stopping."""
        for watches in self._watches.values():
            for watch in watches:
                watch.close()
