"""The tab of a job that shows its parameters and results, as a table and a plot."""

from starlette.responses import Response

from batchctl import cells
from batchctl.api.auth import for_readers
from batchctl.app.results.table import Query
from batchctl.spec import limits
from batchctl.web.request import PageRequest, route
from batchctl.web.scatter import Scatter

_PAGE_SIZE = 100


@for_readers
async def results(request: PageRequest) -> Response:
    job, start, sort = request.job(), min(request.number("from"), limits.MOST_TASKS), request.text("sort")
    query = Query((sort,) if sort else (), request.text("where"), _PAGE_SIZE + 1)
    x, y = request.text("x"), request.text("y")
    table = request.latest(await request.app.results.view(job, query, start, x, y, request.by))
    return await request.render_job(
        "results.html",
        job,
        table=table,
        rows=table.rows[:_PAGE_SIZE] if table else [],
        later=start + _PAGE_SIZE if table and len(table.rows) > _PAGE_SIZE else None,
        scatter=Scatter.of(table.plot.dots) if table and table.plot and table.plot.dots else None,
        text_of=cells.text_of,
    )


ROUTES = [route("/jobs/{job_id}/results", results)]
