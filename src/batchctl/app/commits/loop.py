"""The commit loop: decides, commits, and only then starts tasks and answers callers.

An input, which is a caller's request or an engine's report, changes the state in memory at once. All the inputs that
arrive while one commit is on its way to disk share the next commit. `CommitLoop._run` is the whole cycle.

If a commit fails, its callers get an error. The loop waits until the database can be written again, and then continues
from the last commit, exactly as a new server would.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any, ParamSpec, Protocol, TypeVar

from batchctl.app.commits.commit_thread import CommitThread
from batchctl.app.commits.effects import Effects
from batchctl.app.commits.state_machine import Request, StateMachine
from batchctl.app.commits.watchers import WRITABILITY, Watchers
from batchctl.core.model.decision import Decision
from batchctl.core.model.principal import Principal
from batchctl.core.model.records import Job
from batchctl.core.state.state import State
from batchctl.errors import Unavailable
from batchctl.runner.errors import SHORTAGES
from batchctl.store.job_cache import JobCache
from batchctl.store.store import Store, StoreError

logger = logging.getLogger(__name__)
_Result = TypeVar("_Result")
_Arguments = ParamSpec("_Arguments")

_RECOVERY_DELAY = 1.0
_MANY_REQUESTS = 4  # in the last commit and the next together. Fewer callers would lose more by waiting than they gain.
_BATCHING_STEP = 0.001
_LONGEST_BATCHING = 0.008
_STOPPING = "the server is stopping. Call again when it is back."


class CommitHooks(Protocol):
    """What the rest of the server does around a commit. `App` implements it."""

    def before_commit(self, decision: Decision) -> None:
        """It may add to the decision. If it raises, the commit fails."""

    def after_commit(self, decision: Decision, seconds: float) -> None:
        """`seconds` is how long the commit took."""

    def after_decision(self) -> None:
        """Follows every decision, including one that had nothing to commit."""


class CommitLoop:
    def __init__(
        self,
        machine: StateMachine,
        effects: Effects,
        hooks: CommitHooks,
        store: Store,
        job_cache: JobCache,
        watchers: Watchers,
    ) -> None:
        self.is_dispatching = False  # whether decisions may start tasks
        self._machine = machine
        self._effects = effects
        self._hooks = hooks
        self._store = store
        self._job_cache = job_cache
        self._watchers = watchers
        self._thread = CommitThread(store.writer)
        self._failure: Exception | None = None  # why commits fail at present
        self._is_idle = False
        self._is_closing = False

    async def apply(self, change: Callable[[State, float], _Result], by: Principal | None = None) -> _Result:
        """Calls `change(state, now)`, and returns its result once this and all earlier changes are on disk.

        A caller that is cancelled meanwhile still waits for the commit, so the locks that it holds last until then.
        """
        self._check_accepts_changes()
        request = Request(change, by)
        self._machine.apply_request(request)
        return await request.reply

    async def _run(self) -> None:
        requests: list[Request[Any]] = []
        while not self._is_closing or self._machine.requests:
            await self._wait_for_inputs(last_count=len(requests))
            requests = []
            try:
                if self._failure:  # A call of `write` has failed since the last commit, so recover first.
                    raise self._failure
                decision = self._machine.decide(may_start=self.is_dispatching)
                requests = self._machine.take_requests()
                await self._commit(decision)
                try:
                    self._hooks.after_decision()
                    # Commit first: a crash after the spawn would otherwise run the task twice.
                    self._effects.carry_out(decision)
                finally:
                    for request in requests:  # Last, so that tasks start while the replies are made.
                        request.answer()
            except Exception as error:
                await self._recover(error, requests)
            except BaseException:  # as after a second Ctrl-C
                _fail_as_stopping(requests)
                raise

    async def _commit(self, decision: Decision) -> None:
        if not decision.has_writes:
            return
        self._hooks.before_commit(decision)
        self._job_cache.before_commit(decision)
        start = time.perf_counter()
        await self._thread.commit(decision)
        self._hooks.after_commit(decision, time.perf_counter() - start)
        self._job_cache.after_commit(decision)
        self._watchers.after_commit(decision)

    async def _wait_for_inputs(self, last_count: int) -> None:
        """Returns when it is time to decide. `last_count` is the number of requests in the last commit."""
        machine = self._machine
        if machine.is_due.is_set():
            await asyncio.sleep(0)  # The last commit's replies and launches are sent first.
        self._is_idle = True
        await machine.is_due.wait()
        self._is_idle = False

        if machine.requests and last_count + len(machine.requests) >= _MANY_REQUESTS:
            # Wait for as long as more come, since a commit costs about as much as two calls.
            deadline = time.monotonic() + _LONGEST_BATCHING
            count = 0
            while len(machine.requests) > count and time.monotonic() < deadline:
                count = len(machine.requests)
                await asyncio.sleep(_BATCHING_STEP)

    # Other ways to read and write.

    @property
    def state(self) -> State:
        """It is ahead of the store, so no reply may depend on it alone. `read` is safe for a reply."""
        return self._machine.state

    def find(self, job_id: int) -> Job | None:
        """The job as it was last decided, whether or not that is committed yet."""
        return self._machine.find(job_id)

    async def read(self, query: Callable[[State], _Result]) -> _Result:
        """Returns `query(state)` once that state is committed. It is for what only memory holds."""
        if self._is_idle and not self._machine.is_due.is_set():
            return query(self._machine.state)
        return await self.apply(lambda state, _: query(state))

    async def write(
        self, work: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> _Result:
        """Runs a transaction on tables that `core` does not know, such as that of tokens, between two commits.

        As with `apply`, a caller that is cancelled meanwhile still waits for the transaction.
        """
        self._check_accepts_changes()
        try:
            return await self._thread.run(partial(work, *args, **kwargs))
        except StoreError as error:
            self._note_failure(error)
            raise _cannot_write(error) from error

    # Starting and stopping.

    def start(self, *, dispatch: bool) -> None:
        """The engine must be open. Without `dispatch`, no task is started."""
        self.is_dispatching = dispatch
        self._machine.reconcile()
        self._task = asyncio.create_task(self._run())
        self._task.add_done_callback(self._on_loop_ended)

    def _on_loop_ended(self, _: object) -> None:
        """No commit follows once asyncio has cancelled the loop. A caller that went on waiting would hang the exit."""
        self._is_closing = True
        _fail_as_stopping(self._machine.take_requests())

    def stop_dispatching(self) -> None:
        self.is_dispatching = False

    async def close(self) -> None:
        """Commits the requests that were already applied."""
        self._is_closing = True
        self.stop_dispatching()
        self._machine.is_due.set()
        await self._task
        self._thread.close()

    # When a commit fails.

    @property
    def is_writable(self) -> bool:
        return self._failure is None

    def _check_accepts_changes(self) -> None:
        if self._failure:
            raise _cannot_write(self._failure)
        if self._is_closing:
            raise Unavailable(_STOPPING)

    def _note_failure(self, error: Exception) -> None:
        if self._failure is None:
            self._watchers.wake([WRITABILITY])
            if cause := _outside_cause(error):
                logger.error("cannot commit, and will try again", extra={"cause": cause})
            else:
                logger.error("internal error; going back to the last commit", exc_info=error)
        self._failure = error
        self._machine.distrust_state()

    async def _recover(self, error: Exception, requests: list[Request[Any]]) -> None:
        """Fails every request that is not answered yet. Returns when commits work again, or the server stops."""
        self._note_failure(error)
        for request in requests + self._machine.take_requests():
            request.fail(_cannot_write(error))
        while self._failure and not self._is_closing:
            await asyncio.sleep(_RECOVERY_DELAY)
            try:
                await self._thread.run(self._store.writer.probe)
                self._job_cache.forget()  # The commit that failed may have reached the store all the same.
                self._machine.reload()
            except StoreError as new_error:
                self._note_failure(new_error)
            else:
                self._failure = None
                self._watchers.wake_all()
                logger.info("commits work again")


def _fail_as_stopping(requests: list[Request[Any]]) -> None:
    for request in requests:
        request.fail(Unavailable(_STOPPING))


def _outside_cause(error: Exception) -> str | None:
    """What the database or the operating system said. None if the error is a bug in the server."""
    if isinstance(error, StoreError):
        return str(error.orig)
    if isinstance(error, OSError) and error.errno in SHORTAGES:
        return error.strerror
    return None


def _cannot_write(error: Exception) -> Unavailable:
    cause = _outside_cause(error) or "an internal error, which its log shows"
    return Unavailable(f"the server cannot write its database just now ({cause}). Try again.")
