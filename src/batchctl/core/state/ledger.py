"""What the nodes and the named resources offer, which slots hold it, and which requests could never be met."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain

from msgspec.structs import replace

from batchctl import units
from batchctl.core.model.cluster import Node
from batchctl.core.state.capacity import CPUS, GPUS, MEMORY, FreeCapacity, NodeFree, Resource, amounts, gang_places
from batchctl.core.state.live import LiveJob, LiveSlot
from batchctl.errors import Invalid
from batchctl.spec import gpu_types
from batchctl.spec.spec import MILLI, Policy, Shape

_SHAPES_CACHED = 1024
_KINDS_NAMED = 4

SlotsByShape = dict[Shape, dict[LiveSlot, None]]


class Unsatisfiable(Invalid):
    """The job could not start even if every node were idle."""

    def __init__(self, field: str, need: str, remedy: str, mentions: Iterable[str] = ()) -> None:
        """`need` completes a sentence that starts with "job"."""
        super().__init__(field, f"job {need}. {remedy}", mentions=mentions)
        self.need = need
        self.remedy = remedy


class Ledger:
    """The account of what is free and what is in use, on each node and by each user."""

    def __init__(self, totals: Mapping[str, int]) -> None:
        self.nodes: dict[str, Node] = {}  # without the dead ones
        self.totals = dict(totals)
        self.free = FreeCapacity(totals)
        # What is free or can be expected to be. It leaves out other systems' work, replicas, and the tasks
        # behind which a reservation has timed out.
        self.reservable = FreeCapacity(totals)
        self.idle = FreeCapacity(totals)  # as it would be with no work and no drain
        self.freed_nodes: dict[str, None] = {}  # those on which more may be free than at the last dispatch
        self._offered: Counter[Resource] = Counter()
        self._on_node: dict[str, SlotsByShape] = {}
        self._of_named: dict[str, SlotsByShape] = {}
        self._long_running: dict[str, dict[LiveSlot, float]] = {}  # by node, with when each was marked
        self._held: dict[str, Counter[Resource]] = defaultdict(Counter)  # by user
        self._shares: dict[str, float] = {}  # by user; the queue asks many times between two changes
        self._feasible: dict[Shape, list[str]] = {}
        self._likeliest: dict[Shape, list[str]] = {}  # Cached, because a listing asks once for every waiting job.

    @classmethod
    def of_idle_nodes(cls, nodes: Mapping[str, Node]) -> "Ledger":
        """A ledger with no slots, for asking what could ever fit these nodes."""
        ledger = cls({})
        ledger.set_nodes(nodes, draining=())
        return ledger

    def set_nodes(self, nodes: Mapping[str, Node], draining: Collection[str]) -> tuple[list[str], bool]:
        """Returns the nodes that have changed, and whether the layout has: which nodes there are, their size or drain.

        A node changes without the layout when other systems use more or less of it.
        """
        old = self.nodes
        self.nodes = {name: node for name, node in nodes.items() if not node.is_dead}
        for name in old.keys() - self.nodes.keys():
            for capacity in (self.free, self.reservable, self.idle):
                capacity.remove(name)
        self._offered.clear()
        self._shares.clear()
        self._likeliest.clear()

        changed = []
        has_new_layout = old.keys() != self.nodes.keys()
        for name, node in self.nodes.items():
            self._offered.update(amounts(node.capacity.shape))
            is_same_drain = name in old and self.free.nodes[name].is_draining == (name in draining)
            if is_same_drain and node == old[name]:
                continue
            changed.append(name)
            self.freed_nodes[name] = None
            idle = NodeFree.when_idle(node)
            if not is_same_drain or idle != self.idle.nodes[name] or node.drain != old[name].drain:
                has_new_layout = True
            self.idle.put(name, idle)
            self._recount(name, name in draining)
        if has_new_layout:
            self._feasible.clear()
        return changed, has_new_layout

    def set_total(self, name: str, total: int | None) -> None:
        for capacity in (self.free, self.reservable, self.idle):
            capacity.named[name] = capacity.named.get(name, 0) + (total or 0) - self.totals.get(name, 0)
        self._shares.clear()
        if total is None:
            self.totals.pop(name, None)
        else:
            self.totals[name] = total

    def take(self, slot: LiveSlot) -> None:
        _add(self._on_node, slot.record.node, slot)
        for name, _ in slot.shape.named:
            _add(self._of_named, name, slot)
        self._count(slot, 1)

    def release(self, slot: LiveSlot) -> None:
        _remove(self._on_node, slot.record.node, slot)
        for name, _ in slot.shape.named:
            _remove(self._of_named, name, slot)
        self._count(slot, -1)
        self.freed_nodes[slot.record.node] = None
        if slot.is_long_running:
            self._forget_long_running(slot)

    def mark_long_running(self, slot: LiveSlot, now: float) -> None:
        """From now on, no job reserves capacity while it waits for this slot."""
        slot.is_long_running = slot.is_sealed = True
        self._long_running.setdefault(slot.record.node, {})[slot] = now
        self.reservable.occupy([slot])

    def note_evicted(self, slot: LiveSlot) -> None:
        """Keeps the end of an evicted slot from clearing the long-running marks of the others on its node.

        Otherwise a blocked job that is ahead in the queue would reserve the capacity that the eviction frees.
        """
        if slot.is_long_running:
            marked = self._long_running[slot.record.node]
            del marked[slot]
            marked[slot] = math.inf  # as if it had been marked last

    def used(self, name: str) -> int:
        return self.totals.get(name, 0) - self.free.named.get(name, 0)

    def used_on(self, node: str) -> Shape:
        total, free = self.nodes[node].capacity.shape, self.free.nodes[node]
        gpu_milli = total.gpu_milli - sum(free.gpu_milli.values())
        return Shape(total.cpu_milli - free.cpu_milli, total.memory - free.memory, gpu_milli)

    def share_of(self, user: str) -> float:
        """The user's dominant share: the largest part of any one resource that their tasks hold."""
        if user not in self._shares:
            self._shares[user] = self.dominant_share(self._held.get(user, {}))
        return self._shares[user]

    def dominant_share(self, held: Mapping[Resource, int]) -> float:
        return max(self._parts(held), default=0)

    def total_share(self, held: Mapping[Resource, int]) -> float:
        """The sum, over all resources, of the part of the total that is held."""
        return sum(self._parts(held))

    @property
    def users(self) -> Collection[str]:
        """The users who have slots."""
        return self._held.keys()

    def held_by(self, user: str, resource: Resource) -> int:
        return self._held[user][resource] if user in self._held else 0

    def holders(self, node: str, resource: Resource) -> SlotsByShape:
        """The slots whose end would make more of the resource free for a task on `node`."""
        if isinstance(resource, str):
            return self._of_named.get(resource, {})
        on_node = self._on_node.get(node, {})
        if resource is CPUS:
            return on_node
        return {shape: slots for shape, slots in on_node.items() if resource in amounts(shape)}

    def slots_holding(self, node: str, resource: Resource) -> Iterator[LiveSlot]:
        return chain.from_iterable(self.holders(node, resource).values())

    def feasible_nodes(self, shape: Shape) -> list[str]:
        """The nodes that could hold the shape if they were idle. Named resources are on no node, and do not count."""
        if shape not in self._feasible:
            if len(self._feasible) >= _SHAPES_CACHED:
                self._feasible.clear()
            self._feasible[shape] = [node for node in self.nodes if self.idle.nodes[node].fits(shape)]
        return self._feasible[shape]

    def usable_nodes(self, live: LiveJob) -> Iterator[str]:
        """The nodes on which the job would get its next slot if enough were free there."""
        able = self.feasible_nodes(live.job.policy.shape)
        return (node for node in able if not self.free.nodes[node].is_draining and live.may_use(node))

    def likeliest_node(self, live: LiveJob) -> str | None:
        """Of the usable nodes, the one that lacks least."""
        shape, free = live.job.policy.shape, self.free.nodes
        if shape not in self._likeliest:
            if len(self._likeliest) >= _SHAPES_CACHED:
                self._likeliest.clear()
            nodes = [node for node in self.feasible_nodes(shape) if not free[node].is_draining]
            nodes.sort(key=lambda node: -free[node].cpu_milli)
            if shape.memory or shape.gpu_milli:  # Otherwise the nodes that lack nothing are first already.
                nodes.sort(key=lambda node: len(free[node].shortfall(shape)))
            self._likeliest[shape] = nodes
        return next(filter(live.may_use, self._likeliest[shape]), None)

    def sized(self, policy: Policy) -> Policy:
        """Gives a `whole_node` shape the commonest size of the nodes that can hold it, the smallest in a tie."""
        if not policy.shape.whole_node:
            return policy
        least = replace(policy.shape, whole_node=False)
        gpus_by_cpus = defaultdict(list)
        for name in self.feasible_nodes(least):
            node = self.idle.nodes[name]
            gpus_by_cpus[node.cpu_milli].append(node.usable_gpu_milli(replace(least, gpu_milli=MILLI)))
        if not gpus_by_cpus:
            return policy
        cpu_milli = min(gpus_by_cpus, key=lambda size: (-len(gpus_by_cpus[size]), size))
        gpu_milli = min(gpus_by_cpus[cpu_milli])
        return replace(policy, shape=replace(policy.shape, cpu_milli=cpu_milli, gpu_milli=gpu_milli))

    def refusal(self, policy: Policy, *, are_nodes_fixed: bool, noun: str = "tasks") -> Unsatisfiable | None:
        """Why a new job is not accepted, if it is not. Where nodes may join, a job waits for one that fits."""
        must_fit_now = are_nodes_fixed or policy.shape.whole_node  # `whole_node` needs a node to take its size from.
        if must_fit_now and (refusal := self.exceeds_nodes(self.sized(policy), noun)):
            return refusal
        return self._exceeds_named(policy)

    def exceeds_nodes(self, policy: Policy, noun: str = "tasks") -> Unsatisfiable | None:
        """Why the job would not fit the present nodes even if they were idle. None if it would."""
        if not self.feasible_nodes(policy.shape):
            return self._exceeds_each_node(policy.shape)
        if not policy.is_gang:
            return None
        on_nodes = replace(policy.shape, named=())
        if self.idle.holds(on_nodes, policy.task_count, policy.max_per_node):
            return None
        most = len(gang_places(self.idle, replace(policy, shape=on_nodes)))
        need = f"needs capacity for {policy.task_count:,} {noun} at once, but at most {most:,} fit"
        remedy = "Make the gang smaller, or ask for less for each task, as with `cpus`."
        return Unsatisfiable("gang", need, remedy, mentions=["cpus"])

    def _exceeds_named(self, policy: Policy) -> Unsatisfiable | None:
        for name, each in policy.shape.named:
            if (amount := each * policy.min_slots) > self.totals.get(name, 0):
                there_is = f"its total is {self.totals[name]}" if name in self.totals else "there is no such resource"
                remedy = f"Set its total with `batchctl resource set {name} N`."
                return Unsatisfiable("resources.named", f"needs {amount} of {name}, but {there_is}", remedy)
        return None

    def _exceeds_each_node(self, shape: Shape) -> Unsatisfiable:
        idle = self.idle.nodes
        labelled = [name for name, node in self.nodes.items() if shape.accepts(node.labels)]
        if not labelled:
            wanted = " and ".join(map(str, shape.require))
            need = f"needs a node with {wanted}, but there is none" if wanted else "needs a node, but there is none"
            return Unsatisfiable("require", need, "`batchctl nodes` shows the nodes and their labels.")
        node = min(labelled, key=lambda node: (len(idle[node].shortfall(shape)), -idle[node].cpu_milli))
        most, lacking = self.nodes[node].capacity.shape, idle[node].shortfall(shape)
        if GPUS in lacking and shape.gpu_milli <= most.gpu_milli:
            return _lacks_kind_of_gpus(shape, [self.nodes[name] for name in labelled])
        if GPUS in lacking:
            return _too_large("gpus", units.count(shape.gpu_milli / MILLI, "GPU"), f"{most.gpu_milli // MILLI}")
        if MEMORY in lacking:
            return _too_large("memory", f"{units.size(shape.memory)} of memory", units.size(most.memory))
        return _too_large("cpus", units.count(shape.cpu_milli / MILLI, "CPU"), f"{most.cpu_milli / MILLI:g}")

    def _count(self, slot: LiveSlot, times: int) -> None:
        """Counts the slot as held, or with `times=-1` as freed."""
        node, gpus, user = slot.record.node, slot.record.gpus, slot.user
        self.free.take(node, gpus, slot.shape, times)
        if slot.is_unending:
            self.reservable.take(node, gpus, slot.shape, times)
        if gpus and node in self.nodes and self.nodes[node].taken.gpu_milli:
            self._recount(node, self.free.nodes[node].is_draining)
        self._likeliest.clear()
        held = self._held[user]
        for resource, amount in amounts(slot.shape).items():
            held[resource] += times * amount
            if not held[resource]:
                held.pop(resource)
        self._shares.pop(user, None)
        if not held:
            del self._held[user]

    def _forget_long_running(self, slot: LiveSlot) -> None:
        """Once the tasks that were marked first have ended, the others on their node lose their marks.

        Otherwise smaller jobs could keep marking new tasks, and the job that timed out first would never reserve again.
        """
        node = slot.record.node
        marked = self._long_running[node]
        if marked.pop(slot) < next(iter(marked.values()), math.inf):
            for other in self._long_running.pop(node):
                other.is_long_running = False
                self.reservable.release([other])

    def _recount(self, name: str, is_draining: bool) -> None:
        """Works out afresh what is free on a node, from what it offers and the slots on it."""
        node = self.nodes[name]
        free = reservable = NodeFree.without_tasks(node, is_draining)
        for slot in self.slots_holding(name, CPUS):
            free = free.less(slot.shape, slot.record.gpus)
            if slot.is_unending:
                reservable = reservable.less(slot.shape, slot.record.gpus)
        # The engine does not report which GPUs other systems use, but they are among those that we left free.
        left = node.taken.gpu_milli
        for gpu in sorted(free.gpu_milli, key=free.gpu_milli.__getitem__, reverse=True):
            part = Shape(cpu_milli=0, gpu_milli=min(left, max(free.gpu_milli[gpu], 0)))
            free = free.less(part, (gpu,))
            reservable = reservable.less(part, (gpu,))
            left -= part.gpu_milli
        self.free.put(name, free.at_most_as_measured(node))
        self.reservable.put(name, reservable)

    def _parts(self, held: Mapping[Resource, int]) -> Iterator[float]:
        return (amount / (self._total_of(resource) or amount) for resource, amount in held.items())

    def _total_of(self, resource: Resource) -> int:
        return self.totals.get(resource, 0) if isinstance(resource, str) else self._offered[resource]


def _too_large(option: str, need: str, largest: str) -> Unsatisfiable:
    remedy = f"Lower `{option}`, or start the server with more."
    return Unsatisfiable(f"resources.{option}", f"needs {need}, but the largest node has {largest}", remedy, [option])


def _lacks_kind_of_gpus(shape: Shape, nodes: Iterable[Node]) -> Unsatisfiable:
    gpus = [gpu for node in nodes for gpu in node.gpus.values()]
    is_of_type = any(gpu_types.matches(shape.gpu_type, gpu.model) for gpu in gpus)
    option = "gpu_memory" if shape.gpu_memory and (is_of_type or not shape.gpu_type) else "gpu_type"
    kinds = Counter(f"{gpu.model} ({units.size(gpu.memory)})" if gpu.memory else gpu.model for gpu in gpus)
    there_is = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common(_KINDS_NAMED))
    but = f"there are only {there_is}" if gpus else "NVML describes none of the GPUs"
    remedy = f"Change `{option}`, or leave it out."
    return Unsatisfiable(f"resources.{option}", f"needs {shape.gpus_in_words}, but {but}", remedy, [option])


def _add(index: dict[str, SlotsByShape], key: str, slot: LiveSlot) -> None:
    index.setdefault(key, {}).setdefault(slot.shape, {})[slot] = None


def _remove(index: dict[str, SlotsByShape], key: str, slot: LiveSlot) -> None:
    by_shape = index[key]
    del by_shape[slot.shape][slot]
    if not by_shape[slot.shape]:
        del by_shape[slot.shape]
    if not by_shape:
        del index[key]
