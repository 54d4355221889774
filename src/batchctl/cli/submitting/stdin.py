"""Decides what becomes of the data on this command's stdin, and warns if no job gets it.

A job that is not given the data on stdin must not succeed on an empty input, so its reads of stdin are made to fail.
"""

import os
import select
import stat
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import click

from batchctl.cli.display.output import say
from batchctl.client.requests.submission import PreparedJob

LIST_OPTIONS = ("each_line", "each_row")  # They read stdin if their file is -.
_STDIN = 0


def check(submissions: Sequence[PreparedJob], files_read: Iterable[str | None]) -> None:
    """Warns of unread data, and refuses a job that could not get the stdin that it asks for."""
    is_taken = any(map(_is_stdin, files_read))
    if any(one.spec.stdin or one.spec.tty for one in submissions):
        if click.get_current_context().info_name != "run":
            raise click.UsageError(
                "a job with `stdin` or `tty` needs a command that stays connected. Use `batchctl run`."
            )
        if len(submissions) > 1:
            raise click.UsageError("--stdin and -t are for one job, and this is a pipeline.")
        if is_taken:
            raise click.UsageError("stdin cannot both go to the job and hold its file or its list. Put that in a file.")
    elif not is_taken and _has_input() and not _is_read_by_the_caller():
        fix = "Pass it with `batchctl run --stdin`, or make a task of each line with --each-line -."
        say(f"warning: the data on stdin is not passed to the job. {fix}")


def fail_reads(submissions: Sequence[PreparedJob], files_read: Iterable[str | None]) -> None:
    """Makes the jobs' reads of stdin fail, if ours is a pipe or a file that no option reads."""
    is_data = sys.stdin is not None and stat.S_IFMT(os.fstat(_STDIN).st_mode) in (stat.S_IFIFO, stat.S_IFREG)
    if is_data and not any(map(_is_stdin, files_read)):
        for spec in (one.spec for one in submissions):
            spec.unreadable_stdin = not (spec.stdin or spec.tty or spec.pool)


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
