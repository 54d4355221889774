"""Free capacity, on each node and of each named resource, and where in it a job's slots fit."""

import heapq
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import IntEnum, auto
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from batchctl.core.model.cluster import Gpu, Node
from batchctl.core.state.live import LiveSlot
from batchctl.spec import gpu_types
from batchctl.spec.spec import MILLI, Placement, Policy, Shape


class NodeResource(IntEnum):  # It hashes much faster than a plain Enum.
    CPUS = auto()
    MEMORY = auto()
    GPUS = auto()


CPUS, MEMORY, GPUS = NodeResource
Resource = NodeResource | str  # A string is a named resource, which all nodes share.
Amounts = dict[Resource, int]
_UNKNOWN_GPU = Gpu()


@lru_cache(maxsize=1024)
def amounts(shape: Shape) -> Mapping[Resource, int]:
    """How much of each resource the shape needs. Those that it does not need are left out."""
    needed: Amounts = {CPUS: shape.cpu_milli, MEMORY: shape.memory, GPUS: shape.gpu_milli}
    needed.update(shape.named)
    return {resource: amount for resource, amount in needed.items() if amount}


class Place(NamedTuple):
    """Where a slot goes."""

    node: str
    gpus: tuple[str, ...]


class NodeFree(Struct, frozen=True):
    """What is free on one node. It is replaced and never changed, so copies of a `FreeCapacity` share it.

    An amount can be negative, as after a restart with less than the running tasks hold.
    """

    cpu_milli: int
    memory: int
    gpu_milli: dict[str, int]
    labels: dict[str, str]
    gpus: dict[str, Gpu]  # Their `free_memory` is what no slot has asked for.
    is_draining: bool = False
    offered_cpu_milli: int = 0

    @classmethod
    def when_idle(cls, node: Node, is_draining: bool = False) -> "NodeFree":
        """What would be free if nobody used the node."""
        return cls(
            cpu_milli=node.capacity.cpu_milli,
            memory=node.capacity.memory,
            gpu_milli=dict.fromkeys(node.capacity.gpus, MILLI),
            labels=node.labels,
            gpus={gpu_id: Gpu(gpu.model, gpu.memory, free_memory=gpu.memory) for gpu_id, gpu in node.gpus.items()},
            is_draining=is_draining,
            offered_cpu_milli=node.capacity.cpu_milli,
        )

    @classmethod
    def without_tasks(cls, node: Node, is_draining: bool) -> "NodeFree":
        """What would be free if our own tasks had ended. A stale GPU counts as free, so that a job can reserve it."""
        idle = cls.when_idle(node, is_draining)
        gpus = dict(idle.gpus)
        for gpu_id, gpu in node.gpus.items():
            if not gpu.is_stale:
                gpus[gpu_id] = replace(gpu, free_memory=gpu.free_memory + gpu.task_memory)
        return replace(idle, gpus=gpus).less(node.taken)

    def at_most_as_measured(self, node: Node) -> "NodeFree":
        """Takes the driver's figures for a stale GPU, and for a shared one whose tasks hold more than they asked."""
        gpus = dict(self.gpus)
        for gpu_id, gpu in node.gpus.items():
            if gpu.is_stale or (0 < self.gpu_milli[gpu_id] < MILLI and gpu.free_memory < gpus[gpu_id].free_memory):
                gpus[gpu_id] = gpu
        return replace(self, gpus=gpus)

    def less(self, shape: Shape, gpus: tuple[str, ...] = (), times: int = 1) -> "NodeFree":
        """What is left once the shape is taken, with its part of each of `gpus`. With `times=-1` it is given back."""
        gpu_milli, details = self.gpu_milli, self.gpus
        if gpus:
            part = times * min(shape.gpu_milli, MILLI)
            gpu_milli = gpu_milli | {gpu: gpu_milli[gpu] - part for gpu in gpus if gpu in gpu_milli}
        if gpus and shape.gpu_memory:
            details = dict(details)
            for gpu in details.keys() & gpus:
                details[gpu] = replace(details[gpu], free_memory=details[gpu].free_memory - times * shape.gpu_memory)
        cpu_milli = self.cpu_milli - times * shape.cpu_milli
        memory = self.memory - times * shape.memory
        return NodeFree(cpu_milli, memory, gpu_milli, self.labels, details, self.is_draining, self.offered_cpu_milli)

    def usable_gpu_milli(self, shape: Shape) -> int:
        """The free GPUs that tasks of this shape could use, without the remainders that are too small for one."""
        tasks = sum(self._tasks_fitting_on(gpu, shape) for gpu, free in self.gpu_milli.items() if free > 0)
        return tasks * min(shape.gpu_milli, MILLI)

    def gpus_for(self, shape: Shape) -> tuple[str, ...]:
        """Chooses the GPUs for one slot, or none if too few are free. A fraction goes to the fullest GPU that fits."""
        if not shape.gpu_milli:
            return ()
        free, wanted = self.gpu_milli, max(shape.gpu_milli // MILLI, 1)
        fitting = sorted((gpu for gpu in free if self._tasks_fitting_on(gpu, shape)), key=free.__getitem__)
        return tuple(fitting[:wanted]) if len(fitting) >= wanted else ()

    def is_of_type(self, gpu_id: str, shape: Shape) -> bool:
        return gpu_types.matches(shape.gpu_type, self.gpus.get(gpu_id, _UNKNOWN_GPU).model)

    def _tasks_fitting_on(self, gpu_id: str, shape: Shape) -> int:
        """How many more tasks of this shape could use the GPU."""
        gpu = self.gpus.get(gpu_id, _UNKNOWN_GPU)
        count = self.gpu_milli[gpu_id] // min(shape.gpu_milli, MILLI)
        if count <= 0 or gpu.outside or gpu.is_stale or (shape.gpu_type and not self.is_of_type(gpu_id, shape)):
            return 0
        if shape.gpu_memory:
            return min(count, max(gpu.free_memory, 0) // shape.gpu_memory)
        return count

    def slots_fitting(self, shape: Shape) -> int:
        """How many slots of the shape fit at once."""
        if not self.fits(shape):
            return 0
        count = self.cpu_milli // shape.cpu_milli
        if shape.memory:
            count = min(count, self.memory // shape.memory)
        if shape.gpu_milli:
            count = min(count, self.usable_gpu_milli(shape) // shape.gpu_milli)
        return count

    def fits(self, shape: Shape) -> bool:
        return (
            shape.cpu_milli <= self.cpu_milli
            and shape.memory <= max(self.memory, 0)
            and (not shape.gpu_milli or shape.gpu_milli <= self.usable_gpu_milli(shape))
            and shape.accepts(self.labels)
            and (not shape.whole_node or shape.cpu_milli == self.offered_cpu_milli)
        )

    def shortfall(self, shape: Shape, slots: int = 1) -> Amounts:
        """How much more would have to be free for that many slots."""
        missing: Amounts = {}
        if shape.gpu_milli:
            missing[GPUS] = slots * shape.gpu_milli - self.usable_gpu_milli(shape)
        if shape.memory:
            missing[MEMORY] = slots * shape.memory - self.memory
        missing[CPUS] = slots * shape.cpu_milli - self.cpu_milli
        return {resource: amount for resource, amount in missing.items() if amount > 0}


class FreeCapacity:
    """What is free on each node, and of each named resource."""

    def __init__(self, named: Mapping[str, int]) -> None:
        self.nodes: dict[str, NodeFree] = {}
        self.named = dict(named)
        # The nodes that take work and have some CPU left. No other is looked at, so a busy cluster costs little.
        self.open: dict[str, None] = {}
        self._open_with_gpus: dict[str, None] = {}

    def copy(self, only: Iterable[str] | None = None) -> "FreeCapacity":
        """With `only`, the copy has just those nodes, and tries them in that order."""
        other = FreeCapacity(self.named)
        if only is None:
            other.nodes = self.nodes.copy()
            other.open = self.open.copy()
            other._open_with_gpus = self._open_with_gpus.copy()
        else:
            for node in only:
                other.put(node, self.nodes[node])
        return other

    def put(self, node: str, free: NodeFree) -> None:
        self.nodes[node] = free
        if is_open := free.cpu_milli > 0 and not free.is_draining:
            self.open[node] = None
        else:
            self.open.pop(node, None)
        if is_open and any(free.gpu_milli.values()):
            self._open_with_gpus[node] = None
        else:
            self._open_with_gpus.pop(node, None)

    def remove(self, node: str) -> None:
        for nodes in (self.nodes, self.open, self._open_with_gpus):
            nodes.pop(node, None)

    def open_to(self, shape: Shape) -> Collection[str]:
        """The nodes that are worth trying for the shape."""
        return self._open_with_gpus if shape.gpu_milli else self.open

    def amount(self, node: str, resource: Resource) -> int:
        if isinstance(resource, str):
            return max(self.named.get(resource, 0), 0)
        free = self.nodes[node]
        if resource is GPUS:
            return sum(milli for milli in free.gpu_milli.values() if milli > 0)
        return max(free.cpu_milli if resource is CPUS else free.memory, 0)

    def named_shortfall(self, shape: Shape, slots: int = 1) -> Amounts:
        missing = ((name, slots * each - self.named.get(name, 0)) for name, each in shape.named)
        return {name: amount for name, amount in missing if amount > 0}

    def lacking(self, node: str, shape: Shape) -> list[Resource]:
        return [*self.named_shortfall(shape), *self.nodes[node].shortfall(shape)]

    def fits(self, node: str, shape: Shape) -> bool:
        return self.nodes[node].fits(shape) and not (shape.named and self.named_shortfall(shape))

    def holds(self, shape: Shape, slots: int, max_per_node: int | None = None) -> bool:
        """Whether that many slots fit at once."""
        if shape.named and self.named_shortfall(shape, slots):
            return False
        for node in self.open_to(shape):
            if fitting := self.nodes[node].slots_fitting(shape):
                slots -= min(fitting, max_per_node or fitting)
                if slots <= 0:
                    return True
        return False

    def take(self, node: str, gpus: tuple[str, ...], shape: Shape, times: int = 1) -> None:
        for name, amount in shape.named:
            self.named[name] = self.named.get(name, 0) - times * amount
        # A slot's node may be gone, as after a restart.
        if free := self.nodes.get(node):
            self.put(node, free.less(shape, gpus, times))

    def take_place(self, node: str, shape: Shape) -> Place:
        """Chooses GPUs for one slot on the node, and takes the slot's capacity."""
        gpus = self.nodes[node].gpus_for(shape)
        self.take(node, gpus, shape)
        return Place(node, gpus)

    def occupy(self, slots: Iterable[LiveSlot]) -> None:
        for slot in slots:
            self.take(slot.record.node, slot.record.gpus, slot.shape)

    def release(self, slots: Iterable[LiveSlot]) -> None:
        for slot in slots:
            self.take(slot.record.node, slot.record.gpus, slot.shape, times=-1)

    def withhold(self, node: str, withheld: Amounts, shape: Shape) -> None:
        """Sets these amounts aside for a job of this shape. If too few GPUs are free, all of its type are set aside."""
        for resource, amount in withheld.items():
            if isinstance(resource, str):
                self.named[resource] = self.named.get(resource, 0) - amount
        free = self.nodes[node].less(Shape(withheld.get(CPUS, 0), withheld.get(MEMORY, 0)))
        if GPUS in withheld:
            one_gpu = replace(shape, cpu_milli=0, memory=0, gpu_milli=min(shape.gpu_milli, MILLI))
            for _ in range(0, withheld[GPUS], one_gpu.gpu_milli):
                gpus = free.gpus_for(one_gpu)
                if not gpus:
                    suitable = [gpu for gpu in free.gpu_milli if free.is_of_type(gpu, shape)]
                    free = replace(free, gpu_milli=free.gpu_milli | dict.fromkeys(suitable, 0))
                    break
                free = free.less(one_gpu, gpus)
        self.put(node, free)


def take_places(capacity: FreeCapacity, policy: Policy, slots_on: Mapping[str, int]) -> Iterator[Place]:
    """Yields places by the job's placement rule, and takes the capacity of each. Others may take capacity in between.

    `slots_on` counts the slots that the job has on each node so far.
    """
    shape, max_per_node = policy.shape, policy.max_per_node
    held = Counter(slots_on)

    def fits(node: str) -> bool:
        return capacity.fits(node, shape) and not (max_per_node and held[node] >= max_per_node)

    nodes = list(capacity.open_to(shape))
    if policy.placement is Placement.SPREAD:
        emptiest = sorted((held[node], -capacity.nodes[node].cpu_milli, node) for node in nodes)
        while emptiest:
            _, _, node = heapq.heappop(emptiest)
            if fits(node):
                held[node] += 1
                yield capacity.take_place(node, shape)
                heapq.heappush(emptiest, (held[node], -capacity.nodes[node].cpu_milli, node))
        return

    if policy.placement is Placement.PACK:
        nodes.sort(key=lambda node: (-held[node], -capacity.nodes[node].cpu_milli))
    for node in nodes:
        while fits(node):
            held[node] += 1
            yield capacity.take_place(node, shape)


def gang_places(capacity: FreeCapacity, policy: Policy) -> list[Place]:
    """The places of as many of a gang's tasks as would fit. It takes no capacity."""
    return list(islice(take_places(capacity.copy(), policy, {}), policy.task_count))
