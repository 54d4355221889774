"""Reserves the capacity of slots in Ray, as placement groups, and keeps idle ones briefly for the next task."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from batchctl.engines.ray import faults
from batchctl.engines.ray.cluster_view import ClusterView, RayNode, bundle_of, selector_of
from batchctl.spec.spec import MILLI, Shape

NODE_ID = "ray.io/node-id"
InBackground = Callable[[Any], asyncio.Task[Any]]  # runs a coroutine in the background
_Result = TypeVar("_Result")

# How long a group is kept for the next task. Ray takes up to a second to reuse what a removed group held.
_IDLE_TIMEOUT = 2.0
_TIMEOUT = 10.0
_FREE_IDLE_AFTER = 0.1
_FIRST_DELAY, _LONGEST_DELAY = 0.002, 0.1
_REMEMBERED_FOR = 30.0  # A group that was removed can still show in Ray's figures.


class NoCapacity(Exception):
    """Other work on Ray has taken the capacity, or the node has gone."""


class Bundle(NamedTuple):
    """Where Ray has put one slot of a group."""

    node: RayNode
    gpus: tuple[str, ...]


@dataclass(eq=False, slots=True)
class Group:
    name: str
    handle: PlacementGroup
    reusable_for: Shape | None = None
    bundles: list[Bundle] = field(default_factory=list)
    idle_since: float = 0


class Groups:
    """The home's placement groups. They are named and detached, so they outlive the driver."""

    def __init__(self, prefix: str, cluster: ClusterView, in_background: InBackground) -> None:
        self._in_background = in_background
        self._prefix = prefix
        self._cluster = cluster
        self._all: dict[str, Group] = {}
        self._recovered: set[str] = set()
        self._idle: dict[str, list[Group]] = defaultdict(list)  # by node id
        self._removed: dict[str, float] = {}  # by group id, when it was removed
        self._calls: set[asyncio.Future[Any]] = set()  # that make or remove a group
        self._is_closed = False

    @property
    def group_ids(self) -> set[str]:
        return {*self._removed, *(group.handle.id.hex() for group in self._all.values())}

    async def recover(self) -> None:
        for group_id, entry in (await asyncio.to_thread(placement_group_table)).items():
            if (name := entry["name"]).startswith(self._prefix) and entry["state"] != "REMOVED":
                self._all[name] = Group(name, PlacementGroup(ray.PlacementGroupID(bytes.fromhex(group_id))))
        self._recovered = set(self._all)

    def remove_unused(self, keep: Collection[str]) -> None:
        """Removes the groups of earlier drivers, except those in `keep`, which attempts still use."""
        for name in self._recovered.difference(keep):
            self.release(name)
        self._recovered.clear()

    async def reserve(self, shape: Shape, nodes: Sequence[RayNode], is_pinned: bool) -> Group:
        """Reserves one slot for each of `nodes`, which the scheduler has chosen. Raises NoCapacity or NodeFault."""
        if self._is_closed:
            raise NoCapacity
        kind = Shape(shape.cpu_milli, shape.memory, shape.gpu_milli) if len(nodes) == 1 else None
        idle = self._idle.get(nodes[0].id, [])
        if found := next((group for group in reversed(idle) if group.reusable_for == kind), None):
            idle.remove(found)
            return found

        # A group that could go anywhere, and waits for what our idle groups hold, would make the autoscaler add a node.
        is_pinned = is_pinned or any(self._idle.get(node.id) for node in nodes)
        selectors = [{NODE_ID: node.id} if is_pinned else selector_of(shape) for node in nodes]
        group = await self._call(self._create([bundle_of(shape)] * len(nodes), selectors))
        try:
            placed = await self._placement_of(group.handle, nodes)
            group.bundles = await asyncio.gather(
                *(_locate(group.handle, n, node, shape) for n, node in enumerate(placed))
            )
        except BaseException:
            self._remove(group)
            raise
        group.reusable_for = kind
        return group

    def release(self, name: str) -> None:
        if group := self._all.get(name):
            if group.reusable_for:
                group.idle_since = time.monotonic()
                self._idle[group.bundles[0].node.id].append(group)
            else:
                self._remove(group)

    def remove_idle(self) -> None:
        now = time.monotonic()
        for node_id in list(self._idle):
            node = self._cluster.by_id[node_id]
            self._remove_idle_on(node_id, idle_before=now if node.drain or node.died_at else now - _IDLE_TIMEOUT)
        self._removed = {group: when for group, when in self._removed.items() if now - when < _REMEMBERED_FOR}

    async def close(self, keep: Collection[str]) -> None:
        self._is_closed = True
        await asyncio.gather(*self._calls, return_exceptions=True)
        for name in self._all.keys() - self._recovered.union(keep):
            self._remove(self._all[name])
        await asyncio.gather(*self._calls, return_exceptions=True)

    async def _create(self, bundles: list[dict[str, float]], selectors: list[dict[str, str]]) -> Group:
        name = f"{self._prefix}{secrets.token_hex(8)}"
        handle = await asyncio.to_thread(
            placement_group, bundles, name=name, lifetime="detached", bundle_label_selector=selectors
        )
        self._all[name] = Group(name, handle)
        return self._all[name]

    async def _placement_of(self, group: PlacementGroup, expected: Sequence[RayNode]) -> list[RayNode]:
        start, delay = time.monotonic(), _FIRST_DELAY
        while (entry := await asyncio.to_thread(placement_group_table, group))["state"] != "CREATED":
            waited = time.monotonic() - start
            if waited > _TIMEOUT or any(node.died_at or node.drain for node in expected):
                raise NoCapacity
            if waited > _FREE_IDLE_AFTER:
                for node in expected:
                    self._remove_idle_on(node.id, idle_before=time.monotonic())
            await asyncio.sleep(delay)
            delay = min(2 * delay, _LONGEST_DELAY)
        node_ids = [node_id for _, node_id in sorted(entry["bundles_to_node_id"].items())]
        if set(node_ids) - self._cluster.by_id.keys():
            await self._cluster.refresh()
        return [self._cluster.by_id[node_id] for node_id in node_ids]

    def _remove_idle_on(self, node_id: str, idle_before: float) -> None:
        for group in self._idle.pop(node_id, []):
            if group.idle_since <= idle_before:
                self._remove(group)
            else:
                self._idle[node_id].append(group)

    def _remove(self, group: Group) -> None:
        if self._all.pop(group.name, None):
            self._removed[group.handle.id.hex()] = time.monotonic()
            self._call(asyncio.to_thread(remove_placement_group, group.handle))

    def _call(self, work: Coroutine[Any, Any, _Result]) -> asyncio.Task[_Result]:
        call = self._in_background(work)
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        return call


async def _locate(group: PlacementGroup, bundle: int, node: RayNode, shape: Shape) -> Bundle:
    """Ray says which GPUs a bundle has only to a task that runs in it."""
    if not shape.gpu_milli:
        return Bundle(node, ())
    strategy = PlacementGroupSchedulingStrategy(group, bundle)
    task = _gpu_ids.options(num_gpus=shape.gpu_milli / MILLI, scheduling_strategy=strategy)
    answer, asked_at = asyncio.ensure_future(task.remote()), time.monotonic()
    while node.died_at is None:
        await asyncio.wait([answer], timeout=_LONGEST_DELAY)
        if answer.done():
            try:
                return Bundle(node, tuple(map(str, answer.result())))
            except RayError as error:
                raise faults.StartFailure(node, error) from error
        if time.monotonic() - asked_at >= faults.START_TIMEOUT:
            raise faults.NoAnswer(node)
    raise NoCapacity


# Its worker may be used again, as it never touches a GPU.
_gpu_ids: Any = ray.remote(num_cpus=0, max_calls=0, max_retries=0)(lambda: ray.get_gpu_ids())  # noqa: PLW0108
