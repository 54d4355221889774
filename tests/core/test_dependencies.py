"""Dependencies of every kind hold in the simulation, through crashes, cancels and requeues."""

from collections import Counter

import pytest
from msgspec.structs import replace

from batchctl.core.inputs import submit
from batchctl.errors import Invalid
from batchctl.spec import limits
from batchctl.spec.spec import Condition, Dependency, JobSpec, Policy, Submission
from harness.simulated.dependencies import DependencySimulation


def test_every_promise_holds_with_dependencies_and_requeues():
    seen = Counter()
    for seed in range(4):
        print("seed", seed)
        simulation = DependencySimulation(seed)
        simulation.run(2000)
        seen += simulation.seen

    assert seen.keys() >= {"requeued", "dependency", *(f"after {condition}" for condition in Condition)}


def test_same_index_is_refused_if_too_many_tasks_have_ended_to_catch_up_with():
    simulation = DependencySimulation(0)
    state, many = simulation.state, Policy(task_count=10**6)
    first = submit.on_submit(state, Submission(JobSpec(policy=many), "a"), state.live_job, 0)
    state.put_job(replace(state.live_job(first), succeeded=limits.ENDED_COUNTERPARTS + 1))
    second = replace(many, after=(Dependency(first, Condition.SAME_INDEX),))

    with pytest.raises(Invalid, match="Wait for the whole job"):
        submit.on_submit(state, Submission(JobSpec(policy=second), "a"), state.live_job, 0)
