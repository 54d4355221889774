"""The names and values of a sweep's parameters, as people type them. The client loads this, so it needs no msgspec."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from batchctl.errors import Invalid, quoted
from batchctl.spec import limits

NAME = re.compile(rf"[A-Za-z_]\w{{0,{limits.NAME_LENGTH - 1}}}", re.ASCII)
# Other names that start with BATCH_, such as BATCH_SIZE, are the user's.
_OURS = re.compile(
    r"BATCHCTL_\w*|BATCH_SERVICE\w*|BATCH_POOL(_FD|_WORKER)?|BATCH_TASK_(INDEX|COUNT|RETRY_ATTEMPT)"
    r"|BATCH_(INPUT|OUTPUT|RESULT|REPLICA|HOST|PORT|HOSTS_FILE|SCHEDULED_TIME|(ENDED_JOB|JOB|MODEL|BUILD)_ID)"
    r"|BATCH_(NODES?|CPUS|GPUS|RESTART_COUNT)"
    r"|(CUDA|NVIDIA|HIP|ROCR)_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|GPU_DEVICE_ORDINAL|PWD"
)
_SET_BY_BASH = re.compile(
    r"_|IFS|S?RANDOM|(EPOCH)?SECONDS|EPOCHREALTIME|LINENO|PPID|SHLVL|SHELLOPTS|OPT(IND|ERR)|PS[12]|OLDPWD"
    r"|BASH(PID|OPTS|_\w+)?"
)
_RANGE = re.compile(r"(-?\d{1,18})\.\.(-?\d{1,18})(?:\.\.-?(\d{1,18}))?", re.ASCII)
_MEANT_AS_RANGE = re.compile(r"-?\.?\d[\d.e-]*\.\.[\d.e-]*", re.ASCII)
_SEPARATOR = re.compile(r"(?<!\\),")


class Range(NamedTuple):
    numbers: range
    width: int  # to which each is padded with zeros

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parses a range as bash reads `{1..5}`, `{0..100..10}`, `{5..1}` and `{001..100}`."""
        if not (match := _RANGE.fullmatch(text)) or not (step := int(match[3] or 1)):
            forms = "Write whole numbers, as in 1..5 or 0..100..10, or list the values with commas."
            raise Invalid("grid", f"{quoted(text)} is not a range. {forms}")
        first, last = int(match[1]), int(match[2])
        is_padded = any(re.match(r"-?0\d", end) for end in (match[1], match[2]))
        numbers = range(first, last + 1, step) if first <= last else range(first, last - 1, -step)
        return cls(numbers, max(len(match[1]), len(match[2])) if is_padded else 0)


def check_name(field: str, name: str) -> None:
    if not NAME.fullmatch(name):
        rule = f"Use up to {limits.NAME_LENGTH} letters, digits and '_', and no digit first."
        raise Invalid(field, f"{quoted(name)} cannot name a parameter, as it is not a variable name. {rule}")
    if name == "PATH":
        raise Invalid(field, "'PATH' cannot name a parameter, as tasks find their programs by it. Call it 'path'.")
    for setter, names in (("batchctl", _OURS), ("bash", _SET_BY_BASH)):
        if names.fullmatch(name):
            raise Invalid(field, f"{quoted(name)} cannot name a parameter, as {setter} sets that variable. Rename it.")


def parse(name: str, text: str) -> dict[str, Any]:
    """Returns the fields of a message Parameter.

    `text` has values or ranges with commas between them. In a value, a comma follows a backslash.
    """
    if not text:
        raise Invalid("grid", f"{quoted(name)} has no value, as from a variable that is not set. Give at least one.")
    items, values = _SEPARATOR.split(text), list[str]()
    for item in items:
        if not _MEANT_AS_RANGE.fullmatch(item):
            values.append(item.replace("\\,", ","))
            continue
        numbers, width = Range.parse(item)
        if len(items) == 1:
            return {"name": name, "range": item}
        if len(values) + len(numbers) > limits.GRID_VALUES:
            problem = f"{quoted(name)} lists more than {limits.GRID_VALUES:,} values, the limit."
            raise Invalid("grid", f"{problem} A range that stands alone has no such limit.")
        values += (str(number).zfill(width) for number in numbers)
    return {"name": name, "values": values}


def repeated(texts: Iterable[str]) -> str | None:
    """The first text that occurs more than once."""
    return next((text for text, count in Counter(texts).items() if count > 1), None)
