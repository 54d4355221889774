"""Stands between a driver and a node's runner, and holds all that it hears until the server has stored it.

It outlives drivers. Each begins with `hello`, after which nothing from an earlier one counts. So an attempt that
`hello` leaves out never started here, and never will.
"""

import asyncio
import tempfile
import time
from pathlib import Path

from batchctl.engines.local import machine, remains
from batchctl.engines.local.handle import RunnerHandle
from batchctl.engines.ray.node import paths
from batchctl.engines.ray.node.copies import Copies
from batchctl.engines.ray.node.holding import Holding
from batchctl.engines.ray.node.pace import Pace
from batchctl.engines.ray.node.wire import Errand, FromAgent, Tag, ToAgent
from batchctl.runner import protocol
from batchctl.runner.verdict import failed_outright

_REPLY_SIZE = 4 * 1024 * 1024
_SWEEP_EVERY = 30.0
_RESPAWN_DELAY = 0.5


class Agent:
    _runner: RunnerHandle
    _directory: Path
    _copies: Copies

    def __init__(self, node: str) -> None:
        self._node = node
        self._holdings: dict[str, Holding] = {}
        self._followed: set[str] = set()  # those that this driver has asked for
        self._due: dict[str, None] = {}  # of those, the ones that may have news
        self._returned: list[FromAgent] = []
        self._epoch = ""
        self._pace = Pace()
        self._runner_lock = asyncio.Lock()
        self._duties: asyncio.Future[tuple[None, None]] | None = None

    async def hello(self, epoch: str) -> dict[str, Tag]:
        async with self._runner_lock:
            if not self._duties:
                await self._open()
            self._epoch, self._followed, self._due, self._returned = epoch, set(), {}, []
            self._pace.now()
            return {one.id: one.tag for one in self._holdings.values() if not one.is_forgotten}

    async def send(self, epoch: str, messages: list[ToAgent]) -> None:
        async with self._runner_lock:
            for message in messages if epoch == self._epoch else ():
                self._obey(message)

    async def receive(self, epoch: str) -> list[FromAgent]:
        """Waits until there is something to tell. If a duty has failed it raises that, and the driver ends us."""
        while epoch == self._epoch:
            await self._pace.wait()
            if self._duties and self._duties.done():
                self._duties.result()
            if epoch != self._epoch:
                self._pace.now()  # It may have been meant for the call that has taken our place.
            elif news := self._news():
                return news
        return []

    async def make_copy(self, name: str, snapshot: str, content: bytes | None) -> bool:
        return await self._copies.make(name, snapshot, content)

    async def free_port(self) -> int:
        return machine.free_port()

    async def _open(self) -> None:
        self._directory = Path(tempfile.mkdtemp(prefix="batchctl-node-"))  # The runner removes it when we go.
        self._copies = Copies(self._directory / "copies")
        await self._spawn()
        self._duties = asyncio.gather(self._keep_a_runner(), self._sweep())
        self._duties.add_done_callback(lambda _: self._pace.now())

    def _obey(self, message: ToAgent) -> None:
        if message["type"] == "errand":
            self._begin(message)
        elif message["type"] == "acknowledge":
            self._drop(message["ids"])
        elif message["type"] == "start" or not (holding := self._holdings.get(message["id"])):
            return
        elif message["type"] == "resume":
            holding.resume(message["offset"])
            self._followed.add(holding.id)
            self._make_due(holding.id)
        elif message["type"] == "forget":
            holding.is_forgotten = True
            self._runner.send(protocol.Stop(type="stop", id=holding.id))
            if holding.ended:
                self._drop([holding.id])
        else:
            self._runner.send(message)

    def _begin(self, errand: Errand) -> None:
        start, launch = errand["start"], errand["start"]["launch"]
        if errand["copy"] and not self._copies.has(errand["copy"]):  # It went while a gang waited for another node.
            for assignment in start["assignments"]:
                self._give_back(assignment["id"])
            return
        workdir, copy = launch["workdir"], errand["copy"] and self._copies.path_of(errand["copy"])
        if not start["assignments"][0]["is_for_worker"]:
            launch = start["launch"] = paths.fitted(launch, copy)
        startable, inputs = [], set(errand["inputs"])
        for_all = paths.check_output_dir(launch)
        for assignment in start["assignments"]:
            attempt_id = assignment["id"]
            assignment["log"] = f"{self._directory}/logs/{attempt_id}.log"
            self._holdings[attempt_id] = Holding(attempt_id, assignment["log"], errand["tag"], errand["copy"])
            self._followed.add(attempt_id)
            self._pace.on_arrival(attempt_id, assignment["slot"])
            if problem := for_all or (attempt_id in inputs and paths.find_input(assignment, workdir, copy)):
                self._note(failed_outright(attempt_id, "could_not_start", f"the node {self._node} {problem}"))
            else:
                startable.append(assignment)
        self._runner.send(start | {"assignments": startable})

    def _drop(self, attempt_ids: list[str]) -> None:
        for attempt_id in attempt_ids:
            self._followed.discard(attempt_id)
            self._due.pop(attempt_id, None)
            if holding := self._holdings.pop(attempt_id, None):
                holding.remove_files()
        self._runner.send(protocol.Acknowledge(type="acknowledge", ids=attempt_ids))

    def _news(self) -> list[FromAgent]:
        news, self._returned, size = self._returned, [], 0
        for attempt_id in list(self._due):
            holding = self._holdings[attempt_id]
            del self._due[attempt_id]
            for message in holding.news():
                news.append(message)
                size += len(message.get("data", b""))  # type: ignore[arg-type]
                if size >= _REPLY_SIZE:
                    self._due[attempt_id] = None  # At the back, so that a loud task holds up no other.
                    self._pace.now()
                    return news
            if not holding.ended:
                self._runner.send(protocol.WatchLog(type="watch_log", id=attempt_id, size=holding.offset))
        return news

    def _make_due(self, attempt_id: str) -> None:
        if attempt_id in self._followed:
            self._due[attempt_id] = None
            self._pace.soon()

    def _note(self, report: protocol.Progress) -> None:
        if holding := self._holdings.get(report["id"]):
            holding.note(report)
            self._make_due(holding.id)
            if holding.ended:
                self._pace.on_end(holding.id)
            elif report["type"] == "at_barrier":
                self._pace.now()
            if holding.ended and holding.is_forgotten:
                self._drop([holding.id])

    def _give_back(self, attempt_id: str) -> None:
        self._drop([attempt_id])
        self._returned.append(protocol.Unstarted(type="unstarted", id=attempt_id))
        self._pace.on_end(attempt_id)
        self._pace.now()

    async def _spawn(self) -> None:
        directory = self._directory
        self._runner = await RunnerHandle.spawn(directory / "runners", directory / "runner.log", scratch=directory)
        await self._runner.reap()  # It has forked, and this is the parent.

    async def _keep_a_runner(self) -> None:
        while True:
            born = time.monotonic()
            async for message in self._runner.messages():
                if message["type"] == "log_grew":
                    self._make_due(message["id"])
                elif message["type"] == "unstarted":
                    self._give_back(message["id"])
                elif message["type"] != "hello":
                    self._note(message)
            async with self._runner_lock:
                await self._bury_runner()
                await asyncio.sleep(born + _RESPAWN_DELAY - time.monotonic())
                await remains.patiently("start a runner", self._spawn)

    async def _bury_runner(self) -> None:
        runner = self._runner
        left = await remains.of(runner, was_alive=True)
        for report in left.reports:
            self._note(report)
        for holding in [holding for holding in self._holdings.values() if not holding.ended]:
            if left.doubt:
                self._note(failed_outright(holding.id, "lost", left.doubt))
            else:
                self._give_back(holding.id)
        runner.remove()

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_EVERY)
            await self._copies.sweep(lambda: (one.copy for one in self._holdings.values() if one.copy))
