"""The actor between a driver and a node's runner. It keeps every report and log until the server has stored it.

An agent outlives drivers. Each driver begins with `hello` and a new epoch, after which the agent ignores messages of
earlier epochs. So an attempt that `hello` leaves out never started here, and never will.
"""

import asyncio
import itertools
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from batchctl.engines.gateway import UNAVAILABLE, Message
from batchctl.engines.local import machine
from batchctl.engines.local.sampling import Sample, Sampler, Target
from batchctl.engines.ray.node import workdirs
from batchctl.engines.ray.node.attempt import NodeAttempt
from batchctl.engines.ray.node.supervisor import Supervisor
from batchctl.engines.ray.node.tunnels import Tunnels
from batchctl.engines.ray.node.wire import Assign, FromAgent, Hello, Relayed, ToAgent
from batchctl.engines.ray.node.workdirs import JobDirectories
from batchctl.runner import protocol
from batchctl.runner.outcome import failed_outright

# Too high, and a slot finishes its prefetched attempts before it is sent more.
_BATCH_DELAY = 0.075
_REPLY_SIZE = 4 * 1024 * 1024
_SWEEP_EVERY = 30.0


class _ReplyTimer:
    """Decides when `receive` answers. A call through Ray costs more than a short task, so reports are batched."""

    def __init__(self) -> None:
        self._slot_of: dict[str, str] = {}  # of the attempts that have not ended
        self._left: Counter[str] = Counter()  # by slot
        self._is_due = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    async def wait(self) -> None:
        await self._is_due.wait()
        self._is_due.clear()
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def soon(self) -> None:
        self._timer = self._timer or asyncio.get_running_loop().call_later(_BATCH_DELAY, self.now)

    def now(self) -> None:
        self._is_due.set()

    def on_arrival(self, attempt_id: str, slot: str) -> None:
        self._slot_of[attempt_id] = slot
        self._left[slot] += 1

    def on_end(self, attempt_id: str) -> None:
        if slot := self._slot_of.pop(attempt_id, None):
            self._left[slot] -= 1
            if self._left[slot] <= 1:  # It is about to wait for the server.
                self.now()
            if not self._left[slot]:
                del self._left[slot]


class Agent:
    _runner: Supervisor
    _directory: Path
    _job_directories: JobDirectories

    def __init__(self, node: str) -> None:
        self._node = node
        self._attempts: dict[str, NodeAttempt] = {}
        self._followed: set[str] = set()  # those that this driver has asked for
        self._changed: dict[str, None] = {}  # of those, the ones that may have something to send
        self._unstarted: list[FromAgent] = []
        self._relayed: dict[int, asyncio.Future[Message]] = {}  # the requests that await the server's answer
        self._relay_numbers = itertools.count()
        self._unsent_requests: list[FromAgent] = []
        self._epoch = ""
        self._reply = _ReplyTimer()
        self._tunnels = Tunnels()
        self._sampling = ThreadPoolExecutor(1)
        self._runner_lock = asyncio.Lock()
        self._background: asyncio.Future[tuple[None, None]] | None = None

    async def hello(self, epoch: str) -> Hello:
        async with self._runner_lock:
            if not self._background:
                await self._open()
            self._epoch, self._followed, self._changed, self._unstarted = epoch, set(), {}, []
            self._unsent_requests.clear()
            for number in list(self._relayed):  # They may have been lost on the way, and will be made again.
                self._on_answer(number, UNAVAILABLE)
            self._tunnels.close_all()
            self._reply.now()
            return Hello(attempts={one.id: one.placement for one in self._attempts.values() if not one.is_forgotten})

    async def send(self, epoch: str, messages: list[ToAgent]) -> None:
        async with self._runner_lock:
            for message in messages if epoch == self._epoch else ():
                self._execute(message)

    async def receive(self, epoch: str) -> list[FromAgent]:
        """Waits until there are messages. Raises the error of a background task, at which the driver ends us."""
        while epoch == self._epoch:
            await self._reply.wait()
            if self._background and self._background.done():
                self._background.result()
            if epoch != self._epoch:
                self._reply.now()  # It may have been meant for the call that has taken our place.
            elif unsent := self._collect_unsent():
                return unsent
        return []

    async def sample(self, targets: dict[str, Target], with_processes: bool) -> dict[str, Sample]:
        ids = {protocol.marker(self._runner.name, attempt_id): attempt_id for attempt_id in targets}
        sampler = Sampler({marker: targets[attempt_id] for marker, attempt_id in ids.items()})
        await asyncio.get_running_loop().run_in_executor(self._sampling, sampler.read, with_processes)
        return {ids[marker]: sample for marker, sample in sampler.samples.items()}

    async def open_stream(self, name: str) -> None:
        self._runner.connect(self._tunnels.open(name))

    async def read_stream(self, name: str) -> bytes:
        return await self._tunnels.read(name)

    async def write_stream(self, name: str, data: bytes) -> None:
        await self._tunnels.write(name, data)

    async def close_stream(self, name: str) -> None:
        self._tunnels.close(name)

    async def free_port(self) -> int:
        return machine.free_port()

    async def _open(self) -> None:
        machine.raise_descriptor_limit()  # The runner inherits it, and needs three for each task.
        self._directory = Path(tempfile.mkdtemp(prefix="batchctl-node-"))  # The runner removes it when we exit.
        self._job_directories = JobDirectories(self._directory / "jobs")
        self._runner = Supervisor(
            self._node, self._directory, self._runner_lock, self._on_runner_message, self._on_no_runner, self._relay
        )
        await self._runner.spawn()
        self._background = asyncio.gather(self._runner.run(), self._sweep())
        self._background.add_done_callback(lambda _: self._reply.now())

    def _execute(self, message: ToAgent) -> None:
        if message["type"] == "assign":
            self._begin(message)
        elif message["type"] == "relayed":
            self._on_answer(message["number"], message["message"])
        elif message["type"] == "acknowledge":
            self._drop(message["ids"])
        elif message["type"] == "start" or not (attempt := self._attempts.get(message["id"])):
            return
        elif message["type"] == "resume":
            attempt.resume(message["offset"])
            self._followed.add(attempt.id)
            self._mark_changed(attempt.id)
        elif message["type"] == "forget":
            attempt.is_forgotten = True
            self._runner.send(protocol.Stop(type="stop", id=attempt.id))
            if attempt.ended:
                self._drop([attempt.id])
        else:
            self._runner.send(message)

    async def _relay(self, message: Message, os_user: str | None) -> Message:
        answer = self._relayed[number := next(self._relay_numbers)] = asyncio.Future[Message]()
        self._unsent_requests.append(Relayed(type="relayed", number=number, message=message, os_user=os_user))
        self._reply.now()
        return await answer

    def _on_answer(self, number: int, message: Message) -> None:
        if (answer := self._relayed.pop(number, None)) and not answer.done():
            answer.set_result(message)

    def _begin(self, assign: Assign) -> None:
        start, first = assign["start"], assign["start"]["assignments"][0]
        launch = self._job_directories.add_to(start["launch"], first["id"].partition(".")[0])
        launch = start["launch"] = launch if first["is_for_worker"] else workdirs.for_this_node(launch)
        startable, problem = [], workdirs.check_output_dir(launch)
        for assignment in start["assignments"]:
            attempt_id = assignment["id"]
            assignment["log"] = f"{self._directory}/logs/{attempt_id}.log"
            self._attempts[attempt_id] = NodeAttempt(attempt_id, assignment["log"], assign["room"])
            self._followed.add(attempt_id)
            self._reply.on_arrival(attempt_id, assignment["slot"])
            if problem:
                self._on_report(failed_outright(attempt_id, "could_not_start", f"the node {self._node} {problem}"))
            else:
                startable.append(assignment)
        self._runner.send(start | {"assignments": startable})

    def _drop(self, attempt_ids: list[str]) -> None:
        for attempt_id in attempt_ids:
            self._followed.discard(attempt_id)
            self._changed.pop(attempt_id, None)
            if attempt := self._attempts.pop(attempt_id, None):
                attempt.remove_files()
        self._runner.send(protocol.Acknowledge(type="acknowledge", ids=attempt_ids))

    def _collect_unsent(self) -> list[FromAgent]:
        unsent, size = [*self._unstarted, *self._unsent_requests], 0
        self._unstarted, self._unsent_requests = [], []
        for attempt_id in list(self._changed):
            attempt = self._attempts[attempt_id]
            del self._changed[attempt_id]
            for message in attempt.unsent():
                unsent.append(message)
                size += len(message.get("data", b""))  # type: ignore[arg-type]
                if size >= _REPLY_SIZE:
                    self._changed[attempt_id] = None  # At the back, so that a loud task holds up no other.
                    self._reply.now()
                    return unsent
            if not attempt.ended:
                self._runner.send(protocol.WatchLog(type="watch_log", id=attempt_id, size=attempt.offset))
        return unsent

    def _mark_changed(self, attempt_id: str) -> None:
        if attempt_id in self._followed:
            self._changed[attempt_id] = None
            self._reply.soon()

    def _on_report(self, report: protocol.Progress) -> None:
        if attempt := self._attempts.get(report["id"]):
            attempt.add_report(report)
            self._mark_changed(attempt.id)
            if attempt.ended:
                self._reply.on_end(attempt.id)
            elif report["type"] in ("at_barrier", "probed"):
                self._reply.now()
            if attempt.ended and attempt.is_forgotten:
                self._drop([attempt.id])

    def _requeue(self, attempt_id: str) -> None:
        self._drop([attempt_id])
        self._unstarted.append(protocol.Unstarted(type="unstarted", id=attempt_id))
        self._reply.on_end(attempt_id)
        self._reply.now()

    def _on_runner_message(self, message: protocol.FromRunner) -> None:
        if message["type"] == "log_grew":
            self._mark_changed(message["id"])
        elif message["type"] == "unstarted":
            self._requeue(message["id"])
        elif message["type"] != "hello":
            self._on_report(message)

    def _on_no_runner(self, failure: protocol.Failure | None) -> None:
        for attempt in [attempt for attempt in self._attempts.values() if not attempt.ended]:
            if failure:
                self._on_report(failed_outright(attempt.id, failure["kind"], failure["message"]))
            else:
                self._requeue(attempt.id)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_EVERY)
            await self._job_directories.sweep(lambda: (attempt_id.partition(".")[0] for attempt_id in self._attempts))
