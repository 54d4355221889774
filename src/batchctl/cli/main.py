"""The table of commands, and the one place where an error becomes an exit code."""

import io
import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from batchctl import __version__
from batchctl.cli import (
    backup,
    capacity,
    control,
    download,
    listing,
    logs,
    pools,
    serve,
    server,
    status,
    submitting,
    tokens,
    waiting,
)
from batchctl.cli.complaints import complain
from batchctl.cli.exit_codes import OUR_ERROR
from batchctl.cli.output import Notices, say
from batchctl.cli.web import web
from batchctl.client.connection import logger
from batchctl.client.errors import BatchctlError

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
# Whatever follows the program's name is the program's, with or without `--`.
_TAKES_A_COMMAND = {"allow_interspersed_args": False}

app.command(context_settings=_TAKES_A_COMMAND)(submitting.submit)
app.command(context_settings=_TAKES_A_COMMAND)(submitting.run)
for command in (
    *(waiting.wait, logs.logs, download.download, status.status, status.why, listing.ls, listing.tasks, listing.events),
    *(control.cancel, submitting.retry, control.hold, control.release, control.update, control.signal, control.rm),
    *(capacity.nodes, capacity.drain, capacity.undrain),
    *(web, serve.serve, server.stop, server.address, backup.backup, serve.restore),
):
    app.command()(command)


def _add_group(name: str, summary: str, **commands: Callable[..., None]) -> None:
    group = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help=summary)
    for word, command in commands.items():
        group.command(word)(command)
    app.add_typer(group, name=name)


_add_group(
    "resource",
    "Set limits that all jobs share.",
    ls=capacity.list_resources,
    set=capacity.set_resource,
    rm=capacity.delete_resource,
)
_add_group(
    "pool",
    "Keep workers warm, each with its model loaded.",
    **{
        command.__name__: command
        for command in (pools.create, pools.ls, pools.status, pools.logs, pools.resize, pools.rm)
    },
)
_add_group("token", "Say who may call.", create=tokens.create, ls=tokens.ls, rm=tokens.rm)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"batchctl {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Queue, run and watch batch jobs.

    Commands talk to the server of $BATCHCTL_HOME, and start it if there is none. Set
    $BATCHCTL_SERVER to HOST:PORT to talk to another.
    """


def main() -> None:
    if hasattr(signal, "SIGPIPE"):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End quietly under `| head`.
    if os.environ.get("BATCHCTL_SERVER"):  # Then no job inherits our environment.
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # We say ourselves why a handshake failed.
    if sys.stdout is None:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logger.addHandler(Notices())
    try:
        app(prog_name="batchctl")
    except (BatchctlError, OSError) as error:
        complain(error)
        sys.exit(OUR_ERROR)
    except Exception as error:
        say(f"error: batchctl has a bug, and met {error!r}. Please report it, with the command.")
        sys.exit(OUR_ERROR)
