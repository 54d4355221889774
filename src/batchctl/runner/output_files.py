"""The files that a job names with `stdout_file` and `stderr_file`."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from batchctl.errors import quoted
from batchctl.runner.attempt_log import OutputPipe
from batchctl.runner.errors import CannotStart
from batchctl.runner.event_loop import Reactor
from batchctl.runner.files import with_umask
from batchctl.runner.launch_options import FileNames
from batchctl.runner.processes.spawn import Stdio
from batchctl.runner.protocol import Ended, Launch

# Several tasks may share a file, so each write goes to its end. A FIFO must not stall the runner.
_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY


class OutputFiles:
    """Copies an attempt's output to its files as it passes to the log."""

    def __init__(self, reactor: Reactor, output: OutputPipe, names: FileNames) -> None:
        """Raises OSError, and holds nothing, if there are no descriptors."""
        self._output = output
        self._errors = OutputPipe(reactor, output.log) if names["stderr"] else None
        self._names = names
        self._env: Mapping[str, str] | None = None  # once the files are open
        self._open = ExitStack()
        self.stderr = (self._errors or output).write_end

    def open(self, env: Mapping[str, str], launch: Launch) -> None:
        """Raises CannotStart."""
        self._open.close()
        stdout, stderr = self._open.enter_context(_opened(self._names, env, launch))
        if stdout:
            self._output.on_data = partial(self._write, self._output, stdout, "stdout_file")
        if stderr and self._errors:
            self._errors.on_data = partial(self._write, self._errors, stderr, "stderr_file")
        self._env = env

    def add_stop_message(self, result: Ended) -> None:
        """Adds the job's line for the cause, if the attempt was stopped and the job has one."""
        cause: str = result["failure"]["kind"] if result["failure"] else ""
        if result["stopped"]:
            cause = "stop"
        pattern = self._names.get("stop_messages", {}).get(cause)
        if not (pattern and self._env):
            return
        stop_time = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(result["warned_at"]))
        with suppress(KeyError):  # It names a variable that is not set.
            line = pattern.format_map({**self._env, "BATCH_STOP_TIME": stop_time})
            pipe = self._errors or self._output
            pipe.drain()
            pipe.add(os.fsencode(f"{line}\n"))

    def close(self) -> None:
        with self._open:
            if self._errors:
                self._errors.close()
            self._output.close()

    def _write(self, pipe: OutputPipe, fd: int, option: str, data: bytes) -> None:
        self._output.silent_since = time.monotonic()
        try:
            while data:
                data = data[os.write(fd, data) :]
        except OSError as error:
            pipe.on_data = None
            pipe.log.add_notice(f"{option} lacks the rest of the output, as it cannot be written: {error.strerror}")


@contextmanager
def redirected(stdio: Stdio, names: FileNames, env: Mapping[str, str], launch: Launch) -> Iterator[Stdio]:
    """Opens the files for an exec, which writes to them directly and not through the log. Raises CannotStart."""
    with _opened(names, env, launch) as (stdout, stderr):
        for fd in filter(None, (stdout, stderr)):
            os.set_blocking(fd, True)
        yield Stdio(stdio.stdin, stdout or stdio.stdout, stderr or stdout or stdio.stderr)


@contextmanager
def _opened(names: FileNames, env: Mapping[str, str], launch: Launch) -> Iterator[list[int | None]]:
    with ExitStack() as files:
        fds: list[int | None] = []
        for pattern in (names["stdout"], names["stderr"]):
            fds.append(fd := _open(pattern, names["append"], env, launch) if pattern else None)
            if fd:
                files.callback(os.close, fd)
        yield fds


def _open(pattern: str, append: bool, env: Mapping[str, str], launch: Launch) -> int:
    try:
        name = pattern.format_map(env)
    except KeyError as error:
        raise CannotStart(f"the name of its output file has ${error.args[0]}, which is not set") from None
    path = os.path.join(launch["workdir"], name)
    try:
        with with_umask(launch["umask"]):
            if os.path.isdir(launch["workdir"]):  # Making that one would hide a mistake in its name.
                os.makedirs(os.path.dirname(path), exist_ok=True)
            return os.open(path, _FLAGS if append else _FLAGS | os.O_TRUNC, 0o666)
    except OSError as error:
        raise CannotStart(f"cannot write the output file {quoted(path)}: {error.strerror}") from None
