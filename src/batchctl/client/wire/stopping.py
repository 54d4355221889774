"""Makes a server leave, whether it is starting, serving, or leaving already."""

import time

from batchctl.client.errors import Unavailable
from batchctl.client.wire import autostart
from batchctl.client.wire.connection import Connection
from batchctl.client.wire.transports import drive
from batchctl.v1.admin_service_pb2 import StopServerRequest

_LOOK_AGAIN_DELAY = 0.01


def stop_server(connection: Connection, kill: bool) -> bool:
    """Returns whether there was one, and of a home's server only once it is gone. It needs a blocking connection."""
    if not connection.endpoint.is_local:
        _ask(connection, kill)
        return True
    home = connection.endpoint.home
    if kill and home.database.exists():
        autostart.ensure_server(home, dispatch=False)  # Tasks may be running without one.
    while home.has_server() and not autostart.is_answering(home):  # It is starting, or leaving.
        time.sleep(_LOOK_AGAIN_DELAY)
    if not (leaving := home.server_pid()):
        return False
    try:
        _ask(connection, kill)
    except Unavailable:
        if autostart.is_answering(home):
            raise  # Otherwise somebody else has just told it to leave.
    while home.server_pid() == leaving:
        time.sleep(_LOOK_AGAIN_DELAY)
    return True


def _ask(connection: Connection, kill: bool) -> None:
    deadline = None if kill else connection.timeout  # A grace period may be of any length.
    drive(connection.call_once(lambda stubs: stubs.admin.StopServer, StopServerRequest(kill=kill), deadline))
