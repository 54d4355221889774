"""Chooses the node and the GPUs of each new slot."""

from collections import deque
from collections.abc import Iterator
from itertools import islice

from batchctl.core.state.capacity import FreeCapacity, Place, take_places
from batchctl.core.state.live import LiveJob
from batchctl.core.state.reservations import Reservations
from batchctl.core.state.subqueues import SlotRequest
from batchctl.spec.spec import Policy, Shape


class Placer:
    """Hands out the capacity that is free and not reserved, during one dispatch."""

    def __init__(self, reservations: Reservations) -> None:
        self._reservations = reservations
        self._available = reservations.available
        # Capacity only shrinks during a dispatch, so a node that is too full for a shape is not tried again.
        self._nodes_left: dict[Shape, deque[str]] = {}
        self._places_by_rule: dict[int, Iterator[Place]] = {}  # by job

    def fits(self, request: SlotRequest) -> bool:
        if request.slots > 1:
            return self._available.holds(request.shape, request.slots)
        return self._first_fit(request.shape) is not None

    def take(self, live: LiveJob) -> list[Place]:
        """Takes capacity for the job's next slot, or for its whole gang. Returns no places if that does not fit."""
        policy = live.job.policy
        if policy.is_gang:
            return _take_all_or_none(self._available, live)
        if has_placement_rule(policy):
            return self._take_by_rule(live)
        node = self._first_fit(policy.shape)
        if node is None:
            return []
        return [self._available.take_place(node, policy.shape)]

    def take_for_backfill(self, live: LiveJob) -> list[Place]:
        """Takes reserved capacity, if the task's time limit ends before the job that reserved it can start."""
        capacity = self._reservations.backfill_capacity(SlotRequest.for_job(live.job).time_limit)
        if capacity is None:
            return []
        places = _take_all_or_none(capacity, live)
        for place in places:
            self._available.take(place.node, place.gpus, live.job.policy.shape)
            self._places_by_rule.pop(live.job.id, None)  # Its count of the job's slots on each node is out of date.
        return places

    def _first_fit(self, shape: Shape) -> str | None:
        available = self._available
        if shape.named and available.named_shortfall(shape):
            return None
        nodes = self._nodes_left.get(shape)
        if nodes is None:
            nodes = self._nodes_left[shape] = deque(available.open_to(shape))
        while nodes and not available.nodes[nodes[0]].fits(shape):
            nodes.popleft()
        return nodes[0] if nodes else None

    def _take_by_rule(self, live: LiveJob) -> list[Place]:
        job = live.job
        if job.id not in self._places_by_rule:
            self._places_by_rule[job.id] = take_places(self._available, job.policy, live.slots_on)
        return list(islice(self._places_by_rule[job.id], 1))


def has_placement_rule(policy: Policy) -> bool:
    return bool(policy.placement or policy.max_per_node)


def _take_all_or_none(capacity: FreeCapacity, live: LiveJob) -> list[Place]:
    policy = live.job.policy
    if not capacity.holds(policy.shape, policy.min_slots, policy.max_per_node):
        return []
    return list(islice(take_places(capacity, policy, live.slots_on), policy.min_slots))
