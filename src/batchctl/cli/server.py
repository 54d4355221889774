"""`serve`, `stop` and `address`."""

import signal
import time
from typing import Annotated

from typer import Option

from batchctl.cli import parsing
from batchctl.cli.output import connect, say
from batchctl.client import autostart
from batchctl.home import Home
from batchctl.v1 import admin_service_pb2 as pb

_LOOK_AGAIN_DELAY = 0.01


def serve(
    home: Annotated[str | None, Option("--home", metavar="DIR", help="Default: $BATCHCTL_HOME.")] = None,
    listen: Annotated[
        str, Option("--listen", metavar="HOST:PORT", help="A loopback address. Port 0 takes a free one.")
    ] = "127.0.0.1:50051",
    cpus: Annotated[
        float | None, Option("--cpus", parser=parsing.cpus, metavar="N", help="Default: all that it may use.")
    ] = None,
    queue_within: Annotated[
        float | None,
        Option("--queue-within", parser=parsing.duration, metavar="D", help="From AddJob to QueueJob. Default: 1h."),
    ] = None,
) -> None:
    """Run the server in the foreground. Servers that start on demand later get the same settings."""
    from batchctl.cli.serving import serve_in_foreground

    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    serve_in_foreground(Home.locate(home), listen, cpus, queue_within)


def stop(kill: Annotated[bool, Option("--kill", help="Cancel the running jobs first.")] = False) -> None:
    """Make the server leave. Running tasks go on, and waiting jobs stay queued for the next server."""
    with connect() as connection:
        home = connection.home
        if not connection.address and not home.has_server():
            if not (kill and home.database.exists()):
                say("no server is running.")
                return
            autostart.ensure_server(home, dispatch=False)  # Tasks may be running without one.
        connection.call(lambda stubs: stubs.admin.GetServer, pb.GetServerRequest())
        leaving = None if connection.address else home.server_pid()
        connection.call_once(lambda stubs: stubs.admin.StopServer, pb.StopServerRequest(kill=kill))
    while leaving and home.server_pid() == leaving:
        time.sleep(_LOOK_AGAIN_DELAY)


def address() -> None:
    """Print the HOST:PORT of the server, for grpcurl and other clients."""
    with connect() as connection:
        print(connection.call(lambda stubs: stubs.admin.GetServer, pb.GetServerRequest()).address)
