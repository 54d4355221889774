"""Jobs and attempts as they are stored. They are frozen, so that a commit can read them on another thread."""

from enum import StrEnum, auto
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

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
    """What a job is for. Users submit BATCH jobs, and a controller owns each job of another kind."""

    BATCH = auto()
    POOL = auto()  # Its tasks are the workers of a pool.
    SCHEDULE = auto()  # It is never live, and only holds what a schedule submits.
    SERVICE = auto()  # Its tasks are the replicas of one revision of a service.


# Cached, because looking up an enum's member is slow.
_BATCH = JobKind.BATCH
_RUNNING, _SUCCEEDED, _FAILED = TaskState.RUNNING, TaskState.SUCCEEDED, TaskState.FAILED


class Job(Struct, frozen=True):
    id: int
    user: str
    state: JobState
    policy: Policy
    created_at: float
    total: int  # of tasks
    # Tasks from this index on have never been assigned. They are a range, not objects or rows.
    next_task: int
    claimed_user: str | None = None  # the name that a caller with a token gave itself
    retry_of: int | None = None
    queue_by: float | None = None  # the deadline for QueueJob, if the job came in by AddJob
    started_at: float | None = None
    stopped_at: float | None = None  # when its stop was decided; its processes may go on for a while
    ended_at: float | None = None
    failure: Failure | None = None
    exit_code: int | None = None
    running: int = 0
    setting_up: int = 0  # how many of the running tasks are still in their setup
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    retried: int = 0  # how many attempts failed and were followed by another
    retried_by: int | None = None  # the newest job that retries it, which may have been deleted since
    is_unneeded: bool = False  # The job failed without running, because it depended on a failure that did not happen.
    warning: str | None = None  # the first warning that any of its attempts reported
    stopped_by: str | None = None  # the user who asked for its stop
    os_user: str | None = None  # the OS user that its tasks run as; None is the server's own
    kind: JobKind = JobKind.BATCH
    owner: str = ""  # the name of the object, such as a pool, whose controller made the job
    # If set, this many tasks are kept running. They are not expected to end, and the next index replaces one that does.
    replicas: int | None = None

    @property
    def is_internal(self) -> bool:
        """Whether a controller owns the job. Then it has no events, is in no listing, and is deleted when it ends."""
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

    def counting(self, old: "Attempt | None", new: "Attempt") -> "Job":
        """Returns the job with its counts of tasks updated, for an attempt that now runs or has ended."""
        running, setting_up = self.running, self.setting_up
        if old and old.state is _RUNNING:
            running -= 1
            setting_up -= old.set_up_at is None
        if new.state is _RUNNING:
            return replace(self, running=running + 1, setting_up=setting_up + (new.set_up_at is None))
        if new.is_retried:
            return replace(self, running=running, setting_up=setting_up, retried=self.retried + 1)
        if new.state is _SUCCEEDED:
            return replace(self, running=running, setting_up=setting_up, succeeded=self.succeeded + 1)
        if new.state is _FAILED:
            return replace(self, running=running, setting_up=setting_up, failed=self.failed + 1)
        return replace(self, running=running, setting_up=setting_up, cancelled=self.cancelled + 1)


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
    WITHDRAWN = auto()  # It was recalled, and runs on if it has begun before the recall arrives.


class Attempt(Struct, frozen=True):
    """One try of one task."""

    id: AttemptId
    state: TaskState = TaskState.PENDING
    losses: int = 0  # how many of the task's earlier attempts were lost
    requeues: int = 0  # how many of them were stopped through no fault of their own
    not_before: float | None = None
    slot: Slot | None = None
    pid: int | None = None
    assigned_at: float | None = None
    started_at: float | None = None
    pull_started_at: float | None = None
    pulled_at: float | None = None
    set_up_at: float | None = None  # when its setup ended; with no setup, when it started
    stopped_at: float | None = None  # when this one task was cancelled, or its processes got SIGTERM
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
    endpoints: str | None = None  # one HOST:PORT for each service that its job needs, separated by spaces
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
        """Whether the task has ever started or ended, in this attempt or an earlier one."""
        return self.started_at is not None or self.state.is_final or self.id.number > 0

    @property
    def was_stopped(self) -> bool:
        """Whether it ended because of its stop, and not by itself in the meantime."""
        if self.state is TaskState.CANCELLED:
            return True
        return self.failure is not None and self.failure.kind in (FailureKind.PREEMPTED, FailureKind.REQUEUED)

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
    """The phases that the attempt has begun, in order. Each ends where the next starts."""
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
