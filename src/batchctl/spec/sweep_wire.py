"""Converts between the proto's `grid`, `columns`, `sample` and `seed`, and our Sweep."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from batchctl.errors import Invalid, quoted
from batchctl.ostext import from_wire, to_wire
from batchctl.spec import checks, limits, parameters
from batchctl.spec.spec import JobSpec
from batchctl.spec.sweeps import Parameter, Sweep
from batchctl.v1 import spec_pb2

FIELDS = ("grid", "columns", "each_row", "sample", "seed")
_MOST_POINTS = 2**63


def sweep_from(message: spec_pb2.JobSpec) -> Sweep | None:
    """Without the lengths of the job's lists, which `counted` adds."""
    is_sampled = message.HasField("sample")
    if message.HasField("seed") and not is_sampled:
        problem = "only chooses the points of `sample`. For a parameter of that name, use `grid`, as in seed=1..5."
        raise Invalid("seed", problem, mentions=["sample", "grid"])
    if not (message.grid or message.columns or message.each_row or is_sampled):
        return None
    if is_sampled:
        checks.check_range("sample", message.sample, 1, limits.MOST_TASKS)
        checks.check_range("seed", message.seed, 0, limits.LARGEST_SEED)
    checks.check_count("grid", message.grid, limits.PARAMETERS)
    checks.check_count("columns", message.columns, limits.PARAMETERS)
    return Sweep(
        tuple(map(_parameter_from, message.grid)), tuple(message.columns), 1, 1, message.sample or None, message.seed
    )


def sweep_to(sweep: Sweep | None) -> dict[str, Any]:
    """The fields of a message."""
    if not sweep:
        return {}
    sampling = {"sample": sweep.sample, "seed": sweep.seed} if sweep.sample else {}
    return {"grid": map(_parameter_to, sweep.grid), "columns": sweep.columns, **sampling}


def counted(spec: JobSpec, lengths: Mapping[str, int], stated: int | None = None) -> JobSpec:
    """Gives a sweep its tasks, once the `lengths` of `inputs` and `task_env` are known, and checks it.

    `stated` is the `task_count` of the request, which a spec from GetJob has.
    """
    assert spec.sweep
    inputs, task_env = lengths["inputs"], lengths["task_env"]
    if spec.sweep.columns and not task_env:
        raise Invalid("columns", "names the variables in `task_env`, which is empty. Give its rows.")
    if inputs and task_env and not spec.sweep.columns:
        checks.check_one_per_task("task_env", task_env, inputs)
    entries, rows = (inputs, task_env) if spec.sweep.columns else (inputs or task_env, 1)
    sweep = replace(spec.sweep, entries=entries or 1, rows=rows)
    _check_names(sweep, spec)
    _check_tasks(sweep, spec, stated, has_lists=bool(inputs or task_env))
    count = 1 if spec.policy.awaits_inputs else sweep.task_count
    return replace(spec, sweep=sweep, policy=replace(spec.policy, task_count=count))


def _check_names(sweep: Sweep, spec: JobSpec) -> None:
    taken = {*spec.secrets, *spec.secret_refs}
    taken.update(name for step in spec.steps for name in (*step.env, *step.secret_refs))
    twice = _repeated(sweep.names)
    for name in sweep.names:
        parameters.check_name(field := "columns" if name in sweep.columns and name != twice else "grid", name)
        if name == twice:
            raise Invalid(field, f"two parameters are named {quoted(name)}. Rename one.")
        if name in taken:
            raise Invalid(field, f"{quoted(name)} is also a secret or a step's variable. Rename one of them.")


def _check_tasks(sweep: Sweep, spec: JobSpec, stated: int | None, *, has_lists: bool) -> None:
    field = "grid" if sweep.grid else "each_row" if sweep.columns or spec.each_row else "sample"
    if field == "sample" and not (has_lists or spec.policy.awaits_inputs):
        problem = "has nothing to choose from. Give `grid`, `each_row`, `each_file` or `each_line` too."
        raise Invalid(field, problem, mentions=["grid", "each_row", "each_file", "each_line"])
    if spec.policy.is_gang:
        raise Invalid(field, "cannot be in a gang, whose tasks are one run. Submit a gang for each point.")
    if stated not in (None, 1 if spec.policy.awaits_inputs else sweep.task_count):
        problem = "says which tasks there are, and so does `array`. To repeat each point, add `grid` repeat=1..N."
        raise Invalid(field, problem, mentions=["array", "grid"])
    if spec.skip_existing and sweep.names:
        raise Invalid("skip_existing", parameters.NO_SKIPPING)
    if sweep.size > _MOST_POINTS:
        raise Invalid(field, f"has more than {_MOST_POINTS:,} points, the limit. Give fewer values.")
    if sweep.task_count > limits.MOST_TASKS:
        problem = f"makes {sweep.size:,} tasks, and the limit is {limits.MOST_TASKS:,}."
        raise Invalid(field, f"{problem} Give fewer values, or take some with `sample`.", mentions=["sample"])


def _parameter_from(message: spec_pb2.Parameter) -> Parameter:
    name = message.name
    if bool(message.values) == bool(message.range):
        raise Invalid("grid", f"{quoted(name)} needs either values or a range, and not both.")
    if message.range:
        numbers, width = parameters.Range.parse(message.range)
        return Parameter(name, (), numbers.start, numbers.step, len(numbers), width)
    checks.check_count(field := f"grid[{quoted(name)}]", message.values, limits.GRID_VALUES)
    values = tuple(map(from_wire, message.values))
    for value in values:
        checks.check_text(field, f"{name}={value}", limits.ARGUMENT_BYTES)
    if (twice := _repeated(values)) is not None:
        problem = f"has {quoted(twice)} twice, and both would have one output. To repeat a point, add repeat=1..2."
        raise Invalid(field, problem)
    return Parameter(name, values)


def _parameter_to(parameter: Parameter) -> spec_pb2.Parameter:
    if parameter.values:
        return spec_pb2.Parameter(name=parameter.name, values=map(to_wire, parameter.values))
    step = "" if abs(parameter.step) == 1 else f"..{abs(parameter.step)}"
    ends = f"{parameter.value(0)}..{parameter.value(parameter.count - 1)}"
    return spec_pb2.Parameter(name=parameter.name, range=ends + step)


def _repeated(texts: Iterable[str]) -> str | None:
    return next((text for text, count in Counter(texts).items() if count > 1), None)
