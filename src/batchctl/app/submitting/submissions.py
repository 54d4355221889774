"""Checks new jobs and commits them, once for each request id. Jobs, retries, pipelines and pools all come in here."""

import asyncio
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

from msgspec.structs import replace

from batchctl import patterns, units
from batchctl.app.access.principals import account_of
from batchctl.app.commits.committed import Committed
from batchctl.app.commits.loop import CommitLoop
from batchctl.app.config.settings import Settings
from batchctl.app.files.snapshots import Snapshots
from batchctl.app.launching import scratch, transfers
from batchctl.app.launching.launches import Launches
from batchctl.app.submitting import tracing
from batchctl.core import jobs, reruns
from batchctl.core.principal import Owned, Principal
from batchctl.core.records import Job
from batchctl.core.reruns import Rerun
from batchctl.core.state import State
from batchctl.core.transitions import JobState, TaskState
from batchctl.errors import AlreadyExists, Exhausted, WrongState, quoted
from batchctl.home import Home
from batchctl.spec import validation
from batchctl.spec.spec import JobSpec, Lists, Submission
from batchctl.store.reader import JobFilter, JobView
from batchctl.store.store import Store

_Result = TypeVar("_Result")
_OnCreated = Callable[[State, int], None]  # adds to the commit that makes a job, given its id


class Submissions:
    def __init__(
        self,
        home: Home,
        settings: Settings,
        store: Store,
        snapshots: Snapshots,
        committed: Committed,
        commits: CommitLoop,
        launches: Launches,
    ) -> None:
        self.checks: list[Callable[[JobSpec, Principal], None]] = []  # of what a new job names, such as notifiers
        self._home = home
        self._settings = settings
        self._reader = store.reader
        self._committed = committed
        self._commits = commits
        self._launches = launches
        self._request_locks: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()
        self._retry_locks: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()
        self._name_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._snapshots = snapshots

    async def submit(
        self, submission: Submission, lists: Lists, by: Principal, on_created: _OnCreated | None = None
    ) -> int:
        """Returns the id of the new job, or of the one that the same request has made before."""
        self.check(submission, by)
        create = partial(self._create_one, submission, lists, by, on_created)
        return await self._once(submission.request_id, submission.user, create, partial(self._is_repeat, submission))

    async def retry(
        self,
        job_id: int,
        amend: Callable[[JobSpec], JobSpec],
        request_id: str | None,
        by: Principal,
        *,
        again: bool = False,
        ignore_dependencies: bool = False,
    ) -> int:
        """Makes a job of the tasks of another that did not succeed."""

        async def create() -> int:
            place = self._committed.job(job_id).policy.membership
            async with self.retry_lock(place.pipeline_id if place else job_id):
                job = self._committed.job(job_id)
                by.check_may_change(job)
                rerun = reruns.of_job(job, self.find_or_deleted, again=again, ignore_dependencies=ignore_dependencies)
                new = await self.submission_for_rerun(rerun, request_id, by)
                new = replace(new, spec=amend(new.spec))
                self.check(new, by)
                return await self._create_one(new, {}, by)

        def is_repeat(earlier: int) -> bool:
            made = self._committed.submission(earlier)
            old = self._reader.submission(job_id) or made  # The retried job may have been deleted since.
            return made.retry_of == job_id and _amendable_parts(amend(old.spec)) == _amendable_parts(made.spec)

        return await asyncio.shield(self._once(request_id, by.user, create, is_repeat))  # It holds the retry lock.

    async def submission_for_rerun(self, rerun: Rerun, request_id: str | None, by: Principal) -> Submission:
        """The submission that runs an ended job again."""
        job = rerun.job
        old, subset = self._committed.submission(job.id), None
        if old.spec.calls:
            raise WrongState(f"job {job.id} has the calls of an executor. Submit them again in Python.", field="job_id")
        if not old.spec.has_work:
            raise WrongState(f"job {job.id} was never queued, so it has nothing to run. Add a new job.", field="job_id")
        if old.spec.policy.awaits_inputs or (rerun.is_whole and old.spec.is_listed_at_start):
            # Its inputs are listed anew, as the job before it may make others this time.
            old, job = (
                replace(old, spec=old.spec.unexpanded()),
                replace(job, policy=replace(job.policy, task_count=1, awaits_inputs=True)),
            )
        elif not rerun.is_whole and not job.policy.is_gang:
            succeeded = self._reader.task_indexes(job.id, 0, [TaskState.SUCCEEDED])
            subset = await asyncio.to_thread(old.indexes.without, succeeded)
        # A dependency on a deleted job was met, or the retry would have been refused. So it can be dropped.
        remaining = self._committed.find([other.job_id for other in rerun.after])
        after = tuple(other for other in rerun.after if other.job_id in remaining)
        policy = replace(job.policy, held=False, start_after=None, after=after, time_limit=None)
        policy = replace(policy, held_by="", imposed_timeout=None, imposed_memory=None)
        singleton_name = old.spec.policy.singleton_name if policy.after_same_name else ""
        policy = replace(
            policy, singleton_name=singleton_name, is_after_met=False, unmet_dependency=0, has_unmet_tasks=False
        )
        spec = replace(old.spec, snapshot=None, trace={}, policy=policy)
        new = replace(old, spec=spec, annotations=None, retry_of=job.id, subset=subset)
        return replace(new, request_id=request_id, requested_by=None if by.user == job.user else by.user)

    def find_or_deleted(self, job_id: int) -> Job | None:
        return self._committed.find([job_id]).get(job_id) or self._reader.deleted.find(job_id)

    def taken_request_id(self, request_id: str | None, job_id: int) -> AlreadyExists:
        problem = f"{quoted(request_id or '')} already made {self._reader.title(job_id)}, from a different spec."
        return AlreadyExists(f"{problem} Use a new id.", field="request_id")

    def retry_lock(self, pipeline_or_job_id: int) -> asyncio.Lock:
        """Held from reading a job until its retry is committed, so that two retries cannot both be the first."""
        return self._retry_locks.setdefault(pipeline_or_job_id, asyncio.Lock())

    async def add(self, submission: Submission, by: Principal) -> int:
        """Accepts a job that has nothing to run until `queue` follows. A repeated request id gets the first job."""

        def add_to_core(state: State, submissions: Sequence[Submission], now: float) -> int:
            return jobs.on_add(state, submissions[0], self._settings.queue_within, now)

        def is_repeat(earlier: int) -> bool:
            # The annotations have the whole request. The spec is another once the job is queued.
            return self._committed.submission(earlier).annotations == submission.annotations

        create = partial(self.create, [submission], {}, by, add_to_core)
        return await self._once(submission.request_id, submission.user, create, is_repeat)

    def check_queueable(self, job_id: int, spec: JobSpec, by: Principal) -> None:
        """Raises unless the job still waits for its spec, or was already queued with the same spec."""
        job = self._committed.job(job_id)
        by.check_may_change(job)
        validation.check_spec(spec, None, self._settings.spec_limits)
        if job.state is JobState.CREATED:
            self._check_for_os_user(spec, job.os_user)
            self._check_named(spec, by)
            return
        stored = self._committed.submission(job_id).spec
        if not stored.has_work:
            raise WrongState(
                f"job {job_id} ended as {job.state.name} before it was queued. Add a new job.", field="job_id"
            )
        if replace(stored, snapshot=None, trace=spec.trace) != spec:
            raise WrongState(
                f"job {job_id} was already queued with a different codegen, script_path or spec. "
                "Add a new job for this one.",
                field="job_id",
            )

    async def queue(self, job_id: int, spec: JobSpec, lists: Lists, by: Principal) -> None:
        """Gives an added job a spec that has passed `check_queueable`. Safe to repeat."""

        def change(state: State, specs: list[JobSpec], now: float) -> bool:
            if was_waiting := jobs.on_queue(state, job_id, specs[0], self._commits.find, now):
                state.decision.lists.update(lists)
            return was_waiting

        spec = replace(spec, trace=self._committed.submission(job_id).spec.trace)
        if not await self._apply_with_snapshots([spec], [self._committed.job(job_id)], lists, by, change):
            self.check_queueable(job_id, spec, by)  # Another call may have come first.

    def check(self, submission: Submission, by: Principal) -> None:
        validation.check_spec(submission.spec, submission.inheritance, self._settings.spec_limits)
        self._check_for_os_user(submission.spec, submission.os_user if submission.retry_of else by.os_user)
        if not submission.retry_of:  # A retry cannot leave out what has been removed since.
            self._check_named(submission.spec, by)
            transfers.check_buckets(submission, by, self._settings)

    def _check_for_os_user(self, spec: JobSpec, os_user: str | None) -> None:
        self._settings.named_tables.check_grants(spec, os_user)
        self._settings.check_provides(spec)
        scratch.check_paths(spec, self._home, account_of(os_user))

    def warnings(self, spec: JobSpec, is_worker: bool = False) -> list[str]:
        return self._launches.warnings(spec, is_worker)

    async def create(
        self,
        submissions: Sequence[Submission],
        lists: Lists,
        by: Principal,
        submit_to_core: Callable[[State, Sequence[Submission], float], _Result],
    ) -> _Result:
        """Commits the jobs that `submit_to_core` makes of checked submissions, with their lists and snapshots."""
        if by.os_user:  # A retry runs as the job that it retries did, whoever asks for it.
            submissions = [one if one.retry_of else replace(one, os_user=by.os_user) for one in submissions]

        def change(state: State, specs: list[JobSpec], now: float) -> _Result:
            self.check_submission_limits(len(state.live), len(specs))
            with_snapshots = [replace(one, spec=spec) for one, spec in zip(submissions, specs, strict=True)]
            result = submit_to_core(state, with_snapshots, now)
            state.decision.lists.update(lists)
            for name, job_ids in same_named.items():
                jobs.add_to_singleton_queue(state, job_ids, name)
            return result

        async def commit() -> _Result:
            for one in singletons:
                # The jobs before the last one that is in the queue are in it too.
                last = self._commits.state.dependents.singleton_queues.get((one.user, one.spec.name), [0])[-1]
                found = await asyncio.to_thread(
                    self._unfinished_of_same_name, one, self._settings.max_unfinished_jobs, last
                )
                same_named[one.spec.name] = [view.job.id for view in found]
            return await self._apply_with_snapshots([one.spec for one in submissions], submissions, lists, by, change)

        async def commit_unless_running() -> _Result:
            async with self._name_locks.setdefault(submissions[0].user, asyncio.Lock()):
                await asyncio.to_thread(self._check_none_runs, guarded)
                return await commit()

        same_named: dict[str, list[int]] = {}
        singletons = [one for one in submissions if one.spec.policy.after_same_name]
        guarded = [one for one in submissions if one.spec.unless_running]
        return await (asyncio.shield(commit_unless_running()) if guarded else commit())

    def _unfinished_of_same_name(self, one: Submission, limit: int, after_id: int = 0) -> list[JobView]:
        unfinished = [state for state in JobState if not state.is_final]
        wanted = JobFilter(unfinished, patterns.escape(one.spec.name), user=one.user, min_id=after_id + 1)
        return self._reader.views(wanted, limit)

    def _check_none_runs(self, submissions: Sequence[Submission]) -> None:
        for one in submissions:
            for view in self._unfinished_of_same_name(one, 1):
                problem = f"job {view.job.id} is named {quoted(view.name)} and has not ended, so nothing was submitted."
                raise AlreadyExists(problem, field="unless_running")

    async def create_once(
        self,
        submission: Submission,
        by: Principal,
        submit_to_core: Callable[[State, Sequence[Submission], float], None],
    ) -> None:
        """Checks and commits the job of a pool or a service, unless the same request has done so before."""
        self.check(submission, by)
        create = partial(self.create, [submission], {}, by, submit_to_core)
        await self._once(submission.request_id, by.user, create, partial(self._is_repeat, submission))

    @asynccontextmanager
    async def lock_request_id(self, request_id: str | None, user: str) -> AsyncIterator[int | None]:
        """Locks a user's request id, and yields the first job that it has made, if any."""
        if request_id is None:
            yield None
            return
        async with self._request_locks.setdefault((user, request_id), asyncio.Lock()):
            job_id = self._reader.job_id_of_request(request_id, user)
            if job_id is None and (deleted := self._reader.deleted.made_by_request(request_id, user)):
                problem = f"{quoted(request_id)} already made {deleted}, which has been deleted. Use a new id."
                raise AlreadyExists(problem, field="request_id")
            yield job_id

    async def _once(
        self,
        request_id: str | None,
        user: str,
        create: Callable[[], Awaitable[_Result]],
        is_repeat: Callable[[int], bool],
    ) -> _Result | int:
        """Calls `create`, unless the request id has made a job. Then it returns that job's id, if `is_repeat` of it."""
        if request_id is None:
            return await create()

        async def locked() -> _Result | int:
            async with self.lock_request_id(request_id, user) as earlier:
                if earlier is None:
                    return await create()
            if not is_repeat(earlier):
                raise self.taken_request_id(request_id, earlier)
            return earlier

        # A caller who gives up must keep the lock until the commit, or its next try would not find the job.
        return await asyncio.shield(locked())

    def _is_repeat(self, submission: Submission, earlier: int) -> bool:
        return request_fingerprint(self._committed.submission(earlier)) == request_fingerprint(submission)

    async def _create_one(
        self, submission: Submission, lists: Lists, by: Principal, on_created: _OnCreated | None = None
    ) -> int:
        def submit_to_core(state: State, submissions: Sequence[Submission], now: float) -> int:
            job_id = jobs.on_submit(state, submissions[0], self._commits.find, now)
            if on_created:
                on_created(state, job_id)
            return job_id

        return await self.create([submission], lists, by, submit_to_core)

    async def _apply_with_snapshots(
        self,
        specs: list[JobSpec],
        owners: Sequence[Owned],
        lists: Lists,
        by: Principal,
        change: Callable[[State, list[JobSpec], float], _Result],
    ) -> _Result:
        """Commits `change`. On Ray, a spec whose working directory is copied first gets its snapshot's hash."""
        specs = list(map(tracing.traced, specs))
        if not any(map(self._snapshots.concerns, specs)):
            return await self._commits.apply(lambda state, now: change(state, specs, now), by)

        async def pin_and_apply() -> _Result:
            async with AsyncExitStack() as pins:
                pairs = zip(specs, owners, strict=True)
                packed = [await self._snapshots.add_to(spec, lists, owner, pins) for spec, owner in pairs]
                return await self._commits.apply(lambda state, now: change(state, packed, now), by)

        return await asyncio.shield(pin_and_apply())  # The pins must last until the commit.

    def _check_named(self, spec: JobSpec, by: Principal) -> None:
        for check in self.checks:
            check(spec, by)

    def check_submission_limits(self, unfinished: int, jobs: int) -> None:
        if unfinished + jobs > (most := self._settings.max_unfinished_jobs):
            limit = "which is the limit" if unfinished == most else f"and {jobs:,} more would pass the limit, {most:,}"
            raise Exhausted(
                f"{unfinished:,} jobs are unfinished, {limit}. Make one job of many tasks, or wait for some to "
                "end. The server's setting max_unfinished_jobs raises the limit.",
                setting="max_unfinished_jobs",
            )
        free, floor = shutil.disk_usage(self._home.path).free, self._settings.min_free_disk
        if free < floor:
            raise Exhausted(
                f"the server's disk has {units.size(free)} free, and it takes no new jobs below "
                f"{units.size(floor)} (the setting min_free_disk). Free some space there, as with `batchctl rm`.",
                setting="min_free_disk",
            )


def _amendable_parts(spec: JobSpec) -> object:
    return spec.policy.shape, spec.policy.job_timeout, spec.timeout, spec.stall_timeout


def request_fingerprint(submission: Submission) -> object:
    """What a repeated request must have in common with the first. The rest depends on the time or the release."""
    spec = replace(submission.spec.unexpanded(), has_priority=False)
    policy = replace(spec.policy, start_after=None)
    return (
        replace(spec, policy=policy, snapshot=None, trace={}, soft_cpus=False, unreadable_stdin=False),
        submission.retry_of,
        submission.pool,
    )
