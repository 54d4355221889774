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
    """Leaves out the resources that the shape does not need."""
    needed: Amounts = {CPUS: shape.cpu_milli, MEMORY: shape.memory, GPUS: shape.gpu_milli}
    needed.update(shape.named)
    return {resource: amount for resource, amount in needed.items() if amount}


class Place(NamedTuple):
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
    def of_idle(cls, node: Node, is_draining: bool = False) -> "NodeFree":
        """As the node would be if nobody used it."""
        gpus = {gpu_id: Gpu(gpu.model, gpu.memory, gpu.memory) for gpu_id, gpu in node.gpus.items()}
        offer = node.capacity
        return cls(
            offer.cpu_milli,
            offer.memory,
            dict.fromkeys(offer.gpus, MILLI),
            node.labels,
            gpus,
            is_draining,
            offer.cpu_milli,
        )

    @classmethod
    def without_tasks(cls, node: Node, is_draining: bool) -> "NodeFree":
        """As the node would be if our own tasks had ended. A stale GPU counts as free, so a job can reserve."""
        idle = cls.of_idle(node, is_draining)
        sampled = {one: gpu for one, gpu in node.gpus.items() if not gpu.is_stale}
        gpus = {one: replace(gpu, free_memory=gpu.free_memory + gpu.task_memory) for one, gpu in sampled.items()}
        return replace(idle, gpus=idle.gpus | gpus).less(node.taken)

    def at_most_as_measured(self, node: Node) -> "NodeFree":
        """A stale GPU is not granted, and tasks that share one may hold more of its memory than they asked for."""
        gpus = dict(self.gpus)
        for gpu_id, gpu in node.gpus.items():
            if gpu.is_stale or (0 < self.gpu_milli[gpu_id] < MILLI and gpu.free_memory < gpus[gpu_id].free_memory):
                gpus[gpu_id] = gpu
        return replace(self, gpus=gpus)

    def less(self, shape: Shape, gpus: tuple[str, ...] = (), times: int = 1) -> "NodeFree":
        """`gpus` names the GPUs of which the shape takes its part."""
        part, left, known = times * min(shape.gpu_milli, MILLI), self.gpu_milli, self.gpus
        if gpus:
            left = left | {gpu: left[gpu] - part for gpu in gpus if gpu in left}
            for gpu in known.keys() & gpus if shape.gpu_memory else ():
                known = known | {
                    gpu: replace(known[gpu], free_memory=known[gpu].free_memory - times * shape.gpu_memory)
                }
        cpu_milli, memory = self.cpu_milli - times * shape.cpu_milli, self.memory - times * shape.memory
        return NodeFree(cpu_milli, memory, left, self.labels, known, self.is_draining, self.offered_cpu_milli)

    def usable_gpu_milli(self, shape: Shape) -> int:
        """Leaves out the GPUs that do not suit the shape, and the rest of each that is too small for it."""
        return min(shape.gpu_milli, MILLI) * sum(self._tasks_fitting_on(gpu, shape) for gpu in self.gpu_milli)

    def gpus_for(self, shape: Shape) -> tuple[str, ...]:
        """Empty unless there are enough. A fraction goes where it fits best, which leaves whole GPUs whole."""
        if not shape.gpu_milli:
            return ()
        free, wanted = self.gpu_milli, max(shape.gpu_milli // MILLI, 1)
        fitting = sorted((gpu for gpu in free if self._tasks_fitting_on(gpu, shape)), key=free.__getitem__)
        return tuple(fitting[:wanted]) if len(fitting) >= wanted else ()

    def is_of_type(self, gpu_id: str, shape: Shape) -> bool:
        return gpu_types.matches(shape.gpu_type, self.gpus.get(gpu_id, _UNKNOWN_GPU).model)

    def _tasks_fitting_on(self, gpu_id: str, shape: Shape) -> int:
        """For how many tasks of this shape."""
        gpu, count = self.gpus.get(gpu_id, _UNKNOWN_GPU), self.gpu_milli[gpu_id] // min(shape.gpu_milli, MILLI)
        if count <= 0 or gpu.outside or gpu.is_stale or (shape.gpu_type and not self.is_of_type(gpu_id, shape)):
            return 0
        return min(count, max(gpu.free_memory, 0) // shape.gpu_memory) if shape.gpu_memory else count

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
            other.nodes, other.open = self.nodes.copy(), self.open.copy()
            other._open_with_gpus = self._open_with_gpus.copy()
        for node in only or ():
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
        if self.named_shortfall(shape, slots):
            return False
        for node in self.open_to(shape):
            if (free := self.nodes[node]).fits(shape):
                on_node = [slots, max_per_node or slots, free.cpu_milli // shape.cpu_milli]
                on_node += [free.memory // shape.memory] if shape.memory else []
                on_node += [free.usable_gpu_milli(shape) // shape.gpu_milli] if shape.gpu_milli else []
                if not (slots := slots - min(on_node)):
                    return True
        return False

    def take(self, node: str, gpus: tuple[str, ...], shape: Shape, times: int = 1) -> None:
        for name, amount in shape.named:
            self.named[name] = self.named.get(name, 0) - times * amount
        # A slot's node may be gone, as after a restart.
        if free := self.nodes.get(node):
            self.put(node, free.less(shape, gpus, times))

    def withhold(self, node: str, withheld: Amounts, shape: Shape) -> None:
        """Sets these amounts aside for `shape`. While it lacks GPUs, that includes the rest of each of its type."""
        for resource, amount in withheld.items():
            if isinstance(resource, str):
                self.named[resource] = self.named.get(resource, 0) - amount
        free = self.nodes[node].less(Shape(withheld.get(CPUS, 0), withheld.get(MEMORY, 0)))
        part = min(shape.gpu_milli, MILLI)
        for _ in range(0, withheld[GPUS], part) if GPUS in withheld else ():
            one_gpu = replace(shape, cpu_milli=0, memory=0, gpu_milli=part)
            if not (gpus := free.gpus_for(one_gpu)):
                suitable = [gpu for gpu in free.gpu_milli if free.is_of_type(gpu, shape)]
                free = replace(free, gpu_milli=free.gpu_milli | dict.fromkeys(suitable, 0))
                break
            free = free.less(one_gpu, gpus)
        self.put(node, free)


def places(capacity: FreeCapacity, policy: Policy, slots_on: Mapping[str, int]) -> Iterator[Place]:
    """Takes capacity for one more slot each time it is asked. Others may take capacity in between.

    `slots_on` counts the slots that the job has on each node so far.
    """
    shape, held, most = policy.shape, Counter(slots_on), policy.max_per_node

    def fits(node: str) -> bool:
        return capacity.fits(node, shape) and not (most and held[node] >= most)

    def take(node: str) -> Place:
        place = Place(node, capacity.nodes[node].gpus_for(shape))
        capacity.take(node, place.gpus, shape)
        held[node] += 1
        return place

    nodes = list(capacity.open_to(shape))
    if policy.placement is Placement.SPREAD:
        emptiest = sorted((held[node], -capacity.nodes[node].cpu_milli, node) for node in nodes)
        while emptiest:
            if fits(node := heapq.heappop(emptiest)[2]):
                yield take(node)
                heapq.heappush(emptiest, (held[node], -capacity.nodes[node].cpu_milli, node))
        return

    if policy.placement is Placement.PACK:
        nodes.sort(key=lambda node: (-held[node], -capacity.nodes[node].cpu_milli))
    for node in nodes:
        while fits(node):
            yield take(node)


def gang_places(capacity: FreeCapacity, policy: Policy) -> list[Place]:
    """For as many of a gang's tasks as would fit. It takes no capacity."""
    return list(islice(places(capacity.copy(), policy, {}), policy.task_count))
