"""`stop` and `address`."""

import time
from typing import Annotated

from typer import Option

from batchctl.cli.output import connect, say
from batchctl.client import autostart
from batchctl.v1 import admin_service_pb2 as pb

_LOOK_AGAIN_DELAY = 0.01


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
