"""Gives the cgroup of each OS user the weight of the CPUs that their tasks hold.

The server does this and not the user's runner, because a task can change whatever its runner can.
"""

import asyncio
from collections import Counter
from itertools import chain

from batchctl.app.commits.loop import CommitLoop
from batchctl.core.model.decision import Decision
from batchctl.runner.processes.cgroup import Subtree
from batchctl.spec.spec import MILLI

_DELAY = 0.1  # All commits within this time share one pass over the slots.


class CpuWeights:
    def __init__(self, subtree: Subtree, commits: CommitLoop) -> None:
        self._subtree = subtree
        self._commits = commits
        self._written: dict[str, int] = {}
        self._is_due = False

    def after_commit(self, decision: Decision) -> None:
        if decision.attempts and not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_later(_DELAY, self._write)

    def _write(self) -> None:
        self._is_due = False
        held: Counter[str] = Counter()
        for slot in chain.from_iterable(self._commits.state.slots.by_node.values()):
            if (os_user := slot.live.job.os_user) and not slot.record.worker:
                held[os_user] += slot.shape.cpu_milli
        for os_user, cpu_milli in held.items():
            # It fails until the user's runner has started, and the start of their first task brings another try.
            if self._written.get(os_user) != cpu_milli and self._subtree.weigh_user(os_user, cpu_milli / MILLI):
                self._written[os_user] = cpu_milli
