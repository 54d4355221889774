"""Shell completion: the script that a shell loads, and the job ids that it asks for. It never starts a server."""

import os
from pathlib import Path

import click
from click.shell_completion import BashComplete, CompletionItem, FishComplete, ZshComplete

from batchctl.cli.display.output import say
from batchctl.client.errors import BatchctlError

_SHELLS = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}
_SCRIPT_PATHS = {
    "bash": "~/.bash_completions/batchctl.sh",
    "zsh": "~/.zfunc/_batchctl",
    "fish": "~/.config/fish/completions/batchctl.fish",
}
# For shells that do not load that path by themselves: their startup file, and the line to add to it.
_HOOKS = {
    "bash": ("~/.bashrc", f"source {_SCRIPT_PATHS['bash']}"),
    "zsh": ("~/.zshrc", "fpath+=~/.zfunc; autoload -Uz compinit; compinit"),
}
_NEWEST = 50
_TIMEOUT = 1.0


def show() -> None:
    print(_script(_shell()))


def install() -> None:
    shell = _shell()
    place = Path(_SCRIPT_PATHS[shell]).expanduser()
    place.parent.mkdir(parents=True, exist_ok=True)
    place.write_text(f"{_script(shell)}\n")
    if shell in _HOOKS:
        _add_once(*_HOOKS[shell])
    say(f"installed {place}. It takes effect in the next {shell} that you start.")


def _shell() -> str:
    if (shell := os.path.basename(os.environ.get("SHELL", ""))) not in _SHELLS:
        raise BatchctlError(f"there is completion for {', '.join(_SHELLS)}. Set $SHELL to the one that you use.")
    return shell


def _script(shell: str) -> str:
    return _SHELLS[shell](click.get_current_context().command, {}, "batchctl", "_BATCHCTL_COMPLETE").source()


def _add_once(path: str, line: str) -> None:
    with open(os.path.expanduser(path), "a+b") as file:
        file.seek(0)
        if line.encode() not in file.read():
            file.write(f"\n{line}\n".encode())


def job_ids(incomplete: str) -> list[CompletionItem]:
    # Every command loads this module, also `serve`, which needs no client.
    from batchctl.cli.display.formatting import enum_name
    from batchctl.client.blocking import Client
    from batchctl.client.wire.endpoint import Endpoint

    try:
        endpoint = Endpoint.locate()
        if endpoint.is_local and not endpoint.home.has_server():
            return []
        with Client(timeout=_TIMEOUT, start_server=False) as client:
            jobs = list(client.jobs(limit=_NEWEST))
    except (BatchctlError, OSError):
        return []
    # The description is the state and not the name, as zsh and fish would interpret characters in a name.
    choices = [("last", "the newest job"), *((str(job.job_id), enum_name(job).lower()) for job in jobs)]
    return [CompletionItem(value, help=meaning) for value, meaning in choices if value.startswith(incomplete)]
