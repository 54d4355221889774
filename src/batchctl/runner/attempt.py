"""The life of one attempt: its steps in order, its limits, and the end of all its processes."""

import os
import re
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from batchctl import units
from batchctl.runner import protocol
from batchctl.runner.artifacts.collection import Collection
from batchctl.runner.context import Context
from batchctl.runner.errors import SHORTAGE_DELAY, CannotStart, NotRunning, Shortage
from batchctl.runner.event_loop import Callback, Timer
from batchctl.runner.execs import Exec
from batchctl.runner.ipc.channels import REPORT_DELAY
from batchctl.runner.journal import Began
from batchctl.runner.launch_options import FileNames
from batchctl.runner.logwriter import OutputPipe, WatchedLog
from batchctl.runner.output_files import OutputFiles
from batchctl.runner.outputs import staging
from batchctl.runner.outputs.writers import Writers
from batchctl.runner.processes import proc
from batchctl.runner.processes.spawn import Stdio
from batchctl.runner.protocol import AtBarrier, Ended, FailureKind, Probed, Pull, SetUp, Step
from batchctl.runner.results import ResultBuilder
from batchctl.runner.slots import Work
from batchctl.runner.steps import StepStarter
from batchctl.runner.streams.console import Console

# Lets what the last step left behind finish by itself, such as the `tee` of `> >(tee file)`.
_LEFTOVER_DELAY = 0.1
# In a slot whose last task ended within this time, output is read only at the end or after this long. Too high stalls a
# task that fills its pipe.
_SHORT_TASK = 0.004
_WRITERS_INTERVAL = 0.25
_KILL_AGAIN_DELAY = 0.1
_UNREAD_STDIN = ". If it reads stdin, pass that on with `batchctl run --stdin`"
# A failed read leaves no trace in the kernel, so it is recognised by what programs print about it.
_READ_ERROR = rb"(?i)bad file descriptor|EBADF|stdin|standard input|error reading|read error"
# What happens to the output after each kind of failure. After any other, the task has failed by itself.
_KEPT_AFTER: dict[FailureKind, staging.Action] = {
    "output": "keep",
    "result": "keep_partial",
    "lost": "keep_partial",
    "timeout": "keep_partial",
    "stalled": "keep_partial",
    "memory_limit": "keep_partial",
    "container_gone": "keep_partial",
}
_NEXT_ACTION, _TIMEOUT, STALL, _WARNING = "next action", "timeout", "stall", "warning"
_WARNING_TIME = 60.0


class Attempt:
    def __init__(
        self, host: Context, work: Work, on_ended: Callable[["Attempt", Ended], None], channel: int | None = None
    ) -> None:
        """Raises OSError, and holds nothing, if there is no descriptor or journal space for the attempt now.

        Its steps get `channel` as a further descriptor.
        """
        launch, _, assignment = work
        self.id, self.slot = assignment["id"], assignment["slot"]
        self.is_ending = False  # No further step will start.
        self.holds_slot = True
        self._host = host
        self._on_ended = on_ended
        self._launch = launch
        self._outcome = ResultBuilder(self.id)
        self._collection: Collection | None = None
        if launch["artifacts"]:
            self._collection = Collection(host.reactor, host.process_trees, host.siblings, work, self._outcome)
        self._next_step = 0
        self._steps_by_leader: dict[int, Step] = {}
        self._execs: dict[int, Exec] = {}  # by leader
        self._timers: dict[int | str, Timer] = {}  # A step's timeout has its leader's pid as its key.
        self._staging = host.publishers.staging_for(launch, assignment)
        self._identity = assignment["identity"]
        self._writers: Writers | None = None  # while it waits for what its steps left running
        self._background: set[int] = set()  # the sessions of its background steps
        self._is_finished = False  # Its processes are gone.
        self.log = WatchedLog(work, host.journal, host.link)
        is_short = host.backlog.latest_duration(self.slot) < _SHORT_TASK
        self.output = OutputPipe(host.reactor, self.log, watch_after=_SHORT_TASK if is_short else 0)
        self.tree = host.process_trees.create(protocol.marker(host.name, self.id))
        assignment["identity"][protocol.MARKER] = self.tree.marker
        self.starter = StepStarter(host, launch, assignment, self.tree, self.output.write_end, channel)
        self._step = self.starter.steps[0]  # the latest that started
        self.console: Console | None = None
        self._files: OutputFiles | None = None
        try:
            if files := launch.get("files"):
                self._files = OutputFiles(host.reactor, self.output, files)
                self.starter.stdio = self.starter.stdio._replace(stderr=self._files.stderr)
            if launch.get("stdin") or launch.get("tty"):
                send, give_up = partial(host.process_trees.send, self.tree), partial(self.abort, "disconnected")
                self.console = Console(host, launch["tty"], self.output, send, self.proceed, give_up)
            host.journal.announce(self._began(self.id, self._staging))
        except OSError:
            self.close_output()
            host.process_trees.remove(self.tree)
            raise

    def proceed(self) -> None:
        """Starts steps until one is in the foreground, or none is left."""
        if self.console and not self.console.has_had_caller:
            return
        steps = self.starter.steps
        while self._next_step < len(steps):
            step, is_running = steps[self._next_step], False
            if step["barrier"] is not None and self._outcome.is_good:
                self._wait_at_barrier(step)
                return
            if self._outcome.is_good or step["always_run"]:
                try:
                    self._start(step)
                    is_running = True
                except Shortage:
                    self._after(SHORTAGE_DELAY, self.proceed)
                    return
                except CannotStart as error:
                    self._outcome.fail("could_not_start", str(error), step, error.exit_code)
            self._next_step += 1
            if is_running and not step["background"]:
                return
        self._end()

    def pass_barrier(self, step: int) -> None:
        if step == self._next_step and self.starter.steps[step]["barrier"] is not None and not self.is_ending:
            self._cancel_timer(_NEXT_ACTION)
            self._next_step += 1
            self.proceed()

    def exec(
        self,
        command: list[str],
        env: dict[str, str],
        stdio: Stdio,
        on_exit: Callable[[int], None],
        workdir: str = "",
        files: FileNames | None = None,
    ) -> Exec:
        """Starts a program beside the steps, with `env` added to their variables. Raises CannotStart or Shortage."""
        if self.is_ending or not self.tree.sessions:
            raise NotRunning("is ending" if self.is_ending else "has not started yet")
        pid = self.starter.exec(command, env, stdio, workdir, files)
        self._execs[pid] = Exec(self._host, self.tree, pid, self._launch["grace"], on_exit)
        return self._execs[pid]

    def signal(self, number: int, target: str) -> None:
        if target == "execs":
            for process in self._execs.values():
                process.signal(number)
        elif target == "command":
            for leader, step in self._steps_by_leader.items():
                if not self.starter.is_preparation(step):
                    with suppress(ProcessLookupError, PermissionError):
                        os.kill(leader, number)
        else:
            self._host.process_trees.send(self.tree, number)

    def on_leader_exit(self, pid: int, status: int) -> None:
        if pid in self._execs:
            self._execs.pop(pid).on_exit(status)
        step = self._steps_by_leader.pop(pid, None)
        if step is None:  # The process was an exec or a sandbox's cleanup.
            return
        self._cancel_timer(pid)
        failure = self.starter.on_exit(pid, status, self.is_ending)
        if not (step["background"] and self.is_ending):
            if failure:
                self._outcome.fail(failure.kind, str(failure), None if self.starter.is_preparation(step) else step)
            self._outcome.on_exit(step, os.waitstatus_to_exitcode(status))
        if not step["background"] and not self.is_ending:
            self.proceed()

    def stop(self) -> None:
        if not self.is_ending or self._writers:
            self._outcome.stop()
            self._end_now()
        elif self._collection:
            self._collection.set_deadline()

    def abort(self, kind: FailureKind, message: str) -> None:
        if not self.is_ending or self._writers:
            self._outcome.fail(kind, message, None if kind == "lost" else self._step)
            self._end_now()
        elif self._collection and kind == "lost":
            self._collection.abandon(message)

    def check(self) -> None:
        """Finishes an attempt that is ending, if its processes are gone."""
        if self._is_finished:
            return
        if self._host.process_trees.is_gone(self.tree):
            self._finish()
        elif self._outcome.result["warned_at"]:
            self._host.process_trees.terminate(self.tree)

    def close_output(self) -> None:
        if console := self.console:
            self.console = None
            console.close()
        (self._files or self.output).close()

    def _began(self, attempt_id: str, output: staging.Staging | None) -> Began:
        began: Began = {"type": "began", "id": attempt_id, "stamp": self.tree.stamp, "scratch": None}
        if output:
            began["scratch"], began["partial"] = output.scratch, output.partial
        return began

    def _wait_at_barrier(self, step: Step) -> None:
        self._cancel_timer(STALL)  # The others are the slow ones.
        self._report(AtBarrier(type="at_barrier", id=self.id, step=self._next_step), within=0)
        if timeout := step["timeout"]:
            message = f"timed out after {units.duration(timeout)} at a barrier"
            self._after(timeout, partial(self.abort, "timeout", message))

    def _start(self, step: Step) -> None:
        host, is_first = self._host, not self.tree.sessions
        if self._staging and is_first:
            self._identity["BATCH_OUTPUT"] = self._staging.prepare()
        stdio = self.console.stdio_of(step) if self.console else None
        if self._files:
            if is_first:
                self._files.open(self.starter.variables_of(step)[0], self._launch)
            if stdio and not self._launch["tty"]:
                stdio = stdio._replace(stderr=self._files.stderr)
        pid = self.starter.start(self._next_step, self._on_excess_memory, stdio)
        self._steps_by_leader[pid] = step
        if step["background"]:
            self._background.add(pid)
        host.journal.note({"type": "spawned", "id": self.id, "pid": pid, "time": time.time(), "tick": proc.tick_now()})
        if is_first:
            self._on_started()
        if step is not self._step and self._outcome.is_good:
            self._on_next_step(step)
        self._step = step
        if (limit := self._launch["stall_timeout"]) and not (
            STALL in self._timers or self.starter.is_preparation(step)
        ):
            self._expect_output(limit, partial(self.abort, "stalled"))
        if step["timeout"]:
            self._after(step["timeout"], partial(self._on_step_timeout, pid, step["timeout"]), pid)

    def _on_next_step(self, step: Step) -> None:
        now, pull = time.time(), self._host.journal.entries[self.id].pull
        if pull and not pull["end"]:
            self._report(Pull(type="pull", id=self.id, time=pull["time"], end=now))
        if self._step["setup"] and not step["setup"]:
            self._report(SetUp(type="set_up", id=self.id, time=now))

    def _report(self, report: Pull | SetUp | Probed | AtBarrier, within: float = REPORT_DELAY) -> None:
        self._host.link.send_line(self._host.journal.note(report), within)

    def _on_started(self) -> None:
        host, timeout = self._host, self._launch["timeout"]
        if started := host.journal.entries[self.id].started:
            host.report_start(started, self.slot)
            if self.starter.pulls_images:
                self._report(Pull(type="pull", id=self.id, time=started["time"], end=None))
        if timeout:
            self._after(timeout, lambda: self.abort("timeout", f"timed out after {units.duration(timeout)}"), _TIMEOUT)
        if timeout and (warning := self._launch.get("warning")):
            # A timeout that the server imposes may be shorter than the time that was asked for.
            lead = warning["time"] if 0 < (warning["time"] or 0) < timeout else None
            send = partial(self._warn, warning["signal"], warning["target"])
            self._after(timeout - (lead or min(_WARNING_TIME, timeout / 2)), send, _WARNING)

    def _warn(self, number: int, target: str) -> None:
        if not self.is_ending:
            self.signal(number, target)

    def _expect_output(self, limit: float, on_stall: Callable[[str], None]) -> None:
        """The timer is set anew only when it fires, so a task that prints a lot costs no more for it."""

        def check() -> None:
            self.output.drain()
            if (left := self.output.silent_since + limit - time.monotonic()) > 0:
                self._after(left, check, STALL)
            else:
                on_stall(f"stalled: it printed nothing for {units.duration(limit)}")

        self._after(limit, check, STALL)

    def _on_step_timeout(self, leader: int, timeout: float) -> None:
        if self.is_ending:
            return
        message, process_trees = f"a step timed out after {units.duration(timeout)}", self._host.process_trees
        self._outcome.fail("timeout", message, self._steps_by_leader[leader])
        process_trees.send_to_step(self.tree, leader, signal.SIGCONT, signal.SIGTERM)
        # Under a key of its own, so that it outlasts the leader: its children may ignore SIGTERM.
        self._after(
            self._launch["grace"], partial(process_trees.send_to_step, self.tree, leader, signal.SIGKILL), -leader
        )

    def _on_excess_memory(self) -> None:
        message = f"passed its memory limit of {units.size(self._launch['memory'])}"
        self._outcome.fail("memory_limit", message, self._step)
        self._host.process_trees.send(self.tree, signal.SIGKILL)

    def _stop_taking_steps(self) -> None:
        self.is_ending = True
        for process in self._execs.values():
            process.on_task_ending()

    def _end(self) -> None:
        self._stop_taking_steps()
        if self._host.process_trees.is_gone(self.tree):
            self._finish()
        elif self._staging and self._outcome.is_good:
            self._writers = Writers(self._staging.scratch, self._launch["grace"])
            self._after(_LEFTOVER_DELAY, partial(self._wait_for, self._writers))
        else:
            self._after(_LEFTOVER_DELAY, self._terminate)

    def _wait_for(self, writers: Writers) -> None:
        others = self._background | self._execs.keys()
        processes = [p for p in self._host.process_trees.members(self.tree) if p.session not in others]
        if writers.are_awaited(processes, self.tree.sessions):
            self._after(_WRITERS_INTERVAL, partial(self._wait_for, writers))
            return
        grace = units.duration(self._launch["grace"])
        if writers.unfinished:
            problem = f"it left {writers.unfinished} running for {grace}, so its output may be unfinished"
            advice = "End the script with `wait`, or with `kill $(jobs -p)` if that is only a helper"
            self._outcome.fail("output", f"{problem}. {advice}", code=0)
        elif writers.helper:
            self.log.add_notice(f"ending {writers.helper}, which is idle {grace} after the script has exited")
        self._end_now()

    def _end_now(self) -> None:
        self._stop_taking_steps()
        self._terminate()
        self.check()

    def _terminate(self) -> None:
        self._writers = None
        self._outcome.result["warned_at"] = time.time()
        if self._launch.get("tty"):  # An interactive shell ignores SIGTERM.
            self._host.process_trees.send(self.tree, signal.SIGHUP)
        self._host.process_trees.terminate(self.tree)
        self._after(self._launch["grace"], self._kill)

    def _kill(self) -> None:
        self._host.process_trees.send(self.tree, signal.SIGKILL)
        self._after(_KILL_AGAIN_DELAY, self._kill)
        self.check()

    def _finish(self) -> None:
        self._writers = None
        for timer in self._timers.values():
            timer.cancel()
        try:
            if not self.starter.clean_up():
                return
        except Shortage:
            self._after(SHORTAGE_DELAY, self.check)
            return
        if self._files:
            self._files.add_stop_message(self._outcome.result)
        self.close_output()
        self._host.process_trees.remove(self.tree)
        self._is_finished = True
        self.starter.take_result(self._outcome)
        result = self._outcome.result
        if self.tree.sessions:
            result["cpu_time"], result["peak_memory"] = self.tree.cpu_time, self.starter.peak_memory
        result["time"] = time.time()
        if (
            (failure := result["failure"])
            and self._launch.get("unreadable_stdin")
            and re.search(_READ_ERROR, self.output.tail)
        ):
            failure["message"] += _UNREAD_STDIN
        if not (self._staging and self._staging.exists):
            self._collect()
            return
        self._settle_output(self._staging, self._outcome, self.log, self._collect)
        # The slot's next task need not wait for the disk, unless its files could pass for this one's artifacts.
        if not self._collection:
            self.holds_slot = False
            self._host.backlog.vacate(self.slot)

    def _settle_output(
        self,
        output: staging.Staging,
        outcome: ResultBuilder,
        log: WatchedLog,
        then: Callback,
        writers: Iterable[int] = (),
    ) -> None:
        """Publishes the output after a success, deletes it if the task has failed by itself, and otherwise keeps it."""
        failure = outcome.result["failure"]
        action: staging.Action = "publish" if outcome.is_good else "keep_partial"
        if failure:
            action = _KEPT_AFTER.get(failure["kind"], "discard")

        def on_answer(message: str) -> None:
            if message and action == "publish":
                outcome.fail("output", message, code=0)
            elif message and failure and failure["kind"] not in ("timeout", "stalled", "memory_limit", "result"):
                failure["message"] += f". {message}"
            elif message:  # A stop has no message, and tasks that passed one limit are grouped by theirs.
                log.add_notice(f"the task did not finish. {message}")
            then()

        # Only prefetched tasks are short enough to gain by a reused scratch directory.
        host, slot = self._host, self.id if self._launch["worker"] else self.slot
        next_id = next(iter(host.backlog.behind(slot)), "")
        is_reused = outcome.is_good and not self._collection and next_id.partition(".")[0] == output.job_id
        request = output.request(action, writers, is_reused)
        within = host.backlog.report_delay(slot) if is_reused else 0
        host.publishers.send(output, request, lambda answer: host.reactor.call(partial(on_answer, answer)), within)

    def _collect(self) -> None:
        result = self._outcome.result
        if self._collection:
            self._collection.begin(self.tree, partial(self._on_ended, self, result))
        else:
            self._on_ended(self, result)

    def _cancel_timer(self, key: int | str) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()

    def _after(self, delay: float, callback: Callback, key: int | str = _NEXT_ACTION) -> None:
        self._cancel_timer(key)
        self._timers[key] = self._host.reactor.after(delay, callback)
