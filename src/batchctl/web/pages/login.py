"""Trades a token for a session, and gives the session up again."""

from urllib.parse import parse_qs

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from batchctl.core.errors import Invalid

_LARGEST_FORM = 4096
_SESSION_SECONDS = 30 * 86_400


async def log_in(request: Request) -> Response:
    form = b""
    async for part in request.stream():
        if len(form := form + part) > _LARGEST_FORM:
            raise Invalid("token", "is too long to be one. Give what `batchctl token create` printed.")
    secret = parse_qs(form.decode(errors="replace")).get("token", [""])[0]
    caller, sessions = request.app.tokens.caller_with(secret.strip()), request.state.sessions
    response = Response(status_code=204)
    # The origin tells what the browser speaks, also where a proxy ends TLS.
    is_secure = request.headers["origin"].startswith("https:")
    response.set_cookie(sessions.cookie, sessions.of(caller), _SESSION_SECONDS, secure=is_secure, httponly=True)
    return response


async def log_out(request: Request) -> Response:
    response = Response(status_code=204)
    response.delete_cookie(request.state.sessions.cookie)
    return response


ROUTES = [Route("/login", log_in, methods=["POST"]), Route("/logout", log_out, methods=["POST"])]
