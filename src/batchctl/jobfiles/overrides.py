"""Removes the parts of a job file that flags override."""

from collections.abc import Mapping
from typing import Any

from batchctl.jobfiles.job import FileJob
from batchctl.spec.options import INDEX_FIELDS, INPUT_SOURCES, WHAT_RUNS
from batchctl.wire_text import to_wire

_WHICH_TASKS = ("array", *INDEX_FIELDS, *INPUT_SOURCES, "input_root")
# The keys of the file that a flag replaces, in addition to the key of its own name.
_REPLACES = {
    **dict.fromkeys(("command", "run"), (*WHAT_RUNS, "arguments")),
    **dict.fromkeys(("array", "each_line"), (*_WHICH_TASKS, "skip_existing")),
    "each_file": _WHICH_TASKS,
    "each_row": ("task_env", "columns"),
    "gang": ("array", *INDEX_FIELDS, "max_parallel", "in_order"),
    "upload": ("workdir",),
    "workdir": ("upload",),
    "retry_on": ("fail_on",),
    "fail_on": ("retry_on",),
    "memory": ("soft_memory",),
    "in_order": ("max_parallel",),
    "max_parallel": ("in_order",),
}
_MERGED = ("env", "secrets", "labels", "named_resources")


def remove_overridden(job: FileJob, given: Mapping[str, Any]) -> None:
    """Call it before the `given` options are set in the job."""
    for name in given:
        _drop(job, *_REPLACES.get(name, ()))
        if name in ("cpus", "gpus", "memory"):
            job.forget_origin("resources")
            job.forget_origin(f"resources.{name}")
        elif name not in _MERGED:
            job.forget_origin(name)
    if given.get("retries") == 0:
        _drop(job, "retry_on", "fail_on", "lost_retries")
    if "setup" in given:
        rest = [step for step in job.spec.steps if not step.setup]
        if len(rest) < len(job.spec.steps):
            _drop(job, "steps")
            job.spec.steps.extend(rest)
    for variable in (*given.get("env", ()), *given.get("secrets", ())):
        _unset(job, to_wire(variable))


def _drop(job: FileJob, *names: str) -> None:
    for name in names:
        job.forget_origin(name)
        job.options.pop(name, None)
        if name in job.spec.DESCRIPTOR.fields_by_name:
            job.spec.ClearField(name)  # type: ignore[arg-type]


def _unset(job: FileJob, variable: str) -> None:
    """Removes a variable everywhere, since the variables of a step or of one task would override the flag."""
    spec = job.spec
    of_steps = (found for step in spec.steps for found in (step.env, step.secret_refs))
    for variables in (spec.env, spec.secrets, spec.secret_refs, *of_steps, *(one.env for one in spec.task_env)):
        variables.pop(variable, None)
    job.secret_names = [name for name in job.secret_names if name != variable]
