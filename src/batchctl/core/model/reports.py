"""What an engine reports about its attempts. A repeated report does no harm."""

from msgspec import Struct

from batchctl.core.model.records import AttemptId, Failure


class Started(Struct, frozen=True):
    attempt_id: AttemptId
    time: float
    pid: int | None


class Pull(Struct, frozen=True):
    """The attempt's images are being pulled, or have been if `end` is set."""

    attempt_id: AttemptId
    time: float
    end: float | None


class SetUp(Struct, frozen=True):
    """The attempt's setup steps have succeeded."""

    attempt_id: AttemptId
    time: float


class Probed(Struct, frozen=True):
    """The result of the probe of a service's replica has changed."""

    attempt_id: AttemptId
    time: float
    address: str
    error: str  # empty if it has passed


class AtBarrier(Struct, frozen=True):
    """The attempt has reached the barrier at this step, and waits there for a `Pass` order."""

    attempt_id: AttemptId
    step: int


class Printed(Struct, frozen=True):
    """A piece of a log that is too small for a file of its own. `core` has no use for it."""

    attempt_id: AttemptId
    offset: int
    data: bytes
    time: float  # when it arrived, or 0 if that was at about the time of the piece before


class Ended(Struct, frozen=True):
    """The attempt's processes are gone and its log is complete."""

    attempt_id: AttemptId
    time: float
    exit_code: int | None = None
    signal: int | None = None
    failure: Failure | None = None
    stopped: bool = False  # it ended because it was stopped
    warned_at: float | None = None  # when its processes got SIGTERM, if they had to
    collecting_at: float | None = None  # when the collection of its artifacts began
    peak_memory: int | None = None
    cpu_time: float | None = None
    warning: str | None = None  # for its job
    result: str | None = None
    log_size: int | None = None
    started: Started | None = None  # if that was not reported by itself


class Placed(Struct, frozen=True):
    """The engine has put the attempt's slot on another node than the scheduler chose, or given it other GPUs."""

    attempt_id: AttemptId
    node: str
    gpus: tuple[str, ...]


class Adopted(Struct, frozen=True):
    """The attempt was found on its node again, as after a restart of the server."""

    attempt_id: AttemptId


class Unstarted(Struct, frozen=True):
    """The attempt provably never started, and will not start unless it is sent again."""

    attempt_id: AttemptId


Progress = Started | Pull | SetUp | Probed | AtBarrier | Printed | Ended
Report = Progress | Placed | Adopted | Unstarted
