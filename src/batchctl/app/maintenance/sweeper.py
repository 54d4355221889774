"""Removes what deleted jobs leave: their logs, attempts, lists and blobs, and the space that those took.

The store remembers what is left to do, so a sweep that is cut short goes on under the next server.
"""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from batchctl.app.commits.loop import CommitLoop
from batchctl.app.commits.watchers import Watchers
from batchctl.app.files.blobs import Blobs
from batchctl.core.model.decision import Decision
from batchctl.data.log_segments import AttemptKey
from batchctl.data.log_store import LogStore
from batchctl.engines.engine import Engine
from batchctl.home import Home
from batchctl.runner.files import remove_tree
from batchctl.store.blobs import artifacts_of, calls_of
from batchctl.store.store import Store

SWEEP_REQUESTED = "sweep requested"
_JOBS_A_STEP = 100
_LONGEST_WAIT = 3.0


class Sweeper:
    def __init__(
        self,
        home: Home,
        store: Store,
        logs: LogStore,
        blobs: Blobs,
        commits: CommitLoop,
        watchers: Watchers,
        engine: Engine,
    ) -> None:
        self._scratch = home.scratch
        self._users_scratch = home.users / home.scratch.name
        self._pruner = store.pruner
        self._retention = store.retention
        self._logs = logs
        self._engine = engine
        self._blob_collector = blobs.collector
        self._commits = commits
        self._watchers = watchers
        self._sweeping = asyncio.Lock()
        self._next_sweep = asyncio.Event()  # set once it is over

    @asynccontextmanager
    async def sweep_afterwards(self) -> AsyncIterator[None]:
        """For a block that deletes jobs. Asks for a sweep when it ends, and waits for that a few seconds at most."""
        try:
            yield
        except asyncio.CancelledError:  # The caller has hung up, perhaps during the commit of the deletion.
            self._watchers.wake([SWEEP_REQUESTED])
            raise
        self._watchers.wake([SWEEP_REQUESTED])
        with suppress(TimeoutError):
            await asyncio.wait_for(self._next_sweep.wait(), _LONGEST_WAIT)

    async def sweep_and_shrink(self) -> None:
        """A duty."""
        this_sweep, self._next_sweep = self._next_sweep, asyncio.Event()
        try:
            await self.sweep()
            await self.shrink_database()
        finally:
            this_sweep.set()

    async def sweep(self) -> None:
        async with self._sweeping:
            while job_ids := self._retention.jobs_to_sweep(_JOBS_A_STEP):
                await self.remove_logs(job_ids)
                await self._blob_collector.release_outputs(job_ids)
                await self._blob_collector.release([calls_of(job_id) for job_id in job_ids])
                while await self._commits.write(self._pruner.sweep_attempts, job_ids):
                    pass
            while hashes := self._retention.hashes_to_sweep():
                await self._blob_collector.release_named(hashes.values())
                await self._commits.write(self._pruner.sweep_lists, hashes)
            while await self._commits.write(self._pruner.forget_requests):
                pass

    async def shrink_database(self) -> None:
        while await self._commits.write(self._pruner.shrink):
            pass

    async def remove_logs(self, job_ids: Collection[int], workers: Collection[AttemptKey] = ()) -> None:
        """Removes the logs of whole jobs, with their artifacts and scratch directories, and those of single workers."""
        await asyncio.gather(self._engine.erase_logs(), asyncio.to_thread(self._remove_files, set(job_ids), workers))
        await self._blob_collector.release([artifacts_of(job_id) for job_id in job_ids])

    def _remove_files(self, job_ids: set[int], workers: Collection[AttemptKey]) -> None:
        self._logs.remove(workers)
        self._logs.segments.remove(self._retention.log_segments_of(job_ids), lambda attempt: attempt[0] in job_ids)
        for job_id in job_ids:
            for directory in self._directories_of(job_id):
                remove_tree(directory)

    def set_aside_stale_files(self, decision: Decision) -> None:
        """Renames any files that exist already for a new job's id.

        That happens if somebody has copied an older database back by hand, so that ids are handed out again.
        """
        for job_id in decision.submissions:
            if self._logs.has_job(job_id) or os.access(f"{self._scratch}/{job_id}", os.F_OK):
                for directory in filter(Path.exists, self._directories_of(job_id)):
                    directory.rename(f"{directory}.before-{time.time_ns()}")

    def _directories_of(self, job_id: int) -> tuple[Path, ...]:
        return self._logs.job_directory(job_id), self._scratch / str(job_id), self._users_scratch / str(job_id)
