"""The options that several commands have, and short ways to declare one."""

from typing import Annotated

from batchctl.cli.arguments import parsing
from batchctl.cli.arguments.signatures import Argument, Option


def text(flag: str, metavar: str, help: str) -> Option:
    return Option(flag, metavar=metavar, help=help)


def count(flag: str, help: str) -> Option:
    return Option(flag, parser=parsing.count, metavar="N", help=help)


def duration(flag: str, help: str) -> Option:
    return Option(flag, parser=parsing.duration, metavar="D", help=help)


Json = Annotated[bool, Option("--json", help="Print the server's reply as JSON.")]
RequestId = Annotated[str | None, text("--request-id", "TEXT", "The same command with the same id makes nothing new.")]

# Of a job's tasks, or of a pool's workers.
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
Command = Annotated[
    list[str] | None, Argument("-- PROGRAM ARG", help="Run exactly this, with no shell.", is_program=True)
]
ShellLine = Annotated[str | None, text("-c", "LINE", "Run this line with bash.")]
Setup = Annotated[str | None, text("--setup", "LINE", "Run this line first, in each attempt.")]
Env = Annotated[list[str] | None, text("--env", "K=V", "Set a variable for the tasks.")]
Secrets = Annotated[list[str] | None, text("--secret", "K", "Pass on this variable, and never show it.")]
Workdir = Annotated[str | None, text("--workdir", "DIR", "Where tasks start. Default: here.")]
Grace = Annotated[float | None, duration("--grace", "From SIGTERM to SIGKILL. Default: 10s.")]
Require = Annotated[list[str] | None, text("--require", "K=V", "Only on nodes with this label. K!=V: without.")]
Placement = Annotated[
    str | None,
    Option("--placement", parser=parsing.placement, metavar="pack|spread", help="On few nodes, or over many."),
]
MaxPerNode = Annotated[int | None, count("--max-per-node", "At most this many tasks on one node.")]


def in_bytes(memory: int | None) -> str | None:
    """With its unit, or the SDK would take a small size for a mistake."""
    return None if memory is None else f"{memory}B"
