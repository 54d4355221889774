"""The list of a job's artifacts, and each as a download."""

import re

from starlette.responses import Response

from batchctl.api.access import for_readers
from batchctl.app.jobs.artifacts import Position
from batchctl.core.errors import Invalid, echo
from batchctl.ostext import from_wire
from batchctl.web import downloads
from batchctl.web.pages import frame
from batchctl.web.visits import Visit, route

_PAGE_SIZE = 100
_POSITION = re.compile(r"\d{1,18}\.\d{1,18}\.\d{1,19}", re.ASCII)


@for_readers
async def show(visit: Visit) -> Response:
    job, task, attempt = frame.job_of(visit), visit.optional_number("task"), visit.optional_number("attempt")
    found = await visit.app.artifacts.after(job.id, task, attempt, _position_of(visit), _PAGE_SIZE + 1)
    later = ".".join(map(str, found[_PAGE_SIZE - 1][0])) if len(found) > _PAGE_SIZE else None
    return await frame.render(visit, "artifacts.html", job, items=[item for _, item in found[:_PAGE_SIZE]], later=later)


@for_readers
async def download(visit: Visit) -> Response:
    artifacts, path = visit.app.artifacts, from_wire(visit.request.query_params.get("path", ""))  # Its spaces count.
    found = await artifacts.find(visit.number("job_id"), visit.number("task"), visit.optional_number("attempt"), path)
    return await downloads.of(artifacts.read(found), path.rpartition("/")[2], found.entry.size)


def _position_of(visit: Visit) -> Position | None:
    if not (text := visit.text("after")):
        return None
    if not _POSITION.fullmatch(text):
        raise Invalid("after", f"{echo(text)} is no place in the list. Leave it out to start over.")
    return tuple(map(int, text.split(".")))


ROUTES = [route("/jobs/{job_id}/artifacts", show), route("/jobs/{job_id}/tasks/{task}/artifact", download)]
