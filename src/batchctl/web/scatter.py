"""Lays out a plot of one column of results against another."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from batchctl import cells
from batchctl.app.results.conditions import comparable
from batchctl.app.results.queries import Dot
from batchctl.web.charts import Axis

_MOST_STEPS = 6
_MOST_CATEGORIES = 10  # Up to this many values get even steps and their own labels, as those of a grid do.
_WIDE_SPREAD = 100
_LARGEST = 1e300


class Label(NamedTuple):
    """A label of the horizontal axis."""

    place: float
    text: str


class Mark(NamedTuple):
    across: float
    up: float
    dot: Dot


@dataclass(frozen=True)
class Scatter:
    marks: list[Mark]
    x_labels: list[Label]
    y_axis: Axis

    @classmethod
    def from_dots(cls, dots: Sequence[Dot]) -> Self:
        places, labels = _horizontal_places([dot.x for dot in dots])
        y_axis = _axis_for([dot.y for dot in dots])
        marks = [Mark(place, y_axis.place_of(dot.y), dot) for place, dot in zip(places, dots, strict=True)]
        return cls(marks, labels, y_axis)


def _horizontal_places(values: list[Any]) -> tuple[list[float], list[Label]]:
    """Many distinct numbers are placed on a numeric axis. Anything else is spaced evenly, as categories."""
    texts, keys = list(map(cells.text_of, values)), list(map(comparable, values))
    numbers = {text: key for text, key in zip(texts, keys, strict=True) if isinstance(key, int | float)}
    names = sorted({*texts}, key=lambda text: (text not in numbers, numbers.get(text, 0), text))
    if len(numbers) == len(names) > _MOST_CATEGORIES and max(map(abs, numbers.values())) < _LARGEST:
        axis = _axis_for(list(numbers.values()))
        labels = [Label(axis.place_of(tick), label) for tick, label in zip(axis.ticks, axis.labels, strict=True)]
        return [axis.place_of(numbers[text]) for text in texts], labels
    places = {name: (number + 0.5) / len(names) for number, name in enumerate(names)}
    labelled = names[:: math.ceil(len(names) / _MOST_CATEGORIES)]
    return [places[text] for text in texts], [Label(places[name], name) for name in labelled]


def _axis_for(values: Sequence[float]) -> Axis:
    """Logarithmic if most of the values would otherwise lie on the lowest line."""
    ordered = sorted(values)
    low, median, high = ordered[0], ordered[len(ordered) // 2], ordered[-1]
    if low > 1 / _LARGEST and high > _WIDE_SPREAD * low and high > 10 * median:
        return _logarithmic_axis(low, high)
    return _linear_axis(low, high)


def _logarithmic_axis(low: float, high: float) -> Axis:
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    stride = math.ceil((last - first) / _MOST_STEPS)
    powers = [min(power, sys.float_info.max_10_exp) for power in range(first, last + stride, stride)]
    return Axis([10.0**power for power in powers], "{:g}".format, is_logarithmic=True)


def _linear_axis(low: float, high: float) -> Axis:
    """Its step is 1, 2 or 5 times a power of ten."""
    spread = max(high - low, abs(high) * 1e-9, 1 / _LARGEST) if high > low else abs(high) + 1
    power = math.floor(math.log10(spread / _MOST_STEPS))
    step = next(digit * 10.0**power for digit in (1, 2, 5, 10) if digit * 10.0**power * _MOST_STEPS >= spread)
    first = math.floor(low / step)
    last = max(math.ceil(high / step), first + 1)
    return Axis([step * number for number in range(first, last + 1)], "{:.11g}".format)
