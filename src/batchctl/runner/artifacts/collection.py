"""Collects an attempt's artifacts in a fork, so that the runner never waits for a large file or a slow disk."""

import signal
import socket
import time

from batchctl import units
from batchctl.runner.artifacts.copy import Copy
from batchctl.runner.artifacts.siblings import Ownership, Siblings
from batchctl.runner.errors import SHORTAGE_DELAY
from batchctl.runner.event_loop import Callback, Reactor, Timer
from batchctl.runner.ipc.channels import Fork
from batchctl.runner.processes import proc
from batchctl.runner.processes.process_tree import ProcessTree, ProcessTrees
from batchctl.runner.results import ResultBuilder
from batchctl.runner.slots import Work

# How long a collection may take after a cancel, if the job's grace is less. Too low loses the checkpoint of a
# cancelled task. Too high makes a cancel wait for a file system that hangs.
_LEAST_TIMEOUT = 30.0


class Collection:
    """The collection of one attempt's artifacts."""

    # `begin` sets these.
    _tree: ProcessTree
    _on_done: Callback

    def __init__(
        self, reactor: Reactor, process_trees: ProcessTrees, siblings: Siblings, work: Work, result: ResultBuilder
    ) -> None:
        self.has_begun = False
        self._reactor = reactor
        self._process_trees = process_trees
        self._siblings = siblings
        # The tasks of a gang do one piece of work together, so its files belong to them all.
        is_in_array = work.launch["shared_since"] is not None and not work.launch["is_gang"]
        self._run = siblings.begin(work.assignment) if is_in_array else None
        self._work = work
        self._result = result
        self._child: proc.Process | None = None
        self._fork: Fork | None = None
        self._retry: Timer | None = None
        self._deadline: Timer | None = None

    def begin(self, tree: ProcessTree, on_done: Callback) -> None:
        """Call it when the attempt's processes are gone. The result is complete when `on_done` is called."""
        self.has_begun = True
        self._tree = tree
        self._on_done = on_done
        ended = self._result.ended
        if self._run:
            self._siblings.end(self._run)
        # If nothing ran, all that matches is older. And an attempt is lost because the runner has to exit now.
        if not tree.sessions or (ended["failure"] and ended["failure"]["kind"] == "lost"):
            on_done()
            return
        ended["collecting_at"] = time.time()
        if ended["stopped"]:
            self.set_deadline()
        self._start()

    def set_deadline(self) -> None:
        """Puts a limit on the time of a collection that has begun."""
        if self.has_begun and not self._deadline:
            timeout = max(self._work.launch["grace"], _LEAST_TIMEOUT)
            failure = f"its artifacts were not collected within {units.duration(timeout)} of being stopped"
            self._deadline = self._reactor.after(timeout, lambda: self._end(failure))

    def abandon(self, message: str) -> None:
        """Ends a collection that has begun, and its attempt as lost."""
        if self.has_begun:
            self._result.fail("lost", message)
            self._end("")

    def _start(self) -> None:
        try:
            self._fork = Fork(self._reactor, self._collect, lambda lines: self._end(lines[0].decode()), self._on_death)
        except OSError:  # A shortage of processes or descriptors delays the attempt, and does not fail it.
            self._retry = self._reactor.after(SHORTAGE_DELAY, self._start)
        else:
            self._process_trees.exclude(self._fork.pid)
            self._child = proc.inspect(self._fork.pid)

    def _collect(self, runner: socket.socket) -> None:
        """Runs in the fork. It answers with one line, which is empty unless the attempt must fail."""
        try:
            proc.stamp_children(self._tree.stamp)  # If the runner dies, the server ends this along with the attempt.
            ownership = Ownership(self._work, self._run, self._siblings.around(self._run)) if self._run else None
            failure = Copy(self._work, ownership).run()
        except Exception as error:
            failure = f"cannot collect its artifacts: {ascii(error)[:200]}"
        runner.sendall(f"{failure}\n".encode())

    def _on_death(self) -> None:
        self._end("the process that collected its artifacts died")

    def _end(self, failure: str) -> None:
        for timer in (self._retry, self._deadline):
            if timer:
                timer.cancel()
        if self._fork:
            self._fork.close()
        if self._child:
            proc.send(self._child, signal.SIGKILL)
        if failure:
            self._result.fail("output", failure, code=0)
        self._result.ended["time"] = time.time()
        self._on_done()
