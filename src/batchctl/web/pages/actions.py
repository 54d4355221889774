"""What the buttons do. A reply's `Location` is the page to go to."""

from starlette.responses import Response

from batchctl.api.access import for_writers
from batchctl.web.visits import Visit, route


@for_writers
async def cancel(visit: Visit) -> Response:
    await visit.app.commands.cancel([visit.number("job_id")], visit.by)
    return Response(status_code=204)


@for_writers
async def cancel_task(visit: Visit) -> Response:
    await visit.app.commands.cancel_task(visit.number("job_id"), visit.number("task"), visit.by)
    return Response(status_code=204)


@for_writers
async def hold(visit: Visit) -> Response:
    await visit.app.commands.hold(visit.number("job_id"), visit.by)
    return Response(status_code=204)


@for_writers
async def release(visit: Visit) -> Response:
    await visit.app.commands.release(visit.number("job_id"), visit.by)
    return Response(status_code=204)


@for_writers
async def retry(visit: Visit) -> Response:
    job_id = await visit.app.intake.retry(visit.number("job_id"), lambda spec: spec, None, visit.by)
    return Response(status_code=201, headers={"location": f"/jobs/{job_id}"})


ROUTES = [
    *(route(f"/jobs/{{job_id}}/{action.__name__}", action, "POST") for action in (cancel, hold, release, retry)),
    route("/jobs/{job_id}/tasks/{task}/cancel", cancel_task, "POST"),
]
