"""Job specs, between the wire and `core`."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from batchctl.api.policies import policy_from, policy_to
from batchctl.api.times import duration_to, limit_from, seconds_from
from batchctl.core import checks
from batchctl.core.errors import Invalid, echo
from batchctl.core.limits import SpecLimits
from batchctl.core.spec import Inheritance, JobSpec, Step
from batchctl.ostext import from_wire, to_wire
from batchctl.v1 import spec_pb2


def spec_from(message: spec_pb2.JobSpec, defaults: JobSpec, allowed: SpecLimits) -> JobSpec:
    """All but its lists, which `batchctl.api.lists` takes."""
    checks.check_limit("steps", len(message.steps), "steps", allowed.steps)
    if refusal := next(beyond_this_server(message), None):
        raise refusal
    steps = _steps_from(message)
    return JobSpec(
        name=message.name or defaults.name,
        labels=dict(message.labels),
        steps=steps,
        env=env_from(message.env),
        secrets=env_from(message.secrets),
        workdir=from_wire(message.workdir),
        grace=seconds_from("grace", message.grace) if message.HasField("grace") else defaults.grace,
        timeout=limit_from("timeout", message.timeout),
        input_root=from_wire(message.input_root),
        output_dir=from_wire(message.output_dir),
        soft_memory=message.soft_memory,
        artifacts=tuple(map(from_wire, message.artifacts)),
        policy=replace(policy_from(message, defaults.policy), has_setup=steps[0].setup),
    )


def beyond_this_server(message: spec_pb2.JobSpec) -> Iterator[Invalid]:
    """A refusal for each thing that a spec can ask for and this server cannot do."""
    containers = "this server cannot run containers. Install the program on its machine, and run it as a command."
    secrets = "this server holds no named secrets. Leave that out, and give the value as a secret of the job."
    if message.image:
        yield Invalid("image", containers)
    if message.secret_refs:
        yield Invalid("secret_refs", secrets)
    for index, step in enumerate(message.steps):
        if step.HasField("container"):
            yield Invalid(f"steps[{index}].container", containers)
        if step.secret_refs:
            yield Invalid(f"steps[{index}].secret_refs", secrets)
    for index, volume in enumerate(message.volumes):
        what = f"{echo(volume.source) if volume.source else 'a volume'} at {echo(volume.mount_path)}"
        yield Invalid(f"volumes[{index}]", f"this server cannot mount {what}. Use a path of its machine in the job.")


def spec_to(spec: JobSpec) -> spec_pb2.JobSpec:
    message = spec_pb2.JobSpec(
        name=spec.name,
        labels=spec.labels,
        env=env_to(spec.env),
        secrets=dict.fromkeys(map(to_wire, spec.secrets), ""),
        workdir=to_wire(spec.workdir),
        grace=duration_to(spec.grace),
        timeout=duration_to(spec.timeout),
        input_root=to_wire(spec.input_root),
        output_dir=to_wire(spec.output_dir),
        artifacts=map(to_wire, spec.artifacts),
        soft_memory=spec.soft_memory,
        lists_omitted=bool(spec.inputs or spec.task_env),
    )
    message.MergeFrom(policy_to(spec.policy))
    steps = spec.steps
    if len(steps) > 1 and steps[0] == Step(script=steps[0].script, setup=True):
        message.setup, steps = to_wire(steps[0].script), steps[1:]
    match steps:
        case [step] if step == Step(command=step.command):
            message.command.extend(map(to_wire, step.command))
        case [step] if step == Step(script=step.script):
            message.run = to_wire(step.script)
        case _:
            message.steps.extend(map(_step_to, steps))
    return message


def inheritance_from(message: spec_pb2.Inheritance) -> Inheritance:
    inheritance = Inheritance(env=env_from(message.env), limits=dict(message.limits))
    return replace(inheritance, umask=message.umask) if message.HasField("umask") else inheritance


def env_from(env: Mapping[str, str]) -> dict[str, str]:
    return {from_wire(key): from_wire(value) for key, value in env.items()}


def env_to(env: Mapping[str, str]) -> dict[str, str]:
    return {to_wire(key): to_wire(value) for key, value in env.items()}


def _steps_from(message: spec_pb2.JobSpec) -> tuple[Step, ...]:
    _check_exactly_one("spec", command=message.command, run=message.run, steps=message.steps)
    steps = [_step_from(f"steps[{index}].", step) for index, step in enumerate(message.steps)]
    steps = steps or [_step_from("", spec_pb2.Step(command=message.command, run=message.run))]
    checks.check_order(steps)
    if message.setup:
        checks.check_script("setup", from_wire(message.setup))
        steps.insert(0, Step(script=from_wire(message.setup), setup=True))
    return tuple(steps)


def _step_from(prefix: str, message: spec_pb2.Step) -> Step:
    if message.HasField("barrier"):
        return _barrier_from(prefix, message)
    _check_exactly_one(prefix[:-1], command=message.command, run=message.run, script_path=message.script_path)
    step = Step(
        command=tuple(map(from_wire, message.command)),
        script=from_wire(message.run),
        script_path=from_wire(message.script_path),
        interpreter=from_wire(message.interpreter),
        setup=message.setup,
        ignore_exit_status=message.ignore_exit_status,
        background=message.background,
        always_run=message.always_run,
        timeout=limit_from(f"{prefix}timeout", message.timeout),
        env=env_from(message.env),
    )
    checks.check_step(prefix, step)
    return step


def _barrier_from(prefix: str, message: spec_pb2.Step) -> Step:
    for field, _ in message.ListFields():
        if field.name not in ("barrier", "setup", "timeout"):
            raise Invalid(f"{prefix}{field.name}", "means nothing for a barrier, which runs nothing. Leave it out.")
    checks.check_label(f"{prefix}barrier.name", message.barrier.name)
    return Step(
        barrier=message.barrier.name, setup=message.setup, timeout=limit_from(f"{prefix}timeout", message.timeout)
    )


def _step_to(step: Step) -> spec_pb2.Step:
    return spec_pb2.Step(
        command=map(to_wire, step.command),
        run=to_wire(step.script),
        script_path=to_wire(step.script_path),
        interpreter=to_wire(step.interpreter),
        setup=step.setup,
        ignore_exit_status=step.ignore_exit_status,
        background=step.background,
        always_run=step.always_run,
        timeout=duration_to(step.timeout),
        env=env_to(step.env),
        barrier=None if step.barrier is None else spec_pb2.Barrier(name=step.barrier),
    )


def _check_exactly_one(field: str, **choices: object) -> None:
    given = [name for name, value in choices.items() if value]
    if not given:
        raise Invalid(field, f"there is nothing to run. Give one of {', '.join(choices)}.")
    if len(given) > 1:
        raise Invalid(field, f"has both {given[0]} and {given[1]}. Give only one.")
