"""The list of jobs."""

from collections import Counter
from collections.abc import Mapping

from starlette.responses import Response

from batchctl.api.auth import for_readers
from batchctl.app.access import visibility
from batchctl.core.model.transitions import JobState
from batchctl.store.summary_queries import JobSearch
from batchctl.web.formatting import job_state
from batchctl.web.pages.nodes import totals_of
from batchctl.web.request import LARGEST_NUMBER, PageRequest, route

_PAGE_SIZE = 50
_STATES = {str(state): str(state) for state in ("held", *JobState, "not_needed")}


@for_readers
async def show(request: PageRequest) -> Response:
    jobs, summaries = request.app.jobs, request.app.summaries
    search = JobSearch(request.text("q"), request.text("user"), request.text("label"), request.by.confined_to)
    state = request.choice("state", _STATES, None)
    start = request.number("from", LARGEST_NUMBER)
    # An open page pins its top job, so that new jobs do not move the rows that are being read.
    pin = request.optional_number("pin")
    found = await summaries.jobs(search, state, start if pin is None else pin, _PAGE_SIZE + 1)
    views = [visibility.view_for(request.by, view) for view in found[:_PAGE_SIZE]]
    readable = [view.job for view in views if not view.is_redacted]

    counts: Mapping[str, int] | None
    if state is None and pin is None and start == LARGEST_NUMBER and len(found) <= _PAGE_SIZE:
        counts = Counter(job_state(view.job) for view in views)  # All matches are on this page, so it needs no scan.
    else:
        counts = request.latest(await summaries.job_counts(search))

    waiting = [job.id for job in readable if not (job.running or job.state.is_final)]
    cache_key = request.link(pin=pin), search.confined_to
    waits = request.latest(await request.app.live_views.wait_reasons(cache_key, waiting)) or {}
    return request.render(
        "jobs.html",
        views=views,
        older=found[-1].job.id if len(found) > _PAGE_SIZE else None,
        has_newer=pin is not None and any(view.job.id > pin for view in await summaries.jobs(search, state, start, 1)),
        is_empty=not views and jobs.newest_job_id() is None,
        by_id=_job_with_id(request, search.text),
        states=_STATES,
        counts=counts,
        totals=totals_of(request.app.nodes.all()),
        ends=await summaries.expected_ends(readable),
        waits={job_id: waits.get(job_id) for job_id in waiting},
        trouble=request.app.nodes.trouble,
    )


def _job_with_id(request: PageRequest, text: str) -> int | None:
    is_an_id = text.isascii() and text.isdecimal() and len(text) <= 18
    return int(text) if is_an_id and request.app.jobs.find([int(text)]) else None


ROUTES = [route("/", show)]
