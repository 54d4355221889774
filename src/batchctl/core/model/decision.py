"""What `core` hands to the server, and what it gets from the store.

A `Decision` has the records and events to commit together, and the orders for the engine that follow the commit.
"""

from collections.abc import Callable, Sequence

from msgspec import Struct

from batchctl.core.model.cluster import Drain
from batchctl.core.model.declared import Declared, Fire, Limit
from batchctl.core.model.events import Event
from batchctl.core.model.records import Attempt, AttemptId, Job, RecentUse, Slot
from batchctl.spec.indexes import IndexSet
from batchctl.spec.spec import JobSpec, SignalTarget, Submission


class Stop(Struct, frozen=True):
    attempt_id: AttemptId


class Recall(Struct, frozen=True):
    """Asks the node to return the attempt as unstarted, unless it has begun."""

    attempt_id: AttemptId


class Signal(Struct, frozen=True):
    attempt_id: AttemptId
    number: int
    target: SignalTarget = SignalTarget.ALL


class Pass(Struct, frozen=True):
    """Lets the attempt continue past the barrier at this step."""

    attempt_id: AttemptId
    step: int


Order = Stop | Recall | Signal | Pass


class Alert(Struct, frozen=True):
    """A failure of a service or a schedule, for the notifiers that its spec names."""

    kind: str  # "service" or "schedule"
    name: str
    user: str
    notify: tuple[str, ...]
    message: str
    attempt_id: AttemptId | None = None  # whose log explains it
    os_user: str | None = None


class Decision(Struct):
    """Everything that one commit stores, and what the engine is told afterwards."""

    # To commit.
    jobs: dict[int, Job] = {}
    submissions: dict[int, Submission] = {}  # of new jobs
    specs: dict[int, JobSpec] = {}  # specs that replace the submitted ones
    lists: dict[str, list[bytes]] = {}  # the lists that those submissions and specs name, in chunks
    attempts: dict[AttemptId, Attempt] = {}
    prefetched_jobs: dict[int, Slot | None] = {}  # the slot in which each now waits; None if it no longer does
    declared: dict[tuple[type[Declared], int | str], Declared | None] = {}  # by class and key; None removes one
    fires: list[tuple[int, Fire]] = []  # each with its schedule's id
    deleted: set[int] = set()  # the ids of jobs
    totals: dict[str, int | None] = {}  # of named resources; None deletes one
    drains: dict[str, Drain | None] = {}  # by node; None ends one
    limits: dict[str, Limit | None] = {}  # by user; None removes one
    recent_use: dict[str, RecentUse] = {}  # by user; it changes only when an attempt ends
    events: list[Event] = []
    alerts: list[Alert] = []  # Each comes with a change to `declared`.
    extra_rows: list[tuple[str, dict[str, object]]] = []  # by table name, for tables that `core` does not know
    # To send to the engine afterwards, in this order.
    acknowledged: list[AttemptId] = []  # The results of these are stored, so the engine may forget them.
    orders: list[Order] = []
    starts: dict[int, list[Attempt]] = {}  # by job, which is in `jobs` or else in `prefetched_jobs`
    pinned: set[int] = set()  # the jobs whose new slots must be on the nodes that the scheduler chose

    def attempts_of(self, job_id: int, index: int | None) -> list[Attempt]:
        """The attempts of one task, or with None those of the whole job."""
        of_job = (attempt for attempt in self.attempts.values() if attempt.id.job_id == job_id)
        return [attempt for attempt in of_job if index in (None, attempt.id.task_index)]

    def recall(self, attempt_ids: Sequence[AttemptId]) -> None:
        """Recalls attempts that are in the order of their slot: the last first, or one recall could start the next."""
        self.orders += [Recall(attempt_id) for attempt_id in reversed(attempt_ids)]

    @property
    def retried(self) -> dict[int, int]:
        """Maps each job that a new job retries to the new job's id."""
        return {new.retry_of: job_id for job_id, new in self.submissions.items() if new.retry_of}

    @property
    def has_writes(self) -> bool:
        return bool(
            self.jobs
            or self.prefetched_jobs
            or self.declared
            or self.deleted
            or self.totals
            or self.drains
            or self.limits
            or self.events
        )


class LiveRecords(Struct, frozen=True):
    """What a new server reads from the store to continue where the last one stopped."""

    last_job_id: int = 0
    jobs: list[Job] = []
    subsets: dict[int, IndexSet] = {}  # the tasks of each job that retries another
    attempts: list[Attempt] = []  # the unfinished ones, and all from their job's `next_task` on
    totals: dict[str, int] = {}
    drains: dict[str, Drain] = {}
    last_internal_id: int = 0
    declared: list[Declared] = []
    limits: dict[str, Limit] = {}
    recent_use: dict[str, RecentUse] = {}
    prefetched_jobs: dict[int, Slot] = {}


class Lookups(Struct):
    """What `core` asks of the server, since memory does not hold it. The defaults know of no earlier decision."""

    read_submission: Callable[[int], Submission] = dict[int, Submission]().__getitem__
    # Given a job, and a task or None for all, it returns the latest attempts that earlier decisions have left.
    read_attempts: Callable[[int, int | None], list[Attempt]] = lambda job_id, index: []
    # Given the numbers of live and of new jobs, it raises if the server's settings allow no more.
    check_submission_limits: Callable[[int, int], None] = lambda live, new: None
