"""Checks and commits new jobs. `Submissions.submit` is the path of an ordinary job, and the place to start reading.

A submission takes locks, and *pins* its uploaded files so that they are not removed as unused. Both must last until the
commit. They do even if the caller hangs up: `CommitLoop.apply` lets a cancellation through only after its commit.
"""

from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from typing import TypeVar

from msgspec.structs import replace

from batchctl.app.commits.loop import CommitLoop
from batchctl.app.files.snapshots import Snapshots
from batchctl.app.submitting import tracing
from batchctl.app.submitting.admission import Admission
from batchctl.app.submitting.request_ids import RequestIds
from batchctl.app.submitting.singletons import Singletons, add_to_singleton_queues
from batchctl.core.inputs import submit
from batchctl.core.model.principal import Principal
from batchctl.core.state.state import State
from batchctl.spec.spec import Lists, Submission

_Result = TypeVar("_Result")


class Submissions:
    def __init__(
        self,
        admission: Admission,
        request_ids: RequestIds,
        singletons: Singletons,
        snapshots: Snapshots,
        commits: CommitLoop,
    ) -> None:
        self.admission = admission
        self.request_ids = request_ids
        self._singletons = singletons
        self._snapshots = snapshots
        self._commits = commits

    async def submit(
        self,
        submission: Submission,
        lists: Lists,
        by: Principal,
        on_created: Callable[[State, int], None] | None = None,
    ) -> int:
        """Returns the id of the new job once it is on disk. A repeated request gets the id of its first job.

        `lists` holds the inputs and variables of the job's tasks, if it has any. `on_created` is called with the new
        id, and may add rows to the same commit.
        """
        self.admission.check(submission, by)

        def create(state: State, prepared: Sequence[Submission], now: float) -> int:
            job_id = submit.on_submit(state, prepared[0], self._commits.find, now)
            if on_created:
                on_created(state, job_id)
            return job_id

        async with self.request_ids.lock(submission.request_id, submission.user) as earlier_id:
            if earlier_id is not None:
                self.request_ids.check_is_repeat(submission, earlier_id)
                return earlier_id
            return await self.create_jobs([submission], lists, by, create)

    async def create_jobs(
        self,
        submissions: Sequence[Submission],
        lists: Lists,
        by: Principal,
        create: Callable[[State, Sequence[Submission], float], _Result],
    ) -> _Result:
        """Makes the jobs of checked submissions in one commit. Pipelines, schedules and retries come here too.

        `create` runs in the commit loop, and hands the prepared submissions to `core`.
        """
        async with AsyncExitStack() as until_commit:
            same_named = await self._singletons.check(submissions, until_commit)  # Empty for most jobs.
            prepared = [await self._prepare(submission, lists, by, until_commit) for submission in submissions]

            def change(state: State, now: float) -> _Result:
                self.admission.limits.check(len(state.live), new=len(prepared))
                result = create(state, prepared, now)
                state.decision.lists.update(lists)
                add_to_singleton_queues(state, same_named)
                return result

            return await self._commits.apply(change, by)

    async def _prepare(
        self, submission: Submission, lists: Lists, by: Principal, until_commit: AsyncExitStack
    ) -> Submission:
        """Adds what the server knows: the OS user, the call's trace, and on Ray a snapshot of the working directory."""
        # A retry keeps the OS user of the job that it retries, whoever asks for it.
        if by.os_user and not submission.retry_of:
            submission = replace(submission, os_user=by.os_user)
        spec = await self._snapshots.add_to(tracing.traced(submission.spec), lists, submission, until_commit)
        return replace(submission, spec=spec)

    async def submit_replicas(
        self, submission: Submission, by: Principal, create: Callable[[State, Submission, float], object]
    ) -> None:
        """As `submit`, for the job that runs the workers of a pool or the replicas of a service."""
        self.admission.check(submission, by)
        async with self.request_ids.lock(submission.request_id, by.user) as earlier_id:
            if earlier_id is not None:
                self.request_ids.check_is_repeat(submission, earlier_id)
                return
            await self.create_jobs([submission], {}, by, lambda state, prepared, now: create(state, prepared[0], now))
