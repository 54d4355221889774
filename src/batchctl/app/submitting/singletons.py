"""The two options that keep a user's jobs of one name from running at the same time.

`unless_running` refuses the new job, and `after_same_name` makes it wait. `core` does not keep the names of jobs, so
the other jobs are looked up in the store here, before the commit.
"""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from weakref import WeakValueDictionary

from batchctl import patterns
from batchctl.app.commits.loop import CommitLoop
from batchctl.app.config.settings import Settings
from batchctl.core.inputs import submit
from batchctl.core.model.transitions import JobState
from batchctl.core.state.state import State
from batchctl.errors import AlreadyExists, quoted
from batchctl.spec.spec import Submission
from batchctl.store.reader import JobFilter, JobView, Reader

SameNamed = dict[str, list[int]]  # The ids of the unfinished jobs that new jobs must wait for, by name.

_UNFINISHED = [state for state in JobState if not state.is_final]


class Singletons:
    def __init__(self, settings: Settings, commits: CommitLoop, reader: Reader) -> None:
        self._settings = settings
        self._commits = commits
        self._reader = reader
        self._user_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def check(self, submissions: Sequence[Submission], until_commit: AsyncExitStack) -> SameNamed:
        """Enforces `unless_running`, and returns the jobs to pass to `add_to_singleton_queues`."""
        if exclusive := [submission for submission in submissions if submission.spec.unless_running]:
            # Without the lock, two requests at the same time would each find that no such job runs.
            await until_commit.enter_async_context(self._user_locks.setdefault(submissions[0].user, asyncio.Lock()))
            await asyncio.to_thread(self._check_none_is_unfinished, exclusive)
        same_named = {}
        for submission in submissions:
            if submission.spec.policy.after_same_name:
                same_named[submission.spec.name] = await self._not_yet_in_queue(submission)
        return same_named

    def _check_none_is_unfinished(self, submissions: Sequence[Submission]) -> None:
        for submission in submissions:
            for view in self._unfinished_of_same_name(submission, limit=1):
                problem = f"job {view.job.id} is named {quoted(view.name)} and has not ended, so nothing was submitted."
                raise AlreadyExists(problem, field="unless_running")

    async def _not_yet_in_queue(self, submission: Submission) -> list[int]:
        queue = self._commits.state.dependents.singleton_queues.get((submission.user, submission.spec.name))
        # Every job of this name that is older than the last in the queue is in the queue too.
        after_id = queue[-1] if queue else 0
        limit = self._settings.max_unfinished_jobs
        views = await asyncio.to_thread(self._unfinished_of_same_name, submission, limit, after_id)
        return [view.job.id for view in views]

    def _unfinished_of_same_name(self, submission: Submission, limit: int, after_id: int = 0) -> list[JobView]:
        name = patterns.escape(submission.spec.name)
        return self._reader.views(JobFilter(_UNFINISHED, name, user=submission.user, min_id=after_id + 1), limit)


def add_to_singleton_queues(state: State, same_named: SameNamed) -> None:
    for name, job_ids in same_named.items():
        submit.add_to_singleton_queue(state, job_ids, name)
