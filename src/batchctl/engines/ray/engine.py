"""The server's side of the Ray engine: it keeps a driver running, and passes everything on.

A new driver recovers the attempts just as it does for a new server, so a driver's death needs no code of its own.
"""

import asyncio
import itertools
import logging
import socket
import subprocess
import sys
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from batchctl import units
from batchctl.core.model.cluster import Cluster
from batchctl.core.model.decision import Order
from batchctl.core.model.records import Attempt, AttemptId, Failure, FailureKind
from batchctl.core.model.reports import Ended, Unstarted
from batchctl.engines.engine import Assignment, Listener, target_of
from batchctl.engines.ray import pipe
from batchctl.engines.ray.heads import Head, HeadDown, HeadError
from batchctl.engines.sampling import Sample
from batchctl.runner.protocol import Launch, LogLimits

logger = logging.getLogger(__name__)

_CONNECTING = "connecting to Ray"
_FIRST_DELAY, _LONGEST_DELAY = 0.5, 10.0  # between drivers, each of which takes a second of CPU to start
_EXIT_TIMEOUT = 20.0
_SAMPLE_TIMEOUT = 5.0
_LONGEST_LOG = 1024 * 1024


class RayEngine:
    _listener: Listener

    def __init__(
        self,
        head: Head,
        directory: Path,
        logs: Path,
        log_limits: LogLimits,
        timeout: float,
    ) -> None:
        """Attempts are lost once Ray has been out of reach for `timeout` seconds."""
        self.cluster = Cluster(is_fixed=False, trouble=_CONNECTING)
        self._head = head
        self._directory = directory
        self._logs = logs
        self._log_limits = log_limits
        self._timeout = timeout
        self._answering: set[asyncio.Task[None]] = set()
        self._outstanding: dict[AttemptId, None] = {}  # on nodes, or ended and not acknowledged
        self._driver: pipe.Pipe | None = None
        self._handover: socket.socket | None = None  # on which the driver gets the ends of streams
        self._task: asyncio.Task[None] | None = None
        self._timeout_timer: asyncio.TimerHandle | None = None
        self._demand: object = None  # as it was last sent to the driver
        self._samples: dict[int, asyncio.Future[dict[AttemptId, Sample]]] = {}  # that are awaited, by number
        self._sample_numbers = itertools.count()

    async def open(self, listener: Listener) -> None:
        self._listener = listener
        self._directory.mkdir(exist_ok=True)

    def reconcile(self, attempt_ids: Collection[AttemptId]) -> None:
        self._outstanding = dict.fromkeys(attempt_ids)
        self._task = asyncio.create_task(self._run_drivers(self._task))
        self._set_error(_CONNECTING)

    def start(self, launch: Launch, assignments: Sequence[Assignment]) -> None:
        if self._driver:
            self._outstanding.update((assignment.attempt_id, None) for assignment in assignments)
            self._driver.send(pipe.Start(launch, list(assignments)))
        else:
            for assignment in assignments:
                self._listener.on_report(Unstarted(assignment.attempt_id))

    def execute(self, order: Order) -> None:
        self._send(order)

    def acknowledge(self, attempt_ids: Collection[AttemptId]) -> None:
        for attempt_id in attempt_ids:
            self._outstanding.pop(attempt_id, None)
        if attempt_ids:
            self._send(pipe.Acknowledge(list(attempt_ids)))

    def watch_log(self, attempt_id: AttemptId, size: int) -> None:
        self._send(pipe.WatchLog(attempt_id, size))

    async def erase_logs(self) -> None:
        """The journals are on the nodes, whose agents have them erased every half minute."""

    async def sample(self, attempts: Collection[Attempt], with_processes: bool) -> dict[AttemptId, Sample]:
        if not (attempts and self._driver):
            return {}
        number = next(self._sample_numbers)
        answer = self._samples[number] = asyncio.get_running_loop().create_future()
        self._send(pipe.TakeSamples(number, {attempt.id: target_of(attempt) for attempt in attempts}, with_processes))
        try:
            await asyncio.wait([answer], timeout=_SAMPLE_TIMEOUT)
        finally:
            self._samples.pop(number, None)
        return answer.result() if answer.done() else {}

    def watch_gpus(self, is_watched: bool) -> None:
        """Ray chooses a task's GPUs, so no choice of ours depends on a sample."""

    def connect(self, attempt_id: AttemptId, end: socket.socket) -> None:
        with end, suppress(OSError):
            if self._handover and not self.cluster.trouble:
                socket.send_fds(self._handover, [str(attempt_id).encode()], [end.fileno()])

    async def close(self) -> None:
        await _cancel(self._task)
        if self._timeout_timer:
            self._timeout_timer.cancel()
        if not self._outstanding:
            await asyncio.to_thread(self._head.release)

    def _send(self, message: pipe.ToDriver) -> None:
        """Drops the message if there is no driver. `core` repeats its orders when the next has adopted the attempt."""
        if self._driver:
            self._driver.send(message)

    async def _run_drivers(self, earlier: asyncio.Task[None] | None) -> None:
        await _cancel(earlier)
        delay = _FIRST_DELAY
        while True:
            try:
                if await self._run_driver(await self._head.ensure_running()):
                    delay = _FIRST_DELAY
            except HeadDown as error:
                self._set_error(str(error))
                delay = _FIRST_DELAY  # Another connection attempt is cheap.
            except (HeadError, OSError) as error:
                self._set_error(str(error))
            except Exception:
                logger.exception("internal error; connecting to Ray anew")
                self._set_error("it had an internal error, which the server's log shows")
            if self.cluster.trouble in (None, _CONNECTING):
                self._set_error(f"the process that talks to Ray has died; see {self._directory}/driver.log")
            await asyncio.sleep(delay)
            delay = min(2 * delay, _LONGEST_DELAY)

    async def _run_driver(self, address: str) -> bool:
        """Returns, when the driver has exited, whether it reached Ray."""
        ours, theirs = socket.socketpair()
        self._handover, their_handover = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._handover.setblocking(False)
        with theirs, their_handover:
            process = self._start_driver(theirs.fileno(), their_handover.fileno())
        driver = await pipe.Pipe.over(ours)
        expected = list(self._outstanding)
        driver.send(pipe.Setup(address, str(self._directory), str(self._logs), self._log_limits, expected))
        self._driver = driver
        self._demand = None
        has_reached_ray = False
        try:
            async for message in driver.messages():
                has_reached_ray |= isinstance(message, Cluster) and not message.trouble
                await self._on_message(message)
        finally:
            self._driver = None
            self._handover.close()
            await driver.close()
            await asyncio.to_thread(_wait_or_kill, process)
        return has_reached_ray

    async def _on_message(self, message: pipe.FromDriver) -> None:
        match message:
            case pipe.Samples():
                if answer := self._samples.pop(message.number, None):
                    answer.set_result(message.samples)
            case pipe.LogGrew():
                self._listener.on_log_grew(message.attempt_id)
            case pipe.Relayed():
                self._answering.add(task := asyncio.create_task(self._answer(message)))
                task.add_done_callback(self._answering.discard)
            case Cluster():
                self._set_cluster(message)
                if (demand := self._listener.demand()) != self._demand:
                    self._demand = demand
                    self._send(pipe.Demands(demand))
            case _:
                if isinstance(message, Unstarted):
                    self._outstanding.pop(message.attempt_id, None)
                self._listener.on_report(message)

    def _start_driver(self, *ends: int) -> subprocess.Popen[bytes]:
        with open(self._directory / "driver.log", "ab") as output:  # It shows why the last driver exited.
            if output.tell() > _LONGEST_LOG:
                output.truncate(0)
            return subprocess.Popen(
                [sys.executable, "-P", "-m", "batchctl.engines.ray.driver", *map(str, ends), self._directory],
                env=self._head.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=ends,
                start_new_session=True,
            )

    async def _answer(self, request: pipe.Relayed) -> None:
        """Answers a node's transfer. The answer goes to the driver that has asked, even if another has replaced it."""
        if driver := self._driver:
            answer = await self._listener.answer_transfer(request.message, request.os_user)
            driver.send(pipe.Relayed(request.number, answer))

    def _set_error(self, trouble: str) -> None:
        self._set_cluster(Cluster(is_fixed=False, trouble=trouble))

    def _set_cluster(self, cluster: Cluster) -> None:
        if cluster.trouble and not self._timeout_timer:
            self._timeout_timer = asyncio.get_running_loop().call_later(self._timeout, self._on_timeout)
        elif not cluster.trouble and self._timeout_timer:
            self._timeout_timer.cancel()
            self._timeout_timer = None
            logger.info("connected to Ray")
        if cluster.trouble not in (None, _CONNECTING, self.cluster.trouble):
            logger.error("%s", cluster.trouble)
        if cluster != self.cluster:
            self.cluster = cluster
            self._listener.on_cluster(cluster)

    def _on_timeout(self) -> None:
        self._timeout_timer = None
        message = f"lost: Ray was out of reach for {units.duration(self._timeout)}, so its outcome is unknown"
        for attempt_id in list(self._outstanding):
            self._listener.on_report(Ended(attempt_id, time.time(), failure=Failure(FailureKind.LOST, message)))


async def _cancel(task: asyncio.Task[None] | None) -> None:
    if task:
        task.cancel()
        await asyncio.wait([task])


def _wait_or_kill(driver: subprocess.Popen[bytes]) -> None:
    with suppress(subprocess.TimeoutExpired):
        driver.wait(_EXIT_TIMEOUT)
    driver.kill()
    driver.wait()
