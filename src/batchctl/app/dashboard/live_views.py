"""What only the scheduler's memory holds. It can be an instant ahead of the store, as these never wait for a commit.

To wait would make the scheduler take a turn for every fetch of a page.
"""

import time
from collections.abc import Hashable

from batchctl.app.commits.loop import CommitLoop
from batchctl.app.dashboard.scans import ScanCache, ScanResult
from batchctl.app.dashboard.usage import Holder, holders_in
from batchctl.core.decision import Decision
from batchctl.core.pool_views import PoolView, view_of
from batchctl.core.records import Attempt, Job
from batchctl.core.scheduling.wait_reasons import WaitReason, wait_reason


class LiveViews:
    def __init__(self, commits: CommitLoop) -> None:
        self._commits = commits
        self._scans = ScanCache()  # To say why one job or pool waits may take a look at every node.
        self._commit_count = 0
        commits.observers.append(self._count_commit)

    async def wait_reasons(self, listing: Hashable, job_ids: list[int]) -> ScanResult[dict[int, WaitReason | None]]:
        """`listing` stays the same while the jobs in it come and go."""

        def look(job_id: int) -> WaitReason | None:
            return wait_reason(self._commits.state, job_id, time.time())

        return await self._scans.get_each(("waits", listing), (job_ids, self._version()), look, job_ids)

    async def pools(self) -> ScanResult[dict[str, PoolView | None]]:
        """None stands for one that was removed meanwhile."""

        def look(name: str) -> PoolView | None:
            return self.pool(name) if name in self._commits.state.pools else None

        return await self._scans.get_each("pools", self._version(), look, sorted(self._commits.state.pools))

    def pool(self, name: str) -> PoolView:
        return view_of(self._commits.state, name, time.time())

    def holders(self, node: str | None) -> list[Holder]:
        return holders_in(self._commits.state, node)

    def current_attempts(self, job: Job, limit: int) -> list[Attempt]:
        """The first in each of the job's slots, by how long they have been there."""
        live = self._commits.state.live.get(job.id)
        current = [live.on_nodes[next(iter(lease.tasks))] for lease in live.leases.values()] if live else []
        return sorted(current, key=lambda attempt: attempt.started_at or attempt.assigned_at or 0)[:limit]

    def _version(self) -> object:
        return self._commit_count, self._commits.state.cluster, time.monotonic() // 5  # Some reasons count down.

    def _count_commit(self, decision: Decision, seconds: float) -> None:
        self._commit_count += 1
