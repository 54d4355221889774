"""How jobs come in. Each call returns once its job is committed."""

import asyncio
import shutil
from collections.abc import Callable, Mapping
from weakref import WeakValueDictionary

from msgspec.structs import replace

from batchctl import units
from batchctl.app.callers import Caller
from batchctl.app.commits import CommitLoop
from batchctl.app.committed import Committed
from batchctl.app.settings import Settings
from batchctl.core import admission, checks
from batchctl.core.errors import AlreadyExists, Exhausted, WrongState, echo
from batchctl.core.spec import JobSpec, Submission
from batchctl.core.state import State
from batchctl.core.states import JobState, TaskState
from batchctl.home import Home
from batchctl.store.reader import Reader

# The chunks of the lists that a spec names, by hash.
Lists = Mapping[str, list[bytes]]


class Intake:
    def __init__(
        self, home: Home, settings: Settings, commits: CommitLoop, committed: Committed, reader: Reader
    ) -> None:
        self._home = home
        self._settings = settings
        self._commits = commits
        self._committed = committed
        self._reader = reader
        self._request_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def submit(self, submission: Submission, lists: Lists) -> int:
        checks.check_spec(submission.spec, submission.inheritance, self._settings.spec_limits)
        self._settings.check_provides(submission.spec)
        if submission.request_id is None:
            return await self._submit(submission, lists)
        # Shielded: a caller who gives up must keep the lock until the commit, or its retry would not find it.
        return await asyncio.shield(self._submit_once(submission, lists, submission.request_id))

    async def retry(self, job_id: int, amend: Callable[[JobSpec], JobSpec], request_id: str | None, by: Caller) -> int:
        """Makes a job of the tasks of another that did not succeed."""
        job, old = self._committed.job(job_id), self._committed.submission(job_id)
        by.check_may_change(job)
        if not job.state.is_final:
            raise WrongState(f"job_id: job {job_id} has not ended. Wait for it, or cancel it first.")
        if job.succeeded == job.total:
            raise WrongState(f"job_id: every task of job {job_id} succeeded, so there is nothing to retry.")
        if not old.spec.steps:
            raise WrongState(f"job_id: job {job_id} was never queued, so it has nothing to run. Add a new job.")
        succeeded = self._reader.task_indexes(job_id, 0, [TaskState.SUCCEEDED])
        subset = await asyncio.to_thread(old.indexes.without, succeeded)
        # A dependency that has broken may be the very reason for the retry.
        pending = tuple(other for other in job.policy.after if other.job_id in self._commits.state.live)
        spec = amend(replace(old.spec, policy=replace(job.policy, held=False, start_after=None, after=pending)))
        new = replace(old, spec=spec, request_id=request_id, remarks=None, retry_of=job_id, subset=subset)
        return await self.submit(new, lists={})

    async def add(self, submission: Submission) -> int:
        """Accepts a job that has nothing to run until `queue` follows."""
        self._check_room()
        patience = self._settings.queue_within
        return await self._commits.apply(lambda state, now: admission.on_add(state, submission, patience, now))

    def check_queueable(self, job_id: int, spec: JobSpec) -> None:
        """Passes for a job that waits for its spec, and for one that has this very spec."""
        checks.check_spec(spec, None, self._settings.spec_limits)
        state = self._committed.job(job_id).state
        if state is JobState.CREATED:
            self._settings.check_provides(spec)
            return
        stored = self._committed.submission(job_id).spec
        if not stored.steps:
            raise WrongState(f"job_id: job {job_id} ended as {state.name} before it was queued. Add a new job.")
        if stored != spec:
            raise WrongState(
                f"job_id: job {job_id} was already queued with a different codegen, script_path or spec. "
                "Add a new job for this one."
            )

    async def queue(self, job_id: int, spec: JobSpec, lists: Lists) -> None:
        """For a spec that has passed `check_queueable`. Safe to repeat."""

        def change(state: State, now: float) -> bool:
            if was_waiting := admission.on_queue(state, job_id, spec, self._commits.find, now):
                state.decision.lists.update(lists)
            return was_waiting

        if not await self._commits.apply(change):
            self.check_queueable(job_id, spec)  # Another call may have come first.

    async def _submit(self, submission: Submission, lists: Lists) -> int:
        def change(state: State, now: float) -> int:
            job_id = admission.on_submit(state, submission, self._commits.find, now)
            state.decision.lists.update(lists)
            return job_id

        self._check_room()
        return await self._commits.apply(change)

    async def _submit_once(self, submission: Submission, lists: Lists, request_id: str) -> int:
        async with self._request_locks.setdefault(request_id, asyncio.Lock()):
            job_id = self._reader.job_id_of_request(request_id)
            if job_id is None:
                return await self._submit(submission, lists)
        if _gist_of(self._committed.submission(job_id)) != _gist_of(submission):
            raise AlreadyExists(
                f"request_id: {echo(request_id)} already made job {job_id}, from a different spec. Use a new id."
            )
        return job_id

    def _check_room(self) -> None:
        if len(self._commits.state.live) >= (most := self._settings.max_queued_jobs):
            raise Exhausted(
                f"{most:,} jobs are unfinished, which is the limit. Make one job of many tasks, or wait for some to "
                "end. The server's setting max_queued_jobs raises the limit."
            )
        free, floor = shutil.disk_usage(self._home.path).free, self._settings.min_free_disk
        if free < floor:
            raise Exhausted(
                f"the server's disk has {units.size(free)} free, and it takes no new jobs below "
                f"{units.size(floor)} (the setting min_free_disk). Make room there, as with `batchctl rm`."
            )


def _gist_of(submission: Submission) -> object:
    """What a repeated request must have in common with the first. The rest can depend on when it was made."""
    policy = submission.spec.policy
    policy = replace(policy, start_after=None, after=() if submission.retry_of else policy.after)
    return replace(submission.spec, policy=policy), submission.user, submission.retry_of
