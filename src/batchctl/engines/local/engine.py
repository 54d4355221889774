"""Sends attempts to the runners on this machine, and passes their reports to the listener.

An attempt's way through it:

    start -> _send_queued -> _send_start    a `Start` message goes to the runner that has the attempt's slot
    _receive_from                           the runner's reports come back, and `Ended` is the last
    acknowledge                             the result is committed, so the runner may forget it
"""

import asyncio
import itertools
import logging
import socket
import time
from collections import defaultdict
from collections.abc import Collection, Coroutine, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from batchctl import os_users
from batchctl.core.model.cluster import Cluster, Node
from batchctl.core.model.decision import Order, Recall, Stop
from batchctl.core.model.records import Attempt, AttemptId, FailureKind
from batchctl.core.model.reports import Adopted, Unstarted
from batchctl.engines import gangs, gateway
from batchctl.engines.engine import Assignment, Listener, by_worker, target_of
from batchctl.engines.local import machine
from batchctl.engines.local.gpus import LocalGpus
from batchctl.engines.local.placement import may_move
from batchctl.engines.local.runner_handle import RunnerHandle
from batchctl.engines.local.runners import Runners
from batchctl.engines.local.tracking import TrackedAttempts
from batchctl.engines.local.user_files import UserFiles, give_to_user, why_not_as_user
from batchctl.engines.messages import order_message, report_from, start_message
from batchctl.engines.sampling import Sample
from batchctl.errors import CannotServe, WrongState
from batchctl.os_users import OsUser
from batchctl.runner import protocol
from batchctl.runner.errors import SHORTAGES
from batchctl.runner.protocol import Launch
from batchctl.serialization import from_json, to_json_line

logger = logging.getLogger(__name__)
_RESPAWN_DELAY = 0.5  # so that a runner which dies at once, or a shortage, does not make the server spin
_MOVE_TIMEOUT = 0.25  # A slot that is not empty by then has a long task, and stays in its runner.
_MOST_ASSIGNMENTS_A_MESSAGE = 64


class _Queued(NamedTuple):
    """An attempt that waits until its slot has a runner."""

    launch: Launch
    assignment: Assignment
    user: OsUser | None  # None is the server's own


class LocalEngine:
    """Implements `Engine`, which describes the public methods."""

    # `open` sets these.
    _listener: Listener
    _runners: Runners
    _attempts: TrackedAttempts

    def __init__(
        self,
        runners: Path,
        runner_output: Path,
        user_files: UserFiles,
        node: Node,
        gpus: LocalGpus,
        log_limits: protocol.LogLimits,
    ) -> None:
        self.cluster = Cluster({socket.gethostname(): replace(node, gpus=gpus.known)})
        self._directory = runners
        self._runner_output = runner_output
        self._user_files = user_files
        self._gpus = gpus
        self._log_limits = log_limits
        self._queued: dict[AttemptId, _Queued] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, launch: Launch, assignments: Sequence[Assignment]) -> None:
        try:
            if user := os_users.other(launch.get("os_user")):
                give_to_user(self._user_files.logs / str(assignments[0].attempt_id.job_id), user)
        except (WrongState, OSError) as error:
            self._refuse([assignment.attempt_id for assignment in assignments], error)
            return
        if assignments[0].slot.worker:
            self._send_to_workers(launch, assignments)
            return
        if launch["is_gang"]:
            assignments = self._introduce_gang(launch, assignments)
        for assignment in assignments:
            self._queued[assignment.attempt_id] = _Queued(launch, assignment, user)
        if assignments and assignments[-1].is_prefetched and may_move(launch):
            self._spread_slots(assignments, user)
        self._send_queued()

    def _send_queued(self) -> None:
        """Sends each queued attempt whose slot has a runner. It is called again whenever that may have changed."""
        chosen: dict[tuple[int, OsUser | None], RunnerHandle | None] = {}
        by_runner: dict[RunnerHandle, list[_Queued]] = defaultdict(list)
        for attempt_id, queued in list(self._queued.items()):
            slot = queued.assignment.slot.number
            if (key := (slot, queued.user)) not in chosen:
                chosen[key] = self._runners.placement.runner_for(slot, queued.user)
            if runner := chosen[key]:
                del self._queued[attempt_id]
                self._attempts.add(attempt_id, runner, slot)
                by_runner[runner].append(queued)
        for runner, waiting in by_runner.items():
            for _, group in itertools.groupby(waiting, key=lambda queued: id(queued.launch)):
                of_one_job = list(group)
                self._send_start(runner, of_one_job[0].launch, [queued.assignment for queued in of_one_job])

    def _send_start(self, runner: RunnerHandle, launch: Launch, assignments: Sequence[Assignment]) -> None:
        for first in range(0, len(assignments), _MOST_ASSIGNMENTS_A_MESSAGE):
            part = assignments[first : first + _MOST_ASSIGNMENTS_A_MESSAGE]
            try:
                runner.send(start_message(launch, part, self._log_limits), to_json_line)
            except ValueError as error:  # The message is too long.
                for assignment in part:
                    self._attempts.report_failure(assignment.attempt_id, FailureKind.COULD_NOT_START, str(error))

    async def _receive_from(self, runner: RunnerHandle) -> None:
        """Handles the runner's messages, and answers its transfers, until the connection ends."""
        with gateway.serving(runner.directory, runner.os_user, self._listener.answer_transfer):
            async for message in runner.messages(partial(from_json, kind=list)):
                if message["type"] == "hello":
                    self._runners.on_hello(runner, message)
                elif not self._attempts.may_report(runner, message["id"]):
                    continue
                elif message["type"] == "log_grew":
                    self._listener.on_log_grew(AttemptId.parse(message["id"]))
                elif message["type"] == "unstarted":
                    self._attempts.report_unstarted(AttemptId.parse(message["id"]))
                    self._on_runners_changed()
                else:
                    self._attempts.report(runner, report_from(message))

    def acknowledge(self, attempt_ids: Collection[AttemptId]) -> None:
        by_runner: dict[RunnerHandle, list[str]] = defaultdict(list)
        for attempt_id in attempt_ids:
            if runner := self._attempts.remove(attempt_id):
                by_runner[runner].append(str(attempt_id))
        for runner, ids in by_runner.items():
            runner.send(protocol.Acknowledge(type="acknowledge", ids=ids))
        self._on_runners_changed()

    def _on_runners_changed(self) -> None:
        """A runner has come, gone or lost attempts. So a slot may be ready to move, and a runner may be idle."""
        if self._queued:
            self._send_queued()
        self._runners.remove_idle()

    # Orders and questions about attempts that were sent.

    def execute(self, order: Order) -> None:
        if order.attempt_id in self._queued and isinstance(order, Stop | Recall):
            del self._queued[order.attempt_id]
            self._listener.on_report(Unstarted(order.attempt_id))
        if runner := self._attempts.runner_of(order.attempt_id):
            runner.send(order_message(order))

    def watch_log(self, attempt_id: AttemptId, size: int) -> None:
        if runner := self._attempts.runner_of(attempt_id):
            runner.send(protocol.WatchLog(type="watch_log", id=str(attempt_id), size=size))

    async def erase_logs(self) -> None:
        await asyncio.gather(*(runner.erase_logs() for runner in self._runners))

    def connect(self, attempt_id: AttemptId, end: socket.socket) -> None:
        with end:
            if runner := self._attempts.runner_of(attempt_id):
                runner.hand_over(end)

    async def sample(self, attempts: Collection[Attempt], with_processes: bool) -> dict[AttemptId, Sample]:
        by_marker = {
            protocol.marker(runner.directory.name, str(attempt.id)): attempt
            for attempt in attempts
            if (runner := self._attempts.runner_of(attempt.id))
        }
        targets = {marker: target_of(attempt) for marker, attempt in by_marker.items()}
        samples = await self._gpus.sample(targets, with_processes)
        self._report_gpus()
        return {by_marker[marker].id: sample for marker, sample in samples.items()}

    def watch_gpus(self, is_watched: bool) -> None:
        self._gpus.watch(is_watched)
        self._report_gpus()

    def _report_gpus(self) -> None:
        [(name, node)] = self.cluster.nodes.items()
        if node.gpus != self._gpus.known:
            self.cluster = Cluster({name: replace(node, gpus=self._gpus.known)})
            self._listener.on_cluster(self.cluster)

    # The rarer cases of `start`.

    def _send_to_workers(self, launch: Launch, assignments: Sequence[Assignment]) -> None:
        """A pool's task goes to the runner of its worker, even if that is an earlier server's."""
        for worker, tasks in by_worker(assignments).items():
            runner = self._attempts.runner_of(worker)
            if runner and not self._attempts.has_ended(worker):
                for task in tasks:
                    self._attempts.add(task.attempt_id, runner)
                self._send_start(runner, launch, tasks)
            else:
                for task in tasks:
                    self._listener.on_report(Unstarted(task.attempt_id))

    def _introduce_gang(self, launch: Launch, assignments: Sequence[Assignment]) -> Sequence[Assignment]:
        """Returns them with the variables by which they find each other, or none of them if we lack a descriptor."""
        try:
            return gangs.introduce(launch, assignments, ["127.0.0.1"] * len(assignments), machine.free_port())
        except OSError:
            for assignment in assignments:
                self._requeue_later(assignment.attempt_id)
            return []

    def _spread_slots(self, assignments: Sequence[Assignment], user: OsUser | None) -> None:
        """Begins to move slots of short tasks out of a busy runner."""
        for slot in {assignment.slot.number for assignment in assignments}:
            if self._runners.placement.begin_move(slot, user):
                asyncio.get_running_loop().call_later(_MOVE_TIMEOUT, self._cancel_move, slot)
        self._runners.on_prefetch()

    def _cancel_move(self, slot: int) -> None:
        self._runners.placement.cancel_move(slot)
        self._send_queued()

    def _refuse(self, attempt_ids: Collection[AttemptId], error: WrongState | OSError) -> None:
        """Fails attempts that cannot run as their OS user. After a shortage they are queued again instead."""
        for attempt_id in attempt_ids:
            self._queued.pop(attempt_id, None)
            if isinstance(error, OSError) and error.errno in SHORTAGES:
                self._requeue_later(attempt_id)
            else:
                self._attempts.report_failure(attempt_id, FailureKind.COULD_NOT_START, why_not_as_user(error))

    def _requeue_later(self, attempt_id: AttemptId) -> None:
        asyncio.get_running_loop().call_later(_RESPAWN_DELAY, self._attempts.report_unstarted, attempt_id)

    # The start and end of the server, and of its runners.

    async def open(self, listener: Listener) -> None:
        earlier = await RunnerHandle.find_all(self._directory)
        for runner in earlier:
            if (version := runner.format) > protocol.VERSION:
                raise CannotServe(
                    f"{runner.directory} is the runner of a newer batchctl (format {version}, and this one "
                    f"reads up to {protocol.VERSION}). Upgrade batchctl."
                )
        self._listener = listener
        self._runners = Runners(self._directory, self._runner_output, self._user_files, listener, earlier)
        self._attempts = self._runners.attempts
        self._in_background(self._watch_own(await self._runners.start_first()))
        self._in_background(self._start_wanted_runners())
        for runner in earlier:
            self._in_background(self._watch_earlier(runner))

    def reconcile(self, attempt_ids: Collection[AttemptId]) -> None:
        for attempt_id in sorted(self._queued.keys() & attempt_ids):
            self._listener.on_report(Adopted(attempt_id))
        self._runners.reconcile([attempt_id for attempt_id in attempt_ids if attempt_id not in self._queued])

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._runners.close()

    async def _start_wanted_runners(self) -> None:
        while True:
            user = await self._runners.next_wanted()
            try:
                self._in_background(self._watch_own(await self._runners.start(user)))
            except (WrongState, OSError) as error:
                self._refuse([attempt_id for attempt_id, queued in self._queued.items() if queued.user == user], error)
            self._on_runners_changed()

    async def _watch_own(self, runner: RunnerHandle) -> None:
        started_at = time.monotonic()
        await self._receive_from(runner)
        if runner.user:
            runner.kill()
        if runner in self._runners.placement:  # Otherwise we have stopped it ourselves.
            logger.warning("the runner died; starting another")
            await self._runners.replace(runner, not_before=started_at + _RESPAWN_DELAY)
            self._on_runners_changed()
        await runner.reap()

    async def _watch_earlier(self, runner: RunnerHandle) -> None:
        was_alive = runner.is_connected
        await self._receive_from(runner)
        await self._runners.on_earlier_gone(runner, was_alive)

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
