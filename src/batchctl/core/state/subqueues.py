"""Waiting jobs, indexed so that the first one that can start is found without looking at the others.

One user's jobs with the same request form a subqueue: if the first of them cannot start, none can. The subqueues form a
treap, which is a search tree that random weights keep balanced. Similar requests are neighbours in it. Each subtree
knows its first job and a lower bound of its requests, and is skipped whole if that bound does not fit. So 10,000 shapes
that all wait for a licence, or all for memory, cost one test.
"""

import math
import random
from collections.abc import Callable, Hashable
from typing import Any

from msgspec import Struct

from batchctl.core.model.records import Job
from batchctl.core.state.ranked_set import Rank, RankedSet
from batchctl.spec.spec import Shape

RequestKind = tuple[bool, ...]

_WEIGHTS = random.Random(0)  # They shape the tree, and change no result.


class SlotRequest(Struct, frozen=True, cache_hash=True):
    """Everything that decides whether a job can get its next slot."""

    shape: Shape
    slots: int  # at once; more than 1 for a gang
    time_limit: float
    job_id: int = 0  # set only with `max_per_node`, since then the job's own slots decide whether another fits

    @classmethod
    def for_job(cls, job: Job) -> "SlotRequest":
        policy = job.policy
        time_limit = math.inf if policy.time_limit is None else policy.time_limit
        return cls(policy.shape, policy.min_slots, time_limit, job.id if policy.max_per_node else 0)

    def lower_bound(self, other: "SlotRequest") -> "SlotRequest":
        """A request that is met wherever either of the two is."""
        ours, theirs = self.shape, other.shape
        their_named = dict(theirs.named)
        shape = Shape(
            min(ours.cpu_milli, theirs.cpu_milli),
            min(ours.memory, theirs.memory),
            min(ours.gpu_milli, theirs.gpu_milli),
            tuple((name, min(amount, their_named[name])) for name, amount in ours.named if name in their_named),
            tuple(label for label in ours.require if label in theirs.require),
            min(ours.gpu_memory, theirs.gpu_memory),
            ours.gpu_type if ours.gpu_type == theirs.gpu_type else "",
        )
        return SlotRequest(shape, min(self.slots, other.slots), min(self.time_limit, other.time_limit))

    def is_at_least(self, other: "SlotRequest") -> bool:
        """Whether `other` fits wherever this does."""
        if self.slots < other.slots:
            return False
        return self.shape == other.shape or other.lower_bound(self).shape == other.shape

    @property
    def kind(self) -> RequestKind:
        """Requests of different kinds usually lack different things, so each kind has a tree of its own."""
        return bool(self.shape.gpu_milli), bool(self.shape.memory), bool(self.shape.named), self.slots > 1

    def sort_key(self) -> tuple[Any, ...]:
        """Fields with few distinct values come first, so that neighbouring subqueues lack the same resources."""
        shape = self.shape
        labels = [(label.key, label.values, label.is_negated) for label in shape.require]
        kind = labels, shape.gpu_milli > 0, shape.gpu_type, [name for name, _ in shape.named]
        sizes = shape.named, shape.gpu_milli, shape.gpu_memory, self.slots, shape.cpu_milli, shape.memory
        return kind, sizes, self.time_limit, self.job_id


class Subqueue:
    """One user's waiting jobs that have the same request. It is also a node of a treap."""

    __slots__ = (
        *("_bound", "first", "jobs", "key", "kind", "left"),
        *("request", "parked_on", "rank", "right", "user", "weight"),
    )

    def __init__(self, user: str, request: SlotRequest, kind: RequestKind) -> None:
        self.user = user
        self.kind = kind
        self.request = request
        self.jobs: RankedSet[int] = RankedSet()
        self.rank: Rank = ()  # that of its first job, or empty while searches leave it out
        self.parked_on: list[Hashable] = []

        # Its place in the treap. `first` and `bound` describe the subtree of which it is the root.
        self.key = kind, request.sort_key(), user
        self.weight = _WEIGHTS.random()
        self.left: Subqueue | None = None
        self.right: Subqueue | None = None
        self.first: Subqueue | None = None
        self._bound: SlotRequest | None = None

    @property
    def bound(self) -> SlotRequest:
        if self._bound is None:
            self._bound = self.request
            for child in (self.left, self.right):
                if child:
                    self._bound = self._bound.lower_bound(child.bound)
        return self._bound

    def find_first(self) -> None:
        first = self if self.rank else None
        for child in (self.left, self.right):
            if child and child.first and (first is None or child.first.rank < first.rank):
                first = child.first
        self.first = first

    def with_children(self, left: "Subqueue | None", right: "Subqueue | None") -> "Subqueue":
        self.left, self.right, self._bound = left, right, None
        self.find_first()
        return self


def insert(root: Subqueue | None, subqueue: Subqueue) -> Subqueue:
    """Returns the new root."""
    if root is None or subqueue.weight > root.weight:
        return subqueue.with_children(*_split(root, subqueue))
    if subqueue.key < root.key:
        return root.with_children(insert(root.left, subqueue), root.right)
    return root.with_children(root.left, insert(root.right, subqueue))


def remove(root: Subqueue | None, subqueue: Subqueue) -> Subqueue | None:
    """Returns the new root."""
    if root is None or root is subqueue:
        return _join(subqueue.left, subqueue.right)
    if subqueue.key < root.key:
        return root.with_children(remove(root.left, subqueue), root.right)
    return root.with_children(root.left, remove(root.right, subqueue))


def note_new_rank(root: Subqueue | None, subqueue: Subqueue) -> None:
    """Updates `first` in the subtrees that contain the subqueue."""
    path = []
    while root:
        path.append(root)
        if root is subqueue:
            break
        root = root.left if subqueue.key < root.key else root.right
    for subtree in reversed(path):
        first = subtree.first
        if first is subqueue:
            subtree.find_first()
        elif subqueue.rank and (first is None or subqueue.rank < first.rank):
            subtree.first = subqueue
        else:
            break  # It neither was nor is the first here, and so not further up.


def first_accepted(
    root: Subqueue, accepts: Callable[[SlotRequest], bool], rejected: dict[Subqueue, None]
) -> Subqueue | None:
    """Returns the subqueue of the lowest rank whose request passes `accepts`.

    If `accepts` passes a request, it must pass every lower bound of that too. The subqueues that the search meets and
    that fail are added to `rejected`.
    """
    best, subtrees = None, [root]
    while subtrees:
        subtree = subtrees.pop()
        if (first := subtree.first) is None or (best and best.rank < first.rank):
            continue
        if accepts(first.request):
            best = first
            continue
        rejected[first] = None
        if accepts(subtree.bound):
            if subtree.rank and (best is None or subtree.rank < best.rank):
                if accepts(subtree.request):
                    best = subtree
                else:
                    rejected[subtree] = None
            subtrees += filter(None, (subtree.right, subtree.left))
    return best


def _split(root: Subqueue | None, at: Subqueue) -> tuple[Subqueue | None, Subqueue | None]:
    if root is None:
        return None, None
    if root.key < at.key:
        lower, higher = _split(root.right, at)
        return root.with_children(root.left, lower), higher
    lower, higher = _split(root.left, at)
    return lower, root.with_children(higher, root.right)


def _join(lower: Subqueue | None, higher: Subqueue | None) -> Subqueue | None:
    if lower is None or higher is None:
        return lower or higher
    if lower.weight > higher.weight:
        return lower.with_children(lower.left, _join(lower.right, higher))
    return higher.with_children(_join(lower, higher.left), higher.right)
