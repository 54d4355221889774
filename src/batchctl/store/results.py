"""Reads the results of tasks, and sorts rows of any number in a temporary database."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from sqlalchemy import bindparam, select

from batchctl.errors import Exhausted
from batchctl.store.connections import ReadConnections
from batchctl.store.prepared import Query
from batchctl.store.rows import LARGEST_INTEGER
from batchctl.store.tables import attempts

_LATEST = Query(
    select(attempts.c.task_index, attempts.c.job_id, attempts.c.state, attempts.c.result).where(
        attempts.c.job_id == bindparam("id"),
        attempts.c.task_index >= bindparam("start"),
        attempts.c.task_index < bindparam("stop"),
        ~attempts.c.is_retried,
    )
)
_LARGEST_FLOAT = 1e308


def latest(connections: ReadConnections, job_id: int, start: int, stop: int) -> Sequence[Any]:
    """The index, the job, the state and the result of each task in the range that has an attempt."""
    return connections.all(_LATEST, id=job_id, start=start, stop=stop)


class Sorter:
    """Sorts rows by their keys. SQLite keeps a few megabytes in memory, and the rest in files that have no name.

    Numbers come first, then text, then missing values, in either direction. Equal rows keep their order.
    """

    def __init__(self, is_descending: Sequence[bool]) -> None:
        keys = [f"key{number}" for number in range(len(is_descending))]
        self._insert = f"INSERT INTO rows VALUES ({'?, ' * len(keys)}?)"
        self._order = ", ".join(
            f"{key} IS NULL, typeof({key}) = 'blob', {key} {'DESC' if is_down else 'ASC'}"
            for key, is_down in zip(keys, is_descending, strict=True)
        )
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute("PRAGMA temp_store=FILE")
        self._database.execute(f"CREATE TABLE rows ({', '.join(keys)}, row)")

    def add(self, keys: Iterable[Iterable[float | str | None]], rows: Iterable[str]) -> None:
        """Each of `keys` has a value for every row."""
        columns = [map(_storable, column) for column in keys]
        try:
            self._database.executemany(self._insert, zip(*columns, rows, strict=True))
        except sqlite3.OperationalError as error:
            raise _no_space(error) from None

    def sorted(self, limit: int | None) -> Iterator[str]:
        query = f"SELECT row FROM rows ORDER BY {self._order}, rowid LIMIT ?"
        try:
            for (row,) in self._database.execute(query, [-1 if limit is None else limit]):
                yield row
        except sqlite3.OperationalError as error:
            raise _no_space(error) from None

    def close(self) -> None:
        self._database.close()


def _storable(key: float | str | None) -> float | bytes | None:
    if isinstance(key, str):
        return key.encode(errors="surrogatepass")
    if isinstance(key, int) and abs(key) > LARGEST_INTEGER:
        return float(max(min(key, _LARGEST_FLOAT), -_LARGEST_FLOAT))
    return key


def _no_space(error: sqlite3.OperationalError) -> Exhausted:
    return Exhausted(f"the server cannot sort so many rows in its TMPDIR: {error}. Free some space, or filter them.")
