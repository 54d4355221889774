"""The tabs of a job that show its results, its timeline, its events and its spec."""

import asyncio
import time
from collections import defaultdict
from dataclasses import dataclass

from starlette.responses import Response

from batchctl import cells
from batchctl.api.auth import for_readers
from batchctl.app.results.table import Query
from batchctl.core.model.records import Attempt, phases_of
from batchctl.jobfiles import writer
from batchctl.jobfiles.job import After, FileJob
from batchctl.jobfiles.nodes import Place
from batchctl.spec import limits
from batchctl.spec.spec import JobSpec
from batchctl.spec.wire import spec_to
from batchctl.web.charts import Axis
from batchctl.web.request import LARGEST_NUMBER, PageRequest, route
from batchctl.web.scatter import Scatter

# How many of each a page shows.
_RESULTS = 100
_EVENTS = 100
_ATTEMPTS = 200
_RUNNING = 100


@dataclass(frozen=True, slots=True)
class Segment:
    """A phase as it is drawn: one that still lasts ends now."""

    name: str
    start: float
    end: float


@dataclass(frozen=True, slots=True)
class Span:
    """An attempt in the timeline."""

    attempt: Attempt
    phases: list[Segment]


@for_readers
async def results(request: PageRequest) -> Response:
    job = request.job()
    start = min(request.number("from"), limits.MOST_TASKS)
    sort = request.text("sort")
    query = Query((sort,) if sort else (), request.text("where"), _RESULTS + 1)
    x, y = request.text("x"), request.text("y")
    table = request.latest(await request.app.results.view(job, query, start, x, y, request.by))
    return await request.render_job(
        "results.html",
        job,
        table=table,
        rows=table.rows[:_RESULTS] if table else [],
        later=start + _RESULTS if table and len(table.rows) > _RESULTS else None,
        scatter=Scatter.from_dots(table.plot.dots) if table and table.plot and table.plot.dots else None,
        text_of=cells.text_of,
    )


@for_readers
async def timeline(request: PageRequest) -> Response:
    job = request.job()
    found = await request.app.summaries.placed_attempts(job, request.number("to", LARGEST_NUMBER), _ATTEMPTS + 1)
    attempts = {attempt.id: attempt for attempt in found[:_ATTEMPTS]}
    earlier = _top_of_earlier_page(found)
    # Prefetched tasks are assigned long before they start. So only the job's first page begins at an assignment.
    starts = [] if earlier is None else [attempt.started_at for attempt in attempts.values() if attempt.started_at]
    if not request.text("to"):  # Running attempts are added, or later tasks would push one that hangs off the page.
        attempts |= {attempt.id: attempt for attempt in request.app.live_views.current_attempts(job, _RUNNING)}
    now = time.time()
    spans = [span for attempt in attempts.values() if (span := _span_of(attempt, now)).phases]
    start = min(starts or [span.phases[0].start for span in spans], default=now)
    return await request.render_job(
        "timeline.html",
        job,
        nodes=_lanes_by_node(spans),
        shown=len(spans),
        earlier=earlier,
        start=start,
        axis=Axis.of_time(max((span.phases[-1].end for span in spans), default=now) - start),
        phases=list(dict.fromkeys(phase.name for span in spans for phase in span.phases)),
    )


def _top_of_earlier_page(found: list[Attempt]) -> int | None:
    """The highest task index on the next older page, if there is one. `found` has the highest index first."""
    if len(found) <= _ATTEMPTS:
        return None
    index = min(found[-1].id.task_index, found[0].id.task_index - 1)
    return index if index >= 0 else None


def _span_of(attempt: Attempt, now: float) -> Span:
    return Span(attempt, [Segment(kind, start, end or now) for kind, start, end in phases_of(attempt)])


def _lanes_by_node(spans: list[Span]) -> dict[str, list[list[Span]]]:
    """Packs each node's attempts into the rows of the timeline. The attempts of one slot stay in one row."""
    slots: dict[tuple[str, int], list[Span]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: (span.phases[0].start, span.attempt.id)):
        if slot := span.attempt.slot:
            slots[slot.node, slot.number].append(span)
    nodes: dict[str, list[list[Span]]] = defaultdict(list)
    for (node, _), in_slot in slots.items():
        lane = next((lane for lane in nodes[node] if lane[-1].phases[-1].end <= in_slot[0].phases[0].start), None)
        if lane is None:
            nodes[node].append(lane := [])
        lane += in_slot
    return dict(sorted(nodes.items()))


@for_readers
async def events(request: PageRequest) -> Response:
    """The job's events, newest first."""
    job = request.job()
    before = request.number("pin", request.number("before", LARGEST_NUMBER))
    found = await request.app.summaries.events_before(job, before, _EVENTS + 1)
    older = found[_EVENTS - 1][0] if len(found) > _EVENTS else None
    return await request.render_job("events.html", job, events=found[:_EVENTS], older=older)


@for_readers
async def spec(request: PageRequest) -> Response:
    """The job's spec, as a native job file."""
    job = request.job()
    text = await asyncio.to_thread(_as_file, request.app.jobs.current_spec(job))
    return await request.render_job("spec.html", job, text=text)


def _as_file(spec: JobSpec) -> str:
    """Goes through the API's message, which leaves out the values of secrets."""
    message = spec_to(spec)
    message.ClearField("after")
    after = list(map(After.of, spec.policy.after))
    return writer.write([FileJob(Place(), message, after)])


ROUTES = [
    route("/jobs/{job_id}/results", results),
    route("/jobs/{job_id}/timeline", timeline),
    route("/jobs/{job_id}/events", events),
    route("/jobs/{job_id}/spec", spec),
]
