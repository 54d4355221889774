"""Job specs, between the wire and `core`."""

from collections.abc import Mapping
from dataclasses import replace

from google.protobuf.duration_pb2 import Duration

from batchctl.core import checks, limits
from batchctl.core.errors import Invalid
from batchctl.core.spec import MILLI, Inheritance, JobSpec, Shape, Step
from batchctl.ostext import from_wire, to_wire
from batchctl.v1 import spec_pb2

_MOST_CPUS = 1_000_000


def spec_from(message: spec_pb2.JobSpec, defaults: JobSpec) -> JobSpec:
    if (size := message.ByteSize()) > limits.SPEC_BYTES:
        raise Invalid("spec", f"has {size:,} bytes, and the limit is {limits.SPEC_BYTES:,}. Put long data in a file.")
    policy = defaults.policy
    if message.resources.HasField("cpus"):
        policy = replace(policy, shape=shape_from("resources.cpus", message.resources.cpus))
    if message.HasField("priority"):
        policy = replace(policy, priority=message.priority)
    return JobSpec(
        name=message.name or defaults.name,
        labels=dict(message.labels),
        steps=_steps_from(message),
        env=_env_from(message.env),
        workdir=from_wire(message.workdir),
        grace=seconds_from(message.grace) if message.HasField("grace") else defaults.grace,
        policy=policy,
    )


def spec_to(spec: JobSpec) -> spec_pb2.JobSpec:
    message = spec_pb2.JobSpec(
        name=spec.name,
        labels=spec.labels,
        env={to_wire(key): to_wire(value) for key, value in spec.env.items()},
        workdir=to_wire(spec.workdir),
        resources=spec_pb2.Resources(cpus=spec.policy.shape.cpu_milli / MILLI),
        priority=spec.policy.priority,
        grace=duration_to(spec.grace),
    )
    match spec.steps:
        case [step] if step == Step(command=step.command):
            message.command.extend(map(to_wire, step.command))
        case [step] if step == Step(script=step.script):
            message.run = to_wire(step.script)
        case steps:
            message.steps.extend(map(_step_to, steps))
    return message


def shape_from(field: str, cpus: float) -> Shape:
    if not 1 / MILLI <= cpus <= _MOST_CPUS:
        raise Invalid(field, f"CPUs must be from 0.001 to {_MOST_CPUS:,}, not {cpus:g}.")
    return Shape(cpu_milli=round(cpus * MILLI))


def inheritance_from(message: spec_pb2.Inheritance) -> Inheritance:
    inheritance = Inheritance(env=_env_from(message.env), limits=dict(message.limits))
    return replace(inheritance, umask=message.umask) if message.HasField("umask") else inheritance


def seconds_from(duration: Duration) -> float:
    return duration.seconds + duration.nanos / 1e9


def duration_to(seconds: float) -> Duration:
    whole, nanos = divmod(round(seconds * 1e9), 10**9)
    return Duration(seconds=whole, nanos=nanos)


def _steps_from(message: spec_pb2.JobSpec) -> tuple[Step, ...]:
    _check_exactly_one("spec", command=message.command, run=message.run, steps=message.steps)
    if not message.steps:
        return (_step_from("", spec_pb2.Step(command=message.command, run=message.run)),)
    checks.check_count("steps", message.steps, limits.STEPS)
    return tuple(_step_from(f"steps[{index}].", step) for index, step in enumerate(message.steps))


def _step_from(prefix: str, message: spec_pb2.Step) -> Step:
    _check_exactly_one(prefix[:-1], command=message.command, run=message.run, script_path=message.script_path)
    step = Step(
        command=tuple(map(from_wire, message.command)),
        script=from_wire(message.run),
        script_path=from_wire(message.script_path),
        interpreter=from_wire(message.interpreter),
    )
    checks.check_step(prefix, step)
    return step


def _step_to(step: Step) -> spec_pb2.Step:
    return spec_pb2.Step(
        command=map(to_wire, step.command),
        run=to_wire(step.script),
        script_path=to_wire(step.script_path),
        interpreter=to_wire(step.interpreter),
    )


def _env_from(env: Mapping[str, str]) -> dict[str, str]:
    return {from_wire(key): from_wire(value) for key, value in env.items()}


def _check_exactly_one(field: str, **choices: object) -> None:
    given = [name for name, value in choices.items() if value]
    if not given:
        raise Invalid(field, f"there is nothing to run. Give one of {', '.join(choices)}.")
    if len(given) > 1:
        raise Invalid(field, f"has both {given[0]} and {given[1]}. Give only one.")
