"""Writes the rows of which every task has several: attempts and events.

Python's driver gives up the GIL for each statement, and binds a NULL several times slower than a value. So rows go many
to a statement, and a column that is NULL in all of them is left out.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain

from sqlalchemy import Connection, Insert
from sqlalchemy.dialects import sqlite

Row = tuple[object, ...]

_ROWS_A_STATEMENT = (32, 4, 1)  # Few sizes, so that SQLite's cache keeps them. Old builds bind 999 values at most.


def write(connection: Connection, statement: Insert, names: Sequence[str], rows: Sequence[Row]) -> None:
    """`names` are the columns of each row."""
    if not rows:
        return
    columns = {name: column for name, column in zip(names, zip(*rows, strict=True), strict=True) if _has_values(column)}
    head, one_row, order = _compiled(statement, tuple(columns))
    values, start = tuple(chain.from_iterable(zip(*map(columns.__getitem__, order), strict=True))), 0
    for size in _ROWS_A_STATEMENT:
        width = size * len(order)
        if groups := [values[at : at + width] for at in range(start, len(values) - width + 1, width)]:
            connection.exec_driver_sql(f"{head} VALUES {', '.join([one_row] * size)}", groups)
            start += width * len(groups)


def _has_values(column: Row) -> bool:
    return column[0] is not None or column.count(None) < len(column)


@lru_cache(maxsize=256)
def _compiled(statement: Insert, names: tuple[str, ...]) -> tuple[str, str, list[str]]:
    compiled = statement.compile(dialect=sqlite.dialect(), column_keys=names)
    head, _, one_row = compiled.string.partition(" VALUES ")
    return head, one_row, compiled.positiontup or []
