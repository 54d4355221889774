"""What `core` wants done: records and events to commit together, and effects to start afterwards."""

from dataclasses import dataclass, field

from batchctl.core.events import Event
from batchctl.core.records import Attempt, AttemptId, Job
from batchctl.core.spec import JobSpec, Submission


@dataclass(frozen=True, slots=True)
class Start:
    attempt: Attempt
    job: Job


@dataclass(frozen=True, slots=True)
class Stop:
    attempt_id: AttemptId


@dataclass(frozen=True, slots=True)
class Acknowledge:
    """The attempt's result is stored, so the engine may forget it."""

    attempt_id: AttemptId


Effect = Start | Stop | Acknowledge


@dataclass(slots=True)
class Decision:
    jobs: dict[int, Job] = field(default_factory=dict)
    submissions: dict[int, Submission] = field(default_factory=dict)  # of the jobs that are new
    specs: dict[int, JobSpec] = field(default_factory=dict)  # that replace the submitted ones
    attempts: dict[AttemptId, Attempt] = field(default_factory=dict)
    new_attempts: set[AttemptId] = field(default_factory=set)
    events: list[Event] = field(default_factory=list)
    effects: list[Effect] = field(default_factory=list)

    @property
    def has_writes(self) -> bool:
        return bool(self.jobs or self.attempts or self.events)
