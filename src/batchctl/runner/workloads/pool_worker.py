"""A pool's worker: an attempt that stays, and asks for one task after another on a socket.

docs/reference/pools.md has the protocol. While it has a task, what it prints goes into that task's log.
"""

import time
from collections.abc import Callable
from functools import partial

from batchctl import units
from batchctl.errors import quoted
from batchctl.runner import protocol, results
from batchctl.runner.attempt import STALL, Attempt
from batchctl.runner.context import Context
from batchctl.runner.errors import CannotStart
from batchctl.runner.ipc import json_lines
from batchctl.runner.ipc.channels import Channel
from batchctl.runner.journal import Spawned
from batchctl.runner.logwriter import WatchedLog
from batchctl.runner.protocol import Ended, FailureKind, SetUp, Step
from batchctl.runner.results import ResultBuilder
from batchctl.runner.slots import Work

_LONGEST_MESSAGE = 1000
# A task that is cancelled may end by itself for this long, which spares its worker the loading of its model.
_CANCEL_DELAY = 0.1
_LEAST_EXIT_TIMEOUT = 1.0
_ASKING, _TASK, _EXITING = "asking", "task", "exiting"


class PoolTask:
    def __init__(self, host: Context, work: Work, worker: "Worker") -> None:
        launch, _, assignment = work
        self.id, self.slot = assignment["id"], assignment["slot"]
        self.worker = worker
        self.outcome = ResultBuilder(self.id)
        self.log = WatchedLog(work, host.journal, host.link)
        self.staging = host.publishers.staging_for(launch, assignment)


class Worker(Attempt):
    def __init__(
        self,
        host: Context,
        work: Work,
        on_ended: Callable[[Attempt, Ended], None],
        on_task_ended: Callable[[PoolTask, Ended], None],
    ) -> None:
        self._channel = Channel(host.reactor, self._on_lines, self._on_channel_closed)
        try:
            super().__init__(host, work, self._on_gone, self._channel.child_end.fileno())
        except OSError:
            self._channel.close()
            raise
        assert work.launch["worker"]
        self._rules = work.launch["worker"]
        self._backlog = host.backlog
        self._on_worker_ended, self._on_task_ended = on_ended, on_task_ended
        self._task: PoolTask | None = None
        self._publishing: set[PoolTask] = set()
        self._result: Ended | None = None  # the worker's, which is reported after those of all its tasks
        self._answered = 0
        self._is_ready = self._is_asking = self._is_dismissed = False
        self._backlog.block(self.id)
        self._expect_asking()

    def admit(self, work: Work) -> PoolTask:
        """Raises OSError if the journal has no space."""
        task = PoolTask(self._host, work, self)
        # One write does for both records, unless `give` may yet find that the task cannot start.
        is_sure = not task.staging and not work.launch.get("sandbox")
        self._host.journal.announce(self._began(task.id, task.staging), self._spawned(task) if is_sure else None)
        return task

    def give(self, task: PoolTask, work: Work) -> None:
        launch, _, assignment = work
        try:
            if sandbox := launch.get("sandbox"):
                raise CannotStart(sandbox["problem"])
            output = task.staging.prepare() if task.staging else ""
        except CannotStart as error:
            task.outcome.fail("could_not_start", str(error), code=error.exit_code)
            self._end_task(task)
            self._backlog.vacate(self.id)
            return
        entry = self._host.journal.entries[task.id]
        if not entry.spawned:
            self._host.journal.note(self._spawned(task))
        if started := entry.started:
            self._host.report_start(started, task.slot)
        self._task, self._is_asking, self.output.log, self.output.tail = task, False, task.log, b""
        if timeout := launch["timeout"]:
            message = f"timed out after {units.duration(timeout)}"
            self._after(timeout, partial(self._give_up, task, "timeout", message), _TASK)
        if limit := launch["stall_timeout"]:
            self._expect_output(limit, partial(self._give_up, task, "stalled"))
        job_id, task_index, attempt = map(int, task.id.split("."))
        line = json_lines.encode(
            {
                "job_id": job_id,
                "task_index": task_index,
                "attempt": attempt,
                "input": assignment["identity"].get("BATCH_INPUT", ""),
                "output": output,
                "env": launch["env"] | assignment["env"],
            }
        )
        self._channel.send(line)

    def cancel(self, task: PoolTask) -> None:
        if task is self._task and task.outcome.is_good:
            task.outcome.stop()
            self._after(_CANCEL_DELAY, super().stop, _TASK)

    def stop(self) -> None:
        if self._is_asking and not self.is_ending:
            self._dismiss()
        else:
            super().stop()

    def on_leader_exit(self, pid: int, status: int) -> None:
        self._channel.receive()  # It may have answered just before.
        super().on_leader_exit(pid, status)

    def _spawned(self, task: PoolTask) -> Spawned:
        leader = self._host.journal.entries[self.id].spawned[-1]
        return {"type": "spawned", "id": task.id, "pid": leader["pid"], "time": time.time(), "tick": leader["tick"]}

    def _start(self, step: Step) -> None:
        super()._start(step)
        if step is self.starter.steps[-1]:
            self._channel.child_end.close()  # Otherwise we would not see the worker close its end.

    def _stop_taking_steps(self) -> None:
        super()._stop_taking_steps()
        self._is_asking = False
        self._backlog.block(self.id)

    def _on_next_step(self, step: Step) -> None:
        """A worker's setup lasts until it asks for a task."""

    def _on_lines(self, lines: list[bytes]) -> None:
        self.output.drain()
        for line in lines:
            if not (self.is_ending or self._is_dismissed):
                self._on_line(line.strip())
        if not (self._task or self._is_asking or self._is_dismissed or self.is_ending or _ASKING in self._timers):
            self._expect_asking()

    def _on_channel_closed(self) -> None:
        """The worker is probably about to exit, and its exit status makes a better message."""
        if not self.is_ending and not self._is_dismissed:
            self._is_asking = False
            self._backlog.block(self.id)
            message = f"closed descriptor {protocol.WORKER_FD}, and did not exit"
            self._after(
                max(self._launch["grace"], _LEAST_EXIT_TIMEOUT), partial(self.abort, "protocol", message), _EXITING
            )

    def _on_line(self, line: bytes) -> None:
        word, _, rest = line.partition(b" ")
        if (task := self._task) and (line == b"done" or word == b"fail"):
            if word == b"fail":
                message = " ".join(rest[:_LONGEST_MESSAGE].decode(errors="replace").split())
                task.outcome.fail("worker_reported", message or "its worker failed it, and gave no reason", code=1)
            self._answered += 1
            self._end_task(task)
        elif task and word == b"result":
            results.take(rest, task.outcome)
        elif line == b"transfers" and not self._is_asking:  # An executor's worker moves its large pickles itself.
            self._channel.send_descriptor(self.id.encode(), self._host.socket_directory)
        elif line == b"next" and not task and not self._is_asking:
            self._on_asking()
        elif line:
            allowed = "`done` or `fail`" if task else "nothing" if self._is_asking else "`next`"
            said = quoted(line[:100].decode(errors="replace"))
            self.abort("protocol", f"wrote {said} on descriptor {protocol.WORKER_FD}, where the protocol has {allowed}")

    def _on_asking(self) -> None:
        self._cancel_timer(_ASKING)
        if not self._is_ready:
            self._is_ready = True
            self._report(SetUp(type="set_up", id=self.id, time=time.time()), within=0)
        if 0 < self._rules["recycle_after"] <= self._answered:
            self._dismiss()
        else:
            self._is_asking = True
            self._backlog.vacate(self.id)

    def _dismiss(self) -> None:
        """The worker reads an end of file, and has its grace period to exit by itself."""
        self._is_asking, self._is_dismissed = False, True
        self._backlog.block(self.id)
        self._channel.finish_sending()
        self._after(self._launch["grace"], super().stop, _ASKING)

    def _expect_asking(self) -> None:
        timeout = self._rules["start_timeout"]
        message = f"did not ask for a task within {units.duration(timeout)}"
        self._after(timeout, partial(self.abort, "protocol", message), _ASKING)

    def _give_up(self, task: PoolTask, kind: FailureKind, message: str) -> None:
        task.outcome.fail(kind, message)
        super().stop()

    def _end_task(self, task: PoolTask) -> None:
        self._cancel_timer(_TASK)
        self._cancel_timer(STALL)
        self._task, self.output.log = None, self.log
        task.log.close()
        result = task.outcome.result
        if task.outcome.is_good:
            result["exit_code"] = 0
        result["time"] = time.time()
        if task.staging and task.staging.exists:
            self._publishing.add(task)
            self._settle_output(
                task.staging, task.outcome, task.log, partial(self._on_published, task), self.tree.leaders
            )
        else:
            self._on_task_ended(task, result)

    def _on_published(self, task: PoolTask) -> None:
        self._publishing.remove(task)
        self._on_task_ended(task, task.outcome.result)
        self._end_after_its_tasks()

    def _end_after_its_tasks(self) -> None:
        if self._result and not self._publishing:
            self._on_worker_ended(self, self._result)

    def _on_gone(self, _: Attempt, result: Ended) -> None:
        self._channel.close()
        if self._is_dismissed:
            self._outcome.stop()  # Many workers exit with an error at the end of the file, and that is no crash.
        elif self._outcome.is_good and (self._task or not self._answered):
            when = "answering its task" if self._task else "doing a task" if self._is_ready else "asking for a task"
            self._outcome.fail("protocol", f"exited without {when}", code=0)
        if task := self._task:
            if result["failure"] and self.output.tail:
                self.log.write(self.output.tail)  # so that `pool logs` shows its last output too
            _inherit_failure(task.outcome, result)
            self._end_task(task)
        self.log.close()
        if (failure := result["failure"]) and (last := self.output.tail.strip().rpartition(b"\n")[2]):
            failure["message"] += f". Its last output: {quoted(last.decode(errors='replace'))}"
        self._result = result
        self._end_after_its_tasks()


def _inherit_failure(outcome: ResultBuilder, of_worker: Ended) -> None:
    if not outcome.is_good:
        return
    if failure := of_worker["failure"]:
        prefix = {"lost": "", "signal": "its worker was "}.get(failure["kind"], "its worker ")
        outcome.fail(failure["kind"], prefix + failure["message"])
        outcome.result["exit_code"], outcome.result["signal"] = of_worker["exit_code"] or None, of_worker["signal"]
    else:
        outcome.stop()
