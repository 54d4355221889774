"""What the nodes and the named resources offer, and who holds how much of it."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from batchctl import units
from batchctl.core.records import Slot
from batchctl.core.room import Capacity, Part, Resource, Room, amounts
from batchctl.core.spec import MILLI, Shape


class Ledger:
    def __init__(self, nodes: Mapping[str, Capacity], totals: Mapping[str, int]) -> None:
        self.nodes = dict(nodes)
        self.totals = dict(totals)
        self.room = Room.empty(nodes, totals)
        self._idle = Room.empty(nodes, totals)
        self._offered: Counter[Resource] = Counter()
        for capacity in nodes.values():
            self._offered.update(amounts(capacity.shape))
        self._slots: Counter[tuple[str, Shape]] = Counter()  # by node and shape
        self._held: dict[str, Counter[Resource]] = defaultdict(Counter)  # by user

    def take(self, slot: Slot, shape: Shape, user: str, times: int = 1) -> None:
        self.room.take(slot.node, slot.gpus, shape, times)
        self._slots[slot.node, shape] += times
        if not self._slots[slot.node, shape]:
            del self._slots[slot.node, shape]
        held = self._held[user]
        for resource, amount in amounts(shape).items():
            held[resource] += times * amount
        if not held[Part.CPUS]:
            del self._held[user]

    def give_back(self, slot: Slot, shape: Shape, user: str) -> None:
        self.take(slot, shape, user, times=-1)

    def set_total(self, name: str, total: int | None) -> None:
        self.room.named[name] = (total or 0) - self.used(name)
        self._idle.named[name] = total or 0
        if total is None:
            self.totals.pop(name, None)
        else:
            self.totals[name] = total

    def used(self, name: str) -> int:
        return self.totals.get(name, 0) - self.room.named.get(name, 0)

    def used_on(self, node: str) -> Shape:
        total, free = self.nodes[node].shape, self.room.nodes[node]
        gpu_milli = total.gpu_milli - sum(free.gpu_milli.values())
        return Shape(total.cpu_milli - free.cpu_milli, total.memory - free.memory, gpu_milli)

    def share_of(self, user: str) -> float:
        """The user's dominant share: the largest part of any one resource that their tasks hold."""
        held = self._held.get(user, {}).items()
        return max((amount / (self._total_of(resource) or amount or 1) for resource, amount in held), default=0)

    def holders(self, node: str, resource: Resource) -> list[Shape]:
        """The shapes of the slots whose end would give some of the resource back to `node`."""
        near = (shape for where, shape in self._slots if where == node or isinstance(resource, str))
        return [shape for shape in near if resource in amounts(shape)]

    def likeliest_node(self, shape: Shape) -> str | None:
        """Of the nodes that could hold `shape` if they were idle, the one that is closest to having room."""
        able = [node for node in self.nodes if not self._idle.lacking(node, shape)]
        return min(able, key=lambda node: len(self.room.lacking(node, shape)), default=None)

    def node_misfit(self, shape: Shape) -> str | None:
        """Why no node could hold `shape` even when idle, if that is so."""
        on_node = Shape(shape.cpu_milli, shape.memory, shape.gpu_milli)
        if self._idle.node_for(on_node):
            return None
        node = min(self.nodes, key=lambda node: len(self._idle.lacking(node, on_node)))
        most, lacking = self.nodes[node].shape, self._idle.lacking(node, on_node)[0]
        if lacking is Part.GPUS:
            need, has, flag = units.count(shape.gpu_milli / MILLI, "GPU"), f"{most.gpu_milli // MILLI}", "--gpus"
        elif lacking is Part.MEMORY:
            need, has, flag = f"{units.size(shape.memory)} of memory", units.size(most.memory), "--memory"
        else:
            need, has, flag = units.count(shape.cpu_milli / MILLI, "CPU"), f"{most.cpu_milli / MILLI:g}", "--cpus"
        return f"job needs {need}, but the largest node has {has}. Lower {flag}, or start the server with more."

    def named_misfit(self, shape: Shape) -> str | None:
        for name, amount in shape.named:
            if amount > self.totals.get(name, 0):
                there_is = f"its total is {self.totals[name]}" if name in self.totals else "there is no such resource"
                return f"job needs {amount} of {name}, but {there_is}. See to it with `batchctl resource set {name} N`."
        return None

    def _total_of(self, resource: Resource) -> int:
        return self.totals.get(resource, 0) if isinstance(resource, str) else self._offered[resource]
