"""Chooses the addresses that a server listens on, and explains when one is taken."""

import errno
import socket
from urllib.parse import urlsplit

from msgspec import Struct

from batchctl.app.config.settings import DEFAULT_WEB, Settings
from batchctl.app.config.values import Address
from batchctl.errors import CannotServe


class Addresses(Struct, frozen=True):
    grpc: Address
    metrics: Address | None
    web_url: str = ""  # known only once the dashboard listens


def choose(settings: Settings, *, on_demand: bool) -> Addresses:
    """Tries each port, before the home is touched. gRPC's own error would be a page of logging with no cause.

    Only a default address may move to a free port. A configured address is another object, even if it is equal.
    """
    grpc = settings.listen
    if _is_taken(grpc, "listen"):
        if not (on_demand and grpc is Settings.listen):
            raise port_taken(grpc, "listen")
        grpc = grpc._replace(port=0)
    if settings.metrics and _is_taken(settings.metrics, "metrics"):
        raise port_taken(settings.metrics, "metrics")
    if settings.web and _is_taken(settings.web, "web") and settings.web is not DEFAULT_WEB:
        raise port_taken(settings.web, "web")
    return Addresses(grpc, settings.metrics)


def port_taken(address: Address, setting: str) -> CannotServe:
    return CannotServe(
        f"{address} is already in use. Free it, or choose another port with `batchctl serve --{setting}` or the "
        f"setting {setting}; port 0 takes a free one."
    )


def warnings(settings: Settings, listening: Addresses) -> list[str]:
    """One for each default port that was taken. There are none if `listen` asks for any free port."""
    if settings.listen.port == 0:
        return []
    found = []
    if settings.listen.port != listening.grpc.port:
        found.append(
            f"{settings.listen} is in use, so this server listens on {listening.grpc}. "
            f"Set `listen` in {settings.file} to give it a fixed port"
        )
    if settings.web and settings.web.port not in (0, urlsplit(listening.web_url).port):
        found.append(
            f"{settings.web} was in use, so the dashboard is at {listening.web_url}. "
            f"Set `web` in {settings.file} to give it a fixed port"
        )
    return found


def _is_taken(address: Address, setting: str) -> bool:
    with socket.socket(address.family) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(address)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return True
            raise CannotServe(f"cannot listen on {address}: {error.strerror}. Choose another --{setting}.") from None
    return False
