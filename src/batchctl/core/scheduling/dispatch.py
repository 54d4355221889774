"""Hands free room to waiting jobs, in the order of the queue.

A job that has no room keeps what it will need, and those behind it get only what is left. So none can delay it.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from batchctl.core import pools
from batchctl.core.jobs import dependencies
from batchctl.core.jobs.ending import stop
from batchctl.core.live import LiveJob
from batchctl.core.records import Failure, FailureKind, Slot
from batchctl.core.scheduling import leases, misfits
from batchctl.core.scheduling.ledger import Ledger
from batchctl.core.scheduling.placement import Place, gang_places, places
from batchctl.core.scheduling.room import Part, Resource, Room, amounts
from batchctl.core.specs.spec import Policy, Shape
from batchctl.core.state import State

# How many lanes without room are looked past. Too low leaves room idle behind many different shapes that wait;
# too high makes every commit slow then.
_LOOK_PAST = 32


def dispatch(state: State, now: float) -> None:
    """Runs once before each commit, after all its inputs: a slot is never given to a job that they stop."""
    state.blocked = []
    if state.queue.first() is not None:
        _serve_queue(state, state.ledger.room.copy(), now)
    leases.review(state, now)
    if state.blocked or state.drains:  # Then some room is kept or closed, which only the ledger knows.
        state.decision.pinned.update(state.decision.starts)


def _serve_queue(state: State, room: Room, now: float) -> None:
    ledger, blocked = state.ledger, state.blocked
    searches: dict[int | Shape, Iterator[Place]] = {}
    with state.queue.passing_over() as pass_over:
        while len(blocked) < _LOOK_PAST and (job_id := state.queue.first()) is not None:
            live = state.live[job_id]
            job, policy = live.job, live.job.policy
            # Jobs of one shape share a search if any node will do, or each would go through the full ones again.
            seeker = job_id if _minds_where(policy) else policy.shape
            if seeker not in searches:
                searches[seeker] = places(room, policy, live.slots_on)
            if _has_room_for_all(room, policy) and _start(state, live, searches[seeker], now):
                continue

            # It did fit the nodes of an earlier server. What runs of it may finish first.
            if state.cluster.is_fixed and not live.on_nodes and (misfit := misfits.of_nodes(ledger, policy)):
                failure = Failure(FailureKind.UNSCHEDULABLE, misfit.problem)
                if pool := state.pool_of(live):
                    pools.halt(state, pool, replace(failure, message=f"each worker {misfit.need}"), now)
                else:
                    stop(state, live, failure, now)
                dependencies.settle(state, now)
                continue
            if blocked and _would_fit(ledger, live):
                for ahead in blocked:
                    state.queue.give_claim(ahead)
            pass_over(job)
            if _can_get_room(ledger, live):
                blocked.append(job)
                if not ledger.room.open or state.queue.first() is None:
                    break
                _keep_room(ledger, room, live)


def _minds_where(policy: Policy) -> bool:
    return bool(policy.placement or policy.max_per_node)


def _has_room_for_all(room: Room, policy: Policy) -> bool:
    return not policy.is_gang or len(gang_places(room, policy)) == policy.task_count


def _start(state: State, live: LiveJob, search: Iterator[Place], now: float) -> bool:
    """Gives the job one more slot, or all those of its gang. Returns whether there was room."""
    job = live.job
    for _ in range(job.policy.least_slots):
        if (place := next(search, None)) is None:
            return False
        state.queue.note_served(job)
        leases.extend(state, live, Slot(live.next_slot, *place), now)
    if _minds_where(job.policy):
        state.decision.pinned.add(job.id)
    return True


def _would_fit(ledger: Ledger, live: LiveJob) -> bool:
    """But for the room that is kept."""
    policy = live.job.policy
    if policy.is_gang:
        return _has_room_for_all(ledger.room, policy)
    return any(live.may_use(node) and ledger.room.fits(node, policy.shape) for node in ledger.room.open)


def usable_nodes(ledger: Ledger, live: LiveJob) -> Iterator[str]:
    """Those on which the job would get its next slot if they had room."""
    able = ledger.able_nodes(live.job.policy.shape)
    return (node for node in able if not ledger.room.nodes[node].is_closed and live.may_use(node))


def likeliest_node(ledger: Ledger, live: LiveJob) -> str:
    """Of the usable nodes, the one that is closest to having room."""
    return next(filter(live.may_use, ledger.likeliest_nodes(live.job.policy.shape)))


def _can_get_room(ledger: Ledger, live: LiveJob) -> bool:
    """Whether the end of other slots could make some."""
    policy = live.job.policy
    if misfits.of_named(ledger, policy):
        return False
    if policy.is_gang:
        return _has_room_for_all(ledger.idle.copy(usable_nodes(ledger, live)), policy)
    return any(usable_nodes(ledger, live))


def _keep_room(ledger: Ledger, room: Room, live: LiveJob) -> None:
    policy = live.job.policy
    if policy.is_gang:
        freest = sorted(usable_nodes(ledger, live), key=lambda node: -ledger.room.nodes[node].cpu_milli)
        for place in gang_places(ledger.idle.copy(freest), replace(policy, placement=None)):
            room.take(*place, policy.shape)
    else:
        node = likeliest_node(ledger, live)
        kept = _not_sure_to_be_freed(ledger, node, policy.shape)
        room.take(node, room.gpus_for(node, kept) or tuple(room.nodes[node].gpu_milli), kept)


def _not_sure_to_be_freed(ledger: Ledger, node: str, shape: Shape) -> Shape:
    """A slot that holds what the shape lacks must end before it can start. What that will free need not be kept."""
    kept, needed = amounts(shape), amounts(shape)
    for lacking in ledger.room.lacking(node, shape):
        holders = [amounts(holder) for holder in ledger.holders(node, lacking)]
        for resource, amount in needed.items():
            sure_to_be_freed = min((holder.get(resource, 0) for holder in holders), default=0)
            kept[resource] = min(kept[resource], max(amount - sure_to_be_freed, 0))
    return _shape_of(kept, shape.gpu_milli)


def _shape_of(kept: dict[Resource, int], gpu_milli: int) -> Shape:
    named = tuple((name, amount) for name, amount in kept.items() if isinstance(name, str))
    return Shape(kept[Part.CPUS], kept.get(Part.MEMORY, 0), gpu_milli, named)
