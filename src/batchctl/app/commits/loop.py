"""The commit loop: hands `core` its inputs, commits what it decided, and only then answers and acts.

Inputs change the state in memory at once. All that arrive while one commit is on its way to disk share the
next. If a commit fails, its callers get an error, memory is reloaded from the store, and the engine is asked
to report again what it knows: exactly as after a restart.

A bug that one input, attempt or job runs into fails only that. It may have left memory half changed, so memory is
reloaded then too, and the other inputs that were not yet committed are applied again.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, ParamSpec, Protocol, TypeVar

from msgspec import Struct

from batchctl.app.commits.commit_thread import CommitThread
from batchctl.app.commits.committed import Committed
from batchctl.app.commits.watchers import EXPANDABLE, GPU_JOBS, NODES, WRITABILITY, Watchers
from batchctl.core import commit, nodes
from batchctl.core.attempts import on_report
from batchctl.core.cluster import Cluster, Demand
from batchctl.core.decision import Decision, Order, Stop
from batchctl.core.dispatch import demand
from batchctl.core.prefetch import SchedulingError
from batchctl.core.principal import Principal
from batchctl.core.records import Attempt, AttemptId, Failure, FailureKind, Job
from batchctl.core.reports import Adopted, Ended, Printed, Report, Unstarted
from batchctl.core.state import Intake, LiveRecords, State
from batchctl.core.transitions import TaskState
from batchctl.engines.engine import Assignment, Engine
from batchctl.engines.gateway import Answerer
from batchctl.errors import Unavailable, UserError
from batchctl.runner.errors import SHORTAGES
from batchctl.runner.protocol import Launch
from batchctl.spec.limits import MOST_TASKS
from batchctl.spec.spec import Submission
from batchctl.store.store import Store, StoreError

logger = logging.getLogger(__name__)
_Result = TypeVar("_Result")
_Arguments = ParamSpec("_Arguments")

# A timer runs on the monotonic clock, which misses a suspend or a clock step. It is then at most this late.
_LONGEST_SLEEP = 60.0
_RECOVERY_DELAY = 1.0
_MANY_INPUTS = 4  # in the last commit and the next together. Fewer callers would lose more by waiting than they gain.
_MANY_ATTEMPTS = 8
_GATHERING_STEP, _LONGEST_GATHERING = 0.001, 0.008
_BUG = "because of an error in the server, which its log shows"
_NOT_LAUNCHED = Failure(FailureKind.COULD_NOT_START, f"could not be started {_BUG}")
_NOT_RECORDED = Failure(FailureKind.LOST, f"lost: its outcome could not be recorded {_BUG}")


class LaunchBuilder(Protocol):
    """What the loop needs of `app.launching.launches.Launches`, which imports this package."""

    def of(self, job: Job, attempts: list[Attempt], is_pinned: bool) -> tuple[Launch, list[Assignment]]: ...


class _Input(Struct):
    change: Callable[[State, float], Any]
    by: Principal | None  # None for the server itself
    answer: asyncio.Future[Any]
    result: Any = None  # the answer, once the change is committed


class CommitLoop:
    # For the engine. They are set later, as they are built on this loop.
    answer_transfer: Answerer
    on_printed: Callable[[Printed], None]

    def __init__(
        self,
        store: Store,
        engine: Engine,
        committed: Committed,
        watchers: Watchers,
        launches: LaunchBuilder,
        new_state: Callable[[Cluster, LiveRecords], State],
    ) -> None:
        self.is_dispatching = True
        self.intake = Intake(self._read_submission, self._read_attempts)
        self.preparers: list[Callable[[Decision], None]] = []  # Each may add to a decision before its commit.
        self.observers: list[Callable[[Decision, float], None]] = []  # Each gets every commit, and its duration.
        self._store = store
        self._engine = engine
        self._committed = committed
        self._watchers = watchers
        self._launches = launches
        self._new_state = new_state
        self._loop = asyncio.get_running_loop()
        self._thread = CommitThread(store.writer)
        self.state = self._load()  # The state is ahead of the store, so no reply may depend on it alone.
        self._was_expanding = False
        self._inputs: list[_Input] = []  # for the next commit
        self._is_due = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._fault: Exception | None = None  # Commits fail, and so every input is refused.
        self._is_stale = False  # Memory cannot be trusted until it is reloaded.
        self._failed_reports: Counter[AttemptId] = Counter()  # how often each attempt's reports have run into a bug
        self._is_idle = self._is_closing = False
        self.has_gpu_jobs = False  # as of the last decision

    async def open(self) -> None:
        await self._engine.open(self)
        self._resume()
        self._task = asyncio.create_task(self._run())

    async def close(self) -> None:
        self._is_closing = True
        self.is_dispatching = False
        self._is_due.set()
        await self._task
        await self._engine.close()
        self._thread.close()

    async def apply(self, change: Callable[[State, float], _Result], by: Principal | None = None) -> _Result:
        """Applies `change` to the state, and returns its result once this and all earlier changes are on disk."""
        if self._fault or self._is_closing:
            raise _unavailable(self._fault)
        answer: asyncio.Future[_Result] = self._loop.create_future()
        self._apply_now(_Input(change, by, answer))
        return await answer

    async def read(self, look: Callable[[State], _Result]) -> _Result:
        """Reads state that only memory holds. Returns what `look` saw, once that state is committed."""
        if self._is_idle and not self._is_due.is_set():
            return look(self.state)
        return await self.apply(lambda state, _: look(state))

    async def write(
        self, work: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> _Result:
        """Runs a transaction that does not concern `core`, between two commits."""
        if self._fault or self._is_closing:
            raise _unavailable(self._fault)
        try:
            return await self._thread.run(partial(work, *args, **kwargs))
        except StoreError as error:
            self._fail(error)
            raise _unavailable(error) from error

    @property
    def is_writable(self) -> bool:
        return self._fault is None

    def find(self, job_id: int) -> Job | None:
        """The job as it was last decided, whether or not that is committed yet."""
        if live := self.state.live.get(job_id):
            return None if live.job.is_internal else live.job
        for decision in (self.state.decision, self._in_progress):
            if job_id in decision.deleted:
                return None
            if job_id in decision.jobs:
                return decision.jobs[job_id]
        return self._committed.find([job_id]).get(job_id)

    def on_report(self, report: Report) -> None:
        if isinstance(report, Printed):
            self.on_printed(report)
            return
        if self._fault or self._is_stale:
            return
        try:
            if self._failed_reports and report.attempt_id in self._failed_reports:
                self._end_attempt(report)
            else:
                on_report(self.state, report, time.time())
        except Exception:
            logger.exception("internal error; the attempt fails", extra={"attempt": str(report.attempt_id)})
            self._failed_reports[report.attempt_id] += 1
            self._is_stale = True
        self._is_due.set()
        if isinstance(report, Adopted):
            self.on_log_grew(report.attempt_id)  # Log followers may have asked before the engine found the attempt.

    def on_log_grew(self, attempt_id: AttemptId) -> None:
        self._watchers.wake([attempt_id[:2]])

    def on_cluster(self, cluster: Cluster) -> None:
        nodes.on_cluster(self.state, cluster)
        self._watchers.wake([NODES])
        self._is_due.set()

    def os_user_of(self, job_id: int) -> str | None:
        live = self.state.live.get(job_id)
        return live.job.os_user if live else None

    def is_prefetched(self, attempt_id: AttemptId) -> bool:
        attempt = self.state.attempt_on_node(attempt_id)
        return attempt is not None and attempt.is_prefetched and attempt.started_at is None

    def demand(self) -> list[Demand]:
        return demand(self.state) if self.is_dispatching and not (self._fault or self._is_stale) else []

    def _apply_now(self, one: _Input) -> None:
        try:
            if not self._is_stale:
                self.state.by = one.by.user if one.by else ""
                one.result = one.change(self.state, time.time())
        except UserError as refusal:
            _answer([one], refusal)
            return
        except Exception as error:
            logger.exception("internal error; the request fails", extra={"user": one.by and one.by.user})
            self._is_stale = True
            _answer([one], error)
        else:
            self._inputs.append(one)
        finally:
            self.state.by = ""
        self._is_due.set()

    def _end_attempt(self, report: Report) -> None:
        """Fails an attempt whose report has hit a bug. If this hits one too, its reports are dropped."""
        if self._failed_reports[report.attempt_id] > 1:
            return
        if isinstance(report, Ended | Unstarted):
            on_report(self.state, Ended(report.attempt_id, time.time(), failure=_NOT_RECORDED), time.time())
        else:
            self.state.decision.orders.append(Stop(report.attempt_id))

    async def _run(self) -> None:
        inputs: list[_Input] = []
        while not self._is_closing or self._inputs:
            self._is_idle = True
            await self._is_due.wait()
            self._is_idle = False
            await self._gather(len(inputs))
            inputs = []
            try:
                decision = self._in_progress = self._decide()
                self._is_due.clear()
                inputs, self._inputs = self._inputs, []
                await self._commit(decision)
                try:
                    # Commit first: a crash after the spawn would otherwise run the task twice.
                    self._act(decision)
                finally:
                    _answer(inputs, None)  # Last, so that tasks start while the replies are made.
            except Exception as error:
                self._fail(error)
                _answer(inputs + self._inputs, _unavailable(error))
                self._inputs = []
                await self._recover()
            else:
                if self._is_due.is_set():
                    await asyncio.sleep(0)  # Send this commit's replies and launches before deciding the next.

    async def _gather(self, last_count: int) -> None:
        """Lets other calls go before the next decision. `last_count` is how many inputs the last commit had."""
        if self._inputs and last_count + len(self._inputs) >= _MANY_INPUTS:
            # Wait for as long as more come, since a commit costs about as much as two calls.
            end, count = time.monotonic() + _LONGEST_GATHERING, 0
            while len(self._inputs) > count and time.monotonic() < end:
                count = len(self._inputs)
                await asyncio.sleep(_GATHERING_STEP)
        elif len(self.state.decision.attempts) >= _MANY_ATTEMPTS:
            # Calls that came during these reports are answered now, or they would wait for the decision too.
            await asyncio.sleep(_GATHERING_STEP)

    async def _commit(self, decision: Decision) -> None:
        if decision.has_writes:
            for prepare in self.preparers:
                prepare(decision)
            self._committed.before_commit(decision)
            start = time.perf_counter()
            await self._thread.commit(decision)
            for observe in self.observers:
                observe(decision, time.perf_counter() - start)
            self._committed.after_commit(decision)
            self._watchers.after_commit(decision)

    def _decide(self) -> Decision:
        if self._fault:
            raise self._fault
        failed: list[int] = []
        while True:
            while self._is_stale:
                self._reload()
            now = time.time()
            try:
                for live in filter(None, map(self.state.live.get, failed)):
                    commit.fail_to_start(self.state, live, _NOT_LAUNCHED, now)
                decision = commit.finish_commit(self.state, now, may_start=self.is_dispatching)
            except SchedulingError as error:
                if error.job_id in failed:
                    raise
                logger.exception("internal error; the job fails", extra={"job_id": error.job_id})
                failed.append(error.job_id)
                self._is_stale = True
            else:
                self._set_timer(now)
                self._note_gpu_jobs()
                return decision

    def _note_gpu_jobs(self) -> None:
        if self.has_gpu_jobs != bool(self.state.index.gpu_jobs):
            self.has_gpu_jobs = not self.has_gpu_jobs
            self._watchers.wake([GPU_JOBS])

    def _set_timer(self, now: float) -> None:
        if self._timer:
            self._timer.cancel()
        if (deadline := commit.next_deadline(self.state, now)) is not None:
            self._timer = self._loop.call_later(min(deadline - now, _LONGEST_SLEEP), self._is_due.set)

    def _act(self, decision: Decision) -> None:
        if self.state.index.expandable or self._was_expanding:
            self._was_expanding = bool(self.state.index.expandable)
            self._watchers.wake([EXPANDABLE])
        self._engine.acknowledge(decision.acknowledged)
        for attempt_id in decision.acknowledged if self._failed_reports else ():
            del self._failed_reports[attempt_id]
        for order in decision.orders:
            self._send(order)
        for job_id, attempts in decision.starts.items():
            job = decision.jobs.get(job_id) or self.state.live[job_id].job  # A prefetched job's record is unchanged.
            self._launch(job, attempts, is_pinned=job_id in decision.pinned)

    def _launch(self, job: Job, attempts: list[Attempt], is_pinned: bool) -> None:
        prepared = None
        try:
            prepared = self._launches.of(job, attempts, is_pinned=is_pinned)
            self._engine.start(*prepared)
        except StoreError:
            raise
        except Exception:
            if prepared is None and len(attempts) > 1 and not job.policy.is_gang:
                for attempt in attempts:  # The cause may be one task's input.
                    self._launch(job, [attempt], is_pinned)
                return
            logger.exception("internal error; the attempt fails", extra={"attempt": str(attempts[0].id)})
            for attempt in attempts:
                self.on_report(Ended(attempt.id, time.time(), failure=_NOT_LAUNCHED))
                if prepared:
                    self._send(Stop(attempt.id))  # The engine may have sent the launch before it raised.

    def _send(self, order: Order) -> None:
        try:
            self._engine.execute(order)
        except Exception:
            logger.exception("internal error; an order was not sent", extra={"attempt": str(order.attempt_id)})

    def _load(self) -> State:
        self._in_progress = Decision()
        state = self._new_state(self._engine.cluster, self._store.reader.live_records())
        state.intake = self.intake
        return state

    def _read_submission(self, job_id: int) -> Submission:
        return self._in_progress.submissions.get(job_id) or self._committed.submission(job_id)

    def _read_attempts(self, job_id: int, only: int | None) -> list[Attempt]:
        reader = self._store.reader
        stored = (
            reader.latest_attempts(job_id, 0, list(TaskState), MOST_TASKS)
            if only is None
            else reader.task_attempts(job_id, only)
        )
        return stored + self._in_progress.attempts_of(job_id, only)

    def _reload(self) -> None:
        self.state, self._is_stale = self._load(), False
        self._resume()
        inputs, self._inputs = self._inputs, []
        for one in inputs:
            self._apply_now(one)

    def _resume(self) -> None:
        self._engine.reconcile(self.state.attempts_on_nodes())
        self._is_due.set()

    def _fail(self, error: Exception) -> None:
        if self._fault is None:
            self._watchers.wake([WRITABILITY])
            if cause := _outside_cause(error):
                logger.error("cannot commit, and will try again", extra={"cause": cause})
            else:
                logger.error("internal error; going back to the last commit", exc_info=error)
        self._fault = error
        self._is_due.set()

    async def _recover(self) -> None:
        while not self._is_closing:
            await asyncio.sleep(_RECOVERY_DELAY)
            try:
                await self._thread.run(self._store.writer.probe)
                self.state = self._load()
            except StoreError as error:
                self._fail(error)
            else:
                self._committed.forget()  # The commit that failed may have reached the store all the same.
                self._fault, self._is_stale = None, False
                self._resume()
                self._watchers.wake_all()
                logger.info("commits work again")
                return


def _outside_cause(fault: Exception) -> str | None:
    """None if it is a bug."""
    if isinstance(fault, StoreError):
        return str(fault.orig)
    return fault.strerror if isinstance(fault, OSError) and fault.errno in SHORTAGES else None


def _unavailable(fault: Exception | None) -> Unavailable:
    if fault is None:
        return Unavailable("the server is stopping. Call again when it is back.")
    cause = _outside_cause(fault) or "an internal error, which its log shows"
    return Unavailable(f"the server cannot write its database just now ({cause}). Try again.")


def _answer(inputs: list[_Input], error: Exception | None) -> None:
    for one in inputs:
        if one.answer.done():
            continue
        if error:
            one.answer.set_exception(error)
        else:
            one.answer.set_result(one.result)
