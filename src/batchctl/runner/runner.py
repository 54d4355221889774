"""The runner's main loop: handles a server's messages, and keeps attempts running with or without a server."""

import fcntl
import os
import signal
import socket
import sys
import traceback
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from batchctl.errors import quoted
from batchctl.runner import protocol
from batchctl.runner.artifacts.siblings import Siblings
from batchctl.runner.attempt import Attempt
from batchctl.runner.context import Context
from batchctl.runner.errors import SHORTAGE_DELAY, CannotStart, Shortage
from batchctl.runner.event_loop import EventLoop, Reactor, Timer
from batchctl.runner.ipc.channels import ServerLink
from batchctl.runner.ipc.json_lines import encode
from batchctl.runner.journal import Journal
from batchctl.runner.logwriter import WatchedLog
from batchctl.runner.marks import Marks
from batchctl.runner.outputs.publisher import Publishers
from batchctl.runner.processes import cgroup
from batchctl.runner.processes.memory import SamplingBudget
from batchctl.runner.processes.process_tree import ProcessTree, ProcessTrees
from batchctl.runner.processes.scripts import Scripts
from batchctl.runner.processes.spawn import Spawner
from batchctl.runner.protocol import Ended, FailureKind, Hello, Start, ToRunner
from batchctl.runner.results import failed_outright
from batchctl.runner.slots import LONGEST_REPORT_DELAY, SlotQueues, Work, capacity
from batchctl.runner.streams.router import Streams
from batchctl.runner.transfers.transfers import Transfers
from batchctl.runner.workloads import leader_only
from batchctl.runner.workloads.pool_worker import PoolTask, Worker
from batchctl.runner.workloads.replica import Replica

# Attempts that wait behind one which runs for longer than this go back to the server, as another slot may be free.
_LONGEST_PREFETCH_WAIT = 0.25


class _Running(NamedTuple):
    attempt: Attempt
    reactor: Reactor  # Every call into the attempt goes through it.


class Runner:
    def __init__(
        self,
        directory: str,
        listener: socket.socket,
        socket_directory: int,
        logs: tuple[str, str] | None,
        is_bound: bool,
    ) -> None:
        """`logs` is the server's path of the logs and ours, if they differ.

        With `is_bound`, it ends its attempts when its server disconnects, as no other server will come.
        """
        spawner = Spawner()
        self._loop = EventLoop()
        self._reactor = Reactor(self._loop)
        self._directory = socket_directory
        self._logs = logs
        self._journal = Journal(f"{directory}/{protocol.JOURNAL}")
        self._process_trees = ProcessTrees()
        self._scripts = Scripts(self._reactor, f"{directory}/{protocol.SCRIPTS}")
        self._backlog = SlotQueues()
        self._marks = Marks(self._reactor, self._journal, self._backlog)
        self._transfers = Transfers(
            self._reactor, self._process_trees, self._backlog, self._directory, self._report_result
        )
        self._attempts: dict[str, _Running] = {}
        self._ended_logs: dict[str, WatchedLog] = {}  # until the attempt's result is reported
        self._worker_count = 0
        self._pool_tasks: dict[str, PoolTask] = {}
        self._by_tree: dict[ProcessTree, _Running] = {}
        self._is_bound = is_bound
        self._is_exiting = False
        self._is_watching_backlog = False
        self._has_unsynced_results = False
        self._retry: Timer | None = None
        self._capacity = capacity()
        self._streams = Streams(self._loop, self._attempts.get)
        self._link = ServerLink(self._reactor, listener, self._hello, self._on_message, self._streams.add)
        self._host = Context(
            reactor=self._reactor,
            name=os.path.basename(directory),
            directory=directory,
            socket_directory=socket_directory,
            journal=self._journal,
            backlog=self._backlog,
            process_trees=self._process_trees,
            spawner=spawner,
            scripts=self._scripts,
            subtree=cgroup.delegated(),
            sampling=SamplingBudget(),
            publishers=Publishers(
                self._reactor, self._process_trees, directory, socket_directory if is_bound else None
            ),
            siblings=Siblings(),
            link=self._link,
        )
        # Before SIGCHLD: at a logout the tasks get SIGTERM along with us, and that is not their failure.
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            self._loop.on_signal(number, partial(self._on_exit_signal, number))
        self._loop.on_signal(signal.SIGCHLD, self._reap)
        # Wakes us when a file in our directory is deleted. A kernel can be built without this.
        self._loop.on_signal(signal.SIGIO, lambda: None)
        with suppress(OSError):
            fcntl.fcntl(self._directory, fcntl.F_NOTIFY, fcntl.DN_DELETE | fcntl.DN_MULTISHOT)

    def run(self) -> bool:
        """Returns whether it was left without a server."""
        while self._attempts or self._streams or (not self._is_exiting and self._is_needed):
            self._journal.flush()
            self._link.flush()
            self._loop.turn(self._link.due_at)
            if not (self._link.is_connected or self._is_exiting):
                self._exit_if_unreachable()
            self._begin_ready_attempts()
            if self._has_unsynced_results and not self._link.is_connected:
                self._has_unsynced_results = not self._journal.sync()
                if self._has_unsynced_results:
                    self._retry_later()
        self._journal.sync()
        self._scripts.delete_idle()
        return not self._link.is_connected

    @property
    def _is_needed(self) -> bool:
        return bool(self._backlog or self._transfers) or self._link.is_connected or self._has_unsynced_results

    def _exit_if_unreachable(self) -> None:
        """If no server can come any more, nobody could see or stop the attempts, and a worker would wait for ever."""
        if self._is_bound:
            self._abandon("lost: its node has left the cluster")
        elif not os.access(protocol.SOCKET, os.F_OK, dir_fd=self._directory):
            self._abandon("lost: its home was deleted")

    def _retry_later(self) -> None:
        if self._retry:
            self._retry.cancel()
        self._retry = self._reactor.after(SHORTAGE_DELAY, lambda: None)

    def _hello(self) -> Hello:
        entries = self._journal.entries
        reports = [report for entry in entries.values() for report in entry.reports()]
        return Hello(type="hello", version=protocol.VERSION, attempts=[*entries, *self._backlog], reports=reports)

    def _on_message(self, message: ToRunner) -> None:
        if message["type"] == "start":
            self._add_work(message)
        elif message["type"] == "acknowledge":
            self._journal.note(message)
            if message.get("erase"):
                self._scripts.delete_idle()
                answer = encode(protocol.Erased(type="erased"))
                self._journal.erase_acknowledged(partial(self._link.send_line, answer, within=0))
        elif task := self._pool_tasks.get(message["id"]):
            if running := self._attempts.get(task.worker.id):
                running.reactor.call(partial(self._deliver, message, task))
        elif running := self._attempts.get(message["id"]):
            running.reactor.call(partial(self._deliver, message, running.attempt))
        elif message["type"] in ("stop", "recall"):
            self._return_unstarted(message["id"])
            if message["type"] == "stop":
                self._transfers.stop(message["id"])

    def _add_work(self, message: Start) -> None:
        launch, assignments = message["launch"], message["assignments"]
        if launch.get("is_scratch") and not self._is_bound:
            with suppress(OSError):  # Its attempts will say that they cannot enter it.
                os.makedirs(launch["workdir"], exist_ok=True)
        for assignment in assignments:
            if self._logs:
                assignment["log"] = assignment["log"].replace(*self._logs, 1)
            if assignment["is_for_worker"] and assignment["slot"] not in self._attempts:
                self._link.send({"type": "unstarted", "id": assignment["id"]})
            elif assignment["id"] not in self._journal.entries:
                self._backlog.add(Work(launch, message["log_limits"], assignment))
        if assignments[-1].get("is_prefetched"):  # The delay of waiting results was chosen for a shorter backlog.
            self._link.postpone(LONGEST_REPORT_DELAY)

    def _deliver(self, message: ToRunner, found: Attempt | PoolTask) -> None:
        attempt = found.worker if isinstance(found, PoolTask) else found
        if message["type"] == "stop" and isinstance(found, PoolTask):
            found.worker.cancel(found)
        elif message["type"] == "stop":
            attempt.stop()
        elif message["type"] == "signal":
            attempt.signal(message["number"], message.get("target", "all"))
        elif message["type"] == "pass":
            attempt.pass_barrier(message["step"])
        elif message["type"] == "watch_log":
            found.log.watch(message["size"])

    def _return_unstarted(self, attempt_id: str) -> None:
        if work := self._backlog.remove(attempt_id):
            self._marks.withdraw(work.assignment)
            self._transfers.forget(attempt_id)
            self._link.send({"type": "unstarted", "id": attempt_id})

    def _begin_ready_attempts(self) -> None:
        while not self._is_exiting and (work := self._backlog.next(is_full := self._is_full)):
            try:
                if work.launch.get("transfer"):
                    if not (fetched := self._transfers.fetched(work)):
                        continue
                    work = fetched
                # With no other server to come, nobody would read the marks.
                if not (self._is_bound or self._marks.allow(work.assignment)):
                    continue
                if work.assignment["is_for_worker"]:
                    self._give_to_worker(work)
                elif is_full:  # The rest of its gang would wait for it, and hold what it waits for.
                    problem = f"its node can run {self._capacity} tasks at once, for lack of file descriptors."
                    self._refuse(work, f"{problem} Raise the hard `ulimit -n` there, or make the gang smaller.")
                else:
                    self._begin(work)
            except OSError:
                self._retry_later()
                return
            except CannotStart as error:
                self._refuse(work, str(error))
            except Exception as error:
                self._refuse(work, _log_error(work.assignment["id"], error))
        if self._backlog and not self._is_watching_backlog:
            self._is_watching_backlog = True
            self._reactor.after(_LONGEST_PREFETCH_WAIT / 2, self._return_stuck_attempts)

    @property
    def _is_full(self) -> bool:
        # A worker counts twice, for its channel and its task's log.
        return len(self._attempts) + self._worker_count >= self._capacity

    def _refuse(self, work: Work, message: str) -> None:
        self._backlog.remove(work.assignment["id"])
        self._report_result(failed_outright(work.assignment["id"], "could_not_start", message), 0)

    def _begin(self, work: Work) -> None:
        reactor = Reactor(self._loop, partial(self._on_error, work.assignment["id"]))
        host = self._host.with_reactor(reactor)
        attempt: Attempt
        if work.launch["worker"]:
            attempt = Worker(host, work, self._on_ended, self._on_task_ended)
            self._worker_count += 1
        elif work.launch.get("probe"):
            attempt = Replica(host, work, self._on_ended)
        else:
            attempt = Attempt(
                host, leader_only.for_rank(work) if work.launch.get("leader_only") else work, self._on_ended
            )
        self._backlog.occupy(work.assignment)
        self._attempts[attempt.id] = self._by_tree[attempt.tree] = _Running(attempt, reactor)
        reactor.call(attempt.proceed)

    def _give_to_worker(self, work: Work) -> None:
        worker, reactor = self._attempts[work.assignment["slot"]]
        assert isinstance(worker, Worker)
        task = self._pool_tasks[work.assignment["id"]] = worker.admit(work)
        self._backlog.occupy(work.assignment)
        reactor.call(partial(worker.give, task, work))

    def _return_stuck_attempts(self) -> None:
        self._is_watching_backlog = False
        if self._link.is_connected:
            for attempt_id in self._backlog.stuck_for(_LONGEST_PREFETCH_WAIT):
                self._return_unstarted(attempt_id)

    def _reap(self) -> None:
        affected: dict[ProcessTree, None] = {}
        for tree, pid, status in self._process_trees.reap():
            affected[tree] = None
            if pid in tree.sessions and (running := self._by_tree.get(tree)):
                running.reactor.call(partial(running.attempt.on_leader_exit, pid, status))
        for tree in affected:
            if (running := self._by_tree.get(tree)) and running.attempt.is_ending:
                running.reactor.call(running.attempt.check)

    def _on_ended(self, attempt: Attempt, result: Ended) -> None:
        self._ended_logs[attempt.id] = attempt.log
        self._report_result(result, self._backlog.report_delay(attempt.slot))
        del self._attempts[attempt.id], self._by_tree[attempt.tree]
        self._streams.on_ended(attempt)
        if attempt.holds_slot:
            self._backlog.vacate(attempt.slot)
        if isinstance(attempt, Worker):
            self._worker_count -= 1
            for attempt_id in list(self._backlog.behind(attempt.id)):
                self._return_unstarted(attempt_id)
            self._backlog.vacate(attempt.id)

    def _on_task_ended(self, task: PoolTask, result: Ended) -> None:
        self._ended_logs[task.id] = task.log
        if not self._transfers.checks_worker(task.slot, result):
            self._report_result(result, self._backlog.report_delay(task.slot))
        del self._pool_tasks[task.id]

    def _report_result(self, result: Ended, within: float) -> None:
        if self._transfers.holds_back(result):
            return
        if log := self._ended_logs.pop(result["id"], None):
            log.finish(result)
        self._has_unsynced_results = True
        self._link.send_line(self._journal.note(result), within)

    def _on_error(self, attempt_id: str, error: Exception) -> None:
        """Fails that attempt alone. Its state cannot be trusted any more, so the runner kills its processes."""
        message = _log_error(attempt_id, error)
        if running := self._attempts.get(attempt_id):
            if isinstance(running.attempt, Worker):
                self._backlog.block(attempt_id)
            self._tear_down(running.attempt, message, is_cleaning_up=False)

    def _tear_down(self, attempt: Attempt, message: str, is_cleaning_up: bool) -> None:
        tree = attempt.tree
        try:
            if not is_cleaning_up:
                self._process_trees.send(tree, signal.SIGKILL)
            if is_done := self._process_trees.is_gone(tree):
                is_cleaning_up, is_done = True, attempt.starter.clean_up()
        except Shortage:
            is_done = False
        except Exception as error:
            _log_error(attempt.id, error)
            is_done = True
        if not is_done:
            self._reactor.after(SHORTAGE_DELAY, partial(self._tear_down, attempt, message, is_cleaning_up))
            return
        self._process_trees.remove(tree)
        with suppress(Exception):
            self._streams.close_those_of(attempt)
            attempt.close_output()
        kind: FailureKind
        kind, message = ("lost", f"lost: {message}") if tree.sessions else ("could_not_start", message)
        for task in [task for task in self._pool_tasks.values() if task.worker is attempt]:
            self._on_task_ended(task, failed_outright(task.id, kind, message))
        self._on_ended(attempt, failed_outright(attempt.id, kind, message))

    def _on_exit_signal(self, number: signal.Signals) -> None:
        self._abandon(f"lost: the runner got {number.name}, as it does at a shutdown or a logout")

    def _abandon(self, message: str) -> None:
        self._is_exiting = True
        for attempt, reactor in list(self._attempts.values()):
            reactor.call(partial(attempt.abort, "lost", message))


def _log_error(attempt_id: str, error: Exception) -> str:
    """Writes the traceback to the server's log, and returns the message for the attempt."""
    with suppress(OSError):
        print(f"the runner met an error in attempt {attempt_id}:", file=sys.stderr)
        traceback.print_exception(error)
    return f"the runner met an error while handling it: {quoted(f'{type(error).__name__}: {error}')}. See server.log"
