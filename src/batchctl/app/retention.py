"""Removes old jobs, logs and events, from the job that ended first. It touches no job that has not ended.

Each step is short, and commits go between the steps. Without a setting it never wakes.
"""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from batchctl.app.commits import CommitLoop
from batchctl.app.settings import Settings
from batchctl.app.sweeper import Sweeper
from batchctl.app.watchers import ANY_JOB, Watchers
from batchctl.core.errors import Unavailable
from batchctl.logs.layout import job_directory
from batchctl.store.stock import Ending
from batchctl.store.store import Store

logger = logging.getLogger(__name__)

_JOBS_A_STEP = 100
_JOBS_A_STEP_BY_SIZE = 10  # How much a job takes shows only once it is gone.
_FRESH = 2.0  # Nothing of a job goes sooner than this after its end, so that those who waited for it can read it.
_PAUSE = 1.0
_LONGEST_SLEEP = 3600.0


class Retention:
    def __init__(
        self, settings: Settings, commits: CommitLoop, store: Store, sweeper: Sweeper, watchers: Watchers, logs: Path
    ) -> None:
        self._settings = settings
        self._commits = commits
        self._housekeeper = store.housekeeper
        self._stock = store.stock
        self._sweeper = sweeper
        self._watchers = watchers
        self._logs = logs
        self._measured_to = 0
        self._next_expiry = 0.0

    async def run(self) -> None:
        is_on = any(value is not None for name, value in vars(self._settings).items() if name.startswith("keep_"))
        with self._watchers.watch(ANY_JOB) as watch:
            while is_on:
                self._next_expiry = time.time() + _LONGEST_SLEEP
                try:
                    await self._prune()
                except Unavailable:  # The commit loop has said why.
                    self._next_expiry = 0
                except Exception:
                    logger.exception("retention failed, and will try again")
                await asyncio.sleep(_PAUSE)
                with suppress(TimeoutError, Unavailable):
                    await asyncio.wait_for(watch.changed(), self._next_expiry - time.time())

    async def _prune(self) -> None:
        has_removed, has_more = False, True
        while has_more:  # In turns, so that under a steady stream of jobs none of the three waits for ever.
            counts = [await self._prune_jobs(), await self._prune_logs(), await self._prune_events()]
            has_removed, has_more = has_removed or any(counts), max(counts) >= _JOBS_A_STEP_BY_SIZE
        if has_removed:
            await self._sweeper.give_back_space()

    async def _prune_jobs(self) -> int:
        """Like the next two, it takes one step, and returns how many jobs that was about."""
        count, size, last = (
            self._settings.keep_jobs_count,
            self._settings.keep_database_size,
            self._stock.last_position(),
        )
        excess = _JOBS_A_STEP_BY_SIZE if size is not None and self._stock.database_bytes() > size else 0
        oldest = self._stock.endings_after(0, _JOBS_A_STEP)
        ended = self._due(
            oldest,
            self._settings.keep_jobs_for,
            lambda ending: ending in oldest[:excess] or (count is not None and ending.position <= last - count),
        )
        if ended:
            await self._commits.apply(lambda state, _: state.decision.deleted.update(n.job_id for n in ended))
            await self._remove_events(ended)
            await self._sweeper.sweep()
            await self._commits.write(self._housekeeper.forget_endings, ended[-1].position)
            logger.debug("removed old jobs", extra={"count": len(ended)})
        return len(ended)

    async def _prune_logs(self) -> int:
        size, excess = self._settings.keep_logs_size, 0
        if size is None and self._settings.keep_logs_for is None:
            return 0
        if size is not None:
            await self._measure_logs()
            excess = await asyncio.to_thread(self._stock.log_bytes) - size

        def is_surplus(ending: Ending) -> bool:
            nonlocal excess
            was_over, excess = excess > 0, excess - (ending.log_bytes or 0)
            return was_over

        oldest = self._stock.endings_after(self._stock.logs_pruned_to(), 10 * _JOBS_A_STEP)
        if ended := self._due(oldest, self._settings.keep_logs_for, is_surplus):
            await self._sweeper.remove_logs(ending.job_id for ending in ended)
            await self._commits.write(self._housekeeper.note_logs_pruned, ended[-1].position)
        return len(ended)

    async def _prune_events(self) -> int:
        count = self._settings.keep_events_count
        is_over = count is not None and self._stock.event_count() > count
        oldest = self._stock.endings_after(self._stock.events_pruned_to(), _JOBS_A_STEP)
        surplus = oldest[:_JOBS_A_STEP_BY_SIZE] if is_over else []
        if ended := self._due(oldest, self._settings.keep_events_for, surplus.__contains__):
            await self._remove_events(ended)
        return len(ended)

    def _due(self, oldest: list[Ending], age: float | None, is_surplus: Callable[[Ending], bool]) -> list[Ending]:
        """Those at the start of `oldest` that are to go. It notes when the next one will be."""

        def is_due(ending: Ending) -> bool:
            keep_for = 0 if is_surplus(ending) else age
            if keep_for is None:
                return False
            expiry = ending.ended_at + max(keep_for, _FRESH)
            if expiry > now:
                self._next_expiry = min(self._next_expiry, expiry)
            return expiry <= now

        now = time.time()
        return list(takewhile(is_due, oldest))

    async def _remove_events(self, ended: list[Ending]) -> None:
        while await self._commits.write(self._housekeeper.prune_events, ended):
            pass

    async def _measure_logs(self) -> None:
        def measure() -> dict[int, int]:
            ended = self._stock.endings_after(self._measured_to, 10 * _JOBS_A_STEP, unmeasured=True)
            return {ending.position: sum(_disk_usage(job_directory(self._logs, ending.job_id))) for ending in ended}

        last = self._stock.last_position()
        while self._measured_to < last and (sizes := await asyncio.to_thread(measure)):
            await self._commits.write(self._housekeeper.note_log_bytes, sizes)
            self._measured_to = max(sizes)


def _disk_usage(directory: Path) -> Iterator[int]:
    for parent, _, names in os.walk(directory):
        for name in (".", *names):
            with suppress(OSError):
                yield 512 * os.lstat(f"{parent}/{name}").st_blocks
