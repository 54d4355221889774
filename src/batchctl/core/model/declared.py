"""The objects that users declare, as they are stored: pools, services, schedules and limits."""

from enum import StrEnum, auto
from typing import NamedTuple, Protocol

from msgspec import Struct

from batchctl.core.model.records import AttemptId, Failure
from batchctl.spec.schedules import ScheduleRules
from batchctl.spec.spec import Policy, PoolRules, ServiceRules, Submission


class Declared(Protocol):
    """A frozen record that a user declares and a controller looks after. Each such class has one table."""

    @property
    def name(self) -> str: ...

    @property
    def key(self) -> int | str:
        """The primary key of its row."""


class Pool(Struct, frozen=True):
    """A pool as its user declared it, with what `controllers.pools` has observed since."""

    rules: PoolRules
    size: int
    job_id: int  # the job whose tasks are its workers
    is_asleep: bool = False
    failure: Failure | None = None  # why it has stopped
    idle_since: float | None = None  # only with an idle timeout
    backoff_until: float | None = None  # No worker starts before then.
    last_crash: Failure | None = None
    crashes: int = 0  # how many workers have crashed since a worker last took a task
    losses: int = 0  # how many were lost soon after their start, since a worker last answered a task
    failed_starts: int = 0  # how many crashed before they were ready, since all workers were last ready

    @property
    def name(self) -> str:
        return self.rules.name

    @property
    def key(self) -> int:
        return self.job_id

    @property
    def is_up(self) -> bool:
        return not self.is_asleep and self.failure is None


class Revision(Struct, frozen=True):
    """One version of a service's spec."""

    number: int
    job_id: int  # the job that has this spec, and whose tasks are the replicas
    port: int  # 0 if each replica gets a free one


class ReplicaFailure(Struct, frozen=True):
    revision: Revision
    attempt_id: AttemptId | None  # None if the replica could not be placed
    failure: Failure
    time: float

    def __str__(self) -> str:
        which = f"replica {self.attempt_id.task_index}" if self.attempt_id else "a replica"
        return f"{which} failed: {self.failure.message}"


class Service(Struct, frozen=True):
    """A service as its user declared it, with what `controllers.services` has observed since."""

    name: str  # NAME, or NAME@ID for a service of the pipeline ID
    user: str
    os_user: str | None
    created_at: float
    size: int
    idle_timeout: float | None
    revision: Revision  # the one that the replicas are to have
    last_revision: int = 1  # the highest number that a revision has had
    fallback: Revision | None = None  # during an update, the revision to go back to if it fails
    retired: tuple[Revision, ...] = ()  # old revisions that still have replicas, or the log of a failure
    displaced: int = 0  # how many old replicas must go before their successors are ready, for lack of capacity
    blocked_since: float | None = None  # Its next new replica has waited for other jobs' tasks since then.
    is_asleep: bool = False
    idle_since: float | None = None  # only with an idle timeout
    is_serving: bool = False  # It has a replica that has been ready.
    crashes: int = 0  # how many replicas have failed since one last stayed ready for a minute
    restarts: int = 0
    backoff_until: float | None = None
    last_failure: ReplicaFailure | None = None
    failed_update: ReplicaFailure | None = None
    pipeline_id: int | None = None
    has_failed_job: bool = False  # A job of its pipeline has failed, so the pipeline may be retried.
    ended_at: float | None = None  # when its pipeline ended

    @property
    def title(self) -> str:
        return f"service {self.name}"

    @property
    def key(self) -> str:
        return self.name

    @property
    def is_up(self) -> bool:
        return not self.is_asleep and self.ended_at is None

    @property
    def revisions(self) -> list[Revision]:
        """The wanted revision, and then the older ones."""
        if self.fallback:
            return [self.revision, self.fallback, *self.retired]
        return [self.revision, *self.retired]


class FireOutcome(StrEnum):
    SUBMITTED = auto()
    SKIPPED = auto()
    MISSED = auto()
    REFUSED = auto()


class Fire(Struct, frozen=True, omit_defaults=True):
    """One time at which a schedule was due, or several in a row that made no job for the same reason."""

    outcome: FireOutcome
    time: int
    last_time: int
    count: int | None = 1  # None if there were too many to count
    reason: str = ""  # why it made no job
    first_job_id: int = 0
    job_count: int = 0
    is_triggered: bool = False
    number: int = 0  # rises from 1 in each schedule

    @property
    def job_ids(self) -> range:
        return range(self.first_job_id, self.first_job_id + self.job_count)


class Schedule(Struct, frozen=True, omit_defaults=True):
    """A schedule as its user declared it, with how far `controllers.schedules` has fired it."""

    id: int  # Unlike its name, it is never used again.
    rules: ScheduleRules
    user: str
    os_user: str | None
    created_at: float
    template_ids: tuple[int, ...]  # the internal jobs that hold what each fire submits
    summary: str
    is_paused: bool = False
    next_time: int | None = None
    fired_to: int = 0  # No time up to this one fires again.
    caught_up_to: int = 0  # The fires from `next_time` to this one were missed, and still get their jobs.
    last_fire: Fire | None = None
    last_trigger: tuple[str, Fire] | None = None  # with its request id
    services: tuple[ServiceRules, ...] = ()  # of its pipeline. The last of `template_ids` hold their replicas' specs.

    @property
    def name(self) -> str:
        return self.rules.name

    @property
    def key(self) -> int:
        return self.id

    @property
    def title(self) -> str:
        return f"schedule {self.name}"


class Limit(Struct, frozen=True, omit_defaults=True):
    """The most that one user may hold at once, or ask for. None is no limit."""

    cpu_milli: int | None = None
    gpu_milli: int | None = None
    memory: int | None = None
    queued: int | None = None
    priority: int | None = None
    timeout: float | None = None


class Footprint(NamedTuple):
    """What a service holds while it is up."""

    name: str
    user: str
    policy: Policy  # of each replica
    size: int


class NewService(NamedTuple):
    """A service that is about to be created or updated."""

    rules: ServiceRules
    submission: Submission  # of its replicas

    @property
    def footprint(self) -> Footprint:
        return Footprint(self.rules.name, self.submission.user, self.submission.spec.policy, self.rules.replicas)
