"""What can be said of many jobs or tasks at once. Whatever has to scan for it is cached."""

import asyncio
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import partial

from batchctl.app.commits.committed import Committed
from batchctl.app.dashboard import task_map
from batchctl.app.dashboard.scans import ScanCache, ScanResult
from batchctl.app.dashboard.usage import Usage
from batchctl.core.errors import Pruned
from batchctl.core.events import Event
from batchctl.core.records import Attempt, Job
from batchctl.core.transitions import JobState
from batchctl.store.store import Store
from batchctl.store.summary_queries import Measure, Period, Runs
from batchctl.store.views import FailureGroup

_SAMPLE_SIZE = 10_000
_EXTREMES = 3
_USAGE_STEPS = 120
# The pace is taken over several rounds of a job's slots, so that it does not swing with each.
_PACE_ROUNDS, _LEAST_FOR_PACE = 5, 1000


@dataclass(frozen=True, slots=True)
class Measures:
    """Of the attempts that ran to their end."""

    durations: list[float]  # in order, like the peaks of memory
    peaks: list[int]
    is_whole: bool  # Otherwise those are of a sample.
    slowest: list[Measure]  # of all, like the largest
    largest: list[Measure]


class Summaries:
    def __init__(self, committed: Committed, store: Store) -> None:
        self._committed = committed
        self._reader = store.reader
        self._events = store.events
        self._summaries = store.summaries
        self._scans = ScanCache()

    async def job_counts(self) -> ScanResult[dict[JobState, int]]:
        # Retention removes jobs without an event, so time alone also makes a new version.
        version = self._events.last_sequence(), time.monotonic() // 5
        return await self._scans.get("job counts", version, self._summaries.job_counts)

    def first_task(self, job: Job) -> int:
        return self._committed.task_index(job.id, None)

    async def task_map(self, job: Job, first: int, last: int) -> ScanResult[list[task_map.Cell]]:
        indexes = self._committed.submission(job.id).indexes
        return await self._scans.get(
            ("map", job.id, first, last), job, lambda: task_map.cells_of(job, indexes, first, last, self._summaries)
        )

    async def failures(self, job: Job) -> ScanResult[list[FailureGroup]]:
        if not job.failed:
            return ScanResult([], is_current=True)
        return await self._scans.get(("failures", job.id), job.failed, lambda: self._reader.failure_groups(job.id))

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
        """When the jobs will end if they go on at their latest pace, for those that have one. It may be past."""
        going = [job for job in jobs if job.running and job.succeeded + job.failed]
        going = [job for job in going if not (job.is_stopping or job.policy.held)]
        ends = await asyncio.to_thread(lambda: [self._expected_end(job) for job in going]) if going else []
        return {job.id: end for job, end in zip(going, ends, strict=True) if end}

    async def placed_attempts(self, job: Job, last: int, limit: int) -> list[Attempt]:
        """Those that have started or ended on a node, from the task `last` backwards."""
        return await asyncio.to_thread(self._summaries.placed_attempts, job.id, last, limit)

    async def events_before(self, job: Job, sequence: int, limit: int) -> list[tuple[int, Event]]:
        """Newest first."""
        if self._events.has_lost_some(job.id):
            raise Pruned(f"retention has removed the events of {job.title}.")
        return await asyncio.to_thread(self._events.before, sequence, job.id, limit)

    async def usage(self, node: str | None, span: float) -> ScanResult[Usage]:
        """Of one node or of all, in the last `span` seconds. It is worked out from the attempts that are kept."""
        return await self._usage(("usage", node), span, partial(self._summaries.runs_on, node))

    async def workers_running(self, workers: Job, span: float) -> ScanResult[Usage]:
        return await self._usage(("running", workers.id), span, partial(self._summaries.runs_of, workers.id))

    async def workers_busy(self, workers: Job, span: float) -> ScanResult[Usage]:
        return await self._usage(("busy", workers.id), span, partial(self._summaries.runs_in_workers, workers.id))

    async def _usage(self, key: Hashable, span: float, runs_in: Callable[[Period], list[Runs]]) -> ScanResult[Usage]:
        step = span / _USAGE_STEPS
        until = time.time() // min(step, 60) * min(step, 60)
        period = Period(until - span, until, step)
        return await self._scans.get((key, span), until, lambda: Usage.of(runs_in(period), period.since, _USAGE_STEPS))

    def _expected_end(self, job: Job) -> float | None:
        pace = self._summaries.pace(job.id, max(_PACE_ROUNDS * job.running, _LEAST_FOR_PACE))
        if pace is None:
            return None
        seconds_per_task = (pace.last_end - pace.first_start) / pace.task_count
        return pace.last_end + max(job.unfinished * seconds_per_task, pace.mean_duration)
