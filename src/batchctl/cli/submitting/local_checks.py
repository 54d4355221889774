"""Runs the server's checks of a spec in this process, except those that depend on a server's settings."""

import sys

from msgspec.structs import replace

from batchctl.client.requests.submission import PreparedJob
from batchctl.jobfiles.nodes import PLACEHOLDER
from batchctl.spec import job_checks
from batchctl.spec.limits import Limit, SpecLimits
from batchctl.spec.spec import JobSpec
from batchctl.spec.wire import DEFAULTS, spec_from, task_env_from, with_task_count
from batchctl.spec.wire.services import service_from
from batchctl.v1 import spec_pb2
from batchctl.v1.service_service_pb2 import ServiceSpec

_NO_LIMIT = Limit(sys.maxsize, "")
_NO_LIMITS = SpecLimits(env_bytes=_NO_LIMIT, steps=_NO_LIMIT, tasks=_NO_LIMIT)


def check(prepared: PreparedJob) -> JobSpec:
    """Raises Invalid if the server would. Returns the spec as the server would hold it, without its lists."""
    message = prepared.spec
    lengths = {field: sum(len(getattr(part, field)) for part in prepared.lists) for field in ("inputs", "task_env")}
    for index, entry in enumerate(entry for part in prepared.lists for entry in part.task_env):
        task_env_from(entry, index)
    spec = with_task_count(spec_without_templates(message), message, lengths)
    job_checks.check_spec(replace(spec, inputs="some" if lengths["inputs"] else None), None, _NO_LIMITS)
    return spec


def check_service(message: ServiceSpec) -> None:
    service_from(message, _NO_LIMITS)


def is_a_template(container: spec_pb2.Container) -> bool:
    """Whether it has a placeholder such as ${IMAGE}. Its file's format allows that, so a dry run only warns."""
    return any(map(PLACEHOLDER.search, (container.image, *container.volumes)))


def spec_without_templates(message: spec_pb2.JobSpec) -> JobSpec:
    """The job's spec without the containers that are only templates, so that the rest can be checked."""
    plain = spec_pb2.JobSpec()
    plain.CopyFrom(message)
    for step in plain.steps:
        if is_a_template(step.container):
            step.ClearField("container")
            if not (step.command or step.run or step.script_path):
                step.command.append("true")
    return spec_from(plain, DEFAULTS, _NO_LIMITS)
