"""Converts and checks single values, each by the `Kind` of its option. Our times and durations are seconds."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp
from msgspec import Struct

from batchctl import units
from batchctl.errors import Invalid, quoted
from batchctl.spec import checks, limits
from batchctl.spec.fields import Kind, short_names
from batchctl.spec.options import FIELDS
from batchctl.spec.spec import Condition, Dependency, Placement, Policy, SignalTarget
from batchctl.v1 import spec_pb2
from batchctl.wire_text import from_wire, to_wire

_Member = TypeVar("_Member", bound=Enum)
_END_OF_YEAR_9999 = 253_402_300_799


def options_from(message: Message) -> dict[str, Any]:
    """The options that the message sets, by name. Each is converted and checked by its kind."""
    return {
        field.name: CONVERSIONS[field.name].read(field.name, value)
        for field, value in message.ListFields()
        if field.name in CONVERSIONS
    }


def options_for(struct: type[Struct], options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the options that are fields of this class, as arguments for it."""
    return {name: options[name] for name in _option_names(struct).intersection(options)}


@cache
def _option_names(struct: type[Struct]) -> set[str]:
    names = CONVERSIONS.keys() & struct.__struct_fields__
    if struct is Policy:
        names.remove("retries")  # That field holds six options, of which one has the same name.
    return names


def options_to(options: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments for a message that sets these options, except those that are None."""
    return {name: CONVERSIONS[name].write(value) for name, value in options.items() if value is not None}


def seconds_from(field: str, duration: Duration) -> float:
    seconds = duration.seconds + duration.nanos / 1e9
    if not 0 <= seconds <= units.LONGEST_DURATION:
        raise Invalid(field, f"must be from zero to ten years, not {seconds:g} seconds.")
    return seconds


def timeout_from(field: str, duration: Duration) -> float | None:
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


def member_from(field: str, kind: type[_Member], enum: Any, given: int) -> _Member:
    """Our member for a value of the proto's `enum`, whose names end in ours: PLACEMENT_PACK is PACK."""
    if given not in (names := short_names(enum.DESCRIPTOR)):
        raise Invalid(field, f"{given} is not one of its values.")
    return kind[names[given]]


def member_to(enum: Any, member: Enum) -> Any:
    return next(number for number, name in short_names(enum.DESCRIPTOR).items() if name == member.name)


def condition_from(field: str, given: int) -> Condition:
    return member_from(field, Condition, spec_pb2.Condition, given or spec_pb2.CONDITION_SUCCEEDED)


def signal_target_from(field: str, given: int) -> SignalTarget:
    return member_from(field, SignalTarget, spec_pb2.SignalTarget, given or spec_pb2.SIGNAL_TARGET_ALL)


def dependency_to(dependency: Dependency) -> spec_pb2.Dependency:
    return spec_pb2.Dependency(
        job_id=dependency.job_id,
        condition=member_to(spec_pb2.Condition, dependency.condition),
        task_index=dependency.task_index,
        delay=duration_to(dependency.delay or None),
    )


def _count_from(name: str, count: int) -> int:
    checks.check_not_negative(name, count)
    checks.check_range(name, count, 0, FIELDS[name].maximum)
    return count


def _label_from(name: str, text: str) -> str:
    checks.check_label(name, text)
    return text


def _text_from(name: str, text: str) -> str:
    checks.check_no_nul(name, text)
    return from_wire(text)


def _path_from(name: str, text: str) -> str:
    path = from_wire(text)
    checks.check_text(name, path, limits.PATH_BYTES)
    return path


def _texts_from(name: str, texts: Sequence[str]) -> tuple[str, ...]:
    checks.check_count(name, texts, FIELDS[name].maximum)
    return tuple(map(from_wire, texts))


def _labels_from(name: str, labels: Mapping[str, str]) -> dict[str, str]:
    checks.check_count(name, labels, FIELDS[name].maximum)
    for key, value in labels.items():
        if not key:
            raise Invalid(name, "a label needs a key, as in team=vision.")
        checks.check_label(name, key)
        checks.check_label(f"{name}[{quoted(key)}]", value)
    return dict(labels)


def variables_from(field: str, message: Mapping[str, str]) -> dict[str, str]:
    checks.check_count(field, message, limits.ARGUMENTS)
    env = env_from(message)
    checks.check_env(field, env)
    return env


def _exit_codes_from(name: str, codes: Sequence[int]) -> tuple[int, ...]:
    checks.check_count(name, codes, FIELDS[name].maximum)
    for code in codes:
        if code not in limits.RESERVED_CODES:
            checks.check_range(name, code, 1, 255)
    return tuple(sorted(set(codes)))


def _dependencies_from(name: str, messages: Sequence[spec_pb2.Dependency]) -> tuple[Dependency, ...]:
    checks.check_count(name, messages, FIELDS[name].maximum)
    dependencies = (
        Dependency(
            one.job_id,
            condition_from(name, one.condition),
            one.task_index if one.HasField("task_index") else None,
            seconds_from(name, one.delay),
        )
        for one in messages
    )
    return tuple(
        dict.fromkeys(dependencies)
    )  # Without repeats, each of which the scheduler would compare with the others.


class _Conversion(NamedTuple):
    """How one kind of option is read from a message, and written to one."""

    read: Callable[[str, Any], Any]  # takes the option's name and its value, which it checks
    write: Callable[[Any], Any] = lambda value: value


def _choice(kind: type[Enum], enum: Any) -> _Conversion:
    return _Conversion(lambda name, given: member_from(name, kind, enum, given), partial(member_to, enum))


_BY_KIND = {
    Kind.SWITCH: _Conversion(lambda _, value: value),
    Kind.COUNT: _Conversion(_count_from),
    Kind.LIMIT: _Conversion(lambda name, count: _count_from(name, count) or None),
    Kind.DURATION: _Conversion(seconds_from, duration_to),
    Kind.TIMEOUT: _Conversion(timeout_from, duration_to),
    Kind.TIME: _Conversion(time_from, time_to),
    Kind.LABEL: _Conversion(_label_from),
    Kind.PATH: _Conversion(_path_from, to_wire),
    Kind.TEXT: _Conversion(_text_from, to_wire),
    Kind.TEXTS: _Conversion(_texts_from, partial(map, to_wire)),
    Kind.LABELS: _Conversion(_labels_from),
    Kind.VARIABLES: _Conversion(variables_from, env_to),
    Kind.SECRETS: _Conversion(variables_from, lambda secrets: dict.fromkeys(map(to_wire, secrets), "")),
    Kind.EXIT_CODES: _Conversion(_exit_codes_from),
    Kind.DEPENDENCIES: _Conversion(_dependencies_from, partial(map, dependency_to)),
}
CONVERSIONS = {name: _BY_KIND[field.kind] for name, field in FIELDS.items() if field.kind in _BY_KIND}
CONVERSIONS["placement"] = _choice(Placement, spec_pb2.Placement)
CONVERSIONS["warning_target"] = _choice(SignalTarget, spec_pb2.SignalTarget)
# What a new job, pool or service gets for the options that it leaves out.
DEFAULT_OPTIONS = {name: field.default for name, field in FIELDS.items() if field.default is not None}
