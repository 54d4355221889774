"""Runs queries. They see committed state only, and none waits for the writer."""

import threading
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Engine, Executable


class Readings:
    """Any thread may use it: each has a connection of its own."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._connections: dict[int, Connection] = {}

    def all(self, query: Executable, **parameters: object) -> Sequence[Any]:
        """Reads to the end at once, since a query left open would keep seeing an old commit."""
        thread = threading.get_ident()
        if thread not in self._connections:
            self._connections[thread] = self._engine.connect()
        return self._connections[thread].execute(query, parameters).all()

    def number(self, query: Executable) -> int:
        """The one value of a query, with 0 for NULL."""
        return int(self.all(query)[0][0] or 0)

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()
        self._engine.dispose()
