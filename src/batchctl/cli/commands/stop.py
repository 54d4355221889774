"""`stop`."""

from typing import Annotated

from batchctl.cli.arguments.signatures import Option
from batchctl.cli.command_client import CommandClient
from batchctl.cli.display.output import say
from batchctl.client.wire.stopping import stop_server


def stop(kill: Annotated[bool, Option("--kill", help="Cancel the running jobs first.")] = False) -> None:
    """Make the server leave. Running tasks go on, and waiting jobs stay queued for the next server."""
    with CommandClient(start_server=False) as client:  # One that it started would begin the waiting jobs.
        if not stop_server(client.connection, kill):
            say("no server is running.")
