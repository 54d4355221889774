"""Counts the tasks of a sweep, and checks it against the rest of its job."""

from collections.abc import Mapping

from msgspec.structs import replace

from batchctl.errors import Invalid, quoted
from batchctl.spec import checks, limits, parameters
from batchctl.spec.spec import JobSpec, Policy
from batchctl.spec.sweeps import Sweep

_MOST_POINTS = 2**63


def with_sweep_tasks(spec: JobSpec, lengths: Mapping[str, int], stated: int | None = None) -> JobSpec:
    """Gives a sweep its tasks, once the `lengths` of `inputs` and `task_env` are known, and checks it.

    `stated` is the `task_count` of the request, which a spec from GetJob has.
    """
    assert spec.sweep
    inputs, task_env = lengths["inputs"], lengths["task_env"]
    if spec.sweep.columns and not task_env:
        raise Invalid("columns", "names the variables in `task_env`, which is empty. Give its rows.")
    if inputs and task_env and not spec.sweep.columns:
        checks.check_one_per_task("task_env", task_env, inputs)
    if spec.sweep.columns:
        sweep = replace(spec.sweep, entries=inputs or 1, rows=task_env)
    else:
        sweep = replace(spec.sweep, entries=inputs or task_env or 1, rows=1)
    _check_names(sweep, spec)
    field = _defining_field(sweep, spec)
    if field == "sample" and not (inputs or task_env or spec.policy.awaits_inputs):
        problem = "has nothing to choose from. Give `grid`, `each_row`, `each_file` or `each_line` too."
        raise Invalid(field, problem, mentions=["grid", "each_row", "each_file", "each_line"])
    if spec.policy.is_gang:
        raise Invalid(field, "cannot be in a gang, whose tasks are one run. Submit a gang for each point.")
    if spec.skip_existing and sweep.names and spec.expand_at_start:
        problem = "cannot be used for a sweep in a schedule or with `expand_at_start`. Leave it out."
        raise Invalid("skip_existing", problem, mentions=["expand_at_start"])
    check_size(field, sweep)
    count = _task_count(field, sweep, spec.policy, stated)
    return replace(spec, sweep=sweep, policy=replace(spec.policy, task_count=count))


def _defining_field(sweep: Sweep, spec: JobSpec) -> str:
    """The option that makes the job a sweep, which an error about the whole sweep names."""
    if sweep.grid:
        return "grid"
    return "each_row" if sweep.columns or spec.each_row else "sample"


def _check_names(sweep: Sweep, spec: JobSpec) -> None:
    taken = {*spec.secrets, *spec.secret_refs}
    taken.update(name for step in spec.steps for name in (*step.env, *step.secret_refs))
    twice = parameters.repeated(sweep.names)
    for name in sweep.names:
        field = "columns" if name in sweep.columns and name != twice else "grid"
        parameters.check_name(field, name)
        if name == twice:
            raise Invalid(field, f"two parameters are named {quoted(name)}. Rename one.")
        if name in taken:
            raise Invalid(field, f"{quoted(name)} is also a secret or a step's variable. Rename one of them.")


def _task_count(field: str, sweep: Sweep, policy: Policy, stated: int | None) -> int:
    """One task for each point, unless `task_indexes` chooses some, as after `skip_existing`."""
    count = 1 if policy.awaits_inputs else sweep.task_count
    if policy.task_indexes:
        checks.check_range("task_indexes", policy.indexes.stop - 1, 0, count - 1)
        return policy.task_count
    if policy.first_index or stated not in (None, count):
        problem = "says which tasks there are, and so does `array`. To repeat each point, add `grid` repeat=1..N."
        raise Invalid(field, problem, mentions=["array", "grid"])
    return count


def check_size(field: str, sweep: Sweep) -> None:
    if sweep.size > _MOST_POINTS:
        raise Invalid(field, f"has more than {_MOST_POINTS:,} points, the limit. Give fewer values.")
    if sweep.task_count > limits.MOST_TASKS:
        problem = f"makes {sweep.size:,} tasks, and the limit is {limits.MOST_TASKS:,}."
        raise Invalid(field, f"{problem} Give fewer values, or take some with `sample`.", mentions=["sample"])
