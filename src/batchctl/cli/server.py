"""`stop` and `address`."""

import time
from typing import Annotated

from typer import Option

from batchctl.cli.connecting import CommandClient
from batchctl.cli.output import say
from batchctl.client import autostart
from batchctl.client.errors import Unavailable
from batchctl.client.transports import drive
from batchctl.v1 import admin_service_pb2 as pb

_LOOK_AGAIN_DELAY = 0.01


def stop(kill: Annotated[bool, Option("--kill", help="Cancel the running jobs first.")] = False) -> None:
    """Make the server leave. Running tasks go on, and waiting jobs stay queued for the next server."""
    with CommandClient(start_server=False) as client:  # One that it started would begin the waiting jobs.
        home, is_local = client.connection.endpoint.home, client.connection.endpoint.is_local
        if is_local and kill and home.database.exists():
            autostart.ensure_server(home, dispatch=False)  # Tasks may be running without one.
        while is_local and home.has_server() and not autostart.is_answering(home):  # It is starting, or leaving.
            time.sleep(_LOOK_AGAIN_DELAY)
        leaving = home.server_pid() if is_local else None
        if is_local and not leaving:
            say("no server is running.")
            return
        deadline = None if kill else client.connection.timeout  # A grace period may be of any length.
        request = pb.StopServerRequest(kill=kill)
        try:
            drive(client.connection.call_once(lambda stubs: stubs.admin.StopServer, request, deadline))
        except Unavailable:
            if not is_local or autostart.is_answering(home):
                raise  # Otherwise somebody else has just told it to leave.
    while leaving and home.server_pid() == leaving:
        time.sleep(_LOOK_AGAIN_DELAY)


def address() -> None:
    """Print the server's HOST:PORT, for other clients."""
    with CommandClient() as client:
        print(client.call(lambda stubs: stubs.admin.GetServer, pb.GetServerRequest()).address)
