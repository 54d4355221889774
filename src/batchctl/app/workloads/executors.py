"""Makes executors, adds and watches their calls, and deletes those whose clients have gone."""

import asyncio
import math
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice

from msgspec.structs import replace

from batchctl.app.commits.committed import Committed
from batchctl.app.commits.loop import CommitLoop
from batchctl.app.commits.watchers import Watchers
from batchctl.app.files.blobs import Blobs, owner_of
from batchctl.app.submitting.submissions import Submissions
from batchctl.app.workloads.replicas import Replicas
from batchctl.core import executors
from batchctl.core.decision import Decision
from batchctl.core.principal import Principal
from batchctl.core.records import AttemptId, Job
from batchctl.core.state import State
from batchctl.core.transitions import TaskState
from batchctl.errors import Forbidden, Invalid, WrongState
from batchctl.spec import checks, limits
from batchctl.spec.spec import JobSpec, Submission
from batchctl.store import calls
from batchctl.store.blobs import calls_of
from batchctl.store.calls import Status
from batchctl.store.store import Store

CLIENTS = "clients of executors"  # wakes when an executor is made, or its client disconnects
_MOST_CALLS = 1000  # in one request
_PAGE = 256  # Each result can have 64 KiB.
_CLIENT_TIMEOUT, _LONGEST_CLIENT_TIMEOUT = 10.0, 7 * 24 * 3600
# A client has to find a new server, and may be slow to notice it.
_TIMEOUTS_AFTER_RESTART = 2


class Executors:
    def __init__(
        self,
        submissions: Submissions,
        replicas: Replicas,
        blobs: Blobs,
        store: Store,
        commits: CommitLoop,
        committed: Committed,
        watchers: Watchers,
    ) -> None:
        self._submissions = submissions
        self._replicas = replicas
        self._blobs = blobs
        self._reader = store.reader
        self._commits = commits
        self._committed = committed
        self._watchers = watchers
        self._changed: defaultdict[int, list[set[int]]] = defaultdict(list)  # by job: what each stream has yet to send
        self._streams: Counter[str] = Counter()  # by pool
        self._deadlines: dict[str, float] = {}  # by pool, while it has no stream
        self._is_first_check = True

    async def create(self, workers: Submission, spec: JobSpec, client_timeout: float, by: Principal) -> tuple[int, int]:
        """Returns the job's id and the pool's size. `workers` is as for `Pools.create`, and `spec` is the job's."""
        name = spec.policy.pool
        if not workers.pool or workers.pool.name != name:
            raise Invalid("job.pool", "must be the name of the executor's pool.")
        checks.check_range("client_timeout", math.ceil(client_timeout), 0, _LONGEST_CLIENT_TIMEOUT)
        workers = replace(workers, pool=replace(workers.pool, client_timeout=client_timeout or _CLIENT_TIMEOUT))
        job = Submission(replace(spec, calls=uuid.uuid4().hex), by.user, os_user=by.os_user)
        self._submissions.check(job, by)

        def look(state: State) -> tuple[int, int]:
            if not (live := executors.job_of(state, name)):
                raise WrongState("the executor that this request made has ended. Use a new request id.")
            return live.job.id, state.pool(name).size

        try:
            await self._submissions.create_once(
                workers, by, lambda state, packed, now: executors.on_create(state, packed[0], job, now)
            )
        finally:
            self._watchers.wake([CLIENTS])
        return await self._commits.read(look)

    async def add(
        self, job_id: int, chunk: calls.Chunk, held: Sequence[str], released: Sequence[str], by: Principal
    ) -> None:
        job = self._own(job_id, by)
        checks.check_range("first_index", chunk.start, 0, limits.HIGHEST_INDEX)
        checks.check_count("calls", chunk.calls, _MOST_CALLS)
        checks.check_count("held_blobs", [*held, *released], limits.IDS_PER_REQUEST)
        if any("\0" in call for call in chunk.calls):
            raise Invalid("calls", "cannot hold a NUL.")
        state = self._commits.state
        holder = calls_of(state.pool(executors.open_job(state, job).job.policy.pool).job_id)
        row = calls.row_of(self._committed.submission(job_id).spec.calls, chunk)

        def change(state: State, _: float) -> None:
            if executors.on_add(state, job, chunk.start, len(chunk.calls)):
                state.decision.extra_rows.append(row)

        if held:
            await self._blobs.hold(owner_of(job), holder, held)
        if chunk.calls:
            self._submissions.check_submission_limits(0, 0)
            await self._commits.apply(change, by)
        if released:
            await self._blobs.let_go(owner_of(job), holder, released)

    async def watch(self, job_id: int, first_index: int, by: Principal) -> AsyncIterator[list[Status]]:
        job, changed = self._own(job_id, by), set[int]()
        checks.check_range("first_index", first_index, 0, limits.HIGHEST_INDEX)
        indexes: Iterator[int] = iter(range(first_index, job.total))
        with self._watchers.watch(job_id) as watch, self._connected(job, changed):
            while True:
                job, indexes = self._committed.job(job_id), chain(indexes, sorted(changed))
                changed.clear()
                while page := list(islice(indexes, _PAGE)):
                    found = self._reader.call_statuses(job_id, page)
                    is_stopping = self._committed.job(job_id).is_stopping
                    if reported := [one for one in found if _is_reported(one.state, is_stopping)]:
                        yield reported
                    await asyncio.sleep(0)
                if job.state.is_final:
                    raise executors.closed(job)
                indexes = iter(())
                await watch.changed()

    def on_commit(self, decision: Decision, _: float) -> None:
        for attempt in decision.attempts.values() if self._changed else ():
            if attempt.state is not TaskState.ASSIGNED:
                for changed in self._changed.get(attempt.id.job_id, ()):
                    changed.add(attempt.id.task_index)

    async def cancel(self, job_id: int, indexes: Sequence[int], by: Principal) -> list[int]:
        """Returns those that never started, once their nodes have said which they are."""
        job = self._own(job_id, by)
        checks.check_count("indexes", indexes, limits.IDS_PER_REQUEST)

        def is_undecided(state: State, attempt_id: AttemptId) -> bool:
            return (attempt := state.attempt_on_node(attempt_id)) is not None and attempt.state is TaskState.ASSIGNED

        with self._watchers.watch(job_id) as watch:
            recalled = await self._commits.apply(
                lambda state, now: executors.on_cancel_unstarted(state, job, indexes, now), by
            )
            while await self._commits.read(lambda state: any(is_undecided(state, one) for one in recalled)):
                await watch.changed()
        found = await asyncio.to_thread(self._reader.call_statuses, job_id, list(indexes))
        return [one.task_index for one in found if one.state is TaskState.CANCELLED]

    async def delete(self, job_id: int, by: Principal) -> None:
        job = self._committed.job(job_id)
        by.check_may_change(job)
        self._check_has_calls(job)
        await self._replicas.remove(lambda state, now: executors.on_delete(state, job, by, now), by)

    async def delete_abandoned(self) -> float | None:
        """Removes the executors whose clients have been gone for too long. Returns when to look again."""
        now, factor = time.time(), _TIMEOUTS_AFTER_RESTART if self._is_first_check else 1
        self._is_first_check = False
        self._deadlines = {
            name: self._deadlines.get(name, now + timeout * factor)
            for name, pool in self._commits.state.pools.items()
            if (timeout := pool.rules.client_timeout) and name not in self._streams
        }
        for name in [name for name, deadline in self._deadlines.items() if deadline <= now]:
            if name in self._deadlines:  # Its client may have come back meanwhile.
                await self._replicas.remove(partial(executors.on_client_gone, name), None)
        return min(self._deadlines.values(), default=None)

    @contextmanager
    def _connected(self, job: Job, changed: set[int]) -> Iterator[None]:
        self._changed[job.id].append(changed)
        self._streams[job.policy.pool] += 1
        self._deadlines.pop(job.policy.pool, None)
        try:
            yield
        finally:
            self._changed[job.id] = [one for one in self._changed[job.id] if one is not changed]
            if not self._changed[job.id]:
                del self._changed[job.id]
            self._streams -= Counter([job.policy.pool])
            self._watchers.wake([CLIENTS])

    def _own(self, job_id: int, by: Principal) -> Job:
        """Not for an administrator either, since a call runs as the job's OS user and a client unpickles its result."""
        if not by.owns(job := self._committed.job(job_id)):
            raise Forbidden(f"job {job_id} belongs to another user. Make an executor of your own.")
        self._check_has_calls(job)
        return job

    def _check_has_calls(self, job: Job) -> None:
        if not self._committed.submission(job.id).spec.calls:
            raise WrongState(f"job {job.id} is not that of an executor.", field="job_id")


def _is_reported(state: TaskState, is_job_stopping: bool) -> bool:
    if state is TaskState.CANCELLED:
        return not is_job_stopping  # When the whole job stops, its calls get that cause instead.
    return state.is_final or state is TaskState.RUNNING
