"""Converts a job's steps, containers and volumes. `spec.step_checks` checks them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from google.protobuf.message import Message
from msgspec import Struct
from msgspec.structs import asdict, replace

from batchctl.errors import Invalid
from batchctl.spec import checks, limits, step_checks
from batchctl.spec.spec import Container, Step, Volume
from batchctl.spec.wire.values import duration_to, env_from, env_to, timeout_from
from batchctl.v1 import spec_pb2
from batchctl.wire_text import from_wire, to_wire


def steps_from(message: spec_pb2.JobSpec) -> tuple[Step, ...]:
    """The steps of a job. The short forms `command`, `run`, `setup` and `image` become steps too."""
    image = from_wire(message.image)
    if image:
        step_checks.check_image("image", image)
    _check_one_of("spec", may_be_none=bool(image), command=message.command, run=message.run, steps=message.steps)
    if message.arguments and not message.run:
        raise Invalid("arguments", "are those of the script `run`. Give that, or leave them out.", mentions=["run"])
    checks.check_count("command", message.command, limits.ARGUMENTS)
    steps = [_step_from(f"steps[{index}].", step, image) for index, step in enumerate(message.steps)]
    if not steps:
        only = spec_pb2.Step(command=message.command, run=message.run, arguments=message.arguments)
        steps.append(_step_from("", only, image))
    step_checks.check_order(steps)
    if message.setup:
        checks.check_script("setup", from_wire(message.setup))
        steps.insert(0, _step_from("", spec_pb2.Step(run=message.setup, setup=True), image))
    return tuple(steps)


def _step_from(prefix: str, message: spec_pb2.Step, image_of_job: str) -> Step:
    """`prefix` is where the request holds the step: `steps[2].`, or nothing."""
    fields = _fields_from(prefix, message)
    if "timeout" in fields:
        fields["timeout"] = timeout_from(f"{prefix}timeout", message.timeout)
    if "barrier" in fields:
        if others := fields.keys() - {"barrier", "setup", "timeout"}:
            raise Invalid(f"{prefix}{min(others)}", "means nothing for a barrier, which runs nothing. Leave it out.")
        checks.check_label(f"{prefix}barrier.name", message.barrier.name)
        return Step(barrier=message.barrier.name, setup=message.setup, timeout=fields.get("timeout"))
    if "container" in fields:
        fields["container"] = Container(**_fields_from(f"{prefix}container.", message.container, "image"))
        runs_a_script = bool(message.run or message.script_path)
        step_checks.check_container(
            f"{prefix}container", fields["container"], runs_a_script=runs_a_script, in_background=message.background
        )
    elif image_of_job:
        fields["container"] = Container.from_image(image_of_job)
    _check_one_of(
        prefix[:-1],
        may_be_none="container" in fields,
        command=message.command,
        run=message.run,
        script_path=message.script_path,
    )
    step = Step(script=fields.pop("run", ""), **fields)
    step_checks.check_step(prefix, step)
    return step


def steps_to(steps: Sequence[Step]) -> dict[str, Any]:
    """The fields of a message, with the short forms `image`, `setup`, `command` and `run` where they apply."""
    fields: dict[str, Any] = {}
    if (
        steps
        and (first := steps[0].container)
        and {one.container for one in steps} == {Container.from_image(first.image)}
    ):
        fields["image"] = to_wire(first.image)
        steps = [replace(step, container=None) for step in steps]
    if len(steps) > 1 and steps[0].script and steps[0] == Step(script=steps[0].script, setup=True):
        fields["setup"] = to_wire(steps[0].script)
        steps = steps[1:]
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


def volumes_from(messages: Sequence[spec_pb2.Volume]) -> tuple[Volume, ...]:
    checks.check_count("volumes", messages, limits.VOLUMES)
    volumes = tuple(Volume(**_fields_from("", one, "source", "mount_path")) for one in messages)
    step_checks.check_volumes(volumes)
    return volumes


def volumes_to(volumes: Iterable[Volume]) -> list[spec_pb2.Volume]:
    return [spec_pb2.Volume(**_fields_to(volume)) for volume in volumes]


def _fields_from(prefix: str, message: Message, *required: str) -> dict[str, Any]:
    """The arguments for our class with the same field names: those that are set, or `required`."""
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


def _check_one_of(field: str, *, may_be_none: bool, **choices: object) -> None:
    given = [name for name, value in choices.items() if value]
    if not given and not may_be_none:
        raise Invalid(field, f"there is nothing to run. Give one of {', '.join(choices)}.")
    if len(given) > 1:
        raise Invalid(field, f"has both {given[0]} and {given[1]}. Give only one.")
