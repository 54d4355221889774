"""Starts the process of one step, as a shell would have for whoever submitted it."""

import os
import signal
from functools import lru_cache
from typing import NoReturn

from batchctl.runner.cgroup import Cgroup
from batchctl.runner.errors import NOT_FOUND, CannotStart, blame, blaming, quoted
from batchctl.runner.protocol import WORKER_FD, Launch, Step
from batchctl.runner.submitter import Submitter, own_limits

_SHEBANG_LIMIT = 4096


class Spawner:
    """`posix_spawn` cannot set a directory, a mask or a limit, so the runner takes them on for the call."""

    def __init__(self) -> None:
        # Made early, to have a low number: the C library refuses a descriptor past the task's limit.
        self._null = os.open(os.devnull, os.O_RDONLY)
        self._output, self._channel = os.dup(self._null), os.dup(self._null)
        self._with_output = [(os.POSIX_SPAWN_DUP2, self._output, fd) for fd in (1, 2)]
        self._with_channel = [*self._with_output, (os.POSIX_SPAWN_DUP2, self._channel, WORKER_FD)]
        # Starting a program resets every other signal.
        self._ignored_signals = [int(n) for n in signal.valid_signals() if signal.getsignal(n) is signal.SIG_IGN]
        self._own_limits = own_limits()
        self._latest = Submitter(self._own_limits, 0, {})

    def spawn(
        self,
        step: Step,
        launch: Launch,
        env: dict[str, str],
        script_file: str,
        output: int,
        cgroup: Cgroup | None,
        channel: int | None = None,
    ) -> int:
        """Returns the pid of a new session's leader. `script_file` is where a script's text may be put."""
        _enter(launch["workdir"])
        try:
            argv = step["command"] or _argv(step, env, script_file)
            program = _find_program(argv[0], env)
            try:
                if cgroup:
                    descriptors = {1: output, 2: output} | ({} if channel is None else {WORKER_FD: channel})
                    return cgroup.spawn(program, argv, env, descriptors, self.as_submitter(launch))
                return self._posix_spawn(program, argv, env, launch, output, channel)
            except OSError as error:
                raise blame(error, f"cannot run {quoted(argv[0])}", program) from error
        finally:
            os.chdir("/")

    def become(self, step: Step, launch: Launch, env: dict[str, str], script_file: str) -> NoReturn:
        """The same, for a fork of the runner that is to be the step's process itself."""
        _enter(launch["workdir"])
        argv = step["command"] or _argv(step, env, script_file)
        program = _find_program(argv[0], env)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        with blaming(f"cannot run {quoted(argv[0])}", program), self.as_submitter(launch):
            os.execve(program, argv, env)

    def as_submitter(self, launch: Launch) -> Submitter:
        if self._latest.umask != launch["umask"] or self._latest.limits != launch["limits"]:
            self._latest = Submitter(self._own_limits, launch["umask"], launch["limits"])
        return self._latest

    def _posix_spawn(
        self, program: str, argv: list[str], env: dict[str, str], launch: Launch, output: int, channel: int | None
    ) -> int:
        os.dup2(output, self._output, False)
        if channel:
            os.dup2(channel, self._channel, False)
        try:
            with self.as_submitter(launch):
                return os.posix_spawn(
                    program,
                    argv,
                    env,
                    file_actions=self._with_channel if channel else self._with_output,
                    setsid=True,
                    setsigmask=(),
                    setsigdef=self._ignored_signals,
                )
        finally:
            os.dup2(self._null, self._output, False)
            if channel:
                os.dup2(self._null, self._channel, False)


def _enter(directory: str) -> None:
    try:
        os.chdir(directory)
    except OSError as error:
        raise blame(error, f"cannot enter the working directory {quoted(directory)}") from error


def _argv(step: Step, env: dict[str, str], script_file: str) -> list[str]:
    """Scripts go by file, whatever their size. Reading `#!` here spares them the right to be executed."""
    if step["script"]:
        path, text = script_file, os.fsencode(step["script"])
        with blaming("cannot save the script"), open(path, "wb") as file:
            file.write(text)
    else:
        path = os.path.abspath(step["script_path"])
        with blaming(f"cannot read the script {quoted(path)}"):
            fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A FIFO must not stall the runner.
            try:
                text = os.read(fd, _SHEBANG_LIMIT)
            finally:
                os.close(fd)
    return [*(shebang_of(text) or [step["interpreter"] or _shell(env)]), path]


def shebang_of(script: bytes) -> list[str]:
    """The program on its `#!` line, and that one's argument."""
    first_line = script[:_SHEBANG_LIMIT].partition(b"\n")[0].partition(b"\0")[0]
    return list(map(os.fsdecode, first_line[2:].strip().split(None, 1))) if first_line.startswith(b"#!") else []


def _shell(env: dict[str, str]) -> str:
    return _search("bash", f"{env.get('PATH', os.defpath)}:{os.defpath}") or "/bin/sh"


def _find_program(name: str, env: dict[str, str]) -> str:
    if "/" in name:
        return name
    if found := _search(name, env.get("PATH", os.defpath)):
        return found
    hint = "To run a shell line, use -c." if " " in name else "Check its spelling, or give its path."
    raise CannotStart(f"no program {quoted(name)} in the task's PATH. {hint}", NOT_FOUND)


def _search(name: str, path: str) -> str | None:
    for candidate in _candidates(name, path):
        if os.access(candidate, os.X_OK) and os.path.isfile(candidate):
            return candidate
    return None


@lru_cache(maxsize=16)
def _candidates(name: str, path: str) -> list[str]:
    return [f"{directory or '.'}/{name}" for directory in path.split(":")]
