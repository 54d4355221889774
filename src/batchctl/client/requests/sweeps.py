"""Turns the options `grid` and `each_row` into the fields and the lists of a job, and finds the points to skip."""

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

from batchctl.client import logger, values
from batchctl.client.errors import InvalidRequest, NothingToDo
from batchctl.client.requests import lists, paths
from batchctl.errors import quoted
from batchctl.spec import limits, parameters
from batchctl.spec.indexes import IndexSet
from batchctl.spec.options import Path, Text
from batchctl.v1.job_service_pb2 import CreateLargeJobRequest
from batchctl.v1.spec_pb2 import JobSpec, Parameter
from batchctl.wire_text import from_wire


def grid_parameters(grid: Mapping[str, Any]) -> list[Parameter]:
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


def pack_rows(spec: JobSpec, each_row: Path | Iterable[Mapping[str, Text]]) -> list[CreateLargeJobRequest]:
    """Returns the table's rows as messages of `task_env`, and sets the spec's `columns`."""
    rows: Iterator[Mapping[str, Text]]
    if isinstance(each_row, str | os.PathLike):
        from batchctl.inputs.each_row import Table  # Slow to load.

        table = Table(each_row, partial(logger.warning, "%s"))
        rows, columns = table.rows(), table.columns
    else:
        columns = {}
        rows = _collecting_columns(each_row, columns)
    messages = lists.pack_task_env(rows)
    spec.each_row = ""
    spec.columns[:] = columns  # They are complete only now that all rows are read.
    return messages


def _collecting_columns(rows: Iterable[Mapping[str, Text]], names: dict[str, None]) -> Iterator[Mapping[str, Text]]:
    for row in rows:
        if not (isinstance(row, Mapping) and row):
            raise InvalidRequest("give a file, or a mapping for each row, as from a DataFrame's to_dict('records').")
        names.update(dict.fromkeys(row))
        yield row


def skip_existing(spec: JobSpec, messages: list[CreateLargeJobRequest], command: str) -> int:
    """Sets `task_indexes` to the points that have no output yet. Returns how many it has left out."""
    from batchctl.inputs import selection  # Slow to load.

    names, output_dir = _output_names(spec, messages), from_wire(spec.output_dir)
    done = selection.done_in(output_dir, names, command, paths.bucket_access(spec), partial(logger.warning, "%s"))
    wanted = IndexSet.parse(spec.task_indexes or f"0-{len(names) - 1}")
    skipped = [index for index, name in enumerate(names) if name in done and index in wanted]
    if not (missing := wanted.without(skipped)):
        raise NothingToDo(f"nothing to do: every point has its output in {output_dir}.")
    if len(missing.parts) > limits.INDEX_RANGES:
        problem = f"the points with no output lie in more than {limits.INDEX_RANGES:,} separate ranges, the limit."
        raise InvalidRequest(f"{problem} Split the sweep, or use `batchctl retry`.")
    spec.skip_existing = False
    if skipped:
        spec.task_indexes = str(missing)
    return len(skipped)


def _output_names(spec: JobSpec, messages: list[CreateLargeJobRequest]) -> list[str]:
    """The path of each task's output, below the output directory."""
    from msgspec.structs import replace  # These are slow to load.

    from batchctl.inputs import outputs
    from batchctl.spec import sweep_checks
    from batchctl.spec.wire.sweeps import sweep_from

    root = from_wire(spec.input_root)
    files = [f"/{outputs.below(root, from_wire(path))}" for message in messages for path in message.inputs] or [""]
    entries = [entry.env for message in messages for entry in message.task_env] if spec.columns else []
    rows = [{name: from_wire(cell) for name, cell in entry.items()} for entry in entries] or [{}]
    sweep = sweep_from(spec)
    assert sweep
    sweep = replace(sweep, entries=len(files), rows=len(rows))
    sweep_checks.check_size("", sweep)
    points = map(sweep.point, range(sweep.task_count))
    return [sweep.output_name(point, rows[point.row]) + files[point.entry] for point in points]
