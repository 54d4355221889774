"""The indexes of a job's tasks, as ranges: a million in a row, or with one step, take the memory of one."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import chain

from batchctl.errors import quoted
from batchctl.spec.limits import HIGHEST_INDEX, INDEX_RANGES

_RANGE = re.compile(r"\s*(\d{1,18})(?:-(\d{1,18})(?::(\d{1,18}))?)?\s*", re.ASCII)


class IndexSet:
    """A sorted set of task indexes."""

    __slots__ = ("_lasts", "parts")

    def __init__(self, ranges: Iterable[Iterable[int]]) -> None:
        """Each range is a start, a stop and perhaps a step. None is empty, and each lies wholly before the next."""
        self.parts = tuple(range(*one) for one in ranges)
        self._lasts = [part[-1] for part in self.parts]

    @classmethod
    def parse(cls, text: str) -> "IndexSet":
        """As in `0,6,16-32,100-200:4`, in any order and with repeats. Raises ValueError."""
        if text.count(",") >= INDEX_RANGES:
            raise ValueError(f"has more than {INDEX_RANGES:,} parts, the limit. Give such numbers as `inputs`.")
        runs: list[list[range]] = []  # groups of ranges that overlap
        end = -1
        for part in sorted(set(map(_range_from, text.split(","))), key=lambda part: part.start):
            if part.start > end:
                runs.append([])
            runs[-1].append(part)
            end = max(end, part[-1])
        parts: list[range] = []
        for part in chain.from_iterable(map(_union, runs)):
            if parts and parts[-1].step == part.step == 1 and parts[-1].stop == part.start:
                parts[-1] = range(parts[-1].start, part.stop)
            elif len(parts) < INDEX_RANGES:
                parts.append(part)
            else:
                raise ValueError(f"stands for more than {INDEX_RANGES:,} ranges, the limit. Let fewer overlap.")
        return cls(map(_bounds, parts))

    def __str__(self) -> str:
        return ",".join(map(_text_of, self.parts))

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __bool__(self) -> bool:
        return bool(self.parts)

    def __contains__(self, index: int) -> bool:
        position = bisect_left(self._lasts, index)
        return position < len(self.parts) and index in self.parts[position]

    @property
    def ranges(self) -> list[tuple[int, ...]]:
        return list(map(_bounds, self.parts))

    @property
    def start(self) -> int:
        return self.parts[0].start

    @property
    def stop(self) -> int:
        return self._lasts[-1] + 1

    @property
    def has_gaps(self) -> bool:
        return len(self) < self.stop - self.start

    def first_from(self, index: int) -> int:
        """The least member that is not below `index`, or else `stop`."""
        position = bisect_left(self._lasts, index)
        if position == len(self.parts):
            return self.stop
        part = self.parts[position]
        return max(index + (part.start - index) % part.step, part.start)

    def all_from(self, index: int) -> Iterator[int]:
        while (index := self.first_from(index)) < self.stop:
            yield index
            index += 1

    def between(self, first: int, last: int) -> list[range]:
        """The members from `first` to `last`."""
        near = self.parts[bisect_left(self._lasts, first) : bisect_left(self._lasts, last) + 1]
        cut = (part[bisect_left(part, first) : bisect_right(part, last)] for part in near)
        return list(filter(None, cut))

    def without(self, members: Iterable[int]) -> "IndexSet":
        """A copy without these indexes, which must be members and in rising order."""
        kept, holes = [], iter(members)
        hole = next(holes, self.stop)
        for part in self.parts:
            start = part.start
            while hole <= part[-1]:
                kept.append(range(start, hole, part.step))
                start, hole = hole + part.step, next(holes, self.stop)
            kept.append(range(start, part.stop, part.step))
        return IndexSet(map(_bounds, filter(None, kept)))


def _range_from(text: str) -> range:
    if not (match := _RANGE.fullmatch(text)):
        raise ValueError(f"{quoted(text)} is not an index, or a range such as 1-100 or, with a step, 0-100:5.")
    first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
    if last < first or not step:
        raise ValueError(f"{quoted(text)} makes no task. Give a rising range such as 1-100, and a step from 1.")
    if last > HIGHEST_INDEX:
        raise ValueError(f"an index is from 0 to {HIGHEST_INDEX:,}.")
    return range(first, last + 1, step) if first + step <= last else range(first, first + 1)


def _union(overlapping: list[range]) -> list[range]:
    if len(overlapping) == 1:
        return overlapping
    if all(part.step == 1 for part in overlapping):
        return [range(overlapping[0].start, max(part.stop for part in overlapping))]
    if sum(map(len, overlapping)) > INDEX_RANGES:
        first, second = map(_text_of, overlapping[:2])
        raise ValueError(f"{first} and {second} overlap, which is allowed for {INDEX_RANGES:,} indexes. Split them.")
    return [range(index, index + 1) for index in sorted(set(chain(*overlapping)))]


def _bounds(part: range) -> tuple[int, ...]:
    return (part.start, part[-1] + 1) if part.step == 1 or len(part) == 1 else (part.start, part[-1] + 1, part.step)


def _text_of(part: range) -> str:
    if len(part) == 1:
        return str(part.start)
    return f"{part.start}-{part[-1]}" + (f":{part.step}" if part.step > 1 else "")
