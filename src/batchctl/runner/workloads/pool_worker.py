"""A pool's worker: an attempt that stays, and asks for one task after another on a socket.

docs/reference/pools.md has the protocol. While it has a task, what it prints goes into that task's log.
"""

import time
from collections.abc import Callable
from functools import partial

from batchctl import units
from batchctl.errors import quoted
from batchctl.runner import protocol, results
from batchctl.runner.attempt import STALL, Attempt, OnEnded
from batchctl.runner.attempt_log import AttemptLog
from batchctl.runner.context import Context
from batchctl.runner.errors import CannotStart
from batchctl.runner.ipc import json_lines
from batchctl.runner.ipc.channels import Channel
from batchctl.runner.journal import Spawned
from batchctl.runner.protocol import Ended, FailureKind, SetUp, Step, ToRunner
from batchctl.runner.results import ResultBuilder
from batchctl.runner.slots import Work
from batchctl.runner.task_output import TaskOutput

_LONGEST_MESSAGE = 1000
# A task that is cancelled may end by itself for this long, which spares its worker the loading of its model.
_CANCEL_DELAY = 0.1
_LEAST_EXIT_TIMEOUT = 1.0
_ASKING, _TASK, _EXITING = "asking", "task", "exiting"  # names of timers


class PoolTask:
    """An attempt that has no process of its own, as a worker does it."""

    def __init__(self, context: Context, work: Work, worker: "Worker") -> None:
        self.id = work.assignment["id"]
        self.slot = work.assignment["slot"]
        self.worker = worker
        self.result = ResultBuilder(self.id)
        self.log = AttemptLog(work, context.journal, context.link)
        self.output = TaskOutput(context, work, self.result, self.log) if work.launch["output_dir"] else None


class Worker(Attempt):
    """Its tasks wait in a slot that has the worker's id, and that is free only while the worker asks for a task."""

    def __init__(
        self, context: Context, work: Work, on_ended: OnEnded, on_task_ended: Callable[[PoolTask, Ended], None]
    ) -> None:
        self._channel = Channel(context.reactor, self._on_lines, self._on_channel_closed)
        try:
            super().__init__(context, work, self._on_gone, self._channel.child_end.fileno())
        except OSError:
            self._channel.close()
            raise
        assert work.launch["worker"]
        self._rules = work.launch["worker"]
        self._slots = context.slots
        self._on_worker_ended = on_ended
        self._on_task_ended = on_task_ended
        self._task: PoolTask | None = None
        self._publishing: set[PoolTask] = set()
        self._ended: Ended | None = None  # the worker's result, which is reported after those of all its tasks
        self._answered = 0
        self._is_ready = False  # It has asked for a task at least once.
        self._is_asking = False
        self._is_dismissed = False
        self._slots.block(self.id)
        self._expect_asking()

    def admit(self, work: Work) -> PoolTask:
        """Announces the task in the journal, before `give`. Raises OSError if the journal has no space."""
        task = PoolTask(self._context, work, self)
        # One write does for both records, unless `give` may yet find that the task cannot start.
        will_start = not task.output and not work.launch.get("sandbox")
        spawned = self._spawned_record(task) if will_start else None
        self._context.journal.announce(self._began_record(task.id, task.output), spawned)
        return task

    def give(self, task: PoolTask, work: Work) -> None:
        """Sends the task to the worker's program."""
        launch, _, assignment = work
        try:
            if sandbox := launch.get("sandbox"):
                raise CannotStart(sandbox["problem"])
            output = task.output.staging.prepare() if task.output else ""
        except CannotStart as error:
            task.result.fail("could_not_start", str(error), code=error.exit_code)
            self._end_task(task)
            self._slots.vacate(self.id)
            return
        entry = self._context.journal.entries[task.id]
        if not entry.spawned:
            self._context.journal.note(self._spawned_record(task))
        if started := entry.started:
            self._context.report_start(started, task.slot, launch)
        self._task = task
        self._is_asking = False
        self.stdio.pipe.log = task.log
        self.stdio.pipe.tail = b""
        if timeout := launch["timeout"]:
            message = f"timed out after {units.duration(timeout)}"
            self._timers.set(_TASK, timeout, partial(self._give_up, task, "timeout", message))
        if limit := launch["stall_timeout"]:
            self._watch_for_stall(limit, partial(self._give_up, task, "stalled"))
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

    def on_task_message(self, task: PoolTask, message: ToRunner) -> None:
        if message["type"] == "stop":
            self._cancel(task)
        elif message["type"] == "watch_log":
            task.log.watch(message["size"])
        else:  # A signal for the task goes to the worker's processes.
            self.on_message(message)

    def _cancel(self, task: PoolTask) -> None:
        if task is self._task and task.result.is_good:
            task.result.stop()
            self._timers.set(_TASK, _CANCEL_DELAY, super().stop)

    def stop(self) -> None:
        if self._is_asking and not self.is_ending:
            self._dismiss()
        else:
            super().stop()

    def on_leader_exit(self, pid: int, status: int) -> None:
        self._channel.receive()  # It may have answered just before.
        super().on_leader_exit(pid, status)

    def _spawned_record(self, task: PoolTask) -> Spawned:
        leader = self._context.journal.entries[self.id].spawned[-1]
        return {"type": "spawned", "id": task.id, "pid": leader["pid"], "time": time.time(), "tick": leader["tick"]}

    def _start_step(self, step: Step) -> None:
        super()._start_step(step)
        if step is self._starter.steps[-1]:
            self._channel.child_end.close()  # Otherwise we would not see the worker close its end.

    def _mark_ending(self) -> None:
        super()._mark_ending()
        self._is_asking = False
        self._slots.block(self.id)

    def _report_progress(self, next_step: Step) -> None:
        """Reports nothing, since a worker's setup lasts until it asks for a task."""

    def _on_lines(self, lines: list[bytes]) -> None:
        self.stdio.pipe.drain()
        for line in lines:
            if not (self.is_ending or self._is_dismissed):
                self._on_line(line.strip())
        if not (self._task or self._is_asking or self._is_dismissed or self.is_ending or _ASKING in self._timers):
            self._expect_asking()

    def _on_channel_closed(self) -> None:
        """The worker is probably about to exit, and its exit status makes a better message."""
        if not self.is_ending and not self._is_dismissed:
            self._is_asking = False
            self._slots.block(self.id)
            message = f"closed descriptor {protocol.WORKER_FD}, and did not exit"
            timeout = max(self.grace, _LEAST_EXIT_TIMEOUT)
            self._timers.set(_EXITING, timeout, partial(self.abort, "protocol", message))

    def _on_line(self, line: bytes) -> None:
        word, _, rest = line.partition(b" ")
        if (task := self._task) and (line == b"done" or word == b"fail"):
            if word == b"fail":
                message = " ".join(rest[:_LONGEST_MESSAGE].decode(errors="replace").split())
                task.result.fail("worker_reported", message or "its worker failed it, and gave no reason", code=1)
            self._answered += 1
            self._end_task(task)
        elif task and word == b"result":
            results.take(rest, task.result)
        elif line == b"transfers" and not self._is_asking:  # An executor's worker moves its large pickles itself.
            self._channel.send_descriptor(self.id.encode(), self._context.directories.sockets)
        elif line == b"next" and not task and not self._is_asking:
            self._on_asking()
        elif line:
            said = quoted(line[:100].decode(errors="replace"))
            problem = f"wrote {said} on descriptor {protocol.WORKER_FD}"
            self.abort("protocol", f"{problem}, where the protocol has {self._expected_lines()}")

    def _expected_lines(self) -> str:
        if self._task:
            return "`done` or `fail`"
        return "nothing" if self._is_asking else "`next`"

    def _on_asking(self) -> None:
        self._timers.cancel(_ASKING)
        if not self._is_ready:
            self._is_ready = True
            self._report(SetUp(type="set_up", id=self.id, time=time.time()), within=0)
        if 0 < self._rules["recycle_after"] <= self._answered:
            self._dismiss()
        else:
            self._is_asking = True
            self._slots.vacate(self.id)

    def _dismiss(self) -> None:
        """The worker reads an end of file, and has its grace period to exit by itself."""
        self._is_asking = False
        self._is_dismissed = True
        self._slots.block(self.id)
        self._channel.finish_sending()
        self._timers.set(_ASKING, self.grace, super().stop)

    def _expect_asking(self) -> None:
        timeout = self._rules["start_timeout"]
        message = f"did not ask for a task within {units.duration(timeout)}"
        self._timers.set(_ASKING, timeout, partial(self.abort, "protocol", message))

    def _give_up(self, task: PoolTask, kind: FailureKind, message: str) -> None:
        task.result.fail(kind, message)
        super().stop()

    def _end_task(self, task: PoolTask) -> None:
        self._timers.cancel(_TASK)
        self._timers.cancel(STALL)
        self._task = None
        self.stdio.pipe.log = self.log
        task.log.close()
        ended = task.result.ended
        if task.result.is_good:
            ended["exit_code"] = 0
        ended["time"] = time.time()
        if task.output and task.output.staging.exists:
            self._publishing.add(task)
            on_done = partial(self._on_published, task)
            task.output.settle(on_done, may_reuse_directory=not self._collection, writers=self.tree.leaders)
        else:
            self._on_task_ended(task, ended)

    def _on_published(self, task: PoolTask) -> None:
        self._publishing.remove(task)
        self._on_task_ended(task, task.result.ended)
        self._end_after_its_tasks()

    def _end_after_its_tasks(self) -> None:
        if self._ended and not self._publishing:
            self._on_worker_ended(self, self._ended)

    def _on_gone(self, _: Attempt, ended: Ended) -> None:
        """The worker's processes are gone. The task that it had, if any, ends with it."""
        self._channel.close()
        if self._is_dismissed:
            self._result.stop()  # Many workers exit with an error at the end of the file, and that is no crash.
        elif self._task:
            self._result.fail("protocol", "exited without answering its task", code=0)
        elif not self._answered:
            missed = "doing a task" if self._is_ready else "asking for a task"
            self._result.fail("protocol", f"exited without {missed}", code=0)
        failure, tail = ended["failure"], self.stdio.pipe.tail
        if task := self._task:
            if failure and tail:
                self.log.write(tail)  # so that `pool logs` shows its last output too
            _inherit_failure(task.result, ended)
            self._end_task(task)
        self.log.close()
        if failure and (last_line := tail.strip().rpartition(b"\n")[2]):
            failure["message"] += f". Its last output: {quoted(last_line.decode(errors='replace'))}"
        self._ended = ended
        self._end_after_its_tasks()


def _inherit_failure(result: ResultBuilder, of_worker: Ended) -> None:
    """Ends a task in the way that its worker has ended."""
    if not result.is_good:
        return
    if failure := of_worker["failure"]:
        prefix = {"lost": "", "signal": "its worker was "}.get(failure["kind"], "its worker ")
        result.fail(failure["kind"], prefix + failure["message"])
        result.ended["exit_code"] = of_worker["exit_code"] or None
        result.ended["signal"] = of_worker["signal"]
    else:
        result.stop()
