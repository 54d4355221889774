"""What the buttons do. A reply's `Location` is the page to go to."""

from starlette.responses import Response

from batchctl.api.access import for_admins, for_writers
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


@for_writers
async def cancel_pipeline(visit: Visit) -> Response:
    await visit.app.pipelines.cancel(visit.number("job_id"), visit.by)
    return Response(status_code=204)


@for_writers
async def retry_pipeline(visit: Visit) -> Response:
    job_ids = await visit.app.pipelines.retry(visit.number("job_id"), None, visit.by)
    return Response(status_code=201, headers={"location": f"/jobs/{job_ids[0]}/pipeline"})


@for_admins
async def drain(visit: Visit) -> Response:
    await visit.app.nodes.drain(visit.text("node"), 0 if visit.text("now") else None)
    return Response(status_code=204)


@for_admins
async def undrain(visit: Visit) -> Response:
    await visit.app.nodes.undrain(visit.text("node"))
    return Response(status_code=204)


ROUTES = [
    route("/jobs/{job_id}/cancel", cancel, "POST"),
    route("/jobs/{job_id}/hold", hold, "POST"),
    route("/jobs/{job_id}/release", release, "POST"),
    route("/jobs/{job_id}/retry", retry, "POST"),
    route("/jobs/{job_id}/tasks/{task}/cancel", cancel_task, "POST"),
    route("/jobs/{job_id}/pipeline/cancel", cancel_pipeline, "POST"),
    route("/jobs/{job_id}/pipeline/retry", retry_pipeline, "POST"),
    route("/nodes/{node:path}/drain", drain, "POST"),
    route("/nodes/{node:path}/undrain", undrain, "POST"),
]
