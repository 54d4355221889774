"""`core` keeps its promises in a seeded simulation, and the simulation notices when it does not."""

import os
from collections import Counter

import pytest
from msgspec.structs import replace

from batchctl.core.controllers import dependencies, pools, services
from batchctl.core.inputs import jobs
from batchctl.core.model.events import ServiceEventType
from batchctl.core.model.transitions import TaskState
from batchctl.core.scheduler import job_prefetch, preemption
from batchctl.core.state.capacity import FreeCapacity
from batchctl.core.state.limits import Limits
from batchctl.core.state.live import LiveJob
from batchctl.core.state.queue import Queue
from batchctl.core.state.reservations import Reservations
from batchctl.core.state.state import State
from harness.simulated.jobs import Simulation
from harness.simulated.limits import LimitSimulation
from harness.simulated.pools import PoolSimulation
from harness.simulated.services import ServiceSimulation
from harness.simulated.users import UserSimulation

SEEDS = range(int(os.environ.get("BATCHCTL_SIMULATION_SEEDS", "12")))
STEPS = 2000
TIME_LIMIT = 15 * max(len(SEEDS), 4)


def simulate(kind=Simulation, seeds=SEEDS):
    seen = Counter()
    for seed in seeds:
        print("seed", seed)
        simulation = kind(seed)
        simulation.run(STEPS)
        seen += simulation.seen
    return seen


@pytest.mark.timeout(TIME_LIMIT)
@pytest.mark.slow
def test_every_promise_holds():
    seen = simulate()
    endings = {"succeeded", "cancelled", "exit_code", "lost", "job_timeout", "max_failures", "dependency"}
    assert seen.keys() >= {*endings, "never_queued", "prefetched", "drained", "gang", "Recall", "Stop", "Pass"}
    assert seen.keys() >= {"reserved", "timed out", "prefetched job"}


@pytest.mark.timeout(TIME_LIMIT)
def test_every_promise_holds_with_pools():
    seen = simulate(PoolSimulation, SEEDS[::2])
    of_pools = {"created", "resized", "idle", "woken", "stopped,", "removed", "recycled"}
    assert seen.keys() >= {*of_pools, "succeeded", "worker_reported", "crash_loop", "pool_deleted", "prefetched"}


@pytest.mark.timeout(TIME_LIMIT)
@pytest.mark.slow
def test_every_promise_holds_with_services():
    seen = +simulate(ServiceSimulation, SEEDS[::2])
    assert seen.keys() >= {*ServiceEventType, "routed", "displaced", "service_deleted"}


@pytest.mark.timeout(TIME_LIMIT)
def test_every_promise_holds_with_os_users():
    assert (+simulate(UserSimulation, SEEDS[::4])).keys() >= {"assigned", "refused", "succeeded"}


@pytest.mark.timeout(TIME_LIMIT)
@pytest.mark.slow
def test_every_promise_holds_with_limits_and_preemption():
    assert simulate(LimitSimulation, SEEDS[::3]).keys() >= {"preempted", "evicted for", "over the limit"}


@pytest.mark.parametrize(
    ("owner", "method", "fault", "finding"),
    [
        (Limits, "slots_left", lambda *_: 99, "passes their limit"),
        (preemption, "_may_evict", lambda slot, _: not slot.is_being_stopped, "not preemptible|no higher priority"),
    ],
)
def test_a_planted_fault_of_limits_or_preemption_is_caught(monkeypatch, owner, method, fault, finding):
    monkeypatch.setattr(owner, method, fault)
    with pytest.raises(AssertionError, match=finding):
        simulate(LimitSimulation)


def gpus_that_are_never_taken(patch):
    take = FreeCapacity.take
    patch.setattr(FreeCapacity, "take", lambda free, node, gpus, shape, times=1: take(free, node, (), shape, times))


def dependencies_that_are_always_met(patch):
    patch.setattr(dependencies, "is_met", lambda condition, ended: True)


def a_cursor_that_forgets_cancelled_tasks(patch):
    patch.setattr(LiveJob, "task_after", lambda live, index: live.indexes.first_from(index + 1))


def a_restart_that_forgets_who_runs(patch):
    load = State.__init__

    def load_badly(state, nodes, records, *rest):
        attempts = [replace(attempt, state=TaskState.PENDING, slot=None) for attempt in records.attempts]
        load(state, nodes, replace(records, attempts=attempts), *rest)

    patch.setattr(State, "__init__", load_badly)


def a_cancelled_task_without_its_event(patch):
    def cancel_silently(state, attempt, now):
        state.put_attempt(replace(attempt, state=TaskState.CANCELLED))

    patch.setattr(jobs, "cancel_attempt", cancel_silently)


def prefetched_jobs_that_are_never_recalled(patch):
    patch.setattr(job_prefetch, "recall", lambda state, live: None)


def reservations_that_never_time_out(patch):
    patch.setattr(Reservations, "_time_out", lambda reservations, reservation: False)


def parked_jobs_that_are_never_woken(patch):
    patch.setattr(Queue, "wake", lambda queue, cause: None)


@pytest.mark.parametrize(
    ("plant", "finding"),
    [
        (gpus_that_are_never_taken, "over-committed"),
        (dependencies_that_are_always_met, "dependency broke"),
        (a_cursor_that_forgets_cancelled_tasks, "final state changed"),
        (a_restart_that_forgets_who_runs, "twice|over-committed|final state changed|do not replay"),
        (a_cancelled_task_without_its_event, "do not replay"),
        (prefetched_jobs_that_are_never_recalled, "will start|is overtaken|is stuck"),
        (reservations_that_never_time_out, "stays idle"),
        (parked_jobs_that_are_never_woken, "waits for nothing|fits beside|without a reason"),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, plant, finding):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=finding):
        simulate()


def test_a_planted_fault_of_services_is_caught(monkeypatch):
    observed = services.Observed
    monkeypatch.setattr(services, "Observed", lambda **fields: replace(observed(**fields), in_use=()))
    with pytest.raises(AssertionError, match="a replica in use is stopped"):
        simulate(ServiceSimulation)


def test_a_planted_fault_of_pools_is_caught(monkeypatch):
    observed = pools.Observed
    monkeypatch.setattr(pools, "Observed", lambda **fields: replace(observed(**fields), busy={}))
    with pytest.raises(AssertionError, match="two tasks at once"):
        simulate(PoolSimulation)
