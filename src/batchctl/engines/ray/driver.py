"""`python -m batchctl.engines.ray.driver PIPE_FD HANDOVER_FD DIRECTORY`: how a server talks to Ray.

At any error it reports the cause and exits. The server starts another, which recovers everything.
"""

import asyncio
import fcntl
import itertools
import logging
import os
import re
import secrets
import shutil
import socket
import sys
import traceback
from collections import defaultdict
from collections.abc import AsyncIterator, Coroutine
from importlib import import_module
from pathlib import Path
from typing import Any

import ray

import batchctl
from batchctl import durable
from batchctl.core.model.cluster import Cluster
from batchctl.core.model.decision import Order, Recall, Stop
from batchctl.core.model.records import AttemptId
from batchctl.core.model.reports import Ended, Report, Unstarted
from batchctl.engines.local.sampling import Target
from batchctl.engines.messages import order_message
from batchctl.engines.ray import heads, pipe, streams
from batchctl.engines.ray.agent_client import AgentClient, AgentListener
from batchctl.engines.ray.agents import Agents
from batchctl.engines.ray.cluster_view import ClusterView
from batchctl.engines.ray.node.wire import Placement, Relayed
from batchctl.engines.ray.placement_groups import Groups, Scaler
from batchctl.engines.ray.slots import Slots

_REFRESH_EVERY = 0.5
_RECOVERY_TIMEOUT = 3.0  # when closing. A node that does not answer must not delay the cleanup of the others.
# With the top-level modules, all that `engines.ray.node` imports.
_SHIPPED_PACKAGES = ("buckets", "data", "runner", "engines")
_CLEANUP_TIMEOUT = 15.0
_JOIN_WARNING_DELAY = 20.0
_LONGEST_CAUSE = 400
_CHECK_ADDRESS = "Is that the address which `ray start --head` printed, and is this machine a node of its cluster?"


class Coordinator:
    """Once Ray is reached, it carries out the server's messages, and reports every change of the cluster."""

    _recovering: asyncio.Task[None]

    def __init__(self, setup: pipe.Setup, namespace: str, server: pipe.Pipe) -> None:
        self.failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()  # of any background task
        self._server = server
        self._expected = set(setup.expected)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._relayed: dict[int, tuple[AgentClient, Relayed]] = {}  # the requests that the server has yet to answer
        self._relay_numbers = itertools.count()
        self._cluster = ClusterView(setup.address, self._send_cluster)
        self._scaler = Scaler(self._cluster)
        self._groups = Groups(f"{namespace}-", self._cluster, self._spawn)
        listener = AgentListener(
            self._on_report, self._on_log_grew, self._relay, self._adopt, Path(setup.logs), setup.log_limits
        )
        self._agents = Agents(Path(setup.directory), self._cluster, listener, self._spawn)
        self._slots = Slots(self._cluster, self._groups, self._agents, listener, self._spawn)

    async def open(self, handover: socket.socket) -> None:
        await self._groups.recover()
        await self._cluster.refresh()
        self._recovering = self._spawn(self._recover())
        self._spawn(self._refresh_loop())
        self._spawn(self._carry_streams(handover))

    async def close(self) -> None:
        """Leaves in Ray only what attempts still need."""
        self._slots.withdraw_all()
        await asyncio.wait([self._recovering], timeout=_RECOVERY_TIMEOUT)
        await self._agents.close()
        await self._groups.close(but=self._slots.groups_in_use())

    def execute(self, message: pipe.ToDriver) -> None:
        match message:
            case pipe.Start():
                self._slots.start(message.launch, message.assignments)
            case pipe.Acknowledge():
                self._acknowledge(message.attempt_ids)
            case pipe.WatchLog():
                if client := self._slots.clients.get(message.attempt_id):
                    client.watch_log(message.attempt_id, message.size)
            case pipe.TakeSamples():
                self._spawn(self._take_samples(message))
            case pipe.Demands():
                self._scaler.demand = message.demand
            case pipe.Relayed():
                asker, request = self._relayed.pop(message.number)
                asker.send(request | {"message": message.message})
            case _ if isinstance(message, Order):
                if client := self._slots.clients.get(message.attempt_id):
                    client.send(order_message(message))
                elif isinstance(message, Stop | Recall):
                    self._slots.withdraw(message.attempt_id)

    async def _take_samples(self, request: pipe.TakeSamples) -> None:
        by_client: dict[AgentClient, dict[str, Target]] = defaultdict(dict)
        for attempt_id, target in request.targets.items():
            if client := self._slots.clients.get(attempt_id):
                by_client[client][str(attempt_id)] = target
        answers = await asyncio.gather(*(one.sample(own, request.with_processes) for one, own in by_client.items()))
        samples = {AttemptId.parse(attempt_id): sample for answer in answers for attempt_id, sample in answer.items()}
        self._server.send(pipe.Samples(request.number, samples))

    async def _recover(self) -> None:
        await self._agents.recover(self._expected)
        self._expected.clear()
        self._groups.remove_unused(but=self._slots.groups_in_use())

    async def _refresh_loop(self) -> None:
        while True:
            await asyncio.sleep(_REFRESH_EVERY)
            self._groups.remove_idle()
            self._agents.ping()
            await self._agents.remove_idle(self._slots.awaited_nodes)
            await self._cluster.refresh()
            await self._scaler.show_demand()

    async def _carry_streams(self, handover: socket.socket) -> None:
        async for attempt_id, end in streams.handed_over(handover):
            if (client := self._slots.clients.get(attempt_id)) and client.is_ready.is_set():
                self._spawn(streams.carry(end, client.actor, attempt_id))
            else:
                end.close()

    def _send_cluster(self) -> None:
        nodes = self._cluster.nodes(self._groups.group_ids | self._scaler.group_ids)
        silent = self._agents.silent_nodes()
        self._server.send(Cluster(nodes, is_fixed=False, scaling=self._scaler.scaling, silent=silent))

    def _acknowledge(self, attempt_ids: list[AttemptId]) -> None:
        by_client = defaultdict(list)
        for attempt_id in attempt_ids:
            if client := self._slots.clients.pop(attempt_id, None):
                by_client[client].append(attempt_id)
                self._slots.on_left(attempt_id)  # Needed only if the server has given up on it.
        for client, own in by_client.items():
            client.acknowledge(own)
        self._agents.acknowledge(attempt_ids)
        self._expected.difference_update(attempt_ids)  # The server has given up on them.

    def _adopt(self, client: AgentClient, attempt_id: AttemptId, placement: Placement) -> bool:
        if attempt_id not in self._expected:
            return False
        self._expected.remove(attempt_id)
        self._slots.adopt(client, attempt_id, placement)
        return True

    def _on_report(self, report: Report) -> None:
        if isinstance(report, Ended | Unstarted):
            self._slots.on_left(report.attempt_id)
        if isinstance(report, Unstarted):
            self._slots.clients.pop(report.attempt_id, None)
        self._server.send(report)

    def _relay(self, client: AgentClient, request: Relayed) -> None:
        self._relayed[number := next(self._relay_numbers)] = client, request | {"message": ({}, b"")}
        self._server.send(pipe.Relayed(number, request["message"], request["os_user"]))

    def _on_log_grew(self, attempt_id: AttemptId) -> None:
        self._server.send(pipe.LogGrew(attempt_id))

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        return task

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()) and not self.failure.done():
            self.failure.set_exception(error)


async def _run_driver(end: socket.socket, handover: socket.socket, directory: Path) -> None:
    server = await pipe.Pipe.over(end)
    messages = server.messages()
    setup: pipe.Setup = await anext(messages)
    opened: asyncio.Future[Coordinator] = asyncio.get_running_loop().create_future()
    listening = asyncio.create_task(_listen(messages, opened))
    working = asyncio.create_task(_run_coordinator(setup, directory, server, handover, opened))
    await asyncio.wait([listening, working], return_when=asyncio.FIRST_COMPLETED)
    if error := next((task.exception() for task in (working, listening) if task.done()), None):
        traceback.print_exception(error)
        server.send(Cluster(is_fixed=False, trouble=_describe(setup.address, error, opened.done())))
        await server.close()
    elif opened.done() or (heads.recorded_agents(directory) and not setup.expected):  # Idle agents must be removed.
        async with asyncio.timeout(_CLEANUP_TIMEOUT):
            either: list[asyncio.Future[Any]] = [opened, working]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if opened.done():
                await opened.result().close()


async def _listen(messages: AsyncIterator[pipe.ToDriver], opened: asyncio.Future[Coordinator]) -> None:
    """Ends when the server does, even while Ray is still being reached."""
    early: list[pipe.ToDriver] = []

    def catch_up(_: object = None) -> None:
        while early:
            opened.result().execute(early.pop(0))

    opened.add_done_callback(catch_up)
    async for message in messages:
        early.append(message)
        if opened.done():
            catch_up()


async def _run_coordinator(
    setup: pipe.Setup, directory: Path, server: pipe.Pipe, handover: socket.socket, opened: asyncio.Future[Coordinator]
) -> None:
    joining = asyncio.ensure_future(asyncio.to_thread(_connect, setup.address, directory))
    if not (await asyncio.wait([joining], timeout=_JOIN_WARNING_DELAY))[0]:  # Ray keeps trying for minutes.
        server.send(Cluster(is_fixed=False, trouble=f"cannot join Ray at {setup.address} so far. {_CHECK_ADDRESS}"))
    coordinator = Coordinator(setup, await joining, server)
    await coordinator.open(handover)
    opened.set_result(coordinator)
    await coordinator.failure


def _connect(address: str, directory: Path) -> str:
    """Returns the namespace in which this home's actors are."""
    # The driver of a server that was killed may still be cleaning up.
    fcntl.flock(os.open(directory / "driver.lock", os.O_RDWR | os.O_CREAT), fcntl.LOCK_EX)
    namespace = _namespace(directory / "namespace")
    ray.init(
        address,
        namespace=namespace,
        runtime_env={"py_modules": [_pack(directory / "shipped"), import_module("pynvml").__file__]},
        log_to_driver=False,
        logging_level=logging.WARNING,
    )
    return namespace


def _namespace(file: Path) -> str:
    """Each home has its own, so two servers on one cluster never see each other's actors."""
    if not file.exists():
        unfinished = file.with_suffix(".new")
        durable.write(unfinished, f"batchctl-{secrets.token_hex(6)}".encode())
        durable.rename(unfinished, file)
        durable.sync(file.parent.parent)
    return file.read_text()


def _pack(directory: Path) -> str:
    source, package = Path(batchctl.__file__).parent, directory / "batchctl"
    shutil.rmtree(directory, ignore_errors=True)
    package.mkdir(parents=True)
    for module in source.glob("*.py"):
        shutil.copy(module, package)
    for name in _SHIPPED_PACKAGES:
        shutil.copytree(source / name, package / name, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "worker_only/batchctl").mkdir(parents=True)  # see `node.workdirs`
    shutil.copy(source / "worker.py", package / "worker_only/batchctl")
    return str(package)


def _describe(address: str, error: BaseException, was_connected: bool) -> str:
    cause = " ".join(str(error).split())[:_LONGEST_CAUSE] or type(error).__name__
    if len(versions := re.findall(r"Ray: (\S+) Python: (\S+)", " ".join(str(error).split()))) == 2:
        theirs, ours = (f"Ray {version} on Python {python}" for version, python in versions)
        return f"the cluster at {address} has another version, {theirs}, and the server has {ours}. Make them the same"
    if "InvalidAuthToken" in cause:
        return f"Ray at {address} wants another token. Put what `ray get-auth-token` prints there in ray_token_file"
    return f"{'lost' if was_connected else 'cannot join'} Ray at {address} ({cause})"


async def _main() -> None:
    try:
        end, handover = (socket.socket(fileno=int(fd)) for fd in sys.argv[1:3])
        await _run_driver(end, handover, Path(sys.argv[3]))
    finally:
        sys.stderr.flush()
        os._exit(0)  # Threads may be stuck in calls to a head that is gone.


if __name__ == "__main__":
    asyncio.run(_main())
