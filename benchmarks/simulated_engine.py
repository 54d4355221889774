"""A stand-in for the engine of a large cluster, which it keeps full.

After each commit it ends a few running tasks, chosen at random.
"""

import asyncio
import random
import socket
from collections.abc import Collection, Sequence

from batchctl.core.model.cluster import Capacity, Cluster, Node
from batchctl.core.model.records import Attempt, AttemptId, Slot
from batchctl.core.model.reports import Ended, Started
from batchctl.engines.engine import Assignment, Listener
from batchctl.engines.sampling import Sample
from batchctl.runner.protocol import Launch
from batchctl.spec.spec import MILLI, Step

SLOTS_A_NODE = 8
NODE = Node(Capacity(64 * MILLI, gpus=tuple(map(str, range(SLOTS_A_NODE)))))
ENDS, STAYS = (Step(command=("sleep", "60")),), (Step(command=("sleep", "infinity")),)
_ENDS_A_COMMIT = 32  # More would share the cost of each commit.


class SimulatedEngine:
    def __init__(self, nodes: int, task_seconds: float) -> None:
        self.cluster = Cluster({f"node{number}": NODE for number in range(nodes)})
        self.placed = self.ended = 0
        self.is_ending = False
        self._task_seconds = task_seconds
        self._slots: dict[str, dict[tuple[int, Slot], list[AttemptId]]] = {name: {} for name in self.cluster.nodes}
        self._may_end: list[tuple[int, Slot]] = []  # once for each attempt in that job's slot
        self._chance = random.Random(0)

    async def open(self, listener: Listener) -> None:
        self._listener = listener

    def start(self, launch: Launch, assignments: Sequence[Assignment]) -> None:
        for one in assignments:
            slots, key = self._slots[one.slot.node], (one.attempt_id.job_id, one.slot)
            if key not in slots:
                self._listener.on_report(Started(one.attempt_id, 0, pid=None))
            slots.setdefault(key, []).append(one.attempt_id)
            assert len(slots) <= SLOTS_A_NODE
            self.placed += 1
            if launch["steps"][0]["command"][-1] == ENDS[0].command[-1]:
                self._may_end.append(key)

    def acknowledge(self, attempt_ids: Collection[AttemptId]) -> None:
        """It is called after every commit."""
        asyncio.get_running_loop().call_soon(self.end_some)

    def end_some(self) -> None:
        for _ in range(min(_ENDS_A_COMMIT, len(self._may_end)) if self.is_ending else 0):
            key = self._may_end.pop(self._chance.randrange(len(self._may_end)))
            slots = self._slots[key[1].node]
            self._listener.on_report(Ended(slots[key].pop(0), self._task_seconds, exit_code=0, log_size=0))
            self.ended += 1
            if slots[key]:
                self._listener.on_report(Started(slots[key][0], 0, pid=None))
            else:
                del slots[key]

    def reconcile(self, attempt_ids: Collection[AttemptId]) -> None:
        assert not self.placed, "a commit has failed"

    def connect(self, attempt_id: AttemptId, end: socket.socket) -> None:
        end.close()

    def watch_gpus(self, is_wanted: bool) -> None:
        pass

    async def sample(self, attempts: Sequence[Attempt], with_processes: bool) -> dict[AttemptId, Sample]:
        return {}

    async def close(self) -> None:
        pass
