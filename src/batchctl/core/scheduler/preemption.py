"""Evicts preemptible tasks for blocked jobs of a higher priority.

Each dispatch plans afresh, in the order of the queue, on the capacity that will be free once the tasks that are being
stopped have gone. A job that fits there only reserves it. So an eviction needs no record but its victims' stops, and a
restart evicts nothing twice.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from batchctl.core.model.records import StopReason
from batchctl.core.state.capacity import Amounts, FreeCapacity, Place, Resource, amounts
from batchctl.core.state.live import LiveJob, LiveSlot
from batchctl.core.state.reservations import Reservation
from batchctl.core.state.state import State
from batchctl.core.state.subqueues import SlotRequest
from batchctl.spec.spec import MILLI, Shape

# How many jobs of one dispatch may fail to find capacity. Too low overlooks a job behind them; too high slows commits.
_MOST_FAILURES = 32
_MOST_SETS_COMPARED = 200  # of victims, for one slot. Beyond it, the cheapest set so far is taken.


class _Cost(NamedTuple):
    """What an eviction loses. The first field that differs decides."""

    share: float = 0
    tasks: int = 0
    priority: int = 0
    age: float = 0  # since the youngest tasks lose the least work


class _Victim(NamedTuple):
    """One slot, or all those of a gang."""

    cost: _Cost
    slots: tuple[LiveSlot, ...]


class Preemption:
    """The evictions of one dispatch."""

    def __init__(self, state: State, now: float) -> None:
        self._state = state
        self._now = now
        lowest_id = state.index.preemptible.first()
        self._lowest_priority = math.inf if lowest_id is None else state.live[lowest_id].job.policy.priority
        self._failures = 0
        # By user, what their jobs will get once the tasks that were evicted for them have gone.
        self._promised: defaultdict[str, Counter[Resource]] = defaultdict(Counter)
        self._has_planned = False
        self._with_evictions: tuple[int, FreeCapacity] | None = None  # a priority, and what evicting for it would free

    def is_open_to(self, priority: int) -> bool:
        """Whether a job of this priority is worth planning for."""
        return priority > self._lowest_priority and self._failures < _MOST_FAILURES

    def could_help(self, request: SlotRequest, priority: int) -> bool:
        """Whether the request is met once every task that this priority may evict has gone."""
        if not self.is_open_to(priority):
            return False
        if self._with_evictions is None or self._with_evictions[0] != priority:
            capacity = self._future.copy()
            capacity.release(slot for slot in self._preemptible_slots() if _may_evict(slot, priority))
            self._with_evictions = priority, capacity
        return self._with_evictions[1].holds(request.shape, request.slots)

    def slots_left(self, live: LiveJob) -> int:
        """How many slots the user's limit leaves the job, beside those promised to their jobs that have evicted."""
        job = live.job
        return self._state.limits.slots_left(job.user, job.policy.shape, self._promised.get(job.user))

    def note_started(self, place: Place, shape: Shape) -> None:
        if self._has_planned:
            self._future.take(place.node, place.gpus, shape)

    def preempt_for(self, live: LiveJob) -> bool:
        """Evicts for as many of the job's slots as will then fit, and reserves them. Returns whether there are any."""
        job, policy = live.job, live.job.policy
        if not self.could_help(SlotRequest.for_job(job), policy.priority):
            return False
        plan = _Plan(self._state, live, self._future.copy(), self._now)
        count = min(_slots_wanted(live), self.slots_left(live))
        plan.find_places({slot.record.node: None for slot in self._preemptible_slots()}, count)
        if len(plan.places) < policy.min_slots:
            self._failures += 1
            return False
        plan.spare_the_unneeded()
        for slot in chain.from_iterable(victim.slots for victim in plan.victims):
            slot.is_sealed = True
            self._state.ledger.note_evicted(slot)
            self._state.stop_slot(slot, StopReason.PREEMPTED, by=job.title)
        self._future = plan.future
        for resource, amount in amounts(policy.shape).items():
            self._promised[job.user][resource] += amount * len(plan.places)
        self._state.reservations.promise(live, Counter(place.node for place in plan.places), plan.future)
        return True

    @cached_property
    def _future(self) -> FreeCapacity:
        """What is free once the tasks that are being stopped have gone, less what has been promised."""
        self._has_planned = True
        capacity = self._state.ledger.free.copy()
        nodes = {slot.record.node for slot in self._preemptible_slots()}
        slots = chain.from_iterable(self._state.slots.by_node[node] for node in nodes)
        capacity.release(slot for slot in slots if slot.is_being_stopped and not slot.record.worker)
        return capacity

    def _preemptible_slots(self) -> Iterator[LiveSlot]:
        state = self._state
        return chain.from_iterable(state.live[job_id].slots.values() for job_id in state.index.preemptible)


class _Plan:
    """The places of one job's slots, and the tasks that have to go for them. It changes nothing but `future`."""

    def __init__(self, state: State, live: LiveJob, future: FreeCapacity, now: float) -> None:
        self.future = future
        self.places: list[Place] = []
        self.victims: list[_Victim] = []
        self._ledger = state.ledger
        self._now = now
        self._policy = live.job.policy
        self._shape = live.job.policy.shape
        self._slots_on = Counter(live.slots_on)
        self._evicted: set[LiveSlot] = set()
        # What is freed goes to the blocked jobs ahead first. An eviction that only they gained from would be in vain.
        self._ahead = [made for made in state.reservations.made if not made.is_promised]
        self._reserved_on: dict[str, list[tuple[Amounts, Shape]]] = {}

    def find_places(self, with_victims: Iterable[str], count: int) -> None:
        """Adds the cheapest place until there are `count` or no more. `with_victims` has the nodes worth trying."""
        # A named resource can be freed on any node, and a gang may use what is free on the others.
        others = self.future.open_to(self._shape) if self._shape.named or self._policy.is_gang else ()
        nodes = [node for node in {*with_victims, *others} if self._is_usable(node)]
        costs = sorted((_cost_of(found), node) for node in nodes if (found := self._victims_on(node)) is not None)
        while costs and len(self.places) < count:
            cost, node = heapq.heappop(costs)
            if not self._is_usable(node) or (victims := self._victims_on(node)) is None:
                continue
            if _cost_of(victims) <= cost:  # Otherwise an earlier place has made this one dearer.
                for other in self._take(node, victims) - {node}:  # An evicted gang has freed capacity there too.
                    heapq.heappush(costs, (_Cost(), other))
            heapq.heappush(costs, (_cost_of(victims), node))

    def spare_the_unneeded(self) -> None:
        """Drops the victims that are not needed after all, because a larger one was chosen for a later place."""
        if len(self.places) <= 1:
            return
        for victim in sorted(self.victims, key=_own_cost, reverse=True):
            capacity = self.future.copy({slot.record.node for slot in victim.slots} & self.future.nodes.keys())
            capacity.occupy(victim.slots)
            if not any(self._is_overdrawn(capacity, node) for node in capacity.nodes):
                self.future.occupy(victim.slots)
                self.victims.remove(victim)

    def _is_usable(self, node: str) -> bool:
        free = self.future.nodes.get(node)
        if free is None or free.is_draining or not self._ledger.idle.nodes[node].fits(self._shape):
            return False
        max_per_node = self._policy.max_per_node
        return not max_per_node or self._slots_on[node] < max_per_node

    def _is_overdrawn(self, capacity: FreeCapacity, node: str) -> bool:
        capacity = self._less_reserved(capacity.copy([node]), node)
        free = capacity.nodes[node]
        named = (capacity.named[name] for name, _ in self._shape.named)
        return min(free.cpu_milli, free.memory, *free.gpu_milli.values(), *named) < 0

    def _take(self, node: str, victims: Sequence[_Victim]) -> set[str]:
        """Evicts the victims, in the plan, for one more place on the node. Returns the nodes on which they were."""
        slots = [slot for victim in victims for slot in victim.slots]
        self.future.release(slots)
        self.victims += victims
        self._evicted.update(slots)
        self.places.append(self.future.take_place(node, self._shape))
        self._slots_on[node] += 1
        return {slot.record.node for slot in slots}

    def _victims_on(self, node: str) -> list[_Victim] | None:
        """The cheapest victims whose end lets one more slot start on the node. None if no set of them does."""

        def after(victims: Iterable[_Victim]) -> FreeCapacity:
            capacity = self.future.copy([node])
            capacity.release(slot for victim in victims for slot in victim.slots)
            return self._less_reserved(capacity, node)

        if not (lacking := after(()).lacking(node, self._shape)):
            return []
        holders = chain.from_iterable(self._ledger.slots_holding(node, resource) for resource in lacking)
        slots = (slot for slot in holders if slot not in self._evicted and _may_evict(slot, self._policy.priority))
        # A gang is one victim, however many of its slots are here.
        candidates = {slot.live if slot.live.job.policy.is_gang else slot: slot for slot in slots}.values()
        victims = sorted(map(self._victim_with, candidates), key=_own_cost)
        return _cheapest(victims, lambda some: after(some).fits(node, self._shape))

    def _victim_with(self, slot: LiveSlot) -> _Victim:
        policy = slot.live.job.policy
        slots = tuple(slot.live.slots.values()) if policy.is_gang else (slot,)
        share = self._ledger.total_share(amounts(slot.shape)) * len(slots)
        return _Victim(_Cost(share, len(slots), policy.priority, max(self._now - slot.assigned_at, 0)), slots)

    def _less_reserved(self, capacity: FreeCapacity, node: str) -> FreeCapacity:
        if node not in self._reserved_on:
            self._reserved_on[node] = [self._reserved_by(reservation, node) for reservation in self._ahead]
        for reserved, shape in self._reserved_on[node]:
            capacity.withhold(node, reserved, shape)
        return capacity

    def _reserved_by(self, reservation: Reservation, node: str) -> tuple[Amounts, Shape]:
        """What a blocked job ahead would take of the capacity that an eviction frees on the node, and its shape."""
        is_here = node in reservation.slots_on
        its_node = node if is_here else next(iter(reservation.slots_on))
        wanted = reservation.not_sure_to_be_released(its_node, ignoring=amounts(self._shape))
        reserved = {
            resource: amount
            for resource, amount in wanted.items()
            if amount > 0 and (is_here or isinstance(resource, str))
        }
        return reserved, reservation.live.job.policy.shape


def _slots_wanted(live: LiveJob) -> int:
    delayed = sum((attempt.not_before or 0) > live.timers_fired_to for attempt in live.pending.values())
    return min(live.job.unfinished - len(live.on_nodes) - delayed, live.job.max_slots - len(live.slots))


def _may_evict(slot: LiveSlot, priority: int) -> bool:
    policy = slot.live.job.policy
    return policy.preemptible and policy.priority < priority and not slot.is_being_stopped


def _own_cost(victim: _Victim) -> _Cost:
    return victim.cost


def _cost_of(victims: Sequence[_Victim]) -> _Cost:
    if not victims:
        return _Cost()
    shares, tasks, priorities, ages = zip(*map(_own_cost, victims), strict=True)
    return _Cost(round(sum(shares), 9), sum(tasks), max(priorities), sum(ages))  # Rounded, so that equal sums tie.


def _cheapest(candidates: Sequence[_Victim], frees_enough: Callable[[Sequence[_Victim]], bool]) -> list[_Victim] | None:
    """The cheapest subset of the candidates that frees enough.

    The search is depth first. The candidates are sorted by cost, so the first subset that it finds is the greedy one.
    """
    best: list[_Victim] | None = None
    path: list[int] = []
    position = 0
    for _ in range(len(candidates) + _MOST_SETS_COMPARED):
        if position < len(candidates):
            path.append(position)
            position += 1
            chosen = [candidates[step] for step in path]
            if best is None or _cost_of(chosen) < _cost_of(best):
                if not frees_enough(chosen):
                    continue
                best = _without_the_needless(chosen, frees_enough)
        if best is None or not path:
            break
        position = path.pop()
        dropped = candidates[position]
        while position < len(candidates) and _is_alike(candidates[position], dropped):
            position += 1
    return best


def _without_the_needless(victims: list[_Victim], frees_enough: Callable[[Sequence[_Victim]], bool]) -> list[_Victim]:
    for victim in victims[-2::-1]:  # The last one is what freed enough.
        if frees_enough(rest := [other for other in victims if other is not victim]):
            victims = rest
    return victims


def _is_alike(first: _Victim, second: _Victim) -> bool:
    """Whether the two free the same, so that a search need not try the dearer one in the place of the cheaper."""
    return list(map(_freed_by, first.slots)) == list(map(_freed_by, second.slots))


def _freed_by(slot: LiveSlot) -> tuple[Shape, str, tuple[str, ...]]:
    """Whole GPUs are interchangeable, but it matters of which GPU a fraction is freed."""
    has_fraction = slot.shape.gpu_milli % MILLI != 0
    return slot.shape, slot.record.node, slot.record.gpus if has_fraction else ()
