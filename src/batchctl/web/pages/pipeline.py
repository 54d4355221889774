"""A job's pipeline as a graph, laid out from left to right in pixels.

A job's row stays empty up to the column of the last job that depends on it. Its edges run along that row, and so never
pass behind another job.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import ClassVar, Self

from starlette.responses import Response

from batchctl.api.auth import for_readers, for_writers
from batchctl.core.controllers.pipelines import Member
from batchctl.errors import WrongState
from batchctl.spec.spec import Condition
from batchctl.web.request import PageRequest, route

_PAGE_SIZE = 100
_WIDTH, _HEIGHT = 212, 54
_COLUMN_WIDTH, _ROW_HEIGHT = _WIDTH + 48, _HEIGHT + 12


@dataclass(frozen=True, slots=True)
class Box:
    member: Member
    x: int
    y: int
    width: ClassVar = _WIDTH
    height: ClassVar = _HEIGHT


@dataclass(frozen=True, slots=True)
class Edge:
    condition: Condition
    path: str


@dataclass(frozen=True, slots=True)
class Graph:
    boxes: list[Box]
    edges: list[Edge]
    width: int
    height: int

    @classmethod
    def of(cls, members: Sequence[Member]) -> Self:
        """Lays out one page of a pipeline's jobs. Edges from jobs on other pages are left out."""
        dependencies: dict[int, list[int]] = {member.job.id: [] for member in members}
        links = [(other, member.job.id) for member in members for other in member.after if other.job_id in dependencies]
        for other, job_id in links:
            dependencies[job_id].append(other.job_id)
        positions = _lay_out(dependencies)
        boxes = {member.job.id: Box(member, *positions[member.job.id]) for member in members}
        edges = [Edge(other.condition, _path(boxes[other.job_id], boxes[job_id])) for other, job_id in links]
        width = max((box.x for box in boxes.values()), default=0) + _WIDTH
        height = max((box.y for box in boxes.values()), default=0) + _HEIGHT
        return cls(list(boxes.values()), edges, width, height)


def _lay_out(dependencies: dict[int, list[int]]) -> dict[int, tuple[int, int]]:
    """The x and y of each job: to the right of its dependencies, in the free row that is nearest to theirs."""
    columns: dict[int, int] = {}
    row_needed_until: dict[int, int] = {}  # by job, the first column in which another job may have its row
    for job_id, others in dependencies.items():
        column = max((columns[other] + 1 for other in others), default=0)
        columns[job_id] = column
        row_needed_until[job_id] = column + 1
        for other in others:
            row_needed_until[other] = max(row_needed_until[other], column)

    rows: dict[int, int] = {}
    first_free_column = [0] * len(dependencies)  # by row
    for job_id in sorted(dependencies, key=columns.__getitem__):
        wanted = median_low([rows[other] for other in dependencies[job_id]] or [0])
        free_rows = (row for row, column in enumerate(first_free_column) if column <= columns[job_id])
        _, row = min((abs(row - wanted), row) for row in free_rows)
        rows[job_id] = row
        first_free_column[row] = row_needed_until[job_id]
    return {job_id: (columns[job_id] * _COLUMN_WIDTH, rows[job_id] * _ROW_HEIGHT) for job_id in dependencies}


def _path(source: Box, target: Box) -> str:
    start, end = source.y + _HEIGHT // 2, target.y + _HEIGHT // 2
    bend = target.x - (_COLUMN_WIDTH - _WIDTH)
    middle = (bend + target.x) // 2
    return f"M{source.x + _WIDTH},{start} H{bend} C{middle},{start} {middle},{end} {target.x},{end}"


@for_readers
async def show(request: PageRequest) -> Response:
    job = request.job()
    view = await request.app.pipelines.view(job.id, request.by)
    members = view.pipeline.members
    # If the job has been retried, the graph shows the retry in its position.
    own = next((n for n, member in enumerate(members) if member.job.policy.membership == job.policy.membership), None)
    start = min(request.number("from", own or 0), max(len(members) - 1, 0)) // _PAGE_SIZE * _PAGE_SIZE
    try:
        to_retry = len(request.app.pipelines.to_retry(view))
    except WrongState:
        to_retry = 0
    return await request.render_job(
        "pipeline.html",
        job,
        pipeline=view.pipeline,
        views=view.jobs,
        names_of_deleted=view.names_of_deleted,
        own_id=None if own is None else members[own].job.id,
        graph=Graph.of(members[start : start + _PAGE_SIZE]),
        start=start,
        starts=range(0, len(members), _PAGE_SIZE),
        to_retry=to_retry,
        may_change=all(request.may_change(member.job) for member in members),
    )


@for_writers
async def cancel(request: PageRequest) -> None:
    await request.app.pipelines.cancel(request.number("job_id"), request.by)


@for_writers
async def retry(request: PageRequest) -> Response:
    """`newest` is the newest job that the page showed. A newer one means that somebody has retried it meanwhile."""
    job_id, pipelines = request.number("job_id"), request.app.pipelines
    view = await pipelines.view(job_id, request.by)
    newest = max(view.jobs)
    if newest > request.number("newest", newest):
        return Response(status_code=200, headers={"location": f"/jobs/{newest}/pipeline"})
    job_ids = await pipelines.retry(job_id, None, request.by)
    return Response(status_code=201, headers={"location": f"/jobs/{job_ids[0]}/pipeline"})


ROUTES = [
    route("/jobs/{job_id}/pipeline", show),
    route("/jobs/{job_id}/pipeline/cancel", cancel, "POST"),
    route("/jobs/{job_id}/pipeline/retry", retry, "POST"),
]
