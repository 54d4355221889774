"""Tells open pages when to fetch themselves again, as server-sent events.

It is woken as the watchers of events are, but sends none of them: an array makes thousands a second, and a page that
was away would have to read them all. Fetching itself once brings it up to date, whatever it has missed.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

from starlette.responses import Response, StreamingResponse

from batchctl.api.access import for_readers
from batchctl.app.commits.watchers import ANY_JOB, NODES
from batchctl.core.errors import Unavailable
from batchctl.web.visits import Visit, route

_LEAST_PAUSE = 0.5
_HEARTBEAT = 10.0  # static/live.js takes a longer silence for a lost connection.


@for_readers
async def stream(visit: Visit) -> Response:
    job_id = visit.optional_number("job")
    topics = (ANY_JOB, NODES) if job_id is None else (job_id,)

    async def messages() -> AsyncIterator[str]:
        with visit.app.watchers.watch(*topics) as watch, suppress(Unavailable):
            news = "changed"  # The first, for whatever happened between the page and this stream.
            while True:
                yield f"data: {news}\n\n"
                await asyncio.sleep(_LEAST_PAUSE)
                try:
                    async with asyncio.timeout(_HEARTBEAT):
                        await watch.changed()
                    news = "changed"
                except TimeoutError:
                    news = "quiet"

    return StreamingResponse(messages(), media_type="text/event-stream", headers={"x-accel-buffering": "no"})


ROUTES = [route("/changes", stream)]
