"""Which of the runner's descendants belong to which attempt.

The runner is a subreaper, so whatever a task leaves behind, by a double fork or `setsid` too, becomes the
runner's child. Every process of every attempt is therefore in the tree of one of its children: of a leader,
which it started, or of an orphan. An orphan is traced to its attempt by the stamp in its limits, by the marker in
its environment, or by its session. One that has lost all three is a stray, and is ended with the last of the
attempts that could have started it.
"""

import itertools
import math
import os
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from signal import SIGCHLD, SIGCONT, SIGKILL, SIGPIPE, SIGSTOP, SIGTERM, SIGUSR1, SIGUSR2, valid_signals

from batchctl.runner.processes import proc
from batchctl.runner.protocol import NOBODY

# The signals that a monitor passes on to its container.
RELAYED = valid_signals() - {SIGKILL, SIGSTOP, SIGCONT, SIGCHLD, SIGPIPE}
# For how long attempts share one reading of the runner's children, unless one is reaped. Too high, and a signal
# misses a process that has only just become an orphan.
_SCAN_LIFETIME = 0.01
_APPTAINER_INITS = ("appinit", "sinit")
_Trait = int | proc.Process  # Identifies an orphan's tree: a stamp, a session's far smaller number, or its identity.


@dataclass(eq=False, slots=True)
class ProcessTree:
    """The processes of one attempt."""

    marker: str
    stamp: int
    begin_tick: int
    leaders: set[int] = field(default_factory=set)  # Not yet reaped, so their pids are still theirs.
    orphans: set[int] = field(default_factory=set)  # The same holds for these.
    sessions: set[int] = field(default_factory=set)
    monitors: set[int] = field(default_factory=set)  # the leaders that run a container
    cleaners: set[int] = field(default_factory=set)  # the leaders that clean up, which only SIGKILL may disturb
    terminated: set[proc.Process] = field(default_factory=set)  # They have had their SIGTERM.
    cpu_time: float = 0  # of those that have ended
    largest: int = 0  # the most bytes that one of those had resident


def container_programs(below_monitors: Iterable[proc.Process]) -> list[proc.Process]:
    """The children of the init processes of Apptainer containers, oldest first. The rest belongs to the runtime."""
    is_init = {process: proc.name_of(process.pid) in _APPTAINER_INITS for process in below_monitors}
    inits = {process.pid for process in is_init if is_init[process]}
    children = (process for process in is_init if process.parent in inits and not is_init[process])
    return sorted(children, key=lambda process: (process.start_tick, process.pid))


class ProcessTrees:
    def __init__(self) -> None:
        self._children = proc.OwnChildren()
        self._scanned_at = -math.inf
        self._trees: OrderedDict[str, ProcessTree] = OrderedDict()  # by marker, oldest first
        self._by_child: dict[int, ProcessTree | None] = {}  # None for a stray, and for a child of no attempt
        self._by_trait: dict[_Trait, ProcessTree] = {}
        self._strays: dict[int, int] = {}  # the tick at which each started, by pid
        self._stamps = itertools.count(2**61 + int.from_bytes(os.urandom(7)))  # far from any other runner's

    def create(self, marker: str) -> ProcessTree:
        tree = self._trees[marker] = ProcessTree(marker, next(self._stamps), proc.tick_now())
        self._by_trait[tree.stamp] = tree
        return tree

    def remove(self, tree: ProcessTree) -> None:
        self._trees.pop(tree.marker, None)
        traits: list[_Trait] = [tree.stamp, *tree.sessions, *tree.terminated]
        for trait in traits:
            if self._by_trait.get(trait) is tree:  # A newer session may have the number of an old one.
                del self._by_trait[trait]

    def add_leader(self, tree: ProcessTree, pid: int) -> None:
        tree.leaders.add(pid)
        tree.sessions.add(pid)
        self._by_child[pid] = self._by_trait[pid] = tree

    def remove_session(self, tree: ProcessTree, leader: int) -> None:
        """For a leader that was reaped. Its orphans are still traced by their stamp or their marker."""
        tree.sessions.discard(leader)
        if self._by_trait.get(leader) is tree:
            del self._by_trait[leader]

    def exclude(self, pid: int) -> None:
        """Keeps a child that does the runner's own work from being taken for a stray."""
        self._by_child[pid] = None

    def reap(self) -> Iterator[tuple[ProcessTree, int, int]]:
        """Collects every child that has ended. Yields the tree, pid and wait status of each that has a tree.

        All are collected first, so that one search for orphans serves them all. A leader counts until it is yielded.
        """
        ended = []
        self._scanned_at = -math.inf
        try:
            while (child := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = child
                self._strays.pop(pid, None)
                if tree := self._by_child.pop(pid, None):
                    tree.cpu_time += usage.ru_utime + usage.ru_stime
                    tree.largest = max(tree.largest, 1024 * usage.ru_maxrss)
                    tree.orphans.discard(pid)
                    ended.append((tree, pid, status))
        except ChildProcessError:  # With no child left, there is no orphan to look for.
            self._scanned_at = time.monotonic()
        for tree, pid, status in ended:
            tree.leaders.discard(pid)
            tree.monitors.discard(pid)
            tree.cleaners.discard(pid)
            yield tree, pid, status

    def is_gone(self, tree: ProcessTree) -> bool:
        return not tree.leaders and not self._orphans_of(tree)

    def terminate(self, tree: ProcessTree) -> None:
        """Sends SIGTERM once below each child of the runner, so what a signal handler starts is not interrupted."""
        roots = [*tree.leaders, *self._orphans_of(tree)]
        processes = proc.trees(pid for pid in roots if proc.inspect(pid) not in tree.terminated)
        self._signal(tree, processes - tree.terminated, SIGCONT, SIGTERM)
        tree.terminated |= processes
        self._by_trait.update(dict.fromkeys(processes, tree))

    def members(self, tree: ProcessTree) -> set[proc.Process]:
        return proc.trees([*tree.leaders, *self._orphans_of(tree)])

    def send(self, tree: ProcessTree, signal: int) -> None:
        members = self._signal_monitors(tree, self.members(tree), signal)
        # These are meant for a program that handles them, and would kill the shell that started it.
        if signal in (SIGUSR1, SIGUSR2) and (handlers := [p for p in members if proc.handles(p.pid, signal)]):
            for process in handlers:
                proc.send(process, signal)
        else:
            self._signal(tree, members, signal)

    def send_to_step(self, tree: ProcessTree, leader: int, *signals: int) -> None:
        """To the processes in the session that `leader` began, and to their descendants."""
        self._signal(tree, proc.trees(p.pid for p in self.members(tree) if p.session == leader), *signals)

    def kill_all(self) -> None:
        """Kills every descendant of the runner, also its own forks."""
        for process in proc.parents_first(proc.trees(self._children.pids())):
            proc.send(process, SIGKILL)

    def _signal(self, tree: ProcessTree, processes: set[proc.Process], *signals: int) -> None:
        for signal in signals:
            reached = self._signal_monitors(tree, processes, signal)
            # A whole group is signalled in one step, which no fork in it can outrun.
            groups = tree.leaders & {process.pid for process in reached}
            for group in groups:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(group, signal)
            for process in proc.parents_first(reached):
                if process.group not in groups:
                    proc.send(process, signal)

    def _signal_monitors(self, tree: ProcessTree, processes: set[proc.Process], signal: int) -> set[proc.Process]:
        """Signals the monitors among the processes, and returns those that are below no monitor or cleaner."""
        if signal not in RELAYED or not (tree.monitors or tree.cleaners):
            return processes
        for process in processes:
            if process.pid in tree.monitors:
                proc.send(process, signal)
        return processes - proc.trees(tree.monitors | tree.cleaners)

    def _orphans_of(self, tree: ProcessTree) -> set[int]:
        if time.monotonic() > self._scanned_at + _SCAN_LIFETIME:
            for pid in self._children.pids().difference(self._by_child):
                self._trace(pid)
            self._scanned_at = time.monotonic()
        if self._strays:
            self._assign_strays(tree)
        return tree.orphans

    def _trace(self, pid: int) -> None:
        """Finds the tree of a new orphan."""
        if not (orphan := proc.inspect(pid)):
            return
        marker = proc.marker_of(pid)
        self._by_child[pid] = None
        if marker == NOBODY:
            return
        traits: list[_Trait] = [proc.stamp_of(pid) or -1, orphan.session, orphan]
        for tree in (self._trees.get(marker or ""), *map(self._by_trait.get, traits)):
            if tree:
                self._adopt(tree, pid)
                return
        self._strays[pid] = orphan.start_tick

    def _assign_strays(self, tree: ProcessTree) -> None:
        """The oldest tree gets the strays that started before any other attempt began."""
        oldest_first = iter(self._trees.values())
        if next(oldest_first, None) is tree:
            second = next(oldest_first, None)
            for pid in [pid for pid, tick in self._strays.items() if not second or tick < second.begin_tick]:
                del self._strays[pid]
                self._adopt(tree, pid)

    def _adopt(self, tree: ProcessTree, pid: int) -> None:
        self._by_child[pid] = tree
        tree.orphans.add(pid)
