"""Runs queries. They see committed state only, and none waits for the writer."""

import sqlite3
import threading
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Engine, Executable

from batchctl.store.prepared import Query, driver_of


class ReadConnections:
    """Any thread may use it: each has a connection of its own."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._connections: dict[int, tuple[Connection, sqlite3.Connection]] = {}

    def all(self, query: Executable | Query, **parameters: object) -> Sequence[Any]:
        """Reads to the end at once, since a query left open would keep seeing an old commit."""
        if isinstance(query, Query):
            return query.all(self.driver(), parameters)
        return self._own()[0].execute(query, parameters).all()

    def driver(self) -> sqlite3.Connection:
        return self._own()[1]

    def number(self, query: Executable) -> int:
        """The one value of a query, with 0 for NULL."""
        return int(self.all(query)[0][0] or 0)

    def close(self) -> None:
        for connection, _ in self._connections.values():
            connection.close()
        self._engine.dispose()

    def _own(self) -> tuple[Connection, sqlite3.Connection]:
        if (thread := threading.get_ident()) not in self._connections:
            connection = self._engine.connect()
            self._connections[thread] = connection, driver_of(connection)
        return self._connections[thread]
