"""Reads the `#SBATCH` lines of a batch script."""

import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from batchctl.compat.slurm.options import HETEROGENEOUS, SBATCH, Options
from batchctl.compat.slurm.values import SlurmError

MOST_BYTES = 4 * 1024**2  # as Slurm's max_script_size
_PIECE = r"""\\(.)|"((?:[^"\\]|\\.)*)"|'([^']*)'"""
_LOGIN_SHELL = re.compile(r"#!.*\b(?:ba|da|k|z)?sh\s(?:.*\s)?(?:-[a-z]*l[a-z]*|--login)(?!\S)")
_WORD = re.compile(rf"""\s*+((?:{_PIECE}|[^\s"'#\\]++)++)""")


class Directive(NamedTuple):
    line: int
    text: str  # what follows `#SBATCH`


def text_of(data: bytes) -> str:
    """Refuses what is no batch script."""
    if len(data) > MOST_BYTES:
        raise SlurmError("Batch script is larger than 4MiB, the limit. Put its data in a file.")
    if not data.strip():
        raise SlurmError("Batch script contains only whitespace!" if data else "Batch script is empty!")
    if not data.startswith(b"#!"):
        raise SlurmError(
            "This does not look like a batch script.  The first\n"
            "line must start with #! followed by the path to an interpreter.\nFor instance: #!/bin/sh"
        )
    if b"\0" in data:
        raise SlurmError("The Slurm controller does not allow scripts that\ncontain a NULL character '\\0'.")
    if b"\r\n" in data or b"\r" in data.partition(b"\n")[0]:
        raise SlurmError("Batch script contains DOS line breaks (\\r\\n)\ninstead of expected UNIX line breaks (\\n).")
    return data.decode(errors="surrogateescape")


def directives(script: str) -> Iterator[Directive]:
    """They count up to the first line that is neither blank nor a comment."""
    for number, line in enumerate(script.split("\n"), 1):
        if line.startswith(("#SBATCH", "#SLURM")):
            yield Directive(number, line.removeprefix("#SBATCH").removeprefix("#SLURM"))
        elif line.strip() and not line.lstrip().startswith("#"):
            return


def with_path(script: str, directory: str) -> str:
    """A login shell's profile may set PATH anew, so such a script puts `directory` back before its first command."""
    if not _LOGIN_SHELL.match(script.partition("\n")[0]):
        return script
    # On that command's own line, so that the line numbers and the directives stay as they are.
    setting = f"PATH={shlex.quote(directory)}:$PATH; "
    return re.sub(r"^(?=[ \t]*[^#\s])", lambda _: setting, script, count=1, flags=re.MULTILINE)


def options_in(directive: Directive) -> Options:
    words, position = [], 0
    while match := _WORD.match(directive.text, position):
        words.append(re.sub(_PIECE, _unquoted, match[1]))
        position = match.end()
    if directive.text[position:].lstrip()[:1] in ("'", '"'):
        raise SlurmError(f"Unmatched quote in line {directive.line} of the batch script", code=255)
    options, others = SBATCH.parse(words)
    if others and others[0].lower() in ("hetjob", "packjob", ":"):
        raise SlurmError(HETEROGENEOUS)
    if others:
        raise SlurmError(f"Invalid directive found in batch script: {others[0]}", code=255)
    return options


def _unquoted(piece: re.Match[str]) -> str:
    return re.sub(r"\\(.)", r"\1", piece[2]) if piece[2] else piece[1] or piece[3] or ""
