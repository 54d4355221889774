"""Puts a job through the server's own checks, with no server. What a server may lack or limit is left to it."""

import sys

from msgspec.structs import replace

from batchctl.api.specs import env_from, spec_from
from batchctl.client.submission import Submission
from batchctl.core import checks
from batchctl.core.errors import Invalid
from batchctl.core.limits import Limit, SpecLimits
from batchctl.core.spec import JobSpec
from batchctl.v1 import spec_pb2

_NO_LIMIT = Limit(sys.maxsize, "")
_NO_LIMITS = SpecLimits(env_bytes=_NO_LIMIT, steps=_NO_LIMIT, tasks=_NO_LIMIT)


def check(prepared: Submission) -> None:
    """Raises Invalid."""
    message = prepared.request.spec
    lengths = _check_counts(prepared)
    for index, entry in enumerate(entry for part in prepared.lists for entry in part.task_env):
        checks.check_env(f"task_env[{index}]", env_from(entry.env))
    for index, volume in enumerate(message.volumes):
        if not volume.mount_path:
            raise Invalid(f"volumes[{index}]", "has no path to be mounted at. Give one.")
    spec = spec_from(_on_the_node(message), JobSpec(), _NO_LIMITS)
    checks.check_spec(replace(spec, inputs="some" if lengths["inputs"] else None), None, _NO_LIMITS)


def _check_counts(prepared: Submission) -> dict[str, int]:
    """Returns the length of each list."""
    message = prepared.request.spec
    count = message.task_count if message.HasField("task_count") else None
    if message.gang and count not in (None, message.gang):
        raise Invalid("gang", f"is {message.gang:,} tasks, but the job has {count:,}. Give only one of the counts.")
    count = message.gang or count
    lengths = {field: sum(len(getattr(part, field)) for part in prepared.lists) for field in ("inputs", "task_env")}
    for field, length in lengths.items():
        if length:
            checks.check_one_a_task(field, length, count)
            count = length
    if message.lists_omitted and not prepared.lists:
        raise Invalid("lists_omitted", "this spec is from GetJob, which leaves out its inputs. Give them again.")
    return lengths


def _on_the_node(message: spec_pb2.JobSpec) -> spec_pb2.JobSpec:
    """A copy without what the server refuses outright, so that the rest is checked."""
    plain = spec_pb2.JobSpec()
    plain.CopyFrom(message)
    for name in ("image", "volumes", "secret_refs", "gang"):
        plain.ClearField(name)
    for index, step in enumerate(plain.steps):
        runs = bool(step.command or step.run or step.script_path)
        if step.HasField("barrier") and (runs or step.HasField("container")):
            raise Invalid(f"steps[{index}].barrier", "runs nothing. Give it a step of its own.")
        if step.HasField("container") and not step.container.image:
            raise Invalid(f"steps[{index}].container", "has no image. Name one.")
        if not runs and (step.HasField("barrier") or step.HasField("container")):
            step.command.append("true")
        for field in ("container", "barrier", "secret_refs"):
            step.ClearField(field)
    return plain
