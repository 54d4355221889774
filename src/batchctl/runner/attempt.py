"""The life of one attempt: its steps in order, its limits, and the end of all its processes."""

import os
import signal
import time
from collections.abc import Callable
from functools import partial

from batchctl import units
from batchctl.runner import proc, protocol, staging
from batchctl.runner.backlog import Work
from batchctl.runner.host import Host
from batchctl.runner.logwriter import LogWriter
from batchctl.runner.output import OutputPipe
from batchctl.runner.protocol import Ended, FailureKind, Pull, SetUp, Step
from batchctl.runner.reactor import Callback, Timer
from batchctl.runner.spawn import CannotStart, Shortage
from batchctl.runner.starter import Starter
from batchctl.runner.verdict import Verdict

DESCRIPTORS_PER_ATTEMPT = 3  # both ends of its pipe, and its log
SHORTAGE_DELAY = 0.2
# Lets what the last step left behind finish by itself, such as the `tee` of `> >(tee file)`.
_SETTLE_DELAY = 0.1
_KILL_AGAIN_DELAY = 0.1
_NEXT_MOVE, _TIMEOUT = "next move", "timeout"


class Attempt:
    def __init__(self, host: Host, work: Work, on_ended: Callable[["Attempt", Ended], None]) -> None:
        """Takes what the attempt needs. Raises OSError, with nothing taken, if that cannot be had now."""
        launch, log_limits, assignment = work
        self.id, self.slot = assignment["id"], assignment["slot"]
        self.is_ending = False  # No further step will start.
        self._host = host
        self._on_ended = on_ended
        self._launch = launch
        self._verdict = Verdict(self.id)
        self._next_step = 0
        self._steps_by_leader: dict[int, Step] = {}
        self._timers: dict[int | str, Timer] = {}  # a step's by its leader
        self._staging = None
        if launch["output_dir"]:
            name = f"{host.name}-{self.id}"
            self._staging = staging.Staging(launch["output_dir"], assignment["output"], name, launch["umask"])
            assignment["identity"]["BATCH_OUTPUT"] = self._staging.path
        self.output = OutputPipe(host.reactor, LogWriter(assignment["log"], **log_limits), self._on_log_grew)
        self.family = host.families.found(protocol.marker(host.name, self.id))
        assignment["identity"][protocol.MARKER] = self.family.marker
        self._starter = Starter(host, launch, assignment, self.family, self.output.write_end, self._on_excess_memory)
        self._step = self._starter.steps[0]  # the latest that started
        scratch = self._staging.scratch if self._staging else None
        try:
            host.journal.announce({"type": "began", "id": self.id, "stamp": self.family.stamp, "scratch": scratch})
        except OSError:
            self.output.close()
            host.families.dissolve(self.family)
            raise

    def proceed(self) -> None:
        """Starts steps until one is in the foreground, or none is left."""
        steps = self._starter.steps
        while self._next_step < len(steps):
            step, is_running = steps[self._next_step], False
            if self._verdict.is_good or step["always_run"]:
                try:
                    self._start(step)
                    is_running = True
                except Shortage:
                    self._after(SHORTAGE_DELAY, self.proceed)
                    return
                except CannotStart as error:
                    self._verdict.fail("could_not_start", str(error), step, error.exit_code)
            self._next_step += 1
            if is_running and not step["background"]:
                return
        self._end()

    def on_leader_exit(self, pid: int, status: int) -> None:
        step = self._steps_by_leader.pop(pid, None)
        if step is None:  # It only cleaned up.
            return
        if timer := self._timers.pop(pid, None):
            timer.cancel()
        setback = self._starter.on_exit(pid, status, self.is_ending)
        if not (step["background"] and self.is_ending):
            if setback:
                self._verdict.fail(setback.kind, str(setback), None if self._starter.is_preparation(step) else step)
            self._verdict.on_exit(step, os.waitstatus_to_exitcode(status))
        if not step["background"] and not self.is_ending:
            self.proceed()

    def stop(self) -> None:
        if not self.is_ending:
            self._verdict.stop()
            self._end_now()

    def abort(self, kind: FailureKind, message: str) -> None:
        if not self.is_ending:
            self._verdict.fail(kind, message, None if kind == "lost" else self._step)
            self._end_now()

    def check(self) -> None:
        """Looks again at an attempt that is ending, since one of the runner's children has gone."""
        if self._host.families.is_gone(self.family):
            self._finish()
        elif self._verdict.result["warned_at"]:
            self._host.families.warn(self.family)

    def _start(self, step: Step) -> None:
        host, is_first = self._host, not self.family.sessions
        if self._staging and is_first:
            self._staging.prepare()
        pid = self._starter.start(self._next_step)
        self._steps_by_leader[pid] = step
        host.journal.note({"type": "spawned", "id": self.id, "pid": pid, "time": time.time(), "tick": proc.tick_now()})
        if is_first:
            self._on_started()
        if step is not self._step and self._verdict.is_good:
            self._on_next_step(step)
        self._step = step
        if step["timeout"]:
            self._after(step["timeout"], partial(self._on_step_timeout, pid, step["timeout"]), pid)

    def _on_next_step(self, step: Step) -> None:
        now, pull = time.time(), self._host.journal.entries[self.id].pull
        if pull and not pull["end"]:
            self._report(Pull(type="pull", id=self.id, time=pull["time"], end=now))
        if self._step["setup"] and not step["setup"]:
            self._report(SetUp(type="set_up", id=self.id, time=now))

    def _report(self, news: Pull | SetUp) -> None:
        self._host.journal.note(news)
        self._host.link.tell(news, can_wait=True)

    def _on_started(self) -> None:
        host, timeout = self._host, self._launch["timeout"]
        if started := host.journal.entries[self.id].started:
            host.link.tell(started, can_wait=True)
            if self._starter.pulls_images:
                self._report(Pull(type="pull", id=self.id, time=started["time"], end=None))
        if timeout:
            self._after(timeout, lambda: self.abort("timeout", f"timed out after {units.duration(timeout)}"), _TIMEOUT)

    def _on_step_timeout(self, leader: int, timeout: float) -> None:
        if self.is_ending:
            return
        message, families = f"a step timed out after {units.duration(timeout)}", self._host.families
        self._verdict.fail("timeout", message, self._steps_by_leader[leader])
        families.send_to_step(self.family, leader, signal.SIGTERM, signal.SIGCONT)
        # Under a key of its own, so that it outlasts the leader: its children may ignore SIGTERM.
        self._after(self._launch["grace"], partial(families.send_to_step, self.family, leader, signal.SIGKILL), -leader)

    def _on_excess_memory(self) -> None:
        message = f"passed its memory limit of {units.size(self._launch['memory'])}"
        self._verdict.fail("memory_limit", message, self._step)
        self._host.families.send(self.family, signal.SIGKILL)

    def _on_log_grew(self) -> None:
        self._host.link.tell({"type": "log_grew", "id": self.id})

    def _end(self) -> None:
        self.is_ending = True
        if self._host.families.is_gone(self.family):
            self._finish()
        else:
            self._after(_SETTLE_DELAY, self._warn)

    def _end_now(self) -> None:
        self.is_ending = True
        self._warn()
        self.check()

    def _warn(self) -> None:
        self._verdict.result["warned_at"] = time.time()
        self._host.families.warn(self.family)
        self._after(self._launch["grace"], self._kill)

    def _kill(self) -> None:
        self._host.families.send(self.family, signal.SIGKILL)
        self._after(_KILL_AGAIN_DELAY, self._kill)
        self.check()

    def _finish(self) -> None:
        for timer in self._timers.values():
            timer.cancel()
        try:
            if not self._starter.clean_up():
                return
        except Shortage:
            self._after(SHORTAGE_DELAY, self.check)
            return
        self.output.close()
        self._host.families.dissolve(self.family)
        if self._staging:
            self._settle_output(self._staging)
        result = self._verdict.result
        if self.family.sessions:
            result["cpu_time"], result["peak_memory"] = self.family.cpu_time, self._starter.peak_memory
        result["time"] = time.time()
        self._on_ended(self, result)

    def _settle_output(self, output: staging.Staging) -> None:
        if self._verdict.is_good:
            try:
                output.publish()
                return
            except OSError as error:
                self._verdict.fail("output", f"cannot move its output into place: {error.strerror}", code=0)
        staging.discard(output.scratch)

    def _after(self, delay: float, callback: Callback, key: int | str = _NEXT_MOVE) -> None:
        if key in self._timers:
            self._timers[key].cancel()
        self._timers[key] = self._host.reactor.after(delay, callback)
