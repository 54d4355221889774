"""The work of a driver that has reached Ray: it carries out the server's messages, and reports on the cluster."""

import asyncio
import itertools
import socket
from collections import defaultdict
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from batchctl.core.model.cluster import Cluster
from batchctl.core.model.decision import Order, Recall, Stop
from batchctl.core.model.records import AttemptId
from batchctl.core.model.reports import Ended, Report, Unstarted
from batchctl.engines.messages import order_message
from batchctl.engines.ray import pipe, streams
from batchctl.engines.ray.agent_client import AgentClient, AgentListener
from batchctl.engines.ray.agents import Agents
from batchctl.engines.ray.autoscaling import Scaler
from batchctl.engines.ray.cluster_view import ClusterView
from batchctl.engines.ray.node.wire import Placement, Relayed
from batchctl.engines.ray.placement_groups import Groups
from batchctl.engines.ray.slots import Slots
from batchctl.engines.sampling import Target

_REFRESH_EVERY = 0.5
_RECOVERY_TIMEOUT = 3.0  # when closing. A node that does not answer must not delay the cleanup of the others.


class Coordinator:
    _recovering: asyncio.Task[None]

    def __init__(self, setup: pipe.Setup, namespace: str, server: pipe.Pipe) -> None:
        self.failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()  # of any background task
        self._server = server
        self._expected = set(setup.expected)  # The store has these on nodes, and no agent has named them yet.
        self._tasks: set[asyncio.Task[Any]] = set()
        self._relayed: dict[int, tuple[AgentClient, Relayed]] = {}  # the requests that the server has yet to answer
        self._relay_numbers = itertools.count()
        self._cluster = ClusterView(setup.address, self._send_cluster)
        self._scaler = Scaler(self._cluster)
        self._groups = Groups(f"{namespace}-", self._cluster, self._in_background)
        listener = AgentListener(
            on_report=self._on_report,
            on_log_grew=self._on_log_grew,
            relay=self._relay,
            adopt=self._adopt,
            logs=Path(setup.logs),
            log_limits=setup.log_limits,
        )
        self._agents = Agents(Path(setup.directory), self._cluster, listener, self._in_background)
        self._slots = Slots(self._cluster, self._groups, self._agents, listener, self._in_background)

    async def open(self, handover: socket.socket) -> None:
        await self._groups.recover()
        await self._cluster.refresh()
        self._recovering = self._in_background(self._recover())
        self._in_background(self._refresh_loop())
        self._in_background(self._carry_streams(handover))

    async def close(self) -> None:
        """Leaves in Ray only what attempts still need."""
        self._slots.withdraw_all()
        await asyncio.wait([self._recovering], timeout=_RECOVERY_TIMEOUT)
        await self._agents.close()
        await self._groups.close(keep=self._slots.groups_in_use())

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
                self._in_background(self._take_samples(message))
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
        calls = [client.sample(targets, request.with_processes) for client, targets in by_client.items()]
        answers = await asyncio.gather(*calls)
        samples = {AttemptId.parse(attempt_id): sample for answer in answers for attempt_id, sample in answer.items()}
        self._server.send(pipe.Samples(request.number, samples))

    async def _recover(self) -> None:
        await self._agents.recover(self._expected)
        self._expected.clear()
        self._groups.remove_unused(keep=self._slots.groups_in_use())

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
                self._in_background(streams.carry(end, client.actor, attempt_id))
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
                self._slots.on_attempt_gone(attempt_id)  # Needed only if the server has given up on it.
        for client, of_client in by_client.items():
            client.acknowledge(of_client)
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
            self._slots.on_attempt_gone(report.attempt_id)
        if isinstance(report, Unstarted):
            self._slots.clients.pop(report.attempt_id, None)
        self._server.send(report)

    def _relay(self, client: AgentClient, request: Relayed) -> None:
        """Passes a request of a node's transfers to the server, and keeps it without its data until the answer."""
        number = next(self._relay_numbers)
        self._relayed[number] = client, request | {"message": ({}, b"")}
        self._server.send(pipe.Relayed(number, request["message"], request["os_user"]))

    def _on_log_grew(self, attempt_id: AttemptId) -> None:
        self._server.send(pipe.LogGrew(attempt_id))

    def _in_background(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        return task

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()) and not self.failure.done():
            self.failure.set_exception(error)
