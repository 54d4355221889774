"""Removes old jobs, logs and events, in the order in which the jobs ended. It touches no unfinished job.

A pool may never end, so each of its workers that has ended is treated like a job. Each step is short, and commits go
between the steps.
"""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Sequence

from batchctl.app.commits.loop import CommitLoop
from batchctl.app.config.settings import Settings
from batchctl.app.maintenance.sweeper import Sweeper
from batchctl.data.log_segments import AttemptKey
from batchctl.data.log_store import LogStore
from batchctl.store.blobs import artifacts_of
from batchctl.store.retention import SMALL_JOB_BYTES, Ending
from batchctl.store.store import Store

logger = logging.getLogger(__name__)

_JOBS_A_STEP = 100
_MIN_AGE = 2.0  # Nothing of a job is removed this soon after its end, so those who waited for it can read it.
_LONGEST_SLEEP = 3600.0


class Retention:
    def __init__(self, settings: Settings, store: Store, logs: LogStore, commits: CommitLoop, sweeper: Sweeper) -> None:
        self._settings = settings
        self._commits = commits
        self._pruner = store.pruner
        self._retention = store.retention
        self._events = store.events
        self._blobs = store.blobs
        self._sweeper = sweeper
        self._logs = logs
        self._measured_to = 0  # the position in `endings` up to which the logs have been measured
        self._has_removed = False
        self._next_expiry = 0.0

    async def prune(self) -> float:
        """Removes what is due. Returns when more will be."""
        self._has_removed = False
        self._next_expiry = time.time() + _LONGEST_SLEEP
        # In turns, so that under a steady stream of jobs none of the three waits for ever.
        while any([await self._prune_jobs(), await self._prune_logs(), await self._prune_events()]):
            pass
        if self._has_removed:
            while await self._commits.write(self._pruner.forget_deleted_jobs):
                pass
            await self._sweeper.shrink_database()
        return self._next_expiry

    async def _prune_jobs(self) -> bool:
        """Like `_prune_logs` and `_prune_events`, it takes one step, and returns whether another is due at once."""
        oldest = self._retention.endings_after(0, _JOBS_A_STEP)
        by_count = by_size = 0
        if (most_jobs := self._settings.keep_jobs_count) is not None:
            excess = await asyncio.to_thread(self._retention.ended_job_count) - most_jobs
            by_count = _count_to_free(excess, [0 if ending.is_deleted else 1 for ending in oldest])
        if (most_bytes := self._settings.keep_database_size) is not None:
            large = self._retention.large_jobs(_job_ids(oldest))  # Their sizes are not known, so one may be enough.
            excess = await asyncio.to_thread(self._retention.database_bytes) - most_bytes
            by_size = _count_to_free(excess, [math.inf if one.job_id in large else SMALL_JOB_BYTES for one in oldest])

        if ended := self._due(oldest, self._settings.keep_jobs_for, max(by_count, by_size)):
            await self._commits.apply(lambda state, _: state.decision.deleted.update(_job_ids(ended)))
            if workers := _workers(ended):
                await self._sweeper.remove_logs([], workers)
            await self._remove_events(ended)
            await self._sweeper.sweep()
            await self._commits.write(self._pruner.forget_endings, ended[-1].position)
            logger.debug("removed old jobs", extra={"count": len(ended)})
        may_still_be_too_large = 0 < by_size <= len(ended)
        return len(ended) == _JOBS_A_STEP or may_still_be_too_large

    async def _prune_logs(self) -> bool:
        age = self._settings.keep_logs_for
        most_bytes = self._settings.keep_logs_size
        if age is None and most_bytes is None:
            return False
        if most_bytes is not None:
            await self._measure_logs()
        oldest = self._retention.endings_after(self._retention.logs_pruned_to(), _JOBS_A_STEP)
        surplus = 0
        if most_bytes is not None:
            excess = await asyncio.to_thread(self._retention.log_bytes) - most_bytes
            surplus = _count_to_free(excess, [ending.log_bytes or 0 for ending in oldest])
        if ended := self._due(oldest, age, surplus):
            await self._sweeper.remove_logs(_job_ids(ended), _workers(ended))
            await self._commits.write(self._pruner.note_logs_pruned, ended[-1].position)
        return len(ended) == _JOBS_A_STEP

    async def _prune_events(self) -> bool:
        age = self._settings.keep_events_for
        most_events = self._settings.keep_events_count
        if age is None and most_events is None:
            return False
        oldest = self._retention.endings_after(self._retention.events_pruned_to(), _JOBS_A_STEP)
        surplus = 0
        if most_events is not None and self._events.count() > most_events:
            counts = await asyncio.to_thread(self._events.counts_of, _job_ids(oldest))
            excess = self._events.count() - most_events
            surplus = _count_to_free(excess, [counts.get(ending.job_id, 0) for ending in oldest])
        if ended := self._due(oldest, age, surplus):
            await self._remove_events(ended)
        return len(ended) == _JOBS_A_STEP

    def _due(self, oldest: list[Ending], age: float | None, surplus: int) -> list[Ending]:
        """The first `surplus` of `oldest`, and those older than `age`. It notes when the next one will be due."""
        now = time.time()
        due: list[Ending] = []
        for ending in oldest:
            keep_for = 0 if len(due) < surplus else age
            if keep_for is None:
                break
            if (expiry := ending.ended_at + max(keep_for, _MIN_AGE)) > now:
                self._next_expiry = min(self._next_expiry, expiry)
                break
            due.append(ending)
        self._has_removed |= bool(due)
        return due

    async def _remove_events(self, ended: list[Ending]) -> None:
        while await self._commits.write(self._pruner.prune_events, ended):
            pass

    async def _measure_logs(self) -> None:
        """Stores the size of the logs of each job that has ended since the last call."""
        last = self._retention.last_position()
        while self._measured_to < last and (sizes := await asyncio.to_thread(self._next_log_sizes)):
            await self._commits.write(self._pruner.note_log_bytes, sizes)
            self._measured_to = max(sizes)

    def _next_log_sizes(self) -> dict[int, int]:
        """By position in `endings`. Blocks."""
        ended = self._retention.endings_after(self._measured_to, 10 * _JOBS_A_STEP, unmeasured=True)
        in_segments = self._bytes_in_segments(ended)
        return {one.position: self._bytes_in_files(one) + in_segments[one.job_id, one.worker] for one in ended}

    def _bytes_in_segments(self, ended: list[Ending]) -> Counter[tuple[int, int | None]]:
        """By job id and worker, which is None for a whole job."""
        workers = _workers(ended)
        sizes: Counter[tuple[int, int | None]] = Counter()
        for segment in self._logs.segments_of(workers).union(self._retention.log_segments_of(_job_ids(ended))):
            for attempt, size in self._logs.segments.sizes_in(segment):
                job_id, index, _ = attempt
                sizes[job_id, index if attempt in workers else None] += size
        return sizes

    def _bytes_in_files(self, ending: Ending) -> int:
        if ending.worker is not None:
            return self._logs.disk_usage((ending.job_id, ending.worker, 0))
        return self._logs.disk_usage_of_job(ending.job_id) + self._blobs.bytes_held(artifacts_of(ending.job_id))


def _count_to_free(excess: int, shares: Sequence[float]) -> int:
    """How many of the oldest jobs must go for a total to fall by `excess`. `shares` is what each adds to the total."""
    freed = 0.0
    for count, share in enumerate(shares):
        if freed >= excess:
            return count
        freed += share
    return len(shares)


def _workers(endings: list[Ending]) -> set[AttemptKey]:
    return {(ending.job_id, ending.worker, 0) for ending in endings if ending.worker is not None}


def _job_ids(endings: list[Ending]) -> list[int]:
    return [ending.job_id for ending in endings if ending.worker is None]
