"""Job specs, between the wire and `core`."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from batchctl.api.containers import container_from, container_to, volume_to, volumes_from
from batchctl.api.policies import policy_from, policy_to
from batchctl.api.times import duration_to, limit_from, seconds_from
from batchctl.core import checks, container_checks
from batchctl.core.containers import Container
from batchctl.core.errors import Invalid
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
    has_setup = steps[0].setup or any(step.container for step in steps)  # A pull counts as one.
    return JobSpec(
        name=message.name or defaults.name,
        labels=dict(message.labels),
        steps=steps,
        env=env_from(message.env),
        secrets=env_from(message.secrets),
        secret_refs=_secret_refs_from("", message.secret_refs, {**message.env, **message.secrets}),
        volumes=volumes_from(message.volumes),
        workdir=from_wire(message.workdir),
        grace=seconds_from("grace", message.grace) if message.HasField("grace") else defaults.grace,
        timeout=limit_from("timeout", message.timeout),
        input_root=from_wire(message.input_root),
        output_dir=from_wire(message.output_dir),
        policy=replace(policy_from(message, defaults.policy.shape), has_setup=has_setup),
    )


def beyond_this_server(message: spec_pb2.JobSpec) -> Iterator[Invalid]:
    """A refusal for each thing that a spec can ask for and this server cannot do."""
    if message.gang:
        yield Invalid("gang", "this server cannot run tasks as a gang. Run the work as one task, or as separate ones.")
    for index, step in enumerate(message.steps):
        if step.HasField("barrier"):
            problem = "this server cannot hold tasks at a barrier. Split the job there, and run one after the other."
            yield Invalid(f"steps[{index}].barrier", problem)


def spec_to(spec: JobSpec) -> spec_pb2.JobSpec:
    message = spec_pb2.JobSpec(
        name=spec.name,
        labels=spec.labels,
        env=env_to(spec.env),
        secrets=dict.fromkeys(map(to_wire, spec.secrets), ""),
        secret_refs=env_to(spec.secret_refs),
        volumes=map(volume_to, spec.volumes),
        workdir=to_wire(spec.workdir),
        grace=duration_to(spec.grace),
        timeout=duration_to(spec.timeout),
        input_root=to_wire(spec.input_root),
        output_dir=to_wire(spec.output_dir),
        lists_omitted=bool(spec.inputs or spec.task_env),
    )
    message.MergeFrom(policy_to(spec.policy))
    steps = spec.steps
    if (
        steps
        and (first := steps[0].container)
        and {step.container for step in steps} == {Container.of_job(first.image)}
    ):
        message.image, steps = to_wire(first.image), tuple(replace(step, container=None) for step in steps)
    if len(steps) > 1 and steps[0].script and steps[0] == Step(script=steps[0].script, setup=True):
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
    image = message.image
    if image:
        container_checks.check_image("image", from_wire(image))
    _check_one_of("spec", bool(image), command=message.command, run=message.run, steps=message.steps)
    steps = [_step_from(f"steps[{index}].", step, image) for index, step in enumerate(message.steps)]
    steps = steps or [_step_from("", spec_pb2.Step(command=message.command, run=message.run), image)]
    checks.check_order(steps)
    if message.setup:
        checks.check_script("setup", from_wire(message.setup))
        steps.insert(0, _step_from("", spec_pb2.Step(run=message.setup, setup=True), image))
    return tuple(steps)


def _step_from(prefix: str, message: spec_pb2.Step, image: str) -> Step:
    container = container_from(prefix, message, image)
    _check_one_of(
        prefix[:-1], bool(container), command=message.command, run=message.run, script_path=message.script_path
    )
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
        secret_refs=_secret_refs_from(prefix, message.secret_refs, message.env),
        container=container,
    )
    checks.check_step(prefix, step)
    return step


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
        secret_refs=env_to(step.secret_refs),
        container=container_to(step.container) if step.container else None,
    )


def _secret_refs_from(prefix: str, references: Mapping[str, str], env: Mapping[str, str]) -> dict[str, str]:
    container_checks.check_secret_refs(f"{prefix}secret_refs", references, env)
    return env_from(references)


def _check_one_of(field: str, may_be_none: bool, **choices: object) -> None:
    given = [name for name, value in choices.items() if value]
    if not given and not may_be_none:
        raise Invalid(field, f"there is nothing to run. Give one of {', '.join(choices)}.")
    if len(given) > 1:
        raise Invalid(field, f"has both {given[0]} and {given[1]}. Give only one.")
