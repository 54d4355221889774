"""Makes, reads, resizes and removes pools."""

import time
from collections.abc import AsyncIterator

from batchctl.app.access import visibility
from batchctl.app.commits.committed import Committed
from batchctl.app.commits.loop import CommitLoop
from batchctl.app.submitting.submissions import Submissions
from batchctl.app.workloads.replicas import Replicas
from batchctl.core.controllers import pools
from batchctl.core.controllers.pools import PoolView, view_of
from batchctl.core.principal import Principal
from batchctl.core.records import JobKind
from batchctl.core.state import State
from batchctl.spec.spec import JobSpec, Submission


class Pools:
    def __init__(self, submissions: Submissions, commits: CommitLoop, committed: Committed, replicas: Replicas) -> None:
        self._submissions = submissions
        self._commits = commits
        self._committed = committed
        self._replicas = replicas

    async def all(self, by: Principal) -> list[PoolView]:
        """Like `get`, it waits for what it has seen to be committed."""
        found = await self._commits.read(
            lambda state: [view_of(state, name, time.time()) for name in sorted(state.pools)]
        )
        return [visibility.pool_for(by, view) for view in found]

    async def get(self, name: str, by: Principal) -> PoolView:
        return visibility.pool_for(by, await self._commits.read(lambda state: view_of(state, name, time.time())))

    def worker_spec(self, view: PoolView) -> JobSpec:
        return self._committed.submission(view.job.id).spec

    async def create(self, submission: Submission, by: Principal) -> None:
        """`submission` is that of its workers' job."""
        await self._submissions.create_once(
            submission, by, lambda state, packed, now: pools.on_create(state, packed[0], now)
        )

    async def resize(self, name: str, size: int, by: Principal) -> None:
        await self._commits.apply(lambda state, now: pools.on_resize(state, name, size, by, now), by)

    async def remove(self, name: str, by: Principal) -> None:
        await self._replicas.remove(lambda state, now: pools.on_remove(state, name, by, now), by)

    async def end_all_workers(self) -> None:
        """For a server that starts nothing more. The pools sleep until the next one has a task for them."""

        def change(state: State, now: float) -> list[int]:
            pools.on_sleep_all(state, "the server was stopped", now)
            return [job_id for job_id, live in state.live.items() if live.job.kind is JobKind.POOL]

        await self._replicas.stop(change)

    async def read_log(self, name: str, worker: int | None, by: Principal) -> AsyncIterator[bytes]:
        by.check_may_read(job := (await self.get(name, by)).job)
        if replica := self._replicas.choose(job, worker, "worker"):
            async for data in self._replicas.read_log(replica):
                yield data
