"""Warns of parts of a job's scripts that have no effect: `#SBATCH` lines, and variables with no value."""

import itertools
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from batchctl.cli.display.output import say
from batchctl.client.requests.submission import PreparedJob
from batchctl.errors import quoted
from batchctl.v1.spec_pb2 import JobSpec
from batchctl.wire_text import from_wire

_HEAD_BYTES = 64 * 1024  # Directives stand at the top of a script.
_MOST_PROGRAMS = 16
_MOST_DIRECTIVES_SHOWN = 20
_DIRECTIVE = re.compile(r"(?:^|; )#SBATCH[ \t]+(\S.{0,79})", re.MULTILINE)  # `; ` ends a SkyPilot prelude.
_VARIABLE = re.compile(r"\$\{?(BATCH_(?:INPUT|OUTPUT))\b(?!:?[-+=?])")  # but not with a default, as in ${X:-y}
_ONLY_A_VARIABLE = re.compile(r"\$\{?BATCH_\w+\S*\Z")
# What may stand before the script that a command runs: a shell or the like, an option, or a variable.
_LAUNCHER = re.compile(r"(.*/)?((ba|da|k|z)?sh|env|python[\d.]*)|exec|source|\.|time|-.*|\w+=.*")


def warn(submissions: Sequence[PreparedJob]) -> None:
    # A job that was read from a Slurm script has this label, and its #SBATCH lines are honoured.
    native = [one.spec for one in submissions if "slurm.command" not in one.spec.labels]
    scripts = dict.fromkeys(("the job's script", from_wire(text)) for spec in native for text in _scripts(spec))
    for name, text in (*scripts, *_script_files(native)):
        warn_of_directives(name, text)
    for warning in dict.fromkeys(warning for prepared in submissions for warning in _empty_variables(prepared)):
        say(f"warning: {warning}")


def warn_of_directives(name: str, script: str) -> None:
    own_lines = script.partition("<<")[0]  # Those in a here-document are another script's.
    if directives := [found.partition(" #")[0].strip() for found in _DIRECTIVE.findall(own_lines)]:
        shown = " ".join(directives[:_MOST_DIRECTIVES_SHOWN])
        if len(directives) > _MOST_DIRECTIVES_SHOWN:
            shown += " ..."
        fix = "Give the script with -f, and they are honoured."
        say(f"warning: the #SBATCH lines of {name} are ignored: {shown}. {fix}")


def _empty_variables(prepared: PreparedJob) -> Iterator[str]:
    spec = prepared.spec
    names = (*spec.columns, *(parameter.name for parameter in spec.grid))
    parameters = {spelled for name in names for spelled in (f"${name}", f"${{{name}}}")}
    literal = (word for word in spec.command if _ONLY_A_VARIABLE.match(word) or word.rpartition("=")[2] in parameters)
    if "-c" not in spec.command and (word := next(literal, None)):
        yield f"{quoted(from_wire(word))} is passed literally, as no shell runs the command. Use -c 'SHELL LINE'."
        return
    used = {name for script in _scripts(spec) for name in _VARIABLE.findall(script)}
    used -= {name for script in _scripts(spec) for name in used if f"{name}=" in script}
    used -= {*spec.env, *(name for step in spec.steps for name in step.env)}
    if "BATCH_OUTPUT" in used and not spec.output_dir:
        yield "the job uses $BATCH_OUTPUT, which is not set. Add --output-dir DIR."
    if "BATCH_INPUT" in used and not (prepared.lists or spec.each_file or spec.each_line):
        yield "the job uses $BATCH_INPUT, which is not set. Add --each-file 'GLOB' or --each-line FILE."


def _scripts(spec: JobSpec) -> Iterator[str]:
    return filter(None, (spec.setup, spec.run, *spec.command, *(step.run for step in spec.steps)))


def _script_files(specs: Iterable[JobSpec]) -> Iterator[tuple[str, str]]:
    """The name and the head of each file that a job starts."""
    started = {
        (from_wire(spec.workdir), from_wire(program)): None
        for spec in specs
        for program in itertools.islice(_programs(spec), _MOST_PROGRAMS)
    }
    for workdir, program in started:
        with suppress(OSError, ValueError):
            path = os.path.join(workdir, os.path.expanduser(program))
            if not os.path.isfile(path):
                path = shutil.which(program) or ""
            if os.path.isfile(path):
                with open(path, "rb") as file:
                    head = file.read(_HEAD_BYTES)
                if b"#SBATCH" in head:
                    yield program, head.decode(errors="replace")


def _programs(spec: JobSpec) -> Iterator[str]:
    """A guess at the programs that a job starts. Only a shell could parse its scripts exactly."""
    yield from (step.script_path for step in spec.steps if step.script_path)
    commands: list[Sequence[str]] = [spec.command, *(step.command for step in spec.steps)]
    for script in (spec.run, spec.setup, *(step.run for step in spec.steps)):
        lines = re.split(r"[;&|()\n]", script[:_HEAD_BYTES], maxsplit=100)[:100]
        commands += [[word.strip("'\"") for word in line.split()] for line in lines]
    for words in commands:
        if program := next((word for word in words if not _LAUNCHER.fullmatch(word)), None):
            yield program
