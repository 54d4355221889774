"""Which GPUs the scheduler grants while their models, memory and outside users differ, and what is accounted."""

import random
from collections import Counter

import pytest

from batchctl.core import accounting
from batchctl.core.cycle import decide
from batchctl.core.inputs import nodes
from batchctl.core.inputs.attempts import on_report
from batchctl.core.inputs.submit import on_submit
from batchctl.core.model.cluster import Capacity, Cluster, Gpu, GpuProcess, Node
from batchctl.core.model.decision import LiveRecords
from batchctl.core.model.reports import Ended, Started
from batchctl.core.scheduler.wait_reasons import wait_reason
from batchctl.core.state.state import State
from batchctl.spec.spec import JobSpec, Policy, Shape, Submission

SIZES = {"0": ("H100", 80), "1": ("H100", 80), "2": ("T4", 16), "3": ("T4", 16)}


def cluster(used_outside=(), is_stale=False):
    outside = {gpu_id: (GpuProcess(1, "ann"),) for gpu_id in used_outside}
    gpus = {one: Gpu(model, size, size, 0, outside.get(one, ()), is_stale) for one, (model, size) in SIZES.items()}
    return Cluster({"box": Node(Capacity(8000, 0, tuple(SIZES)), gpus=gpus)})


def submit(state, tasks=1, **shape):
    spec = JobSpec(policy=Policy(Shape(**shape), task_count=tasks))
    return on_submit(state, Submission(spec, "bob"), lambda _: None, 0)


def started(state):
    return set(decide(state, 0).starts)


def test_a_job_keeps_its_cpus_while_its_gpus_are_checked():
    state = State(cluster(is_stale=True), LiveRecords())
    first, _ = submit(state, cpu_milli=8000, gpu_milli=1000), submit(state)
    assert not started(state)
    nodes.on_cluster(state, cluster())
    assert started(state) == {first}


def test_a_job_that_waits_for_one_model_or_for_an_outsider_keeps_nothing_else_idle():
    state = State(cluster(used_outside="3"), LiveRecords())
    submit(state, gpu_milli=500, gpu_type="H100")
    assert started(state)
    submit(state, cpu_milli=8000, gpu_milli=2000, gpu_type="T4")
    submit(state, gpu_milli=2000, gpu_type="H100")
    last = submit(state, gpu_milli=1000, gpu_type="T4")
    assert started(state) == {last}


@pytest.mark.parametrize("seed", range(3))
def test_every_task_gets_suitable_gpus_and_is_accounted_for_once(seed):
    chance, state = random.Random(seed), State(cluster(), LiveRecords())
    running, outside, granted, accounted = {}, [], 0.0, 0.0
    for now in range(1, 2000):
        if now < 200:
            kind = {"gpu_type": chance.choice(["", "T4", "H100"]), "gpu_memory": chance.choice([0, 0, 10])}
            submit(state, chance.choice([1, 3]), gpu_milli=chance.choice([250, 500, 1000, 2000]), **kind)
        if now % 10 == 0:
            nodes.on_cluster(state, cluster(outside := chance.sample(list(SIZES), chance.choice([0, 0, 1, 2]))))
        for attempt_id in chance.sample(list(running), min(len(running), 2)):
            _, shape, start = running.pop(attempt_id)
            on_report(state, Ended(attempt_id, now, exit_code=0), now)
            granted += (now - start) * shape.gpu_milli / 1000
        decision = decide(state, now)
        accounted += sum(usage.gpus_granted for usage in accounting.usage_ended_in(decision).values())
        for job_id, attempts in decision.starts.items():
            shape = decision.jobs[job_id].policy.shape
            for attempt in attempts:
                assert all(one not in outside and shape.gpu_type in ("", SIZES[one][0]) for one in attempt.slot.gpus)
                running[attempt.id] = attempt.slot.gpus, shape, now
                on_report(state, Started(attempt.id, now, pid=1), now)
        asked = sum((Counter(dict.fromkeys(gpus, shape.gpu_memory)) for gpus, shape, _ in running.values()), Counter())
        assert all(memory <= SIZES[gpu_id][1] for gpu_id, memory in asked.items())
        waiting = [job_id for job_id, live in state.live.items() if live.wants_a_slot]
        assert all(wait_reason(state, job_id, now) for job_id in waiting[:3])
    assert not state.live
    assert accounted == pytest.approx(granted)
