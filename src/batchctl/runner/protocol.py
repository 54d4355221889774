"""The messages between a server and a runner, which travel as JSON lines over a Unix socket.

For a plain task they are:

    Start         to the runner: a `Launch`, which a job's attempts share, and an `Assignment` for each attempt
    Started       from the runner, when the process runs
    Printed       from the runner, for each piece of a small log
    Ended         from the runner, when all its processes are gone
    Acknowledge   to the runner, when the server has committed that result

A server adopts the runners that older ones left, so these messages must stay readable across versions. VERSION rises
when an older server could misread a newer runner. Only `Start` may change freely, since new work goes to a runner that
the server has started itself. The exception is a pool's task, which goes to the runner of its worker.
"""

from typing import Any, Literal, NotRequired, TypedDict

from batchctl.buckets.credentials import Access
from batchctl.runner.launch_options import (
    ArtifactPattern,
    FileNames,
    Probe,
    SandboxPlan,
    TimeoutWarning,
    Transfer,
    WorkerRules,
)

VERSION = 1

# In the directory of one runner.
SOCKET = "socket"
USER = "user"  # a UserRecord, if it runs as another OS user than its server
JOURNAL = "journal"
TRANSFERS = "transfers"  # the socket on which its server answers `runner.transfers.server`
SCRIPTS = "scripts"
SANDBOXES = "enclosures"  # with a directory for each attempt that has containers or volumes

# Every process of an attempt inherits this variable, whose value names the runner and the attempt.
MARKER = "BATCHCTL_ATTEMPT"
# Its value in a server that a task started by calling batchctl. That server is not the task's to end.
NOBODY = "none"
GPUS_VARIABLE = "CUDA_VISIBLE_DEVICES"
HOSTS_VARIABLE = "BATCH_HOSTS_FILE"  # The runner sets it, as it writes that file.
RESULT_VARIABLE = "BATCH_RESULT"  # The runner sets it, as it reads that file.

HOST_VARIABLE, PORT_VARIABLE = "BATCH_HOST", "BATCH_PORT"  # where a service's replica is to listen

WORKER_FD = 3  # on which a pool's worker asks for tasks


class UserRecord(TypedDict):
    """The file USER, which tells a runner as which OS user to run."""

    user: list[Any]  # the fields of an OsUser
    files: str  # the directory that has its journal, scripts and containers, since it cannot write in its own
    logs: str  # the directory below which the logs of all its attempts lie


# From the server to the runner.


class Step(TypedDict):
    """One process of a task, or a barrier. A process has a `command`, a `script` or a `script_path`."""

    command: list[str]
    script: str
    script_path: str
    interpreter: str
    setup: bool
    ignore_exit_status: bool
    background: bool
    always_run: bool
    timeout: float | None
    env: dict[str, str]
    barrier: str | None
    arguments: NotRequired[list[str]]


class PlainOptions(TypedDict):
    """Each is copied from the field of the job's spec that has the same name."""

    grace: float
    timeout: float | None
    stall_timeout: float | None
    stdin: NotRequired[bool]
    tty: NotRequired[bool]
    unreadable_stdin: NotRequired[bool]
    input_root: str


class Launch(PlainOptions):
    """What the attempts of a job have in common. `app.launching` builds it, and engines pass it on."""

    steps: list[Step]
    env: dict[str, str]
    workdir: str
    is_scratch: bool  # The job named no working directory, and got one in the server's home.
    umask: int
    limits: dict[str, int]  # the submitter's soft resource limits
    memory: int  # the limit in bytes, or 0
    env_patterns: NotRequired[dict[str, str]]  # variables that are filled in from the others by `str.format_map`
    files: NotRequired[FileNames | None]
    warning: NotRequired[TimeoutWarning | None]
    needs_run_log: NotRequired[bool]  # The log of task 0's first attempt must be a file, however small it is.
    sandbox: NotRequired[SandboxPlan | None]  # its containers and volumes

    # Outputs, artifacts and transfers.
    output_dir: str  # empty if its tasks have no outputs
    run: str  # the same for a job and its retries, and for no other
    shared_since: float | None  # when the job started, if it has several tasks
    artifacts: list[ArtifactPattern]
    max_artifacts_size: int
    home: str  # the server's, from which nothing is collected
    transfer: Transfer | None
    has_own_output_dir: bool  # The runner has given one attempt a directory, from which it is stored.
    bucket_access: NotRequired[Access]  # empty unless it names a bucket

    # Gangs, pools and services.
    is_gang: bool  # Its attempts come in one call, in the order of their ranks.
    leader_only: NotRequired[bool]
    worker: WorkerRules | None  # set if they are the workers of a pool
    probe: NotRequired[Probe | None]  # set if they are the replicas of a service

    # For the engine. Of these, the runner reads only the shape's CPUs.
    shape: dict[str, object]  # the fields of a `Shape`
    os_user: NotRequired[str | None]  # whose runner the engine must choose
    is_pinned: bool  # New slots must be on the nodes that they name. Otherwise the engine may choose.


class Assignment(TypedDict):
    """What differs between the attempts of a job."""

    id: str  # JOB.TASK.ATTEMPT
    slot: str  # Attempts with the same slot run one after another, in the order in which they were sent.
    env: dict[str, str]  # overrides the launch's, and is overridden by a step's
    identity: dict[str, str]  # the variables that nothing overrides, such as BATCH_TASK_INDEX
    log: str  # the path that its log gets, unless that stays small
    output: str  # its path below `output_dir`
    hosts: list[str]  # of its gang
    upcoming_input: NotRequired[str]  # of the task that will probably follow it
    is_prefetched: NotRequired[bool]  # It was put behind another in its slot, and so begins only with a mark.
    is_for_worker: bool  # If so, `slot` is the id of the worker that runs the attempt.


class LogLimits(TypedDict):
    cap: int
    disk_floor: int


class Start(TypedDict):
    """Attempts of one job. Each begins when its slot is free."""

    type: Literal["start"]
    launch: Launch
    log_limits: LogLimits
    assignments: list[Assignment]


class Recall(TypedDict):
    """Asks for `Unstarted`, unless the attempt has begun."""

    type: Literal["recall"]
    id: str


class Signal(TypedDict):
    type: Literal["signal"]
    id: str
    number: int
    target: NotRequired[str]  # all, command or execs


class Pass(TypedDict):
    """Lets the attempt go on, if it waits at the barrier that is this step."""

    type: Literal["pass"]
    id: str
    step: int


class Stop(TypedDict):
    type: Literal["stop"]
    id: str


class Acknowledge(TypedDict):
    type: Literal["acknowledge"]
    ids: list[str]
    erase: NotRequired[bool]  # Asks for one `Erased`, once the journal has nothing of any acknowledged attempt.


class Erased(TypedDict):
    """The answer to an `Acknowledge` with `erase`. `RunnerHandle` consumes it, so it is not among `FromRunner`."""

    type: Literal["erased"]


class WatchLog(TypedDict):
    """Asks for one `LogGrew`, as soon as the log is longer than `size`."""

    type: Literal["watch_log"]
    id: str
    size: int


# From the runner to the server.


class Started(TypedDict):
    type: Literal["started"]
    id: str
    time: float
    pid: int


class Pull(TypedDict):
    """Sent when the pull of an attempt's images begins, and again when it has succeeded."""

    type: Literal["pull"]
    id: str
    time: float
    end: float | None


class SetUp(TypedDict):
    type: Literal["set_up"]
    id: str
    time: float


class Probed(TypedDict):
    """Sent whenever the result of a replica's probe changes."""

    type: Literal["probed"]
    id: str
    time: float
    address: str
    error: str  # empty if it has passed


class AtBarrier(TypedDict):
    type: Literal["at_barrier"]
    id: str
    step: int


class Printed(TypedDict):
    """A piece of a log that is too small for a file of its own."""

    type: Literal["printed"]
    id: str
    offset: int
    text: str  # a character for each byte
    time: float  # 0 if it came at about the time of the piece before


class Unstarted(TypedDict):
    """The attempt has not begun, and never will in this runner."""

    type: Literal["unstarted"]
    id: str


FailureKind = Literal[
    "exit_code",
    "signal",
    "could_not_start",
    "lost",
    "timeout",
    "stalled",
    "memory_limit",
    "output",
    "result",
    "worker_reported",
    "protocol",
    "probe",
    "image_not_found",
    "registry_rate_limit",
    "image_pull",
    "no_runtime",
    "container_gone",
    "disconnected",
]


class Failure(TypedDict):
    kind: FailureKind
    message: str
    in_setup: bool


class Ended(TypedDict):
    """An attempt's result."""

    type: Literal["ended"]
    id: str
    time: float
    exit_code: int | None
    signal: int | None
    failure: Failure | None
    stopped: bool  # The server asked for that.
    warned_at: float | None  # when its processes got SIGTERM
    collecting_at: float | None  # when the collection of its artifacts began
    peak_memory: int | None
    cpu_time: float | None
    warning: NotRequired[str]
    result: NotRequired[str]  # a JSON object
    log_size: NotRequired[int]
    # These two stand in for a `Started` that was not sent, as the attempt ended so soon.
    started_at: NotRequired[float]
    pid: NotRequired[int]


Progress = Started | Pull | SetUp | Probed | AtBarrier | Printed | Ended


class LogGrew(TypedDict):
    type: Literal["log_grew"]
    id: str


class Hello(TypedDict):
    """The runner's first message to a server: every attempt whose result is not acknowledged yet."""

    type: Literal["hello"]
    version: int
    attempts: list[str]
    reports: list[Progress]


ToRunner = Start | Stop | Recall | Signal | Pass | Acknowledge | WatchLog
FromRunner = Hello | Progress | Unstarted | LogGrew


def marker(runner: str, attempt_id: str) -> str:
    return f"{runner}/{attempt_id}"
