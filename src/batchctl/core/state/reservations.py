"""Capacity that is kept free for blocked jobs, so that the jobs behind them cannot delay them.

Each dispatch makes the reservations afresh, in the order of the queue. These rules keep them small:

- A blocked job reserves only what running tasks will not release before it starts. One that waits for a GPU cannot
  start before a task with a GPU ends, so it need not reserve the CPUs which that task frees.
- A job that must also wait for a blocked job ahead of it reserves only the resource that they compete for.
- Once two users wait with the same request, only the first reserves, and no job behind them that asks for as much.
- Backfill: a task may use reserved capacity if its time limit ends before the time limits of the running tasks would
  let the blocked job start.
- A reservation that waits for tasks with no time limit times out. Those tasks are then marked as long-running, and no
  job reserves while it needs them to end. The same goes for replicas, such as a pool's workers.
"""

import heapq
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from itertools import islice

from msgspec.structs import replace

from batchctl.core.state.capacity import CPUS, GPUS, Amounts, FreeCapacity, Resource, amounts, gang_places
from batchctl.core.state.ledger import Ledger
from batchctl.core.state.live import LiveJob, LiveSlot, earliest
from batchctl.core.state.subqueues import SlotRequest
from batchctl.spec.spec import MILLI

# Too low lets small jobs delay the blocked jobs further back, until those move up. Too high slows commits.
_MOST_RESERVATIONS = 32
# After this many, only jobs that do not compete with one ahead still reserve. Or the jobs that wait for one licence
# would use up the number above, and a large job behind them would starve.
_MOST_IF_COMPETING = 8
_NODES_COMPARED = 8  # by their tasks' time limits


class Reservation:
    """Where a blocked job's next slot, or its whole gang, is meant to go."""

    def __init__(self, ledger: Ledger, live: LiveJob, slots_on: dict[str, int], now: float) -> None:
        self.live = live
        self.slots_on = slots_on
        self.withheld: dict[str, Amounts] = {}  # by node; only what would be free for others otherwise
        self.times_out_at = math.inf
        self.is_promised = False  # The tasks in its way are being stopped.
        self._ledger = ledger
        self._now = now

    def amounts_on(self, node: str) -> Amounts:
        """What its slots on the node need. A named resource is counted for its slots on all nodes."""
        policy = self.live.job.policy
        return {
            resource: amount * (policy.min_slots if isinstance(resource, str) else self.slots_on[node])
            for resource, amount in amounts(policy.shape).items()
        }

    def shortfall(self, capacity: FreeCapacity, node: str) -> Amounts:
        policy = self.live.job.policy
        on_node = capacity.nodes[node].shortfall(policy.shape, self.slots_on[node])
        return capacity.named_shortfall(policy.shape, policy.min_slots) | on_node

    @cached_property
    def lacking_anywhere(self) -> set[Resource]:
        """The resources of which more would have to be free, on any node that could hold the job."""
        ledger, shape = self._ledger, self.live.job.policy.shape
        return {resource for node in ledger.feasible_nodes(shape) for resource in ledger.free.lacking(node, shape)}

    @cached_property
    def blockers(self) -> list[LiveSlot]:
        """The slots that hold something which it lacks, and that are expected to end."""
        return list({slot: None for node, lacking in self._shortages() for slot in self._blockers(node, lacking)})

    @cached_property
    def earliest_start(self) -> float:
        """When the job starts if running tasks use up their time limits, and those without one end at once."""
        return self._start(without_limit=self._now)

    @cached_property
    def latest_start(self) -> float:
        """When the job starts at the latest. It is infinite if the job waits for a task with no time limit."""
        return self._start(without_limit=math.inf)

    def not_sure_to_be_released(self, node: str, ignoring: Collection[Resource] = ()) -> Amounts:
        """What the job needs on the node, less what the tasks that it waits for will release in any case.

        The job is taken not to wait for the resources in `ignoring`.
        """
        needed = self.amounts_on(node)
        released = dict.fromkeys(needed, 0)
        for lacking, missing in self.shortfall(self._ledger.free, node).items():
            if lacking in ignoring:
                continue
            holders = list(self._held_with(node, lacking))
            for resource in needed:
                # At least one holder ends, and so do enough of them to make up for what is missing.
                parts = (held.get(resource, 0) * max(missing, frees) // frees for held, frees in holders)
                released[resource] = max(released[resource], min(parts, default=0))
        return {resource: amount - released[resource] for resource, amount in needed.items()}

    def _held_with(self, node: str, lacking: Resource) -> Iterator[tuple[Mapping[Resource, int], int]]:
        """For each shape that holds `lacking`: what its end frees for sure, and how much of `lacking` at most."""
        on_node = self._ledger.holders(node, CPUS)
        for shape, slots in self._ledger.holders(node, lacking).items():
            held = amounts(shape)
            # The end of a fraction can make a whole GPU usable, or leave it in use.
            frees = max(held[lacking], MILLI) if lacking is GPUS else held[lacking]
            if 0 < shape.gpu_milli < MILLI:
                held = {**held, GPUS: 0}
            if len(on_node.get(shape, ())) != len(slots):  # One on another node frees only named resources here.
                held = dict(shape.named)
            yield held, frees

    def _shortages(self) -> Iterator[tuple[str, Resource]]:
        """Each node with each resource that the job lacks there. A named resource comes only with the first node."""
        for position, node in enumerate(self.slots_on):
            for lacking in self.shortfall(self._ledger.free, node):
                if position == 0 or not isinstance(lacking, str):
                    yield node, lacking

    def _blockers(self, node: str, lacking: Resource) -> Iterator[LiveSlot]:
        return (slot for slot in self._ledger.slots_holding(node, lacking) if not slot.is_unending)

    def _start(self, without_limit: float) -> float:
        """When enough will be free, if tasks end at their time limits, and those that have none at `without_limit`."""
        start = self._now
        for node, lacking in self._shortages():
            start = max(start, self._end_of_shortage(node, lacking, without_limit))
            if start == math.inf:
                break
        return start

    def _end_of_shortage(self, node: str, lacking: Resource, without_limit: float) -> float:
        limits = {slot: slot.ends_by(self._now) for slot in self._blockers(node, lacking)}
        if any(limits.values()):
            ends = {slot: end or without_limit for slot, end in limits.items()}
            free = self._ledger.free.copy([node])
            for slot in sorted(ends, key=ends.__getitem__):
                free.release([slot])
                if lacking not in self.shortfall(free, node):
                    return ends[slot]
        return without_limit


class Reservations:
    """The reservations of one dispatch."""

    def __init__(self, ledger: Ledger, timeout: float, now: float, previous: "Reservations | None" = None) -> None:
        """`previous` is from the last dispatch. Its timers and choices of nodes carry over."""
        self.made: list[Reservation] = []
        self._ledger = ledger
        self._timeout = timeout
        self._now = now
        self._idle_since: dict[str, float] = {}  # since when each node has had reserved capacity without a break
        self._timeouts: dict[str, float] = {}  # the longest timeout of the reservations on each node
        self._requests: dict[SlotRequest, bool] = {}  # those that have reserved; True once a second user has the same

        self._was_idle_since: dict[str, float] = {}
        self._had_nodes: dict[tuple[str, SlotRequest], dict[str, int]] = {}
        if previous:
            self._was_idle_since = previous._idle_since
            self._had_nodes = {_subqueue_of(made.live): made.slots_on for made in previous.made}
        self._freed_nodes = ledger.freed_nodes
        ledger.freed_nodes = {}

    def renewed(self, now: float) -> "Reservations":
        """The empty reservations of the next dispatch."""
        return Reservations(self._ledger, self._timeout, now, self)

    @cached_property
    def available(self) -> FreeCapacity:
        """What is free and not reserved. A dispatch reads it before it starts a task, and then takes from it."""
        return self._ledger.free.copy()

    @property
    def next_timeout(self) -> float | None:
        return earliest(made.times_out_at for made in self.made if self._now < made.times_out_at < math.inf)

    def note_started(self, live: LiveJob, node: str) -> None:
        """Resets the job's timeouts, and forgets the nodes that it had reserved if it has started on one of them."""
        live.first_timeout_at = None
        live.times_overtaken = 0
        if self._had_nodes and node in self._had_nodes.get(_subqueue_of(live), ()):
            del self._had_nodes[_subqueue_of(live)]

    def could_reserve(self, request: SlotRequest) -> bool:
        """Whether the request is expected to fit once tasks end, and the limit on reservations is not reached."""
        if len(self.made) >= _MOST_RESERVATIONS:
            return False
        if any(is_repeated and request.is_at_least(other) for other, is_repeated in self._requests.items()):
            return False
        capacity = self._ledger.reservable if len(self.made) < _MOST_IF_COMPETING else self._uncontested
        return capacity.holds(request.shape, request.slots)

    def reserve(self, live: LiveJob) -> Reservation | None:
        """Reserves for the job's next slot. Returns None if the job needs more than is expected to become free."""
        request = SlotRequest.for_job(live.job)
        if request in self._requests and not request.job_id:
            self._requests[request] = True
        if not self.could_reserve(request):
            return None
        while reservation := self._choose_nodes(live):
            reservation.withheld = dict(self._to_withhold(reservation))
            if reservation.withheld and self._time_out(reservation):
                continue  # The tasks that it waited for now count as long-running, so it needs other nodes.
            self._add(reservation)
            self._requests[request] = False
            return reservation
        return None

    def promise(self, live: LiveJob, slots_on: dict[str, int], future: FreeCapacity) -> None:
        """Reserves for a job that starts once some stopped tasks have gone. `future` is what is free after that."""
        shape = live.job.policy.shape
        reservation = Reservation(self._ledger, live, slots_on, self._now)
        reservation.is_promised = True
        reservation.earliest_start = self._now
        reservation.latest_start = math.inf
        for node in slots_on:
            withheld: Amounts = {}
            for resource in amounts(shape):
                excess = self.available.amount(node, resource) - future.amount(node, resource)
                if excess > 0:
                    withheld[resource] = excess
            if withheld:
                reservation.withheld[node] = withheld
                self.available.withhold(node, withheld, shape)
        self.made.append(reservation)

    def backfill_capacity(self, time_limit: float) -> FreeCapacity | None:
        """What a task with this time limit may use. None if that is no more than `available`."""
        if time_limit == math.inf:
            return None
        # When each node and each named resource is first needed by a job that has reserved some of it.
        nodes_needed_at: dict[str, float] = {}
        named_needed_at: dict[str, float] = {}
        for made in self.made:
            if not (made.withheld and made.blockers):
                continue
            for node, withheld in made.withheld.items():
                for resource in withheld:
                    if isinstance(resource, str):
                        named_needed_at[resource] = min(named_needed_at.get(resource, math.inf), made.earliest_start)
                    else:
                        nodes_needed_at[node] = min(nodes_needed_at.get(node, math.inf), made.earliest_start)

        end = self._now + time_limit
        nodes = [node for node, time in nodes_needed_at.items() if end <= time]
        names = [name for name, time in named_needed_at.items() if end <= time]
        if not nodes and not names:
            return None
        capacity, free = self.available.copy(), self._ledger.free
        for node in nodes:
            capacity.put(node, free.nodes[node])
        for name in names:
            capacity.named[name] = free.named[name]
        return capacity

    @cached_property
    def _uncontested(self) -> FreeCapacity:
        """What can be reserved, less what the blocked jobs so far are waiting for."""
        return self._ledger.reservable.copy()

    def _choose_nodes(self, live: LiveJob) -> Reservation | None:
        choose = self._nodes_for_gang if live.job.policy.is_gang else self._node_for_task
        return choose(live, self._uncontested) or choose(live, self._ledger.reservable)

    def _node_for_task(self, live: LiveJob, capacity: FreeCapacity) -> Reservation | None:
        shape, free = live.job.policy.shape, self.available.nodes
        needed = amounts(shape)

        def is_usable(node: str) -> bool:
            return node in capacity.open and capacity.fits(node, shape) and live.may_use(node)

        def part_missing(node: str) -> float:
            missing = free[node].shortfall(shape)
            return max((amount / needed[resource] for resource, amount in missing.items()), default=0)

        # The node of the last dispatch wins ties, or backfill would drive the job away from it. Only a node on which
        # something was freed since can have become a better choice.
        nodes = [node for node in self._had_nodes.get(_subqueue_of(live), ()) if is_usable(node)]
        candidates = self.available.open_to(shape)
        if nodes:
            candidates = [node for node in self._freed_nodes if node in candidates and node not in nodes]
        nodes += heapq.nsmallest(_NODES_COMPARED, filter(is_usable, candidates), key=part_missing)
        nodes = nodes or list(islice(filter(is_usable, capacity.open_to(shape)), 1))
        choices = [Reservation(self._ledger, live, {node: 1}, self._now) for node in nodes]
        if len(choices) > 1:
            return min(choices, key=lambda choice: (choice.earliest_start, part_missing(*choice.slots_on)))
        return choices[0] if choices else None

    def _nodes_for_gang(self, live: LiveJob, capacity: FreeCapacity) -> Reservation | None:
        policy, free = live.job.policy, self.available.nodes
        had = self._had_nodes.get(_subqueue_of(live), {})
        nodes = sorted(capacity.open_to(policy.shape), key=lambda node: (node not in had, -free[node].cpu_milli))
        enough = islice((node for node in nodes if capacity.fits(node, policy.shape)), policy.task_count)
        places = gang_places(capacity.copy(enough), replace(policy, placement=None))
        if len(places) < policy.task_count:
            return None
        return Reservation(self._ledger, live, Counter(place.node for place in places), self._now)

    def _to_withhold(self, reservation: Reservation) -> Iterator[tuple[str, Amounts]]:
        """What to keep from other jobs on each of the reservation's nodes."""
        available, free = self.available, self._ledger.free
        contested: set[Resource] = set()  # the resources for which it competes with a blocked job ahead
        if self.made:
            for node in reservation.slots_on:
                contested.update(reservation.shortfall(self._uncontested, node))

        for position, node in enumerate(reservation.slots_on):
            resources = []
            for resource in amounts(reservation.live.job.policy.shape):
                # A named resource is withheld only once, and nothing can start on a node that has no free CPU.
                is_exposed = position == 0 if isinstance(resource, str) else node in available.open
                if is_exposed and available.amount(node, resource) and (resource in contested or not contested):
                    resources.append(resource)
            if not resources:
                continue
            wanted = reservation.not_sure_to_be_released(node)
            if contested:  # It starts after the job ahead, and can use the capacity that this one has reserved.
                for resource in resources:
                    wanted[resource] -= free.amount(node, resource) - available.amount(node, resource)
            if withheld := {resource: wanted[resource] for resource in resources if wanted[resource] > 0}:
                yield node, withheld

    def _time_out(self, reservation: Reservation) -> bool:
        """Marks the tasks that the reservation has waited for too long, and returns whether there were any.

        If there were none, it sets the reservation's timer.
        """
        live, now, nodes = reservation.live, self._now, reservation.withheld
        timeout = max(self._timeout * 2**live.times_overtaken, *(self._timeouts.get(node, 0) for node in nodes))
        since = min(now, *(self._was_idle_since.get(node, now) for node in nodes))
        if since + timeout <= now:
            is_bounded = reservation.latest_start < math.inf
            unlimited = [] if is_bounded else [slot for slot in reservation.blockers if not slot.ends_by(now)]
            if overdue := [slot for slot in unlimited if slot.assigned_at + timeout <= now]:
                self._mark_long_running(live, overdue)
                return True
            since = min((slot.assigned_at for slot in unlimited), default=now)
        for node in nodes:
            self._idle_since[node] = min(since, self._idle_since.get(node, since))
            self._timeouts[node] = timeout
        reservation.times_out_at = since + timeout
        return False

    def _mark_long_running(self, live: LiveJob, slots: list[LiveSlot]) -> None:
        # If tasks that each outlast the timeout kept overtaking the job, it would never start. So whenever it times
        # out behind a task that an earlier timeout let in, its next reservation lasts twice as long.
        if live.first_timeout_at is None:
            live.first_timeout_at = self._now
        elif any(slot.assigned_at >= live.first_timeout_at for slot in slots):
            live.times_overtaken += 1
        self._uncontested.occupy(slots)
        for slot in slots:
            self._ledger.mark_long_running(slot, self._now)

    def _add(self, reservation: Reservation) -> None:
        shape = reservation.live.job.policy.shape
        for position, node in enumerate(reservation.slots_on):
            needed = reservation.amounts_on(node)
            awaited = {
                resource: needed[resource]
                for resource in reservation.shortfall(self.available, node)
                if position == 0 or not isinstance(resource, str)
            }
            self._uncontested.withhold(node, awaited, shape)
        for node, withheld in reservation.withheld.items():
            self.available.withhold(node, withheld, shape)
        self.made.append(reservation)


def _subqueue_of(live: LiveJob) -> tuple[str, SlotRequest]:
    return live.job.user, SlotRequest.for_job(live.job)
