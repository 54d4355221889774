"""The formats that `squeue` and `sinfo` share: `-o '%.9P %j'` and `-O partition:.9,name`."""

import gc
import re
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

from batchctl.compat.slurm import values
from batchctl.compat.slurm.entries import printable
from batchctl.compat.slurm.options import Options

_Row = TypeVar("_Row")
_FIT = -1  # as a width: that of the longest value
_LONG_WIDTH = 20


class Field(NamedTuple, Generic[_Row]):
    letter: str  # for -o; empty if it has none
    names: str  # for -O, with spaces between
    title: str
    value: Callable[[_Row], object]
    is_cut: bool = True  # to its column's width


class Column(NamedTuple, Generic[_Row]):
    field: Field[_Row]
    width: int = 0  # 0 is as wide as each value
    is_right: bool = False
    suffix: str = ""


def columns_of(options: Options, default: str, fields: Sequence[Field[_Row]], program: str) -> list[Column[_Row]]:
    """As in Slurm, a field that is unknown is reported and left out."""

    def text(literal: str) -> Column[_Row]:
        """A column that holds only the literal text between two fields."""
        return Column(Field("", "", "", lambda _: ""), suffix=literal)

    def column(field: Field[_Row] | None, name: str, size: str, suffix: str, width: int) -> Column[_Row]:
        if field is None:
            print(f"{program}: error: Invalid job format specification: {name}", file=sys.stderr)
            return text(suffix)
        return Column(field, _FIT if "#" in size else int(size.lstrip(".") or width), size.startswith("."), suffix)

    if "Format" in options:
        by_name = {name: field for field in fields for name in field.names.split()}
        parts = re.findall(r"([^,:]+)(?::(\.?\d{0,4})([^,]*))?", options["Format"])
        return [
            column(by_name.get(name.lower()), name, size, suffix, 0 if suffix else _LONG_WIDTH)
            for name, size, suffix in parts
        ]
    by_letter = {field.letter: field for field in fields if field.letter}
    if (short := options.get("format", default)).lower() == "%all":
        short = "|".join(f"%{letter}" for letter in sorted(by_letter, key=str.swapcase))
    return [
        column(by_letter.get(letter), letter, size, "", 0) if letter else text(literal.replace("%%", "%"))
        for size, letter, literal in re.findall(r"%(\.?(?:#|\d{0,4}))([A-Za-z])|(%%|[^%]+|%)", short)
    ]


def cells(columns: Iterable[Column[_Row]], row: _Row) -> list[str]:
    return [printable(str(column.field.value(row))) for column in columns]


def print_table(columns: Sequence[Column[_Row]], rows: Iterable[_Row], options: Options) -> None:
    table = [[column.field.title for column in columns], *(cells(columns, row) for row in rows)]
    widths = [max(len(line[n]) for line in table) if one.width == _FIT else one.width for n, one in enumerate(columns)]
    if "long" in options and "noheader" not in options:
        print(time.ctime())
    for line in table[1:] if "noheader" in options else table:
        for column, width, cell in zip(columns, widths, line, strict=True):
            cut = cell[:width] if width and (column.field.is_cut or line is table[0]) else cell
            sys.stdout.write((cut.rjust(width) if column.is_right else cut.ljust(width)) + column.suffix)
        sys.stdout.write("\n")


def sort(rows: list[_Row], order: str, fields: Sequence[Field[_Row]]) -> None:
    """Sorts by a list of letters such as `P,-t`. Numbers and durations in a cell are compared by their values."""
    by_letter = {field.letter: field for field in fields}

    def key(value: object) -> tuple[object, ...]:
        parts = re.split(r"(\d+)", text := str(value))
        is_duration = re.fullmatch(r"[\d-]+(:\d\d)+|UNLIMITED", text)
        length = (len(parts) if len(parts) > 1 else sys.maxsize) if is_duration else 0
        return length, *(int(part) if position % 2 else part for position, part in enumerate(parts))

    for sign, letter in reversed(re.findall(r"([-+]?)([A-Za-z])", order)):
        if field := by_letter.get(letter):
            rows.sort(key=lambda row: key(field.value(row)), reverse=sign == "-")


def repeat(show: Callable[[], None], options: Options) -> None:
    """Calls `show` once, or again and again with `--iterate`."""
    while "iterate" in options:
        gc.enable()  # `programs.main` turns it off, for commands that end at once.
        seconds = values.count(options["iterate"], "iterate")
        if "long" not in options and "noheader" not in options:
            print(time.ctime())
        show()
        print(flush=True)
        time.sleep(seconds)
    show()
