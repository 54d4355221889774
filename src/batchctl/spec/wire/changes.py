"""Applies changes to a stored spec: those of a retry, and those of an update to a schedule or a service."""

from collections.abc import Iterable

from msgspec.structs import replace

from batchctl.errors import Invalid
from batchctl.spec.options import INDEX_FIELDS, WHAT_RUNS
from batchctl.spec.spec import JobSpec, Policy
from batchctl.spec.wire.jobs import spec_to
from batchctl.spec.wire.shapes import shape_from
from batchctl.spec.wire.values import env_to, options_for, options_from
from batchctl.v1 import spec_pb2
from batchctl.v1.job_service_pb2 import RetryJobRequest
from batchctl.wire_text import to_wire

WHICH_TASKS = {*INDEX_FIELDS, "each_line", "each_file", "gang"}
# A change to one field of a group clears the others.
_ALTERNATIVES = ({*WHAT_RUNS, "arguments", "pool"}, WHICH_TASKS, {"workdir", "workdir_tree"})
# A change to one of these adds to the old value. Any other field is replaced.
_MERGED = {"env", "env_patterns", "secrets", "secret_refs", "labels", "resources"}


def with_retry_changes(request: RetryJobRequest, spec: JobSpec) -> JobSpec:
    """The spec with the changes that a retry asks for."""
    if spec.policy.pool and request.resources.ListFields():
        raise Invalid("resources", "are those of the pool's workers. Make another pool, and submit the job again.")
    options = options_from(request)
    shape = shape_from(request.resources, spec.policy.shape)
    policy = replace(spec.policy, **options_for(Policy, options), shape=shape)
    soft_cpus = spec.soft_cpus and not request.resources.HasField("cpus")
    return replace(spec, **options_for(JobSpec, options), soft_cpus=soft_cpus, policy=policy)


def with_changes(spec: JobSpec, changes: spec_pb2.JobSpec, cleared: Iterable[str] = ()) -> spec_pb2.JobSpec:
    """The spec as a message, with `changes` applied as flags are applied over a job file."""
    message = _as_submitted(spec)
    for variable in (*changes.env, *changes.secrets, *changes.secret_refs):
        for variables in (message.env, message.secrets, message.secret_refs):
            variables.pop(variable, None)
    replaced = {*cleared, *(field.name for field, _ in changes.ListFields())} - _MERGED
    for group in _ALTERNATIVES:
        if replaced & group:
            replaced |= group
    for name in replaced:
        message.ClearField(name)  # type: ignore[arg-type]
    message.MergeFrom(changes)
    return message


def _as_submitted(spec: JobSpec) -> spec_pb2.JobSpec:
    """`spec_to` with the secrets and passwords, and without the defaults that count as the user's choice if given."""
    message = spec_to(spec)
    message.secrets.update(env_to(spec.secrets))
    # From the end, as the message may have the first step as `setup`.
    for shown, step in zip(reversed(message.steps), reversed(spec.steps), strict=False):
        if step.container and step.container.password:
            shown.container.password = to_wire(step.container.password)
    if spec.soft_cpus:
        message.resources.ClearField("cpus")
    if not spec.has_priority:
        message.ClearField("priority")
    return message
