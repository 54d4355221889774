"""Everything that reads jobs. Lookups by key run on the event loop, and scans off it."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import suppress
from dataclasses import replace

from batchctl.app.committed import Committed
from batchctl.app.watchers import ANY_JOB, Watchers
from batchctl.core.errors import unknown_job
from batchctl.core.events import Event
from batchctl.core.records import Attempt, AttemptId, Job
from batchctl.core.spec import JobSpec
from batchctl.store.reader import Reader
from batchctl.store.views import JobFilter, JobView

_SCAN_SIZE = 500


class Queries:
    def __init__(self, committed: Committed, reader: Reader, watchers: Watchers) -> None:
        self._committed = committed
        self._reader = reader
        self._watchers = watchers

    def job(self, job_id: int) -> Job:
        return self._committed.job(job_id)

    def find(self, job_ids: Collection[int]) -> dict[int, Job]:
        return self._committed.find(job_ids)

    def newest_job_id(self) -> int | None:
        return self._reader.newest_job_id()

    def view(self, job_id: int) -> JobView:
        if view := self._reader.view(job_id):
            return view
        raise unknown_job(job_id)

    def spec(self, job_id: int) -> JobSpec:
        return self._committed.submission(job_id).spec

    async def views(self, wanted: JobFilter, limit: int) -> list[JobView]:
        """Newest first."""
        return await asyncio.to_thread(self._reader.views, wanted, limit)

    async def all_views(self, wanted: JobFilter) -> AsyncIterator[JobView]:
        while views := await self.views(wanted, _SCAN_SIZE):
            for view in views:
                yield view
            wanted = replace(wanted, max_id=views[-1].job.id - 1)

    async def attempts_after(self, after: AttemptId, limit: int) -> list[Attempt]:
        self.job(after.job_id)
        return await asyncio.to_thread(self._reader.attempts_after, after, limit)

    def exit_codes(self, job_id: int) -> list[int | None]:
        """One a task, once the job has ended."""
        job = self.job(job_id)
        return [job.exit_code] if job.state.is_final else []

    async def wait(self, job_id: int, timeout: float | None = None) -> None:
        """Returns when the job has ended, or the time is up."""
        with self._watchers.watch(job_id) as watch, suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not self.job(job_id).state.is_final:
                    await watch.changed()

    async def events(self, job_id: int | None, after: int, follow: bool) -> AsyncIterator[tuple[int, Event]]:
        with self._watchers.watch(ANY_JOB if job_id is None else job_id) as watch:
            while True:
                # Looked at before the read: a job's last events are committed along with its final state.
                has_ended = job_id is not None and self.job(job_id).state.is_final
                events = await asyncio.to_thread(self._reader.events_after, after, job_id, _SCAN_SIZE)
                for after, event in events:
                    yield after, event
                if len(events) < _SCAN_SIZE:
                    if has_ended or not follow:
                        return
                    await watch.changed()
