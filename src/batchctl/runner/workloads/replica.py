"""A service's replica: an attempt that gets a port, and is probed for as long as it runs.

The runner ends a replica that keeps failing its probe, so that happens with or without a server.
"""

import socket
import time

from batchctl import units
from batchctl.errors import quoted
from batchctl.runner.attempt import Attempt, OnEnded
from batchctl.runner.context import Context
from batchctl.runner.errors import SHORTAGE_DELAY, CannotStart, Shortage
from batchctl.runner.ipc.channels import REPORT_DELAY
from batchctl.runner.protocol import HOST_VARIABLE, PORT_VARIABLE, AtBarrier, Probed, Pull, SetUp, Step
from batchctl.runner.slots import Work
from batchctl.runner.workloads import probes
from batchctl.runner.workloads.probes import CommandCheck, PortCheck

_LOOPBACK = "127.0.0.1"
_READY_WITHOUT_A_PROBE = 1.0  # Most programs that cannot start have exited by then.
# Until the first pass, the wait is this part of the time so far, so that a quick replica is found ready quickly.
_WAIT_FRACTION, _SHORTEST_WAIT = 0.2, 0.02
_PROBE, _START = "probe", "start"  # names of timers


class Replica(Attempt):
    def __init__(self, context: Context, work: Work, on_ended: OnEnded) -> None:
        super().__init__(context, work, on_ended)
        probe = work.launch.get("probe")
        assert probe
        self._probe = probe
        self._hostname = self._identity.setdefault(HOST_VARIABLE, _LOOPBACK)
        self._port = 0
        self._reservation: socket.socket | None = None
        self._check: PortCheck | CommandCheck | None = None
        self._probing_since: float | None = None  # on the monotonic clock
        self._error: str | None = None  # of the last probe, and empty if that passed
        self._failures: int | None = None  # in a row; None until a probe has passed

    @property
    def _address(self) -> str:
        return f"[{self._hostname}]:{self._port}" if ":" in self._hostname else f"{self._hostname}:{self._port}"

    def _start_step(self, step: Step) -> None:
        if not self._reservation:
            try:
                self._port, self._reservation = probes.reserve_port(self._probe["port"])
            except OSError as error:
                raise Shortage from error
            self._identity[PORT_VARIABLE] = str(self._port)
        super()._start_step(step)
        if self._probing_since is None and not (step["setup"] or self._starter.is_preparation(step)):
            self._begin_probing()

    def _report(self, report: Pull | SetUp | AtBarrier | Probed, within: float = REPORT_DELAY) -> None:
        if report["type"] != "set_up":  # A replica is set up only when its probe passes.
            super()._report(report, within)

    def _begin_probing(self) -> None:
        probe = self._probe
        self._probing_since = time.monotonic() + probe["ready_delay"]
        if not (probe["ready_http"] or probe["ready_tcp"] or probe["ready_exec"]):
            self._timers.set(_PROBE, probe["ready_delay"] or _READY_WITHOUT_A_PROBE, lambda: self._report_probe(""))
            return
        self._timers.set(_PROBE, probe["ready_delay"], self._run_probe)
        if timeout := probe["start_timeout"]:
            problem = f"did not become ready within {units.duration(timeout)}"
            self._timers.set(_START, probe["ready_delay"] + timeout, lambda: self._give_up(problem))

    def _run_probe(self) -> None:
        probe, reactor = self._probe, self._context.reactor
        self._close_check()
        self._timers.set(_PROBE, probe["ready_timeout"], self._on_timeout)
        try:
            if probe["ready_exec"]:
                self._check = CommandCheck(reactor, self.execs, probe["ready_exec"], self._on_result)
            else:
                env = self._launch["env"] | self._step["env"] | self._identity
                request = probes.http_request(probe, self._address, env) if probe["ready_http"] else b""
                self._check = PortCheck(reactor, self._hostname, self._port, request, self._on_result)
        except (OSError, Shortage):  # Our own shortage says nothing about the replica.
            self._timers.set(_PROBE, SHORTAGE_DELAY, self._run_probe)
        except CannotStart as error:
            self._on_result(f"cannot run: {error}")

    def _on_timeout(self) -> None:
        self._close_check()
        self._on_result(f"timed out after {units.duration(self._probe['ready_timeout'])}")

    def _on_result(self, error: str) -> None:
        self._report_probe(f"{self._describe_probe()} {error}" if error else "")
        wait = self._probe["ready_period"]
        if not error:
            self._failures = 0
            self._timers.cancel(_START)
        elif self._failures is None:
            wait = min(wait, max((time.monotonic() - (self._probing_since or 0)) * _WAIT_FRACTION, _SHORTEST_WAIT))
        else:
            self._failures += 1
            if self._failures >= self._probe["ready_failures"]:
                self._give_up(f"failed its probe {units.count(self._failures, 'time')} in a row")
                return
        self._timers.set(_PROBE, wait, self._run_probe)

    def _describe_probe(self) -> str:
        if self._probe["ready_exec"]:
            return quoted(self._probe["ready_exec"])
        return f"http://{self._address}{self._probe['ready_http']}" if self._probe["ready_http"] else self._address

    def _report_probe(self, error: str) -> None:
        """Only a change is reported, so a healthy service costs the server nothing."""
        if error != self._error:
            self._error = error
            self._report(Probed(type="probed", id=self.id, time=time.time(), address=self._address, error=error), 0)

    def _give_up(self, problem: str) -> None:
        message = f"{problem}: {self._error}" if self._error else problem
        if isinstance(self._check, CommandCheck) and (said := self._check.tail.decode(errors="replace").strip()):
            message += f", and printed {quoted(said)}"
        elif self._failures is None and "cannot be reached" in message:
            message += f". It must listen on ${HOST_VARIABLE} and ${PORT_VARIABLE}"
        self.abort("probe", message)

    def _close_check(self) -> None:
        check, self._check = self._check, None
        if check:
            check.close()

    def _end(self) -> None:
        self._result.fail("exit_code", "exited with code 0, but a service must keep running in the foreground", code=0)
        super()._end()

    def _mark_ending(self) -> None:
        self._timers.cancel(_PROBE)
        self._timers.cancel(_START)
        self._close_check()
        if self._reservation:
            self._reservation.close()
        if self._error == "":  # What it left running can take the whole grace period to end.
            self._report_probe("it is ending")
        super()._mark_ending()
