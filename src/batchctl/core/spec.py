"""What a user submits. These classes are stored by field name: a new field needs a default."""

from dataclasses import dataclass, field

MILLI = 1000


@dataclass(frozen=True, slots=True)
class Shape:
    """What one task needs, or what one node has. Whole numbers, so that sums are exact."""

    cpu_milli: int = MILLI


@dataclass(frozen=True, slots=True)
class Policy:
    """The part of a spec that scheduling needs, and so the only part that stays in memory."""

    shape: Shape = Shape()
    priority: int = 50
    task_count: int = 1


@dataclass(frozen=True, slots=True)
class Step:
    """Exactly one of `command`, `script` and `script_path` is set."""

    command: tuple[str, ...] = ()
    script: str = ""
    script_path: str = ""
    interpreter: str = ""  # for a script with no #! line; empty is the shell


@dataclass(frozen=True, slots=True)
class JobSpec:
    name: str = ""
    labels: dict[str, str] = field(default_factory=dict)
    steps: tuple[Step, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    workdir: str = ""
    grace: float = 10.0
    policy: Policy = Policy()


@dataclass(frozen=True, slots=True)
class Inheritance:
    """What a task takes over from the process that submitted it. Never shown to anybody."""

    env: dict[str, str] = field(default_factory=dict, repr=False)
    umask: int = 0o022
    limits: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Remarks:
    """What `AddJob` says of a job, kept only to be given back."""

    run_timestamp: str
    resources: str
    metadata: str


@dataclass(frozen=True, slots=True)
class Submission:
    """Everything that arrives with a new job."""

    spec: JobSpec
    user: str
    inheritance: Inheritance | None = None
    request_id: str | None = None
    remarks: Remarks | None = None
