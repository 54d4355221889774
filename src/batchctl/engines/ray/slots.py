"""Gets each slot what it needs in Ray, a placement group and an agent, and then sends its attempts to that agent."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec import convert
from msgspec.structs import replace
from ray.exceptions import RayError

from batchctl.core.model.records import AttemptId, Failure
from batchctl.core.model.reports import Ended, Placed, Unstarted
from batchctl.data.log_files import job_directory
from batchctl.engines import gangs
from batchctl.engines.engine import Assignment, by_worker
from batchctl.engines.local.user_files import take_logs_back
from batchctl.engines.messages import start_message
from batchctl.engines.ray import faults
from batchctl.engines.ray.agent_client import AgentClient, AgentListener
from batchctl.engines.ray.agents import Agents
from batchctl.engines.ray.cluster_view import ClusterView, RayNode
from batchctl.engines.ray.node import wire
from batchctl.engines.ray.node.workdirs import is_output_dir_shared
from batchctl.engines.ray.placement_groups import Bundle, Groups, InBackground, NoCapacity
from batchctl.runner.files import make_directory
from batchctl.runner.protocol import GPUS_VARIABLE, HOST_VARIABLE, Launch
from batchctl.spec.spec import Shape

_REQUEUE_DELAY = 0.5  # so that the scheduler sees what has changed in the cluster before it tries again


@dataclass(eq=False, slots=True)
class _Allocation:
    """One slot, or all those of a gang. It lasts while it has attempts."""

    key: int | str  # the number of its first slot, or the name of its group if it was adopted
    waiting: dict[AttemptId, tuple[Launch, Assignment]] = field(default_factory=dict)  # not sent yet
    sent: set[AttemptId] = field(default_factory=set)  # and not ended
    is_preparing: bool = False
    group: str = ""  # the name of its placement group, once it has one
    bundles: list[Bundle] = field(default_factory=list)
    nodes: list[RayNode] = field(default_factory=list)  # where its bundles are, or are expected
    clients: list[AgentClient] = field(default_factory=list)  # one for each bundle, once all are ready


class Slots:
    def __init__(
        self,
        cluster: ClusterView,
        groups: Groups,
        agents: Agents,
        listener: AgentListener,
        in_background: InBackground,
    ) -> None:
        self.clients: dict[AttemptId, AgentClient] = {}  # of the attempts that were sent, until they are acknowledged
        self._cluster = cluster
        self._groups = groups
        self._agents = agents
        self._listener = listener
        self._in_background = in_background
        self._by_key: dict[int | str, _Allocation] = {}
        self._by_attempt: dict[AttemptId, _Allocation] = {}

    def groups_in_use(self) -> set[str]:
        return {allocation.group for allocation in self._by_key.values() if allocation.sent}

    def awaited_nodes(self) -> set[RayNode]:
        return {node for allocation in self._by_key.values() if allocation.waiting for node in allocation.nodes}

    def start(self, launch: Launch, assignments: Sequence[Assignment]) -> None:
        if assignments[0].slot.worker:
            for worker, tasks in by_worker(assignments).items():
                self._send_to_worker(worker, launch, tasks)
            return
        touched: dict[int, _Allocation] = {}
        for assignment in assignments:
            key = assignments[0].slot.number if launch["is_gang"] else assignment.slot.number
            allocation = touched[key] = self._by_attempt[assignment.attempt_id] = self._allocation_for(key)
            allocation.waiting[assignment.attempt_id] = launch, assignment
        job_id = assignments[0].attempt_id.job_id
        for allocation in touched.values():
            if allocation.is_preparing:  # `_prepare` will send these too.
                continue
            if allocation.clients:
                self._send_waiting(allocation, launch, job_id)
            else:
                allocation.is_preparing = True
                self._in_background(self._prepare(allocation))

    def withdraw(self, attempt_id: AttemptId) -> None:
        """Reports an attempt as unstarted, with the rest of its gang, unless it has been sent."""
        if (allocation := self._by_attempt.get(attempt_id)) and attempt_id in allocation.waiting:
            launch, _ = allocation.waiting[attempt_id]
            self._reject(allocation, list(allocation.waiting) if launch["is_gang"] else [attempt_id], None)

    def withdraw_all(self) -> None:
        for attempt_id in list(self._by_attempt):
            self.withdraw(attempt_id)

    def adopt(self, client: AgentClient, attempt_id: AttemptId, placement: wire.Placement) -> None:
        """For an attempt that an earlier driver sent."""
        self.clients[attempt_id] = client
        if group := placement["reservation"]:
            allocation = self._by_attempt[attempt_id] = self._allocation_for(group)
            allocation.group = group
            allocation.sent.add(attempt_id)
            self._report_placed(attempt_id, Bundle(client.node, tuple(placement["gpus"])))

    def on_attempt_gone(self, attempt_id: AttemptId) -> None:
        """An attempt that was sent has ended, or will not start."""
        if (allocation := self._by_attempt.get(attempt_id)) and attempt_id in allocation.sent:
            del self._by_attempt[attempt_id]
            allocation.sent.remove(attempt_id)
            self._release_if_unused(allocation)

    def _allocation_for(self, key: int | str) -> _Allocation:
        return self._by_key.get(key) or self._by_key.setdefault(key, _Allocation(key))

    async def _prepare(self, allocation: _Allocation) -> None:
        """Sends the waiting attempts, one job at a time, or rejects them."""
        failure, tried_at = None, time.monotonic()
        try:
            while allocation.waiting:
                attempt_id, (launch, _) = next(iter(allocation.waiting.items()))
                if not allocation.group:
                    await self._reserve(allocation, launch)
                if attempt_id in allocation.waiting:
                    port = await self._prepare_nodes(allocation, launch)
                    self._send_waiting(allocation, launch, attempt_id.job_id, port)
        except (NoCapacity, faults.Interrupted, RayError):
            await asyncio.sleep(_REQUEUE_DELAY)
        except faults.NodeFault as fault:
            await asyncio.sleep(_REQUEUE_DELAY)
            failure = faults.failure_for(fault, tried_at)
        allocation.is_preparing = False
        self._reject(allocation, list(allocation.waiting), failure)

    async def _reserve(self, allocation: _Allocation, launch: Launch) -> None:
        """Gets the allocation its placement group, and reports the attempts that Ray has placed elsewhere."""
        node_names = [assignment.slot.node for _, assignment in allocation.waiting.values()]
        if not launch["is_gang"]:
            node_names = node_names[:1]
        if not all(name in self._cluster.by_name for name in node_names):
            raise NoCapacity
        allocation.nodes = [self._cluster.by_name[name] for name in node_names]
        group = await self._groups.reserve(convert(launch["shape"], Shape), allocation.nodes, launch["is_pinned"])
        allocation.group, allocation.bundles = group.name, group.bundles
        allocation.nodes = [bundle.node for bundle in group.bundles]
        for (_, assignment), bundle in zip(allocation.waiting.values(), group.bundles, strict=False):
            if (bundle.node.name, bundle.gpus) != (assignment.slot.node, assignment.slot.gpus):
                self._report_placed(assignment.attempt_id, bundle)

    async def _prepare_nodes(self, allocation: _Allocation, launch: Launch) -> int:
        """Gives each node an agent. Returns a free port for a gang, or else 0."""

        async def prepare(node: RayNode) -> AgentClient:
            # Once attempts have been sent, their runner must get all that follow, so that it runs one at a time.
            return allocation.clients[0] if allocation.sent else await self._agents.client_for(node)

        nodes = list(dict.fromkeys(allocation.nodes))
        clients = dict(zip(nodes, await asyncio.gather(*map(prepare, nodes)), strict=True))
        port = await clients[nodes[0]].free_port() if launch["is_gang"] else 0
        if not all(client.is_ready.is_set() for client in clients.values()):
            raise faults.Interrupted
        for node in nodes:
            node.start_failures = 0
        allocation.clients = [clients[node] for node in allocation.nodes]
        return port

    def _send_waiting(self, allocation: _Allocation, launch: Launch, job_id: int, port: int = 0) -> None:
        attempt_ids = [attempt_id for attempt_id in allocation.waiting if attempt_id.job_id == job_id]
        if not attempt_ids:  # They were withdrawn meanwhile.
            return
        assignments = [allocation.waiting.pop(attempt_id)[1] for attempt_id in attempt_ids]
        allocation.sent.update(attempt_ids)
        batches = [assignments]
        if launch["is_gang"]:
            hosts = [node.address for node in allocation.nodes]
            batches = [[assignment] for assignment in gangs.introduce(launch, assignments, hosts, port)]
        if launch.get("probe"):
            host = {HOST_VARIABLE: allocation.nodes[0].address}
            batches = [[replace(assignment, identity=assignment.identity | host) for assignment in assignments]]
        for batch, bundle, client in zip(batches, allocation.bundles, allocation.clients, strict=True):
            placement = wire.Placement(reservation=allocation.group, gpus=list(bundle.gpus))
            self._send(client, launch, [_with_gpus(assignment, bundle) for assignment in batch], placement)

    def _send_to_worker(self, worker: AttemptId, launch: Launch, assignments: list[Assignment]) -> None:
        if (allocation := self._by_attempt.get(worker)) and worker in allocation.sent:
            self._send(self.clients[worker], launch, assignments, wire.Placement(reservation="", gpus=[]))
        else:
            for assignment in assignments:
                self._listener.on_report(Unstarted(assignment.attempt_id))

    def _send(self, client: AgentClient, launch: Launch, batch: list[Assignment], placement: wire.Placement) -> None:
        if is_output_dir_shared(launch):  # Made here, so that a node which lacks it will not find it, and says so.
            with suppress(OSError):
                make_directory(launch["output_dir"], launch["umask"])
        if launch.get("os_user"):
            take_logs_back(job_directory(self._listener.logs, batch[0].attempt_id.job_id))
        start = start_message(launch, batch, self._listener.log_limits)
        assign = wire.Assign(type="assign", start=start, room=placement, workdir_copy=None, ids_with_input_path=[])
        attempt_ids = [assignment.attempt_id for assignment in batch]
        client.assign(assign, attempt_ids)
        self.clients.update(dict.fromkeys(attempt_ids, client))

    def _report_placed(self, attempt_id: AttemptId, bundle: Bundle) -> None:
        self._cluster.add_gpus(bundle.node, bundle.gpus)
        self._listener.on_report(Placed(attempt_id, bundle.node.name, bundle.gpus))

    def _reject(self, allocation: _Allocation, attempt_ids: list[AttemptId], failure: Failure | None) -> None:
        """Ends attempts that were not sent. Without a failure they go back to the queue, and spend no retry."""
        for attempt_id in attempt_ids:
            del allocation.waiting[attempt_id], self._by_attempt[attempt_id]
            self._listener.on_report(
                Ended(attempt_id, time.time(), failure=failure) if failure else Unstarted(attempt_id)
            )
        self._release_if_unused(allocation)

    def _release_if_unused(self, allocation: _Allocation) -> None:
        if allocation.waiting or allocation.sent:
            return
        if self._by_key.get(allocation.key) is allocation:
            del self._by_key[allocation.key]
        if allocation.group and not allocation.is_preparing:  # Otherwise `_prepare` comes here again when it ends.
            self._groups.release(allocation.group)


def _with_gpus(assignment: Assignment, bundle: Bundle) -> Assignment:
    if not bundle.node.gpu_count:
        return assignment
    return replace(assignment, identity=assignment.identity | {GPUS_VARIABLE: ",".join(bundle.gpus)})
