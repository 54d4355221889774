"""How nodes come, go and are drained."""

from enum import StrEnum, auto

from msgspec import Struct

from batchctl.core.model.cluster import NOTHING, Cluster, Drain, Node
from batchctl.core.model.decision import Recall, Stop
from batchctl.core.model.records import StopReason
from batchctl.core.scheduler.gpus import seal_slots_on_busy_gpus
from batchctl.core.state.live import LiveSlot
from batchctl.core.state.state import State
from batchctl.errors import NotFound, WrongState, quoted
from batchctl.spec.spec import Shape


class NodeState(StrEnum):
    RUNNING = auto()
    IDLE = auto()
    DRAINING = auto()
    DEAD = auto()


class NodeView(Struct, frozen=True):
    name: str
    node: Node
    state: NodeState
    used: Shape
    drain: Drain | None


def view_of(state: State, name: str) -> NodeView:
    node, drain = _named(state, name), state.drains.get(name)
    if node.is_dead:
        return NodeView(name, node, NodeState.DEAD, NOTHING, None)
    used = state.ledger.used_on(name)
    node_state = NodeState.DRAINING if drain else NodeState.IDLE if used == NOTHING else NodeState.RUNNING
    return NodeView(name, node, node_state, used, drain)


def on_cluster(state: State, cluster: Cluster) -> None:
    state.cluster = cluster
    seal_slots_on_busy_gpus(state)
    if cluster.nodes:
        for forgotten in state.asked_drains.keys() - cluster.nodes.keys() - state.slots.by_node.keys():
            del state.asked_drains[forgotten]
            state.decision.drains[forgotten] = None
    state.update_nodes()


def on_drain(state: State, name: str, deadline: float | None) -> None:
    _alive(state, name)
    state.asked_drains[name] = state.decision.drains[name] = Drain(deadline)
    state.update_nodes()


def on_undrain(state: State, name: str) -> None:
    if _alive(state, name).drain:
        raise WrongState(f"Ray itself is draining {name}, and that cannot be taken back.", field="name")
    if state.asked_drains.pop(name, None):
        state.decision.drains[name] = None
        state.update_nodes()


def enforce_drains(state: State, now: float) -> None:
    for name in state.drains.keys() & state.slots.by_node.keys():
        for slot in state.slots.by_node[name]:
            _evict(state, slot, state.drains[name].is_due(now))


def next_deadline(state: State, now: float) -> float | None:
    deadlines = (drain.deadline for drain in state.drains.values())
    return min((deadline for deadline in deadlines if deadline is not None and deadline > now), default=None)


def _evict(state: State, slot: LiveSlot, is_due: bool) -> None:
    # Once a gang has its slots, all of its tasks start. Otherwise the whole gang would have to start over.
    order = Stop if is_due else None if slot.live.job.policy.is_gang else Recall
    slot.is_sealed = True
    if order and order is not slot.drain_order:
        slot.drain_order = order
        for attempt in reversed(slot.attempts()):
            if is_due:
                state.stop_attempt(attempt, StopReason.DRAINED)
            else:
                state.decision.orders.append(Recall(attempt.id))


def _named(state: State, name: str) -> Node:
    if (node := state.cluster.nodes.get(name)) is None:
        raise NotFound(f"there is no node {quoted(name)}. `batchctl nodes` lists them.", field="name")
    return node


def _alive(state: State, name: str) -> Node:
    if (node := _named(state, name)).is_dead:
        raise WrongState(f"the node {name} is dead.", field="name")
    return node
