"""The commands `exec` and `service exec`, which run a program beside a task or a replica."""

import sys
from typing import Annotated

from batchctl.cli.arguments import parsing
from batchctl.cli.arguments.parsing import count_option
from batchctl.cli.arguments.selection import JobId, resolve_id
from batchctl.cli.arguments.signatures import Argument, Option
from batchctl.cli.command_client import CommandClient
from batchctl.cli.interactive import exec_beside

Program = Annotated[list[str], Argument("-- PROGRAM ARG", help="Run exactly this, with no shell.")]
Tty = Annotated[bool, Option("-t", "--tty", help="Give the program a terminal.")]


def exec_(
    job: JobId,
    command: Program,
    task: Annotated[int | None, count_option("--task", "The task with this index. Default: the first.")] = None,
    tty: Tty = False,
    cpus: Annotated[
        float | None,
        Option("--cpus", metavar="X", parser=parsing.cpus, help="Wait until this many of the task's CPUs are free."),
    ] = None,
    gpus: Annotated[
        int | None, count_option("--gpus", "Wait until this many of its GPUs are free, and use only those.")
    ] = None,
    group: Annotated[
        str | None,
        Option("--group", metavar="NAME", help="Share those CPUs and GPUs with the other programs of this group."),
    ] = None,
    workdir: Annotated[
        str, Option("--workdir", metavar="DIR", help="Where the program starts. Default: the task's directory.")
    ] = "",
) -> None:
    """Run a program beside a running task, and exit with its code.

    The program has the task's user, directory, variables, GPUs and container, and gets this command's stdin and
    signals. It ends when the task or this command ends. With --cpus, --gpus or --group it counts as part of the task's
    work: it waits for its share of the task's resources, and survives a restart of the server.
    """
    with CommandClient() as client:
        handle = client.job(resolve_id(client, job))
        sys.exit(exec_beside(handle, command, task, has_tty=tty, cpus=cpus, gpus=gpus, group=group, workdir=workdir))


def in_service(
    name: Annotated[str, Argument("NAME", help="The service.")],
    command: Program,
    replica: Annotated[
        int | None, count_option("--replica", "The replica with this number. Default: a ready one.")
    ] = None,
    tty: Tty = False,
) -> None:
    """Run a program beside a replica, as `batchctl exec` does beside a task."""
    with CommandClient() as client:
        sys.exit(exec_beside(client.service(name), command, replica, has_tty=tty))
