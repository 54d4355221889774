"""Preemption evicts the least that frees enough, and nothing unless the waiting job then starts."""

import pytest

from batchctl.core import cycle
from batchctl.core.inputs import jobs, limits, submit
from batchctl.core.inputs.attempts import on_report
from batchctl.core.model.cluster import Capacity, Cluster, Node
from batchctl.core.model.decision import Stop
from batchctl.core.model.declared import Limit
from batchctl.core.model.records import FailureKind
from batchctl.core.model.reports import Ended, Started
from batchctl.core.scheduler.wait_reasons import wait_reason
from batchctl.core.state.state import State
from batchctl.spec.spec import JobSpec, Policy, Shape, Submission
from harness.simulated.cluster import ADMIN
from harness.simulated.store import Store


class Machines:
    def __init__(self, *cpus, gpus=0):
        nodes = {
            f"node{n}": Node(Capacity(one * 1000, gpus=tuple(map(str, range(gpus))))) for n, one in enumerate(cpus)
        }
        self.cluster, self.store, self.now, self.stopping = Cluster(nodes), Store(), 0, []
        self.restart()

    def restart(self):
        self.state = State(self.cluster, self.store.live_records())

    def submit(self, cpus=1, gpus=0, named=(), user="ann", **policy):
        policy = Policy(Shape(cpus * 1000, gpu_milli=int(gpus * 1000), named=named), **policy)
        job_id = submit.on_submit(self.state, Submission(JobSpec(policy=policy), user), lambda _: None, self.now)
        self.turn()
        return job_id

    def spot(self, cpus=1, priority=10, **more):
        return self.submit(cpus, priority=priority, preemptible=True, **more)

    def turn(self):
        """Returns the jobs of the attempts that start."""
        self.now += 1
        self.store.commit(decision := cycle.decide(self.state, self.now))
        self.stopping += [order.attempt_id for order in decision.orders if isinstance(order, Stop)]
        started = [attempt.id for attempts in decision.starts.values() for attempt in attempts]
        for attempt_id in started:
            on_report(self.state, Started(attempt_id, self.now, 1), self.now)
        return sorted(attempt_id.job_id for attempt_id in started)

    @property
    def evicted(self):
        return sorted(attempt_id.job_id for attempt_id in self.stopping)

    def let_go(self, count=None):
        for _ in range(count or len(self.stopping)):
            on_report(self.state, Ended(self.stopping.pop(), self.now, signal=15, stopped=True), self.now)
        return self.turn()

    def finish(self, job_id):
        for attempt in list(self.state.live[job_id].on_nodes.values()):
            on_report(self.state, Ended(attempt.id, self.now, 0), self.now)
        return self.turn()

    def why(self, job_id):
        return wait_reason(self.state, job_id, self.now).message


@pytest.mark.parametrize(
    ("sizes", "need", "evicted"),
    [([4, 1, 2, 1], 2, [2]), ([1, 4, 1], 2, [1, 1]), ([1, 1, 3, 5], 6, [1, 5]), ([3, 3, 4, 5], 7, [3, 4])],
)
def test_the_least_capacity_goes_and_then_the_fewest_tasks(sizes, need, evicted):
    machines = Machines(sum(sizes))
    size_of = {machines.spot(size): size for size in sizes}
    urgent = machines.submit(need)
    assert sorted(map(size_of.get, machines.evicted)) == evicted
    assert machines.let_go() == [urgent]


def test_of_equal_tasks_the_lowest_priority_goes_and_then_the_youngest():
    machines = Machines(3)
    _, younger, _ = machines.spot(), machines.spot(), machines.spot(priority=20)
    machines.submit()
    assert machines.evicted == [younger]


def test_only_what_holds_the_lacking_resource_goes():
    machines = Machines(8, gpus=1)
    _, with_gpu = machines.spot(), machines.spot(4, gpus=1)
    machines.submit(gpus=1)
    assert machines.evicted == [with_gpu]


def test_the_fractions_of_one_gpu_go_together():
    machines = Machines(8, gpus=2)
    machines.submit(gpus=0.5), machines.spot(gpus=0.5)
    halves = [machines.spot(gpus=0.5), machines.spot(gpus=0.5)]
    urgent = machines.submit(gpus=1)
    assert (machines.evicted, machines.let_go()) == (halves, [urgent])


def test_a_named_resource_is_freed_on_another_node():
    machines = Machines(1, 4)
    holder = machines.spot(named=(("licence", 3),))
    urgent = machines.submit(4, named=(("licence", 1),))
    assert (machines.evicted, machines.let_go()) == ([holder], [urgent])


def test_nothing_goes_for_an_equal_priority_or_until_it_would_be_enough():
    machines = Machines(3)
    firm, spot = machines.submit(), machines.spot(2)
    machines.submit(priority=10)
    urgent = machines.submit(3)
    assert not machines.evicted

    assert (machines.finish(firm), machines.evicted) == ([], [spot])
    assert machines.let_go() == [urgent]


def test_nothing_goes_if_a_job_ahead_would_keep_the_capacity():
    machines = Machines(4)
    machines.submit(2), machines.spot(2), machines.submit(4, priority=90), machines.submit(2, priority=80)
    assert not machines.evicted


def test_the_end_of_a_long_running_victim_does_not_let_a_job_ahead_take_the_capacity():
    machines = Machines(4)
    for job_id in (spot := machines.spot(2), machines.submit(2)):
        [slot] = machines.state.live[job_id].slots.values()
        machines.state.ledger.mark_long_running(slot, job_id)
    machines.submit(4, priority=90)
    urgent = machines.submit(2, priority=80)
    assert (machines.evicted, machines.let_go()) == ([spot], [urgent])


def test_a_job_ahead_that_waits_for_something_else_is_no_obstacle():
    machines = Machines(4, gpus=1)
    machines.submit(gpus=1)
    spot = machines.spot(3)
    machines.submit(gpus=1, priority=90)
    urgent = machines.submit(3, priority=80)
    assert (machines.evicted, machines.let_go()) == ([spot], [urgent])


def test_nothing_goes_beyond_the_waiting_users_limit():
    machines = Machines(4)
    limits.on_set(machines.state, "bob", Limit(cpu_milli=2000), 0)
    machines.spot(task_count=4)
    machines.submit(user="bob", task_count=10), machines.submit(user="bob")
    assert len(machines.evicted) == 2


def test_jobs_of_one_shape_do_not_wait_for_each_others_grace_periods():
    machines = Machines(4)
    machines.spot(task_count=4)
    urgent = [machines.submit() for _ in range(3)]
    assert (len(machines.evicted), machines.let_go()) == (3, urgent)


def test_the_capacity_is_kept_while_it_is_made_even_through_a_restart():
    machines = Machines(3)
    spot = machines.spot(task_count=3)
    urgent = machines.submit(2)
    assert machines.why(urgent) == f"waits for the preempted tasks of job {spot} to end"
    assert machines.why(spot) == f"is being preempted for job {urgent}, and is then queued again"

    assert machines.let_go(1) == []
    machines.restart()
    assert (machines.turn(), machines.evicted) == ([], [spot])
    assert machines.let_go() == [urgent]
    assert machines.why(spot).startswith(f"was preempted for job {urgent}, and needs 1 CPU")


def test_a_gang_goes_whole_and_starts_over_with_no_retries():
    machines = Machines(1, 1)
    gang = machines.spot(task_count=2, is_gang=True)
    urgent = machines.submit()
    assert (machines.evicted, machines.let_go(), machines.finish(urgent)) == ([gang] * 2, [urgent], [gang] * 2)
    failures = [one.failure.kind for one in machines.store.attempts.values() if one.failure]
    assert failures == [FailureKind.PREEMPTED] * 2


def test_a_gang_evicts_for_all_its_tasks_or_for_none():
    machines = Machines(2, 2)
    firm, _ = machines.submit(2), machines.spot(2)
    gang = machines.submit(task_count=3, is_gang=True)
    assert not machines.evicted
    machines.finish(firm)
    assert machines.let_go() == [gang] * 3


def test_a_small_victim_is_spared_if_a_large_one_has_to_go_anyway():
    machines = Machines(5)
    _, large = machines.spot(), machines.spot(4)
    machines.submit(task_count=3)
    assert machines.evicted == [large]


def test_lowering_a_running_jobs_priority_lets_a_waiting_one_evict_it():
    machines, licences = Machines(4), (("licence", 3),)
    holder = machines.spot(named=licences, priority=60)
    machines.submit(named=licences)
    jobs.on_update(machines.state, machines.state.live[holder].job, 10, None, ADMIN, 0)
    machines.turn()
    assert machines.evicted == [holder]
