"""When a schedule fires, and what it does about overlaps and missed times. Times are whole seconds since 1970."""

import math
from collections.abc import Iterator, Sequence
from enum import StrEnum, auto
from functools import lru_cache
from itertools import count, takewhile

from msgspec import Struct

from batchctl import cron


class Overlap(StrEnum):
    """What a fire does while the job of an earlier one has not ended."""

    SKIP = auto()
    QUEUE = auto()
    REPLACE = auto()
    ALLOW = auto()


class CatchUp(StrEnum):
    """Which of the fires that the server has missed still get a job."""

    NONE = auto()
    LAST = auto()
    ALL = auto()


class Timing(Struct, frozen=True, omit_defaults=True):
    """Either a cron expression or an interval."""

    cron: str = ""
    tz: str = ""  # a time zone; empty is UTC
    every: int = 0
    origin: int = 0  # Intervals count from here.

    def times_after(self, time: float) -> Iterator[int]:
        if self.cron:
            return cron.times_after(self.cron, self.tz, time)
        return count(self.origin + (math.floor(time - self.origin) // self.every + 1) * self.every, self.every)

    def next_after(self, time: float) -> int | None:
        return next(self.times_after(time), None)

    def times_between(self, first: int, last: int, least: int) -> Sequence[int]:
        """The fires from `first` to `last`. The earliest may be left out, as long as `least` of them remain."""
        return _latest_times(self, first, last, least) if self.cron else range(first, last + 1, self.every)


@lru_cache(maxsize=64)  # After an outage, many schedules ask the same.
def _latest_times(timing: Timing, first: int, last: int, least: int) -> Sequence[int]:
    """Looks back ever further, so that a clock which jumps by decades costs no more than one that jumps by a day."""
    span = 60 * least
    while True:
        start = max(first, last - span)
        times = tuple(takewhile(lambda time: time <= last, timing.times_after(start)))
        if start == first:
            return first, *times
        if len(times) >= least:
            return times
        span *= 2


class ScheduleRules(Struct, frozen=True):
    name: str
    timing: Timing
    overlap: Overlap = Overlap.SKIP
    catch_up: CatchUp = CatchUp.LAST
