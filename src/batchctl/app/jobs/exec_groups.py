"""Numbers and records the groups of programs that callers run beside a task, such as the ranks of one `srun`."""

import asyncio
import time
from collections.abc import Sequence

from batchctl.app.commits.loop import CommitLoop
from batchctl.core.inputs import execs
from batchctl.core.model.principal import Principal
from batchctl.errors import NotFound
from batchctl.spec import checks, limits
from batchctl.store.exec_groups import ExecGroup, ExecGroupTable
from batchctl.store.job_cache import JobCache


class ExecGroups:
    def __init__(self, commits: CommitLoop, job_cache: JobCache, table: ExecGroupTable) -> None:
        self._commits = commits
        self._job_cache = job_cache
        self._table = table

    async def start(self, job_id: int, task: int | None, name: str, size: int, cpus: float, by: Principal) -> ExecGroup:
        job = self._job_cache.job(job_id)
        by.check_may_change(job)
        checks.check_label("name", name)
        checks.check_not_negative("size", size)
        index = self._job_cache.task_index(job_id, task)
        if not (attempt := await self._commits.read(lambda state: execs.attempt_on_node(state, job_id, index))):
            raise execs.not_running(job, index)
        group = ExecGroup(
            *attempt, number=0, name=name, size=size, cpus=cpus if cpus > 0 else 0, started_at=time.time()
        )
        return await self._commits.write(self._table.add, group)

    async def end(
        self,
        job_id: int,
        position: tuple[int, ...],
        exit_code: int,
        signal: int,
        gang_tasks: Sequence[int],
        by: Principal,
    ) -> None:
        """`position` is the group's task index, attempt number and own number."""
        checks.check_count("group.gang_tasks", gang_tasks, limits.GANG)
        by.check_may_change(self._job_cache.job(job_id))
        key = (job_id, *position)
        if not await self._commits.write(self._table.end, key, time.time(), exit_code, signal, gang_tasks):
            raise NotFound(f"job {job_id} has no such group. Send what StartExecGroup returned.", field="group")

    async def after(self, job_id: int, position: tuple[int, ...] | None, limit: int, by: Principal) -> list[ExecGroup]:
        by.check_may_read(self._job_cache.job(job_id))
        return await asyncio.to_thread(self._table.after, job_id, position or (-1, 0, 0), limit)
