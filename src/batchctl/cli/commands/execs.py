"""`exec`."""

import sys
from typing import Annotated

from batchctl.cli.arguments.parsing import count_option
from batchctl.cli.arguments.selection import OneId, one_id
from batchctl.cli.arguments.signatures import Argument, Option
from batchctl.cli.command_client import CommandClient
from batchctl.cli.relaying import exec_beside


def exec_(
    job: OneId,
    command: Annotated[list[str], Argument("-- PROGRAM ARG", help="Run exactly this, with no shell.")],
    task: Annotated[int | None, count_option("--task", "The task with this index. Default: the first.")] = None,
    tty: Annotated[bool, Option("-t", "--tty", help="Give the program a terminal.")] = False,
) -> None:
    """Run a program beside a running task, and exit with its code.

    It has the task's user, directory, variables, GPUs and container, and gets this command's stdin and signals. It
    ends when the task does, or this command.
    """
    with CommandClient() as client:
        sys.exit(exec_beside(client.job(one_id(client, job)), command, task, tty))
