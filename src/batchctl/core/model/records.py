"""Jobs, attempts and pools as they are stored. They are frozen, so a commit can read them on another thread."""

from enum import StrEnum, auto
from typing import NamedTuple

from msgspec import Struct

from batchctl.core.model.transitions import JobState, TaskState
from batchctl.spec.limits import RESERVED_CODES
from batchctl.spec.spec import Policy

_NO_CODE, _TIMED_OUT = RESERVED_CODES


class FailureKind(StrEnum):
    EXIT_CODE = auto()
    SIGNAL = auto()
    COULD_NOT_START = auto()
    LOST = auto()
    UNSCHEDULABLE = auto()
    NEVER_QUEUED = auto()
    ABORTED = auto()
    TIMEOUT = auto()
    MEMORY_LIMIT = auto()
    OUTPUT = auto()
    JOB_TIMEOUT = auto()
    MAX_FAILURES = auto()
    DEPENDENCY = auto()
    IMAGE_NOT_FOUND = auto()
    REGISTRY_RATE_LIMIT = auto()
    IMAGE_PULL = auto()
    NO_RUNTIME = auto()
    CONTAINER_GONE = auto()
    DRAINED = auto()
    GANG = auto()
    WORKER_REPORTED = auto()
    PROTOCOL = auto()
    CRASH_LOOP = auto()
    POOL_DELETED = auto()
    DISCONNECTED = auto()
    INPUTS = auto()
    PROBE = auto()
    SERVICE_DELETED = auto()
    PREEMPTED = auto()
    STALLED = auto()
    RESULT = auto()
    REQUEUED = auto()


class Failure(Struct, frozen=True):
    kind: FailureKind
    message: str
    in_setup: bool = False


class JobKind(StrEnum):
    """What a job is for. A controller makes and manages the jobs of every kind but BATCH."""

    BATCH = auto()  # A user submitted it.
    POOL = auto()  # Its tasks are the workers of a pool.
    SCHEDULE = auto()  # It is never live, and only holds what a schedule submits.
    SERVICE = auto()  # Its tasks are the replicas of one revision of a service.


_BATCH = JobKind.BATCH  # Cached, because looking up an enum's member is slow.


class Job(Struct, frozen=True):
    id: int
    user: str
    state: JobState
    policy: Policy
    created_at: float
    total: int
    # Tasks from this index on have never been assigned. They are a range, not objects or rows.
    next_task: int
    claimed_user: str | None = None  # the name that a caller with a token gave itself
    retry_of: int | None = None
    queue_by: float | None = None  # set if the job was added first and queued later, or never
    started_at: float | None = None
    stopped_at: float | None = None  # when its stop was decided; its processes may go on for a while
    ended_at: float | None = None
    failure: Failure | None = None
    exit_code: int | None = None
    running: int = 0
    setting_up: int = 0  # of those running
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    retried: int = 0  # attempts, not tasks
    retried_by: int | None = None  # the newest job that retries it, which may have been deleted since
    is_unneeded: bool = False  # The job failed without running, because it depended on a failure that did not happen.
    warning: str | None = None  # the first that one of its attempts had
    stopped_by: str | None = None  # the user who asked for its stop
    os_user: str | None = None  # that its tasks run as; None is the server's own
    kind: JobKind = JobKind.BATCH
    owner: str = ""  # the name of the object, such as a pool, whose controller made the job
    # If set, this many tasks are kept running. They are not expected to end, and the next index replaces one that does.
    replicas: int | None = None

    @property
    def is_internal(self) -> bool:
        """Whether a controller owns the job.

        Such a job has no events, is in no listing, and is deleted when it ends.
        """
        return self.kind is not _BATCH

    @property
    def title(self) -> str:
        return f"{self.kind} {self.owner}" if self.is_internal else f"job {self.id}"

    @property
    def max_slots(self) -> int:
        return self.policy.max_slots if self.replicas is None else self.replicas

    @property
    def username(self) -> str:
        """The user's name as SkyPilot's clients see it."""
        return self.user if self.claimed_user is None else self.claimed_user

    @property
    def is_stopping(self) -> bool:
        return self.stopped_at is not None

    @property
    def unfinished(self) -> int:
        return self.total - self.succeeded - self.failed - self.cancelled


class AttemptId(NamedTuple):
    job_id: int
    task_index: int
    number: int

    def __str__(self) -> str:
        return f"{self.job_id}.{self.task_index}.{self.number}"

    @classmethod
    def parse(cls, text: str) -> "AttemptId":
        job_id, task_index, number = text.split(".")
        return tuple.__new__(cls, (int(job_id), int(task_index), int(number)))  # Twice as quick as `cls(...)`.


class Slot(Struct, frozen=True, cache_hash=True):
    """Capacity for one shape on one node. Attempts that have the same slot run one after another."""

    number: int  # unique among the slots in use, across all jobs
    node: str
    gpus: tuple[str, ...] = ()
    worker: str | None = None  # the id of the pool's worker whose capacity it uses


class StopReason(StrEnum):
    """Why one attempt is being stopped. When a whole job stops, the job's record has the reason."""

    CANCELLED = auto()
    DRAINED = auto()
    GANG = auto()  # Another task of its gang failed.
    PREEMPTED = auto()
    REQUEUED = auto()
    RETIRED = auto()  # It is a replica that its job's controller no longer needs.
    WITHDRAWN = auto()  # It is cancelled only if it has not begun.


class Attempt(Struct, frozen=True):
    id: AttemptId
    state: TaskState = TaskState.PENDING
    losses: int = 0  # how many of the task's earlier attempts were lost
    requeues: int = 0  # and how many were stopped through no fault of theirs
    not_before: float | None = None
    slot: Slot | None = None
    pid: int | None = None
    assigned_at: float | None = None
    started_at: float | None = None
    pull_started_at: float | None = None
    pulled_at: float | None = None
    set_up_at: float | None = None  # when its setup was over, which without one is when it started
    stopped_at: float | None = None  # when it was cancelled by itself, or its processes got SIGTERM
    collecting_at: float | None = None  # when its processes were gone, if it had artifacts to collect
    ended_at: float | None = None
    exit_code: int | None = None
    signal: int | None = None
    failure: Failure | None = None
    is_retried: bool = False  # another attempt follows it
    peak_memory: int | None = None
    cpu_time: float | None = None
    log_size: int | None = None  # the bytes that it had printed when it ended; None if that is not known
    log_segment: int | None = None  # the segment that has its log, if that is small
    stop_reason: StopReason | None = None
    endpoints: str | None = None  # for each service that its job needs, the HOST:PORT that it got; parted by spaces
    address: str | None = None  # HOST:PORT, if it is a service's replica and has been probed
    probe_error: str | None = None  # why its last probe did not pass
    # The user who cancelled it, or the title of the job that preempted it. The attempt that waits to follow a
    # preempted one has that title too.
    stopped_by: str | None = None
    peak_gpu_memory: int | None = None  # on any one of its GPUs
    gpu_utilization: float | None = None  # the mean over its time and its GPUs, from 0 to 1
    result: str | None = None  # a JSON object, as `runner.results` has checked it
    is_prefetched: bool = False  # It was sent to a slot that was still in use.

    @property
    def is_ready(self) -> bool:
        """Whether its setup is over, its probe passes if it has one, and it is not being stopped."""
        return self.set_up_at is not None and self.stopped_at is None and not self.probe_error

    @property
    def has_begun(self) -> bool:
        """Whether its task has started or has had an attempt end, now or before."""
        return self.started_at is not None or self.state.is_final or self.id.number > 0

    @property
    def was_stopped(self) -> bool:
        """Whether it ended because of its stop, and not by itself in the meantime."""
        kind = self.failure and self.failure.kind
        return self.state is TaskState.CANCELLED or kind in (FailureKind.PREEMPTED, FailureKind.REQUEUED)

    @property
    def restarts(self) -> int:
        return self.losses + self.requeues

    @property
    def shell_exit_code(self) -> int | None:
        return self.exit_code if self.signal is None else 128 + self.signal

    @property
    def failure_code(self) -> int:
        """The number that `retry_on` and `fail_on` are matched against."""
        if self.failure and self.failure.kind in (FailureKind.TIMEOUT, FailureKind.STALLED):
            return _TIMED_OUT  # Its exit code says only how the process took our signal.
        return self.shell_exit_code or _NO_CODE


class RecentUse(NamedTuple):
    """A user's share of the cluster, averaged over the time up to `at`."""

    share: float
    at: float


class PhaseKind(StrEnum):
    ASSIGNED = auto()
    PULL = auto()
    SETUP = auto()
    RUN = auto()
    STOPPING = auto()
    COLLECTING = auto()


class Phase(NamedTuple):
    kind: PhaseKind
    start: float
    end: float | None  # None while it lasts


def phases_of(attempt: Attempt) -> list[Phase]:
    """Those that have begun, in order. Each ends where the next starts."""
    ready_at = attempt.started_at if attempt.pull_started_at is None else attempt.pulled_at
    starts = {
        PhaseKind.ASSIGNED: attempt.assigned_at,
        PhaseKind.PULL: attempt.pull_started_at,
        PhaseKind.SETUP: None if attempt.set_up_at == ready_at else ready_at,
        PhaseKind.RUN: attempt.set_up_at,
        PhaseKind.STOPPING: attempt.stopped_at,
        PhaseKind.COLLECTING: attempt.collecting_at,
    }
    begun = {kind: start for kind, start in starts.items() if start is not None}
    ends = [*list(begun.values())[1:], attempt.ended_at]
    return list(map(Phase, begun, begun.values(), ends))
