"""What an engine tells of the attempts that it was given. Hearing a report twice does no harm."""

from dataclasses import dataclass

from batchctl.core.records import AttemptId, Failure


@dataclass(frozen=True, slots=True)
class Started:
    attempt_id: AttemptId
    time: float
    pid: int


@dataclass(frozen=True, slots=True)
class Ended:
    """Its processes are gone and its log is whole."""

    attempt_id: AttemptId
    time: float
    exit_code: int | None = None
    signal: int | None = None
    failure: Failure | None = None
    stopped: bool = False  # it ended because it was told to


@dataclass(frozen=True, slots=True)
class Adopted:
    """It was found again, still on its node."""

    attempt_id: AttemptId


@dataclass(frozen=True, slots=True)
class Unstarted:
    """It is proved that it never started, and it never will unless it is sent again."""

    attempt_id: AttemptId


Report = Started | Ended | Adopted | Unstarted
