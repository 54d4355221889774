"""Chooses which of the server's own runners has each slot.

A new slot goes to the first runner that is not full. A runner blocks while it starts a process, so a slot of short
tasks then moves to a runner that is not busy. There may be one for each core, up to `_MOST_PARALLEL_STARTS`. A slot's
attempts must run one after another, so it gets no more until those in its old runner have ended.

A server that is busy itself keeps one core. A runner there would start no more tasks, and would delay every caller.
"""

import math
import resource
import time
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
# A server that uses this part of a core is busy. An array alone takes a fifth, on two cores.
_HIGH_LOAD = 0.3
_LOAD_INTERVAL = 0.2  # over which that is measured


def may_move(launch: Launch) -> bool:
    """A job with artifacts, outputs or transfers stays in one runner, which does that work for all its tasks."""
    return not (launch["artifacts"] or launch["output_dir"] or launch["transfer"])


class ServerLoad:
    """How much of a core this process uses while it runs short tasks."""

    def __init__(self) -> None:
        self._is_high = True
        self._measured_at = self._cpu_time = -math.inf

    def is_high(self) -> bool:
        """After a pause in these calls it counts as high, until it has been measured anew."""
        now = time.monotonic()
        if (elapsed := now - self._measured_at) >= _LOAD_INTERVAL:
            cpu_time = time.process_time()
            self._is_high = elapsed > 2 * _LOAD_INTERVAL or cpu_time - self._cpu_time > _HIGH_LOAD * elapsed
            self._measured_at, self._cpu_time = now, cpu_time
        return self._is_high


class Placement:
    def __init__(self, want_runner: Callable[[OsUser | None], None], is_server_busy: Callable[[], bool]) -> None:
        """`want_runner` asks for another runner to be started. A user of None is the server's own OS user."""
        self._want_runner = want_runner
        self._is_server_busy = is_server_busy
        self._slots: dict[RunnerHandle, Counter[int]] = {}  # how many unacknowledged attempts each slot has
        self._moves: dict[int, RunnerHandle] = {}  # where each slot goes once it is empty
        self._slots_a_runner = min(max(capacity() // 2, 1), _MOST_SLOTS_A_RUNNER)  # Any of them may hold a worker.
        self._most_runners = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _DESCRIPTORS_A_RUNNER
        self._cpus = math.ceil(machine.usable_cpus())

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
        """Returns whether the slot's short tasks would be better off in another runner, and now wait to go there."""
        if slot in self._moves or not (holder := self._holder_of(slot, user)):
            return False
        cpus = self._cpus - 1 if self._is_server_busy() else self._cpus
        count = min(max(cpus, 1), _MOST_PARALLEL_STARTS)
        connected = self.connected(user)
        if holder in connected[count:]:
            target = min(connected[:count], key=lambda runner: len(self._slots[runner]))
            if self.is_half_empty(target):
                self._moves[slot] = target
        elif self._is_busy(holder):
            self._spread(slot, holder, connected[:count], may_add=len(connected) < count)
        return slot in self._moves

    def _spread(self, slot: int, holder: RunnerHandle, runners: list[RunnerHandle], may_add: bool) -> None:
        """Moves a slot that shares a busy runner to one that is ready for it. If none is, one is started."""
        others = len(self._slots[holder].keys() - self._moves.keys()) - 1  # that stay in this runner
        if others < 1:
            return
        targets = set(self._moves.values())
        for runner in runners:
            is_free = runner.has_said_hello and runner not in targets
            if is_free and len(self._slots[runner]) < others and not self._is_busy(runner):
                self._moves[slot] = runner
                return
        if may_add and len(self._slots) < self._most_runners and all(runner.has_said_hello for runner in runners):
            self._want_runner(holder.user)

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
