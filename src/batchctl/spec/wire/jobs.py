"""Converts between the proto's JobSpec, called `message` here, and ours, called `spec`. A pool's worker has one too.

An option of `spec.options` that has the name of a field of our JobSpec or Policy needs no code here: its kind says
how it is converted and checked. `spec.validation` then checks the fields against each other.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec.structs import asdict, replace

from batchctl.errors import Invalid, quoted
from batchctl.spec import checks, job_checks, limits, step_checks
from batchctl.spec.indexes import IndexSet
from batchctl.spec.limits import SpecLimits
from batchctl.spec.options import INDEX_FIELDS, NOT_FOR_POOL_JOBS, WHAT_RUNS, WorkerOptions
from batchctl.spec.spec import (
    MILLI,
    Inheritance,
    JobSpec,
    Policy,
    PoolRules,
    Retries,
    Shape,
)
from batchctl.spec.sweep_checks import with_sweep_tasks
from batchctl.spec.wire.shapes import shape_from, shape_to
from batchctl.spec.wire.steps import steps_from, steps_to, volumes_from, volumes_to
from batchctl.spec.wire.sweeps import sweep_from, sweep_to
from batchctl.spec.wire.values import (
    CONVERSIONS,
    DEFAULT_OPTIONS,
    env_from,
    env_to,
    options_from,
    options_to,
    variables_from,
)
from batchctl.v1 import spec_pb2
from batchctl.v1.job_service_pb2 import RetryJobRequest
from batchctl.v1.pool_service_pb2 import PoolSpec
from batchctl.wire_text import from_wire, to_wire

WHICH_TASKS = {*INDEX_FIELDS, "each_line", "each_file", "gang"}
# A change to one field of a group replaces the others too.
_ALTERNATIVES = ({*WHAT_RUNS, "arguments", "pool"}, WHICH_TASKS, {"workdir", "workdir_tree"})
_MERGED = {"env", "env_patterns", "secrets", "secret_refs", "labels", "resources"}
_FOR_WORKERS = {*WorkerOptions.__annotations__, "command", "secret_refs", "resources", "soft_memory", "workdir_tree"}
_OF_UPLOADS = ("workdir_tree", "input_tree", "store_outputs")


def spec_from(message: spec_pb2.JobSpec, defaults: JobSpec, allowed: SpecLimits) -> JobSpec:
    """Reads all but the lists `inputs` and `task_env`.

    `defaults` is DEFAULTS, or else a job that was added earlier, whose name, shape and gang hold unless the message
    gives others.
    """
    checks.check_limit("steps", len(message.steps), "steps", allowed.steps)
    if message.pool:
        _check_suits_a_pool(message)
    given = options_from(message)
    options = DEFAULT_OPTIONS | {"name": defaults.name} | given
    steps = () if message.pool else steps_from(message)
    has_containers = any(step.container for step in steps)
    shape = shape_from(message.resources, defaults.policy.shape)
    indexes, sweep = _indexes_from(message), sweep_from(message)
    count = _stated_count(message, indexes)
    policy = Policy(
        **_only(_IN_POLICY, options),
        shape=replace(shape, require=checks.requirements_from(options.get("require", ()))),
        first_index=indexes.start if indexes else message.first_task_index,
        task_indexes=str(indexes) if indexes and (indexes.has_gaps or sweep) else "",
        task_count=defaults.policy.task_count if count is None else count,
        retries=_retries_from(given),
        held=message.hold,
        singleton_name=options["name"] if message.after_same_name else "",
        is_interactive=message.stdin or message.tty,
        has_follow_up=bool(message.on_failure or message.on_success),
        awaits_inputs=bool(message.each_file or message.each_line or message.each_row),
        has_setup=has_containers or any(step.setup for step in steps),  # A pull counts as setup.
        is_gang=bool(message.gang) or defaults.policy.is_gang or any(step.barrier is not None for step in steps),
    )
    step_checks.check_secret_refs("secret_refs", message.secret_refs, message.env, message.secrets)
    return JobSpec(
        **_only(_IN_SPEC, options),
        steps=steps,
        secret_refs=env_from(message.secret_refs),
        volumes=volumes_from(message.volumes),
        **{name: getattr(message, name) for name in _OF_UPLOADS},
        soft_memory=message.soft_memory,
        sweep=sweep,
        soft_cpus=has_containers and not message.resources.HasField("cpus"),
        has_priority=message.HasField("priority"),
        policy=policy,
    )


def spec_to(spec: JobSpec) -> spec_pb2.JobSpec:
    """Without the lists, and without the values of secrets and passwords."""
    policy, retries = spec.policy, spec.policy.retries
    options = _only(_IN_SPEC, asdict(spec)) | _only(_IN_POLICY, asdict(policy))
    options |= {"retry_on": retries.only_on, "fail_on": retries.never_on}
    if retries.after_failure or retries.after_loss:
        options |= {"retries": retries.after_failure, "lost_retries": retries.after_loss}
        options |= {"retry_delay": retries.delay, "max_retry_delay": retries.max_delay}
    fields = options_to(options)
    fields["resources"] = shape_to(policy.shape)
    return spec_pb2.JobSpec(
        **(_only(fields.keys() - NOT_FOR_POOL_JOBS, fields) if policy.pool else fields),
        **steps_to(spec.steps),
        **sweep_to(spec.sweep),
        secret_refs=env_to(spec.secret_refs),
        volumes=volumes_to(spec.volumes),
        **{name: getattr(spec, name) for name in _OF_UPLOADS},
        soft_memory=spec.soft_memory,
        lists_omitted=bool(spec.inputs or spec.task_env),
        first_task_index=policy.first_index,
        task_indexes=policy.task_indexes,
        task_count=policy.task_count,
        hold=policy.held,
        gang=policy.task_count if policy.is_gang else 0,
        require=map(str, policy.shape.require),
    )


def amended(request: RetryJobRequest, spec: JobSpec) -> JobSpec:
    """The spec with the changes that a retry asks for."""
    if spec.policy.pool and request.resources.ListFields():
        raise Invalid("resources", "are those of the pool's workers. Make another pool, and submit the job again.")
    given = options_from(request)
    policy = replace(spec.policy, **_only(_IN_POLICY, given), shape=shape_from(request.resources, spec.policy.shape))
    soft_cpus = spec.soft_cpus and not request.resources.HasField("cpus")
    return replace(spec, **_only(_IN_SPEC, given), soft_cpus=soft_cpus, policy=policy)


def with_changes(spec: JobSpec, changes: spec_pb2.JobSpec, cleared: Iterable[str] = ()) -> spec_pb2.JobSpec:
    """The spec as a message that has its secrets, with `changes` applied as flags are over a job file."""
    message = spec_to(spec)
    message.secrets.update(env_to(spec.secrets))
    for shown, step in zip(reversed(message.steps), reversed(spec.steps), strict=False):
        if step.container and step.container.password:
            shown.container.password = to_wire(step.container.password)
    if spec.soft_cpus:
        message.resources.ClearField("cpus")
    if not spec.has_priority:
        message.ClearField("priority")
    for variable in (*changes.env, *changes.secrets, *changes.secret_refs):
        for variables in (message.env, message.secrets, message.secret_refs):
            variables.pop(variable, None)
    names = {*cleared, *(field.name for field, _ in changes.ListFields())} - _MERGED
    for name in names.union(*(group for group in _ALTERNATIVES if names & group)):
        message.ClearField(name)  # type: ignore[arg-type]
    message.MergeFrom(changes)
    return message


def pool_from(message: PoolSpec, allowed: SpecLimits) -> tuple[PoolRules, JobSpec]:
    """Returns the pool's rules, and the spec of one worker."""
    for field, _ in message.worker.ListFields():
        if field.name not in _FOR_WORKERS:
            is_elsewhere = field.name in ("image", "volumes", "steps")
            remedy = "Start a container in its command, if need be." if is_elsewhere else "Give it with each job."
            raise Invalid(f"worker.{field.name}", f"is not an option of a pool's workers. {remedy}")
    checks.check_name("name", message.name)
    given = {name: value for name, value in options_from(message).items() if value is not None}
    rules = PoolRules(**_only(PoolRules.__struct_fields__, DEFAULT_OPTIONS | given))
    return rules, spec_from(message.worker, DEFAULTS, allowed)


def worker_to(spec: JobSpec) -> spec_pb2.JobSpec:
    """Without the fields that only a job can have."""
    fields = {field.name: value for field, value in spec_to(spec).ListFields()}
    return spec_pb2.JobSpec(**_only(_FOR_WORKERS, fields))


def inheritance_from(message: spec_pb2.Inheritance) -> Inheritance:
    checks.check_count("inheritance.env", message.env, limits.INHERITED_VARIABLES)
    inheritance = Inheritance(env=env_from(message.env), limits=dict(message.limits))
    if message.HasField("umask"):
        inheritance = replace(inheritance, umask=message.umask)
    job_checks.check_inheritance(inheritance)
    return inheritance


def _only(names: Iterable[str], values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name in names if name in values}


def _check_suits_a_pool(message: spec_pb2.JobSpec) -> None:
    checks.check_name("pool", message.pool)
    for field, value in message.ListFields():
        if field.name in NOT_FOR_POOL_JOBS and (field.name != "resources" or value.ListFields()):
            problem = "means nothing in a job for a pool, whose workers are running already. Leave it out."
            raise Invalid(field.name, problem)


def _retries_from(given: Mapping[str, Any]) -> Retries:
    after_failure = given.get("retries", DEFAULT_OPTIONS["retries"])
    after_loss = given.get("lost_retries", after_failure)
    # With no retries, a delay other than that of `Retries()` is one that the user gave, and is warned of.
    usual = _DEFAULT_RETRIES if after_failure or after_loss else Retries()
    delay = given.get("retry_delay", usual.delay)
    max_delay = given.get("max_retry_delay", max(usual.max_delay, delay))
    if "retry_delay" in given and delay > max_delay:
        problem = "is longer than `max_retry_delay`, where its doubling stops. Raise that one."
        raise Invalid("retry_delay", problem, mentions=["max_retry_delay"])
    codes = given.get("retry_on", ()), given.get("fail_on", ())
    return Retries(after_failure, after_loss, min(delay, max_delay), max_delay, *codes)


def inputs_from(texts: Iterable[str], start: int, input_root: str) -> list[str]:
    """`start` is how many came before these."""
    inputs = list(map(from_wire, texts))
    job_checks.check_inputs(inputs, start, input_root)
    return inputs


def task_env_from(entry: spec_pb2.TaskEnv, position: int, columns: Sequence[str] = ()) -> dict[str, str]:
    env = variables_from(field := f"task_env[{position}]", entry.env)
    if columns and (others := env.keys() - columns):
        raise Invalid(field, f"{quoted(min(others))} is not one of the table's columns. Add it to them.")
    if entry.ByteSize() > limits.ARGUMENT_BYTES:
        job_checks.check_exec_size(field, job_checks.env_bytes(env))
    return env


def with_task_count(spec: JobSpec, message: spec_pb2.JobSpec, lengths: Mapping[str, int]) -> JobSpec:
    """`spec` is from the message, and `lengths` are those of the message's lists by their fields."""
    if message.lists_omitted and not any(lengths.values()):
        raise Invalid("lists_omitted", "this spec is from GetJob, which leaves out its inputs. Give them again.")
    count = _stated_count(message, _indexes_from(message))
    if spec.sweep:
        return with_sweep_tasks(spec, lengths, count)
    for field, length in lengths.items():
        if length:
            checks.check_one_per_task(field, length, count)
            spec, count = replace(spec, policy=replace(spec.policy, task_count=length)), length
    return spec


def _indexes_from(message: spec_pb2.JobSpec) -> IndexSet | None:
    try:
        return IndexSet.parse(message.task_indexes) if message.task_indexes else None
    except ValueError as error:
        raise Invalid("task_indexes", str(error)) from None


def _stated_count(message: spec_pb2.JobSpec, indexes: IndexSet | None) -> int | None:
    """How many tasks the message says that there are, apart from its lists."""
    count = message.task_count if message.HasField("task_count") else None
    if indexes:
        if count not in (None, len(indexes)) or message.first_task_index not in (0, indexes.start):
            problem = "conflicts with `task_count` or `first_task_index`. Leave those out."
            raise Invalid("task_indexes", problem)
        count = len(indexes)
    checks.check_not_negative("gang", message.gang)
    if not message.gang:
        return count
    checks.check_range("gang", message.gang, 1, limits.GANG)  # The limit on tasks would name `task_count`.
    if count not in (None, message.gang):
        raise Invalid("gang", f"is {message.gang:,} tasks, but the job has {count:,}. Give only one of the counts.")
    return message.gang


_IN_SPEC = [name for name in JobSpec.__struct_fields__ if name in CONVERSIONS]
# `Policy.retries` holds six options, of which one has the same name.
_IN_POLICY = [name for name in Policy.__struct_fields__ if name in CONVERSIONS and name != "retries"]

_DEFAULT_RETRIES = Retries(delay=DEFAULT_OPTIONS["retry_delay"], max_delay=DEFAULT_OPTIONS["max_retry_delay"])
# What a new job has unless it says otherwise. `JobSpec()` has the defaults of the stored format instead.
DEFAULTS = JobSpec(
    **_only(_IN_SPEC, DEFAULT_OPTIONS),
    policy=Policy(Shape(round(DEFAULT_OPTIONS["cpus"] * MILLI)), **_only(_IN_POLICY, DEFAULT_OPTIONS)),
)
