"""Programs that run beside an attempt's steps, such as that of `batchctl exec` or of a probe.

Each is one of the attempt's processes, so it counts against the memory limit and ends with the attempt. How it exits
has no effect on the attempt's outcome.
"""

import os
import signal
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from batchctl.runner.containers.forks import KILL_PROGRAM
from batchctl.runner.context import Context
from batchctl.runner.errors import NotRunning
from batchctl.runner.event_loop import Timer
from batchctl.runner.launch_options import FileNames
from batchctl.runner.processes import environment
from batchctl.runner.processes.process_tree import ProcessTree
from batchctl.runner.processes.spawn import Stdio
from batchctl.runner.protocol import GPUS_VARIABLE
from batchctl.runner.steps import StepStarter

_MONITOR_TIMEOUT = 5.0  # for a monitor to kill the program in its container, before it is killed itself

OnExit = Callable[[int], None]  # gets the exit code, which is negative for a signal


class ExecRequest(NamedTuple):
    command: list[str]
    env: dict[str, str]  # is added to the variables of the latest step
    workdir: str = ""
    files: FileNames | None = None
    # Set if the program holds a share of the task's slot, as a rank of `srun` does. It is then part of the task's work.
    share_gpus: list[str] | None = None


class Execs:
    """The programs that run beside one attempt."""

    def __init__(self, context: Context, tree: ProcessTree, starter: StepStarter, grace: float) -> None:
        self.is_task_ending = False
        self._context = context
        self._tree = tree
        self._starter = starter
        self._grace = grace
        self._running: dict[int, Exec] = {}  # by leader

    @property
    def leaders(self) -> Collection[int]:
        return self._running

    @property
    def task_gpus(self) -> list[str]:
        return environment.granted_gpus(self._starter.identity)

    def start(self, request: ExecRequest, stdio: Stdio, on_exit: OnExit) -> "Exec":
        """Raises CannotStart or Shortage."""
        if self.is_task_ending:
            raise NotRunning("is ending")
        if not self._tree.sessions:
            raise NotRunning("has not started yet")
        env = request.env
        is_part_of_task = request.share_gpus is not None
        if is_part_of_task:
            env = environment.without_identity(env, self._starter.identity)
        if request.share_gpus:
            env[GPUS_VARIABLE] = ",".join(request.share_gpus)
        pid = self._starter.start_exec(request.command, env, stdio, request.workdir, request.files)
        self._running[pid] = Exec(self._context, self._tree, pid, self._grace, on_exit, is_part_of_task)
        return self._running[pid]

    def signal(self, number: int) -> None:
        for program in self._running.values():
            program.signal(number)

    def on_exit(self, pid: int, status: int) -> None:
        if program := self._running.pop(pid, None):
            program.on_exit(status)

    def on_task_ending(self) -> None:
        self.is_task_ending = True
        for program in self._running.values():
            program.on_task_ending()


class Exec:
    """One running program. If it is part of the task, it is stopped as the steps are, and otherwise it is hung up."""

    def __init__(
        self, context: Context, tree: ProcessTree, pid: int, grace: float, on_exit: OnExit, is_part_of_task: bool
    ) -> None:
        self._context = context
        self._tree = tree
        self._pid = pid
        self._grace = grace
        self._on_exit = on_exit
        self._is_part_of_task = is_part_of_task
        self._timer: Timer | None = None
        self._is_unwanted = False
        self._has_exited = False
        self._is_task_ending = False

    def signal(self, number: int) -> None:
        """To its process group, as a shell signals a job."""
        if number == signal.SIGKILL:
            self.kill()
        elif not self._has_exited:
            with suppress(ProcessLookupError, PermissionError):
                (os.kill if self._pid in self._tree.monitors else os.killpg)(self._pid, number)

    def relay(self, number: int) -> None:
        """A caller in the same task gets SIGTERM along with the program, which must not get it twice."""
        if not (number == signal.SIGTERM and self._is_part_of_task and self._is_task_ending):
            self.signal(number)

    def on_task_ending(self) -> None:
        self._is_task_ending = True
        if not self._is_part_of_task:
            self.hang_up()

    def hang_up(self) -> None:
        """Sends SIGHUP, which unlike SIGTERM ends an interactive shell, and SIGKILL after the grace period."""
        if not (self._is_unwanted or self._has_exited):
            self._is_unwanted = True
            self._send(signal.SIGCONT, signal.SIGHUP)
            self._timer = self._context.reactor.after(self._grace, self.kill)

    def kill(self) -> None:
        if self._has_exited:
            return
        self._is_unwanted = True
        self._cancel_timer()
        if self._pid in self._tree.monitors:
            self.signal(KILL_PROGRAM)
            self._timer = self._context.reactor.after(_MONITOR_TIMEOUT, partial(self._send, signal.SIGKILL))
        else:
            self._send(signal.SIGKILL)

    def on_exit(self, status: int) -> None:
        self._has_exited = True
        self._cancel_timer()
        if self._is_unwanted:  # A child that survived would take the closing of its stdin for the end of its input.
            self._send(signal.SIGKILL)
        self._context.process_trees.remove_session(self._tree, self._pid)
        self._on_exit(os.waitstatus_to_exitcode(status))

    def _send(self, *numbers: int) -> None:
        self._context.process_trees.send_to_step(self._tree, self._pid, *numbers)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
