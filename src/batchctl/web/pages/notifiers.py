"""The list of notifiers."""

from starlette.responses import Response

from batchctl.api.auth import for_readers, for_writers
from batchctl.web.request import PageRequest, route


@for_readers
async def show_all(request: PageRequest) -> Response:
    return request.render("notifiers.html", notifiers=await request.app.notifiers.all(request.by))


@for_writers
async def test(request: PageRequest) -> Response:
    await request.app.notifiers.test(request.text("notifier"), request.by)
    return Response(status_code=204)


ROUTES = [route("/notifiers", show_all), route("/notifiers/{notifier}/test", test, "POST")]
