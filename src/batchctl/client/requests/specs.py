"""Turns options into the fields of a JobSpec, or of another message that has some of them."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from batchctl.client import values
from batchctl.client.errors import InvalidRequest
from batchctl.client.requests import sweeps
from batchctl.errors import quoted
from batchctl.spec.fields import Kind
from batchctl.spec.options import FIELDS, After, Text
from batchctl.v1.spec_pb2 import Condition, Dependency, Step


def apply(message: Message, options: Mapping[str, Any]) -> None:
    """Sets the message's fields from the options, except `inputs` and `task_env`. A map is merged, not replaced."""
    for name, value in options.items():
        if value is None:
            continue
        with values.converting(name):
            fields = _fields_for(message, name, value)
            part = type(message)(**fields)
        for replaced in fields.keys() - _MERGED:
            message.ClearField(replaced)
        message.MergeFrom(part)


def _fields_for(message: Message, name: str, value: Any) -> dict[str, Any]:
    """The fields of the message that one option sets. Empty if the message has none for it."""
    if name == "command":
        return {"run": values.text(value)} if isinstance(value, str) else {name: arguments(value)}
    if name == "each_row" and not isinstance(value, str | os.PathLike):
        return {}
    if name == "array":
        indexes = values.indexes(value)
        gaps = str(indexes) if indexes.has_gaps else ""
        return {"first_task_index": indexes.start, "task_count": len(indexes), "task_indexes": gaps}
    outer, _, inner = FIELDS[name].proto.partition(".")
    if outer not in message.DESCRIPTOR.fields_by_name or FIELDS[name].kind is Kind.OTHER:
        return {}
    if FIELDS[name].kind is Kind.CHOICE:
        return {name: values.member(message.DESCRIPTOR.fields_by_name[name].enum_type, value)}
    converted = _BY_KIND.get(FIELDS[name].kind, _as_it_is)(value)
    return {outer: {inner: converted} if inner else converted}


def dependency(after: After) -> Dependency:
    if isinstance(after, Dependency):
        return after
    job, condition = with_condition(after)
    job_id = getattr(job, "id", job)
    if not isinstance(job_id, int):
        raise InvalidRequest(f"{quoted(job)} is neither a job's id nor its handle.")
    delay = None
    if isinstance(condition, str) and "+" in condition:
        condition, _, delay = condition.partition("+")
    member = values.member(Condition.DESCRIPTOR, condition)
    return Dependency(job_id=job_id, condition=member, delay=values.duration(delay))


def with_condition(after: Any) -> tuple[Any, str]:
    """The job and the condition of one entry of `after`."""
    job, condition = after if isinstance(after, tuple) else (after, "succeeded")
    return job, condition


def dependency_list(after: Any) -> list[Any]:
    """The option `after` as a list. It may be given as one dependency, or as several."""
    is_pair = isinstance(after, tuple) and len(after) == 2 and isinstance(after[1], str)
    is_one = is_pair or isinstance(after, int | str | Dependency) or hasattr(after, "id")
    return [after] if is_one else list(after)


def arguments(command: Sequence[Text]) -> list[str]:
    if isinstance(command, str | bytes):
        raise InvalidRequest("a command is a list of arguments. Give a shell line as `run`.")
    return list(map(values.text, command))


def _step(step: Step | Mapping[str, Any]) -> Step:
    if isinstance(step, Step):
        return step
    if not isinstance(step, Mapping):
        raise InvalidRequest(f"{quoted(step)} is not a step. Give a mapping such as {{'run': 'make'}}.")
    return Step(**{name: _STEP_FIELDS.get(name, _as_it_is)(value) for name, value in step.items()})


def _secrets(secrets: Sequence[str] | Mapping[str, str]) -> dict[str, str]:
    if isinstance(secrets, Mapping):
        return values.texts(secrets)
    names = [secrets] if isinstance(secrets, str) else secrets
    for name in names:
        if "=" in name:  # What follows is a secret, so it is not echoed.
            raise InvalidRequest("give only the name of a variable, and export its value first.")
        if name not in os.environ:
            # Nor is what cannot be a name: the shell has probably put the value in its place.
            shown = name if re.fullmatch(r"[A-Za-z_]\w{0,63}", name) else "that"
            raise InvalidRequest(f"{shown} is not set in this environment. Export it first, and give only its name.")
    return values.texts({name: os.environ[name] for name in names})


def _texts(given: Any) -> list[str]:
    return list(map(values.text, [given] if isinstance(given, str | bytes | os.PathLike) else given))


def _timestamp(value: Any) -> Timestamp:
    stamp = Timestamp()
    stamp.FromDatetime(values.moment(value))
    return stamp


def _as_it_is(value: Any) -> Any:
    return value


_STEP_FIELDS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("run", "script_path", "interpreter"), values.text),
    "command": arguments,
    "timeout": values.duration,
    "env": values.texts,
}
_BY_KIND: dict[Kind, Callable[[Any], Any]] = {
    **dict.fromkeys((Kind.LABEL, Kind.PATH, Kind.TEXT), values.text),
    **dict.fromkeys((Kind.LABELS, Kind.VARIABLES), values.texts),
    **dict.fromkeys((Kind.DURATION, Kind.TIMEOUT), values.duration),
    Kind.TIME: _timestamp,
    Kind.TEXTS: _texts,
    Kind.GRID: sweeps.grid_parameters,
    Kind.SECRETS: _secrets,
    Kind.SIZE: values.size,
    Kind.DEPENDENCIES: lambda after: list(map(dependency, dependency_list(after))),
    Kind.STEPS: lambda steps: list(map(_step, steps)),
}
_MERGED = {"resources", *(name for name in FIELDS if FIELDS[name].kind in (Kind.LABELS, Kind.VARIABLES, Kind.SECRETS))}
