"""Hands free capacity to waiting jobs, in the order of the queue, and sums up what is left for an autoscaler.

A blocked job evicts or reserves what it will need, and the jobs behind it get the rest. Jobs that can do none of that
are skipped, so a dispatch does not take longer for a longer queue.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from itertools import islice

from batchctl.core.model.cluster import Demand
from batchctl.core.model.records import Attempt, Slot
from batchctl.core.scheduler import job_prefetch, task_prefetch
from batchctl.core.scheduler.preemption import Preemption
from batchctl.core.state.capacity import FreeCapacity, Place, Resource, amounts, gang_places, places
from batchctl.core.state.live import LiveJob
from batchctl.core.state.queue import Cause
from batchctl.core.state.state import State
from batchctl.core.state.subqueues import Need
from batchctl.spec.spec import Policy, Shape

_MOST_NODES_TO_PARK_ON = 16  # A lane that many nodes could hold would be woken in nearly every commit.
_JOBS_IN_DEMAND = 1000  # More would only ask for nodes that the next round asks for anyway.


def dispatch(state: State, now: float) -> None:
    """Starts queued tasks. It runs after all of a commit's inputs, so no job that they stop gets a slot."""
    for name in state.decision.totals:
        state.queue.wake((Cause.NAMED_RESOURCE, name))
    if state.fair_share.decay(now):
        state.queue.rerank_users()
    if (first := state.queue.first()) is not None:
        _Dispatch(state, state.live[first].job.policy.priority, now).run()
    task_prefetch.review(state, now)
    job_prefetch.review(state, now)
    # The engine knows nothing of reservations or drains, so it must not choose the nodes.
    if state.reservations.made or state.drains:
        state.decision.pinned.update(state.decision.starts)


class _Dispatch:
    def __init__(self, state: State, priority: int, now: float) -> None:
        self._state = state
        self._priority = priority  # No job that is still to come has a higher one.
        self._preemption = Preemption(state, now) if state.index.preemptible else None
        self._now = now
        self._reservations = state.reservations
        self._available = state.reservations.available
        # Capacity only shrinks during a dispatch. So a rejected need stays so, and no full node is tried twice.
        self._rejected: set[Need] = set()
        self._nodes_left: dict[Shape, deque[str]] = {}
        self._places: dict[int, Iterator[Place]] = {}  # of the jobs that have a placement rule

    def run(self) -> None:
        state, unserved = self._state, []
        while (job_id := state.queue.search(self._accepts)) is not None:
            live = state.live[job_id]
            self._priority = live.job.policy.priority
            try:
                if self._is_limit_promised(live):
                    state.queue.skip(live.job)
                    continue
                if self._start(live) or self._backfill(live) or self._evict_for(live):
                    continue
                state.queue.skip(live.job)
                reservation = self._reservations.reserve(live)
            except Exception as error:
                raise task_prefetch.SchedulingError(job_id) from error
            if reservation is None:
                unserved.append(job_id)
                continue
            if reservation.withheld:
                self._keep_places()
            if not state.ledger.free.open and not self._may_evict(self._priority):
                break
        for job_id in (*unserved, *state.queue.end_search()):
            live = state.live[job_id]
            # The end of any task could make an eviction enough, so a job that may evict is not parked.
            if not self._may_evict(live.job.policy.priority) and (causes := _what_it_waits_for(state, live)):
                state.queue.park(live.job, causes)

    def _accepts(self, need: Need) -> bool:
        """Whether a job with this need could start, evict or reserve."""
        if need in self._rejected:
            return False
        if self._fits(need) or self._reservations.could_reserve(need):
            return True
        if (capacity := self._reservations.backfill_capacity(need.time_limit)) and capacity.holds(
            need.shape, need.slots
        ):
            return True
        if self._preemption and self._preemption.could_help(need, self._priority):
            return True
        self._rejected.add(need)
        return False

    def _may_evict(self, priority: int) -> bool:
        return self._preemption is not None and self._preemption.is_open_to(priority)

    def _is_limit_promised(self, live: LiveJob) -> bool:
        """Whether the job would use up the part of its user's limit that a job needs for which tasks were evicted."""
        return self._preemption is not None and self._preemption.slots_left(live) < live.job.policy.min_slots

    def _evict_for(self, live: LiveJob) -> bool:
        if not (self._preemption and self._preemption.preempt_for(live)):
            return False
        self._keep_places()
        self._state.queue.set_aside(live.job)  # The next job of its lane may evict too.
        return True

    def _keep_places(self) -> None:
        """For a job that has reserved, and for the blocked jobs ahead, which it would otherwise overtake.

        Prefetched jobs are ahead too, but have no place in the queue to keep. So this waits until they have gone.
        """
        for one in () if self._state.prefetched_jobs else self._reservations.made:
            self._state.queue.note_reserved(one.live.job)

    def _fits(self, need: Need) -> bool:
        if need.slots > 1:
            return self._available.holds(need.shape, need.slots)
        return self._first_fit(need.shape) is not None

    def _first_fit(self, shape: Shape) -> str | None:
        available = self._available
        if shape.named and available.named_shortfall(shape):
            return None
        if (nodes := self._nodes_left.get(shape)) is None:
            nodes = self._nodes_left[shape] = deque(available.open_to(shape))
        while nodes and not available.nodes[nodes[0]].fits(shape):
            nodes.popleft()
        return nodes[0] if nodes else None

    def _start(self, live: LiveJob) -> bool:
        """Gives the job one more slot, or all those of its gang. Returns whether they fitted."""
        job, policy, available = live.job, live.job.policy, self._available
        if policy.is_gang:
            found = _places_in(available, live)
        elif _has_placement_rule(policy):
            if job.id not in self._places:
                self._places[job.id] = places(available, policy, live.slots_on)
            found = list(islice(self._places[job.id], 1))
        elif (node := self._first_fit(policy.shape)) is not None:
            found = [Place(node, available.nodes[node].gpus_for(policy.shape))]
            available.take(*found[0], policy.shape)
        else:
            return False
        for place in found:
            self._add_slot(live, place)
        return bool(found)

    def _backfill(self, live: LiveJob) -> bool:
        capacity = self._reservations.backfill_capacity(Need.of(live.job).time_limit)
        found = _places_in(capacity, live) if capacity else []
        for place in found:
            self._available.take(*place, live.job.policy.shape)
            live.slots[self._add_slot(live, place)].is_sealed = True  # A second task might not end in time.
            self._places.pop(live.job.id, None)  # Its count of the job's slots on each node is out of date.
        return bool(found)

    def _add_slot(self, live: LiveJob, place: Place) -> Slot:
        state, slot = self._state, Slot(self._state.slots.next_number, *place)
        state.queue.note_served(live.job)
        self._reservations.on_started(live, place.node)
        if self._preemption:
            self._preemption.note_started(place, live.job.policy.shape)
        task_prefetch.assign(state, live, slot, self._now)
        job_prefetch.offer(state, live.slots[slot], self._now)
        if _has_placement_rule(live.job.policy):
            state.decision.pinned.add(live.job.id)
        return slot


def _has_placement_rule(policy: Policy) -> bool:
    return bool(policy.placement or policy.max_per_node)


def _places_in(capacity: FreeCapacity, live: LiveJob) -> list[Place]:
    """Takes capacity for one slot, or for a whole gang, or takes none."""
    policy = live.job.policy
    if not capacity.holds(policy.shape, policy.min_slots, policy.max_per_node):
        return []
    return list(islice(places(capacity, policy, live.slots_on), policy.min_slots))


def _what_it_waits_for(state: State, live: LiveJob) -> list[Hashable]:
    """The causes of which one must occur before the job can start. Empty if the job should not be parked."""
    policy, free = live.job.policy, state.ledger.free
    if lacking := free.named_shortfall(policy.shape, policy.min_slots):
        return [(Cause.NAMED_RESOURCE, next(iter(lacking)))]
    if not (policy.shape.require or policy.max_per_node):
        return []
    nodes = list(islice(state.ledger.usable_nodes(live), _MOST_NODES_TO_PARK_ON + 1))
    if len(nodes) > _MOST_NODES_TO_PARK_ON or free.copy(nodes).holds(
        policy.shape, policy.min_slots, policy.max_per_node
    ):
        return []
    return [Cause.LAYOUT, *((Cause.NODE, node) for node in nodes)]


def fill_workers(state: State, pool: str, free: Sequence[Attempt], now: float) -> None:
    """Gives the jobs that wait for this pool a slot inside each of these running attempts."""
    hosts = [(worker.id, worker.slot) for worker in free if worker.slot]
    while hosts and (job_id := (queue := state.index.queue_of(pool)).first()) is not None:
        live = state.live[job_id]
        # In turns: a worker that is slow to ask or to leave returns its task, and another must get it then.
        worker_id, host = hosts.pop(state.slots.next_number % len(hosts))
        queue.note_served(live.job)
        task_prefetch.assign(state, live, Slot(state.slots.next_number, host.node, host.gpus, str(worker_id)), now)


def demand(state: State) -> list[Demand]:
    """The work that more nodes would start."""
    alike: Counter[Shape] = Counter()
    others = []
    named = dict(state.ledger.free.named)
    asked: defaultdict[str, Counter[Resource]] = defaultdict(Counter)  # by user
    for job_id in islice(state.queue.waiting(), _JOBS_IN_DEMAND):
        live = state.live[job_id]
        policy = live.job.policy
        wanted = min(live.job.unfinished - len(live.on_nodes), live.job.max_slots - len(live.slots))
        # No new node helps a task that waits for its user's limit, or for a named resource.
        wanted = min(wanted, state.limits.slots_left(live.job.user, policy.shape, asked[live.job.user]))
        count = min([wanted, *(named.get(name, 0) // each for name, each in policy.shape.named)])
        if count < policy.min_slots:
            continue
        for name, each in policy.shape.named:
            named[name] -= count * each
        asked[live.job.user].update({one: count * each for one, each in amounts(policy.shape).items()})
        if policy.is_gang:
            count -= len(gang_places(state.ledger.free, policy))
        if policy.is_gang or policy.max_per_node:
            others.append(Demand(policy.shape, count, policy.is_gang, policy.max_per_node))
        else:
            alike[policy.shape] += count
    return [*(Demand(shape, count) for shape, count in alike.items()), *(one for one in others if one.count)]
