"""Makes executors, adds and watches their calls, and deletes those whose clients have gone.

An executor is the SDK's `concurrent.futures` interface. On the server it is a pool, and one job of that pool to which
the client keeps adding tasks, one for each function call.
"""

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

from batchctl.app.commits.loop import CommitLoop
from batchctl.app.commits.watchers import Watchers
from batchctl.app.files.blobs import Blobs, owner_of
from batchctl.app.submitting.submissions import Submissions
from batchctl.app.workloads.replicas import Replicas
from batchctl.core.controllers import executors
from batchctl.core.model.decision import Decision
from batchctl.core.model.principal import Principal
from batchctl.core.model.records import AttemptId, Job
from batchctl.core.model.transitions import TaskState
from batchctl.core.state.state import State
from batchctl.errors import Forbidden, Invalid, WrongState
from batchctl.spec import checks, limits
from batchctl.spec.spec import JobSpec, Submission
from batchctl.store import calls
from batchctl.store.blobs import calls_of
from batchctl.store.calls import Status
from batchctl.store.job_cache import JobCache
from batchctl.store.store import Store

CLIENTS = "clients of executors"  # wakes when an executor is made, or its client disconnects
_MOST_CALLS = 1000  # in one request
_RESULTS_PER_REPLY = 256  # Each can have 64 KiB.
_CLIENT_TIMEOUT = 10.0
_LONGEST_CLIENT_TIMEOUT = 7 * 24 * 3600
# After a restart, a client gets this many timeouts to come back, since it may be slow to notice the new server.
_TIMEOUTS_AFTER_RESTART = 2


class Executors:
    def __init__(
        self,
        submissions: Submissions,
        replicas: Replicas,
        blobs: Blobs,
        store: Store,
        commits: CommitLoop,
        job_cache: JobCache,
        watchers: Watchers,
    ) -> None:
        self._submissions = submissions
        self._replicas = replicas
        self._blobs = blobs
        self._reader = store.reader
        self._commits = commits
        self._job_cache = job_cache
        self._watchers = watchers
        # By job id: for each stream that watches the job, the calls that have changed since it last sent them.
        self._changed: defaultdict[int, list[set[int]]] = defaultdict(list)
        self._streams: Counter[str] = Counter()  # how many clients watch each pool
        self._deadlines: dict[str, float] = {}  # when to remove each pool that no client watches
        self._is_first_check = True

    async def create(self, workers: Submission, spec: JobSpec, client_timeout: float, by: Principal) -> tuple[int, int]:
        """Returns the job's id and the pool's size. `workers` is as for `Pools.create`, and `spec` is the job's."""
        name = spec.policy.pool
        if not workers.pool or workers.pool.name != name:
            raise Invalid("job.pool", "must be the name of the executor's pool.")
        checks.check_range("client_timeout", math.ceil(client_timeout), 0, _LONGEST_CLIENT_TIMEOUT)
        workers = replace(workers, pool=replace(workers.pool, client_timeout=client_timeout or _CLIENT_TIMEOUT))
        job = Submission(replace(spec, calls=uuid.uuid4().hex), by.user, os_user=by.os_user)
        self._submissions.admission.check(job, by)

        def read(state: State) -> tuple[int, int]:
            if not (live := executors.job_of(state, name)):
                raise WrongState("the executor that this request made has ended. Use a new request id.")
            return live.job.id, state.pool(name).size

        try:
            await self._submissions.submit_replicas(
                workers, by, lambda state, prepared, now: executors.on_create(state, prepared, job, now)
            )
        finally:
            self._watchers.wake([CLIENTS])
        return await self._commits.read(read)

    async def add(
        self, job_id: int, chunk: calls.Chunk, held: Sequence[str], released: Sequence[str], by: Principal
    ) -> None:
        """Adds calls. The blobs in `held`, such as large arguments, are kept until they come back in `released`."""
        job = self._own_job(job_id, by)
        checks.check_range("first_index", chunk.start, 0, limits.HIGHEST_INDEX)
        checks.check_count("calls", chunk.calls, _MOST_CALLS)
        checks.check_count("held_blobs", [*held, *released], limits.IDS_PER_REQUEST)
        if any("\0" in call for call in chunk.calls):
            raise Invalid("calls", "cannot hold a NUL.")
        state = self._commits.state
        pool = state.pool(executors.open_job(state, job).job.policy.pool)
        holder = calls_of(pool.job_id)
        row = calls.row_of(self._job_cache.submission(job_id).spec.calls, chunk)

        def change(state: State, _: float) -> None:
            if executors.on_add(state, job, chunk.start, len(chunk.calls)):
                state.decision.extra_rows.append(row)

        if held:
            await self._blobs.hold(owner_of(job), holder, held)
        if chunk.calls:
            self._submissions.admission.limits.check_free_disk()
            await self._commits.apply(change, by)
        if released:
            await self._blobs.let_go(owner_of(job), holder, released)

    async def watch(self, job_id: int, first_index: int, by: Principal) -> AsyncIterator[list[Status]]:
        """Yields the status of each call from `first_index` on, and then of each call that starts or ends."""
        job = self._own_job(job_id, by)
        checks.check_range("first_index", first_index, 0, limits.HIGHEST_INDEX)
        changed: set[int] = set()
        indexes: Iterator[int] = iter(range(first_index, job.total))
        with self._watchers.watch(job_id) as watch, self._connected(job, changed):
            while True:
                job = self._job_cache.job(job_id)
                indexes = chain(indexes, sorted(changed))
                changed.clear()
                while page := list(islice(indexes, _RESULTS_PER_REPLY)):
                    found = self._reader.call_statuses(job_id, page)
                    is_stopping = self._job_cache.job(job_id).is_stopping
                    if reported := [status for status in found if _is_reported(status.state, is_stopping)]:
                        yield reported
                    await asyncio.sleep(0)
                if job.state.is_final:
                    raise executors.closed(job)
                indexes = iter(())
                await watch.changed()

    def after_commit(self, decision: Decision) -> None:
        if not self._changed:
            return
        for attempt in decision.attempts.values():
            if attempt.state is not TaskState.ASSIGNED:
                for changed in self._changed.get(attempt.id.job_id, ()):
                    changed.add(attempt.id.task_index)

    async def cancel(self, job_id: int, indexes: Sequence[int], by: Principal) -> list[int]:
        """Cancels the calls that have not started, and returns their indexes. It waits for the nodes to confirm."""
        job = self._own_job(job_id, by)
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
        return [status.task_index for status in found if status.state is TaskState.CANCELLED]

    async def delete(self, job_id: int, by: Principal) -> None:
        job = self._job_cache.job(job_id)
        by.check_may_change(job)
        self._check_has_calls(job)
        await self._replicas.remove(lambda state, now: executors.on_delete(state, job, by, now), by)

    async def delete_abandoned(self) -> float | None:
        """Removes the executors whose clients have been gone for too long. Returns when to run again."""
        now = time.time()
        factor = _TIMEOUTS_AFTER_RESTART if self._is_first_check else 1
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
        """While a client is connected, its executor is kept, and `changed` collects the calls that change."""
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

    def _own_job(self, job_id: int, by: Principal) -> Job:
        """Refuses even an administrator, since a call runs as the job's OS user and a client unpickles its result."""
        if not by.owns(job := self._job_cache.job(job_id)):
            raise Forbidden(f"job {job_id} belongs to another user. Make an executor of your own.")
        self._check_has_calls(job)
        return job

    def _check_has_calls(self, job: Job) -> None:
        if not self._job_cache.submission(job.id).spec.calls:
            raise WrongState(f"job {job.id} is not that of an executor.", field="job_id")


def _is_reported(state: TaskState, is_job_stopping: bool) -> bool:
    if state is TaskState.CANCELLED:
        return not is_job_stopping  # When the whole job stops, its calls get that cause instead.
    return state.is_final or state is TaskState.RUNNING
