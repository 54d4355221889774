"""Reads and changes jobs that exist: status, wait, cancel, hold, signal and delete. `submitting` makes new ones.

A change returns once it is committed. A scan of the store runs off the event loop.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import suppress
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from batchctl.app.access import visibility
from batchctl.app.commits.loop import CommitLoop
from batchctl.app.commits.watchers import ANY_JOB, WRITABILITY, Watchers, end_of
from batchctl.app.maintenance.sweeper import Sweeper
from batchctl.core.inputs import jobs
from batchctl.core.model.principal import Owner, Principal
from batchctl.core.model.records import Job
from batchctl.core.scheduler import job_prefetch
from batchctl.core.scheduler.wait_reasons import WaitReason, wait_reason
from batchctl.core.state.state import State
from batchctl.errors import NotFound, Unavailable, unknown_job
from batchctl.spec import checks, limits
from batchctl.spec.spec import JobSpec, SignalTarget
from batchctl.store.deleted_jobs import DeletedJob
from batchctl.store.job_cache import JobCache, Outcome
from batchctl.store.reader import JobFilter, JobView
from batchctl.store.store import Store

_SCAN_SIZE = 500
_IDS_SHOWN = 5
_RECALL_TIMEOUT = 2.0  # A change to a prefetched job waits this long for a runner that does not answer.
_Result = TypeVar("_Result")


class JobStatus(NamedTuple):
    view: JobView
    wait_reason: WaitReason | None


class Jobs:
    def __init__(
        self, store: Store, job_cache: JobCache, commits: CommitLoop, watchers: Watchers, sweeper: Sweeper
    ) -> None:
        self._reader = store.reader
        self._job_cache = job_cache
        self._commits = commits
        self._watchers = watchers
        self._sweeper = sweeper

    async def cancel(self, job_ids: Collection[int], by: Principal) -> list[int]:
        """Cancels all of the jobs, or none if one is unknown. Returns those that had not been stopped yet."""
        checks.check_count("job_ids", job_ids, limits.IDS_PER_REQUEST)
        if unknown := sorted(set(job_ids) - self._job_cache.find(job_ids).keys()):
            shown = ", ".join(map(str, unknown[:_IDS_SHOWN]))
            more = f" and {len(unknown) - _IDS_SHOWN:,} more" if len(unknown) > _IDS_SHOWN else ""
            raise NotFound(f"there is no job {shown}{more}, so none was cancelled.", field="job_ids")
        return await self.cancel_known(job_ids, by)

    async def cancel_known(
        self, job_ids: Collection[int], by: Principal, also: Callable[[Job], bool] | None = None
    ) -> list[int]:
        """As `cancel`, but skips unknown ids. It also cancels the jobs that `also` selects, where the caller may."""

        def change(state: State, now: float) -> list[int]:
            selected = list(job_ids)
            if also:
                selected += [live.job.id for live in state.live.values() if by.may_change(live.job) and also(live.job)]
            return jobs.on_cancel(state, selected, by, now)

        cancelled = await self._commits.apply(change, by)
        await self._recall(cancelled)
        return cancelled

    async def cancel_running(self, by: Principal) -> None:
        """Starts nothing more, cancels every job that has an attempt on a node, and waits until those have ended."""

        def change(state: State, now: float) -> list[int]:
            running = [live.job.id for live in state.live.values() if live.on_nodes and not live.job.is_internal]
            jobs.on_cancel(state, running, by, now)
            return running

        self._commits.stop_dispatching()
        await self._recall(list(self._commits.state.prefetched_jobs))
        for job_id in await self._commits.apply(change, by):
            with suppress(NotFound):  # It has ended, and was deleted at once.
                await self.wait(job_id)

    async def cancel_task(self, job_id: int, index: int, by: Principal) -> None:
        self._job_cache.task_index(job_id, index)
        await self._apply_to(job_id, by, lambda state, job, by, now: jobs.on_cancel_task(state, job, index, by, now))

    async def hold(self, job_id: int, by: Principal) -> None:
        """Returns once each task that was already sent to a node has been recalled, or is known to have started."""
        await self._apply_to(job_id, by, jobs.on_hold)
        await self._wait_while(lambda state: jobs.has_unanswered_recalls(state, job_id))
        if (job := self.job(job_id)).state.is_final:
            raise jobs.too_late(job, "held")

    async def release(self, job_id: int, by: Principal) -> None:
        await self._apply_to(job_id, by, jobs.on_release)

    async def update(self, job_id: int, priority: int | None, max_parallel: int | None, by: Principal) -> None:
        checks.check_range("priority", priority or 0, 0, limits.HIGHEST_PRIORITY)
        checks.check_not_negative("max_parallel", max_parallel or 0)
        await self._apply_to(
            job_id, by, lambda state, job, by, now: jobs.on_update(state, job, priority, max_parallel, by, now)
        )

    async def signal(self, job_id: int, index: int | None, number: int, target: SignalTarget, by: Principal) -> int:
        """Returns the number of tasks that it was sent to."""
        self._job_cache.task_index(job_id, index)
        await self._recall_before_change(job_id, by)
        return await self._apply_to(
            job_id, by, lambda state, job, by, _: jobs.on_signal(state, job, index, number, by, target)
        )

    async def requeue(self, job_id: int, index: int | None, by: Principal) -> int:
        """Returns the number of tasks that are being stopped."""
        self._job_cache.task_index(job_id, index)
        await self._recall_before_change(job_id, by)
        return await self._apply_to(job_id, by, lambda state, job, by, _: jobs.on_requeue(state, job, index, by))

    async def delete(self, job_id: int, by: Principal) -> None:
        await self._recall_before_change(job_id, by)
        async with self._sweeper.sweep_afterwards():
            await self._apply_to(job_id, by, jobs.on_delete)

    def job(self, job_id: int) -> Job:
        return self._job_cache.job(job_id)

    def readable(self, job_id: int, by: Principal) -> Job:
        """Returns the job, or raises Forbidden. Call it before showing a job's spec, tasks, logs or artifacts."""
        job = self._job_cache.job(job_id)
        by.check_may_read(job)
        return job

    def find(self, job_ids: Collection[int]) -> dict[int, Job]:
        return self._job_cache.find(job_ids)

    def outcomes_or_jobs(self, job_ids: Collection[int]) -> dict[int, Outcome | Job]:
        return self._job_cache.outcomes_or_jobs(job_ids)

    def newest_job_id(self, owner: Owner | None = None) -> int | None:
        return self._reader.newest_job_id(owner)

    def view(self, job_id: int) -> JobView:
        return self._job_cache.view(job_id)

    def status(self, job_id: int, by: Principal) -> JobStatus:
        """The job as this caller may see it, and why it waits."""
        return self._status_of(self.view(job_id), by)

    def _status_of(self, view: JobView, by: Principal) -> JobStatus:
        view = visibility.view_for(by, view)
        return JobStatus(view, None if view.is_redacted else self.wait_reason(view.job.id))

    def spec(self, job_id: int) -> JobSpec:
        """The job's spec as it was submitted."""
        return self._job_cache.submission(job_id).spec

    def current_spec(self, job: Job) -> JobSpec:
        """The job's spec as it now applies: with what its user's limit imposed, and with later holds and updates."""
        spec = self.spec(job.id)
        return replace(spec, policy=job.policy, timeout=spec.timeout or job.policy.imposed_timeout)

    async def views(self, wanted: JobFilter, limit: int) -> list[JobView]:
        """Newest first."""
        return await asyncio.to_thread(self._reader.views, wanted, limit)

    async def statuses(self, wanted: JobFilter, limit: int, by: Principal) -> list[JobStatus]:
        views = await self.views(replace(wanted, confined_to=by.confined_to), limit)
        return [self._status_of(view, by) for view in views]

    async def all_views(self, wanted: JobFilter) -> AsyncIterator[JobView]:
        while views := await self.views(wanted, _SCAN_SIZE):
            for view in views:
                yield view
            wanted = replace(wanted, max_id=views[-1].job.id - 1)

    async def deleted_from_pipeline(self, pipeline_id: int) -> list[DeletedJob]:
        return await asyncio.to_thread(self._reader.deleted.of_pipeline, pipeline_id)

    def wait_reason(self, job_id: int) -> WaitReason | None:
        return wait_reason(self._commits.state, job_id, time.time())

    async def wait(self, job_id: int, timeout: float | None = None) -> None:
        """Returns when the job has ended, or the time is up."""
        with self._watchers.watch(end_of(job_id)) as watch, suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not self.job(job_id).state.is_final:
                    await watch.changed()

    async def writability(self) -> AsyncIterator[bool]:
        """Yields whether the database can be written: once at the start, and again whenever that changes."""
        with self._watchers.watch(WRITABILITY) as watch, suppress(Unavailable):
            while True:
                yield self._commits.is_writable
                await watch.changed()

    async def _apply_to(
        self, job_id: int, by: Principal, change: Callable[[State, Job, Principal, float], _Result]
    ) -> _Result:
        """Commits a change to one job, and recalls the job if it was prefetched."""

        def to_the_job(state: State, now: float) -> _Result:
            job = self._commits.find(job_id)
            if job is None:
                raise unknown_job(job_id)
            return change(state, job, by, now)

        result = await self._commits.apply(to_the_job, by)
        # Recall only after the change. A job that is to be held could otherwise come back and get a free slot first.
        await self._recall([job_id])
        return result

    async def _recall_before_change(self, job_id: int, by: Principal) -> None:
        """For a change that depends on whether the job has started. If it was prefetched, only its node knows."""
        if (live := self._commits.state.prefetched_jobs.get(job_id)) and by.may_change(live.job):
            await self._recall([job_id])

    async def _recall(self, job_ids: list[int]) -> None:
        """Returns when each of these jobs that is prefetched has come back from its node, or has started."""
        if prefetched := job_prefetch.prefetched_among(self._commits.state, job_ids):
            await self._commits.apply(lambda state, _: job_prefetch.on_recall(state, prefetched))
            await self._wait_while(lambda state: bool(job_prefetch.prefetched_among(state, prefetched)))

    async def _wait_while(self, awaits_node: Callable[[State], bool]) -> None:
        with self._watchers.watch(ANY_JOB) as watch, suppress(TimeoutError):
            async with asyncio.timeout(_RECALL_TIMEOUT):
                while await self._commits.read(awaits_node):
                    await watch.changed()
