"""Programs that run beside an attempt's steps, such as that of `batchctl exec` or of a probe.

Each is one of the attempt's processes, so it counts against the memory limit and ends with the attempt. How it exits
has no effect on the attempt's outcome.
"""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from batchctl.runner.containers.forks import KILL_PROGRAM
from batchctl.runner.context import Context
from batchctl.runner.event_loop import Timer
from batchctl.runner.processes.process_tree import ProcessTree

_MONITOR_TIMEOUT = 5.0  # for a monitor to kill the program in its container, before it is killed itself


class Exec:
    def __init__(
        self, host: Context, tree: ProcessTree, pid: int, grace: float, on_exit: Callable[[int], None]
    ) -> None:
        """`on_exit` gets the exit code, which is negative for a signal."""
        self._host = host
        self._tree = tree
        self._pid = pid
        self._grace = grace
        self._on_exit = on_exit
        self._timer: Timer | None = None
        self._is_unwanted = self._has_exited = False
        self._is_task_ending = False
        self.is_part_of_task = False  # If so, it is stopped as the steps are.

    def signal(self, number: int) -> None:
        """To its process group, as a shell signals a job."""
        if number == signal.SIGKILL:
            self.kill()
        elif not self._has_exited:
            with suppress(ProcessLookupError, PermissionError):
                (os.kill if self._pid in self._tree.monitors else os.killpg)(self._pid, number)

    def relay(self, number: int) -> None:
        """A caller in the same task gets SIGTERM along with the program, which must not get it twice."""
        if not (number == signal.SIGTERM and self.is_part_of_task and self._is_task_ending):
            self.signal(number)

    def on_task_ending(self) -> None:
        self._is_task_ending = True
        if not self.is_part_of_task:
            self.hang_up()

    def hang_up(self) -> None:
        """Sends SIGHUP, which unlike SIGTERM ends an interactive shell, and SIGKILL after the grace period."""
        if not (self._is_unwanted or self._has_exited):
            self._is_unwanted = True
            self._send(signal.SIGCONT, signal.SIGHUP)
            self._timer = self._host.reactor.after(self._grace, self.kill)

    def kill(self) -> None:
        if self._has_exited:
            return
        self._is_unwanted = True
        self._cancel_timer()
        if self._pid in self._tree.monitors:
            self.signal(KILL_PROGRAM)
            self._timer = self._host.reactor.after(_MONITOR_TIMEOUT, partial(self._send, signal.SIGKILL))
        else:
            self._send(signal.SIGKILL)

    def on_exit(self, status: int) -> None:
        self._has_exited = True
        self._cancel_timer()
        if self._is_unwanted:  # A child that survived would take the closing of its stdin for the end of its input.
            self._send(signal.SIGKILL)
        self._host.process_trees.remove_session(self._tree, self._pid)
        self._on_exit(os.waitstatus_to_exitcode(status))

    def _send(self, *numbers: int) -> None:
        self._host.process_trees.send_to_step(self._tree, self._pid, *numbers)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
