"""Converts between the proto's JobSpec, called `message` here, and ours, called `spec`.

An option of `spec.options` that has the name of a field of our JobSpec or Policy needs no code here: its kind says
how it is converted and checked. `spec.validation` then checks the fields against each other.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from functools import partial
from typing import Any, NamedTuple, TypeVar

from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp
from msgspec import Struct
from msgspec.structs import asdict, replace

from batchctl import units
from batchctl.errors import Invalid, quoted
from batchctl.ostext import from_wire, to_wire
from batchctl.spec import checks, gpu_types, limits, validation
from batchctl.spec.indexes import IndexSet
from batchctl.spec.limits import SpecLimits
from batchctl.spec.options import FIELDS, Kind, WorkerOptions
from batchctl.spec.spec import (
    MILLI,
    Condition,
    Container,
    Dependency,
    Inheritance,
    JobSpec,
    Placement,
    Policy,
    PoolRules,
    Retries,
    Shape,
    SignalTarget,
    Step,
    Volume,
)
from batchctl.spec.sweep_checks import counted
from batchctl.spec.sweep_wire import sweep_from, sweep_to
from batchctl.v1 import spec_pb2
from batchctl.v1.job_service_pb2 import RetryJobRequest
from batchctl.v1.pool_service_pb2 import PoolSpec

_Entries = TypeVar("_Entries", bound=Sized)
_END_OF_YEAR_9999 = 253_402_300_799
_MOST_CPUS_OR_GPUS = 1_000_000
_LEAST_MEMORY = 1024 * 1024
_CONDITIONS = {condition: spec_pb2.Condition.Value(f"CONDITION_{condition.name}") for condition in Condition}
_PLACEMENTS = {Placement.PACK: spec_pb2.PLACEMENT_PACK, Placement.SPREAD: spec_pb2.PLACEMENT_SPREAD}
_TARGETS = {target: spec_pb2.SignalTarget.Value(f"SIGNAL_TARGET_{target.name}") for target in SignalTarget}
WHICH_TASKS = {"task_count", "first_task_index", "task_indexes", "each_line", "each_file", "gang"}
# A change to one field of a group replaces the others too.
_ALTERNATIVES = (
    {"command", "run", "arguments", "steps", "pool"},
    WHICH_TASKS,
    {"workdir", "workdir_tree"},
)
_MERGED = {"env", "env_patterns", "secrets", "secret_refs", "labels", "resources"}
_NOT_FOR_POOL_JOBS = {
    *(name for name, field in FIELDS.items() if not field.is_for_pool_jobs),
    *("command", "volumes", "resources", "soft_memory", "workdir_tree"),
}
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
    options = _DEFAULT_OPTIONS | {"name": defaults.name} | given
    steps = () if message.pool else _steps_from(message)
    has_containers = any(step.container for step in steps)
    shape = shape_from(message.resources, defaults.policy.shape)
    count, indexes, sweep = _stated_count(message), _indexes_from(message), sweep_from(message)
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
    validation.check_secret_refs("secret_refs", message.secret_refs, message.env, message.secrets)
    return JobSpec(
        **_only(_IN_SPEC, options),
        steps=steps,
        secret_refs=env_from(message.secret_refs),
        volumes=_volumes_from(message.volumes),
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
        **(_only(fields.keys() - _NOT_FOR_POOL_JOBS, fields) if policy.pool else fields),
        **_steps_to(spec.steps),
        **sweep_to(spec.sweep),
        secret_refs=env_to(spec.secret_refs),
        volumes=[spec_pb2.Volume(**_fields_to(volume)) for volume in spec.volumes],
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
    rules = PoolRules(**_only(PoolRules.__struct_fields__, _DEFAULT_OPTIONS | given))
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
    validation.check_inheritance(inheritance)
    return inheritance


def options_to(options: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a message for those of the options that have a value."""
    return {name: _CONVERSIONS[name].write(value) for name, value in options.items() if value is not None}


def options_from(message: Message) -> dict[str, Any]:
    """The options that the message sets, converted and checked."""
    return {
        field.name: _CONVERSIONS[field.name].read(field.name, value)
        for field, value in message.ListFields()
        if field.name in _CONVERSIONS
    }


def _only(names: Iterable[str], values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name in names if name in values}


def _check_suits_a_pool(message: spec_pb2.JobSpec) -> None:
    checks.check_name("pool", message.pool)
    for field, value in message.ListFields():
        if field.name in _NOT_FOR_POOL_JOBS and (field.name != "resources" or value.ListFields()):
            raise Invalid(
                field.name, "means nothing in a job for a pool, whose workers are running already. Leave it out."
            )


def _retries_from(given: Mapping[str, Any]) -> Retries:
    after_failure = given.get("retries", _DEFAULT_OPTIONS["retries"])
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


# Steps, containers and volumes


def _steps_from(message: spec_pb2.JobSpec) -> tuple[Step, ...]:
    image = from_wire(message.image)
    if image:
        validation.check_image("image", image)
    _check_one_of("spec", bool(image), command=message.command, run=message.run, steps=message.steps)
    if message.arguments and not message.run:
        raise Invalid("arguments", "are those of the script `run`. Give that, or leave them out.", mentions=["run"])
    checks.check_count("command", message.command, limits.ARGUMENTS)
    steps = [_step_from(f"steps[{index}].", step, image) for index, step in enumerate(message.steps)]
    steps = steps or [
        _step_from("", spec_pb2.Step(command=message.command, run=message.run, arguments=message.arguments), image)
    ]
    validation.check_order(steps)
    if message.setup:
        checks.check_script("setup", from_wire(message.setup))
        steps.insert(0, _step_from("", spec_pb2.Step(run=message.setup, setup=True), image))
    return tuple(steps)


def _step_from(prefix: str, message: spec_pb2.Step, image_of_job: str) -> Step:
    """`prefix` is where the request holds the step: `steps[2].`, or nothing."""
    fields = _fields_from(prefix, message)
    if "timeout" in fields:
        fields["timeout"] = limit_from(f"{prefix}timeout", message.timeout)
    if "barrier" in fields:
        if others := fields.keys() - {"barrier", "setup", "timeout"}:
            raise Invalid(f"{prefix}{min(others)}", "means nothing for a barrier, which runs nothing. Leave it out.")
        checks.check_label(f"{prefix}barrier.name", message.barrier.name)
        return Step(barrier=message.barrier.name, setup=message.setup, timeout=fields.get("timeout"))
    if "container" in fields:
        fields["container"] = Container(**_fields_from(f"{prefix}container.", message.container, "image"))
        runs_a_script = bool(message.run or message.script_path)
        validation.check_container(
            f"{prefix}container", fields["container"], runs_a_script=runs_a_script, in_background=message.background
        )
    elif image_of_job:
        fields["container"] = Container.of_job(image_of_job)
    _check_one_of(
        prefix[:-1], "container" in fields, command=message.command, run=message.run, script_path=message.script_path
    )
    step = Step(script=fields.pop("run", ""), **fields)
    validation.check_step(prefix, step)
    return step


def _steps_to(steps: Sequence[Step]) -> dict[str, Any]:
    """The fields of a message, with the short forms `image`, `setup`, `command` and `run` where they apply."""
    fields: dict[str, Any] = {}
    if steps and (first := steps[0].container) and {one.container for one in steps} == {Container.of_job(first.image)}:
        fields["image"], steps = to_wire(first.image), [replace(step, container=None) for step in steps]
    if len(steps) > 1 and steps[0].script and steps[0] == Step(script=steps[0].script, setup=True):
        fields["setup"], steps = to_wire(steps[0].script), steps[1:]
    match steps:
        case [step] if step == Step(command=step.command):
            return fields | {"command": map(to_wire, step.command)}
        case [step] if step == Step(script=step.script, arguments=step.arguments):
            return fields | {"run": to_wire(step.script), "arguments": map(to_wire, step.arguments)}
    return fields | {"steps": map(_step_to, steps)}


def _step_to(step: Step) -> spec_pb2.Step:
    fields = _fields_to(step)
    fields["run"] = fields.pop("script")
    fields["timeout"] = duration_to(step.timeout)
    fields["barrier"] = None if step.barrier is None else spec_pb2.Barrier(name=step.barrier)
    fields["container"] = step.container and spec_pb2.Container(**_fields_to(replace(step.container, password="")))
    return spec_pb2.Step(**fields)


def _volumes_from(messages: Sequence[spec_pb2.Volume]) -> tuple[Volume, ...]:
    checks.check_count("volumes", messages, limits.VOLUMES)
    volumes = tuple(Volume(**_fields_from("", one, "source", "mount_path")) for one in messages)
    validation.check_volumes(volumes)
    return volumes


def _fields_from(prefix: str, message: Message, *required: str) -> dict[str, Any]:
    """The fields that are set or `required`, for a struct with the same names. Messages are left as they are."""
    fields: dict[str, Any] = dict.fromkeys(required, "")
    for field, value in message.ListFields():
        if isinstance(value, str):
            fields[field.name] = from_wire(value)
        elif isinstance(value, bool | Message):
            fields[field.name] = value
        else:
            checks.check_count(f"{prefix}{field.name}", value, limits.ARGUMENTS)
            fields[field.name] = env_from(value) if isinstance(value, Mapping) else tuple(map(from_wire, value))
    return fields


def _fields_to(struct: Struct) -> dict[str, Any]:
    fields = asdict(struct)
    for name, value in fields.items():
        match value:
            case str():
                fields[name] = to_wire(value)
            case tuple():
                fields[name] = map(to_wire, value)
            case dict():
                fields[name] = env_to(value)
    return fields


def _check_one_of(field: str, may_be_none: bool, **choices: object) -> None:
    given = [name for name, value in choices.items() if value]
    if not given and not may_be_none:
        raise Invalid(field, f"there is nothing to run. Give one of {', '.join(choices)}.")
    if len(given) > 1:
        raise Invalid(field, f"has both {given[0]} and {given[1]}. Give only one.")


# The lists, which may arrive in many messages


def inputs_from(texts: Iterable[str], start: int, input_root: str) -> list[str]:
    """`start` is how many came before these."""
    inputs = list(map(from_wire, texts))
    validation.check_inputs(inputs, start, input_root)
    return inputs


def task_env_from(entry: spec_pb2.TaskEnv, position: int, columns: Sequence[str] = ()) -> dict[str, str]:
    env = _variables_from(field := f"task_env[{position}]", entry.env)
    if columns and (others := env.keys() - columns):
        raise Invalid(field, f"{quoted(min(others))} is not one of the table's columns. Add it to them.")
    if entry.ByteSize() > limits.ARGUMENT_BYTES:
        validation.check_exec_size(field, validation.env_bytes(env))
    return env


def with_task_count(spec: JobSpec, message: spec_pb2.JobSpec, lengths: Mapping[str, int]) -> JobSpec:
    """`spec` is from the message, and `lengths` are those of the message's lists by their fields."""
    if message.lists_omitted and not any(lengths.values()):
        raise Invalid("lists_omitted", "this spec is from GetJob, which leaves out its inputs. Give them again.")
    count = _stated_count(message)
    if spec.sweep:
        return counted(spec, lengths, count)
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


def _stated_count(message: spec_pb2.JobSpec) -> int | None:
    """How many tasks the message says that there are, apart from its lists."""
    count = message.task_count if message.HasField("task_count") else None
    if indexes := _indexes_from(message):
        if count not in (None, len(indexes)) or message.first_task_index not in (0, indexes.start):
            problem = "is at odds with `task_count` or `first_task_index`. Leave those out."
            raise Invalid("task_indexes", problem)
        count = len(indexes)
    checks.check_not_negative("gang", message.gang)
    if message.gang:  # Before the limit on tasks, whose error would name `task_count`.
        checks.check_range("gang", message.gang, 1, limits.GANG)
    if message.gang and count not in (None, message.gang):
        raise Invalid("gang", f"is {message.gang:,} tasks, but the job has {count:,}. Give only one of the counts.")
    return message.gang or count


# Shapes


def shape_from(message: spec_pb2.Resources, shape: Shape) -> Shape:
    """`shape` with what the message says in place of its own."""
    if message.HasField("cpus"):
        shape = replace(shape, cpu_milli=cpu_milli_from("resources.cpus", message.cpus))
    if message.HasField("gpus"):
        shape = replace(shape, gpu_milli=gpu_milli_from("resources.gpus", message.gpus))
    if message.HasField("memory"):
        shape = replace(shape, memory=_bytes_from("resources.memory", message.memory))
    if message.HasField("whole_node"):
        shape = replace(shape, whole_node=message.whole_node)
    if shape.gpu_memory or shape.gpu_type or message.gpu_memory or message.gpu_type:
        shape = _with_kind_of_gpus(message, shape)
    if not message.named:
        return shape
    checks.check_count("resources.named", message.named, limits.NAMED_RESOURCES)
    for name, amount in message.named.items():
        checks.check_resource_name("resources.named", name)
        checks.check_not_negative(f"resources.named[{name!r}]", amount)
    named = dict(shape.named) | dict(message.named)
    return replace(shape, named=tuple(sorted((name, amount) for name, amount in named.items() if amount)))


def _with_kind_of_gpus(message: spec_pb2.Resources, shape: Shape) -> Shape:
    if message.HasField("gpu_memory"):
        shape = replace(shape, gpu_memory=_bytes_from("resources.gpu_memory", message.gpu_memory))
    if message.HasField("gpu_type"):
        shape = replace(shape, gpu_type=gpu_types.parse("resources.gpu_type", message.gpu_type))
    if not message.HasField("gpus") and (shape.gpu_memory or shape.gpu_type):
        return replace(shape, gpu_milli=shape.gpu_milli or MILLI)
    if not shape.gpu_milli and (message.gpu_memory or not gpu_types.matches(message.gpu_type, model="")):
        field = "resources.gpu_memory" if message.gpu_memory else "resources.gpu_type"
        raise Invalid(field, "is for a job with GPUs, and `gpus` is 0. Leave one of them out.", mentions=["gpus"])
    return shape if shape.gpu_milli else replace(shape, gpu_memory=0, gpu_type="")


def _bytes_from(field: str, count: int) -> int:
    if count and count < _LEAST_MEMORY:
        raise Invalid(field, f"counts bytes, and {count} is below {units.size(_LEAST_MEMORY)}.")
    return count


def shape_to(shape: Shape) -> spec_pb2.Resources:
    return spec_pb2.Resources(
        cpus=shape.cpu_milli / MILLI,
        memory=shape.memory or None,
        gpus=shape.gpu_milli / MILLI or None,
        gpu_memory=shape.gpu_memory or None,
        gpu_type=shape.gpu_type or None,
        whole_node=shape.whole_node or None,
        named=dict(shape.named),
    )


def cpu_milli_from(field: str, cpus: float) -> int:
    if not 1 / MILLI <= cpus <= _MOST_CPUS_OR_GPUS:
        raise Invalid(field, f"CPUs must be from 0.001 to {_MOST_CPUS_OR_GPUS:,}, not {cpus:g}.")
    return round(cpus * MILLI)


def gpu_milli_from(field: str, gpus: float) -> int:
    if not (1 / MILLI <= gpus < 1 or (0 <= gpus <= _MOST_CPUS_OR_GPUS and gpus.is_integer())):
        raise Invalid(field, f"GPUs must be a whole number, or a fraction of one from 0.001 on, not {gpus:g}.")
    return round(gpus * MILLI)


# The kinds of values. Times and durations are seconds inside.


def seconds_from(field: str, duration: Duration) -> float:
    seconds = duration.seconds + duration.nanos / 1e9
    if not 0 <= seconds <= units.LONGEST_DURATION:
        raise Invalid(field, f"must be from zero to ten years, not {seconds:g} seconds.")
    return seconds


def limit_from(field: str, duration: Duration) -> float | None:
    """Zero, like an unset field, is no limit."""
    return seconds_from(field, duration) or None


def time_from(field: str, time: Timestamp) -> float:
    seconds = time.seconds + time.nanos / 1e9
    if not 0 <= seconds <= _END_OF_YEAR_9999:
        raise Invalid(field, f"must be from the year 1970 to 9999, not {seconds:g} seconds after 1970.")
    return seconds


def duration_to(seconds: float | None) -> Duration | None:
    if seconds is None:
        return None
    whole, nanos = divmod(round(seconds * 1e9), 10**9)
    return Duration(seconds=whole, nanos=nanos)


def time_to(seconds: float | None) -> Timestamp | None:
    if seconds is None:
        return None
    whole, micros = divmod(round(seconds * 1e6), 10**6)
    return Timestamp(seconds=whole, nanos=micros * 1000)


def env_from(env: Mapping[str, str]) -> dict[str, str]:
    return {from_wire(key): from_wire(value) for key, value in env.items()}


def env_to(env: Mapping[str, str]) -> dict[str, str]:
    return {to_wire(key): to_wire(value) for key, value in env.items()}


def dependency_to(dependency: Dependency) -> spec_pb2.Dependency:
    return spec_pb2.Dependency(
        job_id=dependency.job_id,
        condition=_CONDITIONS[dependency.condition],
        task_index=dependency.task_index,
        delay=duration_to(dependency.delay or None),
    )


def condition_from(field: str, given: int) -> Condition:
    for condition, value in _CONDITIONS.items():
        if value == (given or spec_pb2.CONDITION_SUCCEEDED):
            return condition
    raise Invalid(field, f"{given} is not a condition.")


def _count_from(name: str, count: int) -> int:
    checks.check_not_negative(name, count)
    checks.check_range(name, count, 0, FIELDS[name].most)
    return count


def _label_from(name: str, text: str) -> str:
    checks.check_label(name, text)
    return text


def _text_from(name: str, text: str) -> str:
    checks.check_no_nul(name, text)
    return from_wire(text)


def _path_from(name: str, text: str) -> str:
    checks.check_text(name, path := from_wire(text), limits.PATH_BYTES)
    return path


def _entries(name: str, entries: _Entries) -> _Entries:
    checks.check_count(name, entries, FIELDS[name].most)
    return entries


def _labels_from(name: str, labels: Mapping[str, str]) -> dict[str, str]:
    for key, value in _entries(name, labels).items():
        if not key:
            raise Invalid(name, "a label needs a key, as in team=vision.")
        checks.check_label(name, key)
        checks.check_label(f"{name}[{quoted(key)}]", value)
    return dict(labels)


def _variables_from(field: str, message: Mapping[str, str]) -> dict[str, str]:
    checks.check_count(field, message, limits.ARGUMENTS)
    checks.check_env(field, env := env_from(message))
    return env


def _exit_codes_from(name: str, codes: Sequence[int]) -> tuple[int, ...]:
    for code in _entries(name, codes):
        if code not in limits.RESERVED_CODES:
            checks.check_range(name, code, 1, 255)
    return tuple(sorted(set(codes)))


def target_from(name: str, given: int) -> SignalTarget:
    for target, value in _TARGETS.items():
        if value == (given or spec_pb2.SIGNAL_TARGET_ALL):
            return target
    raise Invalid(name, f"{given} is not a target.")


def _placement_from(name: str, given: int) -> Placement:
    for placement, value in _PLACEMENTS.items():
        if value == given:
            return placement
    raise Invalid(name, f"{given} is not a placement.")


def _dependencies_from(name: str, messages: Sequence[spec_pb2.Dependency]) -> tuple[Dependency, ...]:
    dependencies = (
        Dependency(
            one.job_id,
            condition_from(name, one.condition),
            one.task_index if one.HasField("task_index") else None,
            seconds_from(name, one.delay),
        )
        for one in _entries(name, messages)
    )
    return tuple(dict.fromkeys(dependencies))  # The scheduler would compare each repeat with every other.


class _Conversion(NamedTuple):
    read: Callable[[str, Any], Any]  # takes the option's name too, and checks the value
    write: Callable[[Any], Any] = lambda value: value


_BY_KIND = {
    Kind.SWITCH: _Conversion(lambda _, value: value),
    Kind.COUNT: _Conversion(_count_from),
    Kind.LIMIT: _Conversion(lambda name, count: _count_from(name, count) or None),
    Kind.DURATION: _Conversion(seconds_from, duration_to),
    Kind.TIMEOUT: _Conversion(limit_from, duration_to),
    Kind.TIME: _Conversion(time_from, time_to),
    Kind.LABEL: _Conversion(_label_from),
    Kind.PATH: _Conversion(_path_from, to_wire),
    Kind.TEXT: _Conversion(_text_from, to_wire),
    Kind.TEXTS: _Conversion(lambda name, texts: tuple(map(from_wire, _entries(name, texts))), partial(map, to_wire)),
    Kind.LABELS: _Conversion(_labels_from),
    Kind.VARIABLES: _Conversion(_variables_from, env_to),
    Kind.SECRETS: _Conversion(_variables_from, lambda secrets: dict.fromkeys(map(to_wire, secrets), "")),
    Kind.PLACEMENT: _Conversion(_placement_from, _PLACEMENTS.get),
    Kind.SIGNAL_TARGET: _Conversion(target_from, _TARGETS.get),
    Kind.EXIT_CODES: _Conversion(_exit_codes_from),
    Kind.DEPENDENCIES: _Conversion(_dependencies_from, partial(map, dependency_to)),
}
_CONVERSIONS = {name: _BY_KIND[field.kind] for name, field in FIELDS.items() if field.kind in _BY_KIND}
_IN_SPEC = [name for name in JobSpec.__struct_fields__ if name in _CONVERSIONS]
# `Policy.retries` holds six options, of which one has the same name.
_IN_POLICY = [name for name in Policy.__struct_fields__ if name in _CONVERSIONS and name != "retries"]

_DEFAULT_OPTIONS = {name: field.default for name, field in FIELDS.items() if field.default is not None}
_DEFAULT_RETRIES = Retries(delay=_DEFAULT_OPTIONS["retry_delay"], max_delay=_DEFAULT_OPTIONS["max_retry_delay"])
# What a new job has unless it says otherwise. `JobSpec()` has the defaults of the stored format instead.
DEFAULTS = JobSpec(
    **_only(_IN_SPEC, _DEFAULT_OPTIONS),
    policy=Policy(Shape(round(_DEFAULT_OPTIONS["cpus"] * MILLI)), **_only(_IN_POLICY, _DEFAULT_OPTIONS)),
)
