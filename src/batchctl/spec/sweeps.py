"""A job's parameters, and which point of them each task gets.

The points are every combination of an input, a row of a table and a value of each parameter of the grid. They are
numbered like the digits of a number, with the last parameter changing fastest. So none of them is ever stored.
"""

import hashlib
import math
import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import quote

from msgspec import Struct

_ROUNDS = 8
_LONGEST_NAME = 160  # A script can add a suffix and stay below Linux's 255.
_HASH_BYTES = 8
_P_OR_DOT_IN_NUMBER = re.compile(r"(?<=\d)[p.](?=\d)")


class Parameter(Struct, frozen=True, omit_defaults=True):
    """One parameter of a grid. It takes the listed `values`, or else `count` whole numbers."""

    name: str
    values: tuple[str, ...] = ()
    first: int = 0
    step: int = 1
    count: int = 0
    width: int = 0  # to which the numbers are padded with zeros

    @property
    def size(self) -> int:
        return self.count or len(self.values)

    def value(self, position: int) -> str:
        return self.values[position] if self.values else str(self.first + position * self.step).zfill(self.width)


class Point(NamedTuple):
    """The combination of an input, a row and the grid's values that one task gets."""

    entry: int  # its position in the job's inputs
    row: int  # and in its table
    values: dict[str, str]  # of the grid


class Sweep(Struct, frozen=True, omit_defaults=True):
    grid: tuple[Parameter, ...] = ()
    columns: tuple[str, ...] = ()  # of the table. If there are any, the job's `task_env` has its rows.
    entries: int = 1  # how many inputs, or entries of a `task_env` that is no table
    rows: int = 1
    sample: int | None = None
    seed: int = 0

    @property
    def names(self) -> list[str]:
        return [*self.columns, *(parameter.name for parameter in self.grid)]

    @property
    def size(self) -> int:
        return self.entries * self.rows * math.prod([parameter.size for parameter in self.grid])

    @property
    def task_count(self) -> int:
        return min(self.size, self.sample or self.size)

    def point(self, index: int) -> Point:
        """The point that the task with this index gets."""
        number = _shuffled(index, self.size, self.seed) if self.sample and self.sample < self.size else index
        values = []
        for parameter in reversed(self.grid):
            number, digit = divmod(number, parameter.size)
            values.append((parameter.name, parameter.value(digit)))
        entry, row = divmod(number, self.rows)
        return Point(entry, row, dict(reversed(values)))

    def output_name(self, point: Point, row: Mapping[str, str]) -> str:
        """Such as `lr=0p1,seed=2`, so that two sweeps can share a directory. `row` is the point's row of the table."""
        values = {name: row.get(name, "") for name in self.columns} | point.values
        parts = [f"row{point.row + 1}"] if self.columns else []  # Two rows may be the same.
        name = ",".join([*parts, *(f"{key}={_escaped(value)}" for key, value in values.items())])
        if len(name) <= _LONGEST_NAME:
            return name
        digest = hashlib.blake2b(name.encode(), digest_size=_HASH_BYTES).hexdigest()
        return f"{name[: _LONGEST_NAME - len(digest) - 1]}~{digest}"


def _escaped(value: str) -> str:
    """A value as part of a file's name. It has no dot, where a script that changes the extension would cut the name."""
    text = quote(value, safe="+", errors="surrogateescape")
    return _P_OR_DOT_IN_NUMBER.sub(lambda match: "p" if match[0] == "." else "%70", text).replace(".", "%2E")


def _shuffled(position: int, size: int, seed: int) -> int:
    """The number at `position` in a random order of range(size), which takes no memory however large that is.

    A Feistel network permutes all numbers of an even count of bits, and is applied again until the result is in range.
    Stored jobs rely on this order, so it must never change.
    """
    half = (size.bit_length() + 1) // 2
    mask = (1 << half) - 1
    while True:
        left, right = position >> half, position & mask
        for turn in range(_ROUNDS):
            digest = hashlib.blake2b(b"%d %d %d" % (seed, turn, right), digest_size=8).digest()
            left, right = right, left ^ int.from_bytes(digest) & mask
        if (position := left << half | right) < size:
            return position
