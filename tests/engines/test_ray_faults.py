"""What must hold on a real Ray cluster when nodes, the head and the server come and go."""

import os
import signal

from batchctl.v1 import job_service_pb2 as pb
from harness.cli import Cli
from harness.conditions import is_alive, pids_running, until
from harness.server import Server, cause_of, state_of

AT_ONCE = {"seconds": 0}
DOWN = "Ray's head at 127.0.0.1:6379 is down (Connection refused)"


def test_a_dead_node_loses_its_attempts_and_leaves_no_process(cluster, serve, gate, tmp_path):
    cluster.start_head()
    doomed, _ = cluster.add_node(cpus=2), cluster.add_node(cpus=2)
    server = cluster.serve(serve)
    daemon = f"(setsid sleep 600 & echo $! > {tmp_path}/$BATCH_TASK_INDEX)"
    script = f"echo on attempt $BATCH_TASK_RETRY_ATTEMPT; {daemon}; {gate}"
    job = server.submit(script, task_count=6, lost_retries=1, retry_delay=AT_ONCE)
    gate.wait_until_reached(4)
    until(lambda: server.job(job).tasks.running == 4)
    victims = [attempt for attempt in server.attempts(job) if attempt.node.endswith(doomed)]
    until(lambda: all(server.log(job, task_index=victim.task_index) for victim in victims))
    pids = [pid for one in victims for pid in (one.pid, int((tmp_path / str(one.task_index)).read_text()))]

    cluster.kill_node(name=doomed)
    until(lambda: server.job(job).tasks.retried == 2)
    assert not any(map(is_alive, pids))
    assert server.node_states()[victims[0].node] == "DEAD"
    gate.open()
    assert server.outcome(job) == "SUCCEEDED"
    lost = [attempt for attempt in server.attempts(job) if cause_of(attempt) == "LOST"]
    assert [attempt.task_index for attempt in lost] == [victim.task_index for victim in victims]
    assert f"its node, {victims[0].node}, died" in lost[0].failure.message
    assert server.log(job, task_index=lost[0].task_index, attempt=0) == b"on attempt 0\n"


def test_tasks_outlive_the_server_the_driver_and_a_preemption(cluster, serve, new_gate):
    cluster.start_head()
    cluster.add_node(cpus=3, labels={"spot": "no"})
    spot = cluster.add_node(cpus=1, labels={"spot": "yes"})
    server, early, late = cluster.serve(serve), new_gate(), new_gate()
    ends_unwatched = server.submit(f"echo before; {early}; echo after; exit 7", require=["spot=yes"])
    steps = [{"run": f"[ $NODE_RANK = 0 ] || {{ {late}; }}"}, {"barrier": {}}, {"run": "echo past"}]
    gang = server.submit(steps=steps, gang=2, require=["spot=no"])
    [pid] = early.wait_until_reached()
    late.wait_until_reached()
    until(lambda: server.log(ends_unwatched))

    server.kill()
    early.open()
    until(lambda: not is_alive(pid))
    server.start()
    assert server.wait(ends_unwatched).exit_code == 7
    assert server.log(ends_unwatched) == b"before\nafter\n"
    [driver] = pids_running("batchctl.engines.ray.driver", str(server.home))
    os.kill(driver, signal.SIGKILL)
    late.open()
    assert server.outcome(gang) == "SUCCEEDED"
    assert [server.log(gang, task_index=rank) for rank in (0, 1)] == [b"past\n"] * 2

    gate = new_gate()
    job = server.submit(gate, task_count=4)
    gate.wait_until_reached(4)
    cluster.preempt(name=spot, seconds=11)
    until(lambda: server.job(job).tasks.retried)
    assert [state for name, state in server.node_states().items() if name.endswith(spot)] == ["DRAINING"]
    gate.open()
    assert server.outcome(job) == "SUCCEEDED"
    assert [cause_of(one) for one in server.attempts(job) if one.node.endswith(spot)] == ["DRAINED"]


def test_the_api_answers_while_ray_is_away_and_work_resumes(cluster, serve, gate):
    server = cluster.serve(serve)
    first = server.submit(gate)
    until(lambda: server.why(first) == ("ENGINE", f"waits for the engine: {DOWN}"))

    server.process.send_signal(signal.SIGSTOP)  # so that it first sees the cluster with its false version
    cluster.start_head()
    cluster.claim_version(version="2.0.0")
    server.process.send_signal(signal.SIGCONT)
    until(lambda: "another version, Ray 2.0.0" in server.why(first)[1])
    cluster.claim_version(version=None)
    cluster.add_node(cpus=1)
    [pid] = gate.wait_until_reached()
    server.wait_until_running(first)

    cluster.kill_head()
    second = server.submit("true")
    until(lambda: DOWN in server.why(second)[1])
    cluster.start_head()
    cluster.add_node(cpus=1)
    assert server.outcome(second) == "SUCCEEDED"
    assert cause_of(server.wait(first)) == "LOST"
    assert not is_alive(pid)


def test_the_autoscaler_grows_the_cluster_from_nothing_and_shrinks_it(cluster, serve, gate):
    cluster.start_autoscaling_head(node_types={"small": {"resources": {"CPU": 1}, "max_workers": 2}})
    server = cluster.serve(serve)
    huge = server.submit("true", resources={"cpus": 64})
    until(lambda: server.why(huge)[1].endswith("no node type can ever hold this"))

    job = server.submit(gate, task_count=5)
    assert server.why(job)[0] == "NODES_STARTING"
    gate.wait_until_reached(2)
    until(lambda: server.why(job)[0] == "RESOURCES")
    gate.open()
    assert server.outcome(job) == "SUCCEEDED"
    until(lambda: sorted(server.node_states().values()) == ["DEAD", "DEAD", "IDLE"])


def test_two_servers_leave_each_other_alone_and_nothing_behind(cluster, serve, gate, tmp_path):
    cluster.start_head()
    cluster.add_node(cpus=2)
    (tmp_path / "other").mkdir()
    one = cluster.serve(serve)
    other = cluster.serve(lambda *options, **how: Server(Cli(tmp_path / "other"), *options, **how))
    try:
        jobs = [server.submit(f"echo {word}; {gate}") for server, word in ((one, "one"), (other, "other"))]
        gate.wait_until_reached(2)
        one.kill()
        one.start()
        one.stop(kill=True)
        until(lambda: cluster.usage() == {"CPU": 1, "busy": 1})
        assert sum(map(is_alive, gate.pids)) == 1
        assert (other.state(jobs[1]), other.log(jobs[1])) == ("RUNNING", b"other\n")
    finally:
        other.stop(kill=True)
        other.cli.clean_up()
    until(lambda: cluster.usage() == {})
    assert not any(map(is_alive, gate.pids))
    until(lambda: not list(cluster.node_scratch.glob("batchctl-*")))


def test_its_own_ray_outlives_a_server_and_goes_with_the_last_task(network, serve, gate, cli):
    server = serve("--engine", "ray", "--cpus", "1", under=network.enter, is_open=False)
    job = server.submit(f"echo live; {gate}; exit 3")
    following = server.jobs.ReadLog(pb.ReadLogRequest(job_id=job, follow=True))
    assert next(piece.data for piece in following if piece.data) == b"live\n"
    server.wait_until_running(job)
    scratch = next(word for word in (server.home / "ray/head.json").read_text().split('"') if word.startswith("/tmp"))

    server.kill()
    refusal = cli("serve", "--listen", "127.0.0.1:0", code=125).stderr
    assert "the ray engine still has 1 task" in refusal
    server.start()
    gate.open()
    ended = server.wait(job)
    assert (state_of(ended), ended.exit_code) == ("FAILED", 3)
    server.stop()
    until(lambda: not pids_running(scratch))
    assert not os.path.exists(scratch)
