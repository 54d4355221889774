"""The runner's main loop: handles a server's messages, and keeps attempts running with or without a server.

A task's way through it:

    _on_message -> _enqueue     a `Start` arrives, and its attempts wait in their slots
    _begin                      when a slot is free, its first attempt becomes an `Attempt`, which starts its process
    _reap                       the process exits, and the attempt is told
    _on_ended -> _report        the attempt has a result, which goes into the journal and to the server
"""

import fcntl
import os
import signal
import socket
import sys
import traceback
from contextlib import suppress
from functools import partial

from batchctl.errors import quoted
from batchctl.runner import protocol
from batchctl.runner.artifacts.siblings import Siblings
from batchctl.runner.attempt import Attempt
from batchctl.runner.attempt_log import AttemptLog
from batchctl.runner.context import Context, Directories
from batchctl.runner.errors import SHORTAGE_DELAY, CannotStart
from batchctl.runner.event_loop import EventLoop, Reactor, Timers
from batchctl.runner.ipc.channels import ServerLink
from batchctl.runner.ipc.json_lines import encode
from batchctl.runner.journal import Journal
from batchctl.runner.marks import Marks
from batchctl.runner.outputs.publisher import Publishers
from batchctl.runner.processes import cgroup
from batchctl.runner.processes.memory import SamplingBudget
from batchctl.runner.processes.process_tree import ProcessTree, ProcessTrees
from batchctl.runner.processes.scripts import Scripts
from batchctl.runner.processes.spawn import Spawner
from batchctl.runner.protocol import Acknowledge, Ended, Hello, Start, ToRunner
from batchctl.runner.results import failed_outright
from batchctl.runner.slots import LONGEST_REPORT_DELAY, SlotQueues, Work, capacity
from batchctl.runner.streams.router import StreamRouter
from batchctl.runner.transfers.transfers import Transfers
from batchctl.runner.workloads import leader_only
from batchctl.runner.workloads.pool_worker import PoolTask, Worker
from batchctl.runner.workloads.replica import Replica

# Attempts that wait behind one which runs for longer than this go back to the server, as another slot may be free.
_LONGEST_PREFETCH_WAIT = 0.25
# How long a runner to which no server can come waits after its attempts' grace period. Too low cuts off an output that
# is being published. Too high leaves the runner around when one of its forks hangs.
_EXIT_TIMEOUT = 60.0


class Runner:
    def __init__(self, directories: Directories, listener: socket.socket, ends_with_server: bool) -> None:
        """With `ends_with_server`, as on a Ray node, no other server will come after the first has disconnected."""
        spawner = Spawner()  # First, because it claims a fixed descriptor.
        self._directories = directories
        self._ends_with_server = ends_with_server
        self._capacity = capacity()
        self._loop = EventLoop()
        self._reactor = Reactor(self._loop)
        self._timers = Timers(self._reactor)

        self._slots = SlotQueues()
        self._attempts: dict[str, Attempt] = {}  # those that have begun, by id
        self._by_tree: dict[ProcessTree, Attempt] = {}
        self._pool_tasks: dict[str, PoolTask] = {}
        self._worker_count = 0
        self._unreported_logs: dict[str, AttemptLog] = {}  # of the ended attempts whose results are held back
        self._has_unsynced_results = False
        self._is_checking_slots = False
        self._is_exiting = False
        self._has_given_up = False

        self._journal = Journal(f"{directories.own}/{protocol.JOURNAL}")
        self._process_trees = ProcessTrees()
        self._scripts = Scripts(self._reactor, f"{directories.own}/{protocol.SCRIPTS}")
        self._marks = Marks(self._reactor, self._journal, self._slots)
        self._transfers = Transfers(self._reactor, self._process_trees, self._slots, directories.sockets, self._report)
        self._streams = StreamRouter(self._loop, self._attempts)
        self._link = ServerLink(self._reactor, listener, self._hello, self._on_message, self._streams.add)
        fence_directory = directories.sockets if ends_with_server else None
        self._context = Context(
            reactor=self._reactor,
            runner_name=os.path.basename(directories.own),
            directories=directories,
            link=self._link,
            journal=self._journal,
            slots=self._slots,
            process_trees=self._process_trees,
            spawner=spawner,
            scripts=self._scripts,
            cgroups=cgroup.delegated(),
            sampling=SamplingBudget(),
            publishers=Publishers(self._reactor, self._process_trees, directories.own, fence_directory),
            siblings=Siblings(),
        )
        self._handle_signals()

    def run(self) -> bool:
        """Runs until nothing needs the runner any more. Returns whether it was left without a server."""
        while self._is_needed():
            self._journal.flush()
            self._link.flush()
            self._loop.turn(self._link.due_at)  # This calls `_on_message`, `_reap` and the timers.
            if not self._link.is_connected and "give up" not in self._timers:
                self._exit_if_no_server_can_come()
            self._begin_ready_attempts()
            if self._has_unsynced_results and not self._link.is_connected:
                self._sync_results()
        self._journal.sync()
        self._scripts.delete_idle()
        return not self._link.is_connected

    def _on_message(self, message: ToRunner) -> None:
        if message["type"] == "start":
            self._enqueue(message)
        elif message["type"] == "acknowledge":
            self._on_acknowledge(message)
        elif task := self._pool_tasks.get(message["id"]):
            task.worker.reactor.call(task.worker.on_task_message, task, message)
        elif attempt := self._attempts.get(message["id"]):
            attempt.reactor.call(attempt.on_message, message)
        elif message["type"] in ("stop", "recall"):
            self._return_unstarted(message["id"])
            if message["type"] == "stop":
                self._transfers.stop(message["id"])

    def _enqueue(self, message: Start) -> None:
        launch, assignments = message["launch"], message["assignments"]
        if launch.get("is_scratch") and not self._ends_with_server:
            with suppress(OSError):  # Its attempts will say that they cannot enter it.
                os.makedirs(launch["workdir"], exist_ok=True)
        for assignment in assignments:
            assignment["log"] = self._directories.reachable(assignment["log"])
            if assignment["is_for_worker"] and assignment["slot"] not in self._attempts:  # Its worker has ended.
                self._link.send({"type": "unstarted", "id": assignment["id"]})
            elif assignment["id"] not in self._journal.entries:
                self._slots.add(Work(launch, message["log_limits"], assignment))
        if assignments[-1].get("is_prefetched"):  # The slot has more work now, so unsent results can wait longer.
            self._link.postpone(LONGEST_REPORT_DELAY)

    def _begin_ready_attempts(self) -> None:
        while not self._is_exiting and (work := self._slots.next_ready(self._is_full())):
            try:
                if not (ready := self._prepare(work)):
                    continue
                if ready.assignment["is_for_worker"]:
                    self._give_to_worker(ready)
                else:
                    self._begin(ready)
            except OSError:  # There is no descriptor or journal space now. The attempt stays in its slot.
                self._wake_up_later()
                return
            except CannotStart as error:
                self._refuse(work, str(error))
            except Exception as error:
                self._refuse(work, _log_error(work.assignment["id"], error))
        if self._slots and not self._is_checking_slots:
            self._is_checking_slots = True
            self._reactor.after(_LONGEST_PREFETCH_WAIT / 2, self._return_stuck_attempts)

    def _begin(self, work: Work) -> None:
        context = self._context.with_reactor(Reactor(self._loop, partial(self._on_bug, work.assignment["id"])))
        attempt: Attempt
        if work.launch["worker"]:
            attempt = Worker(context, work, self._on_worker_ended, self._on_pool_task_ended)
            self._worker_count += 1
        elif work.launch.get("probe"):
            attempt = Replica(context, work, self._on_ended)
        elif work.launch.get("leader_only"):
            attempt = Attempt(context, leader_only.work_of_rank(work), self._on_ended)
        else:
            attempt = Attempt(context, work, self._on_ended)
        self._slots.occupy(work.assignment)
        self._attempts[attempt.id] = self._by_tree[attempt.tree] = attempt
        attempt.reactor.call(attempt.proceed)  # This starts the process. A bug in it fails only this attempt.

    def _reap(self) -> None:
        """Handles SIGCHLD."""
        affected: dict[ProcessTree, None] = {}
        for tree, pid, status in self._process_trees.reap():
            affected[tree] = None
            if pid in tree.sessions and (attempt := self._by_tree.get(tree)):
                attempt.reactor.call(attempt.on_leader_exit, pid, status)
        for tree in affected:
            if (attempt := self._by_tree.get(tree)) and attempt.is_ending:
                attempt.reactor.call(attempt.finish_if_gone)

    def _on_ended(self, attempt: Attempt, result: Ended) -> None:
        self._unreported_logs[attempt.id] = attempt.log
        self._report(result, self._slots.report_delay(attempt.slot))
        del self._attempts[attempt.id], self._by_tree[attempt.tree]
        self._streams.on_ended(attempt)
        if attempt.holds_slot:
            self._slots.vacate(attempt.slot)

    def _report(self, result: Ended, within: float) -> None:
        """Records the result in the journal, and sends it within that many seconds."""
        if self._transfers.holds_back(result):  # It calls this again when the attempt's output is stored.
            return
        if log := self._unreported_logs.pop(result["id"], None):
            log.finish(result)
        if started := self._link.take_back_start(result["id"]):  # One report costs the server less than two.
            result["started_at"], result["pid"] = started["time"], started["pid"]
        self._has_unsynced_results = True
        self._link.send_line(self._journal.note(result), within)

    def _on_acknowledge(self, message: Acknowledge) -> None:
        """The server has committed these results, so the journal forgets their attempts."""
        self._journal.note(message)
        if message.get("erase"):
            self._scripts.delete_idle()
            answer = encode(protocol.Erased(type="erased"))
            self._journal.erase_acknowledged(partial(self._link.send_line, answer, within=0))

    def _hello(self) -> Hello:
        entries = self._journal.entries
        reports = [report for entry in entries.values() for report in entry.reports()]
        return Hello(type="hello", version=protocol.VERSION, attempts=[*entries, *self._slots], reports=reports)

    # Attempts that do not begin at once, or not at all.

    def _prepare(self, work: Work) -> Work | None:
        """Returns the work if it can begin now, as a plain task can. Otherwise its slot pauses until it can.

        Raises CannotStart or OSError.
        """
        if work.launch.get("transfer"):  # Its files must first be copied to this node.
            if not (fetched := self._transfers.fetched(work)):
                return None
            work = fetched
        # Before a prefetched attempt begins, the disk must record that, so that a server can tell after a reboot
        # whether it may have run. A runner that ends with its server has no later server to tell.
        if not (self._ends_with_server or self._marks.allow(work.assignment)):
            return None
        # A gang's task must not wait for a free descriptor, since the rest of the gang may hold them all.
        if work.assignment["hosts"] and self._is_full():
            problem = f"its node can run {self._capacity} tasks at once, for lack of file descriptors."
            raise CannotStart(f"{problem} Raise the hard `ulimit -n` there, or make the gang smaller.")
        return work

    def _refuse(self, work: Work, message: str) -> None:
        self._slots.remove(work.assignment["id"])
        self._report(failed_outright(work.assignment["id"], "could_not_start", message), 0)

    def _return_unstarted(self, attempt_id: str) -> None:
        if work := self._slots.remove(attempt_id):
            self._marks.withdraw(work.assignment)
            self._transfers.forget(attempt_id)
            self._link.send({"type": "unstarted", "id": attempt_id})

    def _return_stuck_attempts(self) -> None:
        self._is_checking_slots = False
        if self._link.is_connected:
            for attempt_id in self._slots.stuck_for(_LONGEST_PREFETCH_WAIT):
                self._return_unstarted(attempt_id)

    def _is_full(self) -> bool:
        # A worker counts twice, for its channel and its task's log.
        return len(self._attempts) + self._worker_count >= self._capacity

    def _wake_up_later(self) -> None:
        """Makes the main loop take another turn, in which it tries again what failed for lack of a resource."""
        self._timers.set("retry", SHORTAGE_DELAY, lambda: None)

    # Pools. The slot of a pool's task has the id of its worker.

    def _give_to_worker(self, work: Work) -> None:
        worker = self._attempts[work.assignment["slot"]]
        assert isinstance(worker, Worker)
        task = self._pool_tasks[work.assignment["id"]] = worker.admit(work)
        self._slots.occupy(work.assignment)
        worker.reactor.call(worker.give, task, work)

    def _on_pool_task_ended(self, task: PoolTask, result: Ended) -> None:
        self._unreported_logs[task.id] = task.log
        if not self._transfers.holds_back_for_check(task.slot, result):
            self._report(result, self._slots.report_delay(task.slot))
        del self._pool_tasks[task.id]

    def _on_worker_ended(self, worker: Attempt, result: Ended) -> None:
        self._on_ended(worker, result)
        self._worker_count -= 1
        for attempt_id in list(self._slots.waiting_ids(worker.id)):
            self._return_unstarted(attempt_id)
        self._slots.vacate(worker.id)

    # A bug in the runner, which fails only the attempt that met it.

    def _on_bug(self, attempt_id: str, error: Exception) -> None:
        message = _log_error(attempt_id, error)
        if attempt := self._attempts.get(attempt_id):
            if isinstance(attempt, Worker):
                self._slots.block(attempt_id)
            self._tear_down(attempt, message)

    def _tear_down(self, attempt: Attempt, message: str) -> None:
        try:
            is_done = attempt.kill_and_clean_up()
        except Exception as error:
            _log_error(attempt.id, error)
            is_done = True
        if not is_done:
            self._reactor.after(SHORTAGE_DELAY, partial(self._tear_down, attempt, message))
            return
        self._process_trees.remove(attempt.tree)
        with suppress(Exception):
            self._streams.close_all_of(attempt)
            attempt.stdio.close()
        kind: protocol.FailureKind = "could_not_start"
        if attempt.tree.sessions:  # A step has started.
            kind, message = "lost", f"lost: {message}"
        for task in [task for task in self._pool_tasks.values() if task.worker is attempt]:
            self._on_pool_task_ended(task, failed_outright(task.id, kind, message))
        on_ended = self._on_worker_ended if isinstance(attempt, Worker) else self._on_ended
        on_ended(attempt, failed_outright(attempt.id, kind, message))

    # Running without a server, and exiting.

    def _is_needed(self) -> bool:
        if self._attempts or self._streams:
            return not self._has_given_up
        if self._is_exiting:
            return False
        return self._link.is_connected or self._has_unsynced_results or bool(self._slots or self._transfers)

    def _sync_results(self) -> None:
        """With no server to commit them, results are safe from a power cut only in the synced journal."""
        if self._journal.sync():
            self._has_unsynced_results = False
        else:
            self._wake_up_later()

    def _handle_signals(self) -> None:
        # Before SIGCHLD: at a logout the tasks get SIGTERM along with us, and that is not their failure.
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            message = f"lost: the runner got {number.name}, as it does at a shutdown or a logout"
            self._loop.on_signal(number, partial(self._begin_exit, message))
        self._loop.on_signal(signal.SIGCHLD, self._reap)
        # SIGIO wakes the loop when a file in our directory is deleted. A kernel can be built without this.
        self._loop.on_signal(signal.SIGIO, lambda: None)
        with suppress(OSError):
            fcntl.fcntl(self._directories.sockets, fcntl.F_NOTIFY, fcntl.DN_DELETE | fcntl.DN_MULTISHOT)

    def _exit_if_no_server_can_come(self) -> None:
        """Nobody could then see or stop the attempts, and a pool's worker would wait for ever."""
        if self._ends_with_server:
            self._begin_exit("lost: its node has left the cluster")
        elif not os.access(protocol.SOCKET, os.F_OK, dir_fd=self._directories.sockets):
            self._begin_exit("lost: its home was deleted")
        else:
            return
        grace = max((attempt.grace for attempt in self._attempts.values()), default=0)
        self._timers.set("give up", grace + _EXIT_TIMEOUT, self._give_up)

    def _begin_exit(self, message: str) -> None:
        """Ends the running attempts as lost, with that message. The runner exits when all attempts have ended.

        A task that has finished keeps its result, however long its output takes to publish.
        """
        self._is_exiting = True
        for attempt in list(self._attempts.values()):
            attempt.reactor.call(attempt.abort, "lost", message)

    def _give_up(self) -> None:
        """Exits although attempts are left, such as one whose publisher hangs. No server would read their results."""
        self._has_given_up = True
        self._process_trees.kill_all()


def _log_error(attempt_id: str, error: Exception) -> str:
    """Writes the traceback to the server's log, and returns the message for the attempt."""
    with suppress(OSError):
        print(f"the runner met an error in attempt {attempt_id}:", file=sys.stderr)
        traceback.print_exception(error)
    return f"the runner met an error while handling it: {quoted(f'{type(error).__name__}: {error}')}. See server.log"
