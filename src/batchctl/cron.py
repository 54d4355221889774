"""The times at which a cron expression fires in a time zone. It reads no clock.

`cronsim` finds the readings of the wall clock that match. This module turns each reading into one instant, since for a
wildcard in the minute or the hour the library would drop a skipped time and fire twice at a repeated one.
"""

import errno
import re
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from functools import cache

from batchctl.errors import Invalid, quoted

_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_FIELDS = 5
_FORM = "Give minute, hour, day of the month, month and day of the week, as in '30 2 * * MON-FRI', or e.g. @daily."
_UP_TO_SUNDAY = re.compile(r"(?<!SUN)(?<!0)-SUN\b", re.IGNORECASE)  # as in SAT-SUN, where Sunday is 7 and not 0
_YEAR_2000 = 946_684_800


def check(expression: str, zone: str) -> None:
    """Raises Invalid for a bad expression or zone, and for an expression that never fires."""
    if next(times_after(expression, zone, _YEAR_2000), None) is None:
        raise Invalid("cron", f"{quoted(expression)} matches no date. {_FORM}")


def times_after(expression: str, zone_name: str, after: float) -> Iterator[int]:
    """Yields the times at which it fires, in order and in seconds since 1970. Raises Invalid."""
    zone = _zone(zone_name)
    with suppress(OverflowError):  # Python's dates end with the year 9999.
        for reading in _readings_after(expression, _reading(after, zone)):
            time = _instant(reading, zone)
            if time > after:
                after = time
                yield time


def rfc3339(time: float, zone: str = "") -> str:
    """Formats a time to the second, by default in UTC."""
    text = datetime.fromtimestamp(time, _zone(zone)).isoformat(timespec="seconds")
    return text if zone else text.replace("+00:00", "Z")


def _readings_after(expression: str, start: datetime) -> Iterator[datetime]:
    from cronsim import CronSim, CronSimError  # Most servers and commands do without.

    text = _ALIASES.get(expression.strip().lower(), expression)
    if (fields := len(text.split())) != _FIELDS:  # Crons disagree on what a sixth field means.
        raise Invalid("cron", f"{quoted(expression)} must have {_FIELDS} fields, and has {fields}. {_FORM}")
    try:
        return CronSim(_UP_TO_SUNDAY.sub("-7", text), start)
    except CronSimError as error:
        cause = str(error).lower()
    except (AssertionError, TypeError, ValueError):  # The library raises these for forms such as 1#2/2.
        cause = "bad field"
    raise Invalid("cron", f"{quoted(expression)} has a {cause}. {_FORM}")


@cache
def _zone(name: str) -> tzinfo:
    from zoneinfo import ZoneInfo  # Slow to load.

    try:
        return ZoneInfo(name) if name else UTC
    except (KeyError, ValueError, OSError) as error:
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            raise
        problem = f"{quoted(name)} is not a time zone. Give a name such as Europe/Berlin or UTC."
        raise Invalid("tz", problem) from None


def _reading(time: float, zone: tzinfo) -> datetime:
    return datetime.fromtimestamp(time, zone).replace(tzinfo=None, fold=0)


def _instant(reading: datetime, zone: tzinfo) -> int:
    """The first instant at which the wall clock shows this or more."""
    first, second = (int(reading.replace(tzinfo=zone, fold=fold).timestamp()) for fold in (0, 1))
    if first <= second:
        return first
    gap = range(second, first + 1)  # Only a reading that the clock skips has the two in this order.
    return gap[bisect_left(gap, reading, key=lambda time: _reading(time, zone))]
