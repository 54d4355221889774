"""One commit on a large cluster does no work that is the product of its nodes and its jobs."""

from unittest import mock

from batchctl.core import cycle
from batchctl.core.inputs import submit
from batchctl.core.inputs.attempts import on_report
from batchctl.core.model.cluster import Capacity, Cluster, Node
from batchctl.core.model.decision import LiveRecords
from batchctl.core.model.reports import Ended, Started
from batchctl.core.scheduler.wait_reasons import wait_reason
from batchctl.core.state.capacity import NodeFree
from batchctl.core.state.state import State
from batchctl.spec.spec import JobSpec, Policy, Shape, Submission

NODES = 200
ONE_GPU = Policy(Shape(gpu_milli=1000))


def cluster_with(policies):
    node = Node(Capacity(4000, gpus=("0",)))
    state = State(Cluster({f"node{number}": node for number in range(NODES)}), LiveRecords())
    for policy in policies:
        submit.on_submit(state, Submission(JobSpec(policy=policy), "ann"), lambda _: None, 0)
    return state


def starts_of(state):
    return [attempt for attempts in cycle.decide(state, 0).starts.values() for attempt in attempts]


def finish(state, attempt, seconds):
    on_report(state, Started(attempt.id, 0, 1), 0)
    on_report(state, Ended(attempt.id, seconds, 0), 0)


def looks_at_nodes():
    return mock.patch.object(NodeFree, "usable_gpu_milli", autospec=True, side_effect=NodeFree.usable_gpu_milli)


def test_jobs_of_one_shape_do_not_each_go_through_the_full_nodes():
    state = cluster_with([ONE_GPU] * NODES)
    with looks_at_nodes() as look:
        assert len({attempt.slot.node for attempt in starts_of(state)}) == NODES
    assert look.call_count < 5 * NODES


def test_a_listing_of_jobs_that_wait_goes_through_the_nodes_once():
    state = cluster_with([ONE_GPU] * 2 * NODES)
    starts_of(state)
    with looks_at_nodes() as look:
        reasons = {wait_reason(state, job_id, 0).message for job_id in range(NODES + 1, 2 * NODES + 1)}
    assert all(reason.startswith("needs 1 GPU; 0 of 1") for reason in reasons)
    assert look.call_count < 5 * NODES


def test_the_node_that_is_named_as_the_likeliest_follows_the_free_capacity():
    state = cluster_with([Policy(task_count=4 * NODES), Policy(Shape(4000))])
    last = starts_of(state)[-1]
    assert "on node0," in wait_reason(state, 2, 0).message
    finish(state, last, seconds=60)
    assert f"1 of 4 is free on {last.slot.node}," in wait_reason(state, 2, 0).message


def test_each_slot_of_a_large_cluster_prefetches_less():
    state = cluster_with([Policy(task_count=1_000_000)])
    for attempt in starts_of(state)[:50]:
        finish(state, attempt, seconds=0.001)
    assert 4 * NODES < len(starts_of(state)) <= 8192
