"""The life of one attempt: its steps in order, its output, and the end of all its processes."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from batchctl.runner import proc, protocol
from batchctl.runner.family import Families
from batchctl.runner.journal import Journal
from batchctl.runner.logwriter import LogWriter
from batchctl.runner.protocol import Ended, Failure, FromRunner, Launch
from batchctl.runner.reactor import Callback, Reactor, Timer
from batchctl.runner.spawn import CannotStart, Shortage, Spawner

DESCRIPTORS_PER_ATTEMPT = 3  # both ends of its pipe, and its log
SHORTAGE_DELAY = 0.2
_LARGEST_PIPE = 1024 * 1024
_READ_SIZE = 64 * 1024
# Lets what the last step left behind finish by itself, such as the `tee` of `> >(tee file)`.
_SETTLE_DELAY = 0.1
_KILL_AGAIN_DELAY = 0.1


@dataclass(frozen=True, slots=True)
class Host:
    """What attempts share."""

    name: str
    scripts: str
    reactor: Reactor
    journal: Journal
    families: Families
    spawner: Spawner
    tell: Callable[[FromRunner], None]
    on_ended: Callable[["Attempt", Ended], None]


class Attempt:
    def __init__(self, host: Host, attempt_id: str, launch: Launch) -> None:
        """Takes what the attempt needs. Raises OSError, with nothing taken, if that cannot be had now."""
        self._output, self._task_output = os.pipe()
        try:
            pipe = os.fstat(self._output).st_ino
            host.journal.announce({"type": "began", "id": attempt_id, "pipe": pipe})
            host.reactor.watch(self._output, self._copy_output)
        except OSError:
            self._close_pipe()
            raise
        os.set_blocking(self._output, False)
        self.id = attempt_id
        self.family = host.families.found(protocol.marker(host.name, attempt_id), pipe)
        self.is_ending = False
        launch["env"][protocol.MARKER] = self.family.marker
        self._host = host
        self._launch = launch
        self._log = LogWriter(launch["log"], launch["log_cap"], launch["disk_floor"])
        self._log_is_watched = False
        self._step = 0
        self._timer: Timer | None = None
        self._is_warned = False
        self._result = ended(attempt_id)

    def start_step(self) -> None:
        host = self._host
        try:
            pid = host.spawner.spawn(
                self._launch["steps"][self._step], self._launch, self._script_file(self._step), self._task_output
            )
        except Shortage:
            self._after(SHORTAGE_DELAY, self.start_step)
            return
        except CannotStart as error:
            self._result["exit_code"] = error.exit_code
            self._result["failure"] = Failure(kind="could_not_start", message=str(error))
            self._end()
            return
        host.families.add_leader(self.family, pid)
        host.journal.note({"type": "spawned", "id": self.id, "pid": pid, "time": time.time(), "tick": proc.tick_now()})
        if self._step == 0 and (started := host.journal.entries[self.id].started):
            host.tell(started)

    def on_leader_exit(self, status: int) -> None:
        code = os.waitstatus_to_exitcode(status)
        self._result["exit_code"], self._result["signal"] = (code, None) if code >= 0 else (None, -code)
        if self.is_ending:
            return
        self._step += 1
        if code == 0 and self._step < len(self._launch["steps"]):
            self.start_step()
        else:
            self._result["failure"] = _exit_failure(code)
            self._end()

    def stop(self, failure: Failure | None = None) -> None:
        """Ends the attempt early: as stopped, or with `failure`."""
        if not self.is_ending:
            self._result["stopped"], self._result["failure"] = failure is None, failure
            self.is_ending = True
            self._warn()
            self.check()

    def check(self) -> None:
        """Looks again at an attempt that is ending, since one of the runner's children has gone."""
        if self._host.families.is_gone(self.family):
            self._finish()
        elif self._is_warned:
            self._host.families.warn(self.family)

    def watch_log(self, size: int) -> None:
        if self._log.size > size:
            self._host.tell({"type": "log_grew", "id": self.id})
        else:
            self._log_is_watched = True

    def _end(self) -> None:
        self.is_ending = True
        if self._host.families.is_gone(self.family):
            self._finish()
        else:
            self._after(_SETTLE_DELAY, self._warn)

    def _warn(self) -> None:
        self._is_warned = True
        self._host.families.warn(self.family)
        self._after(self._launch["grace"], self._kill)

    def _kill(self) -> None:
        self._host.families.send(self.family, signal.SIGKILL)
        self._after(_KILL_AGAIN_DELAY, self._kill)
        self.check()

    def _finish(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._copy_output(_LARGEST_PIPE)
        self._host.reactor.forget(self._output)
        self._close_pipe()
        self._log.close()
        for index, step in enumerate(self._launch["steps"]):
            if step["script"]:
                with suppress(OSError):
                    os.unlink(self._script_file(index))
        self._host.families.dissolve(self.family)
        self._result["time"] = time.time()
        self._host.on_ended(self, self._result)

    def _copy_output(self, limit: int = _READ_SIZE) -> None:
        """Bounded, so that one loud task cannot keep the runner from the others."""
        with suppress(BlockingIOError):
            while limit > 0:
                data = os.read(self._output, _READ_SIZE)
                self._log.write(data)
                limit -= len(data)
                if self._log_is_watched:
                    self._log_is_watched = False
                    self._host.tell({"type": "log_grew", "id": self.id})

    def _after(self, delay: float, callback: Callback) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._host.reactor.after(delay, callback)

    def _script_file(self, step: int) -> str:
        return f"{self._host.scripts}/{self.id}.{step}"

    def _close_pipe(self) -> None:
        os.close(self._output)
        os.close(self._task_output)


def ended(attempt_id: str, *, stopped: bool = False) -> Ended:
    """The result of an attempt that has run nothing."""
    return Ended(
        type="ended", id=attempt_id, time=time.time(), exit_code=None, signal=None, failure=None, stopped=stopped
    )


def _exit_failure(code: int) -> Failure | None:
    if code > 0:
        return Failure(kind="exit_code", message=f"exited with code {code}")
    if code < 0:
        return Failure(kind="signal", message=f"killed by signal {-code} ({signal.strsignal(-code)})")
    return None
