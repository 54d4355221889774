"""Asks Ray what its cluster looks like, and says that in `core`'s terms."""

import asyncio
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import ray
from ray._private.state import state as global_state
from ray._raylet import GcsClient
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply, NodeStatus

from batchctl.core.cluster import NOTHING, Capacity, Drain, Node
from batchctl.core.specs.spec import MILLI, Shape

_PATIENCE = 10
_DEAD_SHOWN_FOR = 3600.0
# Work is stopped this long before Ray's own deadline, when the node goes, so that it can save its state.
_DRAIN_MARGIN = 10.0
_MOST_MEMORY = 2**49  # Ray counts ten-thousandths in 64 bits.


@dataclass(eq=False, slots=True)
class Site:
    """One of Ray's nodes."""

    id: str
    name: str
    address: str
    gpu_count: int = 0
    known_gpus: set[str] = field(default_factory=set)  # Ray tells only how many there are, until it hands one out.
    drain: Drain | None = None
    died_at: float | None = None

    @property
    def gpus(self) -> tuple[str, ...]:
        guesses = (gpu for gpu in map(str, range(self.gpu_count)) if gpu not in self.known_gpus)
        return tuple(sorted([*self.known_gpus, *guesses][: self.gpu_count], key=lambda gpu: (len(gpu), gpu)))


class Survey:
    def __init__(self, address: str, on_news: Callable[[], None]) -> None:
        self.by_id: dict[str, Site] = {}
        self.by_name: dict[str, Site] = {}
        self.autoscaling: Any = None  # None if no autoscaler reports to Ray
        self._on_news = on_news
        self._gcs = GcsClient(address)
        self._states: dict[str, Any] = {}  # by node id
        self._lock = asyncio.Lock()

    @property
    def living(self) -> list[Site]:
        return [site for site in self.by_id.values() if site.died_at is None]

    async def refresh(self) -> None:
        async with self._lock:
            reply = GetClusterStatusReply.FromString(await asyncio.to_thread(self._gcs.get_cluster_status, _PATIENCE))
            states = {state.node_id.hex(): state for state in reply.cluster_resource_state.node_states}
            if states.keys() - self.by_id.keys():
                self._add(await asyncio.to_thread(ray.nodes))
            is_any_draining = any(state.status == NodeStatus.DRAINING for state in states.values())
            deadlines = await asyncio.to_thread(global_state.get_draining_nodes) if is_any_draining else {}
            for site in self.living:
                if site.id in states and states[site.id].status == NodeStatus.DEAD:
                    site.died_at = time.time()
                elif site.id in deadlines:
                    site.drain = Drain(deadlines[site.id] / 1000 - _DRAIN_MARGIN if deadlines[site.id] else None)
            self._states = {  # Ray forgets what a dead node had.
                node_id: self._states.get(node_id, state) if self.by_id[node_id].died_at else state
                for node_id, state in states.items()
                if node_id in self.by_id
            }
            self.autoscaling = reply.autoscaling_state if reply.HasField("autoscaling_state") else None
        self._on_news()

    def note_gpus(self, site: Site, gpus: Collection[str]) -> None:
        if not site.known_gpus.issuperset(gpus):
            site.known_gpus.update(gpus)
            self._on_news()

    def nodes(self, our_groups: Collection[str]) -> dict[str, Node]:
        """What those placement groups hold does not count as taken."""
        found = {}
        for node_id, state in self._states.items():
            site, total = self.by_id[node_id], _shape_of(state.total_resources)
            capacity = Capacity(total.cpu_milli, total.memory, site.gpus)
            if site.died_at is None:
                found[site.name] = Node(capacity, dict(state.labels), _taken(state, our_groups), site.drain)
            elif time.time() - site.died_at < _DEAD_SHOWN_FOR:
                found[site.name] = Node(capacity, dict(state.labels), NOTHING, site.drain, is_dead=True)
        return found

    def _add(self, entries: list[dict[str, Any]]) -> None:
        for entry in entries:
            if (node_id := entry["NodeID"]) not in self.by_id:
                name = f"{entry['NodeManagerHostname']}-{node_id[-6:]}"  # One machine can have several, or come again.
                site = Site(node_id, name, entry["NodeManagerAddress"], int(entry["Resources"].get("GPU", 0)))
                self.by_id[node_id] = self.by_name[name] = site


def bundle_of(shape: Shape) -> dict[str, float]:
    amounts = {
        "CPU": shape.cpu_milli / MILLI,
        "memory": min(shape.memory, _MOST_MEMORY),
        "GPU": shape.gpu_milli / MILLI,
    }
    return {name: amount for name, amount in amounts.items() if amount}


def selector_of(shape: Shape) -> dict[str, str]:
    return {one.key: f"{'!' if one.is_negated else ''}in({','.join(one.values)})" for one in shape.require}


def _shape_of(amounts: Any) -> Shape:
    cpus, memory, gpus = (max(amounts.get(name, 0), 0) for name in ("CPU", "memory", "GPU"))
    return Shape(round(cpus * MILLI), round(memory), round(gpus * MILLI))


def _taken(state: Any, our_groups: Collection[str]) -> Shape:
    """A group shows among a node's totals as `CPU_group_ID`, so one answer says consistently who has what."""
    taken = {name: amount - state.available_resources.get(name, 0) for name, amount in state.total_resources.items()}
    for name, amount in state.total_resources.items():
        resource, _, group = name.partition("_group_")
        if group in our_groups and resource in taken:
            taken[resource] -= amount
    return _shape_of(taken)
