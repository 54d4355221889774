"""The options that describe a job, shared by `submit` and `run`."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import typer
from typer import Argument, Option

from batchctl.cli import parsing
from batchctl.client import inheritance
from batchctl.ostext import to_wire
from batchctl.v1 import spec_pb2


@dataclass(frozen=True)
class JobOptions:
    command: Annotated[
        list[str] | None, Argument(metavar="[-- PROGRAM ARG...]", help="Run exactly this, with no shell.")
    ] = None
    shell_line: Annotated[str | None, Option("-c", metavar="LINE", help="Run this line with bash.")] = None
    name: Annotated[str, Option("--name", metavar="TEXT", help="A free label for the job.")] = ""
    labels: Annotated[list[str] | None, Option("--label", metavar="K=V", help="Label the job.")] = None
    env: Annotated[list[str] | None, Option("--env", metavar="K=V", help="Set a variable for the task.")] = None
    workdir: Annotated[str | None, Option("--workdir", metavar="DIR", help="Where the task starts. Default: here.")] = (
        None
    )
    cpus: Annotated[
        float | None, Option("--cpus", parser=parsing.cpus, metavar="X", help="CPUs for the task. Default: 1.")
    ] = None
    priority: Annotated[
        int | None, Option("--priority", min=0, max=99, metavar="N", help="Higher goes first. Default: 50.")
    ] = None
    grace: Annotated[
        float | None,
        Option("--grace", parser=parsing.duration, metavar="D", help="From SIGTERM to SIGKILL. Default: 10s."),
    ] = None

    def to_spec(self, is_local: bool) -> spec_pb2.JobSpec:
        if bool(self.command) == (self.shell_line is not None):
            raise typer.BadParameter("say what to run: either -- PROGRAM ARG..., or -c 'SHELL LINE'.")
        spec = spec_pb2.JobSpec(
            name=to_wire(self.name),
            labels=parsing.pairs("--label", self.labels),
            command=map(to_wire, self.command or ()),
            run=to_wire(self.shell_line or ""),
            env=parsing.pairs("--env", self.env),
            workdir=to_wire(self._local_workdir() if is_local else self.workdir or ""),
            resources=spec_pb2.Resources(cpus=self.cpus),
            priority=self.priority,
        )
        if self.grace is not None:
            spec.grace.FromMicroseconds(round(self.grace * 1e6))
        return spec

    def _local_workdir(self) -> str:
        workdir = os.path.expanduser(self.workdir or "")
        if not os.path.isabs(workdir):
            here = inheritance.working_directory()
            workdir = os.path.realpath(workdir) if workdir else here
        return workdir


def with_job_options(command: Callable[[JobOptions], None]) -> Callable[..., None]:
    """Shows Typer each field of JobOptions as a parameter of `command`."""

    @functools.wraps(command)
    def spread(**values: Any) -> None:
        command(JobOptions(**values))

    spread.__signature__ = inspect.signature(JobOptions)  # type: ignore[attr-defined]
    spread.__annotations__ = {field.name: field.type for field in dataclasses.fields(JobOptions)}
    return spread
