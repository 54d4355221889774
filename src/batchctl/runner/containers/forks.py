"""Runs a function in a fork of the runner, and monitors a runtime's client in such a fork.

A fork saves why it failed in a file, as an exit code cannot say that.
"""

import json
import os
import select
import signal
import subprocess
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from batchctl.runner import linux
from batchctl.runner.errors import RUNTIME_FAILED, CannotStart, Shortage
from batchctl.runner.processes.cgroup import Cgroup
from batchctl.runner.processes.process_tree import RELAYED
from batchctl.runner.processes.spawn import Stdio
from batchctl.runner.protocol import FailureKind

# Asks a monitor to relay SIGKILL, which it could not catch itself.
KILL_PROGRAM = signal.SIGRTMAX

_READ_SIZE, _LARGEST_PIPE, _TAIL = 64 * 1024, 1024 * 1024, 4096
_RETRY_DELAY = 0.1
# Takes the client's pid and a signal. Returns False if the container cannot be reached yet.
Relay = Callable[[int, int], bool]


class StepFailure(Exception):
    def __init__(self, kind: FailureKind, message: str, exit_code: int = RUNTIME_FAILED) -> None:
        super().__init__(message)
        self.kind = kind
        self.exit_code = exit_code

    def save(self, path: Path) -> None:
        path.write_text(json.dumps([self.kind, str(self), self.exit_code]))

    @classmethod
    def load(cls, path: Path) -> Self | None:
        with suppress(OSError, ValueError):
            return cls(*json.loads(path.read_text()))
        return None


def start(work: Callable[[], int | None], stdio: Stdio, report: Path | None, cgroup: Cgroup | None = None) -> int:
    """Returns the pid. It exits with what `work` returns, and saves what that raises in `report`, or else prints it."""
    # Until the child has dropped our handlers, a signal to it would write to the runner's wakeup pipe.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        pid = os.fork()
    except OSError as error:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        raise Shortage from error
    if pid:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return pid
    code = RUNTIME_FAILED
    try:
        _detach(stdio)
        if cgroup:
            cgroup.join()
        code = _exit_code_of(work, report)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _detach(stdio: Stdio) -> None:
    os.setsid()
    for number, fd in enumerate(stdio):
        if fd >= 0:
            os.dup2(fd, number)
    linux.close_inherited_fds()
    for number in signal.valid_signals():
        if signal.getsignal(number) not in (signal.SIG_DFL, None) and number != signal.SIGPIPE:
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _exit_code_of(work: Callable[[], int | None], report: Path | None) -> int:
    try:
        return work() or 0
    except StepFailure as error:
        failure = error
    except CannotStart as error:
        failure = StepFailure("could_not_start", str(error), error.exit_code)
    except (OSError, Shortage) as error:
        failure = StepFailure("could_not_start", f"cannot set up its container or volumes: {error.__cause__ or error}")
    with suppress(OSError):
        if report:
            failure.save(report)
            return failure.exit_code
    os.write(2, f"batchctl: {failure}\n".encode(errors="replace"))
    return failure.exit_code


@dataclass(frozen=True, slots=True)
class Exit:
    code: int  # as a shell gives it
    tail: str  # of the output, where a runtime says why it could not start the container


class ContainerMonitor:
    """Receives the signals that are meant for a step, and relays them to its container.

    The runner does not signal the processes below a monitor. They serve the container's file system, which a program
    still needs in its grace period.
    """

    def __init__(self, as_submitter: Callable[[], AbstractContextManager[None]], shares_stdio: bool) -> None:
        """Queues signals for the container from now on. The client starts within `as_submitter`.

        With `shares_stdio`, it gets our own stdout and stderr, and our terminal. Its `Exit` then has no tail.
        """
        self._shares_stdio = shares_stdio
        self.got_sigterm = False
        self._as_submitter = as_submitter
        self._pending: list[int] = []
        self._wakeups, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in RELAYED:
            signal.signal(number, self._on_signal)
        linux.become_subreaper()  # Podman's monitor detaches itself.

    def run_client(self, argv: Sequence[str], env: Mapping[str, str], relay: Relay) -> Exit:
        """Runs the client to its end, and copies its output to ours."""
        if self.got_sigterm:
            return Exit(128 + signal.SIGTERM, "")
        pipe, output = os.pipe()
        os.set_blocking(pipe, False)
        with self._as_submitter():
            if self._shares_stdio:
                client = subprocess.Popen(argv, env=env, start_new_session=True, preexec_fn=linux.take_terminal)  # noqa: PLW1509
            else:
                client = subprocess.Popen(argv, env=env, stdout=output, stderr=output)
        tail = b""
        while client.poll() is None:
            ready = select.select([pipe, self._wakeups], [], [], _RETRY_DELAY if self._pending else None)[0]
            if self._wakeups in ready:
                os.read(self._wakeups, _READ_SIZE)
            tail = (tail + _copy(pipe, _READ_SIZE))[-_TAIL:]
            if self._pending and relay(client.pid, self._pending[0]):
                del self._pending[0]
        tail = (tail + _copy(pipe, _LARGEST_PIPE))[-_TAIL:]
        code = client.returncode
        return Exit(code if code >= 0 else 128 - code, tail.decode(errors="replace"))

    def _on_signal(self, number: int, _: object) -> None:
        self._pending.append(signal.SIGKILL if number == KILL_PROGRAM else number)
        self.got_sigterm |= number == signal.SIGTERM


def _copy(pipe: int, most: int) -> bytes:
    data = b""
    with suppress(BlockingIOError, BrokenPipeError):
        rest = data = os.read(pipe, most)
        while rest:
            rest = rest[os.write(1, rest) :]
    return data
