"""The life of one attempt: its steps in order, its limits, and the end of all its processes."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from batchctl import units
from batchctl.runner import proc, protocol, staging
from batchctl.runner.artifacts import Collection
from batchctl.runner.backlog import Work
from batchctl.runner.cgroup import Subtree
from batchctl.runner.family import Families
from batchctl.runner.journal import Journal
from batchctl.runner.link import ServerLink
from batchctl.runner.logwriter import LogWriter
from batchctl.runner.memory import MemoryGuard
from batchctl.runner.output import OutputPipe
from batchctl.runner.protocol import AtBarrier, Ended, FailureKind, SetUp, Step
from batchctl.runner.reactor import Callback, Reactor, Timer
from batchctl.runner.spawn import CannotStart, Shortage, Spawner
from batchctl.runner.verdict import Verdict

DESCRIPTORS_PER_ATTEMPT = 3  # both ends of its pipe, and its log
SHORTAGE_DELAY = 0.2
# Lets what the last step left behind finish by itself, such as the `tee` of `> >(tee file)`.
_SETTLE_DELAY = 0.1
_KILL_AGAIN_DELAY = 0.1
_NEXT_MOVE, _TIMEOUT = "next move", "timeout"


@dataclass(frozen=True, slots=True)
class Host:
    """What attempts share."""

    name: str
    scripts: str
    reactor: Reactor
    journal: Journal
    families: Families
    spawner: Spawner
    subtree: Subtree | None
    link: ServerLink
    on_ended: Callable[["Attempt", Ended], None]


class Attempt:
    def __init__(self, host: Host, work: Work) -> None:
        """Takes what the attempt needs. Raises OSError, with nothing taken, if that cannot be had now."""
        launch, log_limits, assignment = work
        self.id, self.slot = assignment["id"], assignment["slot"]
        self.is_ending = False  # No further step will start.
        self._host = host
        self._launch = launch
        self._env, self._identity = assignment["env"], assignment["identity"]
        self._verdict = Verdict(self.id)
        self._collection = Collection(host.reactor, host.families, work, self._verdict) if launch["artifacts"] else None
        self._next_step = 0
        self._step: Step = launch["steps"][0]  # the latest that started
        self._steps_by_leader: dict[int, Step] = {}
        self._timers: dict[int | str, Timer] = {}  # a step's by its leader
        self._memory: MemoryGuard | None = None
        self._staging = self._hosts_file = None
        if launch["output_dir"]:
            name = f"{host.name}-{self.id}"
            self._staging = staging.Staging(launch["output_dir"], assignment["output"], name, launch["umask"])
            self._identity["BATCH_OUTPUT"] = self._staging.path
        if assignment["hosts"]:
            self._identity["BATCH_HOSTS_FILE"] = self._hosts_file = f"{host.scripts}/{self.id}.hosts"
            with open(self._hosts_file, "w") as file:
                file.writelines(f"{address}\n" for address in assignment["hosts"])
        self.output = OutputPipe(host.reactor, LogWriter(assignment["log"], **log_limits), self._on_log_grew)
        self.family = host.families.found(protocol.marker(host.name, self.id))
        self._identity[protocol.MARKER] = self.family.marker
        scratch = self._staging.scratch if self._staging else None
        try:
            host.journal.announce({"type": "began", "id": self.id, "stamp": self.family.stamp, "scratch": scratch})
        except OSError:
            self.output.close()
            host.families.dissolve(self.family)
            raise

    def proceed(self) -> None:
        """Starts steps until one is in the foreground, or none is left."""
        steps = self._launch["steps"]
        while self._next_step < len(steps):
            step, is_running = steps[self._next_step], False
            if step["barrier"] is not None and self._verdict.is_good:
                self._wait_at_barrier(step)
                return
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

    def pass_barrier(self, step: int) -> None:
        if step == self._next_step and self._launch["steps"][step]["barrier"] is not None and not self.is_ending:
            if timer := self._timers.pop(_NEXT_MOVE, None):
                timer.cancel()
            self._next_step += 1
            self.proceed()

    def on_leader_exit(self, pid: int, status: int) -> None:
        step = self._steps_by_leader.pop(pid)
        if timer := self._timers.pop(pid, None):
            timer.cancel()
        if self._memory:
            self._memory.check()
        if not (step["background"] and self.is_ending):
            self._verdict.on_exit(step, os.waitstatus_to_exitcode(status))
        if not step["background"] and not self.is_ending:
            self.proceed()

    def stop(self) -> None:
        if not self.is_ending:
            self._verdict.stop()
            self._end_now()
        elif self._collection:
            self._collection.hurry()

    def abort(self, kind: FailureKind, message: str) -> None:
        if not self.is_ending:
            self._verdict.fail(kind, message, None if kind == "lost" else self._step)
            self._end_now()
        elif self._collection and kind == "lost":
            self._collection.abandon(message)

    def check(self) -> None:
        """Looks again at an attempt that is ending, since one of the runner's children has gone."""
        if self._collection and self._collection.has_begun:
            return
        if self._host.families.is_gone(self.family):
            self._finish()
        elif self._verdict.result["warned_at"]:
            self._host.families.warn(self.family)

    def _wait_at_barrier(self, step: Step) -> None:
        reached = AtBarrier(type="at_barrier", id=self.id, step=self._next_step)
        self._host.journal.note(reached)
        self._host.link.tell(reached)
        if timeout := step["timeout"]:
            message = f"timed out after {units.duration(timeout)} at a barrier"
            self._after(timeout, partial(self.abort, "timeout", message))

    def _start(self, step: Step) -> None:
        host, is_first = self._host, not self.family.sessions
        if self._staging and is_first:
            self._staging.prepare()
        env = {**self._launch["env"], **self._env, **step["env"], **self._identity}
        if (limit := self._launch["memory"]) and not self._memory:
            cgroup = host.subtree.create(host.name, self.id, limit) if host.subtree else None
            self._memory = MemoryGuard(host.reactor, host.families, self.family, limit, cgroup, self._on_excess_memory)
        script_file, cgroup = self._script_file(self._next_step), self._memory.cgroup if self._memory else None
        proc.stamp_children(self.family.stamp)
        pid = host.spawner.spawn(step, self._launch, env, script_file, self.output.write_end, cgroup)
        host.families.add_leader(self.family, pid)
        self._steps_by_leader[pid] = step
        host.journal.note({"type": "spawned", "id": self.id, "pid": pid, "time": time.time(), "tick": proc.tick_now()})
        if is_first:
            self._on_started()
        if self._step["setup"] and not step["setup"] and self._verdict.is_good:
            set_up = SetUp(type="set_up", id=self.id, time=time.time())
            host.journal.note(set_up)
            host.link.tell(set_up, can_wait=True)
        self._step = step
        if step["timeout"]:
            self._after(step["timeout"], partial(self._on_step_timeout, pid, step["timeout"]), pid)

    def _on_started(self) -> None:
        host, timeout = self._host, self._launch["timeout"]
        if started := host.journal.entries[self.id].started:
            host.link.tell(started, can_wait=True)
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
        self.output.close()
        self._host.families.dissolve(self.family)
        self._remove_files()
        if self._staging:
            self._settle_output(self._staging)
        result = self._verdict.result
        if self.family.sessions:
            result["cpu_time"], result["peak_memory"] = self.family.cpu_time, self.family.largest
        if self._memory:
            self._memory.close()
            result["peak_memory"] = max(self.family.largest, self._memory.peak) or None
        result["time"] = time.time()
        if self._collection:
            self._collection.begin(self.family, partial(self._host.on_ended, self, result))
        else:
            self._host.on_ended(self, result)

    def _settle_output(self, output: staging.Staging) -> None:
        if self._verdict.is_good:
            try:
                output.publish()
                return
            except OSError as error:
                self._verdict.fail("output", f"cannot move its output into place: {error.strerror}", code=0)
        staging.discard(output.scratch)

    def _remove_files(self) -> None:
        scripts = (self._script_file(index) for index, step in enumerate(self._launch["steps"]) if step["script"])
        for path in filter(None, (*scripts, self._hosts_file)):
            with suppress(OSError):
                os.unlink(path)

    def _after(self, delay: float, callback: Callback, key: int | str = _NEXT_MOVE) -> None:
        if key in self._timers:
            self._timers[key].cancel()
        self._timers[key] = self._host.reactor.after(delay, callback)

    def _script_file(self, step: int) -> str:
        return f"{self._host.scripts}/{self.id}.{step}"
