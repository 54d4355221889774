"""Turns the options `grid` and `each_row` into the fields and the lists of a job."""

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

from batchctl.client import logger, values
from batchctl.client.errors import InvalidRequest
from batchctl.client.submitting import lists
from batchctl.errors import quoted
from batchctl.spec import limits, parameters
from batchctl.spec.options import Path, Text
from batchctl.v1.job_service_pb2 import CreateLargeJobRequest
from batchctl.v1.spec_pb2 import JobSpec, Parameter


def grid_of(grid: Mapping[str, Any]) -> list[Parameter]:
    if not (isinstance(grid, Mapping) and grid):
        raise InvalidRequest("give a mapping from names to values, such as {'lr': [0.1, 0.01], 'seed': range(5)}.")
    return [_parameter(values.text(name), given) for name, given in grid.items()]


def _parameter(name: str, given: Any) -> Parameter:
    parameters.check_name("", name)
    if isinstance(given, range) and given:
        return Parameter(name=name, range=f"{given[0]}..{given[-1]}..{given.step}")
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        return Parameter(**parameters.parse(name, values.text(given)))
    if not (texts := list(map(values.text, islice(given, limits.GRID_VALUES + 1)))):
        raise InvalidRequest(f"{quoted(name)} has no value, so there would be no task. Give at least one.")
    return Parameter(name=name, values=texts)


def rows_of(spec: JobSpec, each_row: Path | Iterable[Mapping[str, Text]]) -> list[CreateLargeJobRequest]:
    """Also names the table's columns in `spec`."""
    rows: Iterator[Mapping[str, Text]]
    if isinstance(each_row, str | os.PathLike):
        from batchctl.inputs.each_row import Table  # Slow to load.

        table = Table(each_row, partial(logger.warning, "%s"))
        rows, columns = table.rows(), table.columns
    else:
        rows = _noting_names(each_row, columns := {})
    messages = lists.of_task_env(rows)
    spec.each_row, spec.columns[:] = "", columns
    return messages


def _noting_names(rows: Iterable[Mapping[str, Text]], names: dict[str, None]) -> Iterator[Mapping[str, Text]]:
    for row in rows:
        if not (isinstance(row, Mapping) and row):
            raise InvalidRequest("give a file, or a mapping for each row, as from a DataFrame's to_dict('records').")
        names.update(dict.fromkeys(row))
        yield row
