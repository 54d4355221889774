"""The entry point of `batchctl`. It turns every exception into a message and an exit code."""

import gc
import io
import os
import signal
import sys
from collections.abc import Callable

import click

from batchctl import __version__
from batchctl.cli import commands, exit_codes
from batchctl.cli.arguments import completion
from batchctl.cli.display.output import WarningHandler, print_error, say
from batchctl.client import logger
from batchctl.errors import UserError


def _action_option(flag: str, action: Callable[[], None], help: str) -> click.Option:
    def act(context: click.Context, _: click.Parameter, is_given: bool) -> None:
        if is_given and not context.resilient_parsing:  # Click parses that way during completion.
            action()
            context.exit()

    return click.Option([flag], is_flag=True, expose_value=False, callback=act, help=help)


class _Program(commands.Group):
    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
        except KeyboardInterrupt:  # Click would exit with 1.
            # A shell stops its loop or script only if the command has died of the signal.
            _discard_unwritable_output()
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)
            sys.exit(exit_codes.INTERRUPTED)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Describes only the common commands and names the rest, as a line for each would not fit a screen."""
        with formatter.section("Common commands"):
            formatter.write_dl([(name, self.commands[name].get_short_help_str(limit=66)) for name in commands.COMMON])
        with formatter.section("More commands, each with its own --help"):
            formatter.write_dl([(purpose, ", ".join(table)) for purpose, table in commands.BY_PURPOSE.items()])
        formatter.write_paragraph()
        formatter.write_text(f"Options: {', '.join(option.opts[-1] for option in self.get_params(ctx))}")


app = _Program(
    "Queue, run and watch batch jobs. Commands use the server at $BATCHCTL_SERVER, "
    "or else a local one, which starts on demand and keeps its state in $BATCHCTL_HOME.",
    {name: entry for table in (commands.COMMON, *commands.BY_PURPOSE.values()) for name, entry in table.items()},
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    params=[
        _action_option("--version", lambda: print(f"batchctl {__version__}"), "Print the version."),
        _action_option("--install-completion", completion.install, "Install completion for $SHELL."),
        _action_option("--show-completion", completion.show, "Print the completion script."),
    ],
)


def _set_up_output() -> None:
    if hasattr(signal, "SIGPIPE"):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End quietly under `| head`.
    # Our own error explains a failed handshake. A job on a local server would inherit the variable.
    if os.environ.get("BATCHCTL_SERVER"):
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    for stream in ("stdout", "stderr"):
        if getattr(sys, stream) is None:  # It is closed. What is printed to None would go to stdout.
            setattr(sys, stream, open(os.devnull, "w", errors="backslashreplace"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logger.addHandler(WarningHandler())


def _discard_unwritable_output() -> None:
    """Drops buffered output that cannot be written. Python would try again at exit, warn, and exit with 120."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def main() -> None:
    _set_up_output()
    try:
        try:
            app(prog_name="batchctl")
        finally:
            sys.stdout.flush()  # While a full disk can still be reported.
    except (UserError, OSError) as error:
        print_error(error)
        sys.exit(exit_codes.OUR_ERROR)
    except MemoryError:
        say("error: there is not enough memory for this command. Raise its limit (ulimit -v), or give it less input.")
        sys.exit(exit_codes.OUR_ERROR)
    except Exception as error:
        say(f"error: unexpected {error!r}. This is a bug in batchctl: please report it, with the command.")
        sys.exit(exit_codes.OUR_ERROR)
    finally:
        _discard_unwritable_output()
        gc.freeze()  # Python would spend a tenth of a command's time on collecting garbage as it exits.
