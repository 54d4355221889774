"""Counts, searches and statistics over many jobs or tasks. Those that scan the store are cached."""

import asyncio
import time
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from itertools import accumulate, count
from typing import Self

from msgspec import Struct

from batchctl.app.dashboard.scans import ScanCache, ScanResult
from batchctl.app.jobs.failures import group_failures
from batchctl.core.model.events import Event
from batchctl.core.model.records import Attempt, Job
from batchctl.core.model.transitions import TaskState
from batchctl.data.log_store import LogStore
from batchctl.errors import Pruned
from batchctl.spec.indexes import IndexSet
from batchctl.spec.spec import Shape
from batchctl.store.job_cache import JobCache
from batchctl.store.reader import FailureGroup, JobView
from batchctl.store.store import Store
from batchctl.store.summary_queries import JobSearch, Measure, Period, Runs, SummaryQueries

_MOST_CELLS = 1000
_TASKS_PER_READ = 50_000
_CRASHES_LISTED = 20
_SAMPLE_SIZE = 10_000
_EXTREMES = 3
_USAGE_STEPS = 120
# Throughput is measured over several tasks for each slot, so that one task does not swing it.
_RECENT_PER_SLOT, _LEAST_RECENT = 5, 1000


class Measures(Struct, frozen=True):
    """The durations and peak memory of the attempts that succeeded or failed."""

    durations: list[float]  # sorted
    peaks: list[int]  # sorted
    is_whole: bool  # If not, `durations` and `peaks` are a random sample.
    slowest: list[Measure]  # The extremes come from all attempts, and not only from the sample.
    largest: list[Measure]


class Cell(Struct, frozen=True):
    """A square of the map: consecutive tasks of a job. In a retry, their indexes can have gaps."""

    first: int
    last: int
    counts: Counter[TaskState]


class Usage(Struct, frozen=True):
    """Resources in use over time. Each list has the mean of every step."""

    since: float
    attempts: list[float]
    held: list[Shape]

    @classmethod
    def from_runs(cls, all_runs: Iterable[Runs], since: float, steps: int) -> Self:
        attempts, cpus, memory, gpus = ([0.0] * steps for _ in range(4))
        for runs in all_runs:
            number, first, last = runs.attempt_count, runs.first_step, runs.last_step
            for step in range(first, min(last + 1, steps)):
                starts = runs.sum_of_starts if step == first else number * step
                ends = runs.sum_of_ends if step == last else number * (step + 1)
                attempts[step] += ends - starts
                cpus[step] += (ends - starts) * runs.shape.cpu_milli
                memory[step] += (ends - starts) * runs.shape.memory
                gpus[step] += (ends - starts) * runs.shape.gpu_milli
        held = [Shape(round(cpus[step]), round(memory[step]), round(gpus[step])) for step in range(steps)]
        return cls(since, attempts, held)


class Summaries:
    def __init__(self, job_cache: JobCache, store: Store, logs: LogStore) -> None:
        self._store = store
        self._logs = logs
        self._job_cache = job_cache
        self._reader = store.reader
        self._events = store.events
        self._summaries = store.summaries
        self._scans = ScanCache()

    async def jobs(self, search: JobSearch, state: str | None, newest: int, limit: int) -> list[JobView]:
        """The matching jobs, from the id `newest` downwards."""

        def find() -> list[JobView]:
            job_ids = self._summaries.job_ids(search, state, newest, limit)
            return [view for job_id in job_ids if (view := self._reader.view(job_id))]

        return await asyncio.to_thread(find)

    async def job_counts(self, search: JobSearch) -> ScanResult[dict[str, int]]:
        # Retention removes jobs without an event, so time alone also makes a new version. A text search is slow.
        version = self._events.last_sequence(), time.monotonic() // (60 if search.text else 5)
        return await self._scans.get(("job counts", search), version, partial(self._summaries.job_counts, search))

    def first_task(self, job: Job) -> int:
        return self._job_cache.task_index(job.id, None)

    async def task_map(self, job: Job, first: int, last: int) -> ScanResult[list[Cell]]:
        indexes = self._job_cache.submission(job.id).indexes
        return await self._scans.get(
            ("map", job.id, first, last), job, lambda: _cells_of(job, indexes, first, last, self._summaries)
        )

    async def failures(self, job: Job) -> ScanResult[list[FailureGroup]]:
        if not job.failed:
            return ScanResult([], is_current=True)
        scan = partial(group_failures, self._store, self._logs, job.id)
        return await self._scans.get(("failures", job.id), job.failed, scan)

    async def crashed_workers(self, workers: Job) -> list[Attempt]:
        """The last workers of a pool that crashed, newest first."""
        if not workers.failed:
            return []
        return await asyncio.to_thread(self._summaries.failed_attempts, workers.id, _CRASHES_LISTED)

    async def measures(self, job: Job) -> ScanResult[Measures]:
        ended, queries = job.succeeded + job.failed + job.retried, self._summaries

        def scan() -> Measures:
            sample = queries.measures(job.id, share=_SAMPLE_SIZE / max(ended, 1))
            return Measures(
                durations=sorted(one.duration for one in sample),
                peaks=sorted(one.peak_memory for one in sample if one.peak_memory),
                is_whole=ended <= _SAMPLE_SIZE,
                slowest=queries.slowest(job.id, _EXTREMES),
                largest=queries.largest(job.id, _EXTREMES),
            )

        return await self._scans.get(("measures", job.id), ended, scan)

    async def expected_ends(self, jobs: Iterable[Job]) -> dict[int, float]:
        """When each running job will end at its recent throughput, if a task has ended. The time may be past."""
        active = [job for job in jobs if job.running and job.succeeded + job.failed]
        active = [job for job in active if not (job.is_stopping or job.policy.held)]
        ends = await asyncio.to_thread(lambda: [self._expected_end(job) for job in active]) if active else []
        return {job.id: end for job, end in zip(active, ends, strict=True) if end}

    async def placed_attempts(self, job: Job, last: int, limit: int) -> list[Attempt]:
        """The attempts that have started or ended on a node, from the task `last` downwards."""
        return await asyncio.to_thread(self._summaries.placed_attempts, job.id, last, limit)

    async def events_before(self, job: Job, sequence: int, limit: int) -> list[tuple[int, Event]]:
        """Newest first."""
        if not job.is_internal and self._events.has_lost_some(job.id):
            raise Pruned(f"retention has removed the events of {job.title}.")
        return await asyncio.to_thread(self._events.before, sequence, job.id, limit)

    async def usage(self, node: str | None, span: float) -> ScanResult[Usage]:
        """The use of one node or of all in the last `span` seconds, computed from the stored attempts."""
        return await self._usage(("usage", node), span, partial(self._summaries.runs_on, node))

    async def workers_running(self, workers: Job, span: float) -> ScanResult[Usage]:
        return await self._usage(("running", workers.id), span, partial(self._summaries.runs_of, workers.id))

    async def workers_busy(self, workers: Job, span: float) -> ScanResult[Usage]:
        return await self._usage(("busy", workers.id), span, partial(self._summaries.runs_in_workers, workers.id))

    async def _usage(self, key: Hashable, span: float, runs_in: Callable[[Period], list[Runs]]) -> ScanResult[Usage]:
        step = span / _USAGE_STEPS
        until = time.time() // min(step, 60) * min(step, 60)
        period = Period(until - span, until, step)
        return await self._scans.get(
            (key, span), until, lambda: Usage.from_runs(runs_in(period), period.since, _USAGE_STEPS)
        )

    def _expected_end(self, job: Job) -> float | None:
        recent = self._summaries.recent_tasks(job.id, max(_RECENT_PER_SLOT * job.running, _LEAST_RECENT))
        if recent is None:
            return None
        seconds_per_task = (recent.last_end - recent.first_start) / recent.task_count
        return recent.last_end + max(job.unfinished * seconds_per_task, recent.mean_duration)


def _cells_of(job: Job, indexes: IndexSet, first: int, last: int, queries: SummaryQueries) -> list[Cell]:
    """Counts the tasks from `first` to `last` by state, in cells of equal size.

    Most tasks succeed, so only the others are read. Any task before `job.next_task` that is not among them has
    succeeded, and any after it has no attempt.
    """
    ranges = indexes.between(first, last)
    *positions, total = accumulate(map(len, ranges), initial=0)
    handed_out = sum(bisect_left(part, job.next_task) for part in ranges)

    def index_at(position: int) -> int:
        number = bisect_right(positions, position) - 1
        return ranges[number][position - positions[number]]

    width = next(n * 10**power for power in count() for n in (1, 2, 5) if n * 10**power * _MOST_CELLS >= total)
    cells = []
    for batch in _cut(range(total), max(_TASKS_PER_READ, width)):
        found = queries.unsuccessful_tasks(job.id, index_at(batch[0]), index_at(batch[-1]))
        for part in _cut(batch, width):
            low, high = index_at(part[0]), index_at(part[-1])
            counts = Counter({state: _between(tasks, low, high) for state, tasks in found.items()})
            others = sum(_between(tasks, low, min(high, job.next_task - 1)) for tasks in found.values())
            counts[TaskState.SUCCEEDED] = len(range(part.start, min(part.stop, handed_out))) - others
            counts[TaskState.CANCELLED if job.is_stopping else TaskState.PENDING] += len(part) - counts.total()
            cells.append(Cell(low, high, +counts))
    return cells


def _cut(whole: range, length: int) -> list[range]:
    return [whole[start : start + length] for start in range(0, len(whole), length)]


def _between(ordered: list[int], low: int, high: int) -> int:
    return max(bisect_right(ordered, high) - bisect_left(ordered, low), 0)
