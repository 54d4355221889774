"""Starts the process of one step, as a shell would have for whoever submitted it.

It calls `fork_exec`, the function beneath `subprocess`, which uses vfork and is the same in every build of Python.
conda's builds cannot start a session with `os.posix_spawn`. `subprocess.Popen` costs a task 40 microseconds more, and
opens its pipe too late: by then the submitter's limit on descriptors is in force.
"""

import os
import resource
import select
import signal
import sys
import time
from _posixsubprocess import fork_exec
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, NoReturn

from batchctl.errors import quoted
from batchctl.runner import files, linux
from batchctl.runner.errors import CannotStart, as_start_error
from batchctl.runner.processes import proc
from batchctl.runner.processes.cgroup import Cgroup
from batchctl.runner.processes.commands import Command, enter_and_resolve
from batchctl.runner.protocol import WORKER_FD, Launch, Step

_ALLOW_VFORK = (True,) if sys.version_info < (3, 14) else ()  # Python 3.14 dropped this last argument.
_NOT_JOINED = b"!"  # A child writes this to its error pipe if it could not join its cgroup.
_LARGEST_REPORT = 4096
_EXIT_POLL_INTERVAL = 0.001
# For how long a job's tasks share one search for their program. Too high, and they miss one that was just installed.
_SEARCH_LIFETIME = 1.0


class Stdio(NamedTuple):
    """The runner's descriptors that become those of a new process."""

    stdin: int  # -1 for /dev/null. A terminal becomes that of the process's session.
    stdout: int
    stderr: int


class Child(NamedTuple):
    """What one process gets, beside what all tasks of its job share."""

    env: dict[str, str]
    stdio: Stdio
    cgroup: Cgroup | None
    script_file: str = ""  # holds the step's script, if it has one
    worker_fd: int | None = None  # becomes the child's WORKER_FD


class Spawner:
    def __init__(self) -> None:
        """Takes WORKER_FD for itself, since a child gets a descriptor only under the number that it has here."""
        os.dup2(0, WORKER_FD, inheritable=False)
        self._limits = _Limits({})  # of the latest job
        self._commands: dict[str, Command] = {}  # by job id, that of its first step
        self._commands_expire_at = 0.0
        self._shared_errors = _SharedErrorPipe()
        self.unreadable_stdin = os.open(os.devnull, os.O_WRONLY)

    def spawn(self, step: Step, launch: Launch, child: Child, job_id: str = "") -> int:
        """Starts the step's process as the leader of a new session, and returns its pid.

        Calls with the same `job_id` share their search for the program. Raises CannotStart or Shortage.
        """
        if command := self._cached_command(job_id, step, launch, child):
            try:
                return self._fork_exec(command, launch, child, has_run_before=True)
            except OSError:  # Its directory or its program may have gone, which a new search will show.
                del self._commands[job_id]
        try:
            command = enter_and_resolve(step, launch["workdir"], child.env)
            with as_start_error(f"cannot run {quoted(command.argv[0])}", command.program):
                pid = self._fork_exec(command, launch, child, has_run_before=False)
        finally:
            os.chdir("/")
        if job_id:
            self._commands[job_id] = command
        return pid

    def _fork_exec(self, command: Command, launch: Launch, child: Child, has_run_before: bool) -> int:
        """Returns once the child has become the program. Raises OSError if it cannot."""
        env, stdio, cgroup, script_file, worker_fd = child
        # Encoding the variables one by one would cost a short task several percent.
        program, *variables = os.fsencode("\0".join([command.program, *map("=".join, env.items())])).split(b"\0")
        if len(variables) != len(env):
            raise CannotStart("one of its variables has a NUL byte, which Linux cannot pass on")
        # To join a cgroup or take a terminal, the child must run our code before the exec, which rules out vfork.
        needs_fork = cgroup or (stdio.stdin >= 0 and os.isatty(stdio.stdin))
        errors = self._shared_errors if has_run_before and not needs_fork else _ErrorPipe()
        limits = self._limits_of(launch)
        before_exec = pid = None
        try:
            if worker_fd:
                os.dup2(worker_fd, WORKER_FD, inheritable=False)
            if needs_fork:
                before_exec = partial(_set_up_child, cgroup, limits, errors.write_end)
            else:
                limits.apply()
            # fmt: off
            pid = fork_exec(
                command.argv_with(script_file), [program],
                False, (WORKER_FD,) if worker_fd else (),  # Our other descriptors close on exec by themselves.
                command.workdir, variables,
                stdio.stdin, -1, -1, stdio.stdout, -1, stdio.stderr,  # the two ends of each
                errors.read_end, errors.write_end,
                True, True,  # default actions for the signals that Python ignores, and a new session
                -1, None, None, None,  # our own process group, gid, groups and uid
                launch["umask"], before_exec, *_ALLOW_VFORK,  # type: ignore[arg-type]
            )
            # fmt: on
        finally:
            limits.restore()
            if worker_fd:
                os.dup2(0, WORKER_FD, inheritable=False)
            report = errors.read(pid)
        if error := report.removeprefix(_NOT_JOINED):
            os.waitpid(pid, 0)
            number = int(error.split(b":")[1], 16)  # as in OSError:2:noexec
            raise OSError(number, os.strerror(number))
        if cgroup and report:
            cgroup.has_every_step = False
        return pid

    def _cached_command(self, job_id: str, step: Step, launch: Launch, child: Child) -> Command | None:
        if (now := time.monotonic()) > self._commands_expire_at:
            self._commands = {}
            self._commands_expire_at = now + _SEARCH_LIFETIME
        if not (command := self._commands.get(job_id)):
            return None
        is_same = command.step == step and command.workdir == launch["workdir"]
        return command if is_same and command.path == child.env.get("PATH") else None

    def _limits_of(self, launch: Launch) -> "_Limits":
        if self._limits.wanted != launch["limits"]:
            self._limits = _Limits(launch["limits"])
        return self._limits

    # The forks of a sandbox use these two.

    def become(self, step: Step, launch: Launch, env: dict[str, str], script_file: str) -> NoReturn:
        """Like `spawn`, but the calling fork of the runner saves the script and becomes the step's process itself."""
        command = enter_and_resolve(step, launch["workdir"], env)
        if has_script := bool(step["script"] and not step["command"]):
            with as_start_error("cannot save the script"), open(script_file, "wb") as file:
                file.write(os.fsencode(step["script"]))
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        linux.take_terminal()
        with as_start_error(f"cannot run {quoted(command.argv[0])}", command.program), self.as_submitter(launch):
            os.execve(command.program, command.argv_with(script_file if has_script else ""), env)

    @contextmanager
    def as_submitter(self, launch: Launch) -> Iterator[None]:
        """Gives this process the submitter's umask and soft limits, for a child to inherit."""
        limits = self._limits_of(launch)
        with files.with_umask(launch["umask"]):
            try:
                limits.apply()
                yield
            finally:
                limits.restore()


class _Limits:
    """Those of a submitter's soft limits that differ from ours. A child inherits them while they are applied."""

    def __init__(self, wanted: dict[str, int]) -> None:
        self.wanted = wanted
        self._changes: dict[int, tuple[int, int]] = {}
        self._ours: dict[int, tuple[int, int]] = {}  # while the changes are applied
        for name, value in wanted.items():
            number = getattr(resource, f"RLIMIT_{name.upper()}")
            soft, hard = resource.getrlimit(number)
            allowed = value if value >= 0 and (hard == resource.RLIM_INFINITY or value <= hard) else hard
            if allowed != soft:
                self._changes[number] = allowed, hard

    def apply(self) -> None:
        for number, limits in self._changes.items():
            self._ours[number] = resource.getrlimit(number)  # An operator may have changed it with `prlimit`.
            resource.setrlimit(number, limits)

    def restore(self) -> None:
        while self._ours:
            resource.setrlimit(*self._ours.popitem())


class _ErrorPipe:
    """A child writes to it why it could not become its program."""

    def __init__(self) -> None:
        self.read_end, self.write_end = os.pipe()

    def read(self, pid: int | None) -> bytes:
        """Returns what the child has written. It waits for the exec, which closes the child's end."""
        os.close(self.write_end)
        try:
            return b"".join(iter(partial(os.read, self.read_end, _LARGEST_REPORT), b""))
        finally:
            os.close(self.read_end)


class _SharedErrorPipe(_ErrorPipe):
    """Saves a short task four calls and a wait. vfork returns only after the exec, so any report is there by then.

    Where vfork is emulated by fork, a report comes late. So this serves only a program that has just started well.
    """

    def __init__(self) -> None:
        super().__init__()
        self._poll = select.poll()
        self._poll.register(self.read_end, select.POLLIN)

    def read(self, pid: int | None) -> bytes:
        if not self._poll.poll(0):
            return b""
        # It may be the late report of an earlier child. It is this one's only if this one exits without an exec.
        while pid and proc.is_fork(pid):
            if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) and proc.is_fork(pid):
                return os.read(self.read_end, _LARGEST_REPORT)
            time.sleep(_EXIT_POLL_INTERVAL)
        os.read(self.read_end, _LARGEST_REPORT)
        return b""


def _set_up_child(cgroup: Cgroup | None, limits: _Limits, report: int) -> None:
    """Runs in the child before it becomes the program. Moved to its cgroup any later, it could have forked already."""
    signal.set_wakeup_fd(-1)  # The runner would take the child's signals for its own.
    linux.take_terminal()
    if cgroup and not cgroup.join():
        os.write(report, _NOT_JOINED)
    limits.apply()
