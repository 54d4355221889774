"""The options of a job, each described once.

The classes here type the SDK's keyword arguments, for which None always means the default. The `Field` on each key
gives the rest: its flag, its help and where that is listed, its default and limit, and by its `Kind` how it is parsed,
sent and checked. The class that has the key says what takes the option: a job, a retry, a pool,
a service or a schedule. CONTRIBUTING.md shows how to add one.

Every command loads this module, so it must not import msgspec.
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


class _Process(TypedDict, total=False):
    """How and where a process starts."""

    run: Annotated[str | None, Field(Kind.TEXT, "Run this line with bash.", "LINE", "-c")]
    setup: Annotated[
        str | None, Field(Kind.TEXT, "Run this line first, in each attempt.", "LINE", section=Section.ENVIRONMENT)
    ]
    grace: Annotated[
        Duration | None, Field(Kind.DURATION, "From SIGTERM to SIGKILL.", default=10.0, section=Section.TIME)
    ]
    require: Annotated[
        str | Sequence[str] | None,
        Field(
            Kind.TEXTS,
            "Only on nodes with this label. K!=V: without.",
            "K=V",
            most=limits.REQUIREMENTS,
            section=Section.RESOURCES,
        ),
    ]
    placement: Annotated[
        str | None, Field(Kind.CHOICE, "On few nodes, or over many.", "pack|spread", section=Section.RESOURCES)
    ]
    max_per_node: Annotated[
        int | None, Field(Kind.LIMIT, "At most this many tasks on one node.", section=Section.RESOURCES)
    ]


class _Context(TypedDict, total=False):
    env: Annotated[Mapping[str, Text] | None, Field(Kind.VARIABLES, "Set a variable for the tasks.")]
    secrets: Annotated[
        Sequence[str] | Mapping[str, str] | None,
        Field(Kind.SECRETS, "Pass on this variable, and never show it.", flag="--secret", section=Section.ENVIRONMENT),
    ]
    workdir: Annotated[
        Path | None, Field(Kind.PATH, "Where tasks start. Default: here.", "DIR", section=Section.ENVIRONMENT)
    ]
    upload: Annotated[
        Path | None,
        Field(Kind.OTHER, "Send this directory as it is now, and start in a copy.", "DIR", section=Section.ENVIRONMENT),
    ]
    priority: Annotated[
        int | None,
        Field(
            Kind.COUNT,
            "0 to 99. Higher goes first.",
            default=limits.DEFAULT_PRIORITY,
            most=limits.HIGHEST_PRIORITY,
            section=Section.START,
        ),
    ]
    request_id: Annotated[
        str | None, Field(Kind.OTHER, "The same command with the same id makes nothing new.", section=Section.OTHER)
    ]


class _Shape(TypedDict, total=False):
    cpus: Annotated[float | None, Field(Kind.CPUS, "CPUs for each task.", proto="resources.cpus", default=1.0)]
    gpus: Annotated[float | None, Field(Kind.GPUS, "GPUs, or a fraction of one.", proto="resources.gpus")]
    gpu_memory: Annotated[
        Size | None,
        Field(
            Kind.SIZE,
            "Only GPUs with this much free, such as 20G.",
            proto="resources.gpu_memory",
            section=Section.RESOURCES,
        ),
    ]
    gpu_type: Annotated[
        str | None,
        Field(
            Kind.LABEL,
            "Only GPUs of this model: A100, or A100,H100.",
            "MODEL",
            proto="resources.gpu_type",
            section=Section.RESOURCES,
        ),
    ]
    memory: Annotated[Size | None, Field(Kind.SIZE, "Each task's limit, such as 4G.", proto="resources.memory")]
    named_resources: Annotated[
        Mapping[str, int] | None,
        Field(
            Kind.AMOUNTS,
            "Hold N of a named resource.",
            flag="--resource",
            proto="resources.named",
            section=Section.RESOURCES,
        ),
    ]


class WorkerOptions(_Process, _Context, _Shape, total=False):
    """What a job's tasks and a pool's workers both can have."""


class RetryOptions(_Shape, total=False):
    """The options that a retry can change."""

    timeout: Annotated[Duration | None, Field(Kind.TIMEOUT, "How long one attempt may run.")]
    job_timeout: Annotated[
        Duration | None, Field(Kind.TIMEOUT, "How long the job may take, from its start.", section=Section.TIME)
    ]
    stall_timeout: Annotated[
        Duration | None, Field(Kind.TIMEOUT, "How long an attempt may print nothing.", section=Section.TIME)
    ]


class _Steps(TypedDict, total=False):
    steps: Annotated[Sequence[Step | Mapping[str, Any]] | None, Field(Kind.STEPS)]
    image: Annotated[
        str | None, Field(Kind.TEXT, "Run in a container of this image.", "REF", section=Section.ENVIRONMENT)
    ]


class _JobOrService(WorkerOptions, _Steps, total=False):
    notify: Annotated[
        str | Sequence[str] | None,
        Field(
            Kind.TEXTS,
            "Report to this notifier: see `batchctl notifier`.",
            "NAME",
            most=limits.NOTIFIERS_PER_JOB,
            section=Section.OUTPUT,
        ),
    ]


class _OwnProcess(TypedDict, total=False):
    """For a job whose tasks each start a process. Those of a job for a pool do not."""

    needs: Annotated[
        str | Sequence[str] | None,
        Field(
            Kind.TEXTS,
            "Wait for this service, and get its address as $BATCH_SERVICE_<NAME>.",
            "NAME",
            most=limits.NEEDS,
            section=Section.ENVIRONMENT,
        ),
    ]
    env_patterns: Annotated[
        Mapping[str, Text] | None,
        Field(
            Kind.VARIABLES,
            "Set a variable at each start: 'RUN=job-$BATCH_JOB_ID'.",
            "'K=PATTERN'",
            "--env-pattern",
            section=Section.ENVIRONMENT,
        ),
    ]
    gang: Annotated[
        int | None, Field(Kind.COUNT, "N tasks that start, fail and are retried together.", section=Section.RESOURCES)
    ]
    whole_node: Annotated[
        bool | None,
        Field(
            Kind.SWITCH,
            "Give each task a node, with all its CPUs and GPUs.",
            proto="resources.whole_node",
            section=Section.RESOURCES,
        ),
    ]
    leader_only: Annotated[
        bool | None,
        Field(
            Kind.SWITCH,
            "Only the gang's task 0 runs the command, and uses the others by `exec`.",
            section=Section.RESOURCES,
        ),
    ]
    arguments: Annotated[Sequence[Text] | None, Field(Kind.TEXTS, most=limits.ARGUMENTS)]
    artifacts: Annotated[
        Path | Iterable[Path] | None,
        Field(
            Kind.TEXTS,
            "Keep these files when a task ends, for `batchctl download`.",
            "'GLOB'",
            "--artifact",
            most=limits.ARTIFACT_PATTERNS,
            section=Section.OUTPUT,
        ),
    ]
    stdout_file: Annotated[
        Path | None,
        Field(
            Kind.PATH, "Copy the output to this file: 'out/$BATCH_TASK_INDEX.txt'.", "'PATTERN'", section=Section.OUTPUT
        ),
    ]
    stderr_file: Annotated[
        Path | None, Field(Kind.PATH, "Copy stderr to a file of its own.", "'PATTERN'", section=Section.OUTPUT)
    ]
    append_files: Annotated[
        bool | None, Field(Kind.SWITCH, "Add to those files, and do not empty them first.", section=Section.OUTPUT)
    ]
    stop_messages: Annotated[
        Mapping[str, Text] | None,
        Field(
            Kind.VARIABLES,
            "End those files with a line after a timeout, memory_limit or stop.",
            "'CAUSE=PATTERN'",
            "--stop-message",
            section=Section.OUTPUT,
        ),
    ]
    warning_signal: Annotated[
        str | None, Field(Kind.LABEL, "Send this signal before --timeout.", "SIGNAL", section=Section.TIME)
    ]
    warning_time: Annotated[
        Duration | None, Field(Kind.TIMEOUT, "How long before. Default: 60s, or half.", section=Section.TIME)
    ]
    warning_target: Annotated[
        str | None,
        Field(Kind.CHOICE, "Which processes get it. Default: all.", "all|command|execs", section=Section.TIME),
    ]
    preemptible: Annotated[
        bool | None,
        Field(Kind.SWITCH, "Let a higher priority evict its tasks, which then run again.", section=Section.START),
    ]
    # Only `run` has flags for the first two, as they need a client that stays.
    stdin: Annotated[bool | None, Field(Kind.SWITCH)]
    tty: Annotated[bool | None, Field(Kind.SWITCH)]
    unreadable_stdin: Annotated[bool | None, Field(Kind.SWITCH)]


class JobOptions(_JobOrService, RetryOptions, _OwnProcess, total=False):
    spec: Annotated[JobSpec | None, Field(Kind.OTHER)]
    pool: Annotated[
        str | None,
        Field(Kind.LABEL, "Give the tasks to the workers of this pool.", "NAME", section=Section.ENVIRONMENT),
    ]
    name: Annotated[str | None, Field(Kind.LABEL, "The job's name, which need not be unique.")]
    labels: Annotated[
        Mapping[str, Text] | None,
        Field(Kind.LABELS, "Label the job.", flag="--label", most=limits.LABELS, section=Section.OTHER),
    ]
    array: Annotated[
        int | range | str | None, Field(Kind.INDEXES, "One task for each $BATCH_TASK_INDEX.", proto="task_count")
    ]
    inputs: Annotated[Iterable[Text] | None, Field(Kind.OTHER)]
    each_line: Annotated[Path | None, Field(Kind.PATH, "One task for each line, as $BATCH_INPUT. - is stdin.", "FILE")]
    each_file: Annotated[
        Path | None,
        Field(Kind.PATH, "One task for each file or s3:// object, as $BATCH_INPUT. Quote the glob.", "'GLOB'"),
    ]
    task_env: Annotated[Iterable[Mapping[str, Text]] | None, Field(Kind.OTHER)]
    grid: Annotated[
        Mapping[str, Text | Iterable[Text]] | None,
        Field(Kind.GRID, "One task for each combination, as $NAME: lr=0.1,0.2 or seed=1..5.", section=Section.TASKS),
    ]
    each_row: Annotated[
        Path | Iterable[Mapping[str, Text]] | None,
        Field(
            Kind.PATH,
            "One task for each row of a CSV or JSON Lines table. Its columns are variables.",
            "FILE",
            section=Section.TASKS,
        ),
    ]
    sample: Annotated[
        int | None, Field(Kind.COUNT, "Run only N of the combinations, chosen at random.", section=Section.TASKS)
    ]
    seed: Annotated[
        int | None,
        Field(
            Kind.COUNT,
            "The same seed gives the same --sample. Default: 0.",
            "S",
            most=limits.LARGEST_SEED,
            section=Section.TASKS,
        ),
    ]
    output_dir: Annotated[
        Path | None,
        Field(Kind.PATH, "Where $BATCH_OUTPUT goes when its task succeeds. It may be s3://BUCKET/PATH.", "DIR"),
    ]
    input_root: Annotated[Path | None, Field(Kind.PATH)]
    skip_existing: Annotated[
        bool | None, Field(Kind.SWITCH, "Leave out the tasks whose output exists.", section=Section.TASKS)
    ]
    expand_at_start: Annotated[
        bool | None,
        Field(
            Kind.SWITCH,
            "Read --each-file, --each-line or --each-row when the job is ready, not now.",
            section=Section.TASKS,
        ),
    ]
    max_parallel: Annotated[
        int | None, Field(Kind.LIMIT, "At most this many tasks at once. 0: no limit.", section=Section.TASKS)
    ]
    in_order: Annotated[bool | None, Field(Kind.SWITCH, "Run the tasks one after another.", section=Section.TASKS)]
    retries: Annotated[
        int | None, Field(Kind.COUNT, "Try a failed task again, up to N times.", default=0, most=limits.RETRIES)
    ]
    lost_retries: Annotated[
        int | None,
        Field(
            Kind.COUNT,
            "Retries after the loss of a node or runner. Default: --retries.",
            most=limits.RETRIES,
            section=Section.RETRIES,
        ),
    ]
    retry_delay: Annotated[
        Duration | None, Field(Kind.DURATION, "Before a retry; it doubles.", default=1.0, section=Section.RETRIES)
    ]
    max_retry_delay: Annotated[
        Duration | None, Field(Kind.DURATION, "The longest --retry-delay.", default=300.0, section=Section.RETRIES)
    ]
    retry_on: Annotated[
        Iterable[int] | None,
        Field(
            Kind.EXIT_CODES, "Retry only these exit codes: 1,75-78.", most=limits.EXIT_CODES, section=Section.RETRIES
        ),
    ]
    fail_on: Annotated[
        Iterable[int] | None,
        Field(Kind.EXIT_CODES, "Never retry these exit codes.", most=limits.EXIT_CODES, section=Section.RETRIES),
    ]
    max_failures: Annotated[
        int | None, Field(Kind.LIMIT, "Stop the job once N tasks have failed.", section=Section.RETRIES)
    ]
    after: Annotated[
        After | Sequence[After] | None,
        Field(
            Kind.DEPENDENCIES,
            "Wait until that job has succeeded, or else HOW: failed, finished, unsuccessful, started or same_index. "
            "7.3:started+5m is 5 minutes after task 3 of job 7 starts.",
            most=limits.DEPENDENCIES,
        ),
    ]
    after_any: Annotated[bool | None, Field(Kind.SWITCH, "One of the --after is enough.", section=Section.START)]
    after_same_name: Annotated[
        bool | None, Field(Kind.SWITCH, "Wait for your earlier jobs of this --name.", section=Section.START)
    ]
    wait_if_unmet: Annotated[
        bool | None,
        Field(Kind.SWITCH, "Stay queued, and do not fail, if --after cannot be met.", section=Section.START),
    ]
    start_after: Annotated[
        datetime | Duration | None,
        Field(Kind.TIME, "Not before then: 2h, 23:30 or 2030-01-31T23:30.", section=Section.START),
    ]
    hold: Annotated[bool | None, Field(Kind.SWITCH, "Start nothing until `batchctl release`.", section=Section.START)]
    unless_running: Annotated[
        bool | None, Field(Kind.SWITCH, "Submit nothing if a job of this --name has not ended.", section=Section.START)
    ]
    notify_on: Annotated[
        str | Sequence[str] | None,
        Field(
            Kind.TEXTS,
            "Report only some of started,succeeded,failed,cancelled.",
            "EVENT",
            most=4,
            section=Section.OUTPUT,
        ),
    ]
    on_failure: Annotated[
        str | None, Field(Kind.TEXT, "If the job fails, run this line as a new job.", "LINE", section=Section.OUTPUT)
    ]
    on_success: Annotated[
        str | None, Field(Kind.TEXT, "If the job succeeds, run this line as a new job.", "LINE", section=Section.OUTPUT)
    ]


class _PoolOrService(TypedDict, total=False):
    idle_timeout: Annotated[Duration | None, Field(Kind.TIMEOUT, "Stop its processes after this long with no task.")]
    start_timeout: Annotated[
        Duration | None, Field(Kind.TIMEOUT, "How long a new process may take to become ready.", default=600.0)
    ]


class _Serving(TypedDict, total=False):
    replicas: Annotated[int | None, Field(Kind.COUNT, "How many replicas.", default=1, most=limits.REPLICAS)]
    port: Annotated[
        int | None, Field(Kind.COUNT, "For a program that cannot take its port from $BATCH_PORT.", most=65535)
    ]
    ready_http: Annotated[str | None, Field(Kind.TEXT, "Ready when a GET of this path succeeds.", "PATH")]
    ready_tcp: Annotated[bool | None, Field(Kind.SWITCH, "Ready when its port accepts a connection.")]
    ready_exec: Annotated[str | None, Field(Kind.TEXT, "Ready when this line, run beside it, exits with 0.", "LINE")]
    ready_body: Annotated[
        str | None, Field(Kind.TEXT, "POST this to the path, in place of the GET.", "JSON", section=Section.PROBE)
    ]
    ready_headers: Annotated[
        Mapping[str, Text] | None,
        Field(
            Kind.LABELS,
            "Send this header to the path.",
            flag="--ready-header",
            most=limits.LABELS,
            section=Section.PROBE,
        ),
    ]
    ready_delay: Annotated[Duration | None, Field(Kind.DURATION, "Before the first probe.", section=Section.PROBE)]
    ready_period: Annotated[
        Duration | None, Field(Kind.DURATION, "Between two probes.", default=2.0, section=Section.PROBE)
    ]
    ready_timeout: Annotated[
        Duration | None, Field(Kind.DURATION, "How long one probe may take.", default=10.0, section=Section.PROBE)
    ]
    ready_failures: Annotated[
        int | None,
        Field(
            Kind.COUNT,
            "Restart a replica that was ready after N failed probes in a row.",
            default=3,
            section=Section.PROBE,
        ),
    ]


class ServiceOptions(_Serving, _PoolOrService, _JobOrService, total=False):
    """Those of a job's task apply to each replica."""


class PoolOptions(WorkerOptions, _PoolOrService, total=False):
    recycle_after: Annotated[int | None, Field(Kind.COUNT, "Replace a worker after N tasks.")]
    model_id: Annotated[str | None, Field(Kind.LABEL, "Workers see it as $BATCH_MODEL_ID.", section=Section.OTHER)]
    build_id: Annotated[str | None, Field(Kind.LABEL, "Workers see it as $BATCH_BUILD_ID.", section=Section.OTHER)]


class ScheduleRuleOptions(TypedDict, total=False):
    cron: Annotated[str | None, Field(Kind.LABEL, "Fire at these times, as in crontab: '30 2 * * MON-FRI'.", "EXPR")]
    tz: Annotated[str | None, Field(Kind.LABEL, "The zone of --cron, such as Europe/Berlin. Default: UTC.", "ZONE")]
    every: Annotated[Duration | None, Field(Kind.DURATION, "Fire at this interval, from 1s on.")]
    overlap: Annotated[
        Literal["skip", "queue", "replace", "allow"] | None,
        Field(Kind.CHOICE, "If the last job has not ended. Default: skip.", "skip|queue|replace|allow"),
    ]
    catch_up: Annotated[
        Literal["none", "last", "all"] | None,
        Field(Kind.CHOICE, "Which missed fires to run. Default: last.", "none|last|all"),
    ]


class ScheduleOptions(ScheduleRuleOptions, JobOptions, total=False):
    # As for `submit_pipeline`, in place of a job.
    pipeline: Annotated[Mapping[str, Mapping[str, Any]] | None, Field(Kind.OTHER)]


def _described(name: str, field: Field) -> Field:
    flag = field.flag or f"--{name.replace('_', '-')}"
    return field._replace(flag=flag if field.help else "", proto=field.proto or name)


FIELDS = {
    name: _described(name, annotation.__metadata__[0])
    for options in (ScheduleOptions, PoolOptions, ServiceOptions)
    for name, annotation in options.__annotations__.items()
}

# Groups of names, each that of an option or of a field of the proto.
WHAT_RUNS = ("command", "run", "steps")
INDEX_FIELDS = ("task_count", "first_task_index", "task_indexes")  # `array` sets these.
INPUT_SOURCES = ("inputs", "each_line", "each_file")
LISTED_FROM_FILES = ("each_line", "each_file", "each_row")  # at submission, or with `expand_at_start` by the server
NOT_FOR_POOL_JOBS = {
    *(_Process.__annotations__ | _Steps.__annotations__ | _OwnProcess.__annotations__),
    *("command", "volumes", "resources", "soft_memory", "workdir_tree"),
}

# The flag for each name that an error may give.
FLAGS = {key: field.flag for name, field in FIELDS.items() if field.flag for key in (name, field.proto)}
FLAGS |= dict.fromkeys(INDEX_FIELDS, FLAGS["array"]) | {"columns": FLAGS["each_row"], "from_time": "--from"}
