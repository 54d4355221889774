"""Converts between the proto's PoolSpec and ours, which is a pool's rules and the spec of its workers."""

from batchctl.errors import Invalid
from batchctl.spec import checks
from batchctl.spec.limits import SpecLimits
from batchctl.spec.options import PoolOptions
from batchctl.spec.spec import JobSpec, PoolRules
from batchctl.spec.wire.jobs import DEFAULTS, spec_from, spec_to
from batchctl.spec.wire.values import DEFAULT_OPTIONS, options_for, options_from
from batchctl.v1 import spec_pb2
from batchctl.v1.pool_service_pb2 import PoolSpec

# The fields of a JobSpec that a worker can have.
_WORKER_FIELDS = {*PoolOptions.__annotations__, "command", "secret_refs", "resources", "soft_memory", "workdir_tree"}


def pool_from(message: PoolSpec, allowed: SpecLimits) -> tuple[PoolRules, JobSpec]:
    """Returns the pool's rules, and the spec of one worker."""
    for field, _ in message.worker.ListFields():
        if field.name not in _WORKER_FIELDS:
            is_about_containers = field.name in ("image", "volumes", "steps")
            fix = "Start a container in its command, if need be." if is_about_containers else "Give it with each job."
            raise Invalid(f"worker.{field.name}", f"is not an option of a pool's workers. {fix}")
    checks.check_name("name", message.name)
    given = {name: value for name, value in options_from(message).items() if value is not None}
    rules = PoolRules(**options_for(PoolRules, DEFAULT_OPTIONS | given))
    return rules, spec_from(message.worker, DEFAULTS, allowed)


def worker_to(spec: JobSpec) -> spec_pb2.JobSpec:
    """The spec of a worker as a reply shows it, without the fields that only a job can have."""
    fields = {field.name: value for field, value in spec_to(spec).ListFields() if field.name in _WORKER_FIELDS}
    return spec_pb2.JobSpec(**fields)
