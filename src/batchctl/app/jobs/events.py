"""Reads and follows the history of events, of one job or of the whole server."""

import asyncio
from collections.abc import AsyncIterator

from batchctl.app.access.visibility import EventFilter
from batchctl.app.commits.loop import CommitLoop
from batchctl.app.commits.watchers import ANY_JOB, Watchers
from batchctl.core.model.events import Event, JobEvent
from batchctl.core.model.principal import Owned, Principal
from batchctl.errors import Pruned
from batchctl.spec import checks
from batchctl.store.event_log import EventLog
from batchctl.store.job_cache import JobCache
from batchctl.store.rows import LARGEST_INTEGER

_PAGE_SIZE = 500


class Events:
    def __init__(self, event_log: EventLog, commits: CommitLoop, job_cache: JobCache, watchers: Watchers) -> None:
        self._event_log = event_log
        self._commits = commits
        self._job_cache = job_cache
        self._watchers = watchers

    async def read(
        self, job_id: int | None, after: int, by: Principal, *, follow: bool
    ) -> AsyncIterator[tuple[int, Event]]:
        """Yields each event that the caller may see, with its sequence number, from the one that follows `after`."""
        if job_id is not None:
            by.check_may_read(self._job_cache.job(job_id))
        checks.check_not_negative("after_sequence", after)
        is_visible = EventFilter(by, self._owner_of)
        # A caller who gives no sequence number asks for what is kept, so earlier pruning is no error.
        pruned_before = self._event_log.last_pruned_sequence() if job_id is None and not after else 0
        with self._watchers.watch(ANY_JOB if job_id is None else job_id) as watch:
            while True:
                # Checked before the read: a job's last events are committed along with its final state.
                has_ended = job_id is not None and self._job_cache.job(job_id).state.is_final
                page = await asyncio.to_thread(self._read_page, job_id, after, pruned_before)
                for sequence, event in page:
                    after = sequence
                    if is_visible(event):
                        yield sequence, event
                if len(page) < _PAGE_SIZE:
                    if has_ended or not follow:
                        return
                    await watch.changed()

    def _read_page(self, job_id: int | None, after: int, pruned_before: int) -> list[tuple[int, Event]]:
        page = self._event_log.after(after, job_id, _PAGE_SIZE)
        last_pruned = self._event_log.last_pruned_sequence()
        if last_pruned > max(after, pruned_before):
            if job_id is None:
                raise Pruned(
                    f"retention or a restore has removed events after {after}. Go on from {last_pruned}.",
                    field="after_sequence",
                )
            if self._event_log.has_lost_some(job_id):
                raise Pruned(f"retention has removed the events of job {job_id}.", field="job_id")
        return page

    def _owner_of(self, job_id: int) -> Owned | None:
        if live := self._commits.state.live.get(job_id):
            return live.job
        if job := self._job_cache.find([job_id]).get(job_id):
            return job
        # The job has been deleted, and its last event names its owner.
        last = self._event_log.before(LARGEST_INTEGER, job_id, limit=1)
        return next((event.owner for _, event in last if isinstance(event, JobEvent)), None)
