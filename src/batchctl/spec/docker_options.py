"""Parses a container's `options` and `volumes`, which are written as for `docker run`.

Flags that have an equivalent in a field or in the job's shape are parsed here, so that they work with every runtime.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Self

from msgspec import Struct, field

from batchctl.errors import quoted

Flag = tuple[str, str | None]

_SHORT = {
    "a": "attach",
    "c": "cpu-shares",
    "d": "detach",
    "e": "env",
    "h": "hostname",
    "i": "interactive",
    "l": "label",
    "m": "memory",
    "p": "publish",
    "P": "publish-all",
    "q": "quiet",
    "t": "tty",
    "u": "user",
    "v": "volume",
    "w": "workdir",
}
_SWITCHES = {
    *("detach", "disable-content-trust", "help", "init", "interactive", "no-healthcheck", "no-hosts"),
    *("oom-kill-disable", "privileged", "publish-all", "quiet", "read-only", "rm", "sig-proxy", "tty"),
    "use-api-socket",
}
# Every container has an init, no terminal, the GPUs of its task and its output in the log, and is removed.
_IMPLIED = {"attach", "init", "interactive", "quiet", "rm", "sig-proxy", "tty"}
_REFUSED = {
    "help": "runs nothing. Remove it.",
    "restart": "would run the step twice, unseen. Allow the job retries instead.",
}
_GPU_DEVICE = re.compile(r"/dev/nvidia\d|nvidia\.com/gpu=")  # Never passed on, as it may be another task's GPU.
_HOST_NAME = re.compile(r"[A-Za-z0-9][\w.-]*", re.ASCII)
_PULLS = ("missing", "always", "never")
_MOUNT_MODES = {"ro", "rw", "z", "Z", "cached", "delegated", "consistent"}  # The last three matter only on macOS.


class BindMount(Struct, frozen=True):
    """One of a container's `volumes`."""

    source: str  # a path as the steps with no container see it, or a name for a directory that the task's steps share
    target: str
    read_only: bool
    relabel: str  # for SELinux: z lets every container use it, and Z only this one

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads `SOURCE:TARGET:MODES`, as `docker run -v` does. Raises ValueError."""
        parts = text.split(":")
        if len(parts) == 1:  # With one path alone, Docker gives a new and empty directory.
            source, target = text.replace("/", "_"), text
        else:
            source, target = parts[:2]
        modes = set(parts[2].split(",")) if len(parts) > 2 else set()
        is_target_valid = target.startswith("/") and target.strip("/")
        if not source or not is_target_valid or len(parts) > 3 or modes - _MOUNT_MODES:
            raise ValueError(f"{quoted(text)} is not a volume. Write it as PATH:/PATH_INSIDE, maybe with :ro.")
        relabel = next((mode for mode in ("Z", "z") if mode in modes), "")
        return cls(source, target, read_only="ro" in modes, relabel=relabel)


class RunOptions(Struct):
    bindings: list[BindMount] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    passed_env: list[str] = field(default_factory=list)  # by name alone, with the value that they have outside
    entrypoint: str | None = None
    workdir: str = ""
    pull: str = "missing"
    no_network: bool = False
    wants_gpus: bool = False
    name: str = ""
    detaches: bool = False
    others: list[Flag] = field(default_factory=list)

    @property
    def host_name(self) -> str:
        """Its `--name`, if other containers could look that up."""
        return self.name if _HOST_NAME.fullmatch(self.name) else ""


def parse(words: Sequence[str]) -> RunOptions:
    """Raises ValueError."""
    options = RunOptions()
    for name, value in _flags(iter(words)):
        if name in _REFUSED:
            raise ValueError(f"--{name} {_REFUSED[name]}")
        if name not in _IMPLIED:
            _apply_flag(options, "network" if name == "net" else name, value)
    return options


def _apply_flag(options: RunOptions, name: str, value: str | None) -> None:
    match name, value:
        case "volume", str(text):
            options.bindings.append(BindMount.parse(text))
        case "env", str(text) if "=" in text:
            variable, _, content = text.partition("=")
            options.env[variable] = content
        case "env", str(text):
            options.passed_env.append(text)
        case "entrypoint", str(text):
            options.entrypoint = text
        case "workdir", str(text):
            options.workdir = text
        case "pull", str(text):
            if text not in _PULLS:
                raise ValueError(f"--pull is {quoted(text)}. Give one of {', '.join(_PULLS)}.")
            options.pull = text
        case "network", "none":
            options.no_network = True
        case ("gpus", _) | ("runtime", "nvidia"):
            options.wants_gpus = True
        case "device", str(text) if _GPU_DEVICE.match(text):
            options.wants_gpus = True
        case "name", str(text):
            options.name = text
        case "detach", _:
            options.detaches = value != "false"
        case _:
            options.others.append((name, value))


def _flags(words: Iterator[str]) -> Iterator[Flag]:
    for word in words:
        if word.startswith("--") and word[2:3].isalpha():
            name, equals, value = word[2:].partition("=")
            yield name, value if equals else _value_of(name, words)
        elif word.startswith("-") and word[1:2] in _SHORT:
            yield from _short_flags(word, words)
        else:
            raise ValueError(
                f"{quoted(word)} is not a flag of `docker run`. Give each flag and each value as an entry."
            )


def _short_flags(word: str, words: Iterator[str]) -> Iterator[Flag]:
    """As in `-it`, `-v /a:/b` and `-eA=1`."""
    for position, letter in enumerate(word[1:], start=2):
        if letter not in _SHORT:
            raise ValueError(f"{quoted(word)} is not a flag of `docker run`. Check its spelling.")
        name, rest = _SHORT[letter], word[position:]
        if rest and name not in _SWITCHES:
            yield name, rest.removeprefix("=")
            return
        yield name, _value_of(name, words)


def _value_of(name: str, words: Iterator[str]) -> str | None:
    if name in _SWITCHES:
        return None
    value = next(words, None)
    if value is None or value.startswith("--"):
        raise ValueError(f"{quoted(f'--{name}')} has no value. Give one, as =true for a switch.")
    return value
