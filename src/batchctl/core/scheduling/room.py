"""What is free, on each node and of each named resource, and whether a shape fits in it."""

from collections.abc import Iterable, Mapping
from enum import Enum, auto

from msgspec import Struct

from batchctl.core.cluster import Node
from batchctl.core.specs.spec import MILLI, Shape


class Part(Enum):
    CPUS = auto()
    MEMORY = auto()
    GPUS = auto()


Resource = Part | str  # A string names a resource that all nodes share.


class NodeRoom(Struct, frozen=True):
    """It is replaced and never changed, so copies of a room share it.

    An amount can be negative, as after a restart with less than running tasks hold.
    """

    cpu_milli: int
    memory: int
    gpu_milli: dict[str, int]
    labels: dict[str, str]
    is_closed: bool = False

    @classmethod
    def of_idle(cls, node: Node, is_closed: bool = False) -> "NodeRoom":
        offer = node.capacity
        return cls(offer.cpu_milli, offer.memory, dict.fromkeys(offer.gpus, MILLI), node.labels, is_closed)

    def less(self, shape: Shape, gpus: tuple[str, ...] = (), times: int = 1) -> "NodeRoom":
        """`gpus` says of which the shape takes its part."""
        part, left = times * min(shape.gpu_milli, MILLI), self.gpu_milli
        if gpus:
            left = left | {gpu: left[gpu] - part for gpu in gpus if gpu in left}
        cpu_milli, memory = self.cpu_milli - times * shape.cpu_milli, self.memory - times * shape.memory
        return NodeRoom(cpu_milli, memory, left, self.labels, self.is_closed)


def amounts(shape: Shape) -> dict[Resource, int]:
    """Of each resource that the shape needs at all."""
    parts: dict[Resource, int] = {Part.CPUS: shape.cpu_milli, Part.MEMORY: shape.memory, Part.GPUS: shape.gpu_milli}
    parts.update(shape.named)
    return {resource: amount for resource, amount in parts.items() if amount}


class Room:
    def __init__(self, named: Mapping[str, int]) -> None:
        self.nodes: dict[str, NodeRoom] = {}
        self.named = dict(named)
        # Those that take work and have some CPU left. No other is looked at for a slot, so a busy cluster costs little.
        self.open: dict[str, None] = {}

    def copy(self, nodes: Iterable[str] | None = None) -> "Room":
        """If `nodes` are given, no others are open in it, and those in their order."""
        room = Room(self.named)
        room.nodes = self.nodes.copy()
        room.open = self.open.copy() if nodes is None else {name: None for name in nodes if name in self.open}
        return room

    def put(self, name: str, free: NodeRoom) -> None:
        self.nodes[name] = free
        if free.cpu_milli > 0 and not free.is_closed:
            self.open[name] = None
        else:
            self.open.pop(name, None)

    def remove(self, name: str) -> None:
        self.nodes.pop(name, None)
        self.open.pop(name, None)

    def fits(self, node: str, shape: Shape) -> bool:
        return not self.lacking(node, shape) and shape.accepts(self.nodes[node].labels)

    def lacking(self, node: str, shape: Shape) -> list[Resource]:
        free = self.nodes[node]
        lacking: list[Resource] = []
        if shape.named:
            lacking += [name for name, amount in shape.named if amount > self.named.get(name, 0)]
        if shape.gpu_milli and not self.gpus_for(node, shape):
            lacking.append(Part.GPUS)
        if shape.memory and shape.memory > free.memory:
            lacking.append(Part.MEMORY)
        if shape.cpu_milli > free.cpu_milli:
            lacking.append(Part.CPUS)
        return lacking

    def gpus_for(self, node: str, shape: Shape) -> tuple[str, ...]:
        """None, unless there are enough. A fraction goes where it fits best, which leaves whole GPUs whole."""
        free = self.nodes[node].gpu_milli
        if not (shape.gpu_milli and any(free.values())):
            return ()
        wanted = max(shape.gpu_milli // MILLI, 1)
        fitting = sorted((gpu for gpu in free if free[gpu] >= min(shape.gpu_milli, MILLI)), key=free.__getitem__)
        return tuple(fitting[:wanted]) if len(fitting) >= wanted else ()

    def take(self, node: str, gpus: tuple[str, ...], shape: Shape, times: int = 1) -> None:
        for name, amount in shape.named:
            self.named[name] = self.named.get(name, 0) - times * amount
        # What a slot holds may no longer be there, as after a restart, and then does not count.
        if free := self.nodes.get(node):
            self.put(node, free.less(shape, gpus, times))
