"""A slot of short tasks moves to a runner of its own, and never has attempts in two."""

from dataclasses import dataclass

import pytest

from batchctl.engines.local import machine
from batchctl.engines.local.placement import Placement
from harness.conditions import until


@dataclass(eq=False)
class Runner:
    has_said_hello: bool = True
    is_connected: bool = True
    user = os_user = None


@pytest.fixture
def busy(monkeypatch):
    """On three cores, one runner has three slots with 20 attempts each. Asking for a runner adds one."""
    monkeypatch.setattr(machine, "usable_cpus", lambda: 3)
    placement = Placement(lambda _: placement.add(Runner(has_said_hello=False)))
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


@pytest.mark.parametrize(("cores", "runners"), [(1, 1), (2, 1), (8, 7), (256, 16)])
def test_one_core_is_left_to_the_server_and_sixteen_runners_are_the_most(monkeypatch, cores, runners):
    monkeypatch.setattr(machine, "usable_cpus", lambda: cores)
    placement = Placement(lambda _: placement.add(Runner()))
    placement.add(first := Runner())
    for slot in range(256):
        placement.count(first, slot, 64)

    for slot in range(256):
        placement.begin_move(slot, None)

    assert len(placement) == runners


def test_slots_of_long_tasks_get_no_further_runner(busy):
    for slot in range(3):
        busy.count(*busy, slot, -18)
    assert not any(busy.begin_move(slot, None) for slot in range(3))
    assert len(busy) == 1


@pytest.mark.slow
def test_short_tasks_spread_over_runners_and_each_runs_once(serve, further_runners, tmp_path):
    server = serve("--cpus", "2", env=further_runners)
    (ran := tmp_path / "ran").touch()
    job_id = server.submit(command=["sh", "-c", f"echo $BATCH_TASK_INDEX $PPID >> {ran}"], task_count=1_000_000)

    def column(number):
        return ran.read_text().split()[number::2]

    until(lambda: len(set(column(1))) > 1)
    server.cancel(job_id)

    assert server.wait(job_id).tasks.succeeded <= len(set(column(0))) == len(column(0))
