"""Starts the process of one step, as a shell would have for whoever submitted it."""

import errno
import os
import resource
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from batchctl.runner.cgroup import Cgroup
from batchctl.runner.protocol import WORKER_FD, Launch, Step

SHORTAGES = {errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EDQUOT}
_SHEBANG_LIMIT = 4096
_NOT_FOUND, _NOT_RUNNABLE = 127, 126


class CannotStart(Exception):
    """The step itself is at fault, so trying again would not help."""

    def __init__(self, message: str, exit_code: int = _NOT_RUNNABLE) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class Shortage(Exception):
    """The machine is out of processes, memory, descriptors or disk for now."""


class Spawner:
    """`posix_spawn` cannot set a directory, a mask or a limit, so the runner takes them on for the call."""

    def __init__(self) -> None:
        # Made early, to have a low number: the C library refuses a descriptor past the task's limit.
        self._null = os.open(os.devnull, os.O_RDONLY)
        self._stand_ins = os.dup(self._null), os.dup(self._null)
        # Starting a program resets every other signal.
        self._ignored_signals = [int(n) for n in signal.valid_signals() if signal.getsignal(n) is signal.SIG_IGN]
        self._limits = {
            name.removeprefix("RLIMIT_").lower(): (number, *resource.getrlimit(number))
            for name, number in vars(resource).items()
            if name.startswith("RLIMIT_")
        }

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
        with blaming(f"cannot enter the working directory {quoted(launch['workdir'])}"):
            os.chdir(launch["workdir"])
        descriptors = {1: output, 2: output} | ({} if channel is None else {WORKER_FD: channel})
        stand_ins = dict(zip(filter(None, (output, channel)), self._stand_ins, strict=False))
        try:
            argv = _argv(step, env, script_file)
            program = _find_program(argv[0], env)
            if cgroup:
                with blaming(f"cannot run {quoted(argv[0])}", program):
                    return cgroup.spawn(program, argv, env, descriptors, self.as_submitter(launch))
            for fd, stand_in in stand_ins.items():
                os.dup2(fd, stand_in, inheritable=False)
            with blaming(f"cannot run {quoted(argv[0])}", program), self.as_submitter(launch):
                return os.posix_spawn(
                    program,
                    argv,
                    env,
                    file_actions=[
                        (os.POSIX_SPAWN_DUP2, stand_ins[ours], theirs) for theirs, ours in descriptors.items()
                    ],
                    setsid=True,
                    setsigmask=(),
                    setsigdef=self._ignored_signals,
                )
        finally:
            for stand_in in stand_ins.values():
                os.dup2(self._null, stand_in, inheritable=False)
            os.chdir("/")

    def become(self, step: Step, launch: Launch, env: dict[str, str], script_file: str) -> NoReturn:
        """The same, for a fork of the runner that is to be the step's process itself."""
        with blaming(f"cannot enter the working directory {quoted(launch['workdir'])}"):
            os.chdir(launch["workdir"])
        argv = _argv(step, env, script_file)
        program = _find_program(argv[0], env)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        with blaming(f"cannot run {quoted(argv[0])}", program), self.as_submitter(launch):
            os.execve(program, argv, env)

    @contextmanager
    def as_submitter(self, launch: Launch) -> Iterator[None]:
        own_umask = os.umask(launch["umask"])
        changed = []
        try:
            for name, wanted in launch["limits"].items():
                number, soft, hard = self._limits[name]
                if hard != resource.RLIM_INFINITY and not 0 <= wanted <= hard:
                    wanted = hard  # noqa: PLW2901
                if wanted != soft:
                    changed.append((number, (soft, hard)))
                    resource.setrlimit(number, (wanted, hard))
            yield
        finally:
            for number, own in changed:
                resource.setrlimit(number, own)
            os.umask(own_umask)


def _argv(step: Step, env: dict[str, str], script_file: str) -> list[str]:
    """Scripts go by file, whatever their size. Reading `#!` here spares them the right to be executed."""
    if step["command"]:
        return step["command"]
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
    raise CannotStart(f"no program {quoted(name)} in the task's PATH. {hint}", _NOT_FOUND)


def _search(name: str, path: str) -> str | None:
    for directory in path.split(":"):
        candidate = f"{directory or '.'}/{name}"
        if os.access(candidate, os.X_OK) and os.path.isfile(candidate):
            return candidate
    return None


@contextmanager
def blaming(what: str, program: str | None = None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in SHORTAGES:
            raise Shortage from error
        cause = error.strerror
        if error.errno == errno.ENOEXEC:
            cause = "it is no program for this machine, and has no #! line"
        elif error.errno == errno.ENOENT and program and os.path.exists(program):
            cause = "the interpreter on its #! line does not exist. Check that line, also for a CRLF ending"
        code = _NOT_FOUND if error.errno == errno.ENOENT else _NOT_RUNNABLE
        raise CannotStart(f"{what}: {cause}", code) from error


def quoted(text: str) -> str:
    return repr(text) if len(text) <= 300 else f"{text[:300]!r}..."
