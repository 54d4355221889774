"""A slot of short tasks moves to a runner of its own, and never has attempts in two."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from batchctl.engines.local import machine
from batchctl.engines.local import placement as placement_module
from batchctl.engines.local.placement import Placement, ServerLoad


@dataclass(eq=False)
class Runner:
    has_said_hello: bool = True
    is_connected: bool = True
    user = os_user = None


@pytest.fixture
def server():
    return SimpleNamespace(is_busy=False)


@pytest.fixture
def busy(monkeypatch, server):
    """On two cores, one runner has three slots with 20 attempts each. Asking for a runner adds one."""
    monkeypatch.setattr(machine, "usable_cpus", lambda: 2)
    placement = Placement(lambda _: placement.add(Runner(has_said_hello=False)), lambda: server.is_busy)
    placement.add(first := Runner())
    for slot in range(3):
        placement.count(first, slot, 20)
    return placement


def test_a_slot_moves_when_another_runner_is_ready_and_its_attempts_have_ended(busy):
    assert not any(busy.begin_move(slot, None) for slot in range(3))
    first, second = busy
    second.has_said_hello = True
    assert [busy.begin_move(slot, None) for slot in range(3)] == [True, False, False]
    assert (busy.runner_for(0, None), busy.runner_for(1, None)) == (None, first)

    busy.count(first, 0, -20)

    assert (busy.runner_for(0, None), busy.runner_for(9, None), len(busy)) == (second, first, 2)


def test_a_slot_stays_if_its_move_is_cancelled_or_the_other_runner_dies(busy):
    busy.add(second := Runner())
    first = next(iter(busy))
    assert busy.begin_move(0, None)
    busy.cancel_move(0)
    assert busy.runner_for(0, None) is first

    assert busy.begin_move(0, None)
    second.is_connected = False
    busy.count(first, 0, -20)
    assert busy.runner_for(0, None) is first


def test_a_large_machine_gets_sixteen_runners_at_most(monkeypatch):
    monkeypatch.setattr(machine, "usable_cpus", lambda: 256)
    placement = Placement(lambda _: placement.add(Runner()), lambda: False)
    placement.add(first := Runner())
    for slot in range(256):
        placement.count(first, slot, 64)

    for slot in range(256):
        placement.begin_move(slot, None)

    assert len(placement) == 16


def test_slots_of_long_tasks_get_no_further_runner(busy):
    for slot in range(3):
        busy.count(*busy, slot, -18)
    assert not any(busy.begin_move(slot, None) for slot in range(3))
    assert len(busy) == 1


def test_a_busy_server_gets_its_core_back_and_gives_it_up_again(busy, server):
    server.is_busy = True
    assert not any(busy.begin_move(slot, None) for slot in range(3))
    [first] = busy

    busy.add(second := Runner())
    busy.count(second, 3, 20)
    assert busy.begin_move(3, None)
    busy.count(second, 3, -20)
    assert busy.runner_for(3, None) is first

    server.is_busy = False
    assert busy.begin_move(0, None)


def test_a_server_counts_as_busy_until_it_is_measured_and_while_it_takes_much_of_a_core(monkeypatch):
    def is_high_at(wall, cpu):
        clock = SimpleNamespace(monotonic=lambda: wall, process_time=lambda: cpu)
        monkeypatch.setattr(placement_module, "time", clock)
        return load.is_high()

    load = ServerLoad()
    readings = [(0, 0), (0.1, 0.01), (0.25, 0.05), (0.5, 0.2), (0.75, 0.25), (60, 0.25)]
    assert [is_high_at(*reading) for reading in readings] == [True, True, False, True, False, True]
