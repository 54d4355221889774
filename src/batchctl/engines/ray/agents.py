"""Starts an agent on each node that has work, adopts those of earlier drivers, and stops those that are idle.

Each agent has a record in the home. A record with no agent means that an attempt which no agent knows may have run.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from batchctl.core.model.records import AttemptId, Failure, FailureKind
from batchctl.core.model.reports import Ended, Unstarted
from batchctl.engines.ray import faults
from batchctl.engines.ray.agent_client import AgentClient, AgentListener
from batchctl.engines.ray.cluster_view import ClusterView, RayNode
from batchctl.engines.ray.heads import record_agent, recorded_agents, remove_agent_record
from batchctl.engines.ray.node.agent import Agent
from batchctl.engines.ray.placement_groups import InBackground

logger = logging.getLogger(__name__)

_IDLE_TIMEOUT = 60.0  # An agent takes seconds to start.
_SHORT_IDLE_TIMEOUT = 10.0  # An autoscaler or a drain waits for a node to be idle, and an agent prevents that.
_GONE = Failure(FailureKind.LOST, "lost: its node died or left Ray while the server was not watching")
_AgentActor: Any = ray.remote(num_cpus=0, max_restarts=0)(Agent)


class Agents:
    def __init__(
        self, directory: Path, cluster: ClusterView, listener: AgentListener, in_background: InBackground
    ) -> None:
        self._directory = directory
        self._cluster = cluster
        self._listener = listener
        self._in_background = in_background
        self._clients: dict[AgentClient, asyncio.Task[RayError]] = {}
        self._by_node: dict[str, asyncio.Task[AgentClient]] = {}
        self._unstored: set[AttemptId] = set()  # The records of dead agents stay until these results are stored.
        self._has_recovered = self._is_closed = False
        self._cleanup_lock = asyncio.Lock()  # So `close` waits for a kill that is under way.
        self._suffix = secrets.token_hex(4)  # ends the names of this driver's agents
        self._earlier_names = recorded_agents(directory)

    async def recover(self, expected: set[AttemptId]) -> None:
        """Reports on every attempt in `expected`, from which the listener removes those that it adopts meanwhile."""
        unaccounted = self._earlier_names  # the agents that have a record, and have not answered
        clients = []
        for name in await asyncio.to_thread(ray.util.list_named_actors):
            node = self._cluster.by_id.get(name.partition("-")[0])
            if node and not name.endswith(self._suffix) and (actor := await _actor_named(name)):
                clients.append(self._start_client(AgentClient(name, actor, node, self._listener, is_adopted=True)))
        for client in clients:
            if await self._is_ready(client):
                unaccounted.discard(client.name)
        for attempt_id in sorted(expected):
            report = Ended(attempt_id, time.time(), failure=_GONE) if unaccounted else Unstarted(attempt_id)
            self._listener.on_report(report)
        if unaccounted:
            self._unstored |= expected
        self._has_recovered = True

    async def client_for(self, node: RayNode) -> AgentClient:
        """Returns the client of the node's agent, which it starts if need be. Raises NodeFault or Interrupted."""
        if self._is_closed:
            raise faults.Interrupted
        if node.id not in self._by_node:
            self._by_node[node.id] = self._in_background(self._create(node))
        client = await asyncio.shield(self._by_node[node.id])
        client.needed_at = asked_at = time.monotonic()
        if client not in self._clients:
            raise faults.Interrupted
        running = self._clients[client]
        if await self._is_ready(client, faults.START_TIMEOUT):
            client.needed_at = time.monotonic()
            return client
        if running.done() and not running.cancelled():
            raise faults.StartFailure(node, running.result())
        if time.monotonic() - asked_at >= faults.START_TIMEOUT:
            raise faults.NoAnswer(node)
        raise faults.Interrupted

    def ping(self) -> None:
        for client in self._clients:
            client.ping_if_due()

    def silent_nodes(self) -> frozenset[str]:
        return frozenset(client.node.name for client in self._clients if client.is_silent)

    def acknowledge(self, attempt_ids: Collection[AttemptId]) -> None:
        self._unstored.difference_update(attempt_ids)

    async def remove_idle(self, needed: Callable[[], Collection[RayNode]]) -> None:
        async with self._cleanup_lock:
            for client in list(self._clients):
                if client in self._clients and self._is_idle(client) and client.node not in needed():
                    self._clients[client].cancel()
                    self._remove(client)
                    await asyncio.to_thread(ray.kill, client.actor)
                    remove_agent_record(self._directory, client.name)
            self._remove_stale_records()

    async def close(self) -> None:
        self._is_closed = True
        await asyncio.gather(*self._by_node.values())
        await self.remove_idle(needed=lambda: ())

    def _is_idle(self, client: AgentClient) -> bool:
        if client.attempts or (client.is_adopted and not client.is_ready.is_set()):
            return False
        should_leave_soon = client.is_adopted or client.node.drain or self._cluster.autoscaling is not None
        timeout = _SHORT_IDLE_TIMEOUT if should_leave_soon else _IDLE_TIMEOUT
        return self._is_closed or time.monotonic() - client.needed_at >= timeout

    def _remove_stale_records(self) -> None:
        if self._has_recovered and not self._unstored:
            for name in recorded_agents(self._directory) - {client.name for client in self._clients}:
                remove_agent_record(self._directory, name)

    async def _create(self, node: RayNode) -> AgentClient:
        name = f"{node.id}-{secrets.token_hex(4)}{self._suffix}"
        strategy = NodeAffinitySchedulingStrategy(node.id, soft=False)
        options = _AgentActor.options(name=name, lifetime="detached", scheduling_strategy=strategy)
        actor = await asyncio.to_thread(options.remote, node.name)
        client = self._start_client(AgentClient(name, actor, node, self._listener, is_adopted=False))
        await asyncio.to_thread(record_agent, self._directory, name)
        return client

    def _start_client(self, client: AgentClient) -> AgentClient:
        self._clients[client] = self._in_background(self._run(client))
        return client

    async def _is_ready(self, client: AgentClient, timeout: float | None = None) -> bool:
        if client in self._clients and not client.is_ready.is_set():
            ready = asyncio.ensure_future(client.is_ready.wait())
            await asyncio.wait([ready, self._clients[client]], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            ready.cancel()
        return client in self._clients and client.is_ready.is_set()

    async def _run(self, client: AgentClient) -> RayError:
        try:
            await client.run()
        except RayError as error:
            client.is_ready.clear()
            logger.warning("the agent on %s has ended: %s", client.node.name, error)
            await asyncio.to_thread(ray.kill, client.actor)  # If it is still alive, its runner must stop.
            await self._cluster.refresh()
            self._report_losses(client)
            return error
        raise AssertionError("a client runs until it fails")

    def _report_losses(self, client: AgentClient) -> None:
        node = client.node
        cause = f"its node, {node.name}, died" if node.died_at else f"our Ray actor on its node, {node.name}, died"
        failure = Failure(FailureKind.LOST, f"lost: {cause}, so its outcome is unknown")
        self._remove(client)
        for remote in client.attempts.values():
            if not remote.is_sent:
                self._listener.on_report(Unstarted(remote.id))
                continue
            self._unstored.add(remote.id)
            if not remote.has_ended:
                self._listener.on_report(Ended(remote.id, time.time(), failure=failure))

    def _remove(self, client: AgentClient) -> None:
        del self._clients[client]
        if not client.is_adopted:
            del self._by_node[client.node.id]


async def _actor_named(name: str) -> Any:
    try:
        return await asyncio.to_thread(ray.get_actor, name)
    except ValueError:  # It has just died.
        return None
