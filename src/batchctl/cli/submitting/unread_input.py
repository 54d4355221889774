"""Warns of parts of a submission that have no effect: `#SBATCH` lines, data on stdin, and variables with no value.

A job that is not given the data on stdin must not succeed on an empty input, so its reads of stdin are made to fail.
"""

import itertools
import os
import re
import select
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import click

from batchctl.cli.arguments.job_flags import JobFlags
from batchctl.cli.display.output import say
from batchctl.client.submitting.submission import Submission
from batchctl.errors import quoted
from batchctl.ostext import from_wire
from batchctl.v1.spec_pb2 import JobSpec

_STDIN = 0
_HEAD_BYTES = 64 * 1024  # Directives stand at the top of a script.
_MOST_PROGRAMS = 16
_MOST_DIRECTIVES_SHOWN = 20
_DIRECTIVE = re.compile(r"(?:^|; )#SBATCH[ \t]+(\S.{0,79})", re.MULTILINE)  # `; ` ends a SkyPilot prelude.
_VARIABLE = re.compile(r"\$\{?(BATCH_(?:INPUT|OUTPUT))\b(?!:?[-+=?])")  # but not with a default, as in ${X:-y}
_ONLY_A_VARIABLE = re.compile(r"\$\{?BATCH_\w+\S*\Z")
# What may stand before the script that a command runs: a shell or the like, an option, or a variable.
_LAUNCHER = re.compile(r"(.*/)?((ba|da|k|z)?sh|env|python[\d.]*)|exec|source|\.|time|-.*|\w+=.*")


def review(flags: JobFlags, submissions: Sequence[Submission], each_lines: Iterable[str | None]) -> None:
    """Warns, and refuses a job that could not get the stdin it asks for. `each_lines` are the files of the inputs."""
    specs = [prepared.request.spec for prepared in submissions]
    native = [spec for spec in specs if "slurm.command" not in spec.labels]  # The others' lines have been read.
    scripts = dict.fromkeys(("the job's script", from_wire(text)) for spec in native for text in _scripts(spec))
    for name, text in (*scripts, *_script_files(native)):
        warn_of_directives(name, text)
    for warning in dict.fromkeys(warning for prepared in submissions for warning in _empty_variables(prepared)):
        say(f"warning: {warning}")
    is_taken = any(map(_is_stdin, (flags.file, *each_lines)))
    if any(spec.stdin or spec.tty for spec in specs):
        if click.get_current_context().info_name != "run":
            raise click.UsageError("a job with `stdin` or `tty` needs a command that stays. Use `batchctl run`.")
        if len(specs) > 1:
            raise click.UsageError("--stdin and -t are for one job, and this is a pipeline.")
        if is_taken:
            raise click.UsageError("stdin cannot both go to the job and hold its file or its list. Put that in a file.")
    elif not is_taken and _has_input() and not _is_read_by_the_caller():
        fix = "Pass it with `batchctl run --stdin`, or make a task of each line with --each-line -."
        say(f"warning: the data on stdin is not passed to the job. {fix}")


def fail_reads(flags: JobFlags, submissions: Sequence[Submission], each_lines: Iterable[str | None]) -> None:
    """Makes the jobs' reads of stdin fail, if ours is a pipe or a file that no option reads."""
    is_data = sys.stdin is not None and stat.S_IFMT(os.fstat(_STDIN).st_mode) in (stat.S_IFIFO, stat.S_IFREG)
    if is_data and not any(map(_is_stdin, (flags.file, *each_lines))):
        for spec in (prepared.request.spec for prepared in submissions):
            spec.unreadable_stdin = not (spec.stdin or spec.tty or spec.pool)


def warn_of_directives(name: str, script: str) -> None:
    own_lines = script.partition("<<")[0]  # Those in a here-document are another script's.
    if directives := [found.partition(" #")[0].strip() for found in _DIRECTIVE.findall(own_lines)]:
        shown = " ".join(directives[:_MOST_DIRECTIVES_SHOWN]) + " ..." * (len(directives) > _MOST_DIRECTIVES_SHOWN)
        fix = "Give the script with -f, and they are honoured."
        say(f"warning: the #SBATCH lines of {name} are ignored: {shown}. {fix}")


def _empty_variables(prepared: Submission) -> Iterator[str]:
    spec = prepared.request.spec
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
            if os.path.isfile(path) or os.path.isfile(path := shutil.which(program) or ""):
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


def _is_stdin(path: str | None) -> bool:
    with suppress(OSError, ValueError):
        return path is not None and (path == "-" or os.path.samestat(os.stat(path), os.fstat(_STDIN)))
    return False


def _has_input() -> bool:
    """Reads nothing and never waits, since stdin may be a `while read` loop's list or an idle pipe."""
    with suppress(OSError):
        status = os.fstat(_STDIN)
        if stat.S_ISREG(status.st_mode):  # A file that is partly read belongs to a loop, or to the calling shell.
            return status.st_size > 0 and os.lseek(_STDIN, 0, os.SEEK_CUR) == 0
        if stat.S_ISFIFO(status.st_mode):
            poller = select.poll()
            poller.register(_STDIN, select.POLLIN)
            if ready := poller.poll(0):
                return bool(ready[0][1] & select.POLLIN)
            return _is_output_of_a_process(status)
    return False


def _is_read_by_the_caller() -> bool:
    """Whether stdin is inherited from a process that may read it itself: a `while read` loop, or a piped script.

    A wrapper that only passes stdin on does not count: one with our arguments at the end of its own (`timeout`,
    `uv run`), or a subshell that has read nothing (a shell function in a pipeline).
    """
    pid, arguments = os.getppid(), b"".join(b"\0" + os.fsencode(word) for word in sys.argv[1:]) + b"\0"
    with suppress(OSError):
        while os.path.samestat(os.stat(f"/proc/{pid}/fd/0"), os.fstat(_STDIN)):
            command, io, status = (Path(f"/proc/{pid}/{name}").read_bytes() for name in ("cmdline", "io", "stat"))
            if not (command.endswith(arguments) or io.startswith(b"rchar: 0\n")):
                return True
            pid = int(status.rpartition(b")")[2].split()[1])
    return False


def _is_output_of_a_process(pipe: os.stat_result) -> bool:
    """True for `sort big.txt | batchctl ...` before sort has printed, and false for a pipe that is only held open."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            if os.readlink(f"/proc/{pid}/fd/1") == f"pipe:[{pipe.st_ino}]":
                return True
    return False
