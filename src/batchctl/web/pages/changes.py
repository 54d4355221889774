"""Notifies open pages that they should fetch themselves again, by server-sent events.

It sends no job events: an array makes thousands a second, and a page that was disconnected would have to read them
all. One fetch brings a page up to date, whatever it has missed.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

from starlette.responses import Response, StreamingResponse

from batchctl.api.auth import for_readers
from batchctl.app.commits.watchers import ANY_JOB, NODES
from batchctl.app.notifications.notifiers import NOTIFIERS
from batchctl.errors import Unavailable
from batchctl.web.request import PageRequest, route

_LEAST_PAUSE = 0.5
_HEARTBEAT = 10.0  # static/live.js treats a longer silence as a lost connection.


@for_readers
async def stream(request: PageRequest) -> Response:
    job_id = request.optional_number("job")
    topics = (ANY_JOB, NODES, NOTIFIERS) if job_id is None else (job_id,)

    async def messages() -> AsyncIterator[str]:
        with request.app.watchers.watch(*topics) as watch, suppress(Unavailable):
            message = "changed"  # Something may have changed between the page's fetch and this stream.
            while True:
                yield f"data: {message}\n\n"
                await asyncio.sleep(_LEAST_PAUSE)
                try:
                    async with asyncio.timeout(_HEARTBEAT):
                        await watch.changed()
                    message = "changed"
                except TimeoutError:
                    message = "quiet"

    return StreamingResponse(messages(), media_type="text/event-stream", headers={"x-accel-buffering": "no"})


ROUTES = [route("/changes", stream, is_stream=True)]
