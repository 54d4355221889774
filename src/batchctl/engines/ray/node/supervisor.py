"""Keeps a runner running on the node, and decides what becomes of its attempts when it dies."""

import asyncio
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from batchctl.engines import gateway
from batchctl.engines.local import recovery
from batchctl.engines.local.runner_handle import RunnerHandle
from batchctl.engines.local.user_files import UserFiles
from batchctl.errors import UserError
from batchctl.os_users import OsUser
from batchctl.runner import protocol
from batchctl.runner.ipc.json_lines import Garbled

_RESPAWN_DELAY = 0.5
# After so many runners in a row that began nothing, attempts fail. Too low, and a passing shortage fails them.
_MOST_START_FAILURES = 10
_LONGEST_CAUSE = 300


class Supervisor:
    def __init__(
        self,
        node: str,
        directory: Path,
        lock: asyncio.Lock,
        on_message: Callable[[protocol.FromRunner], None],
        on_no_runner: Callable[[protocol.Failure | None], None],
        answer_transfer: gateway.Answerer,
        as_user: tuple[OsUser, UserFiles] | None = None,
    ) -> None:
        """It holds `lock` while it replaces a runner.

        When a runner has died, `on_no_runner` gets the failure of its unfinished attempts, or None to requeue them.
        """
        self._node = node
        self._directory = directory
        self._output = directory / "runner.log"
        self._lock = lock
        self._on_message = on_message
        self._on_no_runner = on_no_runner
        self._answer_transfer = answer_transfer
        self._runner: RunnerHandle | None = None
        self._as_user = as_user
        self._unsent: list[protocol.ToRunner] = []  # until there is a runner
        self._start_failures = 0
        self._spawn_error = ""

    @property
    def name(self) -> str:
        return self._runner.directory.name if self._runner else ""

    def send(self, message: protocol.ToRunner) -> None:
        if self._runner:
            self._runner.send(message)
        else:
            self._unsent.append(message)

    def connect(self, end: socket.socket) -> None:
        with end:
            if self._runner:
                self._runner.hand_over(end)

    async def spawn(self) -> None:
        self._runner = await RunnerHandle.spawn(
            self._directory / "runners", self._output, self._directory, self._as_user
        )
        unsent, self._unsent = self._unsent, []
        for message in unsent:
            self._runner.send(message)
        await self._runner.reap()  # It has forked, and this is the parent.

    async def run(self) -> None:
        """Passes on the runner's messages, and replaces the runner whenever it dies."""
        if not self._runner:
            await self._try_to_spawn()
        while True:
            started_at = time.monotonic()
            self._start_failures += 1  # until it reports on an attempt
            if self._runner:
                with gateway.serving(self._runner.directory, self._runner.os_user, self._answer_transfer):
                    async for message in self._runner.messages():
                        self._on_runner_message(message)
            async with self._lock:  # It is free between tries, so that new attempts get an answer.
                lost_reason = await self._recover(self._runner) if self._runner else None
                self._on_no_runner(_failure("lost", lost_reason) if lost_reason else self._start_failure())
                self._unsent.clear()
                await asyncio.sleep(started_at + _RESPAWN_DELAY - time.monotonic())
                await self._try_to_spawn()

    async def _try_to_spawn(self) -> None:
        try:
            await self.spawn()
        except OSError as error:
            self._spawn_error = str(error)
        else:
            self._spawn_error = ""

    def _on_runner_message(self, message: protocol.FromRunner) -> None:
        if message["type"] not in ("hello", "unstarted"):
            self._start_failures = 0
        self._on_message(message)

    async def _recover(self, runner: RunnerHandle) -> str | None:
        """Returns why an attempt of which nothing is known may have started all the same."""
        try:
            left = await recovery.examine(runner, was_alive=True)
        except (Garbled, UserError):  # Its user has interfered, which must not end the others' attempts.
            left = recovery.Recovered([], recovery.NO_JOURNAL)
        for report in left.reports:
            self._on_runner_message(report)
        self._runner = None
        runner.remove()
        return left.lost_reason

    def _start_failure(self) -> protocol.Failure | None:
        if self._start_failures < _MOST_START_FAILURES:
            return None
        cause = self._spawn_error or self._last_log_line() or "it exits with no message"
        problem = f"the node {self._node} cannot keep a runner going ({cause[:_LONGEST_CAUSE]})"
        return _failure("could_not_start", f"{problem}. Repair the node, or drain it.")

    def _last_log_line(self) -> str:
        with suppress(OSError):
            return self._output.read_text(errors="replace").strip().rpartition("\n")[2]
        return ""


def _failure(kind: protocol.FailureKind, message: str) -> protocol.Failure:
    return protocol.Failure(kind=kind, message=message, in_setup=False)
