"""Statements that SQLAlchemy compiles once and the driver then runs by itself, for one row or for many.

On the paths that every job or call takes, SQLAlchemy's own execution costs several times what SQLite does. The price
is that values pass unconverted: a boolean comes back as 0 or 1.

Python's driver gives up the GIL for each statement, and binds a NULL several times slower than a value. So an INSERT
takes many rows that have the same NULL columns, and leaves those out.
"""

import sqlite3
from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache, partial
from itertools import chain, repeat
from operator import is_, itemgetter
from typing import Any, NamedTuple

from sqlalchemy import Connection, Insert, Select, UpdateBase
from sqlalchemy.dialects import sqlite
from sqlalchemy.exc import DBAPIError

Values = dict[str, Any]
Row = tuple[object, ...]

CACHED_STATEMENTS = 256
_MOST_ROWS_A_STATEMENT = 64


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


def write(driver: sqlite3.Connection, statement: UpdateBase, names: tuple[str, ...], rows: Sequence[Row]) -> None:
    """Runs it for each row, whose values have these names. Make the statement once: each new one is compiled again.

    Rows keep their order only if the same columns are NULL in them.
    """
    by_nulls: dict[bytes, list[Row]] = {}
    for row in rows:
        by_nulls.setdefault(bytes(map(is_, row, repeat(None))), []).append(row)

    for nulls, alike in by_nulls.items():
        sql, values_of, most_rows = _compiled(statement, names, nulls)
        start = 0
        while left := len(alike) - start:
            count = min(1 << (left.bit_length() - 1), most_rows)  # Powers of two are few enough for SQLite's cache.
            values = tuple(chain.from_iterable(map(values_of, alike[start : start + count])))
            run(driver, _for_many(sql, count) if count > 1 else sql, values)
            start += count


class _Compiled(NamedTuple):
    sql: str  # for one row
    values_of: Callable[[Row], Row]  # picks the values of a row, in the order in which the SQL takes them
    most_rows: int  # in one statement


@lru_cache(maxsize=CACHED_STATEMENTS)
def _compiled(statement: UpdateBase, names: tuple[str, ...], nulls: bytes) -> _Compiled:
    """`nulls` has a 1 for each name whose value is NULL."""
    takes_many = isinstance(statement, Insert) and statement.select is None
    bound = [name for name, is_null in zip(names, nulls, strict=True) if not (is_null and takes_many)]
    compiled = statement.compile(dialect=sqlite.dialect(), column_keys=bound)
    first, *rest = map(names.index, compiled.positiontup or ())
    values_of = itemgetter(first, *rest) if rest else itemgetter(slice(first, first + 1))
    return _Compiled(compiled.string, values_of, _MOST_ROWS_A_STATEMENT if takes_many else 1)


@lru_cache(maxsize=CACHED_STATEMENTS)
def _for_many(for_one: str, count: int) -> str:
    """Turns the SQL that inserts one row into SQL that inserts `count`."""
    head, _, rest = for_one.partition(" VALUES ")
    one_row, *on_conflict = rest.partition(" ON CONFLICT ")
    return f"{head} VALUES {', '.join([one_row] * count)}{''.join(on_conflict)}"
