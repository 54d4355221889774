"""Every option of a job, a pool, a service and a schedule, each declared once. CONTRIBUTING.md shows how to add one.

Each key of these classes is a keyword argument of the SDK, for which None means the default. The key's `Field` gives
its flag, help, default and limit, and its `Kind` says how the value is parsed, sent and checked.

The class that has a key says which requests take the option:

    ProcessOptions    jobs, pools and services
    ResourceOptions   jobs, pools, services and retries
    RetryOptions      jobs and retries
    JobOptions        jobs. Most options are here.
    PoolOptions       pools
    ServiceOptions    services
    ScheduleOptions   schedules, which take the options of a job too

Every command loads this module, so it must not import msgspec, which is slow to load.
"""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from os import PathLike
from typing import Annotated, Any, Literal, Protocol, TypeAlias, TypedDict

from batchctl.spec import limits
from batchctl.spec.fields import Field, Kind, Section
from batchctl.v1.spec_pb2 import Dependency, JobSpec, Step


class HasId(Protocol):
    @property
    def id(self) -> int: ...


Duration: TypeAlias = str | float | timedelta
Size: TypeAlias = str | int
Text: TypeAlias = str | bytes | PathLike[str] | float
Path: TypeAlias = str | PathLike[str]
# A job, which must succeed; a job and a condition such as "failed" or "started+5m"; or the API's message.
After: TypeAlias = int | HasId | tuple[int | HasId, str] | Dependency
# States by name, such as "failed", or by their values in `batchctl.v1.job_pb2`.
States: TypeAlias = str | int | Iterable[str | int]


# These classes are a table, in which the formatter would spread one option over ten lines.
# fmt: off
class ProcessOptions(TypedDict, total=False):
    """What a job's tasks, a pool's workers or a service's replicas run, and where and how they start."""

    run: Annotated[str | None, Field(Kind.TEXT, "Run this line with bash.", "LINE", "-c", in_pool_jobs=False)]
    setup: Annotated[str | None, Field(
        Kind.TEXT, "Run this shell line before the command, in each attempt.", "LINE",
        section=Section.ENVIRONMENT, in_pool_jobs=False,
    )]
    env: Annotated[Mapping[str, Text] | None, Field(Kind.VARIABLES, "Set a variable for the tasks.")]
    secrets: Annotated[Sequence[str] | Mapping[str, str] | None, Field(
        Kind.SECRETS, "Pass this variable from your environment, and never show its value.",
        flag="--secret", section=Section.ENVIRONMENT,
    )]
    workdir: Annotated[Path | None, Field(
        Kind.PATH, "Where tasks start. Default: here.", "DIR", section=Section.ENVIRONMENT,
    )]
    upload: Annotated[Path | None, Field(
        Kind.OTHER, "Upload this directory, and start the tasks in a copy of it.", "DIR", section=Section.ENVIRONMENT,
    )]
    priority: Annotated[int | None, Field(
        Kind.COUNT, "From 0 to 99. A higher priority starts first.",
        default=limits.DEFAULT_PRIORITY, maximum=limits.HIGHEST_PRIORITY, section=Section.START,
    )]
    grace: Annotated[Duration | None, Field(
        Kind.DURATION, "How long a stopped task has between SIGTERM and SIGKILL.",
        default=10.0, section=Section.TIME, in_pool_jobs=False,
    )]
    require: Annotated[str | Sequence[str] | None, Field(
        Kind.TEXTS, "Run only on nodes with this label, or with K!=V only on others.", "K=V",
        maximum=limits.REQUIREMENTS, section=Section.RESOURCES, in_pool_jobs=False,
    )]
    placement: Annotated[str | None, Field(
        Kind.CHOICE, "Put the tasks on as few nodes as possible, or as many.", "pack|spread",
        section=Section.RESOURCES, in_pool_jobs=False,
    )]
    max_per_node: Annotated[int | None, Field(
        Kind.LIMIT, "At most this many tasks on one node.", section=Section.RESOURCES, in_pool_jobs=False,
    )]
    request_id: Annotated[str | None, Field(
        Kind.OTHER, "Make the command safe to repeat: the same id creates nothing new.", section=Section.OTHER,
    )]


class ResourceOptions(TypedDict, total=False):
    """What one task, worker or replica needs. The server calls that its shape."""

    cpus: Annotated[float | None, Field(Kind.CPUS, "CPUs for each task.", proto="resources.cpus", default=1.0)]
    gpus: Annotated[float | None, Field(Kind.GPUS, "GPUs for each task, or a fraction of one.", proto="resources.gpus")]
    gpu_memory: Annotated[Size | None, Field(
        Kind.SIZE, "Use only GPUs with this much free memory, such as 20G.",
        proto="resources.gpu_memory", section=Section.RESOURCES,
    )]
    gpu_type: Annotated[str | None, Field(
        Kind.LABEL, "Use only GPUs of this model: A100, or A100,H100.", "MODEL",
        proto="resources.gpu_type", section=Section.RESOURCES,
    )]
    memory: Annotated[Size | None, Field(
        Kind.SIZE, "The memory limit of each task, such as 4G.", proto="resources.memory",
    )]
    named_resources: Annotated[Mapping[str, int] | None, Field(
        Kind.AMOUNTS, "Each task needs N of this named resource: see `batchctl resource`.",
        flag="--resource", proto="resources.named", section=Section.RESOURCES,
    )]


class RetryOptions(ResourceOptions, total=False):
    """The options of a job that a retry can change."""

    timeout: Annotated[Duration | None, Field(Kind.TIMEOUT, "How long one attempt may run.")]
    job_timeout: Annotated[Duration | None, Field(
        Kind.TIMEOUT, "How long the job may take, from its start.", section=Section.TIME,
    )]
    stall_timeout: Annotated[Duration | None, Field(
        Kind.TIMEOUT, "Stop an attempt that prints nothing for this long.", section=Section.TIME,
    )]


class _JobOrServiceOptions(TypedDict, total=False):
    steps: Annotated[Sequence[Step | Mapping[str, Any]] | None, Field(Kind.STEPS, in_pool_jobs=False)]
    image: Annotated[str | None, Field(
        Kind.TEXT, "Run in a container of this image.", "REF", section=Section.ENVIRONMENT, in_pool_jobs=False,
    )]
    notify: Annotated[str | Sequence[str] | None, Field(
        Kind.TEXTS, "Report to this notifier: see `batchctl notifier`.", "NAME",
        maximum=limits.NOTIFIERS_PER_JOB, section=Section.OUTPUT,
    )]


class JobOptions(ProcessOptions, RetryOptions, _JobOrServiceOptions, total=False):
    """The options of `submit`."""

    spec: Annotated[JobSpec | None, Field(Kind.OTHER)]
    name: Annotated[str | None, Field(Kind.LABEL, "The job's name, which need not be unique.")]
    labels: Annotated[Mapping[str, Text] | None, Field(
        Kind.LABELS, "Label the job.", flag="--label", maximum=limits.LABELS, section=Section.OTHER,
    )]

    # Which tasks there are
    array: Annotated[int | range | str | None, Field(
        Kind.INDEXES, "N tasks, or one for each index, as $BATCH_TASK_INDEX.", proto="task_count",
    )]
    inputs: Annotated[Iterable[Text] | None, Field(Kind.OTHER)]
    each_line: Annotated[Path | None, Field(Kind.PATH, "One task for each line, as $BATCH_INPUT. - is stdin.", "FILE")]
    each_file: Annotated[Path | None, Field(
        Kind.PATH, "One task for each file or s3:// object, as $BATCH_INPUT. Quote the glob.", "'GLOB'",
    )]
    task_env: Annotated[Iterable[Mapping[str, Text]] | None, Field(Kind.OTHER)]
    grid: Annotated[Mapping[str, Text | Iterable[Text]] | None, Field(
        Kind.GRID, "One task for each combination, as $NAME: lr=0.1,0.2 or seed=1..5.", section=Section.TASKS,
    )]
    each_row: Annotated[Path | Iterable[Mapping[str, Text]] | None, Field(
        Kind.PATH, "One task for each row of a CSV or JSON Lines table. Its columns are variables.", "FILE",
        section=Section.TASKS,
    )]
    sample: Annotated[int | None, Field(
        Kind.COUNT, "Run only N of the combinations, chosen at random.", section=Section.TASKS,
    )]
    seed: Annotated[int | None, Field(
        Kind.COUNT, "The same seed gives the same --sample. Default: 0.", "S",
        maximum=limits.LARGEST_SEED, section=Section.TASKS,
    )]
    output_dir: Annotated[Path | None, Field(
        Kind.PATH, "Move each task's $BATCH_OUTPUT here when it succeeds. It may be s3://BUCKET/PATH.", "DIR",
    )]
    input_root: Annotated[Path | None, Field(Kind.PATH)]
    skip_existing: Annotated[bool | None, Field(
        Kind.SWITCH, "Leave out the tasks whose output exists.", section=Section.TASKS,
    )]
    expand_at_start: Annotated[bool | None, Field(
        Kind.SWITCH, "Read --each-file, --each-line or --each-row when the job is ready to start, not now.",
        section=Section.TASKS,
    )]
    max_parallel: Annotated[int | None, Field(
        Kind.LIMIT, "At most this many tasks at once. 0: no limit.", section=Section.TASKS,
    )]
    in_order: Annotated[bool | None, Field(Kind.SWITCH, "Run the tasks one after another.", section=Section.TASKS)]

    # Where and how they run
    pool: Annotated[str | None, Field(
        Kind.LABEL, "Give the tasks to the workers of this pool.", "NAME", section=Section.ENVIRONMENT,
    )]
    needs: Annotated[str | Sequence[str] | None, Field(
        Kind.TEXTS, "Wait for this service, and get its address as $BATCH_SERVICE_<NAME>.", "NAME",
        maximum=limits.NEEDS, section=Section.ENVIRONMENT, in_pool_jobs=False,
    )]
    env_patterns: Annotated[Mapping[str, Text] | None, Field(
        Kind.VARIABLES, "Set a variable from others when each task starts: 'RUN=job-$BATCH_JOB_ID'.",
        metavar="'K=PATTERN'", flag="--env-pattern", section=Section.ENVIRONMENT, in_pool_jobs=False,
    )]
    arguments: Annotated[Sequence[Text] | None, Field(Kind.TEXTS, maximum=limits.ARGUMENTS, in_pool_jobs=False)]
    gang: Annotated[int | None, Field(
        Kind.COUNT, "N tasks that start, fail and are retried together.", section=Section.RESOURCES, in_pool_jobs=False,
    )]
    whole_node: Annotated[bool | None, Field(
        Kind.SWITCH, "Give each task a node, with all its CPUs and GPUs.",
        proto="resources.whole_node", section=Section.RESOURCES, in_pool_jobs=False,
    )]
    leader_only: Annotated[bool | None, Field(
        Kind.SWITCH, "Run the command only in the gang's task 0, which reaches the others with `batchctl exec`.",
        section=Section.RESOURCES, in_pool_jobs=False,
    )]
    # `run` declares --stdin and --tty itself, as they need a command that stays connected.
    stdin: Annotated[bool | None, Field(Kind.SWITCH, in_pool_jobs=False)]
    tty: Annotated[bool | None, Field(Kind.SWITCH, in_pool_jobs=False)]
    unreadable_stdin: Annotated[bool | None, Field(Kind.SWITCH, in_pool_jobs=False)]

    # Retries
    retries: Annotated[int | None, Field(
        Kind.COUNT, "Try a failed task again, up to N times.", default=0, maximum=limits.RETRIES,
    )]
    lost_retries: Annotated[int | None, Field(
        Kind.COUNT, "Retries after the loss of a node or runner. Default: --retries.",
        maximum=limits.RETRIES, section=Section.RETRIES,
    )]
    retry_delay: Annotated[Duration | None, Field(
        Kind.DURATION, "The wait before the first retry. It doubles each time.", default=1.0, section=Section.RETRIES,
    )]
    max_retry_delay: Annotated[Duration | None, Field(
        Kind.DURATION, "The longest --retry-delay.", default=300.0, section=Section.RETRIES,
    )]
    retry_on: Annotated[Iterable[int] | None, Field(
        Kind.EXIT_CODES, "Retry only these exit codes: 1,75-78.", maximum=limits.EXIT_CODES, section=Section.RETRIES,
    )]
    fail_on: Annotated[Iterable[int] | None, Field(
        Kind.EXIT_CODES, "Never retry these exit codes.", maximum=limits.EXIT_CODES, section=Section.RETRIES,
    )]
    max_failures: Annotated[int | None, Field(
        Kind.LIMIT, "Stop the job once N tasks have failed.", section=Section.RETRIES,
    )]

    # When the job starts
    after: Annotated[After | Sequence[After] | None, Field(
        Kind.DEPENDENCIES,
        "Start after that job has succeeded. HOW may be failed, finished, unsuccessful, started or same_index. "
        "7.3:started+5m is 5 minutes after task 3 of job 7 starts.",
        maximum=limits.DEPENDENCIES,
    )]
    after_any: Annotated[bool | None, Field(
        Kind.SWITCH, "Start when any one --after is met, not all.", section=Section.START,
    )]
    after_same_name: Annotated[bool | None, Field(
        Kind.SWITCH, "Wait for your earlier jobs of this --name.", section=Section.START,
    )]
    wait_if_unmet: Annotated[bool | None, Field(
        Kind.SWITCH, "Stay queued, and do not fail, if --after cannot be met.", section=Section.START,
    )]
    start_after: Annotated[datetime | Duration | None, Field(
        Kind.TIME, "Do not start before this time: 2h, 23:30 or 2030-01-31T23:30.", section=Section.START,
    )]
    hold: Annotated[bool | None, Field(Kind.SWITCH, "Start nothing until `batchctl release`.", section=Section.START)]
    unless_running: Annotated[bool | None, Field(
        Kind.SWITCH, "Submit nothing while a job with this --name is queued or running.", section=Section.START,
    )]
    preemptible: Annotated[bool | None, Field(
        Kind.SWITCH, "Let jobs of a higher priority stop its tasks, which then run again.",
        section=Section.START, in_pool_jobs=False,
    )]

    # The warning before a timeout
    warning_signal: Annotated[str | None, Field(
        Kind.LABEL, "Send this signal before --timeout.", "SIGNAL", section=Section.TIME, in_pool_jobs=False,
    )]
    warning_time: Annotated[Duration | None, Field(
        Kind.TIMEOUT, "How long before --timeout to send it. Default: 60s, or half of a shorter --timeout.",
        section=Section.TIME, in_pool_jobs=False,
    )]
    warning_target: Annotated[str | None, Field(
        Kind.CHOICE, "Which of a task's processes get that signal. Default: all.", "all|command|execs",
        section=Section.TIME, in_pool_jobs=False,
    )]

    # Files and notices
    artifacts: Annotated[Path | Iterable[Path] | None, Field(
        Kind.TEXTS, "Keep these files when a task ends, for `batchctl download`.", "'GLOB'", "--artifact",
        maximum=limits.ARTIFACT_PATTERNS, section=Section.OUTPUT, in_pool_jobs=False,
    )]
    stdout_file: Annotated[Path | None, Field(
        Kind.PATH, "Copy the output to this file: 'out/$BATCH_TASK_INDEX.txt'.", "'PATTERN'",
        section=Section.OUTPUT, in_pool_jobs=False,
    )]
    stderr_file: Annotated[Path | None, Field(
        Kind.PATH, "Copy stderr to a file of its own.", "'PATTERN'", section=Section.OUTPUT, in_pool_jobs=False,
    )]
    append_files: Annotated[bool | None, Field(
        Kind.SWITCH, "Append to those two files instead of emptying them first.",
        section=Section.OUTPUT, in_pool_jobs=False,
    )]
    stop_messages: Annotated[Mapping[str, Text] | None, Field(
        Kind.VARIABLES, "Add this last line to those files if a task ends by CAUSE: timeout, memory_limit or stop.",
        metavar="'CAUSE=PATTERN'", flag="--stop-message", section=Section.OUTPUT, in_pool_jobs=False,
    )]
    notify_on: Annotated[str | Sequence[str] | None, Field(
        Kind.TEXTS, "Report only these events: started,succeeded,failed,cancelled.", "EVENT",
        maximum=4, section=Section.OUTPUT,
    )]
    on_failure: Annotated[str | None, Field(
        Kind.TEXT, "If the job fails, run this line as a new job.", "LINE", section=Section.OUTPUT,
    )]
    on_success: Annotated[str | None, Field(
        Kind.TEXT, "If the job succeeds, run this line as a new job.", "LINE", section=Section.OUTPUT,
    )]


class _PoolOrServiceOptions(TypedDict, total=False):
    idle_timeout: Annotated[Duration | None, Field(Kind.TIMEOUT, "Stop its processes after this long with no task.")]
    start_timeout: Annotated[Duration | None, Field(
        Kind.TIMEOUT, "How long a new process may take to become ready.", default=600.0,
    )]


class PoolOptions(ProcessOptions, ResourceOptions, _PoolOrServiceOptions, total=False):
    """The options of `create_pool`."""

    recycle_after: Annotated[int | None, Field(Kind.COUNT, "Replace a worker after N tasks.")]
    model_id: Annotated[str | None, Field(Kind.LABEL, "Workers see it as $BATCH_MODEL_ID.", section=Section.OTHER)]
    build_id: Annotated[str | None, Field(Kind.LABEL, "Workers see it as $BATCH_BUILD_ID.", section=Section.OTHER)]


class ServiceOptions(ProcessOptions, ResourceOptions, _JobOrServiceOptions, _PoolOrServiceOptions, total=False):
    """The options of `create_service`."""

    replicas: Annotated[int | None, Field(Kind.COUNT, "How many replicas.", default=1, maximum=limits.REPLICAS)]
    port: Annotated[int | None, Field(
        Kind.COUNT, "A fixed port, for a program that cannot use $BATCH_PORT.", maximum=65535,
    )]
    ready_http: Annotated[str | None, Field(Kind.TEXT, "Ready when a GET of this path succeeds.", "PATH")]
    ready_tcp: Annotated[bool | None, Field(Kind.SWITCH, "Ready when its port accepts a connection.")]
    ready_exec: Annotated[str | None, Field(
        Kind.TEXT, "Ready when this shell line, run beside the replica, exits with 0.", "LINE",
    )]
    ready_body: Annotated[str | None, Field(
        Kind.TEXT, "Make --ready-http a POST with this body.", "JSON", section=Section.PROBE,
    )]
    ready_headers: Annotated[Mapping[str, Text] | None, Field(
        Kind.LABELS, "Send this header with --ready-http.",
        flag="--ready-header", maximum=limits.LABELS, section=Section.PROBE,
    )]
    ready_delay: Annotated[Duration | None, Field(
        Kind.DURATION, "The wait before the first probe.", section=Section.PROBE,
    )]
    ready_period: Annotated[Duration | None, Field(
        Kind.DURATION, "The wait between two probes.", default=2.0, section=Section.PROBE,
    )]
    ready_timeout: Annotated[Duration | None, Field(
        Kind.DURATION, "How long one probe may take.", default=10.0, section=Section.PROBE,
    )]
    ready_failures: Annotated[int | None, Field(
        Kind.COUNT, "Restart a replica that was ready after N failed probes in a row.",
        default=3, section=Section.PROBE,
    )]


class ScheduleRuleOptions(TypedDict, total=False):
    """When a schedule fires, apart from what it submits."""

    cron: Annotated[str | None, Field(Kind.LABEL, "Fire at these times, as in crontab: '30 2 * * MON-FRI'.", "EXPR")]
    tz: Annotated[str | None, Field(Kind.LABEL, "The zone of --cron, such as Europe/Berlin. Default: UTC.", "ZONE")]
    every: Annotated[Duration | None, Field(Kind.DURATION, "Fire at this interval, which is 1s or more.")]
    overlap: Annotated[Literal["skip", "queue", "replace", "allow"] | None, Field(
        Kind.CHOICE, "What to do if the previous job has not ended. Default: skip.", "skip|queue|replace|allow",
    )]
    catch_up: Annotated[Literal["none", "last", "all"] | None, Field(
        Kind.CHOICE, "Which times to run that the server has missed. Default: last.", "none|last|all",
    )]


class ScheduleOptions(ScheduleRuleOptions, JobOptions, total=False):
    """The options of `create_schedule`."""

    # The jobs of a pipeline, as `submit_pipeline` takes them, in place of one job.
    pipeline: Annotated[Mapping[str, Mapping[str, Any]] | None, Field(Kind.OTHER)]
# fmt: on


def _with_names(name: str, field: Field) -> Field:
    """Fills in the flag and the proto's field, where they follow from the option's name."""
    flag = field.flag or f"--{name.replace('_', '-')}"
    return field._replace(flag=flag if field.help else "", proto=field.proto or name)


# Every option, by its name.
FIELDS = {
    name: _with_names(name, annotation.__metadata__[0])
    for options in (ScheduleOptions, PoolOptions, ServiceOptions)
    for name, annotation in options.__annotations__.items()
}

# Groups of names. Each is the name of an option, or of a field of the proto's JobSpec.
WHAT_RUNS = ("command", "run", "steps")
INDEX_FIELDS = ("task_count", "first_task_index", "task_indexes")  # `array` sets these.
INPUT_SOURCES = ("inputs", "each_line", "each_file")
LISTED_FROM_FILES = ("each_line", "each_file", "each_row")  # by the client, or with `expand_at_start` by the server
NOT_FOR_POOL_JOBS = {name for name, field in FIELDS.items() if not field.in_pool_jobs}
NOT_FOR_POOL_JOBS |= {"command", "volumes", "resources", "soft_memory", "workdir_tree"}

# The flag to show for each field that an error may name.
FLAGS = {key: field.flag for name, field in FIELDS.items() if field.flag for key in (name, field.proto)}
FLAGS |= dict.fromkeys(INDEX_FIELDS, FLAGS["array"]) | {"columns": FLAGS["each_row"], "from_time": "--from"}
