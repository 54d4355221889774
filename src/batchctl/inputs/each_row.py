"""Reads the table of `each_row`: CSV as spreadsheets save it, or JSON Lines.

A header consists of variable names. That is how it is told from a title above it, and how the separator is found.
"""

import csv
import io
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from batchctl import units
from batchctl.errors import Invalid, quoted
from batchctl.inputs import Warn, list_too_large, too_many_tasks
from batchctl.inputs.each_line import decoded, name_of, opened
from batchctl.spec import parameters
from batchctl.spec.limits import ARGUMENTS_BYTES, LIST_BYTES, MOST_TASKS, PARAMETERS

Row = dict[str, str]
_HEAD_LINES = 200
_MOST_TITLES = 10
_SEPARATORS = "\t;,"
_NO_SEPARATOR = "\udc80"  # No line has one.
_STATED_SEPARATOR = re.compile(r'"?sep=(.)"?\n')  # as Excel reads it
_DECIMAL_COMMA = re.compile(r"[-+]?[\d.]+,\d+([eE][-+]?\d+| ?%)?")
_NUMERIC = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")
_TOTAL = re.compile(r"(?i:(grand |sub)?totals?|summe|gesamt):?|Sum:?|Average:?")
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook, such as .xlsx or .ods",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1": "a Parquet file",
    b"\x1f\x8b": "compressed",
}


class _Record(NamedTuple):
    """One row of a CSV file that is not empty."""

    line: int  # on which it starts
    cells: list[str]
    follows_gap: bool  # There is an empty row before it.

    @property
    def filled(self) -> list[str]:
        return list(filter(None, map(str.strip, self.cells)))

    @property
    def width(self) -> int:
        """Without the empty cells with which a spreadsheet pads it."""
        return max(number for number, cell in enumerate(self.cells, 1) if cell.strip())

    @property
    def has_only_names(self) -> bool:
        return all(map(parameters.NAME.fullmatch, self.filled))


class Table:
    """A table in a file. Read `rows` once. Only then is `columns` complete, as any line of JSON may add one."""

    def __init__(self, path: str | os.PathLike[str], warn: Warn) -> None:
        """`-` is stdin."""
        self.columns: dict[str, None] = {}
        self._path = path
        self._name = name_of(path)
        self._warn = warn

    def rows(self) -> Iterator[Row]:
        count = 0
        with opened(self._path, "a CSV or JSON Lines file") as file:
            lines = self._lines(file)
            head = list(islice(lines, _HEAD_LINES))
            start = "".join(head).lstrip()
            if start.startswith("```"):
                raise Invalid("", f"{self._name} starts with a Markdown code fence. Remove it, and the one at the end.")
            is_json = start.startswith(("{", "[{", "[\n"))
            rows = self._json_rows(chain(head, lines)) if is_json else self._csv_rows(head, lines)
            for row in rows:
                count += 1
                yield row
        if not (count and self.columns):
            problem = "has no row below its header" if self.columns else "is empty"
            raise Invalid("", f"{self._name} {problem}, so there would be no task. Give it names, and then the rows.")

    def _lines(self, file: io.BufferedReader) -> Iterator[str]:
        for start, kind in _OTHER_FORMATS.items():
            if file.peek(len(start)).startswith(start):
                raise Invalid("", f"{self._name} is {kind}, and not text. Save the table as CSV (UTF-8).")
        text = decoded(file)
        size = 0
        for number, line in enumerate(iter(lambda: text.readline(ARGUMENTS_BYTES), ""), 1):
            if "\0" in line:  # as in UTF-16 with no byte order mark
                raise self._error(number, "holds a NUL character. Remove it, or save the table as UTF-8.")
            if _NOT_UTF8.search(line):
                raise self._error(number, 'is not UTF-8 text. Save the table as UTF-8, which Excel calls "CSV UTF-8".')
            if len(line) == ARGUMENTS_BYTES:
                raise self._error(number, "is longer than a program can be given. Put long data in a file.")
            size += len(line)
            if size > LIST_BYTES:
                raise list_too_large()
            if number > 2 * MOST_TASKS:
                raise too_many_tasks()
            yield line.removeprefix("\ufeff")

    def _json_rows(self, lines: Iterable[str]) -> Iterator[Row]:
        for number, line in enumerate(lines, 1):
            if line.isspace() or not line:
                continue
            try:
                as_typed = json.loads(line, parse_int=str, parse_float=str, parse_constant=str)
                if not isinstance(as_typed, dict):
                    raise self._error(number, "is not a JSON object. Write one object a line, with no [ ] around them.")
                is_nested = any(isinstance(value, dict | list) for value in as_typed.values())
                plain = json.loads(line) if is_nested else as_typed
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "it is too large")
                advice = "Write one whole object on each line, with no [ ] around them."
                raise self._error(number, f"is not JSON ({cause}). {advice}") from None
            for name in as_typed:
                if name not in self.columns:
                    self._add_column(number, name)
            yield {
                name: value if isinstance(value, str) else _json_text(plain[name]) for name, value in as_typed.items()
            }

    def _csv_rows(self, head: list[str], rest: Iterator[str]) -> Iterator[Row]:
        if stated := _STATED_SEPARATOR.fullmatch(head[0] if head else ""):
            head[0] = "\n"
        separator, header = _layout_of(head, stated[1] if stated else _SEPARATORS)
        # Typed by hand as `a, b`. Otherwise a space is part of its cell.
        is_spaced = header is not None and len(header.cells) > 1 and all(cell[:1] == " " for cell in header.cells[1:])
        try:
            yield from self._rows_below(header, _records(chain(head, rest), separator, is_spaced=is_spaced))
        except _Unparsable as error:
            line, cause = error.args
            advice = 'Put a cell that has a quote, a separator or a line break in quotes, and write its quotes as "".'
            raise self._error(line, f"is not CSV ({cause}). {advice}") from None

    def _rows_below(self, header: _Record | None, records: Iterator[_Record]) -> Iterator[Row]:
        if not (record := next(records, None)):
            return
        if header and record.line < header.line:
            self._warn(f"the header of {self._name} is on line {header.line}. What is above it is taken as a title")
            record = next(one for one in records if one.line >= header.line)
        names = [cell.strip() for cell in record.cells]
        self._add_header(record)
        first = list(islice(records, _HEAD_LINES))
        if _starts_with_units(first):
            self._warn(f"line {first[0].line} of {self._name} looks like units. Remove it, unless it is meant to run")
        for record in chain(first, records):
            yield self._row(record, names)
        if len(first) > 1 and _TOTAL.fullmatch(record.filled[0]) and any(map(_NUMERIC.fullmatch, record.filled)):
            self._warn(f"line {record.line} of {self._name} looks like totals. Remove it, unless it is meant to run")

    def _add_header(self, header: _Record) -> None:
        for name in header.filled:
            if name in self.columns:
                raise self._error(header.line, f"has two columns named {quoted(name)}. Rename one.")
            self._add_column(header.line, name)

    def _add_column(self, line: int, name: str) -> None:
        try:
            parameters.check_name("", name)
        except Invalid as error:
            raise self._error(line, f"names the columns, and {error.problem}") from None
        if len(self.columns) == PARAMETERS:
            raise self._error(line, f"has more than {PARAMETERS:,} columns, the limit. Remove some.")
        self.columns[name] = None

    def _row(self, record: _Record, names: list[str]) -> Row:
        line, cells, _ = record
        if len(cells) != len(names) and (any(names[len(cells) :]) or record.width > len(names)):
            counts = f"has {units.count(len(cells), 'cell')}, and the header has {len(names):,}"
            advice = "Quote a cell that has the separator in it, fill a short row, and remove a note below the table."
            raise self._error(line, f"{counts}. {advice}")
        if cells == names:
            raise self._error(line, "repeats the header. Remove it.")
        row = dict(zip(names, cells, strict=False))
        if row.pop("", None) is not None:
            for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
                is_index = number == 1 and cell.isdecimal()  # pandas writes its index under no name.
                if not name and cell.strip() and not is_index:
                    raise self._error(line, f"has {quoted(cell)} in column {number}, which has no name. Give it one.")
        return row

    def _error(self, line: int, problem: str) -> Invalid:
        return Invalid("", f"line {line} of {self._name} {problem}")


class _Unparsable(Exception):
    """A line is not valid CSV. The arguments are its number and the cause."""


def _records(lines: Iterable[str], separator: str, *, is_spaced: bool = False) -> Iterator[_Record]:
    """Yields the rows that are not empty."""
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=is_spaced)
    line = 1
    follows_gap = False
    try:
        for cells in reader:
            if is_filled := any(map(str.strip, cells)):
                yield _Record(line, cells, follows_gap)
            line = reader.line_num + 1
            follows_gap = not is_filled
    except csv.Error as error:
        raise _Unparsable(line, "a quote is never closed" if "end of data" in str(error) else str(error)) from None


def _layout_of(head: list[str], separators: str) -> tuple[str, _Record | None]:
    """The separator and the header. If no header has only names, it is the one that the error should be about."""
    found: dict[tuple[bool, int, int], tuple[str, _Record]] = {}  # The least key is the best.
    for separator in separators:
        records = _records_in(head, separator)
        header = _header_of(records)
        # In a table of one column, a cell such as `1,5` needs no quotes where commas do not separate.
        if not header or len(header.cells) == 1 or _DECIMAL_COMMA.fullmatch(separator.join(header.cells)):
            continue
        are_split = [len(record.cells) > 1 for record in records if record.line >= header.line]
        if header is records[0] or 2 * sum(are_split) > len(are_split):
            found.setdefault((not header.has_only_names, -sum(are_split), header.line), (separator, header))
    if found:
        return found[min(found)]
    return _NO_SEPARATOR, _after_titles(_records_in(head, _NO_SEPARATOR))


def _records_in(head: list[str], separator: str) -> list[_Record]:
    """The rows up to the first that cannot be parsed, since the head may end within a cell."""
    records = []
    with suppress(_Unparsable):
        for record in _records(head, separator):
            records.append(record)
    return records


def _header_of(records: list[_Record]) -> _Record | None:
    """The first record that has several names, or as many cells as the rows."""
    if not records:
        return None
    [(usual, _)] = Counter(record.width for record in reversed(records)).most_common(1)
    for number, record in enumerate(records):
        if record.width >= max(usual, 2) or (len(record.filled) > 1 and record.has_only_names):
            return _after_titles(records[number:])
    return records[0]


def _after_titles(records: list[_Record]) -> _Record | None:
    """The header: the first record, unless that is a title, which an empty row and then a row of names follow."""
    for number, record in enumerate(records[1:-1][:_MOST_TITLES], 1):
        above, below = records[:number], records[number + 1 :]
        has_header_above = any(one.has_only_names and one.width >= record.width for one in above)
        differs_from_rows = number == 1 and not any(one.has_only_names for one in below)
        is_wide = record.width >= below[0].width
        if record.follows_gap and record.has_only_names and is_wide and (differs_from_rows or not has_header_above):
            return record
    return records[0] if records else None


def _starts_with_units(rows: list[_Record]) -> bool:
    """Whether the first row has no number, and has text at the top of a column of numbers."""
    if len(rows) < 3 or any(map(_NUMERIC.fullmatch, rows[0].filled)):
        return False
    columns = zip(*(row.cells for row in rows), strict=False)
    return any(top.lower() not in ("", "none", "auto") and all(map(_NUMERIC.fullmatch, rest)) for top, *rest in columns)


def _json_text(value: object) -> str:
    return "" if value is None else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
