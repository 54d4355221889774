"""All nodes together, or one: how much is in use now and was over time, and who holds it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from starlette.responses import Response

from batchctl import units
from batchctl.api.auth import for_admins, for_readers
from batchctl.app.access import visibility
from batchctl.app.dashboard.live_views import Holder
from batchctl.app.dashboard.summaries import Usage
from batchctl.core.inputs.nodes import NodeState, NodeView
from batchctl.core.model.records import Job
from batchctl.spec.spec import MILLI, Shape
from batchctl.web.charts import Area
from batchctl.web.request import PageRequest, route

_PAGE_SIZE = 50
_HOLDERS_SHOWN = 20
_STATES = {str(state): state for state in NodeState}


@dataclass(frozen=True, slots=True)
class Total:
    """How much of one resource some nodes offer, and how much of it is held."""

    name: str
    amount_in: Callable[[Shape], int]
    format: Callable[[int], str]
    used: int
    offered: int

    def over_time(self, usage: Usage) -> Area:
        return Area(usage.since, list(map(self.amount_in, usage.held)), self.offered)


def _format_milli(milli: int) -> str:
    return units.number(milli / MILLI)


_RESOURCES: list[tuple[str, Callable[[Shape], int], Callable[[int], str]]] = [
    ("CPUs", lambda shape: shape.cpu_milli, _format_milli),
    ("Memory", lambda shape: shape.memory, units.size),
    ("GPUs", lambda shape: shape.gpu_milli, _format_milli),
]


def totals_of(nodes: Sequence[NodeView]) -> list[Total]:
    """Dead nodes are left out, and so are resources that no node offers."""
    living = [view for view in nodes if view.state is not NodeState.DEAD]
    totals = []
    for name, amount_in, format in _RESOURCES:
        if offered := sum(amount_in(view.node.capacity.shape) for view in living):
            used = sum(amount_in(view.used) for view in living)
            totals.append(Total(name, amount_in, format, used, offered))
    return totals


def _held_by_other_work(nodes: Sequence[NodeView]) -> Shape:
    """The resources that other work on Ray holds."""
    taken = [view.node.taken for view in nodes if view.state is not NodeState.DEAD]
    return Shape(
        sum(one.cpu_milli for one in taken), sum(one.memory for one in taken), sum(one.gpu_milli for one in taken)
    )


@for_readers
async def show_all(request: PageRequest) -> Response:
    await request.app.nodes.refresh_gpus()
    nodes = request.app.nodes.all()
    state, text = request.choice("state", _STATES, None), request.text("q").casefold()
    matching = [view for view in nodes if _matches(view, text)]
    found = [view for view in matching if state in (None, view.state)]
    shown, later = request.page_of(found, _PAGE_SIZE)
    return await _render(
        request,
        "nodes.html",
        nodes,
        None,
        counts=Counter(view.state for view in matching),
        states=NodeState,
        found=len(found),
        rows=[(view, totals_of([view])) for view in shown],
        later=later,
        resources=request.app.nodes.resources(),
    )


@for_readers
async def show(request: PageRequest) -> Response:
    await request.app.nodes.refresh_gpus()
    view = request.app.nodes.named(request.text("node"))
    return await _render(request, "node.html", [view], view.name)


async def _render(
    request: PageRequest, template: str, nodes: list[NodeView], name: str | None, **values: object
) -> Response:
    """Renders a template that imports node_parts.html."""
    jobs = request.app.jobs
    holders = request.app.live_views.holders(name)
    gpus = _holders_by_gpu(nodes[0], holders) if len(nodes) == 1 and nodes[0].state is not NodeState.DEAD else {}
    shown = holders[:_HOLDERS_SHOWN]
    # This leaves out pools, and a job that holds a slot but is not committed yet.
    job_ids = jobs.find([holder.job.id for holder in shown])
    return request.render(
        template,
        nodes=nodes,
        trouble=request.app.nodes.trouble,
        totals=totals_of(nodes),
        taken=_held_by_other_work(nodes),
        gpus=gpus,
        holders=shown,
        holder_count=len(holders),
        views={job_id: visibility.view_for(request.by, jobs.view(job_id)) for job_id in job_ids},
        usage=request.latest(await request.app.summaries.usage(name, request.span)),
        **values,
    )


def _matches(view: NodeView, text: str) -> bool:
    labels = (f"{key}={value}" for key, value in view.node.labels.items())
    return any(text in one.casefold() for one in (view.name, *labels))


def _holders_by_gpu(view: NodeView, holders: list[Holder]) -> dict[str, list[Job]]:
    jobs: dict[str, list[Job]] = defaultdict(list)
    for holder in holders:
        for gpu in {gpu for slot in holder.slots for gpu in slot.gpus}:
            jobs[gpu].append(holder.job)
    return {gpu: jobs[gpu] for gpu in view.node.capacity.gpus}


@for_admins
async def drain(request: PageRequest) -> None:
    await request.app.nodes.drain(request.text("node"), 0 if request.text("now") else None, request.by)


@for_admins
async def undrain(request: PageRequest) -> None:
    await request.app.nodes.undrain(request.text("node"), request.by)


ROUTES = [
    route("/nodes", show_all),
    route("/nodes/{node:path}", show),
    route("/nodes/{node:path}/drain", drain, "POST"),
    route("/nodes/{node:path}/undrain", undrain, "POST"),
]
