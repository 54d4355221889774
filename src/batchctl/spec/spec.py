"""A job's spec, as the server holds and stores it. `spec.wire` makes one of the message that a client sends.

A `Submission` is a `JobSpec` with its user. The spec has the `Step`s that each task runs, and a `Policy` with all that
the scheduler reads, such as the `Shape` of a task. Those come first here. The classes after them are for one feature
each: containers, dependencies, pools and services.

These classes are stored by field name, most of them without the fields that have their default. So a default here
says what a stored job means by leaving the field out: a new field needs one, and none may ever change. The defaults
that new jobs get are in `spec.options`, and those may change.
"""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from enum import StrEnum, auto
from functools import lru_cache
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from batchctl import units
from batchctl.spec.indexes import IndexSet
from batchctl.spec.sweeps import Sweep

MILLI = 1000  # CPUs and GPUs are counted in thousandths.
JOB_WORKDIR = "."  # As a container's `workdir`, this means the job's own.
SCHEDULED_TIME_VARIABLE = "BATCH_SCHEDULED_TIME"
ENDED_JOB_VARIABLE = "BATCH_ENDED_JOB_ID"
# Cloud Batch's machines list a gang's hosts here. As the source of a container's volume, it means the gang's file.
CLOUD_BATCH_HOSTS_FILE = "/etc/cloudbatch-taskgroup-hosts"
# The compressed chunks of a spec's `inputs` and `task_env`, by the hash that the spec has for each.
Lists = Mapping[str, list[bytes]]

_SUMMARY_LENGTH = 200


class Shape(Struct, frozen=True, cache_hash=True, omit_defaults=True):
    """The resources that one task needs. They are whole numbers, so that sums are exact."""

    cpu_milli: int = MILLI
    memory: int = 0
    gpu_milli: int = 0  # whole GPUs, or a part of one
    named: tuple[tuple[str, int], ...] = ()  # sorted, so that equal shapes are equal
    require: tuple[Requirement, ...] = ()  # sorted too, and one for each key
    gpu_memory: int = 0  # on each of its GPUs
    gpu_type: str = ""  # see `spec.gpu_types`
    whole_node: bool = False  # The task fits only on a node that has exactly `cpu_milli`.

    @property
    def gpus_in_words(self) -> str:
        """For a message, as in "2 GPUs of the type A100 with 20GiB free"."""
        count = self.gpu_milli / MILLI
        amount = f"{units.number(count)} of a GPU" if count < 1 else units.count(count, "GPU")
        model = f" of the type {self.gpu_type}" if self.gpu_type else ""
        return amount + model + (f" with {units.size(self.gpu_memory)} free" if self.gpu_memory else "")

    def accepts(self, labels: Mapping[str, str]) -> bool:
        """Whether a node with these labels meets all requirements."""
        return not self.require or all((labels.get(one.key) in one.values) != one.is_negated for one in self.require)


class Retries(Struct, frozen=True, omit_defaults=True):
    """How often and how soon a task is tried again."""

    after_failure: int = 0  # the option `retries`
    after_loss: int = 0  # `lost_retries`
    delay: float = 1.0
    max_delay: float = 300.0
    only_on: tuple[int, ...] = ()  # the exit codes of `retry_on`
    never_on: tuple[int, ...] = ()  # and those of `fail_on`


class Policy(Struct, frozen=True, cache_hash=True, omit_defaults=True):
    """The part of a spec that the scheduler reads, and the only part that stays in the server's memory.

    A field with no comment is the option of the same name.
    """

    shape: Shape = Shape()
    priority: int = 50

    # Where its tasks run
    placement: Placement | None = None
    max_per_node: int | None = None
    is_gang: bool = False
    leader_only: bool = False
    pool: str = ""
    needs: tuple[str, ...] = ()

    # Which tasks there are, and how many run at once
    first_index: int = 0
    task_count: int = 1  # as first submitted. A job that retries another may have fewer.
    task_indexes: str = ""  # set only if the indexes have gaps, or choose among the points of a sweep
    awaits_inputs: bool = False  # The server has yet to list its `each_file`, `each_line` or `each_row`.
    is_open: bool = False  # An executor may add tasks, so the job does not end with its last one.
    max_parallel: int | None = None
    in_order: bool = False

    # When it starts
    preemptible: bool = False
    held: bool = False
    held_by: str = ""  # the administrator who has held it. The job's user cannot release that hold.
    start_after: float | None = None
    after: tuple[Dependency, ...] = ()
    after_any: bool = False
    after_same_name: bool = False
    wait_if_unmet: bool = False
    singleton_name: str = ""  # the job's name, if it waits for jobs of that name or one of them waits for it
    membership: PipelineMembership | None = None
    schedule: str = ""  # the name of the schedule that submitted it
    takes_turns: bool = False  # It waits until the jobs of that schedule's earlier fires have ended.

    # What has become of its dependencies, where a restarted server could not tell from the other jobs
    is_after_met: bool = False  # With `after_any`: one of them has been met.
    unmet_dependency: int = 0  # With `wait_if_unmet`: the id of the job that did not meet it.
    has_unmet_tasks: bool = False  # A `same_index` dependency has failed, so the tasks that wait for it never start.

    # How it ends
    retries: Retries = Retries()
    max_failures: int | None = None
    job_timeout: float | None = None
    notify: tuple[str, ...] = ()
    notify_on: tuple[str, ...] = ()

    # What the scheduler has to know of the rest of the spec
    has_setup: bool = False  # An attempt runs setup steps or pulls an image before its work.
    has_follow_up: bool = False  # The spec has `on_failure` or `on_success`.
    is_interactive: bool = False  # It reads a caller's stdin or terminal, which a second attempt could not get again.
    time_limit: float | None = None  # `JobSpec.time_limit`, set at admission

    # Set at admission from the user's limit or the server's default, if the spec has no `timeout` or `memory`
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


class JobSpec(Struct, frozen=True, omit_defaults=True):
    """Everything about a job that its user chooses. A field with no comment is the proto's field of the same name."""

    name: str = ""
    labels: dict[str, str] = {}
    policy: Policy = Policy()

    # What each task runs, and where
    steps: tuple[Step, ...] = ()  # The proto's `command`, `run`, `setup` and `image` become steps too.
    env: dict[str, str] = {}
    env_patterns: dict[str, str] = {}
    secrets: dict[str, str] = {}
    secret_refs: dict[str, str] = {}
    workdir: str = ""
    workdir_tree: str = ""
    volumes: tuple[Volume, ...] = ()
    stdin: bool = False
    tty: bool = False
    unreadable_stdin: bool = False

    # Limits on an attempt
    timeout: float | None = None
    stall_timeout: float | None = None
    grace: float = 10.0
    warning_signal: str = ""
    warning_time: float | None = None
    warning_target: SignalTarget | None = None
    soft_memory: bool = False
    soft_cpus: bool = False  # The job has containers and gives no `cpus`, so they get no CPU quota.

    # Inputs. A list with an entry for each task is stored separately, and the spec has only its hash.
    inputs: str | None = None
    task_env: str | None = None
    calls: str = ""  # the name of an executor's list of calls, which grows and so has no hash
    sweep: Sweep | None = None  # the proto's `grid`, `columns`, `sample` and `seed`
    input_root: str = ""
    input_tree: str = ""
    expand_at_start: bool = False  # The server makes those lists from the next three, when the job is ready.
    each_file: str = ""
    each_line: str = ""
    each_row: str = ""
    skip_existing: bool = False

    # Outputs
    output_dir: str = ""
    store_outputs: bool = False
    artifacts: tuple[str, ...] = ()
    stdout_file: str = ""
    stderr_file: str = ""
    append_files: bool = False
    stop_messages: dict[str, str] = {}

    # Other jobs
    unless_running: bool = False
    on_failure: str = ""
    on_success: str = ""

    # Set by the server
    has_priority: bool = False  # The user gave one, so one above their limit is refused rather than lowered.
    snapshot: str | None = None  # the hash of the working directory's snapshot, if it is copied to the nodes
    trace: dict[str, str] = {}  # TRACEPARENT and TRACESTATE, from the call that submitted the job
    probe: Probe | None = None  # set if the job's tasks are the replicas of a service

    @property
    def is_listed_at_start(self) -> bool:
        return bool(self.each_file or self.each_line or self.each_row)

    def unexpanded(self) -> JobSpec:
        """The spec as it was submitted, before the server listed its inputs."""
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
        """Whether there is something to run. A job from SkyPilot's AddJob has nothing until its QueueJob."""
        return bool(self.steps or self.policy.pool)

    @property
    def time_limit(self) -> float | None:
        """The longest that one attempt can run, including its grace period. None if no timeout bounds it."""
        bounds = [limit + self.grace for limit in (self.timeout, self.policy.job_timeout) if limit]
        steps = [step.timeout for step in self.steps if not step.background]
        if steps and all(steps):
            bounds.append(sum(limit + self.grace for limit in steps if limit))
        return min(bounds, default=None)


class Step(Struct, frozen=True):  # Runners are sent every field.
    """One thing that a task runs. It has one of `command`, `script` and `script_path`, or none in a container."""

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
    barrier: str | None = None  # the barrier's name, if the step only waits for the gang's other tasks
    arguments: tuple[str, ...] = ()  # of its script


class Submission(Struct, frozen=True):
    """A new job's spec, with who has submitted it and how."""

    spec: JobSpec
    user: str
    inheritance: Inheritance | None = None
    request_id: str | None = None
    annotations: dict[str, str] | None = None  # fields of another system's API, which are stored only to be returned
    claimed_user: str | None = None  # the name that the request gives, if that is not the authenticated `user`
    os_user: str | None = None  # the OS user that its tasks run as. None is the server's own.
    retry_of: int | None = None  # the id of the job that this one retries
    subset: IndexSet | None = None  # the tasks to retry
    requested_by: str | None = None  # the user who sent `request_id`, if that is not `user`
    pool: PoolRules | None = None  # set if the job's tasks are the workers of this pool

    @property
    def indexes(self) -> IndexSet:
        return self.subset or self.spec.policy.indexes


class Inheritance(Struct, frozen=True):
    """What a task takes over from the process that submitted it. Never shown to anybody."""

    env: dict[str, str] = {}
    umask: int = 0o022
    limits: dict[str, int] = {}


class Requirement(Struct, frozen=True):
    """A node's label must have one of the values, or with `is_negated` none of them."""

    key: str
    values: tuple[str, ...]
    is_negated: bool = False

    def __str__(self) -> str:
        return f"{self.key}{'!=' if self.is_negated else '='}{','.join(self.values)}"


class Placement(StrEnum):
    PACK = auto()
    SPREAD = auto()


class SignalTarget(StrEnum):
    ALL = auto()
    COMMAND = auto()
    EXECS = auto()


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
    def from_image(cls, image: str) -> Self:
        """The container that a job's `image` is short for."""
        return cls(image, workdir=JOB_WORKDIR)


class Volume(Struct, frozen=True):
    source: str  # empty for a new directory
    mount_path: str
    read_only: bool = False
    copy: bool = False

    @property
    def is_remote(self) -> bool:
        """Whether the source is a URL, which the server's configuration maps to a place."""
        return "://" in self.source and not self.source.startswith("/")


class Condition(StrEnum):
    """What a job waits for in the job that it depends on."""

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
    """One entry of a job's `after`."""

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
    """A job's place in a pipeline. A retry of the job has the same place."""

    pipeline_id: int
    position: int
    after: tuple[tuple[int, Condition], ...] = ()  # the positions of the jobs that it waits for, which are all lower
    notify: tuple[str, ...] = ()  # the notifiers that all of the jobs name, which report on the pipeline as a whole


class PoolRules(Struct, frozen=True):
    """A pool's own settings. A JobSpec describes its workers."""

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
    """The variable in which a task gets the address of a service that it needs."""
    return f"BATCH_SERVICE_{name.upper().replace('-', '_')}"


@lru_cache(maxsize=1024)
def interned(policy: Policy) -> Policy:
    """One object for all equal policies. Thousands of waiting jobs usually have only a few distinct ones."""
    return policy


@lru_cache(maxsize=1024)
def _indexes(first: int, count: int, text: str) -> IndexSet:
    return IndexSet.parse(text) if text else IndexSet([(first, first + count)])


def command_summary(spec: JobSpec) -> str:
    """What `ls` shows as the job's command: its last main step, on one line. Empty if it has nothing to run yet."""
    steps = [step for step in spec.steps if step.barrier is None]
    steps = [step for step in steps if not step.always_run and not step.background] or steps
    if steps:
        return _step_summary(steps[-1])
    return f"pool {spec.policy.pool}" if spec.policy.pool else ""


def _step_summary(step: Step) -> str:
    if step.script:
        lines = (line.strip() for line in step.script[: 20 * _SUMMARY_LENGTH].splitlines())
        text = "; ".join(line for line in lines if line and not line.startswith("#"))
    elif step.container and not (step.command or step.script_path):
        text = step.container.image
    else:
        text = shlex.join(word[:_SUMMARY_LENGTH] for word in step.command[:_SUMMARY_LENGTH] or [step.script_path])
    text = text.encode(errors="surrogateescape").decode(errors="replace")
    return text if len(text) <= _SUMMARY_LENGTH else f"{text[: _SUMMARY_LENGTH - 3]}..."
