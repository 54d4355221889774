"""What static/log.js reads: a log in windows, searched, or whole."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import replace

from starlette.responses import JSONResponse, Response

from batchctl.api.access import for_readers
from batchctl.app.dashboard import log_windows
from batchctl.app.jobs.logs import LogQuery
from batchctl.core.errors import Invalid
from batchctl.web import downloads, words
from batchctl.web.visits import Visit, route

_LARGEST_WINDOW = 64 * 1024
_PATIENCE = 20.0  # A caller that has left is not noticed before it is answered.
_MATCHES = 100


@for_readers
async def download(visit: Visit) -> Response:
    query = _query_of(visit)
    attempt, _ = await log_windows.extent(visit.app.logs, query)

    async def contents() -> AsyncIterator[bytes]:
        async with aclosing(visit.app.logs.read(replace(query, attempt=attempt))) as pieces:
            async for _, piece in pieces:
                if piece.dropped:
                    yield f"\n[{piece.dropped:,} bytes were not kept]\n".encode()
                yield piece.data

    return await downloads.of(contents(), f"job-{query.job_id}-task-{query.task_index}-attempt-{attempt}.log")


@for_readers
async def window(visit: Visit) -> Response:
    """From `offset`, or else the end of the log. With `wait`, it is answered when there is something to tell."""
    length = min(visit.number("length", _LARGEST_WINDOW), _LARGEST_WINDOW)
    query = replace(_query_of(visit), offset=visit.number("offset", -length))
    found = await log_windows.window(visit.app.logs, query, length, _PATIENCE if visit.text("wait") else 0)
    facts = {"offset": found.piece.offset, "dropped": found.piece.dropped, "size": found.size, "ended": found.has_ended}
    headers = {f"x-log-{name}": str(int(value)) for name, value in facts.items()}
    return Response(found.piece.data, media_type="application/octet-stream", headers=headers)


@for_readers
async def search(visit: Visit) -> Response:
    if not (text := visit.text("q")):
        raise Invalid("q", "is empty. Give the text to look for.")
    found = await log_windows.search(visit.app.logs, _query_of(visit), text, _MATCHES)
    lines = [{"offset": line.offset, "text": words.plain(line.data)} for line in found.lines]
    return JSONResponse({"lines": lines, "resumeAt": found.resume_at})


def _query_of(visit: Visit) -> LogQuery:
    return LogQuery(
        visit.number("job_id"), visit.number("task"), visit.optional_number("attempt"), visit.number("offset")
    )


_LOG = "/jobs/{job_id}/tasks/{task}/log"
ROUTES = [route(_LOG, download), route(f"{_LOG}/window", window), route(f"{_LOG}/search", search)]
