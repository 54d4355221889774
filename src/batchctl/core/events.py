"""The facts in the history of a job. Their kinds are Qwak's; docs/concepts.md gives their order."""

from dataclasses import dataclass
from enum import StrEnum, auto

from batchctl.core.records import AttemptId, Failure
from batchctl.core.states import JobState, TaskState


class JobEventType(StrEnum):
    COMMITTED = auto()
    PREPARED = auto()
    TASKS_CREATED = auto()
    CANCELLED = auto()
    CHECK_TIMEOUT = auto()
    CHECK_FINISHED = auto()
    CLEANUP = auto()


class TaskEventType(StrEnum):
    START = auto()
    RUNNING = auto()
    CHECK_STATUS = auto()
    FINISHED = auto()
    FAILED = auto()
    CLEANUP = auto()


@dataclass(frozen=True, slots=True)
class JobEvent:
    type: JobEventType
    time: float
    job_id: int
    state: JobState
    message: str
    failures: int
    failure: Failure | None


@dataclass(frozen=True, slots=True)
class TaskEvent:
    type: TaskEventType
    time: float
    attempt_id: AttemptId
    state: TaskState
    message: str
    failures: int
    failure: Failure | None


Event = JobEvent | TaskEvent
