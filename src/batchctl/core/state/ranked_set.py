"""A set whose least member is always at hand."""

import heapq
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

_Member = TypeVar("_Member")
Rank = tuple[Any, ...]


class RankedSet(Generic[_Member]):
    """A heap that can also drop or re-rank any member in constant time, by leaving its entry stale."""

    __slots__ = ("_heap", "_ranks")

    def __init__(self) -> None:
        self._ranks: dict[_Member, Rank] = {}
        self._heap: list[tuple[Rank, _Member]] = []

    def __len__(self) -> int:
        return len(self._ranks)

    def __iter__(self) -> Iterator[_Member]:
        return iter(self._ranks)

    def put(self, member: _Member, rank: Rank) -> None:
        if self._ranks.get(member) != rank:
            self._ranks[member] = rank
            heapq.heappush(self._heap, (rank, member))
            self._compact()

    def discard(self, member: _Member) -> None:
        if self._ranks.pop(member, None) is not None:
            self._compact()

    def first(self) -> _Member | None:
        """The member with the lowest rank."""
        while self._heap:
            rank, member = self._heap[0]
            if self._ranks.get(member) == rank:
                return member
            heapq.heappop(self._heap)
        return None

    def rank_of(self, member: _Member) -> Rank:
        return self._ranks[member]

    def _compact(self) -> None:
        if len(self._heap) > 2 * len(self._ranks) + 64:
            self._heap = sorted((rank, member) for member, rank in self._ranks.items())
