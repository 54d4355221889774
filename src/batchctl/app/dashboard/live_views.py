"""Reads what only the scheduler's memory holds: wait reasons, pools, and who holds which slots.

The result can be an instant ahead of the store. Waiting for a commit would run the scheduler for every fetch of a page.
"""

import time
from collections.abc import Hashable

from msgspec import Struct

from batchctl.app.commits.loop import CommitLoop
from batchctl.app.dashboard.scans import ScanCache, ScanResult
from batchctl.core.controllers import service_requests
from batchctl.core.controllers.pools import PoolView, view_of
from batchctl.core.controllers.service_requests import ServiceView
from batchctl.core.model.records import Attempt, Job, Slot
from batchctl.core.scheduler.wait_reasons import WaitReason, wait_reason
from batchctl.spec.spec import Shape


class Holder(Struct, frozen=True):
    job: Job  # It may be internal.
    slots: list[Slot]

    @property
    def held(self) -> Shape:
        shape, times = self.job.policy.shape, len(self.slots)
        named = tuple((name, amount * times) for name, amount in shape.named)
        return Shape(shape.cpu_milli * times, shape.memory * times, shape.gpu_milli * times, named)


class LiveViews:
    def __init__(self, commits: CommitLoop) -> None:
        self._commits = commits
        self._scans = ScanCache()  # Finding why one job or pool waits can take a pass over every node.
        self._commit_count = 0

    def count_commit(self) -> None:
        self._commit_count += 1

    async def wait_reasons(self, listing: Hashable, job_ids: list[int]) -> ScanResult[dict[int, WaitReason | None]]:
        """`listing` stays the same while the jobs in it come and go."""

        def read(job_id: int) -> WaitReason | None:
            return wait_reason(self._commits.state, job_id, time.time())

        return await self._scans.get_each(("waits", listing), (job_ids, self._version()), read, job_ids)

    async def pools(self) -> ScanResult[dict[str, PoolView | None]]:
        """None stands for one that was removed meanwhile."""

        def read(name: str) -> PoolView | None:
            return self.pool(name) if name in self._commits.state.pools else None

        return await self._scans.get_each("pools", self._version(), read, sorted(self._commits.state.pools))

    async def services(self) -> ScanResult[dict[str, ServiceView | None]]:
        """None stands for one that was removed meanwhile."""

        def read(name: str) -> ServiceView | None:
            return self.service(name) if self._commits.state.services.get(name) else None

        names = service_requests.listed(self._commits.state)
        return await self._scans.get_each("services", self._version(), read, names)

    def service(self, name: str) -> ServiceView:
        return service_requests.view_of(self._commits.state, name, time.time())

    def pool(self, name: str) -> PoolView:
        return view_of(self._commits.state, name, time.time())

    def holders(self, node: str | None) -> list[Holder]:
        """On one node or on all. Those with the most GPUs come first, and then those with the most CPUs."""
        holders = [
            Holder(live.job, slots)
            for live in self._commits.state.live.values()
            if live.slots and (slots := [one for one in live.slots if node in (None, one.node) and not one.worker])
        ]
        return sorted(holders, key=lambda holder: (-holder.held.gpu_milli, -holder.held.cpu_milli, holder.job.id))

    def current_attempts(self, job: Job, limit: int) -> list[Attempt]:
        """The first in each of the job's slots, by how long they have been there."""
        live = self._commits.state.live.get(job.id)
        current = [slot.first for slot in live.slots.values()] if live else []
        return sorted(current, key=lambda attempt: attempt.started_at or attempt.assigned_at or 0)[:limit]

    def _version(self) -> object:
        return self._commit_count, self._commits.state.cluster, time.monotonic() // 5  # Some reasons count down.
