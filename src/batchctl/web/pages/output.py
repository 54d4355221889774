"""What tasks wrote: logs, whole or in the windows that static/log.js reads, and artifacts."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import aclosing

from msgspec.structs import replace
from starlette.responses import JSONResponse, Response

from batchctl.api.auth import for_readers
from batchctl.app.dashboard import log_windows
from batchctl.app.jobs.artifacts import Position
from batchctl.app.jobs.logs import LogQuery
from batchctl.data.log_store import Log
from batchctl.errors import Invalid, quoted
from batchctl.web.request import PageRequest, download, route
from batchctl.wire_text import from_wire

_LONGEST_WAIT = 20  # seconds. A caller that has left is not noticed before it is answered.
_MATCHES = 100
_PAGE_SIZE = 100
_POSITION = re.compile(r"\d{1,18}\.\d{1,18}\.\d{1,19}", re.ASCII)


@for_readers
async def download_log(request: PageRequest) -> Response:
    query, _ = _open_log(request)

    async def contents() -> AsyncIterator[bytes]:
        async with aclosing(request.app.logs.read(query)) as pieces:
            async for _, piece in pieces:
                if piece.dropped:
                    yield f"\n[{piece.dropped:,} bytes were not kept]\n".encode()
                yield piece.data

    return await download(contents(), f"job-{query.job_id}-task-{query.task_index}-attempt-{query.attempt}.log")


@for_readers
async def log_window(request: PageRequest) -> Response:
    """From `offset`, up to `before`, or else the end of the log. `wait` is how many seconds to wait for output."""
    query, log = _open_log(request)
    size = log.size()
    is_complete = False
    if request.text("offset"):
        query = replace(query, offset=min(query.offset, size))
        if query.offset == size and (wait := min(request.number("wait"), _LONGEST_WAIT)):
            is_complete = await log_windows.is_complete(request.app.logs, query, wait)
        window = await asyncio.to_thread(log_windows.window_after, log, query.offset)
    else:
        window = await asyncio.to_thread(log_windows.window_before, log, min(request.number("before", size), size))
    headers = {
        "x-log-start": str(window.start),
        "x-log-end": str(window.end),
        "x-log-dropped": str(window.dropped),
        "x-log-size": str(log.size()),
        "x-log-complete": str(int(is_complete)),
    }
    return Response(window.data, media_type="application/octet-stream", headers=headers)


@for_readers
async def search_log(request: PageRequest) -> Response:
    """The reply has `resumeAt` if more of the log is left. If not, it has `tailAt`, to resume once the log grows."""
    if not (text := request.text("q")):
        raise Invalid("q", "is empty. Give the text to look for.")
    query, log = _open_log(request)
    size = log.size()
    found = await asyncio.to_thread(log_windows.search, log, min(query.offset, size), size, text, _MATCHES)
    lines = [{"offset": match.offset, "text": match.text} for match in found.matches]
    resume_at, tail_at = (None, found.resume_at) if found.is_at_end else (found.resume_at, None)
    return JSONResponse({"lines": lines, "resumeAt": resume_at, "tailAt": tail_at, "size": size})


def _attempt_in(request: PageRequest) -> tuple[int, int, int | None]:
    return request.job().id, request.number("task"), request.optional_number("attempt")


def _open_log(request: PageRequest) -> tuple[LogQuery, Log]:
    """The query, with its attempt filled in, and the log."""
    query = LogQuery(*_attempt_in(request), offset=request.number("offset"))
    attempt_id, log = request.app.logs.open(query)
    return replace(query, attempt=attempt_id.number), log


@for_readers
async def list_artifacts(request: PageRequest) -> Response:
    job = request.job()
    task, attempt = request.optional_number("task"), request.optional_number("attempt")
    found = await request.app.artifacts.after(job.id, task, attempt, _position_of(request), _PAGE_SIZE + 1)
    later = ".".join(map(str, found[_PAGE_SIZE - 1][0])) if len(found) > _PAGE_SIZE else None
    return await request.render_job("artifacts.html", job, items=[item for _, item in found[:_PAGE_SIZE]], later=later)


@for_readers
async def download_artifact(request: PageRequest) -> Response:
    artifacts = request.app.artifacts
    path = from_wire(request.http.query_params.get("path", ""))  # `request.text` would strip its spaces.
    found = await artifacts.find(*_attempt_in(request), path)
    await artifacts.verify(found)
    return await download(artifacts.read(found), path.rpartition("/")[2], found.entry.size)


def _position_of(request: PageRequest) -> Position | None:
    if not (text := request.text("after")):
        return None
    if not _POSITION.fullmatch(text):
        raise Invalid("after", f"{quoted(text)} is no place in the list. Leave it out to start over.")
    return tuple(map(int, text.split(".")))


_TASK = "/jobs/{job_id}/tasks/{task}"
ROUTES = [
    route(f"{_TASK}/log", download_log, is_stream=True),
    route(f"{_TASK}/log/window", log_window, is_stream=True),
    route(f"{_TASK}/log/search", search_log, is_stream=True),
    route("/jobs/{job_id}/artifacts", list_artifacts),
    route(f"{_TASK}/artifact", download_artifact, is_stream=True),
]
