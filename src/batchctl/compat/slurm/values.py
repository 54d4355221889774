"""Slurm's notations for ids, times, sizes and lists of hosts, in both directions."""

import itertools
import math
import os
import re
import signal
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from batchctl.errors import UserError
from batchctl.spec.indexes import IndexSet

CLUSTER, PARTITION, QOS = "batchctl", "main", "normal"
VERSION = "22.05.8"  # The tests compare our output with that of this version of Slurm.
LABEL = "slurm."
MIB = 1024**2
FAILED = "Batch job submission failed: "
NULL = "(null)"
NO_INDEX = 2**32 - 2  # what Slurm shows for the index of a job that is no array
_UNITS = "KMGT"
_MOST_HOSTS = 65_536
# An element's SLURM_JOB_ID is a leading 1 or 2, the job's id, and the index in as many digits as this table gives.
# Programs use it as a seed, so the short form fits 32 bits for the first 100,000 jobs.
_INDEX_DIGITS = {"1": 4, "2": 10}
_ID = re.compile(r"(\d{1,30})(?:_(?:(\d+)|\[([\d,:-]+)(?:%\d+)?\]|\*))?(?:\.(\d{1,9}|batch|extern))?", re.ASCII)
_SECONDS_IN = {"": 1, "second": 1, "minute": 60, "hour": 3600, "day": 86_400, "week": 604_800}
_RELATIVE_TIME = r"now(?:(?P<count>[-+]\d{1,9}) ?(?P<unit>second|minute|hour|day|week|)s?)?"
_DATE = r"(?P<word>today|tomorrow)|(?P<iso>\d{4}-\d\d?-\d\d?)|(?P<month>\d\d)[./]?(?P<day>\d\d)(?:[./]?(?P<year>\d\d))?"
_TIME_OF_DAY = r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d))? ?(?P<half>[ap]m)?"
_NAMED_HOURS = {"midnight": 0, "elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}


class SlurmError(UserError):
    """Printed as `PROGRAM: error: PROBLEM`, or as it is if `is_bare`. `field` is the option that it is about.

    `prefix` and `suffix` are what Slurm's commands print around the problem. An error in a job file leaves them out.
    """

    def __init__(
        self,
        problem: str,
        option: str = "",
        *,
        code: int = 1,
        is_bare: bool = False,
        prefix: str = "",
        suffix: str = "",
    ) -> None:
        super().__init__(problem, field=option)
        self.text = prefix + problem + suffix
        self.code = code
        self.is_bare = is_bare


def invalid(option: str) -> SlurmError:
    return SlurmError(f"Invalid --{option} specification", option, code=255)


def submission_failed(problem: str, option: str) -> SlurmError:
    return SlurmError(problem, option, prefix=FAILED)


def bare(message: str) -> SlurmError:
    return SlurmError(message, is_bare=True)


class JobId(NamedTuple):
    """As in `12`, `12_3`, `12_[4-9]` and `12.0`."""

    number: int
    indexes: IndexSet | None = None
    step: str = ""

    @classmethod
    def parse(cls, text: str, problem: str) -> "JobId":
        """`problem` is the whole message for any other text, which takes the place of its `{}`."""
        with suppress(ValueError):
            if match := _ID.fullmatch(text):
                indexes = match[2] or match[3]
                return cls(int(match[1]), IndexSet.parse(indexes) if indexes else None, match[4] or "")
        raise bare(problem.format(text))

    def as_element(self) -> "JobId | None":
        """The array and index that this number encodes, if it is an element's SLURM_JOB_ID."""
        text = str(self.number)
        digits = _INDEX_DIGITS.get(text[0], len(text))
        if self.indexes or len(text) < 6 + digits or int(text[-digits:]) >= 2**31 - 1:
            return None
        return JobId(int(text[1:-digits]), IndexSet.parse(str(int(text[-digits:]))), self.step)


def element_id_pattern(indexes: IndexSet) -> str:
    form = _form_for(indexes)
    return f"{form}${{BATCH_JOB_ID:05d}}${{BATCH_TASK_INDEX:0{_INDEX_DIGITS[form]}d}}"


def element_id(job_id: int, index: int, indexes: IndexSet) -> int:
    form = _form_for(indexes)
    return int(f"{form}{job_id:05d}{index:0{_INDEX_DIGITS[form]}d}")


def _form_for(indexes: IndexSet) -> str:
    return "1" if indexes.stop <= 10 ** _INDEX_DIGITS["1"] else "2"


def split_list(text: str) -> list[str]:
    """At the commas and spaces outside brackets."""
    return re.findall(r"(?:[^\s,\[]|\[[^\[\]]*\]?)+", text)


def count(text: str, option: str, least: int = 1) -> int:
    if not re.fullmatch(r"[-+]?\d{1,9}", text, re.ASCII) or int(text) < least:
        raise SlurmError(f'Invalid numeric value "{text}" for --{option}.', option)
    return int(text)


def time_limit(text: str) -> int:
    """In seconds, rounded up to whole minutes. 0 is none."""
    if text.upper() in ("UNLIMITED", "INFINITE", "-1"):
        return 0
    if not (match := re.fullmatch(r"(?:(\d{1,6})-)?(\d{1,8}(?::\d{1,8}){0,2})", text, re.ASCII)):
        raise invalid("time")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    seconds = int(match[1] or 0) * 86_400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return 60 * math.ceil(seconds / 60)


def mebibytes(text: str, option: str) -> int:
    if not (match := re.fullmatch(r"(\d{1,12})(?:([KMGT])B?)?", text.upper(), re.ASCII)):
        raise invalid(option)
    kibibytes = int(match[1]) << 10 * _UNITS.index(match[2] or "M")
    return (kibibytes + 1023) // 1024


def signal_name(text: str) -> str:
    """Raises ValueError."""
    name = signal.Signals(int(text)).name if text.isdecimal() else "SIG" + text.upper().removeprefix("SIG")
    if name not in signal.Signals.__members__:
        raise ValueError(text)
    return name.removeprefix("SIG")


def moment(text: str, *, is_past: bool = False) -> float:
    """A time of day with no date is its next occurrence, or today's if `is_past`. Raises ValueError."""
    now, text = time.time(), text.lower()
    if match := re.fullmatch(_RELATIVE_TIME, text):
        return now + int(match["count"] or 0) * _SECONDS_IN[match["unit"] or ""]
    text = re.sub("|".join(_NAMED_HOURS), lambda name: f"{_NAMED_HOURS[name[0]]}:00", text)
    match = re.fullmatch(rf"(?:(?P<date>{_DATE})[-t ]?)??(?:{_TIME_OF_DAY})?", text)
    if not (text and match):
        raise ValueError(text)
    year, month, day = time.localtime(now)[:3]
    if match["iso"]:
        year, month, day = map(int, match["iso"].split("-"))
    elif match["month"]:
        month, day = int(match["month"]), int(match["day"])
        year = 2000 + int(match["year"]) if match["year"] else year
    hour, minute, second = (int(part or 0) for part in match.group("hour", "minute", "second"))
    if match["half"]:
        hour = hour % 12 + (12 if match["half"] == "pm" else 0)
    time.strptime(f"{year} {month} {day} {hour} {minute} {second}", "%Y %m %d %H %M %S")  # mktime takes any number.
    today, tomorrow = (time.mktime((year, month, day + later, hour, minute, second, 0, 0, -1)) for later in (0, 1))
    has_passed = not match["date"] and not is_past and today < now
    return tomorrow if match["word"] == "tomorrow" or has_passed else today


def show_time(seconds: float | None, otherwise: str = "Unknown") -> str:
    if "%" not in (form := os.environ.get("SLURM_TIME_FORMAT", "")):
        form = "%Y-%m-%dT%H:%M:%S"
    return time.strftime(form, time.localtime(seconds)) if seconds else otherwise


def show_duration(seconds: float, *, is_short: bool = False) -> str:
    """`[D-]HH:MM:SS`. The short form is squeue's, as in `1:05`."""
    minutes, second = divmod(max(int(seconds), 0), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days or not is_short:
        clock = f"{hour:02}:{minute:02}:{second:02}"
        return f"{days}-{clock}" if days else clock
    return f"{hour}:{minute:02}:{second:02}" if hour else f"{minute}:{second:02}"


def show_memory(amount: int, *, converts: bool = True) -> str:
    """Formats mebibytes in the largest unit that divides them."""
    unit = 1
    while converts and amount and amount % 1024 == 0 and unit < len(_UNITS) - 1:
        amount, unit = amount // 1024, unit + 1
    return f"{amount}{_UNITS[unit]}" if amount else "0"


def show_ranges(numbers: Iterable[int], width: int = 0) -> str:
    """As in `1,3,20-22`."""
    runs = ([n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]:0{width}}-{run[-1]:0{width}}" if len(run) > 1 else f"{run[0]:0{width}}" for run in runs)


def _step_of(indexes: Sequence[int]) -> int:
    """The distance between neighbours if it is the same for at least three, or else 1."""
    steps = {later - earlier for earlier, later in itertools.pairwise(indexes)}
    return steps.pop() if len(steps) == 1 and len(indexes) > 2 else 1


def show_indexes(indexes: Sequence[int]) -> str:
    return f"{indexes[0]}-{indexes[-1]}:{step}" if (step := _step_of(indexes)) > 1 else show_ranges(indexes)


def show_counts(counts: Iterable[int]) -> str:
    """One for each node, as in `2(x3),1`."""
    runs = ((value, len(list(run))) for value, run in itertools.groupby(counts))
    return ",".join(f"{value}(x{times})" if times > 1 else str(value) for value, times in runs)


def hosts(text: str) -> list[str]:
    """Expands `n[01-03,7],other`."""
    found: list[str] = []
    for part in split_list(text):
        pieces = [
            list(itertools.islice(_numbered(piece), _MOST_HOSTS + 1)) if position % 2 else [piece]
            for position, piece in enumerate(re.split(r"\[(\d{1,9}(?:[-,]\d{1,9})*)\]", part))
        ]
        if not all(pieces) or re.search(r"[\[\]]", "".join(piece[0] for piece in pieces)):
            raise SlurmError(f"Invalid hostlist: {text}")
        if len(found) + math.prod(map(len, pieces)) > _MOST_HOSTS:
            raise SlurmError(f"Invalid hostlist: it has more than {_MOST_HOSTS:,} hosts")
        found += map("".join, itertools.product(*pieces))
    return found


def _numbered(ranges: str) -> Iterable[str]:
    for first, *rest in (part.split("-") for part in ranges.split(",")):
        yield from (str(n).zfill(len(first)) for n in range(int(first), int((rest or [first])[-1]) + 1))


def show_hosts(names: Iterable[str]) -> str:
    def stem(name: str) -> tuple[str, int]:
        """What precedes its number, and the number's width if it is padded. The width is -1 without a number."""
        prefix = name.rstrip("0123456789")
        if not (digits := name.removeprefix(prefix)):
            return prefix, -1
        return prefix, len(digits) if digits.startswith("0") else 0

    parts = []
    for (prefix, width), group in itertools.groupby(names, stem):
        if len(same := list(group)) == 1 or width < 0:
            parts += same
        else:
            parts.append(f"{prefix}[{show_ranges((int(name[len(prefix) :]) for name in same), width)}]")
    return ",".join(parts)


def escaped(text: str) -> str:
    """Escapes text for use in a native pattern, where `$` starts a variable."""
    return text.replace("$", "$$")


def file_pattern(text: str, letters: Mapping[str, str]) -> str:
    """Turns a name such as `%x-%4a.out` into a native pattern. `letters` has a pattern for each letter."""
    if text.lower() == "none":
        return os.devnull
    if "\\" in text:  # It turns the letters off.
        return escaped(text.replace("\\", ""))

    def fill(match: re.Match[str]) -> str:
        width, value = min(int(match[1] or 0), 10), {"%": "%", **letters}.get(match[2], match[0])
        if width and re.fullmatch(r"\$\{BATCH_(JOB_ID|TASK_INDEX)\}", value):
            return f"{value[:-1]}:0{width}d}}"
        return value.zfill(width) if value.isdecimal() else value

    return re.sub(r"%(\d{0,4})([A-Za-z%])", fill, escaped(text))
