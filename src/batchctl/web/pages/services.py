"""The list of services, and one service with its replicas."""

from starlette.responses import Response

from batchctl.api.auth import for_readers
from batchctl.app.workloads.services import ReplicaLogQuery
from batchctl.errors import NotFound
from batchctl.web.request import LARGEST_NUMBER, PageRequest, download, route

_EVENTS_SHOWN = 10


@for_readers
async def show_all(request: PageRequest) -> Response:
    found = request.latest(await request.app.live_views.services()) or {}
    return request.render("services.html", items=[view for view in found.values() if view])


@for_readers
async def show(request: PageRequest) -> Response:
    services = request.app.services
    view = request.app.live_views.service(request.text("service"))
    service = view.record
    request.by.check_may_read(service, service.title)
    try:
        spec = services.spec(view)
    except NotFound:  # The service is not committed yet.
        spec = None
    failures = {"The last error": service.last_failure, "The last update failed": service.failed_update}
    return request.render(
        "service.html",
        view=view,
        spec=spec,
        failures=[(title, one, await services.last_lines(one)) for title, one in failures.items() if one],
        events=await request.app.summaries.events_before(view.job, LARGEST_NUMBER, _EVENTS_SHOWN) if spec else [],
    )


@for_readers
async def download_log(request: PageRequest) -> Response:
    name = request.text("service")
    query = ReplicaLogQuery(request.optional_number("replica"), request.optional_number("revision"))
    suffix = "" if query.replica is None else f"-replica-{query.replica}"
    return await download(request.app.services.read_log(name, query, request.by), f"service-{name}{suffix}.log")


ROUTES = [
    route("/services", show_all),
    route("/services/{service}", show),
    route("/services/{service}/log", download_log, is_stream=True),
]
