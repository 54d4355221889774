"""Statements that SQLAlchemy compiles once and the driver then runs by itself, for one row or for many.

On the paths that every job or call takes, SQLAlchemy's own execution costs several times what SQLite does. The price
is that values pass unconverted: a boolean comes back as 0 or 1.

Python's driver gives up the GIL for each statement, and binds a NULL several times slower than a value. So an INSERT
takes many rows, and a column that is NULL in all of them is left out.
"""

import sqlite3
from collections import namedtuple
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache, partial
from itertools import chain
from typing import Any

from sqlalchemy import Connection, Insert, Select, UpdateBase
from sqlalchemy.dialects import sqlite
from sqlalchemy.exc import DBAPIError

Values = dict[str, Any]
Row = tuple[object, ...]

_ROWS_A_STATEMENT = (32, 4, 1)  # Few sizes, so that SQLite's cache keeps them.


def driver_of(connection: Connection) -> sqlite3.Connection:
    driver = connection.connection.driver_connection
    assert isinstance(driver, sqlite3.Connection)
    return driver


def run(driver: sqlite3.Connection, sql: str, parameters: Sequence[object] | Mapping[str, object] = ()) -> list[Any]:
    """Returns all its rows, and raises what SQLAlchemy would."""
    try:
        return driver.execute(sql, parameters).fetchall()
    except sqlite3.Error as error:
        raise DBAPIError(sql, None, error) from error


def begin(driver: sqlite3.Connection) -> None:
    if driver.in_transaction:  # A COMMIT that fails may leave it open, and SQLAlchemy takes it for closed.
        run(driver, "ROLLBACK")
    # Left to itself, Python's driver begins late, and not at all for a change of schema.
    run(driver, "BEGIN IMMEDIATE")


@contextmanager
def rolled_back_on_error(driver: sqlite3.Connection) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with suppress(sqlite3.Error):
            driver.rollback()
        raise


class Query:
    """A SELECT that is compiled at its first use. Its rows are named tuples."""

    def __init__(self, select: Select[Any]) -> None:
        self._select = select

    def all(self, driver: sqlite3.Connection, parameters: Mapping[str, object]) -> list[Any]:
        sql, constants, make_row = self._compiled
        return list(map(make_row, run(driver, sql, {**constants, **parameters})))

    @cached_property
    def _compiled(self) -> tuple[str, Mapping[str, object], "partial[Any]"]:
        compiled = self._select.compile(dialect=sqlite.dialect(paramstyle="named"))
        row_type = namedtuple("Row", self._select.selected_columns.keys(), rename=True)  # type: ignore[misc]
        return compiled.string, compiled.params, partial(tuple.__new__, row_type)


def write(driver: sqlite3.Connection, statement: UpdateBase, names: Sequence[str], rows: Sequence[Row]) -> None:
    """Runs it for each row, whose values have these names. Make the statement once: each new one is compiled again."""
    columns = dict(zip(names, zip(*rows, strict=True), strict=True))
    takes_many = isinstance(statement, Insert) and statement.select is None
    if takes_many:
        nulls = (None,) * len(rows)
        names = [name for name, column in columns.items() if column != nulls]
    for_one, order = _compiled(statement, tuple(names))
    ordered_rows = zip(*[columns[name] for name in order], strict=True)
    values = tuple(chain.from_iterable(ordered_rows))

    start = 0
    for count in _ROWS_A_STATEMENT if takes_many else (1,):
        width = count * len(order)
        while start + width <= len(values):
            run(driver, _for_many(for_one, count) if count > 1 else for_one, values[start : start + width])
            start += width


@lru_cache(maxsize=256)
def _compiled(statement: UpdateBase, names: tuple[str, ...]) -> tuple[str, Sequence[str]]:
    """Returns its SQL for values of these names, and the order in which that takes them."""
    compiled = statement.compile(dialect=sqlite.dialect(), column_keys=names)
    return compiled.string, compiled.positiontup or ()


@lru_cache(maxsize=256)
def _for_many(for_one: str, count: int) -> str:
    """Turns the SQL that inserts one row into SQL that inserts `count`."""
    head, _, rest = for_one.partition(" VALUES ")
    one_row, *on_conflict = rest.partition(" ON CONFLICT ")
    return f"{head} VALUES {', '.join([one_row] * count)}{''.join(on_conflict)}"
