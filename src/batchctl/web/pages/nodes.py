"""All nodes together, or one: how much is in use now and was over time, and which jobs hold it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from starlette.responses import Response

from batchctl import units
from batchctl.api.access import for_readers
from batchctl.app.usage import Holder, Usage
from batchctl.core.errors import NotFound, echo
from batchctl.core.nodes import NodeView
from batchctl.core.records import Job
from batchctl.core.spec import MILLI, Shape
from batchctl.store.views import JobView
from batchctl.web.visits import Visit, route

_SPANS = {"10m": 600, "1h": 3600, "6h": 6 * 3600, "24h": 86_400, "7d": 7 * 86_400}
_NODES_SHOWN = 50
_HOLDERS_SHOWN = 50


@dataclass(frozen=True, slots=True)
class Total:
    """One resource of some nodes."""

    name: str
    amount_in: Callable[[Shape], int]
    words: Callable[[int], str]
    used: int
    offered: int

    def outline(self, usage: Usage) -> str:
        """The points of a polygon, in a box that is one unit wide for each step and one unit high."""
        shares = [min(self.amount_in(mean) / self.offered, 1) for mean in usage.means]
        corners = (f"{step},{1 - share:.3f} {step + 1},{1 - share:.3f}" for step, share in enumerate(shares))
        return f"0,1 {' '.join(corners)} {len(shares)},1"

    def mean(self, usage: Usage) -> float:
        return sum(map(self.amount_in, usage.means)) / len(usage.means) / self.offered


def _wholes(milli: int) -> str:
    return units.number(milli / MILLI)


_RESOURCES: list[tuple[str, Callable[[Shape], int], Callable[[int], str]]] = [
    ("CPUs", lambda shape: shape.cpu_milli, _wholes),
    ("Memory", lambda shape: shape.memory, units.size),
    ("GPUs", lambda shape: shape.gpu_milli, _wholes),
]


def totals_of(nodes: Sequence[NodeView]) -> list[Total]:
    """Of the resources that they offer."""
    offered, used = [view.node.capacity.shape for view in nodes], [view.used for view in nodes]
    totals = (Total(name, of, words, sum(map(of, used)), sum(map(of, offered))) for name, of, words in _RESOURCES)
    return [total for total in totals if total.offered]


@for_readers
async def show(visit: Visit) -> Response:
    queries, name = visit.app.queries, visit.text("node") or None
    nodes = [node for node in visit.app.nodes.all() if name in (None, node.name)]
    if name and not nodes:
        raise NotFound(f"there is no node {echo(name)}. `batchctl nodes` lists the nodes.")
    holders, start = visit.app.surveys.holders(name), visit.number("from")
    return visit.render(
        "nodes.html",
        name=name,
        node_count=len(nodes),
        nodes={node.name: totals_of([node]) for node in nodes[start : start + _NODES_SHOWN]},
        later=start + _NODES_SHOWN if len(nodes) > start + _NODES_SHOWN else None,
        totals=totals_of(nodes),
        gpus=_holders_by_gpu(nodes[0], holders) if len(nodes) == 1 else {},
        holders=holders[:_HOLDERS_SHOWN],
        holder_count=len(holders),
        views=_views_of(visit, holders[:_HOLDERS_SHOWN]),
        resources=[] if name else queries.resources(),
        spans=_SPANS,
        span=(span := visit.choice("span", _SPANS, _SPANS["1h"])),
        usage=visit.latest(await visit.app.surveys.usage(name, span)),
    )


def _views_of(visit: Visit, holders: list[Holder]) -> dict[int, JobView]:
    """A job can hold a slot an instant before it is committed, and has no view then."""
    queries = visit.app.queries
    return {job_id: queries.view(job_id) for job_id in queries.find([holder.job.id for holder in holders])}


def _holders_by_gpu(node: NodeView, holders: list[Holder]) -> dict[str, list[Job]]:
    jobs: dict[str, dict[int, Job]] = defaultdict(dict)
    for holder in holders:
        for gpu in {gpu for slot in holder.slots for gpu in slot.gpus}:
            jobs[gpu][holder.job.id] = holder.job
    return {gpu: list(jobs[gpu].values()) for gpu in node.node.capacity.gpus}


ROUTES = [route("/nodes", show), route("/nodes/{node:path}", show)]
