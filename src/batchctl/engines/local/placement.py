"""Chooses which of the server's own runners has each slot.

A new slot goes to the first runner that is not full. A runner blocks while it starts a process, so a slot of short
tasks then moves to a runner that is not busy. A slot's attempts must run one after another, so it gets no more until
those in its old runner have ended.
"""

import resource
from collections import Counter
from collections.abc import Callable, Iterator

from batchctl.engines.local import machine
from batchctl.engines.local.runner_handle import RunnerHandle
from batchctl.os_users import OsUser
from batchctl.runner.protocol import Launch
from batchctl.runner.slots import capacity

# Starting and reaping a process cost the kernel more with each descriptor and child that its parent has. Too low
# spends an interpreter's memory on few tasks.
_MOST_SLOTS_A_RUNNER = 1000
_DESCRIPTORS_A_RUNNER = 4  # It takes one of the server's, which needs most of them for its callers.
# A runner is busy with this many prefetched attempts. They last a tenth of a second, and starting them takes a fifth
# of that. Too low starts runners that gain nothing.
_BUSY = 32
# So many runners start tasks faster than one server can commit them. More would only cost memory.
_MOST_PARALLEL_STARTS = 16
_CORES_FOR_THE_SERVER = 1  # A runner on the last core starts no more tasks, and doubles the time of a call.


def may_move(launch: Launch) -> bool:
    """A job with artifacts, outputs or transfers stays in one runner, which does that work for all its tasks."""
    return not (launch["artifacts"] or launch["output_dir"] or launch["transfer"])


class Placement:
    def __init__(self, want_runner: Callable[[OsUser | None], None]) -> None:
        """`want_runner` asks for another runner to be started. A user of None is the server's own OS user."""
        self._want_runner = want_runner
        self._slots: dict[RunnerHandle, Counter[int]] = {}  # how many unacknowledged attempts each slot has
        self._moves: dict[int, RunnerHandle] = {}  # where each slot goes once it is empty
        self._slots_a_runner = min(max(capacity() // 2, 1), _MOST_SLOTS_A_RUNNER)  # Any of them may hold a worker.
        self._most_runners = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _DESCRIPTORS_A_RUNNER
        self._parallel_starts = min(machine.usable_cpus() - _CORES_FOR_THE_SERVER, _MOST_PARALLEL_STARTS)

    def __iter__(self) -> Iterator[RunnerHandle]:
        return iter(self._slots)

    def __contains__(self, runner: RunnerHandle) -> bool:
        return runner in self._slots

    def __len__(self) -> int:
        return len(self._slots)

    def add(self, runner: RunnerHandle) -> None:
        self._slots[runner] = Counter()

    def discard(self, runner: RunnerHandle) -> None:
        self._slots.pop(runner, None)

    def count(self, runner: RunnerHandle, slot: int, attempts: int) -> None:
        """Adds that many attempts to the slot's count. A negative number takes them away."""
        if (slots := self._slots.get(runner)) is not None:
            slots[slot] += attempts
            if not slots[slot]:
                del slots[slot]

    def connected(self, user: OsUser | None = None) -> list[RunnerHandle]:
        """The user's runners. Those from before a change of the user's groups do not count."""
        return [runner for runner in self._slots if runner.is_connected and runner.user == user]

    def is_half_empty(self, runner: RunnerHandle) -> bool:
        return len(self._slots[runner]) <= self._slots_a_runner // 2

    def runner_for(self, slot: int, user: OsUser | None) -> RunnerHandle | None:
        """The runner for the slot's next attempt.

        None while the attempt must wait: for a new runner, for the slot to move, or for the cleanup after a dead one.
        """
        if holder := self._holder_of(slot, user):
            return holder if holder.is_connected and slot not in self._moves else None
        connected = self.connected(user)
        if (target := self._moves.pop(slot, None)) in connected:
            return target
        for runner in connected:
            if len(self._slots[runner]) < self._slots_a_runner:
                return runner
        if connected and len(self._slots) >= self._most_runners:  # It waits in that runner if need be.
            return min(connected, key=lambda runner: len(self._slots[runner]))
        self._want_runner(user)
        return None

    def begin_move(self, slot: int, user: OsUser | None) -> bool:
        """Returns whether the slot shares a busy runner, and another is ready for it. If none is, one is started."""
        if slot in self._moves or not (holder := self._holder_of(slot, user)) or not self._is_busy(holder):
            return False
        others = len(self._slots[holder].keys() - self._moves.keys()) - 1  # that stay in this runner
        if others < 1:
            return False
        connected, targets = self.connected(user), set(self._moves.values())
        for runner in connected:
            is_free = runner.has_said_hello and runner not in targets
            if is_free and len(self._slots[runner]) < others and not self._is_busy(runner):
                self._moves[slot] = runner
                return True
        may_add = len(connected) < self._parallel_starts and len(self._slots) < self._most_runners
        if may_add and all(runner.has_said_hello for runner in connected):
            self._want_runner(user)
        return False

    def cancel_move(self, slot: int) -> None:
        self._moves.pop(slot, None)

    def _is_busy(self, runner: RunnerHandle) -> bool:
        slots = self._slots[runner]
        return slots.total() - len(slots) >= _BUSY

    def _holder_of(self, slot: int, user: OsUser | None) -> RunnerHandle | None:
        name = user.name if user else None
        for runner, slots in self._slots.items():
            if slot in slots and runner.os_user == name:
                return runner
        return None
