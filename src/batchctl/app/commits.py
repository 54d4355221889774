"""The commit loop: hands `core` its inputs, commits what it decided, and only then answers and acts.

Inputs change the state in memory at once. All that arrive while one commit is on its way to disk share the
next. If a commit fails, its callers get an error, memory is reloaded from the store, and the engine is asked
to tell again what it knows: exactly as after a restart.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from batchctl.app.committed import Committed
from batchctl.app.launches import Launches
from batchctl.app.watchers import ANY_JOB, Watchers
from batchctl.core import timers
from batchctl.core.decision import Acknowledge, Decision, Start, Stop
from batchctl.core.dispatch import dispatch
from batchctl.core.ending import on_nodes_changed
from batchctl.core.errors import Refusal, Unavailable
from batchctl.core.progress import on_report
from batchctl.core.records import AttemptId
from batchctl.core.reports import Adopted, Report, Started
from batchctl.core.state import State
from batchctl.engines.engine import Engine
from batchctl.store.store import Store, StoreError

logger = logging.getLogger(__name__)
_Result = TypeVar("_Result")

# Nobody waits for the news that a task has started. Holding it back lets a short task start and end in one
# commit. Too high, and `status` lags behind what runs.
_LINGER = 0.005
_RECOVERY_DELAY = 1.0


class CommitLoop:
    def __init__(
        self, store: Store, engine: Engine, committed: Committed, watchers: Watchers, launches: Launches
    ) -> None:
        self.is_dispatching = True
        self._store = store
        self._engine = engine
        self._committed = committed
        self._watchers = watchers
        self._launches = launches
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="commit")
        self._state = self._load()
        self._callers: list[asyncio.Future[None]] = []
        self._is_due = asyncio.Event()
        self._alarm: asyncio.TimerHandle | None = None
        self._fault: Exception | None = None  # Memory cannot be trusted until it is reloaded.
        self._is_closing = False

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
        self._thread.shutdown()

    async def apply(self, change: Callable[[State, float], _Result]) -> _Result:
        """Gives `core` an input, and returns its answer once that, and all before it, is on disk."""
        if self._fault or self._is_closing:
            raise _unavailable(self._fault)
        try:
            result = change(self._state, time.time())
        except Refusal:
            raise
        except Exception as error:
            self._fail(error)
            raise
        committed = self._loop.create_future()
        self._callers.append(committed)
        self._is_due.set()
        await committed
        return result

    def on_report(self, report: Report) -> None:
        if self._fault:
            return
        try:
            on_report(self._state, report, time.time())
        except Exception as error:
            self._fail(error)
        if isinstance(report, Started):
            self._wake_within(_LINGER)
        else:
            self._is_due.set()
        if isinstance(report, Adopted):
            self.on_log_grew(report.attempt_id)  # Its followers asked before there was anyone to ask.

    def on_log_grew(self, attempt_id: AttemptId) -> None:
        self._watchers.wake([attempt_id[:2]])

    async def _run(self) -> None:
        while not self._is_closing or self._callers:
            await self._is_due.wait()
            self._is_due.clear()
            callers, self._callers = self._callers, []
            try:
                await self._commit()
            except Exception as error:
                self._fail(error)
                _answer(callers + self._callers, _unavailable(error))
                self._callers = []
                await self._recover()
            else:
                _answer(callers, None)

    async def _commit(self) -> None:
        if self._fault:
            raise self._fault
        decision = self._decide()
        if decision.has_writes:
            self._committed.before_commit(decision)
            await self._loop.run_in_executor(self._thread, self._store.writer.commit, decision)
            self._committed.after_commit(decision)
            self._watchers.wake([ANY_JOB, *decision.jobs, *(attempt_id[:2] for attempt_id in decision.attempts)])
        # Commit first: a crash after the spawn would otherwise run the task twice.
        self._act(decision)

    def _decide(self) -> Decision:
        if self._alarm:
            self._alarm.cancel()
            self._alarm = None
        now = time.time()
        timers.on_time(self._state, now)
        if self.is_dispatching:
            dispatch(self._state, now)
        if (deadline := timers.next_deadline(self._state)) is not None:
            self._wake_within(deadline - now)
        return self._state.take_decision()

    def _act(self, decision: Decision) -> None:
        for effect in decision.effects:
            match effect:
                case Start():
                    self._engine.start(self._launches.of(effect, self._committed.submission(effect.job.id)))
                case Stop():
                    self._engine.stop(effect.attempt_id)
                case Acknowledge():
                    self._engine.acknowledge(effect.attempt_id)

    def _wake_within(self, delay: float) -> None:
        when = self._loop.time() + delay
        if self._alarm is None or when < self._alarm.when():
            if self._alarm:
                self._alarm.cancel()
            self._alarm = self._loop.call_at(when, self._is_due.set)

    def _load(self) -> State:
        records = self._store.reader.live_records()
        return State(self._engine.nodes, records.last_job_id, records.jobs, records.attempts)

    def _resume(self) -> None:
        self._engine.reconcile(self._state.attempts_on_nodes())
        on_nodes_changed(self._state, time.time())
        self._is_due.set()

    def _fail(self, error: Exception) -> None:
        if error is not self._fault:
            if isinstance(error, StoreError):
                logger.error("cannot commit, and will try again: %s", error.orig)
            else:
                logger.error("internal error; going back to the last commit", exc_info=error)
        self._fault = error
        self._is_due.set()

    async def _recover(self) -> None:
        while not self._is_closing:
            await asyncio.sleep(_RECOVERY_DELAY)
            try:
                self._state = self._load()
            except StoreError as error:
                self._fail(error)
            else:
                self._fault = None
                self._resume()
                self._watchers.wake([ANY_JOB, *self._state.live])
                return


def _unavailable(fault: Exception | None) -> Unavailable:
    if fault is None:
        return Unavailable("the server is stopping. Call again when it is back.")
    cause = fault.orig if isinstance(fault, StoreError) else "an internal error, which its log shows"
    return Unavailable(f"the server cannot write its database just now ({cause}). Try again.")


def _answer(callers: list[asyncio.Future[None]], error: Exception | None) -> None:
    for caller in callers:
        if caller.cancelled():
            continue
        if error:
            caller.set_exception(error)
        else:
            caller.set_result(None)
