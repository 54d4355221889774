"""How much of each resource some nodes offer, and how much of it is held."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from batchctl import units
from batchctl.app.dashboard.usage import Usage
from batchctl.core.nodes import NodeState, NodeView
from batchctl.core.specs.spec import MILLI, Shape
from batchctl.web.charts import Area


@dataclass(frozen=True, slots=True)
class Total:
    name: str
    amount_in: Callable[[Shape], int]
    words: Callable[[int], str]
    used: int
    offered: int

    def over_time(self, usage: Usage) -> Area:
        return Area(usage.since, list(map(self.amount_in, usage.held)), self.offered)


def _wholes(milli: int) -> str:
    return units.number(milli / MILLI)


_RESOURCES: list[tuple[str, Callable[[Shape], int], Callable[[int], str]]] = [
    ("CPUs", lambda shape: shape.cpu_milli, _wholes),
    ("Memory", lambda shape: shape.memory, units.size),
    ("GPUs", lambda shape: shape.gpu_milli, _wholes),
]


def totals_of(nodes: Sequence[NodeView]) -> list[Total]:
    """Of the resources that the living among them offer."""
    living = [view for view in nodes if view.state is not NodeState.DEAD]
    offered, used = [view.node.capacity.shape for view in living], [view.used for view in living]
    totals = (Total(name, of, words, sum(map(of, used)), sum(map(of, offered))) for name, of, words in _RESOURCES)
    return [total for total in totals if total.offered]


def taken_of(nodes: Sequence[NodeView]) -> Shape:
    """What work that is not ours holds."""
    taken = [view.node.taken for view in nodes if view.state is not NodeState.DEAD]
    return Shape(
        sum(one.cpu_milli for one in taken), sum(one.memory for one in taken), sum(one.gpu_milli for one in taken)
    )
