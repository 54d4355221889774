"""The options that describe a job, shared by `submit` and `run`, and in part by `retry` and `update`."""

import dataclasses
import functools
import inspect
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any

import typer
from typer import Argument, Option

from batchctl.cli import parsing
from batchctl.client.errors import quoted
from batchctl.client.options import JobOptions

_AFTER = re.compile(r"(\d{1,18}|last)(?::(succeeded|failed|finished))?", re.ASCII)


def text(flag: str, metavar: str, help: str) -> Any:
    return Option(flag, metavar=metavar, help=help, show_default=False)


def count(flag: str, help: str) -> Any:
    return Option(flag, parser=parsing.count, metavar="N", help=help)


def duration(flag: str, help: str) -> Any:
    return Option(flag, parser=parsing.duration, metavar="D", help=help)


Cpus = Annotated[float | None, Option("--cpus", parser=parsing.cpus, metavar="X", help="CPUs for each task.")]
Gpus = Annotated[float | None, Option("--gpus", parser=parsing.gpus, metavar="X", help="GPUs, or a fraction of one.")]
Memory = Annotated[
    int | None,
    Option("--memory", parser=parsing.size, metavar="SIZE", help="Each task's limit, such as 4G."),
]
Resources = Annotated[list[str] | None, text("--resource", "NAME=N", "Hold N of a named resource.")]
Timeout = Annotated[float | None, duration("--timeout", "How long one attempt may run.")]
JobTimeout = Annotated[float | None, duration("--job-timeout", "How long the job may take, from its start.")]
MaxParallel = Annotated[int | None, count("--max-parallel", "At most this many tasks at once. 0: no limit.")]
Priority = Annotated[
    int | None,
    Option("--priority", parser=parsing.priority, metavar="N", help="0 to 99. Higher goes first; 50 is usual."),
]
Command = Annotated[list[str] | None, Argument(metavar="-- PROGRAM ARG", help="Run exactly this, with no shell.")]
ShellLine = Annotated[str | None, text("-c", "LINE", "Run this line with bash.")]
Setup = Annotated[str | None, text("--setup", "LINE", "Run this line first, in each attempt.")]
Env = Annotated[list[str] | None, text("--env", "K=V", "Set a variable for the tasks.")]
Secrets = Annotated[list[str] | None, text("--secret", "K", "Pass on this variable, and never show it.")]
Workdir = Annotated[str | None, text("--workdir", "DIR", "Where tasks start. Default: here.")]
Grace = Annotated[float | None, duration("--grace", "From SIGTERM to SIGKILL. Default: 10s.")]
Require = Annotated[list[str] | None, text("--require", "K=V", "Only on nodes with this label. K!=V: without.")]
Placement = Annotated[str | None, text("--placement", "pack|spread", "On few nodes, or over many.")]
MaxPerNode = Annotated[int | None, count("--max-per-node", "At most this many tasks on one node.")]


@dataclass(frozen=True)
class JobFlags:
    command: Command = None
    shell_line: ShellLine = None
    file: Annotated[
        str | None,
        Option("-f", "--file", metavar="FILE", help="A native, Cloud Batch or SkyPilot job file. - is stdin."),
    ] = None
    file_format: Annotated[
        str | None, text("--format", "NAME", "native, cloud-batch or skypilot. Default: by the file's content.")
    ] = None
    dry_run: Annotated[bool, Option("--dry-run", help="Print the job as a native file, and submit nothing.")] = False
    setup: Setup = None
    name: Annotated[str | None, text("--name", "TEXT", "A free label for the job.")] = None
    labels: Annotated[list[str] | None, text("--label", "K=V", "Label the job.")] = None
    env: Env = None
    secrets: Secrets = None
    workdir: Workdir = None
    artifacts: Annotated[
        list[str] | None, text("--artifact", "'GLOB'", "Keep these files when a task ends, for `batchctl download`.")
    ] = None
    image: Annotated[str | None, text("--image", "REF", "Run in a container of this image.")] = None

    pool: Annotated[str | None, text("--pool", "NAME", "Give the tasks to the workers of this pool.")] = None
    array: Annotated[
        range | None,
        Option("--array", parser=parsing.indexes, metavar="N|A-B", help="One task for each $BATCH_TASK_INDEX."),
    ] = None
    each_line: Annotated[
        str | None, text("--each-line", "FILE", "One task for each line, as $BATCH_INPUT. - is stdin.")
    ] = None
    each_file: Annotated[
        str | None, text("--each-file", "'GLOB'", "One task for each file, as $BATCH_INPUT. Quote the glob.")
    ] = None
    output_dir: Annotated[
        str | None, text("--output-dir", "DIR", "Where $BATCH_OUTPUT goes when its task succeeds.")
    ] = None
    skip_existing: Annotated[bool, Option("--skip-existing", help="Leave out files whose output exists.")] = False
    max_parallel: MaxParallel = None
    in_order: Annotated[bool, Option("--in-order", help="Run the tasks one after another.")] = False
    max_failures: Annotated[int | None, count("--max-failures", "Stop the job once N tasks have failed.")] = None

    cpus: Cpus = None
    gpus: Gpus = None
    memory: Memory = None
    resources: Resources = None

    gang: Annotated[int | None, count("--gang", "N tasks that start, fail and are retried together.")] = None
    require: Require = None
    placement: Placement = None
    max_per_node: MaxPerNode = None
    retries: Annotated[int | None, count("--retries", "Try a failed task again, up to N times.")] = None
    lost_retries: Annotated[int | None, count("--lost-retries", "The same for a lost one. Default: --retries.")] = None
    retry_delay: Annotated[float | None, duration("--retry-delay", "Before a retry; it doubles. Default: 1s.")] = None
    retry_on: Annotated[list[str] | None, text("--retry-on", "CODES", "Retry only these exit codes: 1,75-78.")] = None
    fail_on: Annotated[list[str] | None, text("--fail-on", "CODES", "Never retry these exit codes.")] = None
    timeout: Timeout = None
    job_timeout: JobTimeout = None
    grace: Grace = None

    priority: Priority = None
    after: Annotated[
        list[str] | None, text("--after", "ID[:HOW]", "Wait until that job has succeeded, :failed or :finished.")
    ] = None
    start_after: Annotated[
        datetime | None,
        Option("--start-after", parser=parsing.moment, metavar="WHEN", help="2h, 23:30 or 2030-01-31T23:30."),
    ] = None
    hold: Annotated[bool, Option("--hold", help="Start nothing until `batchctl release`.")] = False

    def to_options(self) -> JobOptions:
        """All but the command and the dependencies."""
        self._check_glob_was_quoted()
        ways = bool(self.command) + (self.shell_line is not None) + (self.pool is not None)
        if ways > 1 or (not ways and self.file is None and not self.image):
            raise typer.BadParameter(
                "say what to run: either -- PROGRAM ARG..., or -c 'SHELL LINE', or -f FILE, or --pool NAME."
            )
        if self.file_format is not None and self.file is None:
            raise typer.BadParameter("--format says how to read a job file. Name one with -f.")
        if self.file == self.each_line == "-":
            raise typer.BadParameter("-f and --each-line cannot both read stdin. Put one of them in a file.")
        lists = {"--array": self.array, "--each-line": self.each_line, "--each-file": self.each_file}
        if len(given := [flag for flag, value in lists.items() if value is not None]) > 1:
            raise typer.BadParameter(f"{given[0]} and {given[1]} both say which tasks there are. Give only one.")
        if self.skip_existing and self.file is None and (self.each_file is None or self.output_dir is None):
            raise typer.BadParameter("--skip-existing needs --each-file and --output-dir, which name the outputs.")
        return JobOptions(
            cpus=self.cpus,
            gpus=self.gpus,
            memory=in_bytes(self.memory),
            resources=parsing.amounts("--resource", self.resources),
            timeout=self.timeout,
            job_timeout=self.job_timeout,
            run=self.shell_line,
            setup=self.setup,
            name=self.name,
            labels=parsing.pairs("--label", self.labels),
            env=parsing.pairs("--env", self.env),
            secrets=self.secrets,
            workdir=self.workdir,
            artifacts=self.artifacts,
            image=self.image,
            pool=self.pool,
            array=self.array,
            each_line=self.each_line,
            each_file=self.each_file,
            output_dir=self.output_dir,
            skip_existing=self.skip_existing,
            max_parallel=self.max_parallel,
            in_order=self.in_order,
            max_failures=self.max_failures,
            gang=self.gang,
            require=self.require,
            placement=self.placement,
            max_per_node=self.max_per_node,
            retries=self.retries,
            lost_retries=self.lost_retries,
            retry_delay=self.retry_delay,
            retry_on=parsing.exit_codes("--retry-on", self.retry_on),
            fail_on=parsing.exit_codes("--fail-on", self.fail_on),
            grace=self.grace,
            priority=self.priority,
            start_after=self.start_after,
            hold=self.hold,
        )

    def dependencies(self) -> list[tuple[str, str]]:
        """Each is an id or `last`, and a condition."""
        found = []
        for given in self.after or ():
            if not (match := _AFTER.fullmatch(given.lower())):
                problem = (
                    f"{quoted(given)} is not a job's id or `last`, alone or with :succeeded, :failed or :finished."
                )
                raise typer.BadParameter(problem, param_hint="--after")
            found.append((match[1], match[2] or "succeeded"))
        return found

    def _check_glob_was_quoted(self) -> None:
        """Once the shell has expanded a glob, its second match stands where the program should."""
        first, second = self.each_file, self.command[0] if self.command else None
        if first and second and os.path.lexists(first) and os.path.lexists(second):
            suffix = os.path.splitext(first)[1]
            if not shutil.which(second) or (suffix and second.endswith(suffix)):
                example = os.path.join(os.path.dirname(first), f"*{suffix}")
                problem = f"the shell has expanded the glob to {quoted(first)}, {quoted(second)} and so on."
                raise typer.BadParameter(f"{problem} Quote it, as in {quoted(example)}.", param_hint="--each-file")


def in_bytes(memory: int | None) -> str | None:
    """With its unit, or the SDK would take a small size for a mistake."""
    return None if memory is None else f"{memory}B"


def with_job_flags(command: Callable[[JobFlags], None]) -> Callable[..., None]:
    """Shows Typer each field of JobFlags as a parameter of `command`."""

    @functools.wraps(command)
    def spread(**values: Any) -> None:
        command(JobFlags(**values))

    spread.__signature__ = inspect.signature(JobFlags)  # type: ignore[attr-defined]
    spread.__annotations__ = {field.name: field.type for field in dataclasses.fields(JobFlags)}
    return spread
