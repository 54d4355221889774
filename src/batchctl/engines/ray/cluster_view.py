"""Reads the state of Ray's nodes, and translates it into `core`'s terms."""

import asyncio
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import ray
from ray._private.state import state as global_state
from ray._raylet import GcsClient
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply, NodeStatus

from batchctl.core.model.cluster import NOTHING, Capacity, Drain, Gpu, Node
from batchctl.spec import gpu_types
from batchctl.spec.spec import MILLI, Shape

_TIMEOUT = 10
_GPU_MODEL = "ray.io/accelerator-type"  # a label that Ray gives a node by itself
_DEAD_SHOWN_FOR = 3600.0
# Work is stopped this long before Ray's own deadline, when the node goes, so that it can save its state.
_DRAIN_MARGIN = 10.0
_MOST_MEMORY = 2**49  # Ray counts ten-thousandths in 64 bits.


@dataclass(eq=False, slots=True)
class RayNode:
    """One of Ray's nodes."""

    id: str
    name: str
    address: str
    gpu_count: int = 0
    known_gpus: set[str] = field(default_factory=set)  # Ray gives only their number, until it assigns one.
    drain: Drain | None = None
    died_at: float | None = None
    start_failures: int = 0  # how often in a row a process of ours has died there before a slot was ready
    last_start_failure: float = 0.0  # on the monotonic clock

    @property
    def gpus(self) -> tuple[str, ...]:
        guesses = (gpu for gpu in map(str, range(self.gpu_count)) if gpu not in self.known_gpus)
        return tuple(sorted([*self.known_gpus, *guesses][: self.gpu_count], key=lambda gpu: (len(gpu), gpu)))


class ClusterView:
    def __init__(self, address: str, on_change: Callable[[], None]) -> None:
        self.by_id: dict[str, RayNode] = {}
        self.by_name: dict[str, RayNode] = {}
        self.autoscaling: Any = None  # None if no autoscaler reports to Ray
        self._on_change = on_change
        self._gcs = GcsClient(address)
        self._states: dict[str, Any] = {}  # by node id
        self._lock = asyncio.Lock()

    @property
    def living(self) -> list[RayNode]:
        return [node for node in self.by_id.values() if node.died_at is None]

    async def refresh(self) -> None:
        async with self._lock:
            reply = GetClusterStatusReply.FromString(await asyncio.to_thread(self._gcs.get_cluster_status, _TIMEOUT))
            states = {state.node_id.hex(): state for state in reply.cluster_resource_state.node_states}
            if states.keys() - self.by_id.keys():
                self._add(await asyncio.to_thread(ray.nodes))
            is_any_draining = any(state.status == NodeStatus.DRAINING for state in states.values())
            deadlines = await asyncio.to_thread(global_state.get_draining_nodes) if is_any_draining else {}
            for node in self.living:
                if node.id in states and states[node.id].status == NodeStatus.DEAD:
                    node.died_at = time.time()
                elif node.id in deadlines:
                    node.drain = Drain(deadlines[node.id] / 1000 - _DRAIN_MARGIN if deadlines[node.id] else None)
            self._states = {  # Ray forgets what a dead node had.
                node_id: self._states.get(node_id, state) if self.by_id[node_id].died_at else state
                for node_id, state in states.items()
                if node_id in self.by_id
            }
            self.autoscaling = reply.autoscaling_state if reply.HasField("autoscaling_state") else None
        self._on_change()

    def add_gpus(self, node: RayNode, gpus: Collection[str]) -> None:
        if not node.known_gpus.issuperset(gpus):
            node.known_gpus.update(gpus)
            self._on_change()

    def nodes(self, our_groups: Collection[str]) -> dict[str, Node]:
        """The nodes by name. Capacity that is in use outside `our_groups` counts as taken by other work."""
        found = {}
        for node_id, state in self._states.items():
            node, total = self.by_id[node_id], _shape_of(state.total_resources)
            capacity = Capacity(total.cpu_milli, total.memory, node.gpus)
            if node.died_at is None:
                labels = dict(state.labels)
                gpus = dict.fromkeys(node.gpus, Gpu(labels[_GPU_MODEL])) if _GPU_MODEL in labels else {}
                found[node.name] = Node(capacity, labels, _taken(state, our_groups), node.drain, gpus=gpus)
            elif time.time() - node.died_at < _DEAD_SHOWN_FOR:
                found[node.name] = Node(capacity, dict(state.labels), NOTHING, node.drain, is_dead=True)
        return found

    def _add(self, entries: list[dict[str, Any]]) -> None:
        for entry in entries:
            if (node_id := entry["NodeID"]) not in self.by_id:
                name = f"{entry['NodeManagerHostname']}-{node_id[-6:]}"  # A machine can join more than once.
                node = RayNode(node_id, name, entry["NodeManagerAddress"], int(entry["Resources"].get("GPU", 0)))
                self.by_id[node_id] = self.by_name[name] = node


def bundle_of(shape: Shape) -> dict[str, float]:
    amounts = {
        "CPU": shape.cpu_milli / MILLI,
        "memory": min(shape.memory, _MOST_MEMORY),
        "GPU": shape.gpu_milli / MILLI,
    }
    return {name: amount for name, amount in amounts.items() if amount}


def selector_of(shape: Shape) -> dict[str, str]:
    selector = {rule.key: f"{'!' if rule.is_negated else ''}in({','.join(rule.values)})" for rule in shape.require}
    if shape.gpu_type:
        models = ("-".join(gpu_types.words_of(name)).upper() for name in shape.gpu_type.split(","))
        selector[_GPU_MODEL] = f"in({','.join(models)})"
    return selector


def _shape_of(amounts: Any) -> Shape:
    cpus, memory, gpus = (max(amounts.get(name, 0), 0) for name in ("CPU", "memory", "GPU"))
    return Shape(round(cpus * MILLI), round(memory), round(gpus * MILLI))


def _taken(state: Any, our_groups: Collection[str]) -> Shape:
    """A group shows among a node's totals as `CPU_group_ID`, so one reply shows consistently who holds what."""
    taken = {name: amount - state.available_resources.get(name, 0) for name, amount in state.total_resources.items()}
    for name, amount in state.total_resources.items():
        resource, _, group = name.partition("_group_")
        if group in our_groups and resource in taken:
            taken[resource] -= amount
    return _shape_of(taken)
