"""A job at a glance: the map of its tasks, its failures, and how long and how large its tasks were."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

from starlette.responses import Response

from batchctl.api.access import for_readers
from batchctl.app.dashboard import log_windows
from batchctl.app.dashboard.summaries import Measures
from batchctl.app.dashboard.task_map import Cell
from batchctl.app.jobs.logs import LogQuery
from batchctl.core.errors import Pruned
from batchctl.core.records import Job
from batchctl.core.transitions import TaskState
from batchctl.web import words
from batchctl.web.charts import Axis, Histogram
from batchctl.web.pages import frame, tasks
from batchctl.web.visits import LARGEST_NUMBER, Visit, route

_RUNNING_SHOWN = 5
_GROUPS_WITH_OUTPUT = 5
_OUTPUT_BYTES, _OUTPUT_LINES = 600, 3
# A cell of many tasks looks like the first of these states that it holds.
_BY_INTEREST = ("running", "failed", "waiting", "cancelled", "succeeded")


@dataclass(frozen=True, slots=True)
class Tile:
    link: str
    look: str
    title: str


@for_readers
async def show(visit: Visit) -> Response:
    job, summaries = frame.job_of(visit), visit.app.summaries
    if job.total == 1:
        task = await tasks.details(visit, job, summaries.first_task(job))
        return await frame.render(visit, "job_of_one.html", job, task=task)
    cells = visit.latest(await summaries.task_map(job, visit.number("from"), visit.number("to", LARGEST_NUMBER)))
    failures = visit.latest(await summaries.failures(job))
    measures = visit.latest(await summaries.measures(job))
    examples = [group.task_indexes[0] for group in (failures or ())[:_GROUPS_WITH_OUTPUT] if group.task_indexes]
    return await frame.render(
        visit,
        "job.html",
        job,
        cells=cells,
        tiles=[_tile(cell, job) for cell in cells or ()],
        failures=failures,
        log_tails={index: await _log_tail(visit, job, index) for index in examples},
        running=visit.app.live_views.current_attempts(job, _RUNNING_SHOWN),
        measures=measures,
        durations=measures and _durations(measures),
        memory=measures and _memory(measures, job.policy.shape.memory),
    )


def _tile(cell: Cell, job: Job) -> Tile:
    counts: dict[str, int] = defaultdict(int)
    for state, count in sorted(cell.counts.items(), key=lambda item: -item[1]):
        counts[state if state.is_final or state is TaskState.RUNNING else "waiting"] += count
    look = next(state for state in _BY_INTEREST if state in counts)
    if cell.first == cell.last:
        return Tile(f"/jobs/{job.id}/tasks/{cell.first}", look, f"Task {cell.first}: {look}")
    if "failed" in counts and len(counts) > 1:
        look = f"{next(state for state in _BY_INTEREST if state in counts and state != 'failed')} some-failed"
    title = ", ".join(f"{count:,} {state}" for state, count in counts.items())
    return Tile(f"?from={cell.first}&to={cell.last}", look, f"Tasks {cell.first} to {cell.last}: {title}")


async def _log_tail(visit: Visit, job: Job, index: int) -> str:
    with suppress(Pruned):
        window = await log_windows.window(visit.app.logs, LogQuery(job.id, index, offset=-_OUTPUT_BYTES), _OUTPUT_BYTES)
        lines = (words.plain(line.rstrip().rpartition(b"\r")[2]) for line in window.piece.data.split(b"\n"))
        return "\n".join([line for line in lines if line][-_OUTPUT_LINES:])
    return ""


def _durations(measures: Measures) -> Histogram | None:
    ordered, outliers = measures.durations, [one.duration for one in measures.slowest]
    return Histogram.of(ordered, Axis.of_durations(ordered, outliers[0]), outliers) if ordered else None


def _memory(measures: Measures, request: int) -> Histogram | None:
    ordered, outliers = measures.peaks, [one.peak_memory or 0 for one in measures.largest]
    return Histogram.of(ordered, Axis.of_sizes(max(request, outliers[0])), outliers) if ordered else None


ROUTES = [route("/jobs/{job_id}", show)]
