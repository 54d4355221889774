"""Work that fits runs unless it would delay a blocked job, and no blocked job idles the machine for long or starves."""

import math
import random
import sys
from collections import defaultdict

import pytest

from batchctl.core import cycle
from batchctl.core.controllers import pools
from batchctl.core.inputs import jobs, limits, nodes
from batchctl.core.inputs.attempts import on_report
from batchctl.core.inputs.submit import on_submit
from batchctl.core.model.cluster import Capacity, Cluster, Node
from batchctl.core.model.decision import LiveRecords
from batchctl.core.model.reports import Ended, Started
from batchctl.core.scheduler.wait_reasons import wait_reason
from batchctl.core.state.state import State
from batchctl.spec.spec import Dependency, JobSpec, Policy, PoolRules, Requirement, Shape, Submission
from harness.simulated.cluster import ADMIN
from harness.simulated.pools import pool_submission

TIMEOUT = 600
LICENCE = (("licence", 1),)


class Timeline:
    """Runs each task for as long as its job is set to take, in simulated seconds."""

    def __init__(self, cpus=4, gpus=0, node_count=1, licences=1, timeout=TIMEOUT):
        offer = Capacity(cpus * 1000, memory=10**9, gpus=tuple(map(str, range(gpus))))
        cluster = Cluster({f"n{n}": Node(offer, {"name": f"n{n}"}) for n in range(node_count)}, is_fixed=False)
        self.state = State(cluster, LiveRecords(totals={"licence": licences}), timeout)
        self.now, self.takes, self.ends, self.starts = 0, defaultdict(lambda: math.inf), {}, defaultdict(list)

    def submit(self, cpus=1, takes=math.inf, timeout=None, user="ann", shape=None, **policy):
        spec = JobSpec(policy=Policy(Shape(round(cpus * 1000), **shape or {}), **policy), timeout=timeout, grace=0)
        job_id = on_submit(self.state, Submission(spec, user), self.find, self.now)
        self.takes[job_id] = takes
        return job_id

    def find(self, job_id):
        return self.state.live[job_id].job

    def run(self, until=None):
        while True:
            for job_id, attempts in cycle.decide(self.state, self.now).starts.items():
                for attempt in attempts:
                    on_report(self.state, Started(attempt.id, self.now, 1), self.now)
                    self.starts[job_id].append(self.now)
                    self.ends[attempt.id] = self.now + self.takes[job_id]
            following = min([*self.ends.values(), cycle.next_deadline(self.state, self.now) or math.inf])
            if until is None or following > until:
                self.now = until or self.now
                return
            self.now = following
            for attempt_id in [one for one, end in self.ends.items() if end <= self.now]:
                on_report(self.state, Ended(attempt_id, self.ends.pop(attempt_id), 0), self.now)

    def started(self, *job_ids):
        return [self.starts[job_id][0] if self.starts[job_id] else None for job_id in job_ids]

    def why(self, job_id):
        return wait_reason(self.state, job_id, self.now).message


def test_capacity_idles_behind_a_task_with_no_limit_until_the_timeout_and_is_reserved_again_when_that_ends():
    line = Timeline()
    endless, large, small = line.submit(takes=5000), line.submit(4, takes=1), line.submit(takes=70, task_count=10**6)
    line.run(until=60)
    assert line.why(small) == f"would fit, but job {large} is ahead and has reserved the capacity; that times out in 9m"

    line.run(until=1000)
    assert f"job {endless} holds some and has no time limit; reservation_timeout has passed" in line.why(large)
    line.run(until=6000)
    assert line.started(small, large) == [TIMEOUT, 5010]


def test_many_blocked_jobs_do_not_each_idle_the_machine_behind_the_same_task():
    line = Timeline()
    line.submit(0.1)
    small = line.submit(takes=1, priority=1)
    for number in range(20):
        line.submit(4, shape={"memory": number + 1}, priority=50 + number)
        line.run(until=line.now + 100)
    assert line.started(small) == [TIMEOUT]


def test_a_smaller_job_still_reserves_beside_a_task_that_never_ends():
    line = Timeline()
    line.submit()
    line.submit(4)
    line.submit(takes=70, task_count=10**6, priority=1)
    line.run(until=1000)
    medium = line.submit(3, takes=1)
    line.run(until=2000)
    assert line.started(medium) == [1020]


def test_a_large_job_does_not_starve_behind_tasks_that_each_outlast_the_timeout():
    line = Timeline()
    for quarter in range(4):
        line.submit(takes=900 * (quarter + 1))
    large, _ = line.submit(4, takes=1), line.submit(takes=3600, task_count=10**6)
    line.run(until=24 * 3600)
    assert line.starts[large]


def test_nothing_is_reserved_behind_a_pool():
    line = Timeline()
    pools.on_create(line.state, pool_submission(PoolRules("p"), 1), 0)
    large, small = line.submit(4), line.submit()
    line.run()
    assert line.started(small) == [0]
    assert line.why(large) == "needs 4 CPUs; 2 of 4 are free; pool p holds some"


def test_a_job_that_fits_beside_a_pool_names_the_task_behind_which_it_timed_out():
    line = Timeline()
    pools.on_create(line.state, pool_submission(PoolRules("p"), 1), 0)
    line.run()
    endless, large = line.submit(), line.submit(3)
    line.run(until=TIMEOUT + 1)
    assert f"job {endless} holds some and has no time limit" in line.why(large)


def test_a_reservation_behind_a_time_limit_lasts_and_lets_through_what_ends_in_time():
    line = Timeline()
    line.submit(takes=5000, timeout=5000)
    large, unlimited, long = line.submit(4, takes=1), line.submit(takes=1), line.submit(takes=1, timeout=5001)
    short = line.submit(3, takes=2000, timeout=2000, task_count=3)
    line.run(until=4400)
    assert "it starts within 10m, and a task whose --timeout and --grace add up to less than 10m" in line.why(long)
    line.run(until=6000)
    assert line.started(large, unlimited, long) == [5000, 5001, 5001]
    assert line.starts[short] == [0, 2000, 5002]


@pytest.mark.parametrize("scarce", [{"named": LICENCE}, {"gpu_milli": 1000}], ids=["a licence", "a GPU"])
def test_any_number_of_shapes_that_wait_for_one_thing_neither_block_small_jobs_nor_expose_a_large_one(scarce):
    line = Timeline(cpus=8, gpus=1)
    line.submit(shape=scarce)
    for number in range(200):
        line.submit(1 + number / 100, shape={**scarce, "memory": number})
    small = line.submit(7, takes=10, shape={"memory": 1})
    line.run(until=1)
    assert line.started(small) == [0]

    line.submit(takes=30)
    large, _ = line.submit(7, takes=1), line.submit(takes=7, task_count=10**6)
    line.run(until=100)
    assert line.started(large) == [40]


def test_a_gang_that_waits_for_gpus_leaves_the_cpus_that_their_holders_will_free():
    line = Timeline(cpus=8, gpus=4)
    line.submit(shape={"gpu_milli": 1000}, task_count=4)
    line.submit(shape={"gpu_milli": 1000}, task_count=4, is_gang=True)
    small = line.submit(task_count=4)
    line.run()
    assert line.starts[small] == [0] * 4


@pytest.mark.parametrize("has_limits", [False, True], ids=["no limits", "limits"])
@pytest.mark.slow
def test_no_later_job_delays_the_first_blocked_one(has_limits):
    def start_of_first_blocked(seed, later_jobs):
        chance, line = random.Random(seed), Timeline(cpus=8, gpus=3, licences=3, timeout=math.inf)

        def submit():
            takes, pick = chance.randint(1, 100), chance.choice
            shape = {"memory": pick([0, 10**8, 5 * 10**8]), "gpu_milli": pick([0, 0, 0, 300, 700, 1000, 2000])}
            shape["named"] = pick([(), (), LICENCE])
            count = pick([1, 1, 1, 2])
            timeout = takes if has_limits else None
            return line.submit(pick([0.5, 1, 2, 4]), takes, timeout, shape=shape, task_count=count, is_gang=count > 1)

        blocked = None
        while blocked is None or line.starts[blocked]:
            blocked = submit()
            line.run()
        later = [submit() for _ in range(later_jobs)]
        line.run(until=1000)
        overtaken.append(0 in line.started(*later))
        return line.started(blocked)

    overtaken = []
    for seed in range(100):
        assert start_of_first_blocked(seed, 12) == start_of_first_blocked(seed, 0), seed
    assert sum(overtaken) > 20


def calls_in(work):
    calls = []
    sys.setprofile(lambda *_: calls.append(1))
    work()
    sys.setprofile(None)
    return len(calls)


def a_lock_of_its_own(line, number):
    limits.on_set_total(line.state, f"lock{number}", 1)
    job_id = line.submit(shape={"named": ((f"lock{number}", 1),)})
    limits.on_set_total(line.state, f"lock{number}", 0)
    return job_id


def on(node):
    return {"require": (Requirement("name", (node,)),)}


WAITS = {
    "licence": lambda line, n: line.submit(shape={"named": LICENCE, "memory": n}),
    "memory": lambda line, n: line.submit(1 + n % 7 / 10, shape={"memory": 6 * 10**8 + n, **on("n0")}),
    "GPUs": lambda line, n: line.submit(shape={"gpu_milli": 1000, "memory": n}),
    "drain": lambda line, n: line.submit(shape={"memory": n, **on("n1")}),
    "labels": lambda line, n: line.submit(shape=on(f"absent{n}")),
    "locks": a_lock_of_its_own,
    "gangs": lambda line, n: line.submit(shape={"memory": n}, is_gang=True, task_count=65 + n % 100),
}


@pytest.mark.parametrize("waits", [*([one] for one in WAITS), list(WAITS)], ids="+".join)
def test_a_commit_takes_about_as_many_steps_however_many_shapes_wait(waits):
    def calls_for_a_job(waiting):
        line = Timeline(cpus=64, gpus=1, node_count=2)
        nodes.on_drain(line.state, "n1", None)
        line.submit(shape={"named": LICENCE, "memory": 5 * 10**8, "gpu_milli": 1000})
        for number in range(waiting):
            WAITS[waits[number % len(waits)]](line, number)
        for _ in range(3):
            line.run()
        job_id = line.submit(takes=1)
        calls = calls_in(lambda: line.run(until=2))
        assert line.started(job_id) == [0]
        return calls

    assert calls_for_a_job(2000) < 2.5 * calls_for_a_job(200)


def test_an_idle_pool_adds_no_steps_to_other_jobs_commits():
    def calls_for_a_job(workers):
        line = Timeline(cpus=1000)
        pools.on_create(line.state, pool_submission(PoolRules("p"), workers), 0)
        for _ in range(2):
            line.run()
        line.submit(takes=1)
        return calls_in(lambda: line.run(until=2))

    assert calls_for_a_job(500) < 1.2 * calls_for_a_job(5)


def test_settling_a_job_with_many_dependencies_takes_a_few_steps_for_each():
    line = Timeline()
    first = [line.submit(held=True) for _ in range(1000)]
    follower = line.submit(after=tuple(Dependency(job_id, "finished") for job_id in first))
    jobs.on_cancel(line.state, first, ADMIN, 0)
    steps = []
    sys.settrace(lambda *_: lambda *_: steps.append(1))
    line.run()
    sys.settrace(None)
    assert line.starts[follower]
    assert len(steps) < 200 * len(first)
