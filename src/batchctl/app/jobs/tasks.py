"""Reads the tasks and attempts of one job. A task that has no attempt yet has no row, so it is built here."""

import asyncio
import heapq
from collections.abc import Collection, Iterator
from itertools import groupby, islice

from msgspec import Struct

from batchctl.app.jobs.failures import group_failures
from batchctl.app.launching import task_values
from batchctl.core.model.records import Attempt, AttemptId, Job
from batchctl.core.model.transitions import TaskState
from batchctl.data.log_store import LogStore
from batchctl.errors import Invalid
from batchctl.spec.indexes import IndexSet
from batchctl.store.job_cache import JobCache
from batchctl.store.reader import FailureGroup
from batchctl.store.store import Store


class Task(Struct, frozen=True):
    job_id: int
    index: int
    state: TaskState
    attempt: Attempt | None  # the latest
    input: str | None
    env: dict[str, str]  # with its parameters


class Tasks:
    def __init__(self, job_cache: JobCache, store: Store, logs: LogStore) -> None:
        self._job_cache = job_cache
        self._store = store
        self._reader = store.reader
        self._logs = logs

    async def find(
        self, job_id: int, only: int | None, start: int, states: Collection[TaskState], limit: int
    ) -> Iterator[Task]:
        """The tasks from the index `start` on, or `only` that one."""
        job = self._job_cache.job(job_id)
        submission = self._job_cache.submission(job_id)
        if only is not None:
            start = self._job_cache.task_index(job_id, only)
            limit = 1
        found = await asyncio.to_thread(self._find, job, submission.indexes, start, states, limit)

        def task(index: int, attempt: Attempt | None) -> Task:
            values = task_values.of_task(submission.spec, index, self._job_cache.list_entry)
            state = attempt.state if attempt else _state_without_attempt(job)
            return Task(job_id, index, state, attempt, values.input, values.env)

        return (task(index, attempt) for index, attempt in found if only in (None, index))

    async def attempts(
        self, job_id: int, index: int | None, after: tuple[int, ...] | None, limit: int
    ) -> list[Attempt]:
        """The attempts of one task, or of all. They follow `after`, which is a task index and an attempt number."""
        self._job_cache.task_index(job_id, index)
        if after and index not in (None, after[0]):
            raise Invalid("page_token", "is from the list of another task. Leave it empty to start over.")
        position = AttemptId(job_id, *(after or (index or 0, -1)))
        return await asyncio.to_thread(self._reader.attempts_after, position, limit, index is not None)

    async def failures(self, job_id: int) -> list[FailureGroup]:
        if not self._job_cache.job(job_id).failed:
            return []
        return await asyncio.to_thread(group_failures, self._store, self._logs, job_id)

    async def exit_codes(self, job: Job) -> list[int | None]:
        """The exit code of each task, once the job has ended."""
        if not job.state.is_final:
            return []
        if job.total == 1:
            return [job.exit_code]
        indexes = self._job_cache.submission(job.id).indexes
        return await asyncio.to_thread(lambda: list(map(self._reader.exit_codes(job.id).get, indexes.all_from(0))))

    def _find(
        self, job: Job, indexes: IndexSet, start: int, states: Collection[TaskState], limit: int
    ) -> list[tuple[int, Attempt | None]]:
        unstarted: Iterator[int] = iter(())
        if job.total and _state_without_attempt(job) in states:
            first = max(start, job.next_task)
            # Read before the attempts: a task that gets its first in between is then found twice, not never.
            with_rows = set(self._reader.task_indexes(job.id, first, list(TaskState)))
            unstarted = (index for index in indexes.all_from(first) if index not in with_rows)
        latest = {found.id.task_index: found for found in self._reader.latest_attempts(job.id, start, states, limit)}
        in_order = (index for index, _ in groupby(heapq.merge(latest, unstarted)))
        return [(index, latest.get(index)) for index in islice(in_order, limit)]


def _state_without_attempt(job: Job) -> TaskState:
    return TaskState.CANCELLED if job.is_stopping else TaskState.PENDING
