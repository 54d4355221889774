"""`web`."""

import ipaddress
import os
import sys
import webbrowser
from contextlib import suppress
from urllib.parse import urlsplit

from batchctl.cli.connecting import CommandClient
from batchctl.cli.output import say
from batchctl.client.errors import BatchctlError
from batchctl.v1 import admin_service_pb2 as pb


def web() -> None:
    """Print the address of the dashboard, and open it in a browser."""
    with CommandClient() as client:
        url = client.call(lambda stubs: stubs.admin.GetServer, pb.GetServerRequest()).web_url
        server = client.connection.endpoint.address or "localhost:0"
    if not url:
        raise BatchctlError("the server's dashboard is off. Start it again with `batchctl serve --web HOST:PORT`.")
    parts, server_host = urlsplit(url), server.rpartition(":")[0]
    is_out_of_reach = _is_loopback(parts.hostname or "") and not _is_loopback(server_host)
    # The name by which we reach the server stands in for a wildcard, and is the one on its certificate.
    if not is_out_of_reach and (parts.scheme == "https" or ipaddress.ip_address(parts.hostname or "").is_unspecified):
        url = parts._replace(netloc=f"{server_host}:{parts.port}").geturl()
    print(url, flush=True)
    if is_out_of_reach:
        say(f"that is on {server_host} only. Reach it with `ssh -L {parts.port}:{parts.netloc} {server_host}`.")
    elif not (_has_browser() and webbrowser.open(url)):
        say("found no browser here. Open that address in one.")


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host == "localhost"


def _has_browser() -> bool:
    """Without a screen Python would start one for the terminal, which runs no scripts."""
    return sys.platform != "linux" or any(map(os.getenv, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")))
