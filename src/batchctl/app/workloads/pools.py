"""Makes, reads, resizes and removes pools."""

import time
from collections.abc import AsyncIterator

from batchctl.app.access import visibility
from batchctl.app.commits.loop import CommitLoop
from batchctl.app.submitting.submissions import Submissions
from batchctl.app.workloads.replicas import Replicas
from batchctl.core.controllers import pools
from batchctl.core.controllers.pools import PoolView, view_of
from batchctl.core.model.principal import Principal
from batchctl.core.model.records import JobKind
from batchctl.core.state.state import State
from batchctl.spec.spec import JobSpec, Submission
from batchctl.store.job_cache import JobCache


class Pools:
    def __init__(self, submissions: Submissions, commits: CommitLoop, job_cache: JobCache, replicas: Replicas) -> None:
        self._submissions = submissions
        self._commits = commits
        self._job_cache = job_cache
        self._replicas = replicas

    async def all(self, by: Principal) -> list[PoolView]:
        def read(state: State) -> list[PoolView]:
            return [view_of(state, name, time.time()) for name in sorted(state.pools)]

        return [visibility.pool_for(by, view) for view in await self._commits.read(read)]

    async def get(self, name: str, by: Principal) -> PoolView:
        view = await self._commits.read(lambda state: view_of(state, name, time.time()))
        return visibility.pool_for(by, view)

    def worker_spec(self, view: PoolView) -> JobSpec:
        return self._job_cache.submission(view.job.id).spec

    async def create(self, workers: Submission, by: Principal) -> None:
        """`workers` is the job whose tasks are the pool's workers. Its `pool` has the pool's name and rules."""
        await self._submissions.submit_replicas(workers, by, pools.on_create)

    async def resize(self, name: str, size: int, by: Principal) -> None:
        await self._commits.apply(lambda state, now: pools.on_resize(state, name, size, by, now), by)

    async def remove(self, name: str, by: Principal) -> None:
        await self._replicas.remove(lambda state, now: pools.on_remove(state, name, by, now), by)

    async def end_all_workers(self) -> None:
        """For a server that is stopping. Each pool sleeps until the next server has a task for it."""

        def change(state: State, now: float) -> list[int]:
            pools.on_sleep_all(state, "the server was stopped", now)
            return [job_id for job_id, live in state.live.items() if live.job.kind is JobKind.POOL]

        await self._replicas.stop(change)

    async def read_log(self, name: str, worker: int | None, by: Principal) -> AsyncIterator[bytes]:
        view = await self.get(name, by)
        by.check_may_read(view.job)
        if replica := self._replicas.find_log(view.job, worker, "worker"):
            async for data in self._replicas.read_log(replica):
                yield data
