"""The request that a page's handler gets, with the checked values of its URL, and routes and replies."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import quote, urlencode

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from batchctl.api.auth import check_role, role_needed
from batchctl.app.app import App
from batchctl.app.dashboard.scans import ScanResult
from batchctl.core.model.principal import Owned, Principal, Role
from batchctl.core.model.records import Job
from batchctl.errors import Invalid, Unauthenticated, quoted
from batchctl.spec import checks
from batchctl.web import templating
from batchctl.web.charts import SPANS

_Value = TypeVar("_Value")
LARGEST_NUMBER = 10**18 - 1  # The store and the files take 63 bits.


@dataclass(slots=True)
class PageRequest:
    """What a handler gets: the caller, the app, and methods that read and check the values in the URL."""

    http: Request
    app: App
    by: Principal
    is_stale: bool = False  # Something on the page is older than the rest, so it should be fetched again.

    def text(self, name: str) -> str:
        text: str = self.http.path_params.get(name) or self.http.query_params.get(name, "").strip()
        checks.check_label(name, text)
        return text

    def optional_number(self, name: str) -> int | None:
        if not (text := self.text(name)):
            return None
        if not (text.isascii() and text.isdecimal() and int(text) <= LARGEST_NUMBER):
            raise Invalid(name, f"{quoted(text)} is not a whole number of up to 18 digits.")
        return int(text)

    def number(self, name: str, default: int = 0) -> int:
        number = self.optional_number(name)
        return default if number is None else number

    def choice(self, name: str, choices: Mapping[str, _Value], default: _Value) -> _Value:
        if (text := self.text(name)) and text not in choices:
            raise Invalid(name, f"{quoted(text)} is not one of {', '.join(choices)}.")
        return choices.get(text, default)

    @property
    def span(self) -> int:
        """How many seconds the charts of use go back."""
        return self.choice("span", SPANS, SPANS["1h"])

    def job(self) -> Job:
        """The job in the path, if the caller may read it."""
        return self.app.jobs.readable(self.number("job_id"), self.by)

    def may_change(self, owned: Owned) -> bool:
        return self.by.role >= Role.READ_WRITE and self.by.may_change(owned)

    def page_of(self, items: Sequence[_Value], size: int) -> tuple[Sequence[_Value], int | None]:
        """The items from the position `from` on, and where the next page starts if there is one."""
        end = self.number("from") + size
        return items[end - size : end], end if len(items) > end else None

    def latest(self, result: ScanResult[_Value]) -> _Value | None:
        """The value of a cached scan. If that is out of date, the browser is told to fetch the page again soon."""
        self.is_stale |= not result.is_current
        return result.value

    def link(self, **changes: object) -> str:
        """A link to this page with other values. None leaves one out."""
        values = {**{name: self.text(name) for name in self.http.query_params}, "pin": None, **changes}
        query = urlencode({name: value for name, value in values.items() if value not in (None, "")})
        return f"?{query}"

    def render(self, template: str, **values: object) -> Response:
        return templating.render(template, 200, request=self, by=self.by, now=time.time(), **values)

    async def render_job(self, template: str, job: Job, **values: object) -> Response:
        """Renders a template that extends job_frame.html."""
        jobs, summaries = self.app.jobs, self.app.summaries
        return self.render(
            template,
            job=job,
            view=jobs.view(job.id),
            spec=jobs.spec(job.id),
            wait=jobs.wait_reason(job.id),
            retry=jobs.find([job.retried_by]).get(job.retried_by) if job.retried_by else None,
            end=(await summaries.expected_ends([job])).get(job.id),
            first_task=summaries.first_task(job),
            overrequests=self.app.usage_reports.of_job(job.id, self.by)[1],
            **values,
        )


_Handler = Callable[[PageRequest], Awaitable[Response | None]]  # None becomes "204 No Content".


class _Endpoint:
    """An ASGI application, and not a plain function, so that a stream stays counted while it is being sent."""

    def __init__(self, handler: _Handler, is_stream: bool) -> None:
        self._handler = handler
        self._role = role_needed(handler)
        self._is_stream = is_stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = Request(scope, receive)
        if (by := http.state.by) is None:
            raise Unauthenticated("this server needs a token.")
        check_role(by, self._role)
        async with AsyncExitStack() as stack:
            if self._is_stream:
                stack.enter_context(http.app.streams.stream_of(by))
                await stack.enter_async_context(http.state.sessions.until_ended(http))
            response = await self._handler(PageRequest(http, http.app, by)) or Response(status_code=204)
            await response(scope, receive, send)


def route(path: str, handler: _Handler, method: str = "GET", *, is_stream: bool = False) -> Route:
    """As with gRPC, a handler must declare who may call it. A stream is any request that can stay open for long."""
    return Route(path, _Endpoint(handler, is_stream), methods=[method])


async def download(pieces: AsyncIterator[bytes], name: str, size: int | None = None) -> Response:
    """A file that a browser saves, and never shows or runs."""
    # The first piece is read before the headers are sent, so that an error can still set the status.
    first = [await anext(pieces, b"")]

    async def contents() -> AsyncIterator[bytes]:
        yield first.pop()
        async for piece in pieces:
            yield piece

    headers = {"content-disposition": f"attachment; filename*=UTF-8''{quote(name, safe='', errors='replace')}"}
    if size is not None:
        headers["content-length"] = str(size)
    return StreamingResponse(contents(), media_type="application/octet-stream", headers=headers)
