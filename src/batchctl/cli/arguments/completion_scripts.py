"""Prints or installs the script by which a shell asks us for completions."""

import os
from pathlib import Path

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

from batchctl.cli.display.output import say
from batchctl.client.errors import BatchctlError

_SHELLS = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}
_PLACES = {
    "bash": "~/.bash_completions/batchctl.sh",
    "zsh": "~/.zfunc/_batchctl",
    "fish": "~/.config/fish/completions/batchctl.fish",
}
# For the shells that do not look there by themselves: a file that they read at their start, and a line for it.
_HOOKS = {
    "bash": ("~/.bashrc", f"source {_PLACES['bash']}"),
    "zsh": ("~/.zshrc", "fpath+=~/.zfunc; autoload -Uz compinit; compinit"),
}


def show() -> None:
    print(_script(_shell()))


def install() -> None:
    shell = _shell()
    place = Path(_PLACES[shell]).expanduser()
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
