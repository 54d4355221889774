"""Waiting jobs, indexed so that the first one that can start is found without looking at the others.

One user's jobs with the same need form a lane: if the first of them cannot start, none can. The lanes form a treap, a
search tree that random weights keep balanced, in which similar needs are neighbours. Each subtree knows its first job
and a lower bound of its needs. If that bound does not fit, the whole subtree is skipped. So 10,000 shapes that all wait
for a licence, or all for memory, cost one test.
"""

import math
import random
from collections.abc import Callable, Hashable
from typing import Any

from msgspec import Struct

from batchctl.core.model.records import Job
from batchctl.core.state.ranked_set import Rank, RankedSet
from batchctl.spec.spec import Shape

Kind = tuple[bool, ...]

_WEIGHTS = random.Random(0)  # They shape the tree, and change no result.


class Need(Struct, frozen=True, cache_hash=True):
    """Everything that decides whether a job can get its next slot."""

    shape: Shape
    slots: int  # at once; more than 1 for a gang
    time_limit: float
    job_id: int = 0  # Set with `max_per_node`, where the job's own slots matter too.

    @classmethod
    def of(cls, job: Job) -> "Need":
        policy = job.policy
        time_limit = math.inf if policy.time_limit is None else policy.time_limit
        return cls(policy.shape, policy.min_slots, time_limit, job.id if policy.max_per_node else 0)

    def lower_bound(self, other: "Need") -> "Need":
        """A need that is met wherever either of the two is."""
        ours, theirs = self.shape, other.shape
        their_named = dict(theirs.named)
        shape = Shape(
            min(ours.cpu_milli, theirs.cpu_milli),
            min(ours.memory, theirs.memory),
            min(ours.gpu_milli, theirs.gpu_milli),
            tuple((name, min(amount, their_named[name])) for name, amount in ours.named if name in their_named),
            tuple(one for one in ours.require if one in theirs.require),
            min(ours.gpu_memory, theirs.gpu_memory),
            ours.gpu_type if ours.gpu_type == theirs.gpu_type else "",
        )
        return Need(shape, min(self.slots, other.slots), min(self.time_limit, other.time_limit))

    def is_at_least(self, other: "Need") -> bool:
        """Whether `other` fits wherever this does."""
        return self.slots >= other.slots and (self.shape == other.shape or other.lower_bound(self).shape == other.shape)

    @property
    def kind(self) -> Kind:
        """Needs of different kinds usually lack different things, so their common lower bound rules out little."""
        return bool(self.shape.gpu_milli), bool(self.shape.memory), bool(self.shape.named), self.slots > 1

    def sort_key(self) -> tuple[Any, ...]:
        """Fields with few distinct values come first, so that neighbouring lanes lack the same resources."""
        shape = self.shape
        labels = [(one.key, one.values, one.is_negated) for one in shape.require]
        kind = labels, shape.gpu_milli > 0, shape.gpu_type, [name for name, _ in shape.named]
        sizes = shape.named, shape.gpu_milli, shape.gpu_memory, self.slots, shape.cpu_milli, shape.memory
        return kind, sizes, self.time_limit, self.job_id


class Lane:
    __slots__ = (
        *("_bound", "first", "jobs", "key", "kind", "left"),
        *("need", "parked_on", "rank", "right", "user", "weight"),
    )

    def __init__(self, user: str, need: Need, kind: Kind) -> None:
        self.user = user
        self.kind = kind
        self.need = need
        self.jobs: RankedSet[int] = RankedSet()
        self.rank: Rank = ()  # that of its first job, or empty while searches leave it out
        self.parked_on: list[Hashable] = []
        # Of the subtree that it is the root of.
        self.key = kind, need.sort_key(), user
        self.weight = _WEIGHTS.random()
        self.left: Lane | None = None
        self.right: Lane | None = None
        self.first: Lane | None = None
        self._bound: Need | None = None

    @property
    def bound(self) -> Need:
        if self._bound is None:
            self._bound = self.need
            for child in filter(None, (self.left, self.right)):
                self._bound = self._bound.lower_bound(child.bound)
        return self._bound

    def find_first(self) -> None:
        first = self if self.rank else None
        for child in (self.left, self.right):
            if child and child.first and (first is None or child.first.rank < first.rank):
                first = child.first
        self.first = first

    def with_children(self, left: "Lane | None", right: "Lane | None") -> "Lane":
        self.left, self.right, self._bound = left, right, None
        self.find_first()
        return self


def insert(root: Lane | None, lane: Lane) -> Lane:
    """Returns the new root."""
    if root is None or lane.weight > root.weight:
        return lane.with_children(*_split(root, lane))
    if lane.key < root.key:
        return root.with_children(insert(root.left, lane), root.right)
    return root.with_children(root.left, insert(root.right, lane))


def remove(root: Lane | None, lane: Lane) -> Lane | None:
    """Returns the new root."""
    if root is None or root is lane:
        return _join(lane.left, lane.right)
    if lane.key < root.key:
        return root.with_children(remove(root.left, lane), root.right)
    return root.with_children(root.left, remove(root.right, lane))


def note_new_rank(root: Lane | None, lane: Lane) -> None:
    path = []
    while root:
        path.append(root)
        root = None if root is lane else root.left if lane.key < root.key else root.right
    for subtree in reversed(path):
        if (first := subtree.first) is lane:
            subtree.find_first()
        elif lane.rank and (first is None or lane.rank < first.rank):
            subtree.first = lane
        else:
            break  # It neither was nor is the first here, and so not further up.


def first_accepted(root: Lane, accepts: Callable[[Need], bool], rejected: dict[Lane, None]) -> Lane | None:
    """`accepts` must pass every lower bound of a need that it passes. Adds some lanes that fail it to `rejected`."""
    best, subtrees = None, [root]
    while subtrees:
        subtree = subtrees.pop()
        if (first := subtree.first) is None or (best and best.rank < first.rank):
            continue
        if accepts(first.need):
            best = first
            continue
        rejected[first] = None
        if accepts(subtree.bound):
            if subtree.rank and (best is None or subtree.rank < best.rank):
                if accepts(subtree.need):
                    best = subtree
                else:
                    rejected[subtree] = None
            subtrees += filter(None, (subtree.right, subtree.left))
    return best


def _split(root: Lane | None, at: Lane) -> tuple[Lane | None, Lane | None]:
    if root is None:
        return None, None
    if root.key < at.key:
        lower, higher = _split(root.right, at)
        return root.with_children(root.left, lower), higher
    lower, higher = _split(root.left, at)
    return lower, root.with_children(higher, root.right)


def _join(lower: Lane | None, higher: Lane | None) -> Lane | None:
    if lower is None or higher is None:
        return lower or higher
    if lower.weight > higher.weight:
        return lower.with_children(lower.left, _join(lower.right, higher))
    return higher.with_children(_join(lower, higher.left), higher.right)
