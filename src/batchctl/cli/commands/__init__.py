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
        """A command is named as `module.function`."""
        super().__init__(help=help, commands=_LoadedOnDemand(commands), **settings)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # Click would sort them.


_Table = dict[str, str | Group]


class _ReportingCommand(Command):
    def invoke(self, ctx: click.Context) -> None:
        """Errors are printed here, while the options that they are about are known."""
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
        "wait": "follow.wait",
        "why": "status.why",
        "tasks": "status.tasks",
        "events": "follow.events",
        "top": "usage.top",
        "usage": "usage.usage",
        "results": "results.results",
        "download": "download.download",
    },
    "Control them": {
        "hold": "control.hold",
        "release": "control.release",
        "update": "control.update",
        "requeue": "control.requeue",
        "signal": "control.signal",
        "exec": "execs.exec_",
        "rm": "control.rm",
    },
    "Set up for jobs": {
        "pool": Group(
            "Manage pools of workers that keep a model loaded.",
            {name: f"pools.{name}" for name in ("create", "ls", "status", "logs", "resize", "rm")},
        ),
        "service": Group(
            "Manage servers that jobs can wait for and call.",
            {
                name: f"services.{name}"
                for name in ("create", "ls", "status", "logs", "update", "scale", "restart", "rm")
            }
            | {"exec": "execs.in_service"},
        ),
        "schedule": Group(
            "Manage schedules, which submit jobs at set times.",
            {
                name: f"schedules.{name}"
                for name in ("create", "ls", "status", "update", "pause", "resume", "trigger", "rm", "preview")
            },
        ),
        "notifier": Group(
            "Manage notifiers, which report the ends of jobs.",
            {name: f"notifiers.{name}" for name in ("create", "ls", "test", "rm")},
        ),
        "slurm": Group("Answer Slurm's commands.", {"install": "slurm.install"}),
    },
    "Share the machines": {
        "nodes": "nodes.nodes",
        "drain": "nodes.drain",
        "undrain": "nodes.undrain",
        "resource": Group(
            "Manage named resources, which all jobs share.",
            {"ls": "nodes.ls", "set": "nodes.set_total", "rm": "nodes.rm"},
        ),
        "limit": Group(
            "Manage what each user may hold and ask for.",
            {"set": "limits.set_limit", "ls": "limits.ls", "rm": "limits.rm"},
        ),
        "token": Group("Manage access tokens.", {name: f"tokens.{name}" for name in ("create", "ls", "rm")}),
        "user": Group("Manage the OS users that jobs run as.", {"assign": "tokens.assign"}),
    },
    "Run the server": {
        "serve": "serve.serve",
        "stop": "server.stop",
        "address": "server.address",
        "backup": "backup.backup",
        "restore": "backup.restore",
    },
}
