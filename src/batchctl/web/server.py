"""Runs the dashboard under uvicorn, on the server's event loop."""

import asyncio
import socket
import ssl
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import uvicorn
from starlette.routing import Router
from uvicorn.protocols.http.h11_impl import H11Protocol

from batchctl.api.auth import Authenticator
from batchctl.api.middleware import Middleware as RpcMiddleware
from batchctl.app.app import App
from batchctl.home import Home
from batchctl.web import sessions, templating
from batchctl.web.connect import Connect
from batchctl.web.middleware import Middleware
from batchctl.web.pages import (
    changes,
    job,
    job_tabs,
    jobs,
    nodes,
    notifiers,
    output,
    pipeline,
    pools,
    schedules,
    services,
    usage,
)

_PAGES = (jobs, job, job_tabs, output, pipeline, nodes, usage, notifiers, pools, services, schedules, changes)
ROUTES = [route for module in (templating, sessions, *_PAGES) for route in module.ROUTES]

_LARGEST_HEAD = 64 * 1024  # the request line and the headers
_REQUEST_TIMEOUT = 30.0
_MOST_IDLE_CONNECTIONS = 256


class _BoundedProtocol(H11Protocol):
    """Closes connections that send no complete request. uvicorn would keep any number of them for ever."""

    _timers: ClassVar[dict["_BoundedProtocol", asyncio.TimerHandle]] = {}  # oldest first

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._start_timer()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.cycle and self.cycle.more_body and not self.cycle.response_complete:
            # An upload may last as long as data keeps coming. An unauthenticated one has been refused by now.
            self._start_timer()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if not self.transport.is_closing():
            self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def _start_timer(self) -> None:
        self._stop_timer()
        self._timers[self] = self.loop.call_later(_REQUEST_TIMEOUT, self._close_if_idle)
        if len(self._timers) > _MOST_IDLE_CONNECTIONS:
            next(iter(self._timers))._close_if_idle()

    def _stop_timer(self) -> None:
        if timer := self._timers.pop(self, None):
            timer.cancel()

    def _close_if_idle(self) -> None:
        self._stop_timer()
        if self.cycle is None or self.cycle.response_complete or self.cycle.more_body:
            self.transport.abort()


class _EmbeddedServer(uvicorn.Server):
    """Leaves signals to the process, and does not wake ten times a second to see whether it should stop."""

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    async def main_loop(self) -> None:
        try:
            await asyncio.Event().wait()
        finally:
            for server in self.servers:
                server.close()
            for connection in list(self.server_state.connections):
                connection.transport.abort()
            for request in (requests := list(self.server_state.tasks)):
                request.cancel()
            await asyncio.gather(*requests, return_exceptions=True)


async def serve(
    home: Home,
    app: App,
    rpcs: RpcMiddleware,
    authenticator: Authenticator,
    listener: socket.socket,
    context: ssl.SSLContext | None,
) -> None:
    """Runs until it is cancelled."""
    router = Router(ROUTES, redirect_slashes=False)
    pages = Middleware(app, authenticator, sessions.Sessions(app.tokens, home.web_sessions), router)
    config = uvicorn.Config(
        Connect(rpcs, authenticator, app.settings.max_request_size, pages),
        http=_BoundedProtocol,
        h11_max_incomplete_event_size=_LARGEST_HEAD,
        ws="none",
        lifespan="off",
        workers=1,
        proxy_headers=False,  # The socket's address identifies the caller, so no header may replace it.
        server_header=False,
        log_config=None,
        log_level="critical",  # Otherwise anybody could fill the log. The middleware logs our own errors.
        access_log=False,
    )
    config.load()
    config.ssl = context
    await _EmbeddedServer(config).serve([listener])
