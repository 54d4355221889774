"""Writes many rows at once, as a commit does with attempts.

Python's driver gives up the GIL for each statement, and binds a NULL several times slower than a value. So rows go many
to a statement, and a column that is NULL in all of them is left out.
"""

import sqlite3
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain

from sqlalchemy import Insert

from batchctl.store import prepared

Row = tuple[object, ...]

_ROWS_A_STATEMENT = (32, 4, 1)  # Few sizes, so that SQLite's cache keeps them. Old builds bind 999 values at most.


def write(driver: sqlite3.Connection, statement: Insert, names: Sequence[str], rows: Sequence[Row]) -> None:
    """`names` are the columns of each row."""
    if not rows:
        return
    nulls = (None,) * len(rows)
    columns = {name: column for name, column in zip(names, zip(*rows, strict=True), strict=True) if column != nulls}
    for_one, order = prepared.compile_change(statement, tuple(columns))
    values, start = tuple(chain.from_iterable(zip(*map(columns.__getitem__, order), strict=True))), 0
    for size in _ROWS_A_STATEMENT:
        width = size * len(order)
        while start + width <= len(values):
            prepared.run(driver, _for_many(for_one, size), values[start : start + width])
            start += width


@lru_cache(maxsize=256)
def _for_many(for_one: str, count: int) -> str:
    head, _, one_row = for_one.partition(" VALUES ")
    return f"{head} VALUES {', '.join([one_row] * count)}"
