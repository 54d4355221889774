"""The list of notifiers."""

from starlette.responses import Response

from batchctl.api.auth import for_readers
from batchctl.web.request import PageRequest, route


@for_readers
async def show_all(request: PageRequest) -> Response:
    return request.render("notifiers.html", items=await request.app.notifiers.all(request.by))


ROUTES = [route("/notifiers", show_all)]
