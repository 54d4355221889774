"""What the nodes and the named resources offer, and who holds how much of it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from batchctl.core.cluster import Node
from batchctl.core.records import Slot
from batchctl.core.scheduling.room import NodeRoom, Part, Resource, Room, amounts
from batchctl.core.specs.spec import Shape

_SHAPES_REMEMBERED = 1024


class Ledger:
    def __init__(self, totals: Mapping[str, int]) -> None:
        self.nodes: dict[str, Node] = {}  # the living
        self.totals = dict(totals)
        self.room = Room(totals)
        self.idle = Room(totals)  # as it would be with no work and no drain
        self._offered: Counter[Resource] = Counter()
        self._slots: dict[str, Counter[tuple[Shape, tuple[str, ...]]]] = defaultdict(Counter)  # by node
        self._held: dict[str, Counter[Resource]] = defaultdict(Counter)  # by user
        self._able: dict[Shape, list[str]] = {}
        self._likeliest: dict[Shape, list[str]] = {}  # A listing asks again for every job that waits.

    def set_nodes(self, nodes: Mapping[str, Node], closed: Collection[str]) -> None:
        old, self.nodes = self.nodes, {name: node for name, node in nodes.items() if not node.is_dead}
        for name in old.keys() - self.nodes.keys():
            self.room.remove(name)
            self.idle.remove(name)
        self._offered.clear()
        self._able.clear()
        self._likeliest.clear()
        for name, node in self.nodes.items():
            self._offered.update(amounts(node.capacity.shape))
            if node != old.get(name) or self.room.nodes[name].is_closed != (name in closed):
                self.idle.put(name, NodeRoom.of_idle(node))
                self._count_anew(name, name in closed)

    def take(self, slot: Slot, shape: Shape, user: str, times: int = 1) -> None:
        self.room.take(slot.node, slot.gpus, shape, times)
        self._likeliest.clear()
        slots = self._slots[slot.node]
        slots[shape, slot.gpus] += times
        if not slots[shape, slot.gpus]:
            del slots[shape, slot.gpus]
            if not slots:
                del self._slots[slot.node]
        if slot.gpus and slot.node in self.nodes and self.nodes[slot.node].taken.gpu_milli:
            self._count_anew(slot.node, self.room.nodes[slot.node].is_closed)
        held = self._held[user]
        for resource, amount in amounts(shape).items():
            held[resource] += times * amount
        if not held[Part.CPUS]:
            del self._held[user]

    def give_back(self, slot: Slot, shape: Shape, user: str) -> None:
        self.take(slot, shape, user, times=-1)

    def set_total(self, name: str, total: int | None) -> None:
        self.room.named[name] = (total or 0) - self.used(name)
        self.idle.named[name] = total or 0
        if total is None:
            self.totals.pop(name, None)
        else:
            self.totals[name] = total

    def used(self, name: str) -> int:
        return self.totals.get(name, 0) - self.room.named.get(name, 0)

    def used_on(self, node: str) -> Shape:
        total, free = self.nodes[node].capacity.shape, self.room.nodes[node]
        gpu_milli = total.gpu_milli - sum(free.gpu_milli.values())
        return Shape(total.cpu_milli - free.cpu_milli, total.memory - free.memory, gpu_milli)

    def share_of(self, user: str) -> float:
        """The user's dominant share: the largest part of any one resource that their tasks hold."""
        held = self._held.get(user, {}).items()
        return max((amount / (self._total_of(resource) or amount or 1) for resource, amount in held), default=0)

    def holders(self, node: str, resource: Resource) -> list[Shape]:
        """The shapes of the slots whose end would give some of the resource back to `node`."""
        near = self._slots.values() if isinstance(resource, str) else [self._slots.get(node, Counter())]
        return [shape for slots in near for shape, _ in slots if resource in amounts(shape)]

    def able_nodes(self, shape: Shape) -> list[str]:
        """Those that could hold `shape` if they were idle. It leaves out named resources, which no node has."""
        if shape not in self._able:
            if len(self._able) >= _SHAPES_REMEMBERED:
                self._able.clear()
            on_node = replace(shape, named=())
            self._able[shape] = [node for node in self.nodes if self.idle.fits(node, on_node)]
        return self._able[shape]

    def likeliest_nodes(self, shape: Shape) -> list[str]:
        """The able nodes that take work, with those first that are closest to having room for `shape`."""
        if shape not in self._likeliest:
            if len(self._likeliest) >= _SHAPES_REMEMBERED:
                self._likeliest.clear()
            room = self.room
            self._likeliest[shape] = sorted(
                (node for node in self.able_nodes(shape) if not room.nodes[node].is_closed),
                key=lambda node: (len(room.lacking(node, shape)), -room.nodes[node].cpu_milli),
            )
        return self._likeliest[shape]

    def _count_anew(self, name: str, is_closed: bool) -> None:
        node = self.nodes[name]
        free = NodeRoom.of_idle(node, is_closed).less(node.taken)
        for (shape, gpus), count in self._slots.get(name, {}).items():
            free = free.less(shape, gpus, count)
        # Nobody says which GPUs other work has, but they are among those that we have left free.
        left = node.taken.gpu_milli
        for gpu in sorted(free.gpu_milli, key=free.gpu_milli.__getitem__, reverse=True):
            part = min(left, max(free.gpu_milli[gpu], 0))
            free = free.less(Shape(cpu_milli=0, gpu_milli=part), (gpu,))
            left -= part
        self.room.put(name, free)

    def _total_of(self, resource: Resource) -> int:
        return self.totals.get(resource, 0) if isinstance(resource, str) else self._offered[resource]
