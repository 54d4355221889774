"""Converts between the proto's JobSpec, called `message` here, and ours, called `spec`.

A plain option needs no code here. If `spec.options` declares it, and our JobSpec or Policy has a field of its name,
then `options_from` converts and checks it by its kind. `spec.job_checks` later checks the fields against each other.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec.structs import asdict, replace

from batchctl.errors import Invalid, quoted
from batchctl.spec import checks, job_checks, limits, step_checks
from batchctl.spec.indexes import IndexSet
from batchctl.spec.limits import SpecLimits
from batchctl.spec.options import NOT_FOR_POOL_JOBS
from batchctl.spec.spec import MILLI, Inheritance, JobSpec, Policy, Retries, Shape, Step
from batchctl.spec.sweep_checks import with_sweep_tasks
from batchctl.spec.wire.shapes import shape_from, shape_to
from batchctl.spec.wire.steps import steps_from, steps_to, volumes_from, volumes_to
from batchctl.spec.wire.sweeps import is_sweep, sweep_from, sweep_to
from batchctl.spec.wire.values import (
    DEFAULT_OPTIONS,
    env_from,
    env_to,
    options_for,
    options_from,
    options_to,
    variables_from,
)
from batchctl.v1 import spec_pb2
from batchctl.wire_text import from_wire

# What a new job has unless it says otherwise. `JobSpec()` has the defaults of the stored format instead.
DEFAULTS = JobSpec(
    **options_for(JobSpec, DEFAULT_OPTIONS),
    policy=Policy(**options_for(Policy, DEFAULT_OPTIONS), shape=Shape(round(DEFAULT_OPTIONS["cpus"] * MILLI))),
)


def spec_from(message: spec_pb2.JobSpec, defaults: JobSpec, allowed: SpecLimits) -> JobSpec:
    """Converts and checks each field, except the lists `inputs` and `task_env`, which may come in later messages.

    `defaults` is DEFAULTS, or else a job from SkyPilot's AddJob, whose name, shape and gang hold unless the message
    gives others.
    """
    checks.check_limit("steps", len(message.steps), "steps", allowed.steps)
    if message.pool:
        _check_job_for_pool(message)
    options = DEFAULT_OPTIONS | {"name": defaults.name} | options_from(message)
    steps = () if message.pool else steps_from(message)
    policy = _policy_from(message, options, steps, defaults.policy)
    step_checks.check_secret_refs("secret_refs", message.secret_refs, message.env, message.secrets)
    return JobSpec(
        **options_for(JobSpec, options),
        policy=policy,
        steps=steps,
        sweep=sweep_from(message),
        volumes=volumes_from(message.volumes),
        secret_refs=env_from(message.secret_refs),
        workdir_tree=message.workdir_tree,
        input_tree=message.input_tree,
        store_outputs=message.store_outputs,
        soft_memory=message.soft_memory,
        soft_cpus=any(step.container for step in steps) and not message.resources.HasField("cpus"),
        has_priority=message.HasField("priority"),
    )


def _policy_from(
    message: spec_pb2.JobSpec, options: Mapping[str, Any], steps: Sequence[Step], defaults: Policy
) -> Policy:
    shape = shape_from(message.resources, defaults.shape)
    indexes = _indexes_from(message)
    count = _stated_task_count(message, indexes)
    return Policy(
        **options_for(Policy, options),
        shape=replace(shape, require=checks.requirements_from(options.get("require", ()))),
        first_index=indexes.start if indexes else message.first_task_index,
        task_indexes=str(indexes) if indexes and (indexes.has_gaps or is_sweep(message)) else "",
        task_count=defaults.task_count if count is None else count,
        retries=_retries_from(message, options),
        held=message.hold,
        singleton_name=options["name"] if message.after_same_name else "",
        is_interactive=message.stdin or message.tty,
        has_follow_up=bool(message.on_failure or message.on_success),
        awaits_inputs=bool(message.each_file or message.each_line or message.each_row),
        has_setup=any(step.setup or step.container for step in steps),  # Pulling an image counts as setup.
        is_gang=bool(message.gang) or defaults.is_gang or any(step.barrier is not None for step in steps),
    )


def _retries_from(message: spec_pb2.JobSpec, options: Mapping[str, Any]) -> Retries:
    after_failure = options["retries"]
    after_loss = options.get("lost_retries", after_failure)
    delay, max_delay = options["retry_delay"], options["max_retry_delay"]
    if not (after_failure or after_loss):
        # Keep the stored format's defaults, so that `job_checks.warnings_of` can tell whether the user gave a delay.
        delay = delay if message.HasField("retry_delay") else Retries().delay
        max_delay = max_delay if message.HasField("max_retry_delay") else Retries().max_delay
    if delay > max_delay:
        if not message.HasField("max_retry_delay"):
            max_delay = delay
        elif not message.HasField("retry_delay"):
            delay = max_delay
        else:
            problem = "is longer than `max_retry_delay`, where its doubling stops. Raise that one."
            raise Invalid("retry_delay", problem, mentions=["max_retry_delay"])
    only_on, never_on = options.get("retry_on", ()), options.get("fail_on", ())
    return Retries(after_failure, after_loss, delay, max_delay, only_on, never_on)


def _indexes_from(message: spec_pb2.JobSpec) -> IndexSet | None:
    try:
        return IndexSet.parse(message.task_indexes) if message.task_indexes else None
    except ValueError as error:
        raise Invalid("task_indexes", str(error)) from None


def _stated_task_count(message: spec_pb2.JobSpec, indexes: IndexSet | None) -> int | None:
    """The count that `task_count`, `task_indexes` or `gang` gives. They must agree."""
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


def _check_job_for_pool(message: spec_pb2.JobSpec) -> None:
    checks.check_name("pool", message.pool)
    for field, value in message.ListFields():
        is_empty_resources = field.name == "resources" and not value.ListFields()
        if field.name in NOT_FOR_POOL_JOBS and not is_empty_resources:
            problem = "means nothing in a job for a pool, whose workers are running already. Leave it out."
            raise Invalid(field.name, problem)


def spec_to(spec: JobSpec) -> spec_pb2.JobSpec:
    """The message that a reply shows. It has no lists, and no values of secrets or passwords."""
    policy, retries = spec.policy, spec.policy.retries
    options = options_for(JobSpec, asdict(spec)) | options_for(Policy, asdict(policy))
    options |= {"retry_on": retries.only_on, "fail_on": retries.never_on}
    if retries.after_failure or retries.after_loss:
        options |= {"retries": retries.after_failure, "lost_retries": retries.after_loss}
        options |= {"retry_delay": retries.delay, "max_retry_delay": retries.max_delay}
    fields = options_to(options)
    fields["resources"] = shape_to(policy.shape)
    if policy.pool:
        fields = {name: value for name, value in fields.items() if name not in NOT_FOR_POOL_JOBS}
    return spec_pb2.JobSpec(
        **fields,
        **steps_to(spec.steps),
        **sweep_to(spec.sweep),
        volumes=volumes_to(spec.volumes),
        secret_refs=env_to(spec.secret_refs),
        workdir_tree=spec.workdir_tree,
        input_tree=spec.input_tree,
        store_outputs=spec.store_outputs,
        soft_memory=spec.soft_memory,
        lists_omitted=bool(spec.inputs or spec.task_env),
        first_task_index=policy.first_index,
        task_indexes=policy.task_indexes,
        task_count=policy.task_count,
        hold=policy.held,
        gang=policy.task_count if policy.is_gang else 0,
        require=map(str, policy.shape.require),
    )


def inputs_from(texts: Iterable[str], start: int, input_root: str) -> list[str]:
    """Converts and checks a part of the list `inputs`. `start` is the position of the first in the whole list."""
    inputs = list(map(from_wire, texts))
    job_checks.check_inputs(inputs, start, input_root)
    return inputs


def task_env_from(entry: spec_pb2.TaskEnv, position: int, columns: Sequence[str] = ()) -> dict[str, str]:
    """Converts and checks one entry of the list `task_env`."""
    field = f"task_env[{position}]"
    env = variables_from(field, entry.env)
    if columns and (others := env.keys() - columns):
        raise Invalid(field, f"{quoted(min(others))} is not one of the table's columns. Add it to them.")
    if entry.ByteSize() > limits.ARGUMENT_BYTES:
        job_checks.check_exec_size(field, job_checks.env_bytes(env))
    return env


def with_task_count(spec: JobSpec, message: spec_pb2.JobSpec, lengths: Mapping[str, int]) -> JobSpec:
    """Completes the result of `spec_from`, once the `lengths` of `inputs` and `task_env` are known."""
    if message.lists_omitted and not any(lengths.values()):
        raise Invalid("lists_omitted", "this spec is from GetJob, which leaves out its inputs. Give them again.")
    count = _stated_task_count(message, _indexes_from(message))
    if spec.sweep:
        return with_sweep_tasks(spec, lengths, count)
    for field, length in lengths.items():
        if length:
            checks.check_one_per_task(field, length, count)
            count = length
            spec = replace(spec, policy=replace(spec.policy, task_count=count))
    return spec


def inheritance_from(message: spec_pb2.Inheritance) -> Inheritance:
    checks.check_count("inheritance.env", message.env, limits.INHERITED_VARIABLES)
    inheritance = Inheritance(env=env_from(message.env), limits=dict(message.limits))
    if message.HasField("umask"):
        inheritance = replace(inheritance, umask=message.umask)
    job_checks.check_inheritance(inheritance)
    return inheritance
