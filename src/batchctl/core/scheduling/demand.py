"""Sums up the work that more nodes would start, for an autoscaler."""

from collections import Counter
from itertools import islice

from batchctl.core.cluster import Demand
from batchctl.core.live import LiveJob
from batchctl.core.scheduling.placement import gang_places
from batchctl.core.specs.spec import Shape
from batchctl.core.state import State

_JOBS_LOOKED_AT = 1000  # More would only ask for nodes that the next round asks for anyway.


def demand(state: State) -> list[Demand]:
    alike: Counter[Shape] = Counter()
    others = []
    named = dict(state.ledger.room.named)
    for job_id in islice(state.queue.waiting(), _JOBS_LOOKED_AT):
        live = state.live[job_id]
        policy = live.job.policy
        # No new node helps a task that waits for a named resource.
        count = min([_slots_wanted(live), *(named.get(name, 0) // each for name, each in policy.shape.named)])
        if count < policy.least_slots:
            continue
        for name, each in policy.shape.named:
            named[name] -= count * each
        if policy.is_gang:
            count -= len(gang_places(state.ledger.room, policy))
        if policy.is_gang or policy.max_per_node:
            others.append(Demand(policy.shape, count, policy.is_gang, policy.max_per_node))
        else:
            alike[policy.shape] += count
    return [*(Demand(shape, count) for shape, count in alike.items()), *(one for one in others if one.count)]


def _slots_wanted(live: LiveJob) -> int:
    return min(live.job.unfinished - len(live.on_nodes), live.job.policy.most_slots - len(live.leases))
