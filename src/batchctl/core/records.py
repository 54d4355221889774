"""Jobs and attempts as they are stored. They are frozen, so a commit can read them on another thread."""

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple

from batchctl.core.spec import Policy
from batchctl.core.states import JobState, TaskState


class FailureKind(StrEnum):
    EXIT_CODE = auto()
    SIGNAL = auto()
    COULD_NOT_START = auto()
    LOST = auto()
    UNSCHEDULABLE = auto()
    NEVER_QUEUED = auto()
    ABORTED = auto()


@dataclass(frozen=True, slots=True)
class Failure:
    kind: FailureKind
    message: str


@dataclass(frozen=True, slots=True)
class Job:
    id: int
    user: str
    state: JobState
    policy: Policy
    created_at: float
    queue_by: float | None = None  # set if the job was added first and queued later, or never
    started_at: float | None = None
    stopped_at: float | None = None  # when it was told to stop; its processes may go on for a while
    ended_at: float | None = None
    failure: Failure | None = None
    exit_code: int | None = None
    # Tasks from this index on have never been handed out. They are a range, not objects or rows.
    next_task: int = 0
    running: int = 0
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0

    @property
    def is_stopping(self) -> bool:
        return self.stopped_at is not None

    @property
    def unfinished(self) -> int:
        return self.policy.task_count - self.succeeded - self.failed - self.cancelled


class AttemptId(NamedTuple):
    job_id: int
    task_index: int
    number: int

    def __str__(self) -> str:
        return f"{self.job_id}.{self.task_index}.{self.number}"

    @classmethod
    def parse(cls, text: str) -> "AttemptId":
        return cls(*map(int, text.split(".")))


@dataclass(frozen=True, slots=True)
class Attempt:
    id: AttemptId
    state: TaskState = TaskState.PENDING
    node: str | None = None
    pid: int | None = None
    assigned_at: float | None = None
    started_at: float | None = None
    ended_at: float | None = None
    exit_code: int | None = None
    signal: int | None = None
    failure: Failure | None = None

    @property
    def shell_exit_code(self) -> int | None:
        return self.exit_code if self.signal is None else 128 + self.signal
