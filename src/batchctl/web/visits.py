"""What a page is given: the app, the caller, and the values in the URL, checked."""

import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import urlencode

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from batchctl.api.access import check_role, role_needed
from batchctl.app.app import App
from batchctl.app.callers import Caller
from batchctl.app.dashboard.scans import ScanResult
from batchctl.core.errors import Invalid, Stranger, echo
from batchctl.core.records import Job
from batchctl.core.specs import checks
from batchctl.store.tokens import Role
from batchctl.web import templating
from batchctl.web.charts import SPANS

_Value = TypeVar("_Value")
LARGEST_NUMBER = 10**18 - 1  # The store and the files take 63 bits.


@dataclass(slots=True)
class Visit:
    request: Request
    app: App
    by: Caller
    is_behind: bool = False  # Something on the page is older than the rest, so it should be fetched again.

    def text(self, name: str) -> str:
        text: str = self.request.path_params.get(name) or self.request.query_params.get(name, "").strip()
        checks.check_label(name, text)
        return text

    def optional_number(self, name: str) -> int | None:
        if not (text := self.text(name)):
            return None
        if not (text.isascii() and text.isdecimal() and int(text) <= LARGEST_NUMBER):
            raise Invalid(name, f"{echo(text)} is not a whole number of up to 18 digits.")
        return int(text)

    def number(self, name: str, default: int = 0) -> int:
        number = self.optional_number(name)
        return default if number is None else number

    def choice(self, name: str, choices: Mapping[str, _Value], default: _Value) -> _Value:
        if (text := self.text(name)) and text not in choices:
            raise Invalid(name, f"{echo(text)} is not one of {', '.join(choices)}.")
        return choices.get(text, default)

    @property
    def span(self) -> int:
        """How many seconds the charts of use go back."""
        return self.choice("span", SPANS, SPANS["1h"])

    def may_change(self, job: Job) -> bool:
        return self.by.role >= Role.READ_WRITE and self.by.may_change(job)

    def latest(self, result: ScanResult[_Value]) -> _Value | None:
        self.is_behind |= not result.is_current
        return result.value

    def link(self, **changes: object) -> str:
        """To this page with other values. None leaves one out."""
        values = {**self.request.query_params, **changes}
        query = urlencode({name: value for name, value in values.items() if value not in (None, "")})
        return f"?{query}"

    def render(self, template: str, **values: object) -> Response:
        return templating.render(template, 200, visit=self, by=self.by, now=time.time(), **values)


def route(path: str, page: Callable[[Visit], Awaitable[Response]], method: str = "GET") -> Route:
    """As with gRPC, a page must say who may call it."""
    needed = role_needed(page)

    async def answer(request: Request) -> Response:
        if (by := request.state.by) is None:
            raise Stranger("this server needs a token.")
        check_role(by, needed)
        return await page(Visit(request, request.app, by))

    return Route(path, answer, methods=[method])
