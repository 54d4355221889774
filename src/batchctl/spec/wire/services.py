"""Converts between the proto's ServiceSpec and ours, which is a service's rules and the spec of its replicas."""

import re

from google.protobuf.duration_pb2 import Duration
from msgspec.structs import asdict, replace

from batchctl.errors import Invalid, quoted
from batchctl.spec import checks, limits
from batchctl.spec.limits import SpecLimits
from batchctl.spec.options import ServiceOptions
from batchctl.spec.spec import JobSpec, Probe, ServiceRules
from batchctl.spec.wire.changes import with_changes
from batchctl.spec.wire.jobs import DEFAULTS, spec_from, spec_to
from batchctl.spec.wire.values import DEFAULT_OPTIONS, options_for, options_from, options_to
from batchctl.v1 import spec_pb2
from batchctl.v1.service_service_pb2 import ServiceSpec

# The fields of a JobSpec that a replica can have.
_REPLICA_FIELDS = {
    *ServiceOptions.__annotations__,
    *("command", "secret_refs", "resources", "soft_memory", "volumes", "labels", "workdir_tree"),
}
_LEAST_INTERVAL = 0.01
_PATH = re.compile(r"/[!-~]*")
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


def service_from(message: ServiceSpec, allowed: SpecLimits) -> tuple[ServiceRules, JobSpec]:
    checks.check_service_name("name", message.name)
    for field, _ in message.replica.ListFields():
        if field.name not in _REPLICA_FIELDS:
            raise Invalid(field.name, "is an option of jobs, and not of a service's replicas. Leave it out.")
    options = DEFAULT_OPTIONS | options_from(message)
    probe = Probe(**options_for(Probe, options))
    _check_probe(probe, message)
    spec = spec_from(message.replica, DEFAULTS, allowed)
    if spec.policy.is_gang:
        raise Invalid("steps", "a barrier is for a gang, and replicas start one by one. Leave it out.")
    # A replica counts as set up once its probe passes.
    policy = replace(spec.policy, has_setup=True, max_per_node=1 if probe.port else spec.policy.max_per_node)
    rules = ServiceRules(message.name, options["replicas"], options.get("idle_timeout"))
    return rules, replace(spec, name=message.name, probe=probe, policy=policy)


def service_to(rules: ServiceRules, spec: JobSpec) -> ServiceSpec:
    """The message that a reply shows. It has no values of secrets or passwords."""
    assert spec.probe
    options = {name: value for name, value in asdict(spec.probe).items() if value}
    options |= {"start_timeout": spec.probe.start_timeout or 0, "idle_timeout": rules.idle_timeout}
    message = ServiceSpec(name=spec.name, replicas=rules.replicas, **options_to(options))
    message.replica.CopyFrom(spec_to(spec))
    _drop_derived(message.replica, spec, keep=spec_pb2.JobSpec())
    return message


def with_update(rules: ServiceRules, spec: JobSpec, changes: ServiceSpec) -> ServiceSpec:
    """The whole spec of a service after an update that gives only `changes`."""
    message = service_to(rules, spec)
    if changes.WhichOneof("probe") in ("ready_tcp", "ready_exec"):
        message.ClearField("ready_body")
        message.ClearField("ready_headers")
    for field, value in changes.ListFields():
        if isinstance(value, Duration):  # A merge would keep the old seconds if only a fraction is given.
            message.ClearField(field.name)  # type: ignore[arg-type]
    message.MergeFrom(changes)
    message.replica.CopyFrom(with_changes(spec, changes.replica))
    _drop_derived(message.replica, spec, keep=changes.replica)
    message.name = spec.name
    return message


def changes_only_rules(changes: ServiceSpec) -> bool:
    """Whether an update needs no new replicas. One that changes nothing is a restart, and does."""
    given = {field.name for field, value in changes.ListFields() if field.name != "replica" or value.ListFields()}
    return bool(given - {"name"}) and given <= set(ServiceRules.__struct_fields__)


def _drop_derived(replica: spec_pb2.JobSpec, spec: JobSpec, keep: spec_pb2.JobSpec) -> None:
    """Clears the fields that `spec_to` fills in for any job and a replica cannot have, unless `keep` sets them."""
    given = {field.name for field, _ in keep.ListFields()}
    for name in {field.name for field, _ in replica.ListFields()} - given:
        if name not in _REPLICA_FIELDS or (name == "max_per_node" and spec.probe and spec.probe.port):
            replica.ClearField(name)  # type: ignore[arg-type]


def _check_probe(probe: Probe, message: ServiceSpec) -> None:
    kind = message.WhichOneof("probe")
    if kind == "ready_http" and not (_PATH.fullmatch(probe.ready_http) and len(probe.ready_http) <= limits.PATH_BYTES):
        problem = f"{quoted(probe.ready_http)} is not a path. Give one such as /health, with no host and no spaces."
        raise Invalid(kind, problem)
    if kind == "ready_exec":
        checks.check_text(kind, probe.ready_exec, limits.ARGUMENT_BYTES)
        if not probe.ready_exec.strip():
            raise Invalid(kind, "is empty. Give a line that exits with 0 when the replica is ready.")
    for name in ("ready_body", "ready_headers"):
        if getattr(probe, name) and not probe.ready_http:
            raise Invalid(name, "is part of an HTTP probe. Give `ready_http` too.", mentions=["ready_http"])
    checks.check_text("ready_body", probe.ready_body, limits.METADATA_BYTES)
    for header, value in probe.ready_headers.items():
        if not _HEADER.fullmatch(header) or not value.isprintable():
            raise Invalid("ready_headers", f"{quoted(header)} is not a header's name with one line as its value.")
    for name in ("ready_period", "ready_timeout"):
        if getattr(probe, name) < _LEAST_INTERVAL:
            raise Invalid(name, f"must be at least {_LEAST_INTERVAL} seconds.")
    checks.check_range("ready_failures", probe.ready_failures, 1, limits.LARGEST_INT32)
