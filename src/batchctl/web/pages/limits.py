"""Each user's limit, and how much of it they use."""

from starlette.responses import Response

from batchctl.api.auth import for_readers
from batchctl.spec.spec import MILLI
from batchctl.web.request import PageRequest, route


@for_readers
async def show_all(request: PageRequest) -> Response:
    return request.render("limits.html", limits=await request.app.limits.all(), MILLI=MILLI)


ROUTES = [route("/limits", show_all)]
