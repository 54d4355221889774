"""The jobs that want a slot, in the order in which they get one.

Higher priority goes first. Then a job with a claim, which it earns by having room kept for it: were it to lose
its place as shares shift, that room would have idled for nothing, and a large shape could wait for ever. Then the
user with the smallest dominant share; of equal users, the one who was served longest ago. Then the oldest job.

Jobs of one user that need the same room form a lane. If the first of a lane has none, neither has the rest,
so the whole lane is passed over in one step. No operation takes longer for a longer queue, but by a logarithm.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from batchctl.core.records import Job
from batchctl.core.scheduling.ranked_set import Rank, RankedSet
from batchctl.core.specs.spec import Shape

_Need = tuple[Shape, int, int]
_Lane = tuple[str, _Need]


class Queue:
    def __init__(self, share_of: Callable[[str], float]) -> None:
        self._share_of = share_of
        self._jobs_in: dict[_Lane, RankedSet[int]] = {}
        self._lanes_of: dict[str, RankedSet[_Need]] = {}
        self._users: RankedSet[str] = RankedSet()
        self._passed_over: set[_Lane] = set()
        self._turns = itertools.count(1)
        self._claims: dict[int, int] = {}  # the turn in which each job earned its own
        self._served: dict[str, int] = {}  # the turn in which each user last got a slot

    def first(self) -> int | None:
        first = self._users.first()
        return first[0][-1] if first else None

    def waiting(self) -> Iterator[int]:
        """All of its jobs, in no order."""
        return itertools.chain.from_iterable(self._jobs_in.values())

    def rank_of(self, job: Job) -> Rank:
        return self._with_user(job.user, self._rank_in_lane(job))

    def put(self, job: Job) -> None:
        lane = _lane_of(job)
        if lane not in self._jobs_in:
            self._jobs_in[lane] = RankedSet()
        self._jobs_in[lane].put(job.id, self._rank_in_lane(job))
        self._rank_lane(lane)

    def discard(self, job: Job) -> None:
        self._claims.pop(job.id, None)
        lane = _lane_of(job)
        if jobs := self._jobs_in.get(lane):
            jobs.discard(job.id)
            if not jobs:
                del self._jobs_in[lane]
        self._rank_lane(lane)

    def give_claim(self, job: Job) -> None:
        self._claims.setdefault(job.id, next(self._turns))
        self.put(job)

    def note_served(self, job: Job) -> None:
        """Takes effect when the job is next put or discarded, as does a change in its user's share."""
        self._claims.pop(job.id, None)
        self._served[job.user] = next(self._turns)

    def rank_users_anew(self) -> None:
        for user in list(self._lanes_of):
            self._rank_user(user)

    @contextmanager
    def passing_over(self) -> Iterator[Callable[[Job], None]]:
        """Gives a function that hides a job's lane from `first`, until the block ends."""

        def pass_over(job: Job) -> None:
            self._passed_over.add(_lane_of(job))
            self._rank_lane(_lane_of(job))

        try:
            yield pass_over
        finally:
            while self._passed_over:
                self._rank_lane(self._passed_over.pop())

    def _rank_in_lane(self, job: Job) -> Rank:
        return -job.policy.priority, self._claims.get(job.id, math.inf), job.id

    def _with_user(self, user: str, rank: Rank) -> Rank:
        priority, claim, job_id = rank
        return priority, claim, self._share_of(user), self._served.get(user, 0), job_id

    def _rank_lane(self, lane: _Lane) -> None:
        user, need = lane
        jobs = None if lane in self._passed_over else self._jobs_in.get(lane)
        if first := jobs.first() if jobs else None:
            self._lanes_of.setdefault(user, RankedSet()).put(need, first[0])
        elif user in self._lanes_of:
            self._lanes_of[user].discard(need)
        self._rank_user(user)

    def _rank_user(self, user: str) -> None:
        if first := self._lanes_of[user].first() if user in self._lanes_of else None:
            self._users.put(user, self._with_user(user, first[0]))
        else:
            self._users.discard(user)
            self._lanes_of.pop(user, None)


def _lane_of(job: Job) -> _Lane:
    """With a limit for each node, a job's room depends on its own slots, so it is alone in its lane."""
    policy = job.policy
    return job.user, (policy.shape, policy.least_slots, job.id if policy.max_per_node else 0)
