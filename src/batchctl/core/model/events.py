"""The facts in the history of a job, a pool or a service. `compat.qwak` translates them for the wire.

Their fields are stored by position, so a new field comes last and needs a default.

`by` says who caused an event: a user, a job that preempted another, or with an empty string the server itself. It is
None in the events of format 1.
"""

from enum import StrEnum, auto

from msgspec import Struct

from batchctl.core.model.declared import Service
from batchctl.core.model.principal import Owner
from batchctl.core.model.records import Attempt, AttemptId, Failure, Job
from batchctl.core.model.transitions import JobState, TaskState
from batchctl.spec.spec import PoolRules, Shape

_FAILED = TaskState.FAILED  # Cached, because looking up an enum's member is slow.


class JobEventType(StrEnum):
    SUBMITTED = auto()
    ADMITTED = auto()  # Its spec is complete and has passed the checks.
    QUEUED = auto()
    STARTED = auto()
    HELD = auto()
    RELEASED = auto()
    UPDATED = auto()
    STOPPING = auto()
    TIMED_OUT = auto()
    ENDED = auto()
    CLEANED_UP = auto()
    DELETED = auto()


class TaskEventType(StrEnum):
    ASSIGNED = auto()
    STARTED = auto()
    ADOPTED = auto()  # A new server found it on its node.
    REQUEUED = auto()  # Its node returned it unstarted.
    EXEC = auto()  # Somebody ran a program beside it.
    SUCCEEDED = auto()
    FAILED = auto()
    CANCELLED = auto()


class PoolEventType(StrEnum):
    CREATED = auto()
    RESIZED = auto()
    SLEPT = auto()
    WOKEN = auto()
    STOPPED = auto()
    REMOVED = auto()


class ServiceEventType(StrEnum):
    CREATED = auto()
    SCALED = auto()
    UPDATING = auto()
    UPDATED = auto()
    UPDATE_FAILED = auto()
    READY = auto()
    REPLICA_FAILED = auto()
    EXEC = auto()
    SLEPT = auto()
    WOKEN = auto()
    ENDED = auto()
    REMOVED = auto()


class JobEvent(Struct, frozen=True, array_like=True, tag_field="of", tag="job"):
    type: JobEventType
    time: float
    job_id: int
    state: JobState
    message: str
    failures: int
    failure: Failure | None
    by: str | None = None
    owner: Owner | None = None  # Only in DELETED. From then on, it says who may see the job's events.

    @classmethod
    def about(cls, job: Job, kind: JobEventType, now: float, message: str, by: str) -> "JobEvent":
        owner = Owner(job.user, job.os_user) if kind is JobEventType.DELETED else None
        by = by or job.stopped_by or ""
        return cls(kind, now, job.id, job.state, message, job.failed + job.retried, job.failure, by, owner)


class TaskEvent(Struct, frozen=True, array_like=True, tag_field="of", tag="task"):
    type: TaskEventType
    time: float
    attempt_id: AttemptId
    state: TaskState
    message: str
    failures: int
    failure: Failure | None
    delay: int
    by: str | None = None

    @classmethod
    def about(
        cls, attempt: Attempt, job: Job, kind: TaskEventType, now: float, message: str, delay: int, by: str
    ) -> "TaskEvent":
        state = TaskState.PENDING if attempt.is_retried else attempt.state
        failures = attempt.id.number - attempt.requeues + (attempt.state is _FAILED)
        if not by and (attempt.stop_reason or job.stopped_by) and attempt.was_stopped:
            stopped_by = attempt.stopped_by if attempt.stop_reason else None
            by = stopped_by or job.stopped_by or ""
        return cls(kind, now, attempt.id, state, message, failures, attempt.failure, delay, by)

    @property
    def job_id(self) -> int:
        return self.attempt_id.job_id


class PoolEvent(Struct, frozen=True, array_like=True, tag_field="of", tag="pool"):
    type: PoolEventType
    time: float
    job_id: int  # that of its workers
    message: str
    failures: int
    failure: Failure | None
    user: str
    size: int
    shape: Shape
    rules: PoolRules
    by: str | None = None


class ServiceEvent(Struct, frozen=True, array_like=True, tag_field="of", tag="service"):
    type: ServiceEventType
    time: float
    job_id: int  # that of its revision
    message: str
    failure: Failure | None
    name: str
    user: str
    by: str

    @classmethod
    def about(
        cls,
        service: Service,
        kind: ServiceEventType,
        message: str,
        now: float,
        failure: Failure | None = None,
        by: str = "",
    ) -> "ServiceEvent":
        return cls(kind, now, service.revision.job_id, message, failure, service.name, service.user, by)


Event = JobEvent | TaskEvent | ServiceEvent | PoolEvent
