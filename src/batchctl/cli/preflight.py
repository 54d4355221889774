"""Puts a job through the server's own checks, with no server. What a server may lack or limit is left to it."""

import sys
from collections.abc import Iterator

from msgspec.structs import replace

from batchctl.api.policies import stated_count
from batchctl.api.specs import env_from, spec_from
from batchctl.client.submission import Submission
from batchctl.core import checks
from batchctl.core.errors import Invalid
from batchctl.core.limits import Limit, SpecLimits
from batchctl.core.spec import JobSpec
from batchctl.home import Home
from batchctl.jobfiles.nodes import PLACEHOLDER
from batchctl.v1 import spec_pb2

_NO_LIMIT = Limit(sys.maxsize, "")
_NO_LIMITS = SpecLimits(env_bytes=_NO_LIMIT, steps=_NO_LIMIT, tasks=_NO_LIMIT)


def check(prepared: Submission) -> None:
    """Raises Invalid."""
    message = prepared.request.spec
    lengths = _check_counts(prepared)
    for index, entry in enumerate(entry for part in prepared.lists for entry in part.task_env):
        checks.check_env(f"task_env[{index}]", env_from(entry.env))
    spec = _spec_of(message)
    checks.check_spec(replace(spec, inputs="some" if lengths["inputs"] else None), None, _NO_LIMITS)


def lacks_here(message: spec_pb2.JobSpec) -> Iterator[Invalid]:
    """Of the containers, volumes and named secrets of a job that has passed `check`. It pulls and makes nothing."""
    for index, step in enumerate(message.steps):
        if _is_a_template(step.container):
            yield Invalid(f"steps[{index}].container", "cannot run until its placeholders are filled in.")
    spec = _spec_of(message)
    if spec.volumes or spec.secret_refs or any(step.container or step.secret_refs for step in spec.steps):
        from batchctl.app import survey  # Slow to load, and only for Linux.

        for lack in survey.lacks(spec, Home.locate()):
            field = lack.field
            if field == "image" or (message.image and field.endswith(".container")):
                field = "image" if message.image else f"steps[{_first_container(message)}].container"
            yield Invalid(field, lack.problem)


def _is_a_template(container: spec_pb2.Container) -> bool:
    """The file is valid as its format has it, so a dry run only warns."""
    return any(map(PLACEHOLDER.search, (container.image, *container.volumes)))


def _first_container(message: spec_pb2.JobSpec) -> int:
    return next(index for index, step in enumerate(message.steps) if step.HasField("container"))


def _check_counts(prepared: Submission) -> dict[str, int]:
    """Returns the length of each list."""
    message = prepared.request.spec
    count = stated_count(message)
    lengths = {field: sum(len(getattr(part, field)) for part in prepared.lists) for field in ("inputs", "task_env")}
    for field, length in lengths.items():
        if length:
            checks.check_one_a_task(field, length, count)
            count = length
    if message.lists_omitted and not prepared.lists:
        raise Invalid("lists_omitted", "this spec is from GetJob, which leaves out its inputs. Give them again.")
    return lengths


def _spec_of(message: spec_pb2.JobSpec) -> JobSpec:
    """Without the containers that are only templates, so that the rest is checked."""
    plain = spec_pb2.JobSpec()
    plain.CopyFrom(message)
    for step in plain.steps:
        if _is_a_template(step.container):
            step.ClearField("container")
            step.command.extend([] if step.command or step.run or step.script_path else ["true"])
    return spec_from(plain, JobSpec(), _NO_LIMITS)
