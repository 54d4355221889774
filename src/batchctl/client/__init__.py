"""The Python SDK, which the commands use too. It imports the stubs and gRPC, and nothing of the server.

Everything is written once, as coroutines over a transport. `asynchronous` has the client, and `blocking` runs the same
code over a transport that never suspends. `requests` builds the messages that submit work, and `wire` sends them.
What is public is what the `batchctl` package exports.
"""

import logging
from collections.abc import Iterable

from batchctl.wire_text import from_wire

logger = logging.getLogger(__name__)


def log_warnings(warnings: Iterable[str]) -> None:
    """Logs the warnings of a server's reply."""
    for warning in warnings:
        logger.warning("%s", from_wire(warning))
