"""Reads the logs of replicas, and stops them. A replica is one process of a service, or one worker of a pool."""

import asyncio
from collections.abc import AsyncIterator, Callable

from batchctl.app.cancellation import uninterrupted
from batchctl.app.commits.loop import CommitLoop
from batchctl.app.commits.watchers import Watchers
from batchctl.app.jobs import failures
from batchctl.app.maintenance.sweeper import Sweeper
from batchctl.core.model.principal import Principal
from batchctl.core.model.records import AttemptId, Job
from batchctl.core.state.state import State
from batchctl.data.log_store import LogStore
from batchctl.engines.engine import Engine
from batchctl.errors import NotFound, Pruned
from batchctl.store.reader import Reader

_PIECE_SIZE = 64 * 1024
_REPLICAS_SEARCHED = 100  # for the newest one that has a log

# A change that stops replicas. It returns the ids of their jobs.
StopReplicas = Callable[[State, float], list[int]]


class Replicas:
    def __init__(
        self, commits: CommitLoop, reader: Reader, watchers: Watchers, logs: LogStore, engine: Engine, sweeper: Sweeper
    ) -> None:
        self._commits = commits
        self._reader = reader
        self._watchers = watchers
        self._logs = logs
        self._engine = engine
        self._sweeper = sweeper

    def find_log(self, job: Job, number: int | None, noun: str) -> AttemptId | None:
        """The replica whose log to read: by default the newest that has printed anything.

        `noun` is what users call a replica of this job, and the field in which they name one.
        """
        if number is not None and not 0 <= number < job.next_task:
            problem = f"the {job.title} has had no {noun} {number}. `batchctl {job.kind} status` lists them."
            raise NotFound(problem, field=noun)
        numbers = range(job.next_task)[::-1][:_REPLICAS_SEARCHED] if number is None else [number]
        for candidate in numbers:
            replica = AttemptId(job.id, candidate, 0)
            log = self._logs.log(replica)
            if log.exists() and log.size():
                return replica
        if numbers and all(attempt.log_size for attempt in self._reader.task_attempts(job.id, numbers[0])):
            raise Pruned(
                f"the log of {noun} {numbers[0]} of the {job.title} is gone. "
                "Retention has removed it, or the restored backup did not have it.",
                field=noun,
            )
        return None

    async def read_log(
        self, replica: AttemptId, *, follow: bool = False, last_lines: int | None = None
    ) -> AsyncIterator[bytes]:
        log = self._logs.log(replica)
        offset = 0
        if last_lines is not None:
            offset = await asyncio.to_thread(log.start_of_last_lines, last_lines, log.size())
        with self._watchers.watch(replica[:2]) as watch:
            while True:
                # Checked before the size: a log is whole before its replica shows as ended.
                is_last_round = not follow or not await self._commits.read(lambda state: _is_on_node(state, replica))
                if is_last_round:
                    log.load_final_size()
                size = log.size()
                while offset < size:
                    piece = await asyncio.to_thread(log.read, offset, _PIECE_SIZE)
                    if piece.end <= offset:
                        break
                    if piece.dropped:
                        yield f"\n[batchctl: {piece.dropped:,} bytes were not kept]\n".encode()
                    yield piece.data
                    offset = piece.end
                if is_last_round:
                    return
                self._engine.watch_log(replica, offset)
                await watch.changed()

    async def last_lines(self, replica: AttemptId, count: int) -> list[str]:
        return await asyncio.to_thread(failures.last_lines, self._logs.log(replica), count)

    async def stop(self, change: StopReplicas, by: Principal | None = None) -> None:
        """Applies `change`, and waits for the replicas that it has stopped to end."""
        for job_id in await self._commits.apply(change, by):
            await self._wait_until_stopped(job_id)

    async def remove(self, change: StopReplicas, by: Principal | None) -> None:
        """Like `stop`, and waits for their files to be deleted too. It finishes even if its caller hangs up."""

        async def stop_and_sweep() -> None:
            async with self._sweeper.sweep_afterwards():
                await self.stop(change, by)

        await uninterrupted(stop_and_sweep())

    async def _wait_until_stopped(self, job_id: int) -> None:
        with self._watchers.watch(job_id) as watch:
            while await self._commits.read(lambda state: job_id in state.live and bool(state.live[job_id].on_nodes)):
                await watch.changed()


def _is_on_node(state: State, replica: AttemptId) -> bool:
    return replica.job_id in state.live and replica.task_index in state.live[replica.job_id].on_nodes
