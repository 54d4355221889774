"""Prints messages, errors, tables and JSON. Users' text is escaped, so it cannot move the cursor or forge a row."""

import json
import logging
import os
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import TextIO

import click
from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from batchctl import cells
from batchctl.client.errors import BatchctlError
from batchctl.errors import Invalid, UserError, problem_with
from batchctl.spec.options import FLAGS
from batchctl.wire_text import from_wire

Row = Sequence[str]

_COLOURS = {"RUNNING": "cyan", "SUCCEEDED": "green", "FAILED": "red", "CANCELLING": "yellow", "CANCELLED": "yellow"}
_NEEDS_QUOTES = re.compile(r'[,;"\t\r\n]')  # Some spreadsheets split at a semicolon or a tab too.
_GAP = "  "
_LEAST_LAST_COLUMN = 16
# Fields that say what a command acts on. The message names their value, so the field's name is left out.
_SUBJECTS = ("job_id", "job_ids", "task_index", "attempt", "worker", "name", "signal", "path")
# Of a path such as `spec.resources.named['gpu']`: the field that an option sets, and a key of it.
_FIELD_PATH = re.compile(r"(?:(?:spec|worker|filter)\.)*((?:resources\.)?\w+)(?:\[(['\"].*)\])?", re.DOTALL)


class WarningHandler(logging.Handler):
    """Prints the SDK's warnings to stderr."""

    def emit(self, record: logging.LogRecord) -> None:
        say(f"warning: {record.getMessage()}")


def say(message: str) -> None:
    """Prints one line to stderr."""
    with suppress(OSError):  # A full disk under stderr must not change what a command does, or its exit code.
        print(printable(message), file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """The text with control characters and invalid bytes escaped."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _escaped(char) for char in from_wire(text))


def print_json(reply: Message, *, one_line: bool = False) -> None:
    from google.protobuf import json_format  # Slow to load, and most commands do without.

    content = json_format.MessageToDict(reply)
    ascii_only = sys.stdout.encoding.lower() != "utf-8"
    print(json.dumps(content, indent=None if one_line else 2, ensure_ascii=ascii_only), flush=True)


def report(reply: Message, as_json: bool, message: str) -> None:
    """Says what a command has changed, and with --json also prints the reply."""
    if as_json:
        print_json(reply)
    say(message)


def print_listing(
    reply: Message, as_json: bool, header: Row, rows: Iterable[Row], *, if_empty: str, fit: bool = True
) -> None:
    if as_json:
        print_json(reply)
    elif rows := list(rows):
        print_table([header, *rows], fit=fit)
    else:
        say(if_empty)


def print_csv(rows: Iterable[Sequence[object]]) -> None:
    is_shown = sys.stdout.isatty()

    def field(cell: object) -> str:
        text = cells.text_of(cell)
        if isinstance(cell, int | float) or cells.number_in(text) is not None:
            return text
        text = printable(text) if is_shown else text
        if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")):
            text = f"'{text}"  # A spreadsheet would run it as a formula.
        return '"{}"'.format(text.replace('"', '""')) if _NEEDS_QUOTES.search(text) else text

    sys.stdout.writelines(f"{','.join(map(field, row))}\n" for row in rows)


def print_table(rows: Sequence[Row], state_column: int | None = None, fit: bool = True) -> None:
    """On a terminal, states are coloured and, with `fit`, the last column is cut at its edge."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    columns = terminal_width() if fit else None
    last_width = None
    if columns:
        last_width = max(columns - sum(width + len(_GAP) for width in widths[:-1]), _LEAST_LAST_COLUMN)
    for *first, last in rows:
        line = [cell + " " * (width - _width(cell)) for cell, width in zip(first, widths, strict=False)]
        line.append(cut(last, last_width) if last_width else last)
        if state_column is not None:
            line[state_column] = coloured(line[state_column])
        print(_GAP.join(line).rstrip())


def terminal_width() -> int | None:
    return (os.get_terminal_size().columns or None) if sys.stdout.isatty() else None


def cut(text: str, width: int) -> str:
    if _width(text) <= width:
        return text
    text = text[: width - 3]
    while _width(text) > width - 3:
        text = text[:-1]
    return f"{text}..."


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def coloured(state: str) -> str:
    colour = _COLOURS.get(state.strip())
    wanted = is_terminal(sys.stdout) and not os.environ.get("NO_COLOR")
    return click.style(state, fg=colour) if colour and wanted else state


def seconds_of(time: Timestamp | Duration) -> float:
    return time.seconds + time.nanos / 1e9


def local_time(time: Timestamp, precision: str = "seconds") -> str:
    return datetime.fromtimestamp(seconds_of(time)).isoformat(" ", precision)


def short_time(time: Timestamp) -> str:
    """The time of day if that was today, and otherwise the date."""
    moment = datetime.fromtimestamp(seconds_of(time))
    return f"{moment:%H:%M:%S}" if moment.date() == datetime.now().date() else f"{moment:%Y-%m-%d}"


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len  # Slow to load.

    return cell_len(text)


def _escaped(char: str) -> str:
    if "\udc80" <= char <= "\udcff":
        return f"\\x{ord(char) - 0xDC00:02x}"
    return char.encode("unicode_escape").decode()


def print_error(error: UserError | OSError) -> None:
    """Prints it with the current command's flags in place of the fields that it names."""
    if isinstance(error, BatchctlError | Invalid):
        subject = _subject_of(error)
        problem = problem_with(error, _option_for)
        say(f"error: {subject}: {problem}" if subject else f"error: {problem}")
    elif isinstance(error, OSError) and error.strerror:
        say(f"error: cannot use {error.filename or 'the output'}: {error.strerror}.")
    else:
        say(f"error: {error}")


def _subject_of(error: UserError) -> str:
    """The flag or the field that the error is about. Empty if the message is clear without it."""
    field = error.field
    if not (match := _FIELD_PATH.match(field)):
        return field
    name, key = match.groups()
    if name == "resources":
        return ", ".join(filter(None, map(_option_for, ("cpus", "gpus", "memory", "named_resources")))) or field
    if option := _option_for(name):
        if option in map(_option_for, error.mentions):  # The message names it already.
            return ""
        return f"{option} {key}" if key else option
    return "" if name in _SUBJECTS else field


def _option_for(field: str) -> str | None:
    """The flag that sets a field. None if the current command has no such flag."""
    context = click.get_current_context(silent=True)
    flag = FLAGS.get(field, f"--{field.replace('_', '-')}")
    return flag if context and any(flag in parameter.opts for parameter in context.command.params) else None
