"""A job's events, newest first."""

from starlette.responses import Response

from batchctl.api.access import for_readers
from batchctl.web.pages import frame
from batchctl.web.visits import LARGEST_NUMBER, Visit, route

_PAGE_SIZE = 100


@for_readers
async def show(visit: Visit) -> Response:
    job = frame.job_of(visit)
    found = await visit.app.summaries.events_before(job, visit.number("before", LARGEST_NUMBER), _PAGE_SIZE + 1)
    older = found[_PAGE_SIZE - 1][0] if len(found) > _PAGE_SIZE else None
    return await frame.render(visit, "events.html", job, events=found[:_PAGE_SIZE], older=older)


ROUTES = [route("/jobs/{job_id}/events", show)]
