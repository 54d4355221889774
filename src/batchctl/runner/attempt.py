"""The life of one attempt: its steps in order, its time limits, and the end of all its processes.

For a task of one command:

    proceed -> _start_step      starts the process, and reports `Started`
    on_leader_exit -> proceed   notes its exit code, and finds no further step
    _end -> _finish             waits until no process is left, and passes the result to the runner
"""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from batchctl import units
from batchctl.runner import protocol
from batchctl.runner.artifacts.collection import Collection
from batchctl.runner.attempt_log import AttemptLog
from batchctl.runner.context import Context
from batchctl.runner.errors import SHORTAGE_DELAY, CannotStart, Shortage
from batchctl.runner.event_loop import Timers
from batchctl.runner.execs import Execs
from batchctl.runner.ipc.channels import REPORT_DELAY
from batchctl.runner.journal import Began
from batchctl.runner.launch_options import TimeoutWarning
from batchctl.runner.outputs.writers import Writers
from batchctl.runner.processes import proc
from batchctl.runner.protocol import AtBarrier, Ended, FailureKind, Probed, Pull, SetUp, Step, ToRunner
from batchctl.runner.results import ResultBuilder
from batchctl.runner.slots import Work
from batchctl.runner.stdio import AttemptStdio
from batchctl.runner.steps import StepStarter
from batchctl.runner.streams.console import Console
from batchctl.runner.task_output import TaskOutput

# Lets what the last step left behind finish by itself, such as the `tee` of `> >(tee file)`.
_LEFTOVER_DELAY = 0.1
_WRITERS_INTERVAL = 0.25
_KILL_AGAIN_DELAY = 0.1
_DEFAULT_WARNING_TIME = 60.0  # before the timeout
# Names of timers. `_NEXT` is whatever moves the attempt on: another try, a barrier's timeout, SIGTERM or SIGKILL.
_NEXT, STALL = "next", "stall"

OnEnded = Callable[["Attempt", Ended], None]


class Attempt:
    """One try of one task. Others call its methods through `reactor.call`, so that a bug fails only this attempt."""

    def __init__(self, context: Context, work: Work, on_ended: OnEnded, worker_fd: int | None = None) -> None:
        """Announces the attempt in the journal. On a shortage it raises OSError, and holds nothing.

        `worker_fd` is the socket on which the steps of a pool's worker ask for tasks.
        """
        launch, _, assignment = work
        self.id = assignment["id"]
        self.slot = assignment["slot"]
        self.grace = launch["grace"]
        self.reactor = context.reactor
        self.is_ending = False  # No further step will start.
        self.holds_slot = True
        self._context = context
        self._launch = launch
        self._identity = assignment["identity"]
        self._on_ended = on_ended
        self._result = ResultBuilder(self.id)
        self._timers = Timers(self.reactor)
        self._next_position = 0  # of the next step to start
        self._running_steps: dict[int, Step] = {}  # by the pid of their leader
        self._background_sessions: set[int] = set()
        self._writers: Writers | None = None  # set while it waits for the processes that its steps left running
        self._is_finished = False  # Its processes are gone, and cleaned up after.
        self._is_tearing_down = False

        self._collection: Collection | None = None
        if launch["artifacts"]:
            self._collection = Collection(self.reactor, context.process_trees, context.siblings, work, self._result)
        self.log = AttemptLog(work, context.journal, context.link)
        self._output = TaskOutput(context, work, self._result, self.log) if launch["output_dir"] else None
        self.tree = context.process_trees.create(protocol.marker(context.runner_name, self.id))
        self._identity[protocol.MARKER] = self.tree.marker
        stdio = None
        try:
            stdio = self.stdio = AttemptStdio(context, work, self.log, self.tree, owner=self)
            self._starter = StepStarter(context, work, self.tree, stdio.pipe, self._on_excess_memory, worker_fd)
            context.journal.announce(self._began_record(self.id, self._output))
        except OSError:
            if stdio:
                stdio.close()
            context.process_trees.remove(self.tree)
            raise
        self.execs = Execs(context, self.tree, self._starter, self.grace)
        self._step = self._starter.steps[0]  # the latest that has started

    @property
    def console(self) -> Console | None:
        return self.stdio.console

    def proceed(self) -> None:
        """Starts steps until one runs in the foreground. If none is left, ends the attempt."""
        if self.stdio.awaits_caller:
            return
        steps = self._starter.steps
        while self._next_position < len(steps):
            step = steps[self._next_position]
            if step["barrier"] is not None and self._result.is_good:
                self._wait_at_barrier(step)
                return
            is_running = False
            if self._result.is_good or step["always_run"]:
                try:
                    self._start_step(step)
                    is_running = True
                except Shortage:
                    self._timers.set(_NEXT, SHORTAGE_DELAY, self.proceed)
                    return
                except CannotStart as error:
                    self._result.fail("could_not_start", str(error), step, error.exit_code)
            self._next_position += 1
            if is_running and not step["background"]:
                return
        self._end()

    def _start_step(self, step: Step) -> None:
        is_first = not self.tree.sessions
        if is_first and self._output:
            self._identity["BATCH_OUTPUT"] = self._output.staging.prepare()
        if is_first and self.stdio.files:
            self.stdio.files.open(self._starter.variables_of(step).all, self._launch)

        pid = self._starter.start(self._next_position, self.stdio.for_step(step))

        self._running_steps[pid] = step
        if step["background"]:
            self._background_sessions.add(pid)
        journal = self._context.journal
        journal.note({"type": "spawned", "id": self.id, "pid": pid, "time": time.time(), "tick": proc.tick_now()})
        if is_first:
            self._on_started()
        if step is not self._step and self._result.is_good:
            self._report_progress(step)
        self._step = step
        if step["timeout"] or self._launch["stall_timeout"]:
            self._limit_step(step, pid)

    def _on_started(self) -> None:
        if started := self._context.journal.entries[self.id].started:
            self._context.report_start(started, self.slot, self._launch)
            if self._starter.has_images:
                self._report(Pull(type="pull", id=self.id, time=started["time"], end=None))
        if timeout := self._launch["timeout"]:
            self._limit_attempt(timeout)

    def on_leader_exit(self, pid: int, status: int) -> None:
        step = self._running_steps.pop(pid, None)
        if step is None:  # The process was an exec or a sandbox's cleaner.
            self.execs.on_exit(pid, status)
            return
        self._timers.cancel(pid)
        sandbox_failure = self._starter.on_exit(pid, status, self.is_ending)
        if step["background"] and self.is_ending:  # We have ended it ourselves.
            return
        if sandbox_failure:
            at_fault = None if self._starter.is_preparation(step) else step
            self._result.fail(sandbox_failure.kind, str(sandbox_failure), at_fault)
        self._result.on_exit(step, os.waitstatus_to_exitcode(status))
        if not step["background"] and not self.is_ending:
            self.proceed()

    def _end(self) -> None:
        """No step is left. Processes that the steps left running get a moment to exit by themselves."""
        self._mark_ending()
        if self._context.process_trees.is_gone(self.tree):
            self._finish()
        elif self._output and self._result.is_good:
            self._writers = Writers(self._output.staging.scratch, self.grace)
            self._timers.set(_NEXT, _LEFTOVER_DELAY, partial(self._wait_for_writers, self._writers))
        else:
            self._timers.set(_NEXT, _LEFTOVER_DELAY, self._terminate)

    def _mark_ending(self) -> None:
        self.is_ending = True
        self.execs.on_task_ending()

    def _finish(self) -> None:
        """All processes are gone. Completes the result, and passes it on once output and artifacts are saved."""
        self._writers = None
        self._timers.cancel_all()
        try:
            if not self._starter.clean_up():
                return  # The exit of the cleaner leads here again.
        except Shortage:
            self._timers.set(_NEXT, SHORTAGE_DELAY, self.finish_if_gone)
            return
        ended = self._result.ended
        if self.stdio.files:
            self.stdio.files.add_stop_message(ended)
        self.stdio.close()
        self._context.process_trees.remove(self.tree)
        self._is_finished = True
        self._starter.read_task_result(self._result)
        if self.tree.sessions:
            ended["cpu_time"] = self.tree.cpu_time
            ended["peak_memory"] = self._starter.peak_memory
        ended["time"] = time.time()
        if ended["failure"]:
            ended["failure"]["message"] += self.stdio.advice_on_stdin()
        if self._output and self._output.staging.exists:
            self._save_output(self._output)
        else:
            self._collect_and_report()

    def _collect_and_report(self) -> None:
        if self._collection:
            self._collection.begin(self.tree, partial(self._on_ended, self, self._result.ended))
        else:
            self._on_ended(self, self._result.ended)

    def _began_record(self, attempt_id: str, output: TaskOutput | None) -> Began:
        began: Began = {"type": "began", "id": attempt_id, "stamp": self.tree.stamp, "scratch": None}
        if output:
            began["scratch"] = output.staging.scratch
            began["partial"] = output.staging.partial
        return began

    # Stopping and signalling.

    def on_message(self, message: ToRunner) -> None:
        if message["type"] == "stop":
            self.stop()
        elif message["type"] == "signal":
            self._signal(message["number"], message.get("target", "all"))
        elif message["type"] == "pass":
            self._pass_barrier(message["step"])
        elif message["type"] == "watch_log":
            self.log.watch(message["size"])

    def stop(self) -> None:
        """Ends the attempt because the server has asked for that."""
        if not self.is_ending or self._writers:
            self._result.stop()
            self._end_now()
        elif self._collection:
            self._collection.set_deadline()

    def abort(self, kind: FailureKind, message: str) -> None:
        """Ends the attempt with that failure."""
        if not self.is_ending or self._writers:
            self._result.fail(kind, message, None if kind == "lost" else self._step)
            self._end_now()
        elif self._collection and kind == "lost":
            self._collection.abandon(message)

    def finish_if_gone(self) -> None:
        """For an attempt that is ending, whenever one of its processes may have exited."""
        if self._is_finished:
            return
        if self._context.process_trees.is_gone(self.tree):
            self._finish()
        elif self._result.ended["warned_at"]:  # New orphans have not had their SIGTERM yet.
            self._context.process_trees.terminate(self.tree)

    def _end_now(self) -> None:
        self._mark_ending()
        self._terminate()
        self.finish_if_gone()

    def _terminate(self) -> None:
        self._writers = None
        self._result.ended["warned_at"] = time.time()
        if self._launch.get("tty"):  # An interactive shell ignores SIGTERM.
            self._context.process_trees.send(self.tree, signal.SIGHUP)
        self._context.process_trees.terminate(self.tree)
        self._timers.set(_NEXT, self.grace, self._kill)

    def _kill(self) -> None:
        self._context.process_trees.send(self.tree, signal.SIGKILL)
        self._timers.set(_NEXT, _KILL_AGAIN_DELAY, self._kill)
        self.finish_if_gone()

    def _signal(self, number: int, target: str) -> None:
        if target == "execs":
            self.execs.signal(number)
        elif target == "command":
            for leader, step in self._running_steps.items():
                if not self._starter.is_preparation(step):
                    with suppress(ProcessLookupError, PermissionError):
                        os.kill(leader, number)
        else:
            self._context.process_trees.send(self.tree, number)

    def kill_and_clean_up(self) -> bool:
        """For an attempt that has met a bug, and whose state cannot be trusted. Call it until it returns True."""
        if not self._is_tearing_down:  # From then on its only process is the cleaner.
            self._context.process_trees.send(self.tree, signal.SIGKILL)
        if not self._context.process_trees.is_gone(self.tree):
            return False
        try:
            is_clean = self._starter.clean_up()
        except Shortage:
            return False
        self._is_tearing_down = True
        return is_clean

    # Limits on time and memory.

    def _limit_attempt(self, timeout: float) -> None:
        message = f"timed out after {units.duration(timeout)}"
        self._timers.set("timeout", timeout, partial(self.abort, "timeout", message))
        if warning := self._launch.get("warning"):
            lead_time = warning["time"] or 0
            if not 0 < lead_time < timeout:  # The server may have imposed a shorter timeout than the job asked for.
                lead_time = min(_DEFAULT_WARNING_TIME, timeout / 2)
            self._timers.set("warning", timeout - lead_time, partial(self._warn_of_timeout, warning))

    def _warn_of_timeout(self, warning: TimeoutWarning) -> None:
        if not self.is_ending:
            self._signal(warning["signal"], warning["target"])

    def _limit_step(self, step: Step, leader: int) -> None:
        stall_timeout = self._launch["stall_timeout"]
        if stall_timeout and STALL not in self._timers and not self._starter.is_preparation(step):
            self._watch_for_stall(stall_timeout, partial(self.abort, "stalled"))
        if step["timeout"]:
            self._timers.set(leader, step["timeout"], partial(self._on_step_timeout, leader, step["timeout"]))

    def _on_step_timeout(self, leader: int, timeout: float) -> None:
        if self.is_ending:
            return
        self._result.fail("timeout", f"a step timed out after {units.duration(timeout)}", self._running_steps[leader])
        send = partial(self._context.process_trees.send_to_step, self.tree, leader)
        send(signal.SIGCONT, signal.SIGTERM)
        # This timer must outlast the leader, whose children may ignore SIGTERM. So it has a name of its own.
        self._timers.set(f"kill {leader}", self.grace, partial(send, signal.SIGKILL))

    def _watch_for_stall(self, limit: float, on_stall: Callable[[str], None]) -> None:
        """The timer is set anew only when it fires, so a task that prints a lot costs no more for it."""

        def check() -> None:
            self.stdio.pipe.drain()
            if (left := self.stdio.pipe.silent_since + limit - time.monotonic()) > 0:
                self._timers.set(STALL, left, check)
            else:
                on_stall(f"stalled: it printed nothing for {units.duration(limit)}")

        self._timers.set(STALL, limit, check)

    def _on_excess_memory(self) -> None:
        message = f"passed its memory limit of {units.size(self._launch['memory'])}"
        self._result.fail("memory_limit", message, self._step)
        self._context.process_trees.send(self.tree, signal.SIGKILL)

    # Attempts of several steps.

    def _report_progress(self, next_step: Step) -> None:
        """Tells the server if the images have been pulled, or the setup is over, now that `next_step` has started."""
        now = time.time()
        pull = self._context.journal.entries[self.id].pull
        if pull and not pull["end"]:
            self._report(Pull(type="pull", id=self.id, time=pull["time"], end=now))
        if self._step["setup"] and not next_step["setup"]:
            self._report(SetUp(type="set_up", id=self.id, time=now))

    def _wait_at_barrier(self, step: Step) -> None:
        self._timers.cancel(STALL)  # A task that waits for its gang prints nothing, and has not stalled.
        self._report(AtBarrier(type="at_barrier", id=self.id, step=self._next_position), within=0)
        if timeout := step["timeout"]:
            message = f"timed out after {units.duration(timeout)} at a barrier"
            self._timers.set(_NEXT, timeout, partial(self.abort, "timeout", message))

    def _pass_barrier(self, position: int) -> None:
        is_waiting_there = position == self._next_position and self._starter.steps[position]["barrier"] is not None
        if is_waiting_there and not self.is_ending:
            self._timers.cancel(_NEXT)
            self._next_position += 1
            self.proceed()

    def _report(self, report: Pull | SetUp | Probed | AtBarrier, within: float = REPORT_DELAY) -> None:
        link = self._context.link
        if started := link.take_back_start(self.id):  # It must come before this report, so it cannot join the result.
            link.send(started, within)
        link.send_line(self._context.journal.note(report), within)

    # Attempts with an output.

    def _wait_for_writers(self, writers: Writers) -> None:
        """Polls the processes that the last step left running, for as long as one may be writing the output."""
        others = self._background_sessions.union(self.execs.leaders)
        members = self._context.process_trees.members(self.tree)
        if writers.are_awaited([process for process in members if process.session not in others], self.tree.sessions):
            self._timers.set(_NEXT, _WRITERS_INTERVAL, partial(self._wait_for_writers, writers))
            return
        grace = units.duration(self.grace)
        if writers.unfinished:
            problem = f"it left {writers.unfinished} running for {grace}, so its output may be unfinished"
            advice = "End the script with `wait`, or with `kill $(jobs -p)` if that is only a helper"
            self._result.fail("output", f"{problem}. {advice}", code=0)
        elif writers.helper:
            self.log.add_notice(f"ending {writers.helper}, which is idle {grace} after the script has exited")
        self._end_now()

    def _save_output(self, output: TaskOutput) -> None:
        output.settle(self._collect_and_report, may_reuse_directory=not self._collection)
        # The slot's next task need not wait for the disk, unless its files could pass for this one's artifacts.
        if not self._collection:
            self.holds_slot = False
            self._context.slots.vacate(self.slot)
