"""What a dispatch does for a job that does not fit, and what such jobs ask of an autoscaler.

The job evicts preemptible tasks if it may. Otherwise it reserves the capacity that it will need, and the jobs behind
it get the rest. A job that can do neither is parked, if it is known what it waits for.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable
from itertools import islice

from batchctl.core.model.cluster import Demand
from batchctl.core.scheduler.preemption import Preemption
from batchctl.core.state.capacity import Place, Resource, amounts, gang_places
from batchctl.core.state.live import LiveJob
from batchctl.core.state.queue import WakeCause
from batchctl.core.state.state import State
from batchctl.core.state.subqueues import SlotRequest
from batchctl.spec.spec import Shape

_MOST_NODES_TO_PARK_ON = 16  # A job that many nodes could hold would be woken in nearly every commit.
_JOBS_IN_DEMAND = 1000  # More would only ask for nodes that the next round asks for anyway.


class BlockedJobs:
    """The jobs that one dispatch could not start."""

    def __init__(self, state: State, now: float) -> None:
        self.is_nothing_left = False  # No later job of this dispatch could start or evict.
        self._state = state
        self._reservations = state.reservations
        self._preemption = Preemption(state, now) if state.index.preemptible else None
        self._unreserved: list[int] = []

    def can_help(self, request: SlotRequest, priority: int) -> bool:
        """Whether a job with this request could reserve capacity, backfill, or evict other tasks."""
        if self._reservations.could_reserve(request):
            return True
        backfill = self._reservations.backfill_capacity(request.time_limit)
        if backfill and backfill.holds(request.shape, request.slots):
            return True
        return self._preemption is not None and self._preemption.could_help(request, priority)

    def is_limit_promised(self, live: LiveJob) -> bool:
        """Whether what is left of the user's limit is kept for another of their jobs, which has evicted tasks."""
        return self._preemption is not None and self._preemption.slots_left(live) < live.job.policy.min_slots

    def note_started(self, live: LiveJob, place: Place) -> None:
        self._reservations.note_started(live, place.node)
        if self._preemption:
            self._preemption.note_started(place, live.job.policy.shape)

    def evict_or_reserve(self, live: LiveJob) -> None:
        state, job = self._state, live.job
        if self._preemption and self._preemption.preempt_for(live):
            self._keep_queue_positions()
            state.queue.set_aside(job)  # The next job of its subqueue may evict too.
            return

        state.queue.skip(job)
        reservation = self._reservations.reserve(live)
        if reservation is None:
            self._unreserved.append(job.id)
            return
        if reservation.withheld:
            self._keep_queue_positions()
        self.is_nothing_left = not state.ledger.free.open and not self._may_evict(job.policy.priority)

    def park(self) -> None:
        """Ends the search of the queue, and keeps later searches away from jobs that wait for something known."""
        state = self._state
        for job_id in (*self._unreserved, *state.queue.end_search()):
            live = state.live[job_id]
            if self._may_evict(live.job.policy.priority):
                continue  # The end of any task could make an eviction enough.
            if causes := _wake_causes(state, live):
                state.queue.park(live.job, causes)

    def _may_evict(self, priority: int) -> bool:
        return self._preemption is not None and self._preemption.is_open_to(priority)

    def _keep_queue_positions(self) -> None:
        """Keeps every job that has a reservation at the front of the queue, in the present order."""
        if self._state.prefetched_jobs:
            return  # Those are ahead too, but are out of the queue, and would be overtaken if they were recalled.
        for reservation in self._reservations.made:
            self._state.queue.note_reserved(reservation.live.job)


def _wake_causes(state: State, live: LiveJob) -> list[Hashable]:
    """The causes of which one must occur before the job can start. Empty if the job should not be parked."""
    policy, free = live.job.policy, state.ledger.free
    if lacking := free.named_shortfall(policy.shape, policy.min_slots):
        return [(WakeCause.NAMED_RESOURCE, next(iter(lacking)))]
    if not (policy.shape.require or policy.max_per_node):
        return []
    nodes = list(islice(state.ledger.usable_nodes(live), _MOST_NODES_TO_PARK_ON + 1))
    if len(nodes) > _MOST_NODES_TO_PARK_ON:
        return []
    if free.copy(nodes).holds(policy.shape, policy.min_slots, policy.max_per_node):
        return []
    return [WakeCause.LAYOUT, *((WakeCause.NODE, node) for node in nodes)]


def demand(state: State) -> list[Demand]:
    """The slots that the waiting jobs would get if there were more nodes."""
    by_shape: Counter[Shape] = Counter()
    by_job = []
    named_left = dict(state.ledger.free.named)
    asked_by_user: defaultdict[str, Counter[Resource]] = defaultdict(Counter)
    for job_id in islice(state.queue.waiting(), _JOBS_IN_DEMAND):
        live = state.live[job_id]
        job, policy = live.job, live.job.policy
        asked = asked_by_user[job.user]

        count = min(job.unfinished - len(live.on_nodes), job.max_slots - len(live.slots))
        # No new node helps a task that waits for its user's limit, or for a named resource.
        count = min(count, state.limits.slots_left(job.user, policy.shape, asked))
        for name, each in policy.shape.named:
            count = min(count, named_left.get(name, 0) // each)
        if count < policy.min_slots:
            continue
        for name, each in policy.shape.named:
            named_left[name] -= count * each
        for resource, each in amounts(policy.shape).items():
            asked[resource] += count * each

        if policy.is_gang:
            count -= len(gang_places(state.ledger.free, policy))
        if not (policy.is_gang or policy.max_per_node):
            by_shape[policy.shape] += count
        elif count:
            by_job.append(Demand(policy.shape, count, policy.is_gang, policy.max_per_node))
    return [Demand(shape, count) for shape, count in by_shape.items()] + by_job
