"""Keeps track of which runner has which attempt.

Every server starts a runner of its own and sends it all new work. The runners of earlier servers only finish
what they have, and serve the workers that they have. So an upgrade needs no special case, and tasks never inherit
from a server that is gone.

It starts further runners when `placement` asks for them. So no task waits for a file descriptor that another job's
tasks hold, and short tasks start in parallel.

Jobs of another OS user go to runners of that user, which start on demand and leave when idle. Such a runner is believed
only about that user's attempts, and nobody else waits for it.
"""

import asyncio
import logging
import math
import socket
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Coroutine, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from batchctl import os_users
from batchctl.core.model.cluster import Cluster, Node
from batchctl.core.model.decision import Order, Recall, Stop
from batchctl.core.model.records import Attempt, AttemptId, Failure, FailureKind
from batchctl.core.model.reports import Adopted, Ended, Progress, Unstarted
from batchctl.engines import gangs, gateway
from batchctl.engines.engine import Assignment, Listener, by_worker, target_of
from batchctl.engines.local import machine, recovery
from batchctl.engines.local.gpus import LocalGpus
from batchctl.engines.local.placement import Placement, may_move
from batchctl.engines.local.runner_handle import RunnerHandle
from batchctl.engines.local.sampling import Sample
from batchctl.engines.local.user_files import UserFiles, give, why_not_as_user
from batchctl.engines.messages import order_message, report_from, start_message
from batchctl.errors import CannotServe, WrongState
from batchctl.os_users import OsUser
from batchctl.runner import protocol
from batchctl.runner.errors import SHORTAGES
from batchctl.runner.protocol import Launch

logger = logging.getLogger(__name__)
_RESPAWN_DELAY = 0.5  # so that a runner which dies at once does not make the server spin
_MOVE_TIMEOUT = 0.25  # A slot that is not empty by then has a long task, and stays in its runner.
_KEEP_FURTHER_RUNNERS = 10.0  # after the last prefetched attempt. Too low makes each short array start them anew.
_MOST_ASSIGNMENTS_A_MESSAGE = 64
_MOST_SILENT_RUNNERS = 10  # of one user in a row. Then their attempts fail, and do not wait for ever.
_IDLE_CHECK = 60.0  # Too low makes a user's next job wait for a new runner, and too high keeps one for every user.


class _Tracked(Struct):
    runner: RunnerHandle | None
    slot: int | None = None  # its number, if the runner is one of ours
    reports: list[Progress] = []

    @property
    def has_ended(self) -> bool:
        return bool(self.reports) and isinstance(self.reports[-1], Ended)


class LocalEngine:
    _listener: Listener
    _own: Placement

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
        self._gpus = gpus
        self._runners = runners
        self._runner_output = runner_output
        self._log_limits = log_limits
        self._last_prefetch_at = -math.inf
        self._is_keeping_runners = False  # Further ones stay though they are idle.
        self._retired: set[RunnerHandle] = set()  # those that get no new work, alive or dead
        self._user_files = user_files
        self._silent_runners: Counter[OsUser | None] = Counter()  # started since one last said hello
        self._wanted: set[OsUser | None] = set()  # those for whom a runner is to be started; None is our own user
        self._needs_runner = asyncio.Event()
        self._spawn_after = 0.0  # on the monotonic clock
        self._unexamined: set[RunnerHandle] = set()  # runners that may have attempts which we do not know of
        self._tracked: dict[AttemptId, _Tracked] = {}
        self._tracked_counts: Counter[RunnerHandle | None] = Counter()
        self._missing: set[AttemptId] = set()  # the store has them on this node; we have not found them yet
        self._doubts: dict[str | None, list[recovery.Recovered]] = {}  # by OS user, those with a `lost_reason`
        self._queued: dict[AttemptId, tuple[Launch, Assignment, OsUser | None]] = {}  # until a runner is there
        self._tasks: set[asyncio.Task[None]] = set()

    async def open(self, listener: Listener) -> None:
        self._listener = listener
        earlier = await RunnerHandle.find_all(self._runners)
        for runner in earlier:
            if (version := runner.format) > protocol.VERSION:
                raise CannotServe(
                    f"{runner.directory} is the runner of a newer batchctl (format {version}, and this one "
                    f"reads up to {protocol.VERSION}). Upgrade batchctl."
                )
        self._doubts = {} if earlier else {None: [recovery.Recovered([], recovery.NO_JOURNAL)]}
        self._retired, self._unexamined = set(earlier), set(earlier)
        self._own = Placement(self._want_runner)
        self._add_runner(await RunnerHandle.spawn(self._runners, self._runner_output))
        self._in_background(self._start_runners())
        for runner in earlier:
            self._in_background(self._watch_earlier(runner))

    def reconcile(self, attempt_ids: Collection[AttemptId]) -> None:
        self._missing = {attempt_id for attempt_id in attempt_ids if attempt_id not in self._queued}
        for attempt_id in sorted(self._queued.keys() & attempt_ids):
            self._listener.on_report(Adopted(attempt_id))
        for tracked in self._tracked.values():
            for report in tracked.reports:
                self._listener.on_report(report)
        self._resolve_missing()

    def start(self, launch: Launch, assignments: Sequence[Assignment]) -> None:
        try:
            if user := os_users.other(launch.get("os_user")):
                give(self._user_files.logs / str(assignments[0].attempt_id.job_id), user)
        except (WrongState, OSError) as error:
            self._refuse([assignment.attempt_id for assignment in assignments], error)
            return
        if workers := by_worker(assignments):
            for worker, own in workers.items():
                self._send_to_worker(worker, launch, own)
            return
        if launch["is_gang"]:
            try:
                hosts = ["127.0.0.1"] * len(assignments)
                assignments = gangs.introduce(launch, assignments, hosts, machine.free_port())
            except OSError:  # We are short of descriptors.
                for assignment in assignments:
                    asyncio.get_running_loop().call_later(
                        _RESPAWN_DELAY, self._report_missing, assignment.attempt_id, None
                    )
                return
        self._queued.update((assignment.attempt_id, (launch, assignment, user)) for assignment in assignments)
        if assignments[-1].is_prefetched and may_move(launch):
            self._spread({assignment.slot.number for assignment in assignments}, user)
        self._send_queued()

    def _spread(self, slots: Collection[int], user: OsUser | None) -> None:
        loop = asyncio.get_running_loop()
        for slot in slots:
            if self._own.begin_move(slot, user):
                loop.call_later(_MOVE_TIMEOUT, self._cancel_move, slot)
        self._last_prefetch_at = time.monotonic()

    def _cancel_move(self, slot: int) -> None:
        self._own.cancel_move(slot)
        self._send_queued()

    def _refuse(self, attempt_ids: Collection[AttemptId], error: WrongState | OSError) -> None:
        """For attempts that cannot run as their OS user. After a shortage they wait again."""
        for attempt_id in attempt_ids:
            self._queued.pop(attempt_id, None)
            if isinstance(error, OSError) and error.errno in SHORTAGES:
                asyncio.get_running_loop().call_later(_RESPAWN_DELAY, self._report_missing, attempt_id, None)
            else:
                failure = Failure(FailureKind.COULD_NOT_START, why_not_as_user(error))
                self._on_report(None, Ended(attempt_id, time.time(), failure=failure))

    def _send_to_worker(self, worker: AttemptId, launch: Launch, assignments: Sequence[Assignment]) -> None:
        tracked = self._tracked.get(worker)
        if tracked and tracked.runner and not tracked.has_ended:
            for assignment in assignments:
                self._track(assignment.attempt_id, tracked.runner)
            self._send_start(tracked.runner, launch, assignments)
        else:
            for assignment in assignments:
                self._listener.on_report(Unstarted(assignment.attempt_id))

    def _send_queued(self) -> None:
        chosen: dict[tuple[int, OsUser | None], RunnerHandle | None] = {}
        batches: dict[RunnerHandle, list[tuple[Launch, list[Assignment]]]] = {}
        for attempt_id, (launch, assignment, user) in list(self._queued.items()):
            if (key := (assignment.slot.number, user)) not in chosen:
                chosen[key] = self._own.runner_for(*key)
            if runner := chosen[key]:
                del self._queued[attempt_id]
                self._track(attempt_id, runner, assignment.slot.number)
                if not (own := batches.setdefault(runner, [])) or own[-1][0] is not launch:
                    own.append((launch, []))
                own[-1][1].append(assignment)
        for runner, own in batches.items():
            for launch, assignments in own:
                self._send_start(runner, launch, assignments)

    def _want_runner(self, user: OsUser | None) -> None:
        self._wanted.add(user)
        self._needs_runner.set()

    def _send_start(self, runner: RunnerHandle, launch: Launch, assignments: Sequence[Assignment]) -> None:
        for first in range(0, len(assignments), _MOST_ASSIGNMENTS_A_MESSAGE):
            part = assignments[first : first + _MOST_ASSIGNMENTS_A_MESSAGE]
            try:
                runner.send(start_message(launch, part, self._log_limits))
            except ValueError as error:
                failure = Failure(FailureKind.COULD_NOT_START, str(error))
                for assignment in part:
                    self._on_report(runner, Ended(assignment.attempt_id, time.time(), failure=failure))

    def execute(self, order: Order) -> None:
        if order.attempt_id in self._queued and isinstance(order, Stop | Recall):
            del self._queued[order.attempt_id]
            self._listener.on_report(Unstarted(order.attempt_id))
        self._send(order.attempt_id, order_message(order))

    def acknowledge(self, attempt_ids: Collection[AttemptId]) -> None:
        by_runner: dict[RunnerHandle | None, list[str]] = defaultdict(list)
        for attempt_id in attempt_ids:
            if tracked := self._untrack(attempt_id):
                by_runner[tracked.runner].append(str(attempt_id))
        for runner, ids in by_runner.items():
            if runner:
                runner.send(protocol.Acknowledge(type="acknowledge", ids=ids))
        self._send_queued()
        self._remove_idle_runners()

    def watch_log(self, attempt_id: AttemptId, size: int) -> None:
        self._send(attempt_id, protocol.WatchLog(type="watch_log", id=str(attempt_id), size=size))

    async def erase_logs(self) -> None:
        await asyncio.gather(*(runner.erase_logs() for runner in [*self._retired, *self._own]))

    async def sample(self, attempts: Collection[Attempt], with_processes: bool) -> dict[AttemptId, Sample]:
        by_marker = {
            protocol.marker(tracked.runner.directory.name, str(attempt.id)): attempt
            for attempt in attempts
            if (tracked := self._tracked.get(attempt.id)) and tracked.runner
        }
        samples = await self._gpus.sample({marker: target_of(one) for marker, one in by_marker.items()}, with_processes)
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

    def connect(self, attempt_id: AttemptId, end: socket.socket) -> None:
        with end:
            if (tracked := self._tracked.get(attempt_id)) and tracked.runner:
                tracked.runner.hand_over(end)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for runner in [*self._retired, *self._own]:
            await runner.disconnect()

    def _track(self, attempt_id: AttemptId, runner: RunnerHandle | None, slot: int | None = None) -> _Tracked:
        self._untrack(attempt_id)
        tracked = self._tracked[attempt_id] = _Tracked(runner, slot)
        self._tracked_counts[runner] += 1
        if runner and slot is not None:
            self._own.count(runner, slot, 1)
        return tracked

    def _untrack(self, attempt_id: AttemptId) -> _Tracked | None:
        if tracked := self._tracked.pop(attempt_id, None):
            self._tracked_counts[tracked.runner] -= 1
            if not self._tracked_counts[tracked.runner]:
                del self._tracked_counts[tracked.runner]
            if tracked.runner and tracked.slot is not None:
                self._own.count(tracked.runner, tracked.slot, -1)
        return tracked

    def _send(self, attempt_id: AttemptId, message: protocol.ToRunner) -> None:
        if (tracked := self._tracked.get(attempt_id)) and tracked.runner:
            tracked.runner.send(message)

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _start_runners(self) -> None:
        spawn = partial(RunnerHandle.spawn, self._runners, self._runner_output)
        while await self._needs_runner.wait():
            await asyncio.sleep(self._spawn_after - time.monotonic())
            while self._wanted:
                if (user := next(iter(self._wanted))) is None:
                    self._add_runner(await recovery.retry_until_done("start a runner", spawn))
                else:
                    try:
                        self._count_start_for(user)
                        self._add_runner(await spawn(as_user=(user, self._user_files)))
                    except (WrongState, OSError) as error:
                        self._refuse([one for one, (_, _, whose) in self._queued.items() if whose == user], error)
                self._wanted.remove(user)
            self._needs_runner.clear()
            self._send_queued()
            self._remove_idle_runners()

    def _count_start_for(self, user: OsUser) -> None:
        self._silent_runners[user] += 1
        if self._silent_runners[user] > _MOST_SILENT_RUNNERS:
            del self._silent_runners[user]
            raise WrongState(f"every runner for {user.name} exits at once. See {self._runner_output}.{user.uid}")

    def _add_runner(self, runner: RunnerHandle) -> None:
        self._own.add(runner)
        self._in_background(self._watch_own(runner))
        if runner.user:
            self._in_background(self._remove_when_idle(runner))
        elif len(self._own) > 1 and not self._is_keeping_runners:
            self._is_keeping_runners = True
            self._in_background(self._keep_runners())

    async def _keep_runners(self) -> None:
        while time.monotonic() < (until := self._last_prefetch_at + _KEEP_FURTHER_RUNNERS):  # noqa: ASYNC110
            await asyncio.sleep(until - time.monotonic())
        self._is_keeping_runners = False
        self._remove_idle_runners()

    async def _remove_when_idle(self, runner: RunnerHandle) -> None:
        while runner.is_connected:
            await asyncio.sleep(_IDLE_CHECK)
            if runner.is_connected and runner not in self._tracked_counts:
                self._own.discard(runner)
                runner.remove()
                return

    async def _watch_own(self, runner: RunnerHandle) -> None:
        born = time.monotonic()
        await self._receive_from(runner)
        if runner.user:
            runner.kill()
        if runner in self._own:
            logger.warning("the runner died; starting another")
            self._spawn_after = born + _RESPAWN_DELAY
            await self._on_death(runner, was_alive=True)
            self._own.discard(runner)
            self._retired.add(runner)
            if all(other.user for other in self._own):
                self._want_runner(None)
            self._send_queued()
            self._remove_idle_runners()
        await runner.reap()

    async def _watch_earlier(self, runner: RunnerHandle) -> None:
        was_alive = runner.is_connected
        await self._receive_from(runner)
        if runner in self._retired:
            await self._on_death(runner, was_alive)

    async def _receive_from(self, runner: RunnerHandle) -> None:
        with gateway.serving(runner.directory, runner.os_user, self._listener.answer_transfer):
            await self._receive_messages(runner)

    async def _receive_messages(self, runner: RunnerHandle) -> None:
        async for message in runner.messages():
            if message["type"] == "hello":
                self._on_hello(runner, message)
            elif not self._is_believed(runner, message["id"]):
                continue
            elif message["type"] == "log_grew":
                self._listener.on_log_grew(AttemptId.parse(message["id"]))
            elif message["type"] == "unstarted":
                self._report_missing(AttemptId.parse(message["id"]), lost_reason=None)
                self._send_queued()  # Its slot may have waited to move.
                self._remove_idle_runners()
            else:
                self._on_report(runner, report_from(message))

    def _is_believed(self, runner: RunnerHandle, text: str) -> bool:
        """Whether the runner may report on that attempt."""
        if not runner.user:
            return True
        if tracked := self._tracked.get(attempt_id := AttemptId.parse(text)):
            return tracked.runner is runner
        return self._listener.os_user_of(attempt_id.job_id) == runner.os_user

    def _on_reports(self, runner: RunnerHandle, messages: list[protocol.Progress]) -> None:
        for message in messages:
            if self._is_believed(runner, message["id"]):
                self._on_report(runner, report_from(message))
            elif message["type"] == "ended":  # An earlier server may have stored it, and ended the job.
                runner.send(protocol.Acknowledge(type="acknowledge", ids=[message["id"]]))

    def _on_hello(self, runner: RunnerHandle, hello: protocol.Hello) -> None:
        del self._silent_runners[runner.user]
        runner.has_said_hello = True
        for text in hello["attempts"]:
            if self._is_believed(runner, text) and (attempt_id := AttemptId.parse(text)) not in self._tracked:
                self._track(attempt_id, runner)
        self._on_reports(runner, hello["reports"])
        self._unexamined.discard(runner)
        self._resolve_missing()

    async def _on_death(self, runner: RunnerHandle, was_alive: bool) -> None:
        self._unexamined.add(runner)
        try:
            left = await recovery.examine(runner, was_alive)
        except Exception:  # Its attempts must end all the same, or they would hold their slots for ever.
            logger.exception("cannot examine the dead runner %s", runner.directory.name)
            left = recovery.Recovered([], "lost: its runner died, and what it left cannot be read. See server.log")
        self._on_reports(runner, left.reports)
        for attempt_id, tracked in list(self._tracked.items()):
            if tracked.runner is runner and not tracked.has_ended:
                self._missing.discard(attempt_id)
                self._report_missing(attempt_id, left.lost_reason or (recovery.NO_JOURNAL if tracked.reports else None))
        if left.lost_reason:
            self._doubts.setdefault(runner.os_user, []).append(left)
        self._unexamined.discard(runner)
        self._resolve_missing()

    def _on_report(self, runner: RunnerHandle | None, report: Progress) -> None:
        tracked = self._tracked.get(report.attempt_id) or self._track(report.attempt_id, runner)
        if not tracked.has_ended:
            tracked.reports.append(report)
            self._listener.on_report(report)

    def _report_missing(self, attempt_id: AttemptId, lost_reason: str | None) -> None:
        if lost_reason:
            self._on_report(None, Ended(attempt_id, time.time(), failure=Failure(FailureKind.LOST, lost_reason)))
        else:
            self._untrack(attempt_id)
            self._listener.on_report(Unstarted(attempt_id))

    def _resolve_missing(self) -> None:
        for attempt_id in sorted(self._missing & self._tracked.keys()):
            self._missing.remove(attempt_id)
            if not self._tracked[attempt_id].has_ended:
                self._listener.on_report(Adopted(attempt_id))
        awaited = {runner.os_user for runner in self._unexamined}
        for attempt_id in () if None in awaited else sorted(self._missing):
            if (os_user := self._listener.os_user_of(attempt_id.job_id)) not in awaited:
                self._missing.discard(attempt_id)
                self._report_missing(attempt_id, self._why_lost(attempt_id, os_user))
        if None not in awaited:
            self._doubts = {os_user: why for os_user, why in self._doubts.items() if os_user in awaited}
            self._remove_idle_runners()

    def _why_lost(self, attempt_id: AttemptId, os_user: str | None) -> str | None:
        """For an attempt that no runner has. None if it surely has not started."""
        doubts = [*self._doubts.get(None, ()), *self._doubts.get(os_user, ())]
        is_prefetched = bool(doubts) and self._listener.is_prefetched(attempt_id)
        return next(filter(None, (left.why_lost(str(attempt_id), is_prefetched) for left in doubts)), None)

    def _remove_idle_runners(self) -> None:
        """A journal shows what never started, so it stays until a newer one exists and its results are stored."""
        if len(self._own) == 1 and not self._retired:
            return
        if self._unexamined or None in self._tracked_counts or not (connected := self._own.connected()):
            return
        first, *further = connected
        if self._is_keeping_runners or not self._own.is_half_empty(first):  # They would soon be needed again.
            further = []
        for runner in [*self._retired, *further]:
            if runner not in self._tracked_counts:
                self._retired.discard(runner)
                self._own.discard(runner)
                runner.remove()
