"""All nodes together, or one: how much is in use now and was over time, and who holds it."""

from collections import Counter, defaultdict

from starlette.responses import Response

from batchctl.api.access import for_readers
from batchctl.app.dashboard.usage import Holder
from batchctl.core.nodes import NodeState, NodeView
from batchctl.core.records import Job
from batchctl.web.totals import taken_of, totals_of
from batchctl.web.visits import Visit, route

_PAGE_SIZE = 50
_HOLDERS_SHOWN = 20
_STATES = {str(state): state for state in NodeState}


@for_readers
async def show_all(visit: Visit) -> Response:
    nodes, start = visit.app.nodes.all(), visit.number("from")
    state, text = visit.choice("state", _STATES, None), visit.text("q").lower()
    found = [view for view in nodes if state in (None, view.state) and _matches(view, text)]
    return await _render(
        visit,
        "nodes.html",
        nodes,
        None,
        counts=Counter(view.state for view in nodes),
        states=NodeState,
        found=len(found),
        rows=[(view, totals_of([view])) for view in found[start : start + _PAGE_SIZE]],
        later=start + _PAGE_SIZE if len(found) > start + _PAGE_SIZE else None,
        resources=visit.app.queries.resources(),
    )


@for_readers
async def show(visit: Visit) -> Response:
    view = visit.app.nodes.named(visit.text("node"))
    return await _render(visit, "node.html", [view], view.name)


async def _render(visit: Visit, template: str, nodes: list[NodeView], name: str | None, **values: object) -> Response:
    """For a template that imports node_parts.html."""
    queries, holders = visit.app.queries, visit.app.live_views.holders(name)
    gpus = _holders_by_gpu(nodes[0], holders) if len(nodes) == 1 and nodes[0].state is not NodeState.DEAD else {}
    shown = holders[:_HOLDERS_SHOWN]
    return visit.render(
        template,
        nodes=nodes,
        trouble=visit.app.nodes.trouble,
        totals=totals_of(nodes),
        taken=taken_of(nodes),
        gpus=gpus,
        holders=shown,
        holder_count=len(holders),
        # A pool has no view, and a job can hold a slot an instant before it has one.
        views={job_id: queries.view(job_id) for job_id in queries.find([holder.job.id for holder in shown])},
        usage=visit.latest(await visit.app.summaries.usage(name, visit.span)),
        **values,
    )


def _matches(view: NodeView, text: str) -> bool:
    return text in view.name.lower() or any(text in f"{key}={value}".lower() for key, value in view.node.labels.items())


def _holders_by_gpu(view: NodeView, holders: list[Holder]) -> dict[str, list[Job]]:
    jobs: dict[str, list[Job]] = defaultdict(list)
    for holder in holders:
        for gpu in {gpu for slot in holder.slots for gpu in slot.gpus}:
            jobs[gpu].append(holder.job)
    return {gpu: jobs[gpu] for gpu in view.node.capacity.gpus}


ROUTES = [route("/nodes", show_all), route("/nodes/{node:path}", show)]
