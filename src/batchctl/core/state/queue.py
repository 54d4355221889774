"""The jobs that want a slot, in the order in which they get one.

1. The higher priority.
2. A job that has reserved capacity. If it lost its place as shares shift, that capacity would have idled for nothing.
3. The user with the smallest share, as `fair_share` has it. Of equal users, the one who was served longest ago.
4. The oldest job.

Each user has a tree of `lanes` for each kind of need. One more tree holds the heads of all those: a head is a lane with
no jobs, whose need is the lower bound of its tree, and whose rank includes its user's share. So a search skips the
users whose jobs are all blocked without visiting them. A job that its user's limit keeps back is in no head's rank.

Searches leave out a lane that is parked. That is for lanes which wait for many different things, such as a lock or a
node each, since no lower bound rules those out together.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from enum import Enum, auto
from functools import partial

from batchctl.core.model.records import Job
from batchctl.core.state import subqueues
from batchctl.core.state.limits import Limits
from batchctl.core.state.ranked_set import Rank
from batchctl.core.state.subqueues import Kind, Lane, Need


class Cause(Enum):
    """What a parked lane waits for. The first two are paired with a name."""

    NAMED_RESOURCE = auto()  # A task that holds some ends, or its total changes.
    NODE = auto()  # A task on it ends, or other systems' use of it changes.
    LAYOUT = auto()  # Nodes join, leave, change or are drained.


class Queue:
    def __init__(self, share_of: Callable[[str], float], limits: Limits | None = None) -> None:
        self._share_of = share_of
        self._limits = limits
        self._lanes: dict[tuple[str, Need], Lane] = {}
        self._trees: dict[str, dict[Kind, Lane]] = {}  # the roots of each user's
        self._heads: dict[tuple[str, Kind], Lane] = {}
        self._root: Lane | None = None  # of the heads
        self._turns = itertools.count(1)
        self._reserved: dict[int, int] = {}  # the turn in which each job first reserved capacity
        self._served: dict[str, int] = {}  # the turn in which each user last got a slot
        self._parked: dict[Hashable, dict[Lane, None]] = {}  # by what they wait for
        # The state of the current search.
        self._skipped: dict[Lane, None] = {}
        self._set_aside: dict[int, Job] = {}
        self._rejected: dict[Lane, None] = {}
        self._rejected_heads: dict[Lane, None] = {}
        self._searched_users: dict[str, None] = {}

    def first(self) -> int | None:
        return self._root.first.rank[-1] if self._root and self._root.first else None

    def first_of(self, user: str) -> int | None:
        """The user's first job, even if their limit keeps it back."""
        ranks = [root.first.rank for root in self._trees.get(user, {}).values() if root.first]
        return min(ranks)[-1] if ranks else None

    def waiting(self) -> Iterator[int]:
        """All jobs in the queue, in no order."""
        return itertools.chain.from_iterable(lane.jobs for lane in self._lanes.values())

    @property
    def has_parked(self) -> bool:
        return bool(self._parked)

    def rank_of(self, job: Job) -> Rank:
        return self._with_user(job.user, self._rank_in_lane(job))

    def put(self, job: Job) -> None:
        if job.id in self._set_aside:
            return
        key = job.user, Need.of(job)
        if (lane := self._lanes.get(key)) is None:
            lane = self._lanes[key] = Lane(*key, key[1].kind)
            self._replace_tree(lane, subqueues.insert(self._tree_of(lane), lane))
        lane.jobs.put(job.id, self._rank_in_lane(job))
        self._unpark(lane)
        self._rank_lane(lane)

    def discard(self, job: Job) -> None:
        self._reserved.pop(job.id, None)
        self._take_out(job)

    def note_reserved(self, job: Job) -> None:
        if job.id not in self._reserved:
            self._reserved[job.id] = next(self._turns)
            self.put(job)

    def has_reserved(self, job: Job) -> bool:
        return job.id in self._reserved

    def note_served(self, job: Job) -> None:
        """Records that the job got a slot. Its user is ranked anew at the job's next `put` or `discard`."""
        self._reserved.pop(job.id, None)
        self._served[job.user] = next(self._turns)

    def rerank_users(self) -> None:
        for user in self._trees:
            self._rank_user(user)

    def search(self, accepts: Callable[[Need], bool]) -> int | None:
        """Returns the first job whose need `accepts`.

        Until `end_search`, `accepts` must keep rejecting a need that it has rejected once.
        """
        while self._root and (head := subqueues.first_accepted(self._root, accepts, self._rejected_heads)):
            is_allowed = self._limit_of(head.user)
            test = partial(_both, is_allowed, accepts) if is_allowed else accepts
            lane = subqueues.first_accepted(self._trees[head.user][head.kind], test, self._rejected)
            if lane and lane.rank[-1] == head.rank[-1]:
                return int(head.rank[-1])
            # The tree's first job is rejected, so that of another may now be ahead.
            self._searched_users[head.user] = None
            self._rank_head(head, lane)
        return None

    def set_aside(self, job: Job) -> None:
        """Leaves out the job, but not the rest of its lane, until `end_search`."""
        self._set_aside[job.id] = job
        self._take_out(job)

    def skip(self, job: Job) -> None:
        """Leaves out the job's lane until `end_search`."""
        lane = self._lanes[job.user, Need.of(job)]
        self._skipped[lane] = None
        self._rank_lane(lane)

    def end_search(self) -> list[int]:
        """Returns the first jobs of some lanes that were rejected, which may be worth parking."""
        while self._set_aside:
            self.put(self._set_aside.popitem()[1])
        while self._skipped:
            self._rank_lane(self._skipped.popitem()[0])
        while self._searched_users:
            self._rank_user(self._searched_users.popitem()[0])
        rejected, self._rejected = self._rejected, {}
        while self._rejected_heads:
            if (root := self._tree_of(self._rejected_heads.popitem()[0])) and root.first:
                rejected[root.first] = None
        return [first[1] for lane in rejected if (first := lane.jobs.first())]

    def park(self, job: Job, causes: Iterable[Hashable]) -> None:
        """Leaves out the job's lane until `wake` names one of the causes, or a job is put into it."""
        lane = self._lanes[job.user, Need.of(job)]
        self._unpark(lane)
        lane.parked_on = list(causes)
        for cause in lane.parked_on:
            self._parked.setdefault(cause, {})[lane] = None
        self._rank_lane(lane)

    def wake(self, cause: Hashable) -> None:
        if cause in self._parked:
            for lane in list(self._parked[cause]):
                self._unpark(lane)
                self._rank_lane(lane)

    def wake_all(self) -> None:
        for cause in list(self._parked):
            self.wake(cause)

    def _take_out(self, job: Job) -> None:
        key = job.user, Need.of(job)
        if lane := self._lanes.get(key):
            lane.jobs.discard(job.id)
            if lane.jobs:
                self._rank_lane(lane)
                return
            del self._lanes[key]
            self._unpark(lane)
            self._replace_tree(lane, subqueues.remove(self._tree_of(lane), lane))
        self._rank_user(job.user)

    def _tree_of(self, lane: Lane) -> Lane | None:
        return self._trees.get(lane.user, {}).get(lane.kind)

    def _replace_tree(self, lane: Lane, root: Lane | None) -> None:
        """After the lane has entered or left its tree. A new head has no rank yet."""
        user, kind = key = lane.user, lane.kind
        if (head := self._heads.get(key)) and not (root and root.bound == head.need):
            self._root = subqueues.remove(self._root, self._heads.pop(key))
        if root:
            self._trees.setdefault(user, {})[kind] = root
            if key not in self._heads:
                self._heads[key] = Lane(user, root.bound, kind)
                self._root = subqueues.insert(self._root, self._heads[key])
            return
        del self._trees[user][kind]
        if not self._trees[user]:
            del self._trees[user]

    def _limit_of(self, user: str) -> Callable[[Need], bool] | None:
        return partial(self._limits.allows, user) if self._limits and self._limits.ceilings(user) else None

    def _unpark(self, lane: Lane) -> None:
        while lane.parked_on:
            del self._parked[cause := lane.parked_on.pop()][lane]
            if not self._parked[cause]:
                del self._parked[cause]

    def _rank_in_lane(self, job: Job) -> Rank:
        return -job.policy.priority, self._reserved.get(job.id, math.inf), job.id

    def _with_user(self, user: str, rank: Rank) -> Rank:
        priority, reserved, job_id = rank
        return priority, reserved, self._share_of(user), self._served.get(user, 0), job_id

    def _rank_lane(self, lane: Lane) -> None:
        first = None if lane.parked_on or lane in self._skipped else lane.jobs.first()
        if (rank := first[0] if first else ()) != lane.rank:
            lane.rank = rank
            subqueues.note_new_rank(self._tree_of(lane), lane)
        self._rank_user(lane.user)

    def _rank_user(self, user: str) -> None:
        if user in self._trees:
            is_allowed = self._limit_of(user)
            for kind, root in self._trees[user].items():
                first = subqueues.first_accepted(root, is_allowed, {}) if is_allowed else root.first
                self._rank_head(self._heads[user, kind], first)

    def _rank_head(self, head: Lane, first: Lane | None) -> None:
        if (rank := self._with_user(head.user, first.rank) if first else ()) != head.rank:
            head.rank = rank
            subqueues.note_new_rank(self._root, head)


def _both(one: Callable[[Need], bool], other: Callable[[Need], bool], need: Need) -> bool:
    return one(need) and other(need)
