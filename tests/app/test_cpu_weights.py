"""The server weighs each OS user's cgroup by the CPUs that they hold."""

import asyncio
from types import SimpleNamespace

from batchctl.app.host.cpu_weights import CpuWeights
from batchctl.core import cycle
from batchctl.core.inputs import submit
from batchctl.core.model.cluster import Capacity, Cluster, Node
from batchctl.core.model.decision import LiveRecords
from batchctl.core.state.state import State
from batchctl.runner.processes.cgroup import Subtree
from batchctl.spec.spec import JobSpec, Policy, Shape, Submission


def test_a_users_weight_is_that_of_all_their_tasks(tmp_path):
    (weight := tmp_path / "user-ann/cpu.weight").parent.mkdir()
    weight.touch()
    state = State(Cluster({"node": Node(Capacity(8000))}), LiveRecords())
    for os_user in ("ann", "ann", "bob"):
        submission = Submission(JobSpec(policy=Policy(Shape(1500))), os_user, os_user=os_user)
        submit.on_submit(state, submission, lambda _: None, 0)

    async def weigh():
        CpuWeights(Subtree(tmp_path, tmp_path / "main"), SimpleNamespace(state=state)).after_commit(
            cycle.decide(state, 0)
        )
        async with asyncio.timeout(60):
            while not weight.read_text():  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    asyncio.run(weigh())
    assert weight.read_text() == "300"
