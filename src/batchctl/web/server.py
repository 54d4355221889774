"""Runs the dashboard under uvicorn, on the event loop that is there."""

import asyncio
import socket
import ssl
from contextlib import AbstractContextManager, nullcontext

import uvicorn
from starlette.routing import Router

from batchctl.api.access import Gatekeeper
from batchctl.app.app import App
from batchctl.web import assets, changes
from batchctl.web.door import Door
from batchctl.web.pages import (
    actions,
    artifacts,
    events,
    job,
    jobs,
    login,
    logs,
    nodes,
    pipeline,
    pools,
    spec,
    tasks,
    timeline,
)
from batchctl.web.sessions import Sessions

_MODULES = (
    *(assets, changes, actions, login, jobs, nodes, pools),
    *(job, tasks, logs, timeline, pipeline, artifacts, spec, events),
)
ROUTES = [route for module in _MODULES for route in module.ROUTES]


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
    app: App, gatekeeper: Gatekeeper, session_key: str, listener: socket.socket, context: ssl.SSLContext | None
) -> None:
    """Until it is cancelled."""
    config = uvicorn.Config(
        Door(app, gatekeeper, Sessions(app.tokens, session_key), Router(ROUTES, redirect_slashes=False)),
        http="h11",
        ws="none",
        lifespan="off",
        workers=1,
        proxy_headers=False,  # Who is calling is told by the address of the socket, which no header may replace.
        server_header=False,
        log_config=None,
        log_level="critical",  # Or any stranger could fill the log. The door logs what is our own fault.
        access_log=False,
    )
    config.load()
    config.ssl = context
    await _EmbeddedServer(config).serve([listener])
