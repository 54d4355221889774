"""The list of jobs."""

from starlette.responses import Response

from batchctl.api.access import for_readers
from batchctl.core.transitions import JobState
from batchctl.store.views import JobFilter
from batchctl.web.totals import totals_of
from batchctl.web.visits import Visit, route

_PAGE_SIZE = 50
_STATES = {str(state): state for state in JobState}


@for_readers
async def show(visit: Visit) -> Response:
    queries, summaries = visit.app.queries, visit.app.summaries
    wanted = _filter_of(visit)
    found = await queries.views(wanted, _PAGE_SIZE + 1)
    views = found[:_PAGE_SIZE]
    waiting = [view.job.id for view in views if not (view.job.running or view.job.state.is_final)]
    waits = visit.latest(await visit.app.live_views.wait_reasons(visit.link(), waiting)) or {}
    return visit.render(
        "jobs.html",
        views=views,
        older=found[-1].job.id if len(found) > _PAGE_SIZE else None,
        is_empty=not views and queries.newest_job_id() is None,
        by_id=_job_with_id(visit, wanted.text or ""),
        states=JobState,
        counts=visit.latest(await summaries.job_counts()),
        totals=totals_of(visit.app.nodes.all()),
        ends=await summaries.expected_ends(view.job for view in views),
        waits={job_id: waits.get(job_id) for job_id in waiting},
        trouble=visit.app.nodes.trouble,
    )


def _filter_of(visit: Visit) -> JobFilter:
    state = visit.choice("state", _STATES, None)
    key, has_value, value = visit.text("label").partition("=")
    return JobFilter(
        states=[state] if state else (),
        text=visit.text("q") or None,
        user=visit.text("user") or None,
        labels={key: value} if has_value else {},
        label_key=key if key and not has_value else None,
        max_id=visit.optional_number("from"),
    )


def _job_with_id(visit: Visit, text: str) -> int | None:
    is_an_id = text.isascii() and text.isdecimal() and len(text) <= 18
    return int(text) if is_an_id and visit.app.queries.find([int(text)]) else None


ROUTES = [route("/", show)]
