"""The table of commands. Each is a function in this package, and its module is loaded only when it is asked for."""

import importlib
import sys
from collections import UserDict
from collections.abc import Mapping
from typing import Any

import click

from batchctl.cli import exit_codes
from batchctl.cli.arguments.signatures import Command
from batchctl.cli.display.output import print_error, say
from batchctl.client.errors import NothingToDo
from batchctl.errors import UserError


class Group(click.Group):
    def __init__(self, help: str, commands: Mapping[str, "str | Group"], **settings: Any) -> None:
        """`commands` has a group, or the `module.function` of a command, for each name."""
        super().__init__(help=help, commands=_LoadedOnDemand(commands), **settings)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # Click would sort them.


_Table = dict[str, str | Group]


class _ReportingCommand(Command):
    def invoke(self, ctx: click.Context) -> None:
        """Prints errors here, where Click's context still knows the command's flags, which they name."""
        try:
            super().invoke(ctx)
        except NothingToDo as outcome:
            say(str(outcome))
        except UserError as error:
            print_error(error)
            sys.exit(exit_codes.OUR_ERROR)


class _LoadedOnDemand(UserDict[str, Any]):
    def __getitem__(self, name: str) -> click.Command:
        if isinstance(entry := self.data[name], Group):
            return entry
        module, function = entry.split(".")
        return _ReportingCommand(name, getattr(importlib.import_module(f"{__name__}.{module}"), function))


def _functions(module: str, *names: str) -> _Table:
    return {name: f"{module}.{name}" for name in names}


# The help describes each of these, and only names the others.
COMMON: _Table = {
    "run": "submit.run",
    "submit": "submit.submit",
    "ls": "status.ls",
    "status": "status.status",
    "logs": "follow.logs",
    "cancel": "control.cancel",
    "retry": "submit.retry",
    "web": "server.web",
}
BY_PURPOSE: dict[str, _Table] = {
    "Inspect jobs": {
        **_functions("status", "why", "tasks"),
        **_functions("follow", "wait", "events"),
        **_functions("usage", "top", "usage"),
        "results": "results.results",
        "download": "download.download",
    },
    "Control jobs": {
        **_functions("control", "hold", "release", "update", "requeue", "signal", "rm"),
        "exec": "execs.exec_",
    },
    "Beyond single jobs": {
        "pool": Group(
            "Manage pools of workers that keep a model loaded.",
            _functions("pools", "create", "ls", "status", "logs", "resize", "rm"),
        ),
        "service": Group(
            "Manage services: long-running servers that jobs can wait for and call.",
            _functions("services", "create", "ls", "status", "logs", "update", "scale", "restart", "rm")
            | {"exec": "execs.in_service"},
        ),
        "schedule": Group(
            "Manage schedules, which submit jobs at set times.",
            _functions("schedules", "create", "ls", "status", "update", "pause", "resume", "trigger", "rm", "preview"),
        ),
        "notifier": Group(
            "Manage notifiers, which send a webhook or a message when a job ends.",
            _functions("notifiers", "create", "ls", "test", "rm"),
        ),
        "slurm": Group("Use Slurm's commands, such as sbatch and squeue, with batchctl.", {"install": "slurm.install"}),
    },
    "Nodes and users": {
        **_functions("nodes", "nodes", "drain", "undrain"),
        "resource": Group(
            "Manage named resources, such as licences, of which running tasks can hold only so many.",
            {"ls": "nodes.ls", "set": "nodes.set_total", "rm": "nodes.rm"},
        ),
        "limit": Group(
            "Manage limits on each user's CPUs, GPUs, memory and jobs.",
            {"set": "limits.set_limit", "ls": "limits.ls", "rm": "limits.rm"},
        ),
        "token": Group("Manage access tokens.", _functions("tokens", "create", "ls", "rm")),
        "user": Group("Manage the OS users that jobs run as.", {"assign": "tokens.assign"}),
    },
    "Run the server": {
        "serve": "serve.serve",
        **_functions("server", "stop", "address"),
        **_functions("backup", "backup", "restore"),
    },
}
