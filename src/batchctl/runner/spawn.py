"""Starts the process of one step, as a shell would have for whoever submitted it.

It calls `fork_exec`, the function beneath `subprocess`, which uses vfork and is the same in every build of Python.
conda's builds cannot start a session with `os.posix_spawn`. `subprocess.Popen` costs a task 40 microseconds more, and
opens its pipe too late: by then the submitter's limit on descriptors is in force.
"""

import os
import resource
import signal
import sys
from _posixsubprocess import fork_exec
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple, NoReturn

from batchctl.errors import quoted
from batchctl.runner import linux
from batchctl.runner.cgroup import Cgroup
from batchctl.runner.errors import NOT_FOUND, CannotStart, as_start_error, start_error
from batchctl.runner.protocol import WORKER_FD, Launch, Step

_SHEBANG_LIMIT = 4096
_ALLOW_VFORK = (True,) if sys.version_info < (3, 14) else ()  # Python 3.14 dropped this last argument.
_NOT_JOINED = b"!"


class Stdio(NamedTuple):
    """The runner's descriptors that become those of a new process."""

    stdin: int  # -1 for /dev/null. A terminal becomes that of the process's session.
    stdout: int
    stderr: int


class Submitter:
    """Gives this process a submitter's umask and soft limits while it starts a child, which inherits them.

    It can be entered again and again, as all tasks of a job share one.
    """

    def __init__(self, umask: int, limits: dict[str, int]) -> None:
        self.umask, self.limits = umask, limits
        self._own_umask = 0
        self.changes: list[tuple[int, int, int, int]] = []  # of the limits that differ from ours
        for name, wanted in limits.items():
            number = getattr(resource, f"RLIMIT_{name.upper()}")
            soft, hard = resource.getrlimit(number)
            allowed = wanted if wanted >= 0 and (hard == resource.RLIM_INFINITY or wanted <= hard) else hard
            if allowed != soft:
                self.changes.append((number, soft, allowed, hard))

    def __enter__(self) -> None:
        self._own_umask = os.umask(self.umask)
        try:
            for number, _, allowed, hard in self.changes:
                resource.setrlimit(number, (allowed, hard))
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        for number, soft, _allowed, hard in self.changes:
            resource.setrlimit(number, (soft, hard))
        os.umask(self._own_umask)


class Spawner:
    def __init__(self) -> None:
        """Takes WORKER_FD for itself, since a child gets a descriptor only under the number that it has here."""
        os.dup2(0, WORKER_FD, inheritable=False)
        self._latest = Submitter(0, {})
        self._found: tuple[Launch | None, str, str | None, str] = (None, "", None, "")  # see `_program`
        self.unreadable = os.open(os.devnull, os.O_WRONLY)  # a stdin whose reads fail

    def spawn(
        self,
        step: Step,
        launch: Launch,
        env: dict[str, str],
        script_file: str,
        stdio: Stdio,
        cgroup: Cgroup | None,
        channel: int | None = None,
    ) -> int:
        """Returns the pid of a new session's leader. `script_file` is where a script's text may be put."""
        _enter(launch["workdir"])
        try:
            argv = step["command"] or _argv(step, env, script_file)
            program = self._program(argv[0], launch, env) if step is launch["steps"][0] else _find_program(argv[0], env)
            try:
                if channel:
                    os.dup2(channel, WORKER_FD, inheritable=False)
                kept = (WORKER_FD,) if channel else ()
                return _start(program, argv, env, stdio, kept, self.as_submitter(launch), cgroup)
            except OSError as error:
                raise start_error(error, f"cannot run {quoted(argv[0])}", program) from error
        finally:
            os.chdir("/")
            if channel:
                os.dup2(0, WORKER_FD, inheritable=False)

    def become(self, step: Step, launch: Launch, env: dict[str, str], script_file: str) -> NoReturn:
        """Like `spawn`, but the calling fork of the runner becomes the step's process itself."""
        _enter(launch["workdir"])
        argv = step["command"] or _argv(step, env, script_file)
        program = _find_program(argv[0], env)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        linux.take_terminal()
        with as_start_error(f"cannot run {quoted(argv[0])}", program), self.as_submitter(launch):
            os.execve(program, argv, env)

    def _program(self, name: str, launch: Launch, env: dict[str, str]) -> str:
        """Tasks that were sent together share one search for their first step. A step may install what follows it."""
        latest, latest_name, latest_path, program = self._found
        if not (launch is latest and name == latest_name and env.get("PATH") == latest_path):
            program = _find_program(name, env)
            self._found = launch, name, env.get("PATH"), program
        return program

    def as_submitter(self, launch: Launch) -> Submitter:
        if self._latest.umask != launch["umask"] or self._latest.limits != launch["limits"]:
            self._latest = Submitter(launch["umask"], launch["limits"])
        return self._latest


def _start(
    program: str,
    argv: list[str],
    env: dict[str, str],
    stdio: Stdio,
    kept: tuple[int, ...],
    submitter: Submitter,
    cgroup: Cgroup | None,
) -> int:
    """Returns once the child has become the program. Raises OSError if it cannot."""
    executable, *variables = os.fsencode("\0".join([program, *map("=".join, env.items())])).split(b"\0")
    if len(variables) != len(env):  # Encoding them one by one would cost a short task several percent.
        raise CannotStart("one of its variables has a NUL byte, which Linux cannot pass on")
    read_end, write_end = os.pipe()
    start = partial(_fork_exec, executable, argv, variables, stdio, kept, submitter.umask, read_end, write_end)
    try:
        try:
            if cgroup or (stdio.stdin >= 0 and os.isatty(stdio.stdin)):
                pid = start(partial(_set_up_child, cgroup, submitter, write_end))
            elif submitter.changes:
                with submitter:
                    pid = start(None)
            else:
                pid = start(None)
        finally:
            os.close(write_end)
        report = b""
        while piece := os.read(read_end, 256):  # The pipe closes when the program starts.
            report += piece
    finally:
        os.close(read_end)
    if error := report.removeprefix(_NOT_JOINED):
        os.waitpid(pid, 0)
        number = int(error.split(b":")[1], 16)  # as in OSError:2:noexec
        raise OSError(number, os.strerror(number))
    if cgroup and report:
        cgroup.has_every_step = False
    return pid


def _fork_exec(
    executable: bytes,
    argv: list[str],
    variables: list[bytes],
    stdio: Stdio,
    kept: tuple[int, ...],
    umask: int,
    read_end: int,
    write_end: int,
    before_exec: Callable[[], None] | None,
) -> int:
    """The child writes to the pipe why it could not become the program."""
    # fmt: off
    return fork_exec(
        argv, [executable],
        False, kept,  # All our descriptors close on exec, so the child need not close them one by one.
        None, variables,  # type: ignore[arg-type]
        stdio.stdin, -1, -1, stdio.stdout, -1, stdio.stderr,  # the two ends of each
        read_end, write_end,
        True, True,  # default actions for the signals that Python ignores, and a new session
        -1, None, None, None,  # our own process group, gid, groups and uid
        umask, before_exec, *_ALLOW_VFORK,  # type: ignore[arg-type]
    )
    # fmt: on


def _set_up_child(cgroup: Cgroup | None, submitter: Submitter, report: int) -> None:
    """Runs in the child before it becomes the program. Moved to its cgroup any later, it could have forked already."""
    signal.set_wakeup_fd(-1)  # The runner would take the child's signals for its own.
    linux.take_terminal()
    if cgroup and not cgroup.join():
        os.write(report, _NOT_JOINED)
    submitter.__enter__()


def _enter(directory: str) -> None:
    try:
        os.chdir(directory)
    except OSError as error:
        raise start_error(error, f"cannot enter the working directory {quoted(directory)}") from error


def _argv(step: Step, env: dict[str, str], script_file: str) -> list[str]:
    """Scripts go by file, whatever their size. Reading `#!` here spares them the right to be executed."""
    if step["script"]:
        path, text = script_file, os.fsencode(step["script"])
        with as_start_error("cannot save the script"), open(path, "wb") as file:
            file.write(text)
    else:
        path = os.path.abspath(step["script_path"])
        with as_start_error(f"cannot read the script {quoted(path)}"):
            fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A FIFO must not stall the runner.
            try:
                text = os.read(fd, _SHEBANG_LIMIT)
            finally:
                os.close(fd)
    return [*(shebang_of(text) or [step["interpreter"] or _shell(env)]), path, *step.get("arguments", ())]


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
