"""Sends a request to the socket in the runner's directory, on which `batchctl.engines.gateway` listens."""

import json
import socket
import struct
from collections.abc import Callable
from typing import Any

from batchctl.runner import protocol
from batchctl.runner.ipc import json_lines

# A request and its reply are each a JSON object and some bytes, after the lengths of the two.
FRAME = struct.Struct("!II")
TRANSFER_SIZE = 4 * 1024 * 1024  # the most bytes in either
MOST_RANGES = 1000  # of blobs, in one request
TREE_LENGTH = struct.Struct("!Q")  # with which an output starts

RETRY_DELAY = 0.25  # It is also how often `check` is called.
_READ_SIZE = 1024 * 1024


def exchange(
    request: dict[str, object],
    data: bytes = b"",
    check: Callable[[], None] = lambda: None,
    path: str = protocol.TRANSFERS,
) -> tuple[dict[str, Any], bytes]:
    """Sends one request, and returns the reply with its bytes. Raises OSError if the request should be sent again.

    It waits for as long as `check` raises nothing. The default path is for a process in the runner's directory.
    """
    header = json_lines.encode(request)
    with socket.socket(socket.AF_UNIX) as peer:
        peer.connect(path)
        peer.sendall(FRAME.pack(len(header), len(data)) + header)
        peer.sendall(data)
        peer.settimeout(RETRY_DELAY)
        header_size, data_size = FRAME.unpack(_receive(peer, FRAME.size, check))
        reply: dict[str, Any] = json.loads(_receive(peer, header_size, check))
        if reply.get("is_unavailable"):
            raise ConnectionError
        return reply, _receive(peer, data_size, check)


def _receive(peer: socket.socket, size: int, check: Callable[[], None]) -> bytes:
    parts = []
    while size:
        try:
            parts.append(peer.recv(min(size, _READ_SIZE)))
        except TimeoutError:
            check()
            continue
        if not parts[-1]:
            raise ConnectionError
        size -= len(parts[-1])
    return b"".join(parts)
