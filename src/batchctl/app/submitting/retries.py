"""`batchctl retry`: makes a new job of the tasks of an ended job that did not succeed."""

import asyncio
from collections.abc import Callable, Sequence
from weakref import WeakValueDictionary

from msgspec.structs import replace

from batchctl.app.commits.loop import CommitLoop
from batchctl.app.submitting.submissions import Submissions
from batchctl.core.controllers import job_retries
from batchctl.core.controllers.job_retries import JobRetry
from batchctl.core.inputs import submit
from batchctl.core.model.principal import Principal
from batchctl.core.model.records import Job
from batchctl.core.model.transitions import TaskState
from batchctl.core.state.state import State
from batchctl.errors import WrongState
from batchctl.spec.spec import JobSpec, Policy, Submission
from batchctl.store.job_cache import JobCache
from batchctl.store.reader import Reader

Amend = Callable[[JobSpec], JobSpec]  # Applies the changes that a retry asks for, such as more memory.


class Retries:
    def __init__(self, submissions: Submissions, commits: CommitLoop, job_cache: JobCache, reader: Reader) -> None:
        self._submissions = submissions
        self._request_ids = submissions.request_ids
        self._commits = commits
        self._job_cache = job_cache
        self._reader = reader
        self._locks: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()

    async def retry(
        self,
        job_id: int,
        amend: Amend,
        request_id: str | None,
        by: Principal,
        *,
        again: bool = False,
        ignore_dependencies: bool = False,
    ) -> int:
        """Returns the id of the new job."""
        async with self._request_ids.lock(request_id, by.user) as earlier_id:
            if earlier_id is not None:
                if not self._is_repeat(job_id, amend, earlier_id):
                    raise self._request_ids.conflict(request_id, earlier_id)
                return earlier_id
            membership = self._job_cache.job(job_id).policy.membership
            async with self.lock(membership.pipeline_id if membership else job_id):
                job = self._job_cache.job(job_id)  # Read again, as another retry may have held the lock.
                by.check_may_change(job)
                rerun = job_retries.plan_for_job(
                    job, self.find_even_deleted, again=again, ignore_dependencies=ignore_dependencies
                )
                submission = await self.submission_for(rerun, request_id, by)
                submission = replace(submission, spec=amend(submission.spec))
                self._submissions.admission.check(submission, by)
                return await self._submissions.create_jobs([submission], {}, by, self._create)

    def lock(self, pipeline_or_job_id: int) -> asyncio.Lock:
        """Hold it from reading a job until its retry is committed, so that two retries cannot both be the first."""
        return self._locks.setdefault(pipeline_or_job_id, asyncio.Lock())

    def find_even_deleted(self, job_id: int) -> Job | None:
        return self._job_cache.find([job_id]).get(job_id) or self._reader.deleted.find(job_id)

    async def submission_for(self, rerun: JobRetry, request_id: str | None, by: Principal) -> Submission:
        """Builds the submission that runs an ended job again, from the one that is stored."""
        job = rerun.job
        original = self._job_cache.submission(job.id)
        spec = original.spec
        if spec.calls:
            raise WrongState(f"job {job.id} has the calls of an executor. Submit them again in Python.", field="job_id")
        if not spec.has_work:
            raise WrongState(f"job {job.id} was never queued, so it has nothing to run. Add a new job.", field="job_id")
        policy = self._policy_for(rerun, spec)
        subset = None
        if spec.policy.awaits_inputs or (rerun.is_whole and spec.is_listed_at_start):
            # The inputs are listed again, because the job that produces them may produce others this time.
            spec = spec.unexpanded()
            policy = replace(policy, task_count=1, awaits_inputs=True)
        elif not rerun.is_whole and not policy.is_gang:
            succeeded = self._reader.task_indexes(job.id, 0, [TaskState.SUCCEEDED])
            subset = await asyncio.to_thread(original.indexes.without, succeeded)
        return replace(
            original,
            spec=replace(spec, policy=policy, snapshot=None, trace={}),
            annotations=None,
            retry_of=job.id,
            subset=subset,
            request_id=request_id,
            requested_by=None if by.user == job.user else by.user,
        )

    def _policy_for(self, rerun: JobRetry, submitted: JobSpec) -> Policy:
        """The job's last policy, with updates such as a new priority, but without what held back its first run."""
        policy = rerun.job.policy
        # A dependency on a deleted job was met, or the retry would have been refused. So it can be dropped.
        existing = self._job_cache.find([dependency.job_id for dependency in rerun.after])
        return replace(
            policy,
            after=tuple(dependency for dependency in rerun.after if dependency.job_id in existing),
            is_after_met=False,
            unmet_dependency=0,
            has_unmet_tasks=False,
            singleton_name=submitted.policy.singleton_name if policy.after_same_name else "",
            held=False,
            held_by="",
            start_after=None,
            time_limit=None,
            imposed_timeout=None,
            imposed_memory=None,
        )

    def _create(self, state: State, submissions: Sequence[Submission], now: float) -> int:
        return submit.on_submit(state, submissions[0], self._commits.find, now)

    def _is_repeat(self, job_id: int, amend: Amend, earlier_id: int) -> bool:
        earlier = self._job_cache.submission(earlier_id)
        original = self._reader.submission(job_id) or earlier  # The retried job may have been deleted since.
        return earlier.retry_of == job_id and _amendable_fields(amend(original.spec)) == _amendable_fields(earlier.spec)


def _amendable_fields(spec: JobSpec) -> object:
    return spec.policy.shape, spec.policy.job_timeout, spec.timeout, spec.stall_timeout
