"""Starts the runners that `placement` asks for, and stops those that are no longer needed.

Every server starts a runner of its own and sends it all new work. The runners of earlier servers only finish
what they have, and serve the workers that they have. So an upgrade needs no special case, and tasks never inherit
from a server that is gone.

Further runners start when the first is full or busy. So no task waits for a file descriptor that another job's tasks
hold, and short tasks start in parallel. Each other OS user gets runners of their own, which stop when idle.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

from batchctl.core.model.records import AttemptId
from batchctl.engines.engine import Listener
from batchctl.engines.local import recovery
from batchctl.engines.local.placement import Placement
from batchctl.engines.local.reconciler import Reconciler
from batchctl.engines.local.runner_handle import RunnerHandle
from batchctl.engines.local.tracking import TrackedAttempts
from batchctl.engines.local.user_files import UserFiles
from batchctl.errors import WrongState
from batchctl.os_users import OsUser
from batchctl.runner import protocol

_KEEP_FURTHER_RUNNERS = 10.0  # after the last prefetched attempt. Too low makes each short array start them anew.
_MOST_SILENT_RUNNERS = 10  # of one user in a row. Then their attempts fail, and do not wait for ever.
_IDLE_CHECK = 60.0  # Too low makes a user's next job wait for a new runner, and too high keeps one for every user.


class Runners:
    """All runners of the home, with their slots and attempts. A user of None is the server's own OS user."""

    def __init__(
        self, directory: Path, log: Path, user_files: UserFiles, listener: Listener, earlier: Collection[RunnerHandle]
    ) -> None:
        self.placement = Placement(self._want)  # It has the runners that take new work.
        self.attempts = TrackedAttempts(listener, self.placement)
        self._reconciler = Reconciler(listener, self.attempts, earlier)
        self._directory = directory
        self._log = log
        self._user_files = user_files
        self._retired = set(earlier)  # those that get no new work, alive or dead
        self._wanted: set[OsUser | None] = set()  # the users for whom a runner is to be started
        self._is_any_wanted = asyncio.Event()
        self._start_after = 0.0  # on the monotonic clock
        self._silent_starts: Counter[OsUser | None] = Counter()  # since one of the user's runners last said hello
        self._last_prefetch_at = -math.inf
        self._keep_timer: asyncio.Handle | None = None  # While it is set, further runners stay though they are idle.
        self._idle_timers: dict[RunnerHandle, asyncio.Handle] = {}  # for those of other users

    def __iter__(self) -> Iterator[RunnerHandle]:
        return iter([*self._retired, *self.placement])

    async def start_first(self) -> RunnerHandle:
        """Raises OSError."""
        runner = await RunnerHandle.spawn(self._directory, self._log)
        self.placement.add(runner)
        return runner

    async def next_wanted(self) -> OsUser | None:
        """Waits until a runner should be started, and returns its user."""
        while not self._wanted:
            self._is_any_wanted.clear()
            await self._is_any_wanted.wait()
        await asyncio.sleep(self._start_after - time.monotonic())
        return next(iter(self._wanted))

    async def start(self, user: OsUser | None) -> RunnerHandle:
        """For another user it raises WrongState or OSError. For our own it tries until it succeeds."""
        spawn = partial(RunnerHandle.spawn, self._directory, self._log)
        try:
            if user:
                self._count_start(user)
                runner = await spawn(as_user=(user, self._user_files))
            else:
                runner = await recovery.retry_until_done("start a runner", spawn)
        finally:
            self._wanted.discard(user)
        self.placement.add(runner)
        loop = asyncio.get_running_loop()
        if user:
            self._idle_timers[runner] = loop.call_later(_IDLE_CHECK, self._stop_if_idle, runner)
        elif len(self.placement) > 1 and not self._keep_timer:
            self._keep_timer = loop.call_soon(self._stop_keeping)
        return runner

    def on_hello(self, runner: RunnerHandle, hello: protocol.Hello) -> None:
        del self._silent_starts[runner.user]
        runner.has_said_hello = True
        self._reconciler.on_hello(runner, hello)
        self.remove_idle()

    def reconcile(self, attempt_ids: Collection[AttemptId]) -> None:
        """Finds out what became of these attempts, which the store has on this node."""
        self._reconciler.find(attempt_ids)
        self.remove_idle()

    def on_prefetch(self) -> None:
        self._last_prefetch_at = time.monotonic()

    async def on_earlier_gone(self, runner: RunnerHandle, was_alive: bool) -> None:
        """Reports on the attempts of an earlier server's runner, which was found dead or has died since."""
        if runner in self._retired:  # Otherwise we have stopped it ourselves.
            await self._reconciler.on_death(runner, was_alive)
            self.remove_idle()

    async def replace(self, dead: RunnerHandle, not_before: float) -> None:
        """Reports on the attempts of a runner that we started. No runner starts before that monotonic time."""
        self._start_after = not_before
        await self._reconciler.on_death(dead, was_alive=True)
        self.placement.discard(dead)
        self._retired.add(dead)
        if all(runner.user for runner in self.placement):
            self._want(None)

    def remove_idle(self) -> None:
        """Removes the retired and the further runners that have no attempts.

        A dead runner's journal proves which attempts never started. So it is kept until we have a live runner with a
        journal of its own, and until the server has committed what we have concluded from the old one.
        """
        if len(self.placement) == 1 and not self._retired:
            return
        if self._reconciler.is_examining or self.attempts.has_unstored_failures:
            return
        if not (connected := self.placement.connected()):
            return
        first, *further = connected
        if self._keep_timer or not self.placement.is_half_empty(first):  # They would soon be needed again.
            further = []
        for runner in [*self._retired, *further]:
            if not self.attempts.any_in(runner):
                self._remove(runner)

    async def close(self) -> None:
        for timer in [self._keep_timer, *self._idle_timers.values()]:
            if timer:
                timer.cancel()
        for runner in self:
            await runner.disconnect()

    def _want(self, user: OsUser | None) -> None:
        self._wanted.add(user)
        self._is_any_wanted.set()

    def _count_start(self, user: OsUser) -> None:
        self._silent_starts[user] += 1
        if self._silent_starts[user] > _MOST_SILENT_RUNNERS:
            del self._silent_starts[user]
            raise WrongState(f"every runner for {user.name} exits at once. See {self._log}.{user.uid}")

    def _stop_keeping(self) -> None:
        if (left := self._last_prefetch_at + _KEEP_FURTHER_RUNNERS - time.monotonic()) > 0:
            self._keep_timer = asyncio.get_running_loop().call_later(left, self._stop_keeping)
        else:
            self._keep_timer = None
            self.remove_idle()

    def _stop_if_idle(self, runner: RunnerHandle) -> None:
        del self._idle_timers[runner]
        if not runner.is_connected:
            return
        if self.attempts.any_in(runner):
            self._idle_timers[runner] = asyncio.get_running_loop().call_later(_IDLE_CHECK, self._stop_if_idle, runner)
        else:
            self._remove(runner)

    def _remove(self, runner: RunnerHandle) -> None:
        self._retired.discard(runner)
        self.placement.discard(runner)
        runner.remove()
