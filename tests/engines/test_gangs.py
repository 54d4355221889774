"""Gangs, barriers and drains, on both engines."""

import pytest

from batchctl.core import cycle
from batchctl.core.inputs import submit
from batchctl.core.inputs.attempts import on_report
from batchctl.core.model.cluster import Capacity, Cluster, Node
from batchctl.core.model.decision import Pass
from batchctl.core.model.reports import AtBarrier
from batchctl.core.state.state import LiveRecords, State
from batchctl.spec.spec import JobSpec, Policy, Submission
from batchctl.v1 import job_service_pb2 as pb
from harness.conditions import is_alive, until
from harness.server import cause_of, counts_of, refused, state_of

pytestmark = pytest.mark.on_both_engines

AT_ONCE = {"seconds": 0}
BARRIER = {"barrier": {"name": "all here"}}


def causes(server, job_id):
    return [(one.task_index, one.attempt, cause_of(one)) for one in server.attempts(job_id)]


def test_the_tasks_of_a_gang_know_each_other(server):
    job = server.submit('env; echo hosts=$(cat "$BATCH_HOSTS_FILE")', gang=3)
    assert server.outcome(job) == "SUCCEEDED"
    lines = [server.log(job, task_index=rank).decode().splitlines() for rank in range(3)]
    seen = [dict(line.split("=", 1) for line in own if "=" in line) for own in lines]
    assert [(own["NODE_RANK"], own["SKYPILOT_NODE_RANK"]) for own in seen] == [("0", "0"), ("1", "1"), ("2", "2")]
    assert len({own["MASTER_PORT"] for own in seen}) == 1
    expected = {"MASTER_ADDR": "127.0.0.1", "NUM_NODES": "3", "WORLD_SIZE": "3", "SKYPILOT_NUM_NODES": "3"}
    assert all(own.items() >= {**expected, "hosts": "127.0.0.1 127.0.0.1 127.0.0.1"}.items() for own in seen)


def test_a_gang_starts_whole_or_not_at_all(server, new_gate):
    first, second = new_gate(), new_gate()
    one = server.submit(first, gang=3, resources={"cpus": 16})
    other = server.submit(second, gang=3, resources={"cpus": 16})
    first.wait_until_reached(3)
    assert server.why(other) == ("RESOURCES", "needs capacity for 3 tasks at once; 1 would fit")
    assert server.attempts(other) == []
    first.open()
    second.wait_until_reached(3)
    second.open()
    assert (server.outcome(one), server.outcome(other)) == ("SUCCEEDED", "SUCCEEDED")


def test_one_failure_stops_the_gang_and_is_named_as_the_cause(server, gate, new_gate):
    trigger = new_gate()
    job = server.submit(f"if [ $NODE_RANK = 1 ]; then {trigger}; exit 7; fi; {gate}", gang=3)
    bystanders = gate.wait_until_reached(2)
    trigger.open()
    ended = server.wait(job)
    assert (state_of(ended), ended.failure.message) == ("FAILED", "task 1: exited with code 7")
    assert causes(server, job) == [(0, 0, "GANG"), (1, 0, "EXIT_CODE"), (2, 0, "GANG")]
    assert not any(map(is_alive, bystanders))


def test_a_gang_is_retried_as_one_even_where_a_task_had_succeeded(server, tmp_path):
    script = f"""
        if [ $NODE_RANK = 0 ]; then echo $$ > {tmp_path}/first; exit; fi
        until [ -s {tmp_path}/first ] && ! kill -0 $(cat {tmp_path}/first); do sleep 0.01; done
        [ $BATCH_TASK_RETRY_ATTEMPT = 1 ]"""
    job = server.wait(server.submit(script, gang=2, retries=1, retry_delay=AT_ONCE))
    assert counts_of(job) == {"total": 2, "succeeded": 2, "retried": 2}
    assert [cause for _, _, cause in causes(server, job.job_id)] == ["UNSPECIFIED"] * 2 + ["EXIT_CODE", "UNSPECIFIED"]


def test_retry_runs_all_of_a_gang_again(server):
    failed = server.wait(server.submit(steps=[BARRIER, {"run": "exit $NODE_RANK"}], task_count=2))
    again = server.jobs.RetryJob(pb.RetryJobRequest(job_id=failed.job_id)).job
    assert server.wait(again.job_id).tasks.total == 2


def test_cancelling_one_task_cancels_the_gang(server, gate):
    job = server.submit(gate, gang=2)
    gate.wait_until_reached(2)
    server.cancel(job, task_index=1)
    assert counts_of(server.wait(job)) == {"total": 2, "cancelled": 2}


def test_no_task_passes_a_barrier_before_all_have_reached_it(server, tmp_path):
    arrive = {"run": f"sleep 0.$NODE_RANK; echo >> {tmp_path}/arrived"}
    job = server.submit(steps=[arrive, BARRIER, {"run": f"wc -l < {tmp_path}/arrived"}, BARRIER], task_count=3)
    assert server.outcome(job) == "SUCCEEDED"
    assert [server.log(job, task_index=rank) for rank in range(3)] == [b"3\n"] * 3
    assert server.job(job).spec.gang == 3


def test_a_task_that_dies_releases_those_at_the_barrier(server):
    job = server.submit(steps=[{"run": "exit $NODE_RANK"}, BARRIER, {"run": "echo past"}], task_count=2)
    assert server.wait(job).failure.message == "task 1: exited with code 1"
    assert server.log(job, task_index=0) == b""


def test_a_barrier_can_time_out(server, gate):
    steps = [{"run": f"[ $NODE_RANK = 0 ] || {{ {gate}; }}"}, BARRIER | {"timeout": {"nanos": 10**8}}]
    assert "at a barrier" in server.wait(server.submit(steps=steps, gang=2)).failure.message


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"gang": 2, "task_count": 3}, "gang: is 2 tasks, but the job has 3"),
        ({"gang": 2, "inputs": ["a"]}, "inputs: has 1 entries for 2 tasks"),
        ({"gang": -1}, "gang: must be 0 or more"),
        ({"gang": 5000}, "gang: must be from 1 to 1,024"),
        ({"gang": 2, "max_parallel": 1}, "max_parallel: means nothing in a gang"),
        ({"require": ["zone"]}, "require: 'zone' is not KEY=VALUE"),
        ({"require": ["zone=a", "zone=b"]}, "write zone=A,B"),
        ({"max_per_node": -1}, "max_per_node: must be 0 or more"),
        ({"placement": 9}, "placement: 9 is not one of its values"),
    ],
)
def test_what_cannot_be_meant_is_refused(server, fields, words):
    with refused("INVALID_ARGUMENT", words):
        server.submit("true", **fields)


def test_a_task_that_missed_the_order_to_pass_a_barrier_gets_it_again():
    state = State(Cluster({"node": Node(Capacity(2000))}), LiveRecords())
    submit.on_submit(state, Submission(JobSpec(policy=Policy(task_count=2, is_gang=True)), "ann"), lambda _: None, 0)
    one, other = (attempt.id for attempt in cycle.decide(state, 0).starts[1])

    def orders_after(attempt_id, step):
        on_report(state, AtBarrier(attempt_id, step), 0)
        return state.take_decision().orders

    assert orders_after(one, 1) == []
    assert orders_after(other, 1) == [Pass(one, 1), Pass(other, 1)]
    assert orders_after(other, 1) == [Pass(other, 1)]
    assert orders_after(one, 3) == orders_after(one, 1) == []
    assert orders_after(other, 3) == [Pass(one, 3), Pass(other, 3)]


@pytest.fixture
def node(server):
    name = until(server.nodes)[0].name
    yield name
    server.undrain(name)


def test_a_drained_node_finishes_its_work_and_gets_no_more(server, node, gate):
    running = server.submit(gate)
    gate.wait_until_reached()
    server.drain(node)
    waiting = server.submit("true")
    assert server.node_states() == {node: "DRAINING"}
    gate.open()
    assert server.outcome(running) == "SUCCEEDED"
    assert server.why(waiting)[0] == "DRAINING"
    server.undrain(node)
    assert server.outcome(waiting) == "SUCCEEDED"


@pytest.mark.parametrize("gang", [0, 2])
def test_at_the_deadline_work_is_requeued_with_no_retry_spent(server, node, gate, gang):
    script = f"{gate}; [ $BATCH_TASK_INDEX = 1 -o $BATCH_TASK_RETRY_ATTEMPT = 2 ]"
    job = server.submit(script, gang=gang, retries=1, retry_delay=AT_ONCE)
    first = gate.wait_until_reached(gang or 1)
    server.drain(node, deadline={"nanos": 10**8})
    until(lambda: server.why(job)[0] == "DRAINING")
    assert not any(map(is_alive, first))
    gate.open()
    server.undrain(node)
    assert server.outcome(job) == "SUCCEEDED"
    assert causes(server, job)[:3] == [(0, 0, "DRAINED"), (0, 1, "EXIT_CODE"), (0, 2, "UNSPECIFIED")]


def test_an_unknown_node_cannot_be_drained(server):
    with refused("NOT_FOUND", "no node 'nowhere'"):
        server.drain("nowhere")


def test_run_shows_the_output_of_a_gangs_first_task(server):
    assert server.cli("run", "--gang", 2, "-c", "echo rank $NODE_RANK").stdout == "rank 0\n"
    assert "runs the gang again" in server.cli("run", "--gang", 2, "-c", "exit $NODE_RANK", code=100).stderr
