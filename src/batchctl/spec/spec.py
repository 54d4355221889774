"""What a user submits, as the server holds and stores it.

These classes are stored by field name, most of them without the fields that have their default. So a default here
says what a stored job means by leaving the field out: a new field needs one, and none may ever change. The defaults
that new jobs get are in `spec.options`, and those may change.
"""

import shlex
from collections.abc import Mapping
from enum import StrEnum, auto
from functools import lru_cache
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from batchctl import units
from batchctl.errors import quoted
from batchctl.spec.indexes import IndexSet
from batchctl.spec.sweeps import Sweep

JOB_WORKDIR = "."
# Cloud Batch's machines list a gang's hosts here. As the source of a container's volume, it means the gang's file.
CLOUD_BATCH_HOSTS_FILE = "/etc/cloudbatch-taskgroup-hosts"
_MODES = {"ro", "rw", "z", "Z", "cached", "delegated", "consistent"}  # The last three matter only on macOS.
MILLI = 1000
SCHEDULED_TIME_VARIABLE = "BATCH_SCHEDULED_TIME"
ENDED_JOB_VARIABLE = "BATCH_ENDED_JOB_ID"
# The chunks of the lists that a spec names, by hash.
Lists = Mapping[str, list[bytes]]
_SUMMARY_LENGTH = 200


class Container(Struct, frozen=True):
    image: str
    entrypoint: str = ""
    volumes: tuple[str, ...] = ()
    workdir: str = ""
    options: tuple[str, ...] = ()
    no_network: bool = False
    username: str = ""
    password: str = ""
    username_ref: str = ""
    password_ref: str = ""
    internal_network: bool = False

    @classmethod
    def of_job(cls, image: str) -> Self:
        """What a job's `image` is short for."""
        return cls(image, workdir=JOB_WORKDIR)


class Volume(Struct, frozen=True):
    source: str  # empty for a new directory
    mount_path: str
    read_only: bool = False
    copy: bool = False

    @property
    def is_remote(self) -> bool:
        """The server's configuration says where it is."""
        return "://" in self.source and not self.source.startswith("/")


class BindMount(Struct, frozen=True):
    """One of a container's `volumes`."""

    source: str  # a path as the steps with no container see it, or a name for a directory that the task's steps share
    target: str
    read_only: bool
    relabel: str  # for SELinux: z lets every container use it, and Z only this one

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises ValueError."""
        source, *rest = text.split(":")
        target, modes = rest[0] if rest else source, set(rest[1].split(",")) if rest[1:] else set()
        if not source or len(rest) > 2 or not target.startswith("/") or not target.strip("/") or modes - _MODES:
            raise ValueError(f"{quoted(text)} is not a volume. Write it as PATH:/PATH_INSIDE, maybe with :ro.")
        relabel = "Z" if "Z" in modes else "z" if "z" in modes else ""
        # With one path alone, Docker gives a new and empty directory.
        return cls(source if rest else target.replace("/", "_"), target, "ro" in modes, relabel)


class Requirement(Struct, frozen=True):
    """A node's label must have one of the values, or with `is_negated` none of them."""

    key: str
    values: tuple[str, ...]
    is_negated: bool = False

    def __str__(self) -> str:
        return f"{self.key}{'!=' if self.is_negated else '='}{','.join(self.values)}"


class Shape(Struct, frozen=True, cache_hash=True, omit_defaults=True):
    """What one task needs. Whole numbers, so that sums are exact."""

    cpu_milli: int = MILLI
    memory: int = 0
    gpu_milli: int = 0  # whole GPUs, or a part of one
    named: tuple[tuple[str, int], ...] = ()  # sorted, so that equal shapes are equal
    require: tuple[Requirement, ...] = ()  # sorted too, and one for each key
    gpu_memory: int = 0  # on each of its GPUs
    gpu_type: str = ""  # see `spec.gpu_types`
    whole_node: bool = False  # It fits only on a node that has exactly its CPUs. See `Ledger.sized`.

    @property
    def gpus_in_words(self) -> str:
        """As in "2 GPUs of the type A100 with 20GiB free"."""
        count = self.gpu_milli / MILLI
        amount = f"{units.number(count)} of a GPU" if count < 1 else units.count(count, "GPU")
        model = f" of the type {self.gpu_type}" if self.gpu_type else ""
        return amount + model + (f" with {units.size(self.gpu_memory)} free" if self.gpu_memory else "")

    def accepts(self, labels: Mapping[str, str]) -> bool:
        return not self.require or all((labels.get(one.key) in one.values) != one.is_negated for one in self.require)


class Placement(StrEnum):
    PACK = auto()
    SPREAD = auto()


class SignalTarget(StrEnum):
    ALL = auto()
    COMMAND = auto()
    EXECS = auto()


class Retries(Struct, frozen=True, omit_defaults=True):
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
    UNSUCCESSFUL = auto()
    STARTED = auto()
    SAME_INDEX = auto()

    @property
    def verb(self) -> str:
        return _VERBS[self]


_VERBS = {
    Condition.SUCCEEDED: "succeed",
    Condition.FAILED: "fail",
    Condition.FINISHED: "finish",
    Condition.UNSUCCESSFUL: "fail or be cancelled",
    Condition.STARTED: "start",
    Condition.SAME_INDEX: "succeed, task by task",
}


class Dependency(Struct, frozen=True):
    job_id: int
    condition: Condition = Condition.SUCCEEDED
    task_index: int | None = None
    delay: float = 0.0

    @property
    def subject(self) -> str:
        return f"job {self.job_id}" if self.task_index is None else f"task {self.task_index} of job {self.job_id}"

    @property
    def is_about_tasks(self) -> bool:
        return self.task_index is not None or self.condition is Condition.SAME_INDEX


class PipelineMembership(Struct, frozen=True):
    """A job's place in a pipeline. A job that retries it has the same."""

    pipeline_id: int
    position: int
    after: tuple[tuple[int, Condition], ...] = ()  # the positions that it follows, which are all lower
    notify: tuple[str, ...] = ()  # the notifiers that all of the jobs name, which report on the pipeline as a whole


class PoolRules(Struct, frozen=True):
    name: str
    idle_timeout: float | None = None
    start_timeout: float = 600.0
    recycle_after: int = 0  # tasks; 0 is never
    model_id: str = ""
    build_id: str = ""
    client_timeout: float | None = None  # set for an executor's pool, which is removed when its client has gone


class ServiceRules(Struct, frozen=True):
    """The part of a service's spec that can change without new replicas."""

    name: str
    replicas: int
    idle_timeout: float | None


class Probe(Struct, frozen=True):  # Runners are sent every field.
    """Where a service's replica listens, and how it shows that it is ready."""

    port: int = 0  # 0 is a free one
    ready_http: str = ""
    ready_tcp: bool = False
    ready_exec: str = ""
    ready_body: str = ""
    ready_headers: dict[str, str] = {}
    ready_delay: float = 0.0
    ready_period: float = 2.0
    ready_timeout: float = 10.0
    ready_failures: int = 3
    start_timeout: float | None = None


def service_variable(name: str) -> str:
    """In which a task gets the address of a service that it needs."""
    return f"BATCH_SERVICE_{name.upper().replace('-', '_')}"


class Policy(Struct, frozen=True, cache_hash=True, omit_defaults=True):
    """The part of a spec that scheduling needs, and so the only part that stays in memory."""

    shape: Shape = Shape()
    priority: int = 50
    first_index: int = 0
    task_count: int = 1  # as first submitted: a job that retries another may have fewer
    task_indexes: str = ""  # set if they have gaps, or choose among the points of a sweep
    max_parallel: int | None = None
    in_order: bool = False
    max_failures: int | None = None
    retries: Retries = Retries()
    job_timeout: float | None = None
    held: bool = False
    start_after: float | None = None
    after: tuple[Dependency, ...] = ()
    after_any: bool = False
    after_same_name: bool = False
    wait_if_unmet: bool = False
    singleton_name: str = ""  # its name, if it has `after_same_name` or a later job that has waits for it
    # The state of `after`, where a restarted server could not work it out from the other jobs.
    is_after_met: bool = False  # with `after_any`
    unmet_dependency: int = 0  # with `wait_if_unmet`: the job that did not meet it
    has_unmet_tasks: bool = False  # No task starts that still waits for one of the same index.
    has_setup: bool = False
    is_gang: bool = False
    leader_only: bool = False
    is_interactive: bool = False  # It has a caller's stdin or terminal, which no second attempt could get again.
    placement: Placement | None = None
    max_per_node: int | None = None
    pool: str = ""  # whose workers do its tasks
    is_open: bool = False  # It may gain tasks, and so does not end with its last. See `core.executors`.
    needs: tuple[str, ...] = ()  # the names of services
    membership: PipelineMembership | None = None
    notify: tuple[str, ...] = ()  # the names of notifiers
    notify_on: tuple[str, ...] = ()  # what they report of this job, if not what each was created for
    schedule: str = ""  # that made it
    takes_turns: bool = False  # It waits until the jobs of that schedule's earlier fires have ended.
    has_follow_up: bool = False  # Its spec has `on_failure` or `on_success`.
    awaits_inputs: bool = False  # The server has yet to list its `each_file` or `each_line`.
    time_limit: float | None = None  # Set at admission: see `JobSpec.time_limit`.
    preemptible: bool = False
    held_by: str = ""  # the administrator whose hold the job's user cannot release
    # Set at admission, from the user's limit or the server's default, where the spec sets no such bound on attempts.
    imposed_timeout: float | None = None
    imposed_memory: int | None = None

    @property
    def indexes(self) -> IndexSet:
        return _indexes(self.first_index, self.task_count, self.task_indexes)

    @property
    def min_slots(self) -> int:
        return self.task_count if self.is_gang else 1

    @property
    def max_slots(self) -> int:
        return 1 if self.in_order else self.max_parallel or self.task_count


@lru_cache(maxsize=1024)
def interned(policy: Policy) -> Policy:
    """Interns the policy. Thousands of waiting jobs usually have only a few distinct ones."""
    return policy


@lru_cache(maxsize=1024)
def _indexes(first: int, count: int, text: str) -> IndexSet:
    return IndexSet.parse(text) if text else IndexSet([(first, first + count)])


class Step(Struct, frozen=True):  # Runners are sent every field.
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
    barrier: str | None = None  # its name, if the step is one and runs nothing
    arguments: tuple[str, ...] = ()  # of its script


class JobSpec(Struct, frozen=True, omit_defaults=True):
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
    stall_timeout: float | None = None
    # The lists that have an entry for each task are stored separately, under these hashes.
    inputs: str | None = None
    task_env: str | None = None
    calls: str = ""  # names the list of an executor's calls, which grows and so has no hash
    snapshot: str | None = None  # the hash of the working directory's snapshot, if it is copied to the nodes
    # The hashes of the trees that the submitter has sent.
    workdir_tree: str = ""
    input_tree: str = ""
    store_outputs: bool = False  # as blobs, and not in `output_dir`
    input_root: str = ""
    output_dir: str = ""
    artifacts: tuple[str, ...] = ()
    trace: dict[str, str] = {}  # TRACEPARENT and TRACESTATE, from the call that made the job
    probe: Probe | None = None  # set if the job's tasks are the replicas of a service
    stdin: bool = False
    tty: bool = False
    unreadable_stdin: bool = False
    soft_memory: bool = False
    stdout_file: str = ""
    stderr_file: str = ""
    append_files: bool = False
    env_patterns: dict[str, str] = {}
    stop_messages: dict[str, str] = {}
    warning_signal: str = ""
    warning_time: float | None = None
    warning_target: SignalTarget | None = None
    soft_cpus: bool = False  # It has containers and names no CPUs, so they get no CPU quota.
    has_priority: bool = False  # The user gave one. A limit then refuses a higher priority, and does not lower it.
    sweep: Sweep | None = None
    each_row: str = ""  # With `expand_at_start`, the server makes `task_env` of it.
    # With `expand_at_start`, the server makes `inputs` of one of these two.
    each_file: str = ""
    each_line: str = ""
    expand_at_start: bool = False
    skip_existing: bool = False
    unless_running: bool = False
    on_failure: str = ""
    on_success: str = ""
    policy: Policy = Policy()

    @property
    def is_listed_at_start(self) -> bool:
        return bool(self.each_file or self.each_line or self.each_row)

    def unexpanded(self) -> "JobSpec":
        """As it was submitted, before the server listed its inputs."""
        if not self.is_listed_at_start:
            return self
        input_root = "" if self.each_file else self.input_root
        sweep = self.sweep and replace(self.sweep, columns=(), entries=1, rows=1)
        policy = replace(self.policy, task_count=1, awaits_inputs=True)
        return replace(self, inputs=None, task_env=None, input_root=input_root, sweep=sweep, policy=policy)

    @property
    def has_patterns(self) -> bool:
        return bool(self.stdout_file or self.stderr_file or self.env_patterns)

    @property
    def has_work(self) -> bool:
        """A job from AddJob has none until QueueJob."""
        return bool(self.steps or self.policy.pool)

    @property
    def time_limit(self) -> float | None:
        """The longest that one attempt can run, including its grace period. None if no timeout bounds it."""
        bounds = [limit + self.grace for limit in (self.timeout, self.policy.job_timeout) if limit]
        steps = [step.timeout for step in self.steps if not step.background]
        if steps and all(steps):
            bounds.append(sum(limit + self.grace for limit in steps if limit))
        return min(bounds, default=None)


class Inheritance(Struct, frozen=True):
    """What a task takes over from the process that submitted it. Never shown to anybody."""

    env: dict[str, str] = {}
    umask: int = 0o022
    limits: dict[str, int] = {}


class Submission(Struct, frozen=True):
    """Everything that arrives with a new job."""

    spec: JobSpec
    user: str
    inheritance: Inheritance | None = None
    request_id: str | None = None
    annotations: dict[str, str] | None = None  # of the API that it came through, stored only to be returned
    claimed_user: str | None = None
    os_user: str | None = None  # that its tasks run as; None is the server's own
    retry_of: int | None = None
    subset: IndexSet | None = None  # the tasks to retry
    requested_by: str | None = None  # whose `request_id` it is, if not `user`'s
    pool: PoolRules | None = None  # set if the job's tasks are the workers of this pool

    @property
    def indexes(self) -> IndexSet:
        return self.subset or self.spec.policy.indexes


def command_summary(spec: JobSpec) -> str:
    """A summary of the job's last step that does the work. Empty for a job that was only added."""
    steps = [step for step in spec.steps if step.barrier is None]
    steps = [step for step in steps if not step.always_run and not step.background] or steps
    if steps:
        return _of_step(steps[-1])
    return f"pool {spec.policy.pool}" if spec.policy.pool else ""


def _of_step(step: Step) -> str:
    if step.script:
        lines = (line.strip() for line in step.script[: 20 * _SUMMARY_LENGTH].splitlines())
        text = "; ".join(line for line in lines if line and not line.startswith("#"))
    elif step.container and not (step.command or step.script_path):
        text = step.container.image
    else:
        text = shlex.join(word[:_SUMMARY_LENGTH] for word in step.command[:_SUMMARY_LENGTH] or [step.script_path])
    text = text.encode(errors="surrogateescape").decode(errors="replace")
    return text if len(text) <= _SUMMARY_LENGTH else f"{text[: _SUMMARY_LENGTH - 3]}..."
