"""Hands free room to waiting jobs, in the order of the queue.

A job that has no room keeps what it will need, and those behind it get only what is left. So none can delay it.
"""

from batchctl.core import dependencies, leases
from batchctl.core.ending import stop
from batchctl.core.ledger import Ledger
from batchctl.core.records import Failure, FailureKind, Slot
from batchctl.core.room import Part, Resource, Room, amounts
from batchctl.core.spec import Shape
from batchctl.core.state import State

# How many lanes without room are looked past. Too low leaves room idle behind many different shapes that wait;
# too high makes every commit slow then.
_LOOK_PAST = 32


def dispatch(state: State, now: float) -> None:
    """Runs once before each commit, after all its inputs: a slot is never given to a job that they stop."""
    blocked = state.blocked = []
    room = state.ledger.room.copy()
    with state.queue.passing_over() as pass_over:
        while len(blocked) < _LOOK_PAST and (job_id := state.queue.first()) is not None:
            live = state.live[job_id]
            job, shape = live.job, live.job.policy.shape
            if node := room.node_for(shape):
                slot = Slot(live.next_slot, node, room.gpus_for(node, shape))
                room.take(node, slot.gpus, shape)
                state.queue.note_served(job)
                leases.extend(state, live, slot, now)
                continue
            # It did fit the nodes of an earlier server. What runs of it may finish first.
            if not live.on_nodes and (problem := state.ledger.node_misfit(shape)):
                stop(state, live, Failure(FailureKind.UNSCHEDULABLE, problem), now)
                dependencies.settle(state, now)
                continue
            if state.ledger.room.node_for(shape):
                for ahead in blocked:
                    state.queue.give_claim(ahead)
            pass_over(job)
            if node := state.ledger.likeliest_node(shape):  # Otherwise no slot's end could make room.
                blocked.append(job)
                if state.ledger.room.is_full:
                    break
                _keep_room(state.ledger, room, node, shape)
    leases.review(state, now)


def _keep_room(ledger: Ledger, room: Room, node: str, shape: Shape) -> None:
    """A slot that holds what the shape lacks must end before it can start. What that is sure to free is not kept."""
    kept, needed = amounts(shape), amounts(shape)
    for lacking in ledger.room.lacking(node, shape):
        holders = [amounts(holder) for holder in ledger.holders(node, lacking)]
        for resource, amount in needed.items():
            sure_to_be_freed = min((holder.get(resource, 0) for holder in holders), default=0)
            kept[resource] = min(kept[resource], max(amount - sure_to_be_freed, 0))
    gpus = room.gpus_for(node, shape) or tuple(room.nodes[node].gpu_milli)
    room.take(node, gpus, _shape_of(kept, shape.gpu_milli))


def _shape_of(kept: dict[Resource, int], gpu_milli: int) -> Shape:
    named = tuple((name, amount) for name, amount in kept.items() if isinstance(name, str))
    return Shape(kept[Part.CPUS], kept.get(Part.MEMORY, 0), gpu_milli, named)
