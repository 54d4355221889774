"""What is free, on each node and of each named resource, and whether a shape fits in it."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Self

from msgspec import Struct

from batchctl.core.spec import MILLI, Shape


class Part(Enum):
    CPUS = auto()
    MEMORY = auto()
    GPUS = auto()


Resource = Part | str  # A string names a resource that all nodes share.


class Capacity(Struct, frozen=True):
    """What one node offers."""

    cpu_milli: int
    memory: int = 0
    gpus: tuple[str, ...] = ()

    @property
    def shape(self) -> Shape:
        return Shape(self.cpu_milli, self.memory, len(self.gpus) * MILLI)


class NodeRoom(Struct):
    """An amount can be negative, as after a restart with less than running tasks hold."""

    cpu_milli: int
    memory: int
    gpu_milli: dict[str, int]


def amounts(shape: Shape) -> dict[Resource, int]:
    """Of each resource that the shape needs at all."""
    parts: dict[Resource, int] = {Part.CPUS: shape.cpu_milli, Part.MEMORY: shape.memory, Part.GPUS: shape.gpu_milli}
    parts.update(shape.named)
    return {resource: amount for resource, amount in parts.items() if amount}


class Room(Struct):
    nodes: dict[str, NodeRoom]
    named: dict[str, int]

    @classmethod
    def empty(cls, nodes: Mapping[str, Capacity], totals: Mapping[str, int]) -> Self:
        """With nothing taken."""
        rooms = {name: NodeRoom(n.cpu_milli, n.memory, dict.fromkeys(n.gpus, MILLI)) for name, n in nodes.items()}
        return cls(rooms, dict(totals))

    def copy(self) -> "Room":
        rooms = {name: NodeRoom(n.cpu_milli, n.memory, dict(n.gpu_milli)) for name, n in self.nodes.items()}
        return Room(rooms, dict(self.named))

    @property
    def is_full(self) -> bool:
        return all(node.cpu_milli <= 0 for node in self.nodes.values())

    def node_for(self, shape: Shape) -> str | None:
        return next((node for node in self.nodes if not self.lacking(node, shape)), None)

    def lacking(self, node: str, shape: Shape) -> list[Resource]:
        free = self.nodes[node]
        lacking: list[Resource] = [name for name, amount in shape.named if amount > self.named.get(name, 0)]
        if shape.gpu_milli and not self.gpus_for(node, shape):
            lacking.append(Part.GPUS)
        if shape.memory and shape.memory > free.memory:
            lacking.append(Part.MEMORY)
        if shape.cpu_milli > free.cpu_milli:
            lacking.append(Part.CPUS)
        return lacking

    def gpus_for(self, node: str, shape: Shape) -> tuple[str, ...]:
        """None, unless there are enough. A fraction goes where it fits best, which leaves whole GPUs whole."""
        if not shape.gpu_milli:
            return ()
        free, wanted = self.nodes[node].gpu_milli, max(shape.gpu_milli // MILLI, 1)
        fitting = sorted((gpu for gpu in free if free[gpu] >= min(shape.gpu_milli, MILLI)), key=free.__getitem__)
        return tuple(fitting[:wanted]) if len(fitting) >= wanted else ()

    def take(self, node: str, gpus: tuple[str, ...], shape: Shape, times: int = 1) -> None:
        """What a slot from before a restart holds may no longer be there, and then does not count."""
        for name, amount in shape.named:
            self.named[name] = self.named.get(name, 0) - times * amount
        if free := self.nodes.get(node):
            free.cpu_milli -= times * shape.cpu_milli
            free.memory -= times * shape.memory
            for gpu in free.gpu_milli.keys() & gpus:
                free.gpu_milli[gpu] -= times * min(shape.gpu_milli, MILLI)
