"""How nodes come, go and are drained."""

from enum import StrEnum, auto

from msgspec import Struct

from batchctl.core.model.cluster import NOTHING, Cluster, Drain, Node
from batchctl.core.model.decision import Recall, Stop
from batchctl.core.model.records import StopReason
from batchctl.core.scheduler.gpus import seal_slots_on_busy_gpus
from batchctl.core.state.live import earliest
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
    if drain:
        node_state = NodeState.DRAINING
    elif used == NOTHING:
        node_state = NodeState.IDLE
    else:
        node_state = NodeState.RUNNING
    return NodeView(name, node, node_state, used, drain)


def on_cluster(state: State, cluster: Cluster) -> None:
    """Takes the engine's new list of nodes, and forgets the drains of nodes that are gone."""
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
    """Recalls the attempts that have not started on draining nodes, and stops the others at the drain's deadline."""
    for name in state.drains.keys() & state.slots.by_node.keys():
        is_due = state.drains[name].is_due(now)
        for slot in state.slots.by_node[name]:
            slot.is_sealed = True
            if is_due and slot.drain_order is not Stop:
                slot.drain_order = Stop
                state.stop_slot(slot, StopReason.DRAINED)
            # A gang is not recalled, as the return of one task would make all of them start over.
            elif not is_due and slot.drain_order is not Recall and not slot.live.job.policy.is_gang:
                slot.drain_order = Recall
                state.decision.recall([attempt.id for attempt in slot.attempts()])


def next_deadline(state: State, now: float) -> float | None:
    """The first deadline of a drain that is still to come."""
    return earliest([drain.deadline for drain in state.drains.values() if not drain.is_due(now)])


def _named(state: State, name: str) -> Node:
    if (node := state.cluster.nodes.get(name)) is None:
        raise NotFound(f"there is no node {quoted(name)}. `batchctl nodes` lists them.", field="name")
    return node


def _alive(state: State, name: str) -> Node:
    if (node := _named(state, name)).is_dead:
        raise WrongState(f"the node {name} is dead.", field="name")
    return node
