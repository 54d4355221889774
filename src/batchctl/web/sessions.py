"""Logging in and out. A browser trades a token for a session, which is a cookie and a key.

Browsers send a cookie to every port of its host, where any user may listen. So a request needs the key as well, which
static/session.js keeps in the storage of the dashboard's own origin. A key that gets into a URL is as useless alone.

A session works only for the dashboard. It outlives a restart, and ends with a logout, with its token, or after 30 days.
"""

import asyncio
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from urllib.parse import parse_qs

import msgspec
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from batchctl import durable
from batchctl.app.access.tokens import Tokens, hash_of
from batchctl.core.model.principal import Principal
from batchctl.errors import Forbidden, Invalid, Unauthenticated
from batchctl.web import templating

logger = logging.getLogger(__name__)

_LIFETIME = 30 * 86_400
_SESSIONS_PER_TOKEN = 100
_LARGEST_FORM = 4096
_KEY_HEADER, _KEY_PARAMETER = "x-batchctl-session", "session"


class _Session(msgspec.Struct, frozen=True):
    token_name: str
    token_hash: str  # A new token can take the name of one that was revoked.
    expires_at: float
    key_hash: str


class _SessionFile(msgspec.Struct):
    # Each home has a name of its own, as several can share a host.
    cookie_name: str = msgspec.field(default_factory=lambda: f"batchctl-{secrets.token_hex(4)}")
    sessions: dict[str, _Session] = {}  # by the hash of the cookie's value, oldest first


class Sessions:
    def __init__(self, tokens: Tokens, path: Path) -> None:
        self._tokens = tokens
        self._path = path
        self._saving = asyncio.Lock()
        self._open_streams: dict[str, set[asyncio.Timeout]] = defaultdict(set)
        try:
            self._file = msgspec.json.decode(path.read_bytes(), type=_SessionFile)
        except (OSError, msgspec.DecodeError):
            self._file = _SessionFile()
        self.cookie_name = self._file.cookie_name

    def principal_of(self, request: Request) -> Principal | None:
        session = self._file.sessions.get(self._id_of(request))
        key = request.headers.get(_KEY_HEADER) or request.query_params.get(_KEY_PARAMETER, "")
        return self._caller_with(session) if session and session.key_hash == hash_of(key) else None

    def has_cookie(self, request: Request) -> bool:
        """Whether the request has the cookie of a valid session, with or without its key."""
        session = self._file.sessions.get(self._id_of(request))
        return bool(session and self._caller_with(session))

    async def create(self, caller: Principal) -> tuple[str, str]:
        """Returns the value for the cookie, and the key."""
        token = self._tokens.named(caller.user)
        assert token  # The caller has just presented it.
        cookie, key = secrets.token_hex(32), secrets.token_hex(32)
        sessions = self._file.sessions
        sessions[hash_of(cookie)] = _Session(token.name, token.hash, time.time() + _LIFETIME, hash_of(key))
        of_token = [id_ for id_, session in sessions.items() if session.token_name == token.name]
        invalid = [id_ for id_, session in sessions.items() if not self._caller_with(session)]
        await self._end(*of_token[:-_SESSIONS_PER_TOKEN], *invalid)
        return cookie, key

    async def end(self, request: Request) -> None:
        if self.principal_of(request):
            await self._end(self._id_of(request))

    @asynccontextmanager
    async def until_ended(self, request: Request) -> AsyncIterator[None]:
        """Interrupts its body when the request's session ends, if it has one."""
        id_ = self._id_of(request)
        session = self._file.sessions.get(id_)
        if session is None or not self._caller_with(session):
            yield
            return
        timeout = asyncio.timeout(session.expires_at - time.time())
        try:
            async with timeout:
                self._open_streams[id_].add(timeout)
                yield
        except TimeoutError:
            if timeout.expired():
                raise Unauthenticated("the session has ended. Log in again.") from None
            raise
        finally:
            self._open_streams.get(id_, set()).discard(timeout)

    def _id_of(self, request: Request) -> str:
        return hash_of(request.cookies.get(self.cookie_name, ""))

    def _caller_with(self, session: _Session) -> Principal | None:
        """None if the session has expired, or its token has been revoked."""
        token = self._tokens.named(session.token_name)
        if token is None or token.hash != session.token_hash or time.time() >= session.expires_at:
            return None
        try:
            return self._tokens.principal_of(token)
        except Forbidden:  # The token has no OS user. The login page will say so.
            return None

    async def _end(self, *ids: str) -> None:
        for id_ in ids:
            self._file.sessions.pop(id_, None)
            for timeout in self._open_streams.pop(id_, ()):
                if not timeout.expired():
                    timeout.reschedule(0)
        async with self._saving:
            await asyncio.to_thread(self._save, msgspec.json.encode(self._file))

    def _save(self, content: bytes) -> None:
        """Overwrites the file in place. If a crash truncates it, everybody is logged out, which is safe."""
        try:
            durable.write(self._path, content)
        except OSError as error:
            logger.warning("could not save the dashboard's sessions", extra={"error": error.strerror})
            with suppress(OSError):
                self._path.unlink()


async def _login_page(request: Request) -> Response:
    if (by := request.state.by) and by.has_token:
        return RedirectResponse("/", 303)
    return templating.render("login.html", 200, by=by)


async def _log_in(request: Request) -> Response:
    form = b""
    async for part in request.stream():
        if len(form := form + part) > _LARGEST_FORM:
            raise Invalid("token", "is too long to be one. Give what `batchctl token create` printed.")
    secret = parse_qs(form.decode(errors="replace")).get("token", [""])[0]
    sessions: Sessions = request.state.sessions
    value, key = await sessions.create(request.app.tokens.principal_with(secret.strip()))
    await sessions.end(request)  # The browser is about to forget its earlier cookie, and could never log that out.
    response = Response(status_code=204, headers={_KEY_HEADER: key})
    # The origin has the scheme that the browser uses, also where a proxy ends TLS.
    is_secure = request.headers["origin"].startswith("https:")
    response.set_cookie(sessions.cookie_name, value, _LIFETIME, secure=is_secure, httponly=True)
    return response


async def _log_out(request: Request) -> Response:
    await request.state.sessions.end(request)
    response = Response(status_code=204)
    response.delete_cookie(request.state.sessions.cookie_name)
    return response


ROUTES = [
    Route("/login", _login_page),
    Route("/login", _log_in, methods=["POST"]),
    Route("/logout", _log_out, methods=["POST"]),
]
