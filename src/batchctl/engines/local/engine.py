"""Keeps track of which runner has which attempt.

Every server starts a runner of its own and sends it all new work. The runners of earlier servers only finish
what they have, and serve the workers that they have. So an upgrade needs no special case, and tasks never inherit
from a server that is gone.
"""

import asyncio
import logging
import socket
import time
from collections import defaultdict
from collections.abc import Collection, Coroutine, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct

from batchctl.core.cluster import Cluster, Node
from batchctl.core.decision import Order, Recall, Stop
from batchctl.core.errors import CannotServe
from batchctl.core.records import AttemptId, Failure, FailureKind
from batchctl.core.reports import Adopted, Ended, Progress, Unstarted
from batchctl.engines import gangs
from batchctl.engines.engine import Assignment, Launch, Listener, by_worker
from batchctl.engines.local import machine, remains
from batchctl.engines.local.handle import RunnerHandle
from batchctl.engines.local.messages import order_message, report_from, start_message
from batchctl.runner import journal, protocol

logger = logging.getLogger(__name__)
_RESPAWN_DELAY = 0.5  # so that a runner which dies at once does not make the server spin


class _Tracked(Struct):
    runner: RunnerHandle | None
    reports: list[Progress] = []

    @property
    def has_ended(self) -> bool:
        return bool(self.reports) and isinstance(self.reports[-1], Ended)


class LocalEngine:
    _listener: Listener

    def __init__(self, runners: Path, runner_output: Path, node: Node, log_limits: protocol.LogLimits) -> None:
        self.cluster = Cluster({socket.gethostname(): node})
        self._runners = runners
        self._runner_output = runner_output
        self._log_limits = log_limits
        self._own: RunnerHandle | None = None
        self._others: set[RunnerHandle] = set()  # earlier ones, alive or dead
        self._unheard: set[RunnerHandle] = set()  # those that may have attempts that we do not know of
        self._tracked: dict[AttemptId, _Tracked] = {}
        self._sought: set[AttemptId] = set()  # the store has them on this node; we have not found them yet
        self._doubt: str | None = None  # why one that is not found may have started all the same
        self._unsent: dict[AttemptId, tuple[Launch, Assignment]] = {}  # while we have no runner
        self._tasks: set[asyncio.Task[None]] = set()

    async def open(self, listener: Listener) -> None:
        self._listener = listener
        earlier = await RunnerHandle.find_all(self._runners)
        for runner in earlier:
            if (version := journal.load(runner.journal_path).version) > protocol.VERSION:
                raise CannotServe(
                    f"{runner.directory} is the runner of a newer batchctl (format {version}, and this one "
                    f"reads up to {protocol.VERSION}). Upgrade batchctl."
                )
        self._doubt = None if earlier else remains.NO_JOURNAL
        self._others, self._unheard = set(earlier), set(earlier)
        self._own = await RunnerHandle.spawn(self._runners, self._runner_output)
        self._in_background(self._keep_a_runner(self._own))
        for runner in earlier:
            self._in_background(self._attend(runner))

    def reconcile(self, attempt_ids: Collection[AttemptId]) -> None:
        self._sought = {attempt_id for attempt_id in attempt_ids if attempt_id not in self._unsent}
        for tracked in self._tracked.values():
            for report in tracked.reports:
                self._listener.on_report(report)
        self._account_for_sought()

    def start(self, launch: Launch, assignments: Sequence[Assignment]) -> None:
        if workers := by_worker(assignments):
            for worker, own in workers.items():
                self._feed(worker, launch, own)
            return
        if launch.is_gang:
            try:
                assignments = gangs.introduce(assignments, ["127.0.0.1"] * len(assignments), machine.free_port())
            except OSError:  # We are short of descriptors.
                for assignment in assignments:
                    asyncio.get_running_loop().call_later(_RESPAWN_DELAY, self._give_up_on, assignment.attempt_id, None)
                return
        self._hand_over(launch, assignments)

    def _feed(self, worker: AttemptId, launch: Launch, assignments: Sequence[Assignment]) -> None:
        tracked = self._tracked.get(worker)
        if tracked and tracked.runner and not tracked.has_ended:
            self._tracked.update((assignment.attempt_id, _Tracked(tracked.runner)) for assignment in assignments)
            tracked.runner.send(start_message(launch, assignments, self._log_limits))
        else:
            for assignment in assignments:
                self._listener.on_report(Unstarted(assignment.attempt_id))

    def _hand_over(self, launch: Launch, assignments: Sequence[Assignment]) -> None:
        for assignment in assignments:
            if self._own:
                self._tracked[assignment.attempt_id] = _Tracked(self._own)
            else:
                self._unsent[assignment.attempt_id] = launch, assignment
        if self._own:
            self._own.send(start_message(launch, assignments, self._log_limits))

    def obey(self, order: Order) -> None:
        if order.attempt_id in self._unsent and isinstance(order, Stop | Recall):
            del self._unsent[order.attempt_id]
            self._listener.on_report(Unstarted(order.attempt_id))
        self._send(order.attempt_id, order_message(order))

    def acknowledge(self, attempt_ids: Collection[AttemptId]) -> None:
        by_runner: dict[RunnerHandle | None, list[str]] = defaultdict(list)
        for attempt_id in attempt_ids:
            if tracked := self._tracked.pop(attempt_id, None):
                by_runner[tracked.runner].append(str(attempt_id))
        for runner, ids in by_runner.items():
            if runner:
                runner.send(protocol.Acknowledge(type="acknowledge", ids=ids))
        self._dismiss_the_idle()

    def watch_log(self, attempt_id: AttemptId, size: int) -> None:
        self._send(attempt_id, protocol.WatchLog(type="watch_log", id=str(attempt_id), size=size))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for runner in [*self._others, self._own]:
            if runner:
                await runner.disconnect()

    def _send(self, attempt_id: AttemptId, message: protocol.ToRunner) -> None:
        if (tracked := self._tracked.get(attempt_id)) and tracked.runner:
            tracked.runner.send(message)

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _keep_a_runner(self, runner: RunnerHandle) -> None:
        while True:
            born = time.monotonic()
            await self._attend(runner)
            await runner.reap()
            await asyncio.sleep(born + _RESPAWN_DELAY - time.monotonic())
            spawn = partial(RunnerHandle.spawn, self._runners, self._runner_output)
            runner = self._own = await remains.patiently("start a runner", spawn)
            while self._unsent:
                launch, assignment = self._unsent.pop(next(iter(self._unsent)))
                self._hand_over(launch, [assignment])
            self._dismiss_the_idle()

    async def _attend(self, runner: RunnerHandle) -> None:
        was_alive = runner.is_connected
        async for message in runner.messages():
            if message["type"] == "hello":
                self._on_hello(runner, message)
            elif message["type"] == "log_grew":
                self._listener.on_log_grew(AttemptId.parse(message["id"]))
            elif message["type"] == "unstarted":
                self._give_up_on(AttemptId.parse(message["id"]), doubt=None)
                self._dismiss_the_idle()
            else:
                self._on_report(runner, report_from(message))
        if runner is self._own:
            logger.warning("the runner died; starting another")
            self._own = None
            self._others.add(runner)
        if runner in self._others:
            await self._on_death(runner, was_alive)

    def _on_hello(self, runner: RunnerHandle, hello: protocol.Hello) -> None:
        for attempt_id in map(AttemptId.parse, hello["attempts"]):
            self._tracked.setdefault(attempt_id, _Tracked(runner))
        for message in hello["reports"]:
            self._on_report(runner, report_from(message))
        self._unheard.discard(runner)
        self._account_for_sought()

    async def _on_death(self, runner: RunnerHandle, was_alive: bool) -> None:
        self._unheard.add(runner)
        left = await remains.of(runner, was_alive)
        for message in left.reports:
            self._on_report(runner, report_from(message))
        for attempt_id, tracked in list(self._tracked.items()):
            if tracked.runner is runner and not tracked.has_ended:
                self._sought.discard(attempt_id)
                self._give_up_on(attempt_id, left.doubt or (remains.NO_JOURNAL if tracked.reports else None))
        self._doubt = self._doubt or left.doubt
        self._unheard.discard(runner)
        self._account_for_sought()

    def _on_report(self, runner: RunnerHandle | None, report: Progress) -> None:
        tracked = self._tracked.get(report.attempt_id) or self._tracked.setdefault(report.attempt_id, _Tracked(runner))
        if not tracked.has_ended:
            tracked.reports.append(report)
            self._listener.on_report(report)

    def _give_up_on(self, attempt_id: AttemptId, doubt: str | None) -> None:
        if doubt:
            self._on_report(None, Ended(attempt_id, time.time(), failure=Failure(FailureKind.LOST, doubt)))
        else:
            self._tracked.pop(attempt_id, None)
            self._listener.on_report(Unstarted(attempt_id))

    def _account_for_sought(self) -> None:
        for attempt_id in sorted(self._sought & self._tracked.keys()):
            self._sought.remove(attempt_id)
            if not self._tracked[attempt_id].has_ended:
                self._listener.on_report(Adopted(attempt_id))
        if not self._unheard:
            sought, doubt, self._sought, self._doubt = self._sought, self._doubt, set(), None
            for attempt_id in sorted(sought):
                self._give_up_on(attempt_id, doubt)
            self._dismiss_the_idle()

    def _dismiss_the_idle(self) -> None:
        """A journal is evidence. It goes only when there is a newer one, and all that rests on it is stored."""
        if not self._others or not self._own or self._unheard:
            return
        busy = {tracked.runner for tracked in self._tracked.values()}
        if None not in busy:
            for runner in self._others - busy:
                self._others.remove(runner)
                runner.remove()
