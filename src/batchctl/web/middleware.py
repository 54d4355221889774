"""What every request passes through: the check of its origin, authentication, and the translation of errors."""

import ipaddress
import logging
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from batchctl import errors
from batchctl.api import statuses
from batchctl.api.auth import Authenticator, peer_name
from batchctl.app.app import App
from batchctl.app.config.values import Address
from batchctl.core.model.principal import Principal
from batchctl.web import templating
from batchctl.web.sessions import Sessions

logger = logging.getLogger(__name__)

_LONGEST_QUERY = 32 * 1024  # An artifact's path has up to 4,095 bytes, and a URL can take several for each.
_MOST_PARAMETERS = 16
# Our scripts send it. A script of another origin would need a CORS preflight for it, and we answer none.
_ACTION_HEADER = "x-batchctl-action"
SECURITY_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}
_API_FIELDS = ("job_id", "task_index", "name")  # Messages leave these out, as no URL has them.
_STATUSES: dict[type[errors.UserError], int] = {
    errors.Invalid: 400,
    errors.Unauthenticated: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.AlreadyExists: 409,
    errors.WrongState: 409,
    errors.Pruned: 410,
    errors.Exhausted: 429,
    errors.Unavailable: 503,
}


class Middleware:
    def __init__(self, app: App, authenticator: Authenticator, sessions: Sessions, routes: ASGIApp) -> None:
        self._app = app
        self._authenticator = authenticator
        self._sessions = sessions
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, has_started = Request(scope), False
        scope["app"] = self._app
        request.state.sessions, request.state.by = self._sessions, None

        async def send_with_headers(message: Message) -> None:
            nonlocal has_started
            if message["type"] == "http.response.start":
                has_started, headers = True, MutableHeaders(scope=message)
                headers.update(SECURITY_HEADERS)
                headers.setdefault("cache-control", "no-store")
            await send(message)

        try:
            _check_origin(request)
            by = request.state.by = self._authenticate(request)
            _check_query(scope["query_string"])
            work = self._routes(scope, receive, send_with_headers)
            await (self._app.tokens.until_revoked(by, work) if by and by.has_token else work)
        except ClientDisconnect:
            pass
        except Exception as error:
            status, message = _status_and_message(error)
            if not has_started:  # Otherwise the connection is cut, so that a download is not taken for complete.
                await _error_response(request, status, message)(scope, receive, send_with_headers)

    def _authenticate(self, request: Request) -> Principal | None:
        if authorization := request.headers.get("authorization"):
            return self._authenticator.bearer_of(authorization)
        if self._sessions.has_cookie(request):  # Without its key this gets the login page, whose script has the key.
            return self._sessions.principal_of(request)
        if request.client and host_is_an_address(request):
            return self._authenticator.os_user_at(peer_name(Address(*request.client)), request.headers)
        return None


def _check_origin(request: Request) -> None:
    """Another site's scripts run in the user's browser, and so connect as the user. It may only link to a page."""
    headers, is_reading = request.headers, request.method in ("GET", "HEAD")
    is_ours = headers.get("sec-fetch-site", "none") in ("same-origin", "none")
    is_link = is_reading and headers.get("sec-fetch-dest") == "document"
    origin = headers.get("origin")
    if not (is_ours or is_link) or (origin is not None and origin.partition("://")[2] != headers.get("host")):
        remedy = "If that is your proxy, let it pass `Host` on unchanged."
        raise errors.Forbidden(f"this request comes from another site. {remedy}")
    if not is_reading and (origin is None or _ACTION_HEADER not in headers):
        raise errors.Forbidden("only the dashboard's own pages may act here. Programs use the API.")


def host_is_an_address(request: Request) -> bool:
    """With DNS rebinding, any site can make its own name lead here. It cannot do so with an IP address or localhost."""
    try:
        host = urlsplit(f"//{request.headers.get('host', '')}").hostname or ""
        return host == "localhost" or bool(ipaddress.ip_address(host))
    except ValueError:
        return False


def _check_query(query: bytes) -> None:
    if len(query) > _LONGEST_QUERY or query.count(b"&") >= _MOST_PARAMETERS:
        limits = f"{_LONGEST_QUERY:,} bytes and {_MOST_PARAMETERS} parameters"
        raise HTTPException(414, f"the part of the URL after the `?` is limited to {limits}. Shorten it.")


def _status_and_message(error: Exception) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        return error.status_code, "there is no such page." if error.status_code == 404 else error.detail
    error = statuses.refusal_for(error) or error
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return status, error.problem if error.field in _API_FIELDS else str(error)
    logger.error("a page failed", exc_info=error)
    return 500, f"the server failed with {type(error).__name__}. Its log has the details."


def _error_response(request: Request, status: int, message: str) -> Response:
    if "text/html" not in request.headers.get("accept", ""):
        return PlainTextResponse(message.encode(errors="backslashreplace"), status)
    template = "login.html" if status == 401 else "error.html"
    return templating.render(template, status, by=request.state.by, message=message, code=status)
