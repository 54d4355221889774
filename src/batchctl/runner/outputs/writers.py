"""Waits for what a task's last step left running, as in `> >(gzip > "$BATCH_OUTPUT")` or after `&` with no `wait`.

Such a process may still be writing the output, or be about to. Or it is a helper, such as Xvfb, that never exits.
Killing a writer and reporting success would publish a part of the output, so a doubtful case fails the task.
"""

import os
import time
from collections.abc import Collection

from batchctl.errors import quoted
from batchctl.runner import files
from batchctl.runner.outputs.staging import INNER_SUFFIX, NEW
from batchctl.runner.processes import proc

_BUSY_SHARE = 0.05  # of one CPU. Processes that use less count as idle.


class Writers:
    """Waits for `grace`, and again for as long as a process uses the output and is busy."""

    def __init__(self, scratch: str, grace: float) -> None:
        self.unfinished = ""  # the program that may have had more to write when the wait ended
        self.helper = ""  # or the idle one that was left
        self._scratch = os.path.realpath(scratch)
        self._grace = grace
        self._since = self._sampled_at = time.monotonic()
        self._cpu_time: dict[int, float] = {}  # by pid, at `_sampled_at`

    def are_awaited(self, processes: Collection[proc.Process], sessions: Collection[int]) -> bool:
        """Whether to go on waiting for these processes. When the wait runs out, it sets `unfinished` or `helper`.

        `sessions` are those of the steps. A daemon has left them, and counts only if it may be the writer.
        """
        writers = [process for process in processes if self._uses_output(process.pid)]
        own = [process for process in processes if process.session in sessions or process in writers]
        left = own
        if not own and not self._has_output():  # A daemon may be about to write it.
            left = list(processes)
        if not left:
            return False
        now = time.monotonic()
        cpu_time = {process.pid: proc.cpu_time(process.pid) for process in left}
        if now - self._since < self._grace / 2 or not self._cpu_time:  # A helper may be busy while it starts.
            self._sampled_at, self._cpu_time = now, cpu_time
        if now - self._since < self._grace:
            return True
        used = sum(seconds - self._cpu_time.get(pid, 0) for pid, seconds in cpu_time.items())
        is_busy = used > _BUSY_SHARE * (now - self._sampled_at)
        if writers and is_busy:
            self._since = self._sampled_at = now
            self._cpu_time = cpu_time
            return True
        # A subshell, as in `(sleep 60; cp a "$BATCH_OUTPUT") &`, has lines of the script left to run.
        subshells = [process for process in own if process.parent not in cpu_time and proc.is_fork(process.pid)]
        name = quoted(os.path.basename(proc.name_of((writers or subshells or left)[0].pid)))
        if writers or subshells or is_busy or (own and not self._has_output()):
            self.unfinished = f"a subshell of {name}" if subshells and not writers else name
        else:
            self.helper = name
        return False

    def _uses_output(self, pid: int) -> bool:
        name = os.path.basename(self._scratch).removeprefix(".")  # The link to it has no dot.
        command = proc.command_line(pid)
        return f"{name}/{NEW}" in command or "$BATCH_OUTPUT" in command or proc.writes_in(pid, self._scratch)

    def _has_output(self) -> bool:
        return any(not path.endswith(INNER_SUFFIX) for path, _ in files.walk(f"{self._scratch}/{NEW}"))
