"""How the database is opened and read. A query sees committed state only, and never waits for the writer."""

import sqlite3
import threading
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Engine, Executable, QueuePool, create_engine, event

from batchctl.store import prepared
from batchctl.store.prepared import Query, driver_of

# How long a statement waits for a lock that another program holds. Within the server there is one writer.
BUSY_TIMEOUT = 5.0
_WRITING = (
    "auto_vacuum=INCREMENTAL",  # It lets free pages be given back, and can be chosen only while the file is empty.
    "journal_mode=WAL",
    "synchronous=FULL",
    "secure_delete=ON",  # Otherwise the secrets of a deleted job would stay in the file's free pages.
    f"journal_size_limit={16 * 1024 * 1024}",
)


def for_writing(path: Path, *, foreign_keys: bool = True) -> Engine:
    engine = _engine(path, "mode=rwc", [*_WRITING, f"foreign_keys={foreign_keys}"])

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        prepared.begin(driver_of(connection))

    return engine


def for_reading(path: Path) -> Engine:
    """Each statement sees the latest commit."""
    return _engine(path, "mode=rw", ["query_only=ON"])


def for_inspecting(path: Path) -> Engine:
    """Changes no byte of the database, whatever state it is in."""
    has_wal = path.with_name(f"{path.name}-wal").exists()
    return _engine(path, "mode=ro" if has_wal else "immutable=1", [])


def copy(source: Path, target: Path) -> None:
    """Copies a database as it is at one moment, while others go on writing it. Raises sqlite3.Error."""
    with (
        closing(sqlite3.connect(f"{source.as_uri()}?mode=ro", uri=True, timeout=BUSY_TIMEOUT)) as reading,
        closing(sqlite3.connect(target)) as writing,
    ):
        reading.backup(writing)


def _engine(path: Path, options: str, pragmas: Sequence[str]) -> Engine:
    def connect() -> sqlite3.Connection:
        connection = sqlite3.connect(
            f"{path.as_uri()}?{options}",
            uri=True,
            timeout=BUSY_TIMEOUT,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=prepared.CACHED_STATEMENTS,
        )
        for pragma in pragmas:
            connection.execute(f"PRAGMA {pragma}")
        # SQLite's own lower() knows only ASCII. The argument is a BLOB, as a command need not be UTF-8.
        connection.create_function(
            "casefold", 1, lambda data: data.decode(errors="replace").casefold(), deterministic=True
        )
        return connection

    # Parameters are hidden from errors, and so from the log: they hold users' environments.
    return create_engine("sqlite://", creator=connect, poolclass=QueuePool, max_overflow=-1, hide_parameters=True)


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
