"""A job's pipeline, as a graph."""

from starlette.responses import Response

from batchctl.api.access import for_readers
from batchctl.core.errors import WrongState
from batchctl.core.jobs.pipelines import Pipeline
from batchctl.web.graphs import Graph
from batchctl.web.pages import frame
from batchctl.web.visits import Visit, route

_PAGE_SIZE = 100


@for_readers
async def show(visit: Visit) -> Response:
    job = frame.job_of(visit)
    view = await visit.app.pipelines.view(job.id)
    members = view.pipeline.members
    # A retry of the job has its place in the graph.
    own = next((n for n, member in enumerate(members) if member.job.policy.membership == job.policy.membership), 0)
    start = min(visit.number("from", own), len(members) - 1) // _PAGE_SIZE * _PAGE_SIZE
    return await frame.render(
        visit,
        "pipeline.html",
        job,
        pipeline=view.pipeline,
        views=view.jobs,
        own=members[own],
        graph=Graph.of(members[start : start + _PAGE_SIZE]),
        start=start,
        starts=range(0, len(members), _PAGE_SIZE),
        to_retry=_count_to_retry(view.pipeline),
        may_change=all(visit.may_change(member.job) for member in members),
    )


def _count_to_retry(pipeline: Pipeline) -> int:
    try:
        return len(pipeline.to_retry())
    except WrongState:
        return 0


ROUTES = [route("/jobs/{job_id}/pipeline", show)]
