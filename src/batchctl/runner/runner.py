"""Takes a server's orders, and keeps the attempts going with or without one."""

import os
import resource
import signal
import socket
from functools import partial

from batchctl.runner import cgroup, protocol
from batchctl.runner.attempt import DESCRIPTORS_PER_ATTEMPT, Attempt
from batchctl.runner.backlog import Backlog, Work
from batchctl.runner.errors import SHORTAGE_DELAY
from batchctl.runner.family import Families, Family
from batchctl.runner.host import Host
from batchctl.runner.journal import Journal
from batchctl.runner.protocol import Ended, Hello, ToRunner
from batchctl.runner.reactor import Reactor, Timer
from batchctl.runner.server_link import ServerLink
from batchctl.runner.spawn import Spawner
from batchctl.runner.worker import PoolTask, Worker

_OWN_DESCRIPTORS = 24
# Attempts that wait behind one which runs for longer than this go back to the server, as another slot may be free.
_SHORT = 0.25


class Runner:
    def __init__(self, directory: str, listener: socket.socket, is_bound: bool = False) -> None:
        """One that `is_bound` ends its attempts when its server goes, as no other will come."""
        spawner = Spawner()
        self._reactor = Reactor()
        self._journal = Journal(f"{directory}/{protocol.JOURNAL}")
        self._families = Families()
        self._backlog = Backlog()
        self._attempts: dict[str, Attempt] = {}
        self._worker_count = 0
        self._pool_tasks: dict[str, PoolTask] = {}
        self._by_family: dict[Family, Attempt] = {}
        self._is_bound = is_bound
        self._is_leaving = False
        self._is_watching_backlog = False
        self._has_unsynced_results = False
        self._retry: Timer | None = None
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _OWN_DESCRIPTORS
        self._capacity = max(descriptors // DESCRIPTORS_PER_ATTEMPT, 1)
        self._link = ServerLink(self._reactor, listener, self._hello, self._obey)
        self._host = Host(
            name=os.path.basename(directory),
            directory=directory,
            reactor=self._reactor,
            journal=self._journal,
            backlog=self._backlog,
            families=self._families,
            spawner=spawner,
            subtree=cgroup.delegated(),
            link=self._link,
        )
        # Before SIGCHLD: at a logout the tasks get SIGTERM along with us, and that is not their failure.
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            self._reactor.on_signal(number, partial(self._leave, number))
        self._reactor.on_signal(signal.SIGCHLD, self._reap)

    def run(self) -> bool:
        """Returns whether it was left without a server."""
        while self._attempts or (not self._is_leaving and self._is_needed):
            self._link.flush()
            self._reactor.turn(self._link.due_at)
            if self._is_bound and not self._link.is_connected:
                self._abandon("lost: its node has left the cluster")
            self._begin_what_may()
            if self._has_unsynced_results and not self._link.is_connected:
                self._has_unsynced_results = not self._journal.sync()
                if self._has_unsynced_results:
                    self._wake_after_a_shortage()
        self._journal.sync()
        return not self._link.is_connected

    @property
    def _is_needed(self) -> bool:
        return bool(self._backlog) or self._link.is_connected or self._has_unsynced_results

    def _wake_after_a_shortage(self) -> None:
        if self._retry:
            self._retry.cancel()
        self._retry = self._reactor.after(SHORTAGE_DELAY, lambda: None)

    def _hello(self) -> Hello:
        entries = self._journal.entries
        reports = [report for entry in entries.values() for report in entry.reports()]
        return Hello(type="hello", version=protocol.VERSION, attempts=[*entries, *self._backlog], reports=reports)

    def _obey(self, message: ToRunner) -> None:
        if message["type"] == "start":
            for assignment in message["assignments"]:
                if assignment["is_for_worker"] and assignment["slot"] not in self._attempts:
                    self._link.tell({"type": "unstarted", "id": assignment["id"]})
                elif assignment["id"] not in self._journal.entries:
                    self._backlog.add(Work(message["launch"], message["log_limits"], assignment))
        elif message["type"] == "acknowledge":
            self._journal.note(message)
        elif found := self._attempts.get(message["id"]) or self._pool_tasks.get(message["id"]):
            attempt = found.worker if isinstance(found, PoolTask) else found
            if message["type"] == "stop" and isinstance(found, PoolTask):
                found.worker.cancel(found)
            elif message["type"] == "stop":
                attempt.stop()
            elif message["type"] == "signal":
                self._families.send(attempt.family, message["number"])
            elif message["type"] == "pass":
                attempt.pass_barrier(message["step"])
            elif message["type"] == "watch_log":
                found.log.watch(message["size"])
        elif message["type"] in ("stop", "recall"):
            self._give_back(message["id"])

    def _give_back(self, attempt_id: str) -> None:
        if self._backlog.remove(attempt_id):
            self._link.tell({"type": "unstarted", "id": attempt_id})

    def _begin_what_may(self) -> None:
        try:
            while not self._is_leaving and (work := self._backlog.next(self._may_begin)):
                if work.assignment["is_for_worker"]:
                    self._give_to_worker(work)
                else:
                    self._begin(work)
        except OSError:
            self._wake_after_a_shortage()
            return
        if self._backlog and not self._is_watching_backlog:
            self._is_watching_backlog = True
            self._reactor.after(_SHORT / 2, self._give_back_the_stuck)

    def _may_begin(self, work: Work) -> bool:
        # A worker counts twice, for its channel and its task's log.
        return work.assignment["is_for_worker"] or len(self._attempts) + self._worker_count < self._capacity

    def _begin(self, work: Work) -> None:
        attempt: Attempt
        if work.launch["worker"]:
            attempt = Worker(self._host, work, self._on_worker_ended, self._on_task_ended)
            self._worker_count += 1
        else:
            attempt = Attempt(self._host, work, self._on_ended)
        self._backlog.occupy(work.assignment)
        self._attempts[attempt.id] = self._by_family[attempt.family] = attempt
        attempt.proceed()

    def _give_to_worker(self, work: Work) -> None:
        worker = self._attempts[work.assignment["slot"]]
        assert isinstance(worker, Worker)
        task = self._pool_tasks[work.assignment["id"]] = worker.admit(work)
        self._backlog.occupy(work.assignment)
        worker.give(task, work)

    def _give_back_the_stuck(self) -> None:
        self._is_watching_backlog = False
        if self._link.is_connected:
            for attempt_id in self._backlog.stuck_for(_SHORT):
                self._give_back(attempt_id)

    def _reap(self) -> None:
        for family, pid, status in self._families.reap():
            self._by_family[family].on_leader_exit(pid, status)
        for attempt in [attempt for attempt in self._attempts.values() if attempt.is_ending]:
            attempt.check()

    def _on_ended(self, attempt: Attempt, result: Ended) -> None:
        del self._attempts[attempt.id], self._by_family[attempt.family]
        self._publish(result, attempt.slot)
        self._backlog.vacate(attempt.slot)

    def _on_worker_ended(self, worker: Attempt, result: Ended) -> None:
        self._worker_count -= 1
        self._on_ended(worker, result)
        for attempt_id in list(self._backlog.behind(worker.id)):
            self._give_back(attempt_id)
        self._backlog.vacate(worker.id)

    def _on_task_ended(self, task: PoolTask, result: Ended) -> None:
        del self._pool_tasks[task.id]
        self._publish(result, task.slot)

    def _publish(self, result: Ended, slot: str) -> None:
        self._journal.note(result)
        self._has_unsynced_results = True
        self._link.tell(result, self._backlog.slack(slot))

    def _leave(self, number: signal.Signals) -> None:
        self._abandon(f"lost: the runner got {number.name}, as it does at a shutdown or a logout")

    def _abandon(self, message: str) -> None:
        self._is_leaving = True
        for attempt in list(self._attempts.values()):
            attempt.abort("lost", message)
