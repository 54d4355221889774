"""What a user submits. These classes are stored by field name: a new field needs a default."""

from enum import StrEnum, auto

from msgspec import Struct

from batchctl.core.containers import Container, Volume
from batchctl.core.indexes import IndexSet

MILLI = 1000


class Shape(Struct, frozen=True, cache_hash=True):
    """What one task needs. Whole numbers, so that sums are exact."""

    cpu_milli: int = MILLI
    memory: int = 0
    gpu_milli: int = 0  # whole GPUs, or a part of one
    named: tuple[tuple[str, int], ...] = ()  # sorted, so that equal shapes are equal


class Retries(Struct, frozen=True):
    after_failure: int = 0
    after_loss: int = 0
    delay: float = 1.0
    max_delay: float = 300.0
    only_on: tuple[int, ...] = ()
    never_on: tuple[int, ...] = ()


class Condition(StrEnum):
    SUCCEEDED = auto()
    FAILED = auto()
    FINISHED = auto()


class Dependency(Struct, frozen=True):
    job_id: int
    condition: Condition = Condition.SUCCEEDED


class Policy(Struct, frozen=True, cache_hash=True):
    """The part of a spec that scheduling needs, and so the only part that stays in memory."""

    shape: Shape = Shape()
    priority: int = 50
    first_index: int = 0
    task_count: int = 1  # as first submitted: a job that retries another may have fewer
    max_parallel: int | None = None
    in_order: bool = False
    max_failures: int | None = None
    retries: Retries = Retries()
    job_timeout: float | None = None
    held: bool = False
    start_after: float | None = None
    after: tuple[Dependency, ...] = ()
    has_setup: bool = False

    @property
    def indexes(self) -> IndexSet:
        return IndexSet([(self.first_index, self.first_index + self.task_count)])

    @property
    def most_slots(self) -> int:
        return 1 if self.in_order else self.max_parallel or self.task_count


class Step(Struct, frozen=True):
    """Exactly one of `command`, `script` and `script_path` is set, or none in a container."""

    command: tuple[str, ...] = ()
    script: str = ""
    script_path: str = ""
    interpreter: str = ""  # for a script with no #! line; empty is the shell
    setup: bool = False
    ignore_exit_status: bool = False
    background: bool = False
    always_run: bool = False
    timeout: float | None = None
    env: dict[str, str] = {}
    secret_refs: dict[str, str] = {}
    container: Container | None = None


class JobSpec(Struct, frozen=True):
    name: str = ""
    labels: dict[str, str] = {}
    steps: tuple[Step, ...] = ()
    env: dict[str, str] = {}
    secrets: dict[str, str] = {}
    secret_refs: dict[str, str] = {}
    volumes: tuple[Volume, ...] = ()
    workdir: str = ""
    grace: float = 10.0
    timeout: float | None = None
    # Lists with an entry for each task lie apart, under these hashes.
    inputs: str | None = None
    task_env: str | None = None
    input_root: str = ""
    output_dir: str = ""
    policy: Policy = Policy()


class Inheritance(Struct, frozen=True):
    """What a task takes over from the process that submitted it. Never shown to anybody."""

    env: dict[str, str] = {}
    umask: int = 0o022
    limits: dict[str, int] = {}


class Remarks(Struct, frozen=True):
    """What `AddJob` says of a job, kept only to be given back."""

    run_timestamp: str
    resources: str
    metadata: str


class Submission(Struct, frozen=True):
    """Everything that arrives with a new job."""

    spec: JobSpec
    user: str
    inheritance: Inheritance | None = None
    request_id: str | None = None
    remarks: Remarks | None = None
    claimed_user: str | None = None
    retry_of: int | None = None
    subset: IndexSet | None = None  # the tasks to retry

    @property
    def indexes(self) -> IndexSet:
        return self.subset or self.spec.policy.indexes
