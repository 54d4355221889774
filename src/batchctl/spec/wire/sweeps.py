"""Converts between the proto's `grid`, `columns`, `sample` and `seed`, and our Sweep."""

from typing import Any

from batchctl.errors import Invalid, quoted
from batchctl.spec import checks, limits, parameters
from batchctl.spec.sweeps import Parameter, Sweep
from batchctl.v1 import spec_pb2
from batchctl.wire_text import from_wire, to_wire

FIELDS = ("grid", "columns", "each_row", "sample", "seed")


def is_sweep(message: spec_pb2.JobSpec) -> bool:
    return bool(message.grid or message.columns or message.each_row or message.HasField("sample"))


def sweep_from(message: spec_pb2.JobSpec) -> Sweep | None:
    """The sweep, without the lengths of the job's lists. `sweep_checks.with_sweep_tasks` adds those."""
    is_sampled = message.HasField("sample")
    if message.HasField("seed") and not is_sampled:
        problem = "only chooses the points of `sample`. For a parameter of that name, use `grid`, as in seed=1..5."
        raise Invalid("seed", problem, mentions=["sample", "grid"])
    if not is_sweep(message):
        return None
    if is_sampled:
        checks.check_range("sample", message.sample, 1, limits.MOST_TASKS)
        checks.check_range("seed", message.seed, 0, limits.LARGEST_SEED)
    checks.check_count("grid", message.grid, limits.PARAMETERS)
    checks.check_count("columns", message.columns, limits.PARAMETERS)
    grid = tuple(map(_parameter_from, message.grid))
    return Sweep(grid, tuple(message.columns), sample=message.sample or None, seed=message.seed)


def sweep_to(sweep: Sweep | None) -> dict[str, Any]:
    """The fields of a message JobSpec that describe the sweep."""
    if not sweep:
        return {}
    sampling = {"sample": sweep.sample, "seed": sweep.seed} if sweep.sample else {}
    return {"grid": map(_parameter_to, sweep.grid), "columns": sweep.columns, **sampling}


def _parameter_from(message: spec_pb2.Parameter) -> Parameter:
    name = message.name
    if bool(message.values) == bool(message.range):
        raise Invalid("grid", f"{quoted(name)} needs either values or a range, and not both.")
    if message.range:
        numbers, width = parameters.Range.parse(message.range)
        return Parameter(name, first=numbers.start, step=numbers.step, count=len(numbers), width=width)
    field = f"grid[{quoted(name)}]"
    checks.check_count(field, message.values, limits.GRID_VALUES)
    values = tuple(map(from_wire, message.values))
    for value in values:
        checks.check_text(field, f"{name}={value}", limits.ARGUMENT_BYTES)
    if (twice := parameters.repeated(values)) is not None:
        problem = f"has {quoted(twice)} twice, and both would have one output. To repeat a point, add repeat=1..2."
        raise Invalid(field, problem)
    return Parameter(name, values)


def _parameter_to(parameter: Parameter) -> spec_pb2.Parameter:
    if parameter.values:
        return spec_pb2.Parameter(name=parameter.name, values=map(to_wire, parameter.values))
    step = "" if abs(parameter.step) == 1 else f"..{abs(parameter.step)}"
    ends = f"{parameter.value(0)}..{parameter.value(parameter.count - 1)}"
    return spec_pb2.Parameter(name=parameter.name, range=ends + step)
