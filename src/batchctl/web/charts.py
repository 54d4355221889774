"""The arithmetic of charts. A position is a fraction of its width or height, so it fits any screen."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, count
from typing import Self

from batchctl import units
from batchctl.web import formatting

_MOST_STEPS = 5
_BINS = 40
_THINNEST = 0.008
_DAY = 86_400
_ROUND_DURATIONS = (
    *(0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800),
    *(3600, 7200, 10_800, 21_600, 43_200, *(_DAY * 2**power for power in range(20))),
)
_ORDERS_OF_DURATION = (0.0001, 0.001, 0.01, 0.1, 1, 10, 60, 600, 3600, 36_000, 4 * _DAY, 40 * _DAY, 4000 * _DAY)
_WIDE_SPREAD = 20
SPANS = {"10m": 600, "1h": 3600, "6h": 6 * 3600, "24h": _DAY, "7d": 7 * _DAY}


@dataclass(frozen=True)
class Axis:
    """Its ticks are evenly spaced, whatever their values."""

    ticks: Sequence[float]
    format: Callable[[float], str]
    is_logarithmic: bool = False

    @classmethod
    def of_time(cls, most: float) -> Self:
        step = next(step for step in _ROUND_DURATIONS if step * _MOST_STEPS >= most)
        return cls(_multiples(step, most), formatting.duration)

    @classmethod
    def of_durations(cls, ordered: Sequence[float], longest: float) -> Self:
        """Logarithmic if the longest would squeeze most of the others into one bar."""
        orders = _ORDERS_OF_DURATION
        if longest <= _WIDE_SPREAD * max(ordered[len(ordered) // 2], orders[0]):
            return cls.of_time(longest)
        ticks = orders[max(bisect_right(orders, ordered[0]) - 1, 0) : bisect_right(orders, longest) + 1]
        return cls(ticks, formatting.duration, is_logarithmic=True)

    @classmethod
    def of_hours(cls, most: float) -> Self:
        steps = (digit * 10.0**power for power in count(-4) for digit in (1, 2, 5))
        return cls(_multiples(next(step for step in steps if step * _MOST_STEPS >= most), most), "{:,g}".format)

    @classmethod
    def of_sizes(cls, most: float) -> Self:
        step = next(2**power for power in count() if 2**power * _MOST_STEPS >= most)
        return cls(_multiples(step, most), lambda size: units.size(round(size)))

    @property
    def labels(self) -> list[str]:
        return list(map(self.format, self.ticks))

    def place_of(self, value: float) -> float:
        value = min(max(value, self.ticks[0]), self.ticks[-1])
        step = min(bisect_right(self.ticks, value), len(self.ticks) - 1) - 1
        low, high = self.ticks[step : step + 2]
        within = math.log(value / low, high / low) if self.is_logarithmic else (value - low) / (high - low)
        return (step + within) / (len(self.ticks) - 1)

    def value_at(self, place: float) -> float:
        steps = place * (len(self.ticks) - 1)
        step = min(int(steps), len(self.ticks) - 2)
        low, high = self.ticks[step : step + 2]
        return low * math.pow(high / low, steps - step) if self.is_logarithmic else low + (high - low) * (steps - step)


@dataclass(frozen=True, slots=True)
class Bar:
    left: float
    width: float
    height: float
    title: str


@dataclass(frozen=True)
class Histogram:
    axis: Axis
    bars: list[Bar]
    median: float

    @classmethod
    def of(cls, ordered: Sequence[float], axis: Axis, outliers: Sequence[float]) -> Self:
        """`outliers` get a bar even if `ordered`, being a sample, has missed them."""
        edges = [axis.value_at(number / _BINS) for number in range(_BINS + 1)]
        below = [0, *(bisect_left(ordered, edge) for edge in edges[1:-1]), len(ordered)]
        bins = Counter({number: below[number + 1] - below[number] for number in range(_BINS)})
        bins |= Counter(bisect_right(edges[1:-1], value) for value in outliers)
        tallest, bars = max(bins.values()), []
        for number, amount in sorted(bins.items()):
            low, high = map(axis.format, edges[number : number + 2])
            title = f"{low} to {high}: {units.count(amount, 'attempt')}"
            bars.append(Bar(number / _BINS, 0.88 / _BINS, max(amount / tallest, 0.03), title))
        return cls(axis, bars, ordered[len(ordered) // 2])


@dataclass(frozen=True)
class Area:
    """An amount over time, in even steps from `since` until now."""

    since: float
    amounts: Sequence[float]
    whole: float

    @property
    def outline(self) -> str:
        """The points of a polygon, in a box that is one unit wide for each step and one unit high."""
        top = max(self.whole, *self.amounts)  # There may have been more nodes or workers than there are now.
        ys = (f"{1 - amount / top:.3f}" for amount in self.amounts)
        corners = (f"{step},{y} {step + 1},{y}" for step, y in enumerate(ys))
        return f"0,1 {' '.join(corners)} {len(self.amounts)},1"

    @property
    def mean_share(self) -> float:
        return sum(self.amounts) / len(self.amounts) / self.whole


@dataclass(frozen=True)
class Columns:
    """Hours in each of some equal periods. Those that were used are drawn in front of those that were granted."""

    axis: Axis
    granted: list[Bar]
    used: list[Bar]

    @classmethod
    def from_periods(cls, periods: Sequence[tuple[str, float, float]]) -> Self:
        """Each period has a name, the hours granted and the hours used."""
        axis, width = Axis.of_hours(max(max(hours) for _, *hours in periods)), 1 / len(periods)
        granted, used = [], []
        for number, (name, given, spent) in enumerate(periods):
            title = f"{name}: {units.hours(given)} hours granted, {units.hours(spent)} used"
            granted.append(Bar((number + 0.05) * width, 0.9 * width, axis.place_of(given), title))
            used.append(Bar((number + 0.25) * width, 0.5 * width, axis.place_of(spent), title))
        return cls(axis, granted, used)


def stacked(amounts: Mapping[str, int]) -> list[Bar]:
    """Side by side, filling the width. One failure in a million must still show, so none is very thin."""
    widths = [max(amount, _THINNEST * sum(amounts.values())) for amount in amounts.values()]
    lefts, whole = accumulate(widths, initial=0.0), sum(widths)
    return [
        Bar(left / whole, width / whole, 1, name) for name, left, width in zip(amounts, lefts, widths, strict=False)
    ]


def _multiples(step: float, most: float) -> list[float]:
    return [step * number for number in range(max(math.ceil(most / step), 1) + 1)]
