"""Nothing starves, and no operation grows with the queue."""

import sys

import pytest

from batchctl.core import cycle
from batchctl.core.inputs import limits, submit
from batchctl.core.inputs.attempts import on_report
from batchctl.core.model.cluster import Capacity, Cluster, Node
from batchctl.core.model.decision import LiveRecords
from batchctl.core.model.declared import Limit
from batchctl.core.model.reports import Ended, Started
from batchctl.core.scheduler.blocked_jobs import demand
from batchctl.core.state.limits import DEFAULT
from batchctl.core.state.state import State
from batchctl.spec.spec import JobSpec, Policy, Shape, Submission


class Machine:
    def __init__(self, cpus, half_life=None, records=None, now=0):
        cluster = Cluster({"node": Node(Capacity(cpus * 1000, memory=10**9))})
        self.state = State(cluster, records or LiveRecords(), half_life=half_life)
        self.running, self.stored, self.now = [], {}, now

    def submit(self, user, cpus=1, tasks=1, memory=0, priority=50):
        spec = JobSpec(policy=Policy(Shape(cpus * 1000, memory), priority, task_count=tasks))
        return submit.on_submit(self.state, Submission(spec, user), lambda _: None, 0)

    def turn(self):
        """Returns the jobs of the attempts that start."""
        decision = cycle.decide(self.state, self.now)
        self.stored |= decision.recent_use
        started = [attempt.id for attempts in decision.starts.values() for attempt in attempts]
        self.running += started
        return [attempt_id.job_id for attempt_id in started]

    def finish(self, job_id, seconds=60):
        attempt_id = next(attempt_id for attempt_id in self.running if attempt_id.job_id == job_id)
        self.running.remove(attempt_id)
        on_report(self.state, Started(attempt_id, 0, 1), 0)
        on_report(self.state, Ended(attempt_id, seconds, 0), 0)
        return self.turn()


def test_users_take_turns_on_a_single_slot():
    machine = Machine(cpus=1)
    anns, bobs = machine.submit("ann", tasks=99), machine.submit("bob", tasks=99)
    assert [machine.turn(), machine.finish(anns), machine.finish(bobs), machine.finish(anns)] == [[anns], [bobs]] * 2


def test_the_dominant_resource_decides_a_users_share():
    machine = Machine(cpus=6)
    anns, bobs = machine.submit("ann", tasks=99, memory=10**9 // 3), machine.submit("bob", tasks=99)
    assert sorted(machine.turn()) == [anns] * 2 + [bobs] * 4


def test_a_large_shape_keeps_its_place_when_its_reservation_lowers_a_rivals_share():
    machine = Machine(cpus=4)
    endless = machine.submit("bob", tasks=10**6)
    machine.submit("ann")
    machine.turn()
    large = machine.submit("ann", cpus=3)

    assert [machine.finish(endless) for _ in range(3)] == [[], [], [large]]


def calls_for_a_finish(waiting):
    machine, calls = Machine(cpus=2), []
    for number in range(waiting):
        machine.submit(f"user {number % (waiting // 10)}", memory=number)
    first, _ = machine.turn()
    sys.setprofile(lambda *_: calls.append(1))
    machine.finish(first)
    sys.setprofile(None)
    return len(calls)


def test_a_finish_takes_few_more_steps_in_a_long_queue_of_many_users_and_shapes():
    assert calls_for_a_finish(10_000) <= 1.5 * calls_for_a_finish(100)


def calls_beside_blocked_users(users, limit=None):
    """Each has a job that waits for memory, and a smaller share than the user whose tasks run."""
    machine, calls = Machine(cpus=4), []
    machine.submit("holder", memory=10**9)
    running = machine.submit("ann", tasks=99)
    machine.turn()
    for number in range(users):
        machine.submit(f"user {number}", memory=10**8)
    if limit:
        limits.on_set(machine.state, DEFAULT, limit, 0)
    machine.finish(running), machine.finish(running)
    sys.setprofile(lambda *_: calls.append(1))
    assert machine.finish(running) == [running]
    sys.setprofile(None)
    return len(calls)


@pytest.mark.parametrize("limit", [None, Limit(memory=10**7)])
def test_a_finish_does_not_visit_each_user_whose_jobs_are_blocked(limit):
    assert calls_beside_blocked_users(1000, limit) <= 2 * calls_beside_blocked_users(10, limit)


def test_recent_use_counts_fades_and_survives_a_restart():
    machine = Machine(cpus=4, half_life=60)
    heavy = machine.submit("ann", cpus=4)
    machine.turn()
    machine.finish(heavy)

    for now, of_ann in ((60, 1), (6000, 2)):
        later = Machine(cpus=4, half_life=60, records=LiveRecords(recent_use=machine.stored), now=now)
        anns, _ = later.submit("ann", tasks=9), later.submit("bob", tasks=9)
        assert later.turn().count(anns) == of_ann


def prefetching(limit):
    machine = Machine(cpus=8)
    limits.on_set(machine.state, "ann", limit, 0)
    array = machine.submit("ann", tasks=10**6)
    machine.turn()
    while len(machine.running) < 10:
        machine.finish(array, seconds=0.001)
    return machine, machine.state.live[array]


def test_prefetched_work_is_recalled_when_a_limit_is_lowered():
    machine, live = prefetching(Limit(cpu_milli=2000))
    assert len(live.slots) == 2
    limits.on_set(machine.state, "ann", Limit(cpu_milli=1000), 0)
    assert len(cycle.decide(machine.state, 0).orders) == len(live.on_nodes) - 2


def test_prefetched_work_gives_the_limit_up_to_a_job_that_is_ahead():
    machine, live = prefetching(Limit(cpu_milli=1000))
    urgent = machine.submit("ann", priority=90)
    assert [machine.finish(live.job.id, seconds=0.001) for _ in list(machine.running)][-1] == [urgent]


def test_no_node_is_asked_for_beyond_a_limit():
    machine = Machine(cpus=1)
    limits.on_set(machine.state, "ann", Limit(cpu_milli=3000), 0)
    machine.submit("ann", tasks=99), machine.submit("ann", tasks=99)
    machine.turn()
    assert [one.count for one in demand(machine.state)] == [2]
