"""What memory holds of an unfinished job: its record, its unfinished attempts, and their slots."""

import math
from collections.abc import Iterable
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


def earliest(times: Iterable[float | None]) -> float | None:
    """The first of the times that are set, if any is."""
    first = None
    for time in times:
        if time and (first is None or time < first):
            first = time
    return first


class RecentJobs(Struct, frozen=True):
    """How long the latest one-task jobs of a workload took."""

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
    used_until: float = 0  # when the last of its attempts so far ended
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
        """The attempt that runs in the slot, or is about to."""
        attempt_id, live = next(iter(self.queue.items()))
        return live.prefetched or live.on_nodes[attempt_id.task_index]

    @property
    def assigned_at(self) -> float:
        return self.first.assigned_at or 0

    @property
    def active_at(self) -> float:
        return max(self.used_since, self.used_until)

    @property
    def is_unending(self) -> bool:
        """Whether the slot's task is not expected to end."""
        return self.is_long_running or self.has_replica

    @property
    def is_being_stopped(self) -> bool:
        """Whether all its attempts are being stopped."""
        for attempt_id, live in self.queue.items():
            attempt = live.prefetched or live.on_nodes[attempt_id.task_index]
            if not (attempt.stop_reason or live.job.is_stopping or live.is_gang_failing):
                return False
        return True

    def attempts(self, only: "LiveJob | None" = None) -> list[Attempt]:
        """The slot's attempts in order: all, or only those of one job. A prefetched job has none yet."""
        return [
            live.on_nodes[attempt_id.task_index]
            for attempt_id, live in self.queue.items()
            if only in (None, live) and not live.prefetched
        ]

    def ends_by(self, now: float) -> float | None:
        """When the slot's task reaches its time limit. None without one, or if the slot may stay in use after it."""
        live, job = self.live, self.live.job
        if job.policy.time_limit is None or len(self.queue) > 1 or live.prefetches or job.is_stopping:
            return None
        end = min((self.first.started_at or self.assigned_at) + job.policy.time_limit, live.deadline or math.inf)
        return end if end > now else None


class Gang(Struct):
    """How far the tasks of a gang have got, by their indexes."""

    results: dict[int, Ended | Unstarted] = {}  # of the tasks that have left their nodes before the others
    positions: dict[int, float] = {}  # the step of the barrier at which each task waits
    is_failing: bool = False  # One task has failed, and the others are being stopped.


class LiveJob:
    """An unfinished job. Each of its tasks is untried, pending, on a node, or has ended.

    A task is untried until its first attempt is made. Such tasks are only a range, from `job.next_task` on.
    """

    __slots__ = (
        *("job", "indexes", "on_nodes", "pending", "pending_order", "skipped", "unconfirmed", "slots", "slots_on"),
        *("awaited", "same_index_jobs", "singleton_queue", "awaits_earlier_run", "services", "lacks_os_user"),
        *("timers_fired_to", "is_queued", "is_oversized", "first_timeout_at", "times_overtaken", "gang"),
        *("mean_duration", "prefetched", "needs_own_slot"),
    )

    def __init__(self, job: Job, indexes: IndexSet) -> None:
        self.job = job
        self.indexes = indexes

        # Its tasks, by index.
        self.on_nodes: dict[int, Attempt] = {}  # assigned or running
        self.pending: dict[int, Attempt] = _EMPTY  # waiting for a slot, as after a failure or a recall
        self.pending_order = _NONE_PENDING  # the pending tasks, by the end of their delay
        self.skipped: dict[int, None] = _EMPTY  # past `job.next_task`, but given an attempt out of turn
        self.unconfirmed: dict[int, None] = _EMPTY  # on nodes at a restart, and not reported on since
        self.slots: dict[Slot, LiveSlot] = {}  # the slots in which it has attempts
        self.slots_on: dict[str, int] = {}  # how many of those each node has

        # What it may have to wait for.
        self.awaited: dict[int, list[Dependency]] = {}  # the dependencies that are not settled, by the job they name
        self.same_index_jobs: dict[int, LiveJob] = {}  # the jobs whose tasks its own wait for, index by index
        self.singleton_queue: list[int] | None = None  # the ids of the live jobs with its `singleton_name`, in order
        self.awaits_earlier_run = False  # The jobs of an earlier fire of its schedule have not ended.
        self.services: tuple[LiveService, ...] = ()  # those that `policy.needs` names
        self.lacks_os_user = False  # See `inputs.os_user_assignment`.
        self.timers_fired_to = 0.0  # A `start_after` or a retry delay up to this time has passed.

        # For the scheduler.
        self.is_queued = False  # It counts against its user's limit of queued jobs.
        self.is_oversized = False  # It fitted the nodes of an earlier server, but does not fit the present ones.
        # Since it last got a slot: when its reservation first timed out, and how often it has timed out again behind
        # tasks that started after that.
        self.first_timeout_at: float | None = None
        self.times_overtaken = 0
        self.gang: Gang | None = None  # set once one task of a gang waits for the others

        # For prefetch.
        self.mean_duration = UNKNOWN_DURATION  # of its latest attempts, in seconds
        self.prefetched: Attempt | None = None  # while the whole job waits in another job's slot; it is not stored
        self.needs_own_slot = False  # It was recalled because a user changed it, and is not prefetched again.

    @property
    def is_gang_failing(self) -> bool:
        return self.gang is not None and self.gang.is_failing

    @property
    def prefetches(self) -> bool:
        """Whether its tasks are so short that several are sent to each slot at once."""
        if self.job.total <= 1 or self.mean_duration > SHORT_DURATION:
            return False
        # With either of these, how one task ends decides whether the next may start.
        if self.job.policy.in_order or self.job.policy.max_failures:
            return False
        return not (self.services and self.awaited_service)

    def is_cancelled(self, attempt: Attempt) -> bool:
        """Whether the attempt's task, or the whole job, is being stopped for good."""
        return self.job.is_stopping or attempt.stopped_at is not None

    @property
    def has_untried_tasks(self) -> bool:
        return self.job.next_task < self.indexes.stop and self.job.total > 0

    @property
    def same_named_ahead(self) -> int | None:
        """The oldest job that it waits for because of `after_same_name`."""
        if self.singleton_queue and self.job.policy.after_same_name and self.singleton_queue[0] != self.job.id:
            return self.singleton_queue[0]
        return None

    @property
    def awaits_start_time(self) -> bool:
        return (self.job.policy.start_after or 0) > self.timers_fired_to

    @property
    def next_retry_at(self) -> float | None:
        """When the delay of the first pending task ends."""
        index = self.pending_order.first()
        return None if index is None else self.pending[index].not_before

    @property
    def may_start_tasks(self) -> bool:
        """Whether nothing but capacity and its services keeps the job from starting a task."""
        job = self.job
        return not (
            job.state is JobState.CREATED
            or job.is_stopping
            or job.policy.held
            or self.lacks_os_user
            or self.awaited
            or job.policy.unmet_dependency
            or (self.singleton_queue and self.same_named_ahead)
            or self.awaits_start_time
            or self.awaits_earlier_run
        )

    @property
    def awaited_service(self) -> LiveService | None:
        """The first of its services that has no ready replica."""
        return next((service for service in self.services if not service.addresses), None)

    @property
    def wants_a_slot(self) -> bool:
        """Whether the job belongs in the queue."""
        if len(self.slots) >= self.job.max_slots or self.prefetched or self.job.policy.awaits_inputs:
            return False
        if self.services and self.awaited_service:
            return False
        return self.may_start_tasks and self.next_attempt() is not None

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
        start_after = self.job.policy.start_after
        if not (self.pending or start_after):
            return self.deadline
        delays = [time for time in (start_after, self.next_retry_at) if time and time > self.timers_fired_to]
        return earliest([self.deadline, *delays])

    def has_ended(self, index: int) -> bool:
        """Whether no attempt of that task is under way or still to come."""
        return not (self.is_untried(index) or index in self.on_nodes or index in self.pending)

    def add_pending(self, attempt: Attempt) -> None:
        if self.pending is _EMPTY:
            self.pending, self.pending_order = {}, RankedSet()
        self.pending[attempt.id.task_index] = attempt
        self.pending_order.put(attempt.id.task_index, (attempt.not_before or 0,))

    def remove_pending(self, index: int) -> None:
        del self.pending[index]
        self.pending_order.discard(index)

    def add_to_node(self, slot: LiveSlot, attempt: Attempt) -> None:
        self.on_nodes[attempt.id.task_index] = attempt
        if slot.record not in self.slots:
            self.slots[slot.record] = slot
            self.slots_on[slot.record.node] = self.slots_on.get(slot.record.node, 0) + 1

    def remove_from_node(self, slot: LiveSlot, index: int) -> None:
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
            self.same_index_jobs[dependency.job_id] = other

    def settle(self, dependency: Dependency) -> None:
        """Stops waiting for the dependency."""
        self.awaited[dependency.job_id].remove(dependency)
        if not self.awaited[dependency.job_id]:
            del self.awaited[dependency.job_id]

    def has_settled(self, dependency: Dependency) -> bool:
        """Whether another job's dependency on this one has been met or has failed."""
        index = dependency.task_index
        waits_for_start = dependency.condition is Condition.STARTED
        if index is None:
            return waits_for_start and self.job.started_at is not None
        if self.has_ended(index):
            return True
        attempt = self.on_nodes.get(index) or self.pending.get(index)
        return waits_for_start and attempt is not None and attempt.has_begun

    def is_untried(self, index: int) -> bool:
        """Whether the job has that task, and the task has no attempt yet."""
        if not self.has_untried_tasks or index < self.job.next_task:
            return False
        return index not in self.skipped and index in self.indexes

    def maybe_running(self, index: int | None) -> list[Attempt]:
        """The attempts that may be running: that of one task, or with None those of the whole job."""
        if index is not None:
            return [self.on_nodes[index]] if index in self.on_nodes else []
        # Only the job's first attempt in each slot can have begun, even if no report says so yet.
        return [slot.attempts(self)[0] for slot in self.slots.values()]

    def may_use(self, node: str) -> bool:
        """Whether `max_per_node` allows the job another slot on the node."""
        most = self.job.policy.max_per_node
        return most is None or self.slots_on.get(node, 0) < most

    def next_attempt(self) -> Attempt | None:
        """The attempt to assign next. A pending task whose delay has passed goes before an untried one."""
        if self.pending and (index := self.pending_order.first()) is not None:
            attempt = self.pending[index]
            if (attempt.not_before or 0) <= self.timers_fired_to:
                return attempt
            if self.job.policy.in_order:
                return None
        if self.same_index_jobs or self.job.policy.has_unmet_tasks:
            return None  # Such a job's tasks become pending one by one, as their dependencies are met.
        if not self.has_untried_tasks:
            return None
        return Attempt(AttemptId(self.job.id, self.job.next_task, 0))

    def task_after(self, index: int) -> int:
        """What `job.next_task` becomes when `index` is assigned."""
        index = self.indexes.first_from(index + 1)
        while index in self.skipped:
            del self.skipped[index]
            index = self.indexes.first_from(index + 1)
        return index
