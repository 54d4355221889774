"""Holds an attempt to its memory limit: by its cgroup, or else by sampling what its processes have resident."""

import time
from contextlib import suppress

from batchctl.runner.event_loop import Callback, Reactor
from batchctl.runner.processes import proc
from batchctl.runner.processes.cgroup import Cgroup
from batchctl.runner.processes.process_tree import ProcessTree, ProcessTrees, container_programs

# The next sample comes before a process that fills memory at this rate could reach the limit...
_BYTES_PER_SECOND = 2 * 1024**3
# ...within these bounds, and never so soon that one attempt's samples, or those of all, take more than these parts of
# our time. Too high, and the runner is slow to see exits and messages. Too low, and tasks overshoot their limits.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.25
_PART_FOR_ONE, _PART_FOR_ALL = 0.02, 0.2


class SamplingBudget:
    """Spaces out the samples of all a runner's attempts. When there are too many, they take turns."""

    def __init__(self) -> None:
        self._spent_until = 0.0

    def charge(self, seconds: float) -> float:
        """Accounts for a sample that took `seconds`, and returns the least pause before its attempt's next."""
        now = time.monotonic()
        self._spent_until = max(self._spent_until, now) + seconds / _PART_FOR_ALL
        return max(self._spent_until - now, seconds / _PART_FOR_ONE)


class MemoryGuard:
    """While a cgroup enforces the limit, samples only find the peak. Without one, they enforce it too."""

    def __init__(
        self,
        reactor: Reactor,
        budget: SamplingBudget,
        process_trees: ProcessTrees,
        tree: ProcessTree,
        limit: int,
        cgroup: Cgroup | None,
        on_excess: Callback,
    ) -> None:
        self.peak = 0
        self.cgroup = cgroup  # where the next step starts
        self._cgroup_to_remove = cgroup
        self._reactor = reactor
        self._budget = budget
        self._process_trees = process_trees
        self._tree = tree
        self._limit = limit
        self._on_excess = on_excess
        self._timer = reactor.after(_SHORTEST_PAUSE, self._sample)

    def check(self) -> None:
        """Calls `on_excess` if the kernel has killed the attempt at its limit."""
        try:
            was_killed = self.cgroup is not None and self.cgroup.was_killed_at_limit()
        except OSError:
            return
        if was_killed:
            # The steps that always run are sampled. In the cgroup, the kill that is under way could take them too,
            # and so could the files in /dev/shm that they are there to delete.
            self.cgroup = None
            self.peak = max(self.peak, self._limit)
            self._on_excess()

    def close(self) -> None:
        self._timer.cancel()
        if self._cgroup_to_remove:
            self._cgroup_to_remove.remove()
            self._cgroup_to_remove = None

    def _sample(self) -> None:
        start = time.process_time()
        self.check()
        used = self._used()
        self.peak = max(self.peak, used)
        pause = min(max((self._limit - used) / _BYTES_PER_SECOND, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        self._timer = self._reactor.after(max(pause, self._budget.charge(time.process_time() - start)), self._sample)
        if used > self._limit:
            self._on_excess()

    def _used(self) -> int:
        if self.cgroup and self.cgroup.has_every_step:
            with suppress(OSError):
                return min(self.cgroup.resident(), self._limit)  # Its counts are not exact, and its limit is.
        members = self._process_trees.members(self._tree)
        if self._tree.monitors or self._tree.cleaners:  # A runtime alone can take more than a small job's limit.
            ours = proc.trees(self._tree.monitors | self._tree.cleaners)
            members = (members - ours) | proc.trees(program.pid for program in container_programs(ours))
        pids = [process.pid for process in members]
        used = sum(map(proc.resident, pids))
        if used > min(self.peak, self._limit) and len(pids) > 1:
            used = sum(map(proc.resident_share, pids))  # Forked workers share most of what they seem to have.
        return used
