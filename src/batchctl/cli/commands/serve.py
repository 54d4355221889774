"""`serve`, `stop`, `address` and `web`. `serve` runs the server in this process."""

import gc
import ipaddress
import os
import signal
import sys
import threading
import time
import webbrowser
from contextlib import suppress
from typing import Annotated
from urllib.parse import urlsplit

import click

from batchctl.cli.arguments import parsing
from batchctl.cli.arguments.signatures import Option
from batchctl.cli.command_client import CommandClient
from batchctl.cli.display.output import say
from batchctl.client.errors import BatchctlError, Unavailable
from batchctl.client.wire import autostart
from batchctl.client.wire.connection import Connection
from batchctl.client.wire.endpoint import is_loopback
from batchctl.client.wire.transports import drive
from batchctl.errors import quoted
from batchctl.home import Home
from batchctl.v1.admin_service_pb2 import StopServerRequest
from batchctl.v1.node_service_pb2 import ListNodesRequest

HomeOption = Annotated[
    str | None, Option("--home", metavar="DIR", help="The state directory. Default: $BATCHCTL_HOME.")
]
_POLL_INTERVAL = 0.01
_TROUBLE_INTERVAL = 1.0


def _setting(name: str, metavar: str, help: str) -> Option:
    """The option for a setting, whose value is checked as the server will read it."""

    def checked(text: str) -> str:
        from batchctl.app.config.sources import READERS

        try:
            READERS[name](text)
        except ValueError as error:
            raise click.BadParameter(f"{quoted(text)} {error}") from None
        return text

    return Option(f"--{name.replace('_', '-')}", parser=checked, metavar=metavar, help=help)


def serve(
    home: HomeOption = None,
    config: Annotated[
        str | None, Option("--config", metavar="FILE", help="The settings file. Default: config.toml in the home.")
    ] = None,
    listen: Annotated[
        str | None,
        _setting("listen", "HOST:PORT", "The gRPC address. Port 0 picks a free one. Default: 127.0.0.1:50051."),
    ] = None,
    web: Annotated[
        str | None, _setting("web", "HOST:PORT|off", "The dashboard. Default: 127.0.0.1:8551, if free.")
    ] = None,
    cpus: Annotated[
        float | None, Option("--cpus", parser=parsing.cpus, metavar="N", help="CPUs for tasks. Default: all available.")
    ] = None,
    memory: Annotated[
        int | None,
        Option("--memory", parser=parsing.size, metavar="SIZE", help="Memory for tasks. Default: all available."),
    ] = None,
    gpus: Annotated[
        int | None,
        Option("--gpus", parser=parsing.count, metavar="N", help="GPUs for tasks. Default: all that are found."),
    ] = None,
    gpu_ids: Annotated[
        str | None, _setting("gpu_ids", "A,B", "Use only these GPUs, named as in CUDA_VISIBLE_DEVICES.")
    ] = None,
    engine: Annotated[str | None, _setting("engine", "local|ray", "Where tasks run. Default: local.")] = None,
    ray_address: Annotated[
        str | None, _setting("ray_address", "HOST:PORT", "The head of a Ray cluster. Default: start a local one.")
    ] = None,
    resources: Annotated[
        list[str] | None, Option("--resource", metavar="NAME=N", help="Set the total of a named resource.")
    ] = None,
    run_as: Annotated[
        str | None, _setting("run_as", "server|submitter", "Whose OS user a job gets. `submitter` needs root.")
    ] = None,
    require_token: Annotated[
        bool, Option("--require-token", help="Require a token of the server's own user too.")
    ] = False,
    tls_cert: Annotated[
        str | None, Option("--tls-cert", metavar="FILE", help="Serve TLS with this certificate.")
    ] = None,
    tls_key: Annotated[str | None, Option("--tls-key", metavar="FILE", help="The certificate's key.")] = None,
    tls_client_ca: Annotated[
        str | None, Option("--tls-client-ca", metavar="FILE", help="Require client certificates signed by this CA.")
    ] = None,
    allow_plaintext: Annotated[
        bool, Option("--allow-plaintext", help="Allow addresses other than loopback without TLS.")
    ] = False,
    metrics: Annotated[
        str | None, _setting("metrics", "HOST:PORT", "Serve Prometheus metrics at this address.")
    ] = None,
    service: Annotated[
        bool, Option("--service", help="Never start this home's server on demand. Implied under systemd.")
    ] = False,
    others: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting of the configuration file.")
    ] = None,
) -> None:
    """Run the server in the foreground. Servers that start on demand later get the same settings."""
    if gpus is not None and gpu_ids is not None:
        raise click.UsageError("give either --gpus or --gpu-ids.")
    named = {
        "listen": listen,
        "web": web,
        "cpus": cpus,
        "memory": memory and f"{memory}B",
        "gpus": gpus,
        "gpu_ids": gpu_ids,
        "engine": engine,
        "ray_address": ray_address,
        "run_as": run_as,
        "require_token": require_token or None,
        "tls_cert": tls_cert,
        "tls_key": tls_key,
        "tls_client_ca": tls_client_ca,
        "allow_plaintext": allow_plaintext or None,
        "metrics": metrics,
    }
    flags = parsing.pairs("--set", others) | {name: str(value) for name, value in named.items() if value is not None}
    totals = {name: parsing.count(total) for name, total in parsing.pairs("--resource", resources).items()}

    gc.disable()  # While the server loads. It turns the collector on again.
    from batchctl.server.process import serve_in_foreground

    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    serve_in_foreground(Home.locate(home), config, flags, totals, service)


def address() -> None:
    """Print the server's HOST:PORT, for other clients."""
    with CommandClient() as client:
        print(client.server.address)


def web() -> None:
    """Print the dashboard's address, and open it in a browser."""
    with CommandClient() as client:
        url = client.server.web_url
        server = client.connection.endpoint.address or "localhost:0"
    if not url:
        raise BatchctlError("the server's dashboard is off. Start it again with `batchctl serve --web HOST:PORT`.")
    parts, server_host = urlsplit(url), server.rpartition(":")[0]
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


def stop(kill: Annotated[bool, Option("--kill", help="Cancel the running jobs first.")] = False) -> None:
    """Stop the server. Running tasks continue, and waiting jobs stay queued for the next server."""
    with CommandClient(start_server=False) as client:  # A new server would start the waiting jobs.
        if not _stop_server(client.connection, kill):
            say("no server is running.")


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
        drive(connection.call_once(lambda stubs: stubs.admin.StopServer, StopServerRequest(kill=kill), deadline))
    finally:
        answered.set()


def _report_trouble(connection: Connection, until: threading.Event) -> None:
    said = ""
    with suppress(BatchctlError):
        while not until.wait(_TROUBLE_INTERVAL):
            call = connection.call_once(lambda stubs: stubs.nodes.ListNodes, ListNodesRequest(), connection.timeout)
            if (trouble := drive(call).trouble) not in ("", said):
                outlook = "If that lasts, they count as lost, and may go on running. See the setting ray_timeout."
                say(f"waiting for tasks that cannot be reached: {(said := trouble)}. {outlook}")
