"""Reads durations, sizes, times and the like, as people type them and as programs hold them."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, time, timedelta
from signal import Signals
from time import monotonic
from typing import Any, TypeVar

from google.protobuf.descriptor import EnumDescriptor
from google.protobuf.duration_pb2 import Duration as DurationMessage

from batchctl import units
from batchctl.client.errors import InvalidRequest
from batchctl.errors import Invalid, quoted, with_field
from batchctl.inputs import too_many_tasks
from batchctl.spec.fields import short_names
from batchctl.spec.indexes import IndexSet
from batchctl.spec.limits import MOST_TASKS
from batchctl.spec.options import Duration, Size, Text
from batchctl.v1.job_pb2 import TaskState
from batchctl.wire_text import to_wire

_Amount = TypeVar("_Amount", int, float)

_TIME_OF_DAY = re.compile(r"(\d\d?):(\d\d)(?::(\d\d))?", re.ASCII)


@contextmanager
def converting(name: str) -> Iterator[None]:
    """Turns any error in converting a value into an InvalidRequest about the field `name`."""
    try:
        yield
    except InvalidRequest as error:
        raise with_field(error, f"{name}.{error.field}" if error.field else name) from None
    except Invalid as error:
        raise InvalidRequest(error.problem, field=name, mentions=error.mentions) from None
    except (TypeError, ValueError, OverflowError) as error:  # Protobuf's own checks of types and ranges.
        raise InvalidRequest(f"cannot be used as it is given: {error}", field=name) from None


def seconds(value: Duration) -> float:
    if isinstance(value, str):
        return _parsed(units.parse_duration, value)
    amount = value.total_seconds() if isinstance(value, timedelta) else float(value)
    if not 0 <= amount <= units.LONGEST_DURATION:
        raise InvalidRequest(f"{quoted(value)} is not from zero to ten years, which is the limit.")
    return amount


def duration(value: Duration | None) -> DurationMessage | None:
    if value is None:
        return None
    message = DurationMessage()
    message.FromMicroseconds(round(seconds(value) * 1e6))
    return message


def deadline(timeout: Duration | None) -> float | None:
    """When a wait that starts now times out, on the monotonic clock."""
    with converting("timeout"):
        return None if timeout is None else monotonic() + seconds(timeout)


def size(value: Size) -> int:
    return _parsed(units.parse_size, value)


def _parsed(parse: Callable[[str], _Amount], value: object) -> _Amount:
    try:
        return parse(str(value))
    except ValueError as error:
        raise InvalidRequest(f"{quoted(value)} {error}") from None


def moment(value: datetime | Duration) -> datetime:
    """A time to come. A duration counts from now, 23:30 is the next such time, and a time with no zone is local."""
    if isinstance(value, datetime):
        return _instant(value)
    now = datetime.now(UTC)
    if not isinstance(value, str):
        return now + timedelta(seconds=seconds(value))
    with suppress(InvalidRequest):
        return moment(seconds(value))
    with suppress(ValueError, OverflowError):
        if match := _TIME_OF_DAY.fullmatch(value.strip()):
            today = datetime.combine(now.astimezone(), time(int(match[1]), int(match[2]), int(match[3] or 0)))
            # When the clock is put back, a time comes twice in one day.
            candidates = (today, today.replace(fold=1), today + timedelta(days=1))
            return min(instant for instant in map(_instant, candidates) if instant > now)
        return _instant(datetime.fromisoformat(value.strip()))
    raise InvalidRequest(f"{quoted(value)} is not a time. Write it as 2h (from now), 23:30 or 2030-01-31T23:30.")


def past_moment(value: datetime | Duration) -> datetime:
    """A time in the past. A duration counts back from now, and a time with no zone is local."""
    if isinstance(value, datetime):
        return _instant(value)
    if not isinstance(value, str):
        return datetime.now(UTC) - timedelta(seconds=seconds(value))
    with suppress(InvalidRequest):
        return past_moment(seconds(value))
    with suppress(ValueError, OverflowError):
        return _instant(datetime.fromisoformat(value.strip()))
    raise InvalidRequest(f"{quoted(value)} is not a time. Write it as 30d (ago), 2030-01-31 or 2030-01-31T23:30.")


def _instant(reading: datetime) -> datetime:
    """A time that the clock skips moves later by the length of the gap: 02:30 becomes 03:30.

    `timestamp` does that with a fold of 0. `astimezone` moves such a time earlier in some versions of Python.
    """
    return datetime.fromtimestamp(max(reading.timestamp(), reading.replace(fold=0).timestamp()), UTC)


def indexes(value: int | range | str) -> IndexSet:
    """N alone is 0 to N-1. Any other text is a list such as `0,6,16-32,100-200:4`, which includes both ends."""
    is_list = isinstance(value, str) and not re.fullmatch(r"\s*\d{1,18}\s*", value, re.ASCII)
    try:
        found = IndexSet.parse(str(value) if is_list else _as_list(value))
    except ValueError as error:
        raise InvalidRequest(str(error)) from None
    if len(found) > MOST_TASKS:
        raise InvalidRequest(too_many_tasks().problem)
    return found


def _as_list(value: int | range | str) -> str:
    """A count or a range, as `IndexSet.parse` takes it."""
    numbers = value if isinstance(value, range) else range(int(value) if isinstance(value, str) else value)
    if not numbers or numbers.step < 0:
        raise InvalidRequest(f"{quoted(value)} makes no task. Give a count from 1, or a rising range such as 1-100.")
    if numbers.stop - numbers.start > MOST_TASKS * numbers.step:
        raise InvalidRequest(too_many_tasks().problem)
    return f"{numbers.start}-{numbers[-1]}:{numbers.step}"


def members(enum: EnumDescriptor, given: str | int | Iterable[str | int]) -> list[Any]:
    """The values of an enum, from values or from short names in any case."""
    known = {name.lower(): [number] for number, name in short_names(enum).items()}
    if enum is TaskState.DESCRIPTOR:  # The word under which TaskCounts has these two.
        known["waiting"] = known["pending"] + known["assigned"]
    found = []
    for member in [given] if isinstance(given, str | int) else given:
        numbers = known.get(member.strip().lower()) if isinstance(member, str) else [member]
        if numbers is None or numbers not in known.values():
            raise InvalidRequest(f"{quoted(member)} is not one of {', '.join(known)}.")
        found += numbers
    return found


def member(enum: Any, given: str | int) -> Any:
    [found] = members(enum, [given])
    return found


def text(value: Text) -> str:
    """Text, a path or a number as the string of a message."""
    if isinstance(value, str | bytes | os.PathLike):
        return to_wire(os.fsdecode(value))
    if not hasattr(value, "__float__"):
        raise InvalidRequest(f"{quoted(value)} is not text, a path or a number.")
    return str(value)


def signal_name(signal: str | int) -> str:
    return text(signal.name if isinstance(signal, Signals) else str(signal))  # Numbers differ between systems.


def texts(mapping: Mapping[str, Text]) -> dict[str, str]:
    if not isinstance(mapping, Mapping):
        raise InvalidRequest("give a mapping from names to values.")
    return {text(key): text(value) for key, value in mapping.items()}
