"""The commands about a running server: `address`, `web` and `stop`."""

import ipaddress
import os
import sys
import threading
import time
import webbrowser
from contextlib import suppress
from typing import Annotated
from urllib.parse import urlsplit

from batchctl.cli.arguments.parsing import Json
from batchctl.cli.arguments.signatures import Option
from batchctl.cli.command_client import CommandClient
from batchctl.cli.display.output import print_json, say
from batchctl.client.errors import BatchctlError, Unavailable
from batchctl.client.wire import autostart
from batchctl.client.wire.connection import Connection
from batchctl.client.wire.endpoint import is_loopback
from batchctl.client.wire.transports import run_blocking
from batchctl.v1.admin_service_pb2 import StopServerRequest, StopServerResponse
from batchctl.v1.node_service_pb2 import ListNodesRequest

_POLL_INTERVAL = 0.01
_TROUBLE_INTERVAL = 1.0


def address(as_json: Json = False) -> None:
    """Print the server's HOST:PORT, for other clients."""
    with CommandClient() as client:
        if as_json:
            print_json(client.server)
        else:
            print(client.server.address)


def web() -> None:
    """Print the dashboard's address, and open it in a browser."""
    with CommandClient() as client:
        url = client.server.web_url
        server = client.connection.endpoint.address or "localhost:0"
    if not url:
        raise BatchctlError("the server's dashboard is off. Start it again with `batchctl serve --web HOST:PORT`.")
    parts = urlsplit(url)
    server_host = server.rpartition(":")[0]
    is_out_of_reach = is_loopback(parts.hostname or "") and not is_loopback(server_host)
    # The name by which we reach the server stands in for a wildcard, and is the one on its certificate.
    if not is_out_of_reach and (parts.scheme == "https" or ipaddress.ip_address(parts.hostname or "").is_unspecified):
        url = parts._replace(netloc=f"{server_host}:{parts.port}").geturl()
    print(url, flush=True)
    if is_out_of_reach:
        say(f"that is on {server_host} only. Reach it with `ssh -L {parts.port}:{parts.netloc} {server_host}`.")
    elif not (_has_browser() and webbrowser.open(url)):
        say("found no browser here. Open that address in one.")


def _has_browser() -> bool:
    """Without a display, Python would start a text browser, which runs no JavaScript."""
    return sys.platform != "linux" or any(map(os.getenv, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")))


def stop(
    kill: Annotated[bool, Option("--kill", help="Cancel the running jobs first.")] = False, as_json: Json = False
) -> None:
    """Stop the server. Running tasks continue, and waiting jobs stay queued for the next server."""
    with CommandClient(start_server=False) as client:  # A new server would start the waiting jobs.
        if not _stop_server(client.connection, kill):
            say("no server is running.")
    if as_json:
        print_json(StopServerResponse())


def _stop_server(connection: Connection, kill: bool) -> bool:
    """Returns whether a server was running. For a local one it waits until the process has exited."""
    if not connection.endpoint.is_local:
        _request_stop(connection, kill)
        return True
    home = connection.endpoint.home
    if kill and home.database.exists():
        autostart.ensure_server(home, dispatch=False)  # Tasks may be running without one.
    while home.has_server() and not autostart.is_answering(home):  # It is starting or stopping.
        time.sleep(_POLL_INTERVAL)
    if not (pid := home.server_pid()):
        return False
    try:
        _request_stop(connection, kill)
    except Unavailable:
        if autostart.is_answering(home):
            raise  # Otherwise another client has just stopped it.
    while home.server_pid() == pid:
        time.sleep(_POLL_INTERVAL)
    return True


def _request_stop(connection: Connection, kill: bool) -> None:
    deadline = None if kill else connection.timeout  # A grace period may be of any length.
    answered = threading.Event()
    threading.Thread(target=_report_trouble, args=(connection, answered), daemon=True).start()
    try:
        run_blocking(connection.call_once(lambda stubs: stubs.admin.StopServer, StopServerRequest(kill=kill), deadline))
    finally:
        answered.set()


def _report_trouble(connection: Connection, until: threading.Event) -> None:
    """While `stop` waits, says which nodes the engine cannot reach."""
    said = ""
    with suppress(BatchctlError):
        while not until.wait(_TROUBLE_INTERVAL):
            call = connection.call_once(lambda stubs: stubs.nodes.ListNodes, ListNodesRequest(), connection.timeout)
            if (trouble := run_blocking(call).trouble) not in ("", said):
                warning = "If that lasts, they count as lost, and may go on running. See the setting ray_timeout."
                say(f"waiting for tasks that cannot be reached: {trouble}. {warning}")
                said = trouble
