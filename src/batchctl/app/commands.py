"""Everything that changes jobs. Each command returns once its change is committed."""

import asyncio
import shutil
from collections.abc import Collection
from weakref import WeakValueDictionary

from batchctl.app.commits import CommitLoop
from batchctl.app.committed import Committed
from batchctl.app.settings import Settings
from batchctl.core import admission, checks, ending
from batchctl.core.errors import AlreadyExists, Exhausted, NotFound, WrongState, echo
from batchctl.core.spec import JobSpec, Submission
from batchctl.core.state import State
from batchctl.home import Home
from batchctl.store.reader import Reader

_MIB = 1024 * 1024
_IDS_ECHOED = 5


class Commands:
    def __init__(
        self, home: Home, settings: Settings, commits: CommitLoop, committed: Committed, reader: Reader
    ) -> None:
        self._home = home
        self._settings = settings
        self._commits = commits
        self._committed = committed
        self._reader = reader
        self._request_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def submit(self, submission: Submission) -> int:
        checks.check_spec(submission.spec, submission.inheritance)
        if submission.request_id is None:
            return await self._submit(submission)
        # Shielded: a caller who gives up must keep the lock until the commit, or its retry would not find it.
        return await asyncio.shield(self._submit_once(submission, submission.request_id))

    async def add(self, submission: Submission) -> int:
        """Accepts a job that has nothing to run until `queue` follows."""
        self._check_disk()
        patience = self._settings.queue_within
        return await self._commits.apply(lambda state, now: admission.on_add(state, submission, patience, now))

    async def queue(self, job_id: int, spec: JobSpec) -> None:
        """Safe to repeat with the same spec."""
        checks.check_spec(spec, None)
        if await self._commits.apply(lambda state, now: admission.on_queue(state, job_id, spec, now)):
            return
        stored = self._committed.submission(job_id).spec
        if not stored.steps:
            ended_as = self._committed.job(job_id).state.name
            raise WrongState(f"job_id: job {job_id} ended as {ended_as} before it was queued. Add a new job.")
        if stored != spec:
            raise WrongState(
                f"job_id: job {job_id} was already queued with a different codegen, script_path or spec. "
                "Add a new job for this one."
            )

    async def cancel(self, job_ids: Collection[int]) -> list[int]:
        """Cancels all of the jobs, or none if one is unknown. Returns those that had not been stopped yet."""
        if unknown := sorted(set(job_ids) - self._committed.find(job_ids).keys()):
            shown = ", ".join(map(str, unknown[:_IDS_ECHOED]))
            more = f" and {len(unknown) - _IDS_ECHOED:,} more" if len(unknown) > _IDS_ECHOED else ""
            raise NotFound(f"job_ids: there is no job {shown}{more}, so none was cancelled.")
        return await self.cancel_known(job_ids)

    async def cancel_known(self, job_ids: Collection[int]) -> list[int]:
        return await self._commits.apply(lambda state, now: ending.on_cancel(state, job_ids, now))

    async def cancel_all(self, user: str | None, also: Collection[int]) -> list[int]:
        def change(state: State, now: float) -> list[int]:
            theirs = [live.job.id for live in state.live.values() if user in (None, live.job.user)]
            return ending.on_cancel(state, [*also, *theirs], now)

        return await self._commits.apply(change)

    async def cancel_running(self) -> list[int]:
        """Starts nothing more, and cancels every job that has an attempt on a node. Returns all of those."""

        def change(state: State, now: float) -> list[int]:
            running = [live.job.id for live in state.live.values() if live.on_nodes]
            ending.on_cancel(state, running, now)
            return running

        self._commits.is_dispatching = False
        return await self._commits.apply(change)

    async def abort_added(self) -> None:
        await self._commits.apply(ending.on_abort_added)

    async def _submit(self, submission: Submission) -> int:
        self._check_disk()
        return await self._commits.apply(lambda state, now: admission.on_submit(state, submission, now))

    async def _submit_once(self, submission: Submission, request_id: str) -> int:
        async with self._request_locks.setdefault(request_id, asyncio.Lock()):
            job_id = self._reader.job_id_of_request(request_id)
            if job_id is None:
                return await self._submit(submission)
        if self._committed.submission(job_id).spec != submission.spec:
            raise AlreadyExists(
                f"request_id: {echo(request_id)} already made job {job_id}, from a different spec. Use a new id."
            )
        return job_id

    def _check_disk(self) -> None:
        free, floor = shutil.disk_usage(self._home.path).free, self._settings.disk_floor
        if free < floor:
            raise Exhausted(
                f"the server's disk has {free // _MIB} MiB free, and it takes no new jobs below "
                f"{floor // _MIB} MiB. Make room there."
            )
