"""The command `results`, which prints a job's parameters and results as a table, CSV or JSON."""

import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from typing import Annotated, Any

import click

from batchctl import cells
from batchctl.cli.arguments import parsing
from batchctl.cli.arguments.selection import JobId, resolve_id
from batchctl.cli.arguments.signatures import Option
from batchctl.cli.command_client import CommandClient
from batchctl.cli.display.output import cut, is_terminal, print_csv, print_table, say
from batchctl.client import results as tables
from batchctl.client.results import Page
from batchctl.client.wire.transports import iterate_blocking
from batchctl.v1 import result_service_pb2 as pb

_ROWS_PER_TABLE = 10_000
_CELLS_PER_TABLE = 200_000
_WIDEST_CELL = 60
_strict_json = json.JSONEncoder(allow_nan=False).encode


def results(
    job: JobId,
    sort: Annotated[
        list[str] | None,
        Option("--sort", metavar="COLUMN", help="Sort by these columns, as in a,b. --sort=-a puts the highest first."),
    ] = None,
    where: Annotated[
        str, Option("--where", metavar="EXPR", help='Only these rows, as in "score > 0.9 and model == small".')
    ] = "",
    limit: Annotated[int | None, parsing.count_option("--limit", "At most this many rows.")] = None,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print a JSON array, with an object for each row.")] = False,
) -> None:
    """Show the parameters and the results of each task."""
    if as_csv and as_json:
        raise click.UsageError("give only one of --csv and --json.")
    with CommandClient() as client:
        found = tables.pages(client.connection, resolve_id(client, job), ",".join(sort or ()), where, limit)
        with closing(iterate_blocking(found)) as pages:
            first = next(pages)
            columns, _ = first
            rows = (row for _, some in chain([first], pages) for row in some)
            if as_json:
                _print_json(chain([first], pages))
            elif as_csv:
                print_csv(chain([[column.name for column in columns]], rows))
            else:
                _print_tables(columns, rows)


def _print_json(pages: Iterable[Page]) -> None:
    """Prints a row at a time, as there may be millions."""
    print("[", end="")
    separator = ""
    for record in chain.from_iterable(map(tables.records, pages)):
        try:
            text = _strict_json(record)
        except ValueError:  # JSON has no NaN or Infinity.
            text = json.dumps(json.loads(json.dumps(record), parse_constant=lambda _: None))
        print(f"{separator}\n  {text}", end="")
        separator = ","
    print("\n]")


def _print_tables(columns: list[pb.ResultColumn], rows: Iterator[list[Any]]) -> None:
    header = [column.name for column in columns]
    kinds = [column.kind for column in columns]
    widest = _WIDEST_CELL if is_terminal(sys.stdout) else sys.maxsize
    size = min(_ROWS_PER_TABLE, _CELLS_PER_TABLE // len(columns))
    is_empty = True
    while table := [[cut(cells.text_of(cell), widest) or "-" for cell in row] for row in islice(rows, size)]:
        print_table([header, *table], state_column=kinds.index(pb.COLUMN_KIND_STATE), fit=False)
        is_empty = False
    if is_empty:
        say("no task matches.")
    elif pb.COLUMN_KIND_RESULT not in kinds:
        say("no task has given a result. A task does so by writing a JSON object to $BATCH_RESULT.")
