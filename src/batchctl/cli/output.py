"""Writes for people and for programs. Users' text stays text: it cannot move the cursor or forge a row."""

import json
import os
import sys
from collections.abc import Sequence
from datetime import datetime

import typer
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from batchctl.client.connection import Connection
from batchctl.ostext import from_wire

_COLOURS = {"RUNNING": "cyan", "SUCCEEDED": "green", "FAILED": "red", "CANCELLING": "yellow", "CANCELLED": "yellow"}


def connect() -> Connection:
    return Connection(on_notice=say)


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _escaped(char) for char in from_wire(text))


def print_json(reply: Message, *, one_line: bool = False) -> None:
    from google.protobuf import json_format  # Slow to load, and most commands do without.

    content = json_format.MessageToDict(reply)
    ascii_only = sys.stdout.encoding.lower() != "utf-8"
    print(json.dumps(content, indent=None if one_line else 2, ensure_ascii=ascii_only), flush=True)


def print_table(rows: Sequence[Sequence[str]], state_column: int | None = None, fit: bool = True) -> None:
    """On a terminal, states are coloured and, with `fit`, the last column is cut at its edge."""
    from rich.cells import cell_len, set_cell_size

    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    if fit and sys.stdout.isatty() and (columns := os.get_terminal_size().columns):
        widths[-1] = min(widths[-1], max(columns - sum(widths[:-1]) - 2 * len(widths[:-1]), 20))
    for row in rows:
        cells = [set_cell_size(cell, width) for cell, width in zip(row, widths, strict=True)]
        cells[-1] = cells[-1].rstrip()
        if state_column is not None:
            cells[state_column] = coloured(cells[state_column])
        print("  ".join(cells))


def coloured(state: str) -> str:
    colour = _COLOURS.get(state.strip())
    wanted = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return typer.style(state, fg=colour) if colour and wanted else state


def seconds_of(time: Timestamp) -> float:
    return time.seconds + time.nanos / 1e9


def local_time(time: Timestamp, precision: str = "seconds") -> str:
    return datetime.fromtimestamp(seconds_of(time)).isoformat(" ", precision)


def _escaped(char: str) -> str:
    if "\udc80" <= char <= "\udcff":
        return f"\\x{ord(char) - 0xDC00:02x}"
    return char.encode("unicode_escape").decode()
