"""The jobs that want a slot, in the order in which they get one.

1. The higher priority.
2. A job that has reserved capacity. If it lost its place as shares shift, that capacity would have idled for nothing.
3. The user with the smallest share, as `fair_share` has it. Of equal users, the one who was served longest ago.
4. The oldest job.

Each user has a tree of `subqueues` for each kind of request. One more tree holds a head for each of those trees. A head
is a subqueue with no jobs: its request is the lower bound of its tree, and its rank includes its user's share. So a
search skips the users whose jobs are all blocked. A job that its user's limit keeps back is in no head's rank.

A search leaves out the subqueues that are parked. Parking is for subqueues that wait for many different things, such as
a lock or a node each, since no lower bound rules those out together.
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
from batchctl.core.state.subqueues import RequestKind, SlotRequest, Subqueue


class WakeCause(Enum):
    """What a parked subqueue waits for. The first two are paired with a name."""

    NAMED_RESOURCE = auto()  # A task that holds some ends, or its total changes.
    NODE = auto()  # A task on it ends, or other systems' use of it changes.
    LAYOUT = auto()  # Nodes join, leave, change or are drained.


class Queue:
    def __init__(self, share_of: Callable[[str], float], limits: Limits | None = None) -> None:
        self._share_of = share_of
        self._limits = limits
        self._subqueues: dict[tuple[str, SlotRequest], Subqueue] = {}
        self._trees: dict[str, dict[RequestKind, Subqueue]] = {}  # by user, the root of each of their trees
        self._heads: dict[tuple[str, RequestKind], Subqueue] = {}
        self._root: Subqueue | None = None  # the root of the tree of heads
        self._turns = itertools.count(1)  # stands in for a clock, to order the next two
        self._reserved: dict[int, int] = {}  # the turn in which each job first reserved capacity
        self._served: dict[str, int] = {}  # the turn in which each user last got a slot
        self._parked: dict[Hashable, dict[Subqueue, None]] = {}  # by what they wait for
        # The state of the current search.
        self._skipped: dict[Subqueue, None] = {}
        self._set_aside: dict[int, Job] = {}
        self._rejected: dict[Subqueue, None] = {}
        self._rejected_heads: dict[Subqueue, None] = {}
        self._searched_users: dict[str, None] = {}

    def first(self) -> int | None:
        """The id of the job that goes next, whether or not it fits."""
        return _first_job(self._root.first) if self._root and self._root.first else None

    def first_of(self, user: str) -> int | None:
        """The user's first job, even if their limit keeps it back."""
        ranks = [root.first.rank for root in self._trees.get(user, {}).values() if root.first]
        return min(ranks)[-1] if ranks else None

    def waiting(self) -> Iterator[int]:
        """All jobs in the queue, in no order."""
        return itertools.chain.from_iterable(subqueue.jobs for subqueue in self._subqueues.values())

    def is_alone(self, job: Job) -> bool:
        """Whether the job is the only one left for the current search."""
        if len(self._subqueues) > len(self._skipped) + 1:
            return False
        left = (subqueue.jobs for subqueue in self._subqueues.values() if subqueue not in self._skipped)
        return list(itertools.islice(itertools.chain.from_iterable(left), 2)) == [job.id]

    @property
    def has_parked(self) -> bool:
        return bool(self._parked)

    def rank_of(self, job: Job) -> Rank:
        return self._with_user(job.user, self._rank_in_subqueue(job))

    def put(self, job: Job) -> None:
        """Adds the job, or ranks it anew."""
        if job.id in self._set_aside:
            return
        request = SlotRequest.for_job(job)
        subqueue = self._subqueues.get((job.user, request))
        if subqueue is None:
            subqueue = self._subqueues[job.user, request] = Subqueue(job.user, request, request.kind)
            self._replace_tree(subqueue, subqueues.insert(self._tree_of(subqueue), subqueue))
        subqueue.jobs.put(job.id, self._rank_in_subqueue(job))
        self._unpark(subqueue)
        self._rank_subqueue(subqueue)

    def discard(self, job: Job) -> None:
        self._reserved.pop(job.id, None)
        self._take_out(job)

    def note_reserved(self, job: Job) -> None:
        """Moves a job that has reserved capacity ahead of the others of its priority, until it gets a slot."""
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

    def search(self, accepts: Callable[[SlotRequest], bool]) -> int | None:
        """Returns the first job whose request passes `accepts`, and is within its user's limit.

        Until `end_search`, `accepts` must keep rejecting a request that it has rejected once.
        """
        while self._root and (head := subqueues.first_accepted(self._root, accepts, self._rejected_heads)):
            tree = self._trees[head.user][head.kind]
            subqueue = subqueues.first_accepted(tree, self._within_limit(head.user, accepts), self._rejected)
            if subqueue and _first_job(subqueue) == _first_job(head):
                return _first_job(head)
            # The tree's first job is rejected, so that of another tree may now be ahead.
            self._searched_users[head.user] = None
            self._rank_head(head, subqueue)
        return None

    def set_aside(self, job: Job) -> None:
        """Leaves out the job, but not the rest of its subqueue, until `end_search`."""
        self._set_aside[job.id] = job
        self._take_out(job)

    def skip(self, job: Job) -> None:
        """Leaves out the job's subqueue until `end_search`."""
        subqueue = self._subqueues[job.user, SlotRequest.for_job(job)]
        self._skipped[subqueue] = None
        self._rank_subqueue(subqueue)

    def end_search(self) -> list[int]:
        """Puts back what the search left out. Returns the first jobs of rejected subqueues, for `park`."""
        while self._set_aside:
            _, job = self._set_aside.popitem()
            self.put(job)
        while self._skipped:
            subqueue, _ = self._skipped.popitem()
            self._rank_subqueue(subqueue)
        while self._searched_users:
            user, _ = self._searched_users.popitem()
            self._rank_user(user)

        rejected, self._rejected = self._rejected, {}
        while self._rejected_heads:
            head, _ = self._rejected_heads.popitem()
            root = self._tree_of(head)
            if root and root.first:
                rejected[root.first] = None
        return [job_id for subqueue in rejected if (job_id := subqueue.jobs.first()) is not None]

    def park(self, job: Job, causes: Iterable[Hashable]) -> None:
        """Leaves out the job's subqueue until `wake` names one of the causes, or a job is put into it."""
        subqueue = self._subqueues[job.user, SlotRequest.for_job(job)]
        self._unpark(subqueue)
        subqueue.parked_on = list(causes)
        for cause in subqueue.parked_on:
            self._parked.setdefault(cause, {})[subqueue] = None
        self._rank_subqueue(subqueue)

    def wake(self, cause: Hashable) -> None:
        if cause in self._parked:
            for subqueue in list(self._parked[cause]):
                self._unpark(subqueue)
                self._rank_subqueue(subqueue)

    def wake_all(self) -> None:
        for cause in list(self._parked):
            self.wake(cause)

    def _take_out(self, job: Job) -> None:
        if job.user not in self._trees:
            return
        key = job.user, SlotRequest.for_job(job)
        if subqueue := self._subqueues.get(key):
            subqueue.jobs.discard(job.id)
            if subqueue.jobs:
                self._rank_subqueue(subqueue)
                return
            del self._subqueues[key]
            self._unpark(subqueue)
            self._replace_tree(subqueue, subqueues.remove(self._tree_of(subqueue), subqueue))
        self._rank_user(job.user)

    def _tree_of(self, subqueue: Subqueue) -> Subqueue | None:
        return self._trees.get(subqueue.user, {}).get(subqueue.kind)

    def _replace_tree(self, subqueue: Subqueue, root: Subqueue | None) -> None:
        """Stores the root of a tree that the subqueue has entered or left, and replaces its head if the bound moved."""
        user, kind = subqueue.user, subqueue.kind
        head = self._heads.get((user, kind))
        if head and (root is None or root.bound != head.request):
            self._root = subqueues.remove(self._root, self._heads.pop((user, kind)))
        if root is None:
            del self._trees[user][kind]
            if not self._trees[user]:
                del self._trees[user]
            return
        self._trees.setdefault(user, {})[kind] = root
        if (user, kind) not in self._heads:
            head = self._heads[user, kind] = Subqueue(user, root.bound, kind)  # The caller ranks it.
            self._root = subqueues.insert(self._root, head)

    def _within_limit(self, user: str, accepts: Callable[[SlotRequest], bool]) -> Callable[[SlotRequest], bool]:
        """Narrows a test to the requests that the user's limit allows."""
        limits = self._limits
        if limits is None or not limits.ceilings(user):
            return accepts
        return lambda request: limits.allows(user, request) and accepts(request)

    def _unpark(self, subqueue: Subqueue) -> None:
        while subqueue.parked_on:
            cause = subqueue.parked_on.pop()
            del self._parked[cause][subqueue]
            if not self._parked[cause]:
                del self._parked[cause]

    def _rank_in_subqueue(self, job: Job) -> Rank:
        return -job.policy.priority, self._reserved.get(job.id, math.inf), job.id

    def _with_user(self, user: str, rank: Rank) -> Rank:
        priority, reserved, job_id = rank
        return priority, reserved, self._share_of(user), self._served.get(user, 0), job_id

    def _rank_subqueue(self, subqueue: Subqueue) -> None:
        job_id = None if subqueue.parked_on or subqueue in self._skipped else subqueue.jobs.first()
        rank = () if job_id is None else subqueue.jobs.rank_of(job_id)
        if rank != subqueue.rank:
            subqueue.rank = rank
            subqueues.note_new_rank(self._tree_of(subqueue), subqueue)
        self._rank_user(subqueue.user)

    def _rank_user(self, user: str) -> None:
        """Ranks each of the user's heads by the first job of its tree that their limit allows."""
        if user not in self._trees:
            return
        limits = self._limits
        for kind, root in self._trees[user].items():
            first = root.first
            if limits and limits.ceilings(user):
                first = subqueues.first_accepted(root, partial(limits.allows, user), rejected={})
            self._rank_head(self._heads[user, kind], first)

    def _rank_head(self, head: Subqueue, first: Subqueue | None) -> None:
        rank = self._with_user(head.user, first.rank) if first else ()
        if rank != head.rank:
            head.rank = rank
            subqueues.note_new_rank(self._root, head)


def _first_job(subqueue: Subqueue) -> int:
    """Every rank ends with the id of its job."""
    return int(subqueue.rank[-1])
