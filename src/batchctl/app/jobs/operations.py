"""What callers do with jobs. A change returns once it is committed. A scan of the store runs off the event loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, TypeVar

from msgspec import structs

from batchctl.app.access import visibility
from batchctl.app.commits.committed import Committed, Outcome
from batchctl.app.commits.loop import CommitLoop
from batchctl.app.commits.watchers import ANY_JOB, WRITABILITY, Watchers, end_of
from batchctl.app.maintenance.sweeper import Sweeper
from batchctl.app.submitting.submissions import Submissions
from batchctl.core import jobs, shared_slots
from batchctl.core.events import Event, JobEvent
from batchctl.core.principal import Owned, Owner, Principal
from batchctl.core.records import Job
from batchctl.core.state import State
from batchctl.core.wait_reasons import WaitReason, wait_reason
from batchctl.errors import NotFound, Pruned, Unavailable, unknown_job
from batchctl.spec import checks, limits
from batchctl.spec.spec import JobSpec, Lists, SignalTarget, Submission
from batchctl.store.deleted_jobs import DeletedJob
from batchctl.store.reader import JobFilter, JobView
from batchctl.store.rows import LARGEST_INTEGER
from batchctl.store.store import Store

_SCAN_SIZE = 500
_IDS_SHOWN = 5
_RECALL_TIMEOUT = 2.0  # for a runner that does not answer
_Result = TypeVar("_Result")


class JobStatus(NamedTuple):
    view: JobView
    wait_reason: WaitReason | None


class Jobs:
    def __init__(
        self,
        store: Store,
        committed: Committed,
        commits: CommitLoop,
        watchers: Watchers,
        submissions: Submissions,
        sweeper: Sweeper,
    ) -> None:
        self._reader = store.reader
        self._events = store.events
        self._committed = committed
        self._commits = commits
        self._watchers = watchers
        self._submissions = submissions
        self._sweeper = sweeper

    async def create(self, submission: Submission, lists: Lists, by: Principal) -> tuple[JobStatus, list[str]]:
        """Returns the new job, and warnings about its spec."""
        job_id = await self._submissions.submit(submission, lists, by)
        return self.status(job_id, by), self._submissions.warnings(submission.spec)

    async def cancel(self, job_ids: Collection[int], by: Principal) -> list[int]:
        """Cancels all of the jobs, or none if one is unknown. Returns those that had not been stopped yet."""
        checks.check_count("job_ids", job_ids, limits.IDS_PER_REQUEST)
        if unknown := sorted(set(job_ids) - self._committed.find(job_ids).keys()):
            shown = ", ".join(map(str, unknown[:_IDS_SHOWN]))
            more = f" and {len(unknown) - _IDS_SHOWN:,} more" if len(unknown) > _IDS_SHOWN else ""
            raise NotFound(f"there is no job {shown}{more}, so none was cancelled.", field="job_ids")
        return await self.cancel_known(job_ids, by)

    async def cancel_known(
        self, job_ids: Collection[int], by: Principal, also: Callable[[Job], bool] | None = None
    ) -> list[int]:
        """`also` picks further jobs, of those that the caller may change."""

        def change(state: State, now: float) -> list[int]:
            picked = [n for n, live in state.live.items() if by.may_change(live.job) and also(live.job)] if also else []
            return jobs.on_cancel(state, [*job_ids, *picked], by, now)

        cancelled = await self._commits.apply(change, by)
        await self._recall(cancelled)
        return cancelled

    async def cancel_running(self, by: Principal) -> None:
        """Starts nothing more, cancels every job that has an attempt on a node, and waits until those have ended."""

        def change(state: State, now: float) -> list[int]:
            running = [live.job.id for live in state.live.values() if live.on_nodes and not live.job.is_internal]
            jobs.on_cancel(state, running, by, now)
            return running

        self._commits.is_dispatching = False
        await self._recall(list(self._commits.state.prefetched_jobs))
        for job_id in await self._commits.apply(change, by):
            with suppress(NotFound):  # It has ended, and was deleted at once.
                await self.wait(job_id)

    async def cancel_task(self, job_id: int, index: int, by: Principal) -> None:
        self._committed.task_index(job_id, index)
        await self._apply_to(job_id, by, lambda state, job, by, now: jobs.on_cancel_task(state, job, index, by, now))

    async def abort_added(self, by: Principal) -> None:
        await self._commits.apply(jobs.on_abort_added, by)

    async def hold(self, job_id: int, by: Principal) -> None:
        """Returns when each task that was sent to a node has come back, or shows as started."""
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
        self._committed.task_index(job_id, index)
        await self._learn_if_started(job_id, by)
        return await self._apply_to(
            job_id, by, lambda state, job, by, _: jobs.on_signal(state, job, index, number, by, target)
        )

    async def requeue(self, job_id: int, index: int | None, by: Principal) -> int:
        """Returns the number of tasks that are being stopped."""
        self._committed.task_index(job_id, index)
        await self._learn_if_started(job_id, by)
        return await self._apply_to(job_id, by, lambda state, job, by, _: jobs.on_requeue(state, job, index, by))

    async def delete(self, job_id: int, by: Principal) -> None:
        async def delete_and_sweep() -> None:
            await self._learn_if_started(job_id, by)
            await self._apply_to(job_id, by, jobs.on_delete)
            await self._sweeper.wait_for_sweep()

        await asyncio.shield(delete_and_sweep())  # The logs must go too, even if the caller does not wait.

    def job(self, job_id: int) -> Job:
        return self._committed.job(job_id)

    def readable(self, job_id: int, by: Principal) -> Job:
        """Comes before anything is read of a job's spec, tasks, logs, artifacts or events."""
        by.check_may_read(job := self._committed.job(job_id))
        return job

    def find(self, job_ids: Collection[int]) -> dict[int, Job]:
        return self._committed.find(job_ids)

    def outcomes_or_jobs(self, job_ids: Collection[int]) -> dict[int, Outcome | Job]:
        return self._committed.outcomes_or_jobs(job_ids)

    def newest_job_id(self, owner: Owner | None = None) -> int | None:
        return self._reader.newest_job_id(owner)

    def view(self, job_id: int) -> JobView:
        return self._committed.view(job_id)

    def status(self, job_id: int, by: Principal) -> JobStatus:
        return self.status_of(self.view(job_id), by)

    def status_of(self, view: JobView, by: Principal) -> JobStatus:
        view = visibility.view_for(by, view)
        return JobStatus(view, None if view.is_redacted else self.wait_reason(view.job.id))

    def spec(self, job_id: int) -> JobSpec:
        """The job's spec as it was submitted."""
        return self._committed.submission(job_id).spec

    def current_spec(self, job: Job) -> JobSpec:
        """The job's spec with the changes of its admission, and of later holds, releases and updates."""
        spec = self.spec(job.id)
        return structs.replace(spec, policy=job.policy, timeout=spec.timeout or job.policy.imposed_timeout)

    async def views(self, wanted: JobFilter, limit: int) -> list[JobView]:
        """Newest first."""
        return await asyncio.to_thread(self._reader.views, wanted, limit)

    async def statuses(self, wanted: JobFilter, limit: int, by: Principal) -> list[JobStatus]:
        views = await self.views(replace(wanted, confined_to=by.confined_to), limit)
        return [self.status_of(view, by) for view in views]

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

    async def events(
        self, job_id: int | None, after: int, follow: bool, by: Principal
    ) -> AsyncIterator[tuple[int, Event]]:
        """Those of other users' jobs and objects are left out, unless the caller may read them."""
        if job_id is not None:
            self.readable(job_id, by)
        is_shown = visibility.EventFilter(by, self._owner_of)
        checks.check_not_negative("after_sequence", after)
        # A caller who gives no sequence number asks for what is kept, so earlier pruning is no error.
        pruned_before = 0 if after or job_id is not None else self._events.last_pruned_sequence()
        with self._watchers.watch(ANY_JOB if job_id is None else job_id) as watch:
            while True:
                # Checked before the read: a job's last events are committed along with its final state.
                has_ended = job_id is not None and self.job(job_id).state.is_final
                events = await asyncio.to_thread(self._read_events, job_id, after, pruned_before)
                for after, event in events:
                    if is_shown(event):
                        yield after, event
                if len(events) < _SCAN_SIZE:
                    if has_ended or not follow:
                        return
                    await watch.changed()

    async def writability(self) -> AsyncIterator[bool]:
        """Whether commits work: now, and after each change."""
        with self._watchers.watch(WRITABILITY) as watch, suppress(Unavailable):
            while True:
                yield self._commits.is_writable
                await watch.changed()

    async def _apply_to(
        self, job_id: int, by: Principal, change: Callable[[State, Job, Principal, float], _Result]
    ) -> _Result:
        def to_the_job(state: State, now: float) -> _Result:
            job = self._commits.find(job_id)
            if job is None:
                raise unknown_job(job_id)
            return change(state, job, by, now)

        result = await self._commits.apply(to_the_job, by)
        await self._recall([job_id])  # Afterwards, or a job that is to be held could come back and get a free slot.
        return result

    async def _learn_if_started(self, job_id: int, by: Principal) -> None:
        """A prefetched job may have started a moment ago, and only its node knows."""
        if (live := self._commits.state.prefetched_jobs.get(job_id)) and by.may_change(live.job):
            await self._recall([job_id])

    async def _recall(self, job_ids: list[int]) -> None:
        """Returns when each of these jobs that is prefetched has come back from its node, or has started."""
        if prefetched := shared_slots.prefetched_among(self._commits.state, job_ids):
            await self._commits.apply(lambda state, _: shared_slots.on_recall(state, prefetched))
            await self._wait_while(lambda state: bool(shared_slots.prefetched_among(state, prefetched)))

    async def _wait_while(self, awaits_node: Callable[[State], bool]) -> None:
        with self._watchers.watch(ANY_JOB) as watch, suppress(TimeoutError):
            async with asyncio.timeout(_RECALL_TIMEOUT):
                while await self._commits.read(awaits_node):
                    await watch.changed()

    def _owner_of(self, job_id: int) -> Owned | None:
        if live := self._commits.state.live.get(job_id):
            return live.job
        if job := self._committed.find([job_id]).get(job_id):
            return job
        last = self._events.before(LARGEST_INTEGER, job_id, limit=1)
        return next((event.owner for _, event in last if isinstance(event, JobEvent)), None)

    def _read_events(self, job_id: int | None, after: int, pruned_before: int) -> list[tuple[int, Event]]:
        events = self._events.after(after, job_id, _SCAN_SIZE)
        if (pruned := self._events.last_pruned_sequence()) > max(after, pruned_before):
            if job_id is None:
                raise Pruned(
                    f"retention or a restore has removed events after {after}. Go on from {pruned}.",
                    field="after_sequence",
                )
            if self._events.has_lost_some(job_id):
                raise Pruned(f"retention has removed the events of job {job_id}.", field="job_id")
        return events
