"""What memory holds of an unfinished job: its record, its attempts that are under way, and their slots."""

import math
from types import MappingProxyType
from typing import Any, cast

from msgspec import Struct

from batchctl.core.model.decision import Order
from batchctl.core.model.records import Attempt, AttemptId, Job, Slot
from batchctl.core.model.reports import Ended, Unstarted
from batchctl.core.model.transitions import JobState
from batchctl.core.state.ranked_set import RankedSet
from batchctl.core.state.services import LiveService
from batchctl.spec.indexes import IndexSet
from batchctl.spec.spec import Condition, Dependency, Shape

UNKNOWN_DURATION = 1.0
SHORT_DURATION = 0.05  # Tasks up to this long are prefetched.
# Shared by the jobs that have no use for a collection of their own, as each would take 64 bytes or more.
_EMPTY = cast(dict[Any, Any], MappingProxyType({}))
_NONE_PENDING: RankedSet[int] = RankedSet()

Workload = tuple[str, str | None, Shape]  # a user, their OS user, and what each of their tasks needs


class RecentJobs(Struct, frozen=True):
    """The latest one-task jobs of a workload."""

    mean_duration: float
    ended_at: float
    count: int = 0


class LiveSlot(Struct, eq=False):
    """A slot in use. It belongs to a shape and a user, and any job with that shape and user may put attempts in it."""

    record: Slot
    shape: Shape
    user: str
    has_replica: bool
    used_since: float = 0
    used_until: float = 0  # when its latest attempt ended
    queue: dict[AttemptId, "LiveJob"] = {}  # in the order in which they run; all but the first are prefetched
    is_sealed: bool = False  # A sealed slot gets no more attempts, and is freed when its last one ends.
    is_long_running: bool = False  # A reservation timed out while it waited for this slot's task.
    drain_order: type[Order] | None = None  # the last kind of order that a drain sent to its attempts

    @property
    def live(self) -> "LiveJob":
        """The job whose attempt is first in the slot."""
        return next(iter(self.queue.values()))

    @property
    def first(self) -> Attempt:
        return self.live.prefetched or self.live.on_nodes[next(iter(self.queue)).task_index]

    @property
    def assigned_at(self) -> float:
        return self.first.assigned_at or 0

    @property
    def active_at(self) -> float:
        return max(self.used_since, self.used_until)

    @property
    def is_resident(self) -> bool:
        """Whether the slot's task is not expected to end."""
        return self.is_long_running or self.has_replica

    @property
    def is_leaving(self) -> bool:
        """Whether all its attempts are being stopped."""
        return all(
            live.job.is_stopping or live.is_broken or (live.prefetched or live.on_nodes[one.task_index]).stop_reason
            for one, live in self.queue.items()
        )

    def attempts(self, of: "LiveJob | None" = None) -> list[Attempt]:
        """The slot's attempts in order: all, or those of one job. A prefetched job has none yet."""
        queue = self.queue.items()
        return [live.on_nodes[one.task_index] for one, live in queue if of in (None, live) and not live.prefetched]

    def ends_by(self, now: float) -> float | None:
        """When the slot's task reaches its time limit.

        None if it has none, or if the slot may stay in use after that.
        """
        live, job = self.live, self.live.job
        if job.policy.time_limit is None or len(self.queue) > 1 or live.prefetches or job.is_stopping:
            return None
        end = min((self.first.started_at or self.assigned_at) + job.policy.time_limit, live.deadline or math.inf)
        return end if end > now else None


class Gang(Struct):
    """How far the tasks of a gang have got, by their indexes."""

    results: dict[int, Ended | Unstarted] = {}  # of those that have left their nodes before the others
    positions: dict[int, float] = {}  # the step of the barrier at which each task waits
    is_broken: bool = False  # One task has failed, and the others are being stopped.


class LiveJob:
    __slots__ = (
        *("counterparts", "is_queued", "lacks_os_user", "needs_own_slot", "prefetched", "singleton_queue"),
        *("awaited", "clock", "first_timeout_at", "gang", "indexes", "is_oversized", "job"),
        *("mean_duration", "on_nodes", "pending", "pending_order", "skipped"),
        *("needs", "slots", "slots_on", "times_overtaken", "is_behind", "unconfirmed"),
    )

    def __init__(self, job: Job, indexes: IndexSet) -> None:
        self.job = job
        self.indexes = indexes
        self.on_nodes: dict[int, Attempt] = {}  # by task index
        self.slots: dict[Slot, LiveSlot] = {}  # those in which it has attempts
        self.slots_on: dict[str, int] = {}  # how many of those each node has
        # While the job waits in a slot behind another job: the attempt that was sent there, which is not stored.
        self.prefetched: Attempt | None = None
        self.needs_own_slot = False  # It was recalled for a user, and is not prefetched again.
        self.pending: dict[int, Attempt] = _EMPTY  # assigned before, and waiting again
        self.pending_order = _NONE_PENDING  # by the end of their delay
        self.skipped: dict[int, None] = _EMPTY  # tasks past `job.next_task` that were cancelled
        self.awaited: dict[int, list[Dependency]] = {}  # those that are not settled yet, by their job
        self.counterparts: dict[int, LiveJob] = {}  # the jobs whose tasks its own wait for, index by index
        self.singleton_queue: list[int] | None = None  # the ids of the live jobs with its `singleton_name`, in order
        self.is_behind = False  # It waits for the jobs of an earlier fire of its schedule.
        self.needs: tuple[LiveService, ...] = ()
        self.unconfirmed: dict[int, None] = _EMPTY  # tasks that were on nodes at a restart, and may have ended since
        self.is_queued = False  # It counts against its user's limit of queued jobs.
        self.clock = 0.0  # Timers up to this time (`start_after` and retry delays) have fired.
        self.mean_duration = UNKNOWN_DURATION  # of its latest attempts, in seconds
        self.is_oversized = False  # The job fitted the nodes of an earlier server, but not the present ones.
        self.lacks_os_user = False  # See `core.ownership`.
        # Since it last got a slot: when its reservation first timed out, and how often it has timed out again behind
        # tasks that started after that.
        self.first_timeout_at: float | None = None
        self.times_overtaken = 0
        self.gang: Gang | None = None  # from the first report that one of its tasks waits for the others

    @property
    def is_broken(self) -> bool:
        return self.gang is not None and self.gang.is_broken

    @property
    def prefetches(self) -> bool:
        policy = self.job.policy
        if self.needs and self.awaited_service:
            return False
        # With either of these, how one task ends decides whether the next may start.
        return (
            self.job.total > 1
            and self.mean_duration <= SHORT_DURATION
            and not policy.in_order
            and not policy.max_failures
        )

    @property
    def has_fresh_tasks(self) -> bool:
        return self.job.next_task < self.indexes.stop and self.job.total > 0

    @property
    def same_named_ahead(self) -> int | None:
        """The oldest job that it waits for because of `after_same_name`."""
        if self.singleton_queue and self.job.policy.after_same_name and self.singleton_queue[0] != self.job.id:
            return self.singleton_queue[0]
        return None

    @property
    def is_early(self) -> bool:
        return (self.job.policy.start_after or 0) > self.clock

    @property
    def next_retry_at(self) -> float | None:
        first = self.pending_order.first()
        return first[0][0] if first else None

    @property
    def may_start_tasks(self) -> bool:
        job = self.job
        return not self.lacks_os_user and not (
            job.state is JobState.CREATED
            or job.is_stopping
            or job.policy.held
            or self.awaited
            or job.policy.unmet_dependency
            or (self.singleton_queue and self.same_named_ahead)
            or self.is_early
            or self.is_behind
        )

    @property
    def awaited_service(self) -> LiveService | None:
        return next((service for service in self.needs if not service.addresses), None)

    @property
    def wants_a_slot(self) -> bool:
        if self.prefetched or (self.needs and self.awaited_service):
            return False
        is_below_limit = len(self.slots) < self.job.max_slots
        return (
            is_below_limit
            and not self.job.policy.awaits_inputs
            and self.may_start_tasks
            and self.next_attempt() is not None
        )

    @property
    def deadline(self) -> float | None:
        """When it times out: while it waits for QueueJob, or by its job timeout."""
        job = self.job
        if job.state is JobState.CREATED:
            return job.queue_by
        if job.is_stopping or job.started_at is None or job.policy.job_timeout is None or self.unconfirmed:
            return None
        return job.started_at + job.policy.job_timeout

    @property
    def next_timer(self) -> float | None:
        """When its start time, a retry delay or its deadline next passes."""
        if not (self.pending or self.job.policy.start_after):
            return self.deadline
        waits = (time for time in (self.job.policy.start_after, self.next_retry_at) if time and time > self.clock)
        return min(filter(None, (self.deadline, *waits)), default=None)

    def has_ended(self, index: int) -> bool:
        """Whether no attempt of that task is under way or still to come."""
        return not (self.is_fresh(index) or index in self.on_nodes or index in self.pending)

    def add_pending(self, attempt: Attempt) -> None:
        if self.pending is _EMPTY:
            self.pending, self.pending_order = {}, RankedSet()
        self.pending[attempt.id.task_index] = attempt
        self.pending_order.put(attempt.id.task_index, (attempt.not_before or 0,))

    def remove_pending(self, index: int) -> None:
        del self.pending[index]
        self.pending_order.discard(index)

    def note_entered(self, slot: LiveSlot, attempt: Attempt) -> None:
        self.on_nodes[attempt.id.task_index] = attempt
        if slot.record not in self.slots:
            self.slots[slot.record] = slot
            self.slots_on[slot.record.node] = self.slots_on.get(slot.record.node, 0) + 1

    def note_left(self, slot: LiveSlot, index: int) -> None:
        del self.on_nodes[index]
        if not self.on_nodes or self not in slot.queue.values():
            del self.slots[slot.record]
            self.slots_on[slot.record.node] -= 1
            if not self.slots_on[slot.record.node]:
                del self.slots_on[slot.record.node]

    def skip(self, index: int) -> None:
        self.skipped = self.skipped or {}
        self.skipped[index] = None

    def await_confirmation(self, index: int) -> None:
        self.unconfirmed = self.unconfirmed or {}
        self.unconfirmed[index] = None

    def wait_for(self, dependency: Dependency, other: "LiveJob") -> None:
        if dependency.condition is not Condition.SAME_INDEX:
            self.awaited.setdefault(dependency.job_id, []).append(dependency)
        elif not self.job.policy.has_unmet_tasks:
            self.counterparts[dependency.job_id] = other

    def settle(self, dependency: Dependency) -> None:
        self.awaited[dependency.job_id].remove(dependency)
        if not self.awaited[dependency.job_id]:
            del self.awaited[dependency.job_id]

    def has_settled(self, dependency: Dependency) -> bool:
        """Whether another job's dependency on this one has been met or has failed."""
        index, is_on_start = dependency.task_index, dependency.condition is Condition.STARTED
        if index is None:
            return is_on_start and self.job.started_at is not None
        attempt = self.on_nodes.get(index) or self.pending.get(index)
        return self.has_ended(index) or (is_on_start and attempt is not None and attempt.has_begun)

    def is_fresh(self, index: int) -> bool:
        """Whether the job has that task, and it has no attempt yet."""
        return (
            self.has_fresh_tasks and index >= self.job.next_task and index not in self.skipped and index in self.indexes
        )

    def begun(self, only: int | None) -> list[Attempt]:
        """The attempts that may be running, or that of one task."""
        if only is not None:
            return [self.on_nodes[only]] if only in self.on_nodes else []
        # Only the job's first attempt in each slot can have begun, even if no report says so yet.
        return [slot.attempts(self)[0] for slot in self.slots.values()]

    def may_use(self, node: str) -> bool:
        most = self.job.policy.max_per_node
        return most is None or self.slots_on.get(node, 0) < most

    def next_attempt(self) -> Attempt | None:
        """A task that is retried or requeued goes before one that has never been assigned."""
        if self.pending and (first := self.pending_order.first()):
            if first[0][0] <= self.clock:
                return self.pending[first[1]]
            if self.job.policy.in_order:
                return None
        if self.counterparts or self.job.policy.has_unmet_tasks:  # Its tasks become pending as they are released.
            return None
        return Attempt(AttemptId(self.job.id, self.job.next_task, 0)) if self.has_fresh_tasks else None

    def task_after(self, index: int) -> int:
        """What `job.next_task` becomes when `index` is assigned."""
        index = self.indexes.first_from(index + 1)
        while index in self.skipped:
            del self.skipped[index]
            index = self.indexes.first_from(index + 1)
        return index
