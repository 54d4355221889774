"""The list of schedules, and one schedule with its fires and its buttons."""

from starlette.responses import RedirectResponse, Response

from batchctl.api.auth import for_readers, for_writers
from batchctl.web.request import PageRequest, route

_PAGE_SIZE = 100


@for_readers
async def show_all(request: PageRequest) -> Response:
    found = await request.app.schedules.page(request.text("after"), _PAGE_SIZE + 1, request.by)
    later = found[_PAGE_SIZE - 1].schedule.name if len(found) > _PAGE_SIZE else None
    return request.render("schedules.html", items=found[:_PAGE_SIZE], later=later)


@for_readers
async def show(request: PageRequest) -> Response:
    view = await request.app.schedules.get(request.text("schedule"), _PAGE_SIZE, request.by)
    return request.render("schedule.html", view=view)


@for_writers
async def pause(request: PageRequest) -> Response:
    await request.app.schedules.set_paused(request.text("schedule"), request.by, is_paused=True)
    return _back(request)


@for_writers
async def resume(request: PageRequest) -> Response:
    await request.app.schedules.set_paused(request.text("schedule"), request.by, is_paused=False)
    return _back(request)


@for_writers
async def trigger(request: PageRequest) -> Response:
    await request.app.schedules.trigger(request.text("schedule"), None, request.by)
    return _back(request)


def _back(request: PageRequest) -> Response:
    return RedirectResponse(f"/schedules/{request.text('schedule')}", 303)


ROUTES = [
    route("/schedules", show_all),
    route("/schedules/{schedule}", show),
    route("/schedules/{schedule}/pause", pause, "POST"),
    route("/schedules/{schedule}/resume", resume, "POST"),
    route("/schedules/{schedule}/trigger", trigger, "POST"),
]
