"""Listens for browsers. Until the first one comes, nothing else of the dashboard is loaded."""

import asyncio
import importlib
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress

import msgspec

from batchctl.api import tls
from batchctl.api.auth import Authenticator, Peers
from batchctl.api.middleware import Middleware
from batchctl.app.app import App
from batchctl.app.config.settings import DEFAULT_WEB
from batchctl.app.config.values import Address
from batchctl.errors import CannotServe
from batchctl.home import Home

logger = logging.getLogger(__name__)


class _LastRun(msgspec.Struct, frozen=True):
    """The home's next server takes the same port, so that open pages keep working."""

    wanted: str = ""
    port: int = 0


@asynccontextmanager
async def dashboard(home: Home, app: App, rpcs: Middleware, wanted: Address) -> AsyncIterator[str]:
    """Serves the dashboard, and yields its URL. It takes another port if the one wanted is in use."""
    context = tls.context(app.settings)
    last = _last_run_of(home)
    listener = _listen(wanted, _ports_to_try(wanted, last))
    address = wanted._replace(port=listener.getsockname()[1])
    if (this := _LastRun(str(wanted), address.port)) != last:
        with suppress(OSError):  # A full disk must not keep the server from starting.
            home.last_web.write_bytes(msgspec.json.encode(this))
    peers = Peers(address)
    needs_token = app.settings.needs_token or address.is_wildcard
    authenticator = Authenticator(app, None if needs_token else peers)

    async def serve() -> None:
        try:
            await _first_connection(listener)
            server = await asyncio.to_thread(importlib.import_module, "batchctl.web.server")
            await server.serve(home, app, rpcs, authenticator, listener, context)
        except Exception as error:
            logger.error("the dashboard failed", exc_info=error)
            listener.close()

    with listener, closing(peers):
        serving = asyncio.create_task(serve())
        try:
            yield f"{'https' if context else 'http'}://{address}/"
        finally:
            serving.cancel()
            await asyncio.wait([serving])


def _last_run_of(home: Home) -> _LastRun:
    try:
        return msgspec.json.decode(home.last_web.read_bytes(), type=_LastRun)
    except (OSError, msgspec.DecodeError):
        return _LastRun()


def _ports_to_try(wanted: Address, last: _LastRun) -> list[int]:
    """A port that the user chose comes first. Otherwise the last server's does."""
    if last.wanted != str(wanted):
        return [wanted.port]
    if wanted is DEFAULT_WEB or not wanted.port:
        return [last.port, wanted.port]
    return [wanted.port, last.port]


def _listen(wanted: Address, ports: list[int]) -> socket.socket:
    """Listens on the first of the ports that is free, or else on any."""
    host, family = wanted.host, wanted.family
    for port in ports:
        with suppress(OSError, OverflowError):
            return socket.create_server((host, port), family=family)
    try:
        return socket.create_server((host, 0), family=family)
    except OSError as error:
        raise CannotServe(f"cannot listen on {host}: {error.strerror}. Choose another --web.") from None


async def _first_connection(listener: socket.socket) -> None:
    loop, connected = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(listener, connected.set)
    try:
        await connected.wait()
    finally:
        loop.remove_reader(listener)
