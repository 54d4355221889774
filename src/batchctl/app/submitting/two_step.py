"""Submits a job in two calls, as SkyPilot's AddJob and QueueJob do: the first gets an id, the second gives the spec."""

from collections.abc import Sequence
from contextlib import AsyncExitStack

from msgspec.structs import replace

from batchctl.app.commits.loop import CommitLoop
from batchctl.app.config.settings import Settings
from batchctl.app.files.snapshots import Snapshots
from batchctl.app.submitting import tracing
from batchctl.app.submitting.submissions import Submissions
from batchctl.core.inputs import submit
from batchctl.core.model.principal import Principal
from batchctl.core.model.transitions import JobState
from batchctl.core.state.state import State
from batchctl.errors import WrongState
from batchctl.spec import job_checks
from batchctl.spec.spec import JobSpec, Lists, Submission
from batchctl.store.job_cache import JobCache


class TwoStepJobs:
    def __init__(
        self,
        submissions: Submissions,
        snapshots: Snapshots,
        settings: Settings,
        commits: CommitLoop,
        job_cache: JobCache,
    ) -> None:
        self._submissions = submissions
        self._request_ids = submissions.request_ids
        self._snapshots = snapshots
        self._settings = settings
        self._commits = commits
        self._job_cache = job_cache

    async def add(self, submission: Submission, by: Principal) -> int:
        """Returns the id of a new job, which has nothing to run until `queue` follows."""
        async with self._request_ids.lock(submission.request_id, submission.user) as earlier_id:
            if earlier_id is None:
                return await self._submissions.create_jobs([submission], {}, by, self._create)
            # The annotations hold the whole request. The specs cannot be compared, since `queue` replaces the first.
            if self._job_cache.submission(earlier_id).annotations != submission.annotations:
                raise self._request_ids.conflict(submission.request_id, earlier_id)
            return earlier_id

    def check_queueable(self, job_id: int, spec: JobSpec, by: Principal) -> None:
        """Raises unless the job still waits for its spec, or was already queued with the same spec."""
        job = self._job_cache.job(job_id)
        by.check_may_change(job)
        job_checks.check_spec(spec, None, self._settings.spec_limits)
        if job.state is JobState.CREATED:
            self._submissions.admission.check_access(spec, job.os_user, by)
            return
        stored = self._job_cache.submission(job_id).spec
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
        spec = replace(spec, trace=self._job_cache.submission(job_id).spec.trace)
        async with AsyncExitStack() as until_commit:
            job = self._job_cache.job(job_id)
            prepared = await self._snapshots.add_to(tracing.traced(spec), lists, job, until_commit)

            def change(state: State, now: float) -> bool:
                was_waiting = submit.on_queue(state, job_id, prepared, self._commits.find, now)
                if was_waiting:
                    state.decision.lists.update(lists)
                return was_waiting

            if not await self._commits.apply(change, by):
                self.check_queueable(job_id, spec, by)  # Another call came first, perhaps with a different spec.

    async def fail_all(self, by: Principal) -> None:
        """Fails every unfinished job that was made by `add`."""
        await self._commits.apply(submit.on_abort_added, by)

    def _create(self, state: State, submissions: Sequence[Submission], now: float) -> int:
        return submit.on_add(state, submissions[0], self._settings.queue_within, now)
