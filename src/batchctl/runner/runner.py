"""Takes a server's orders, and keeps the attempts going with or without one."""

import os
import resource
import signal
import socket
from functools import partial

from batchctl.runner import protocol
from batchctl.runner.attempt import DESCRIPTORS_PER_ATTEMPT, SHORTAGE_DELAY, Attempt, Host, ended
from batchctl.runner.family import Families, Family
from batchctl.runner.journal import Journal
from batchctl.runner.link import ServerLink
from batchctl.runner.protocol import Ended, Failure, Hello, Launch, ToRunner
from batchctl.runner.reactor import Reactor
from batchctl.runner.spawn import Spawner

_OWN_DESCRIPTORS = 24


class Runner:
    def __init__(self, directory: str, listener: socket.socket) -> None:
        spawner = Spawner()
        self._reactor = Reactor()
        self._journal = Journal(f"{directory}/{protocol.JOURNAL}")
        self._families = Families()
        self._waiting: dict[str, Launch] = {}  # for our own descriptors or disk
        self._attempts: dict[str, Attempt] = {}
        self._by_family: dict[Family, Attempt] = {}
        self._is_leaving = False
        self._has_unsynced_results = False
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _OWN_DESCRIPTORS
        self._capacity = max(descriptors // DESCRIPTORS_PER_ATTEMPT, 1)
        self._link = ServerLink(self._reactor, listener, self._hello, self._obey)
        self._host = Host(
            name=os.path.basename(directory),
            scripts=f"{directory}/{protocol.SCRIPTS}",
            reactor=self._reactor,
            journal=self._journal,
            families=self._families,
            spawner=spawner,
            tell=self._link.tell,
            on_ended=self._on_ended,
        )
        # Before SIGCHLD: at a logout the tasks get SIGTERM along with us, and that is not their failure.
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            self._reactor.on_signal(number, partial(self._leave, number))
        self._reactor.on_signal(signal.SIGCHLD, self._reap)

    def run(self) -> None:
        while self._attempts or (not self._is_leaving and (self._waiting or self._link.is_connected)):
            self._link.flush()
            self._reactor.turn()
            self._begin_waiting()
            if self._has_unsynced_results and not self._link.is_connected:
                self._journal.sync()
                self._has_unsynced_results = False
        self._journal.sync()

    def _hello(self) -> Hello:
        entries = self._journal.entries
        return Hello(
            type="hello",
            version=protocol.VERSION,
            attempts=[*entries, *self._waiting],
            reports=[report for entry in entries.values() for report in (entry.started, entry.ended) if report],
        )

    def _obey(self, message: ToRunner) -> None:
        attempt_id = message["id"]
        attempt = self._attempts.get(attempt_id)
        if message["type"] == "start":
            if attempt_id not in self._journal.entries:
                self._waiting.setdefault(attempt_id, message["launch"])
        elif message["type"] == "stop":
            if attempt:
                attempt.stop()
            elif self._waiting.pop(attempt_id, None):
                self._report(ended(attempt_id, stopped=True))
        elif message["type"] == "acknowledge":
            self._journal.note(message)
        elif message["type"] == "watch_log" and attempt:
            attempt.watch_log(message["size"])

    def _begin_waiting(self) -> None:
        while self._waiting and len(self._attempts) < self._capacity and not self._is_leaving:
            attempt_id = next(iter(self._waiting))
            try:
                attempt = Attempt(self._host, attempt_id, self._waiting[attempt_id])
            except OSError:
                self._reactor.after(SHORTAGE_DELAY, lambda: None)
                return
            del self._waiting[attempt_id]
            self._attempts[attempt_id] = self._by_family[attempt.family] = attempt
            attempt.start_step()

    def _reap(self) -> None:
        for family, _, status in self._families.reap():
            self._by_family[family].on_leader_exit(status)
        for attempt in [attempt for attempt in self._attempts.values() if attempt.is_ending]:
            attempt.check()

    def _on_ended(self, attempt: Attempt, result: Ended) -> None:
        del self._attempts[attempt.id], self._by_family[attempt.family]
        self._report(result)

    def _report(self, result: Ended) -> None:
        self._journal.note(result)
        self._has_unsynced_results = True
        self._link.tell(result)

    def _leave(self, number: signal.Signals) -> None:
        self._is_leaving = True
        message = f"lost: the runner got {number.name}, as it does at a shutdown or a logout"
        for attempt in list(self._attempts.values()):
            attempt.stop(Failure(kind="lost", message=message))
