"""The one door into the dashboard: who is calling, from where, and what an exception becomes."""

import logging
import re

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from batchctl.api.access import Gatekeeper
from batchctl.api.peers import peer_name
from batchctl.app import shortages
from batchctl.app.app import App
from batchctl.app.callers import Caller
from batchctl.app.config.addresses import Address
from batchctl.core import errors
from batchctl.web import origins, templating
from batchctl.web.sessions import Sessions

logger = logging.getLogger(__name__)

_FIELD_OF_THE_API = re.compile(r"^(job_id|task_index|name): ")  # No URL has these.
_STATUSES: dict[type[Exception], int] = {
    errors.Invalid: 400,
    errors.Stranger: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.AlreadyExists: 409,
    errors.WrongState: 409,
    errors.Pruned: 410,
    errors.Exhausted: 429,
    errors.Unavailable: 503,
}


class Door:
    def __init__(self, app: App, gatekeeper: Gatekeeper, sessions: Sessions, routes: ASGIApp) -> None:
        self._app = app
        self._gatekeeper = gatekeeper
        self._sessions = sessions
        self._routes = routes
        self._open_requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, has_begun = Request(scope), False
        scope["app"] = self._app
        request.state.sessions, request.state.by = self._sessions, None

        async def send_guarded(message: Message) -> None:
            nonlocal has_begun
            if message["type"] == "http.response.start":
                has_begun, headers = True, MutableHeaders(scope=message)
                headers.update(origins.RESPONSE_HEADERS)
                headers.setdefault("cache-control", "no-store")
            await send(message)

        self._open_requests += 1
        try:
            origins.check(request)
            if self._open_requests > (most := self._app.settings.max_streams):
                raise errors.Exhausted(
                    f"{most:,} requests are open. The server's setting max_streams raises the limit."
                )
            by = request.state.by = self._identify(request)
            work = self._routes(scope, receive, send_guarded)
            await (self._app.tokens.until_revoked(by, work) if by and by.has_token else work)
        except ClientDisconnect:
            pass
        except Exception as error:
            status, message = _explain(error)
            if not has_begun:  # Otherwise the connection is cut, so that a download does not pass for whole.
                await _refusal(request, status, message)(scope, receive, send_guarded)
        finally:
            self._open_requests -= 1

    def _identify(self, request: Request) -> Caller | None:
        if authorization := request.headers.get("authorization"):
            return self._gatekeeper.bearer_of(authorization)
        if caller := self._sessions.caller_with(request.cookies.get(self._sessions.cookie, "")):
            return caller
        if request.client and origins.is_called_by_address(request):
            return self._gatekeeper.own_user_at(peer_name(Address(*request.client)))
        return None


def _explain(error: Exception) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        return error.status_code, "there is no such page." if error.status_code == 404 else error.detail
    error = shortages.refusal_for(error) or error
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return status, _FIELD_OF_THE_API.sub("", str(error))
    logger.error("a page failed", exc_info=error)
    return 500, f"the server failed with {type(error).__name__}. Its log has the details."


def _refusal(request: Request, status: int, message: str) -> Response:
    if "text/html" not in request.headers.get("accept", ""):
        return PlainTextResponse(message.encode(errors="backslashreplace"), status)
    template = "login.html" if status == 401 else "refusal.html"
    return templating.render(template, status, by=request.state.by, message=message, code=status)
