"""What must hold on a real Ray cluster, behind a token, when nodes and servers come and go."""

import os
import signal
from functools import partial

import pytest

from harness.cli import Cli
from harness.clusters import ADDRESS, RayCluster
from harness.conditions import is_alive, pids_running, until
from harness.server import Server, cause_of

AT_ONCE = {"seconds": 0}
AGENTS_DIE = """import os, sys
sys.addaudithook(lambda event, details: event == "tempfile.mkdtemp" and "batchctl-node" in details[0] and os._exit(1))
"""
RUNNERS_DIE = """import os, sys
if "batchctl.runner" in sys.orig_argv:
    os.write(2, b"a library is missing\\n")
    os._exit(1)
"""


@pytest.fixture(scope="module")
def cluster(network):
    """A test may add a node, if it also ends it."""
    with RayCluster(network, has_token=True) as cluster:
        cluster.start_head()
        cluster.add_node(cpus=3, labels={"spot": "no"})
        yield cluster


def driver_of(server):
    [pid] = pids_running("batchctl.engines.ray.driver", str(server.home))
    return pid


def test_the_token_file_wins_and_nothing_is_uploaded_for_uv(cluster, serve, tmp_path):
    (uv := tmp_path / "uv").symlink_to("/bin/sh")
    (tmp_path / "run").write_text('"$@"; exit')  # Ray looks for an ancestor whose command starts with `uv run`.
    options = ("--engine", "ray", "--ray-address", ADDRESS, "--set", f"ray_token_file={cluster.token_file}")
    under = [*cluster.network.enter, uv, "run"]
    server = serve(*options, under=under, is_open=False, env={"RAY_AUTH_TOKEN": "another"})
    assert server.output_of("echo ran") == "ran\n"


def test_a_dead_node_loses_its_attempts_and_leaves_no_process(cluster, serve, gate, new_gate, tmp_path):
    doomed = cluster.add_node(cpus=3)
    server, gang_gate = cluster.serve(serve), new_gate()
    gang = server.submit(gang_gate, gang=2, max_per_node=1)
    gang_gate.wait_until_reached(2)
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
    assert cause_of(server.wait(gang)) == "LOST"
    assert sorted(map(cause_of, server.attempts(gang))) == ["GANG", "LOST"]
    until(lambda: not any(map(is_alive, pids + gang_gate.pids)))
    assert server.node_states()[victims[0].node] == "DEAD"
    assert [node.total.cpus for node in server.nodes() if node.name == victims[0].node] == [3]
    gate.open()
    assert server.outcome(job) == "SUCCEEDED"
    lost = [attempt for attempt in server.attempts(job) if cause_of(attempt) == "LOST"]
    assert [attempt.task_index for attempt in lost] == [victim.task_index for victim in victims]
    assert f"its node, {victims[0].node}, died" in lost[0].failure.message
    assert server.log(job, task_index=lost[0].task_index, attempt=0) == b"on attempt 0\n"


def test_tasks_outlive_the_server_the_driver_and_a_preemption(cluster, serve, new_gate):
    spot = cluster.add_node(cpus=1, labels={"spot": "yes"})
    server, early, late = cluster.serve(serve), new_gate(), new_gate()
    ends_unwatched = server.submit(f"echo before; {early}; echo after; exit 7", require=["spot=yes"])
    steps = [{"run": f"[ $NODE_RANK = 0 ] || {{ {late}; }}"}, {"barrier": {}}, {"run": "echo past"}]
    gang = server.submit(steps=steps, gang=2, require=["spot=no"])
    [pid] = early.wait_until_reached()
    late.wait_until_reached()
    until(lambda: server.log(ends_unwatched))
    server.cli("backup", "saved.db")

    server.kill()
    assert "are running" in server.cli("restore", "saved.db", code=125).stderr
    early.open()
    until(lambda: not is_alive(pid))
    server.start()
    assert server.wait(ends_unwatched).exit_code == 7
    assert server.log(ends_unwatched) == b"before\nafter\n"
    os.kill(driver_of(server), signal.SIGKILL)
    late.open()
    assert server.outcome(gang) == "SUCCEEDED"
    assert [server.log(gang, task_index=rank) for rank in (0, 1)] == [b"past\n"] * 2

    gate = new_gate()
    job = server.submit(gate, task_count=4)
    gate.wait_until_reached(4)
    cluster.preempt(name=spot, seconds=11)
    until(lambda: server.job(job).tasks.retried)
    assert next(state for name, state in server.node_states().items() if name.endswith(spot)) in ("DRAINING", "DEAD")
    gate.open()
    assert server.outcome(job) == "SUCCEEDED"
    assert [cause_of(one) for one in server.attempts(job) if one.node.endswith(spot)] == ["DRAINED"]
    cluster.kill_node(name=spot)


def test_a_restore_stops_the_tasks_that_its_backup_does_not_know(cluster, serve, gate):
    server = cluster.serve(serve)
    kept = server.wait(server.submit("echo kept")).job_id
    server.cli("backup", "saved.tar")
    unknown = server.submit(gate)
    [pid] = gate.wait_until_reached()
    server.kill()
    for path in server.home.glob("batchctl.db*"):
        path.unlink()

    server.cli("restore", "saved.tar")
    server.start()
    until(lambda: not is_alive(pid))
    assert server.log(kept) == b"kept\n"
    assert server.submit("true", hold=True) > unknown
    until(lambda: "CPU" not in cluster.usage())


def test_a_node_that_can_start_nothing_fails_its_jobs_until_it_is_repaired(cluster, serve):
    server = cluster.serve(serve)
    try:
        for damage, complaint in ((AGENTS_DIE, "a Ray worker going"), (RUNNERS_DIE, "(a library is missing)")):
            cluster.startup_file.write_text(damage)
            job = server.submit("true")
            assert cause_of(server.wait(job)) == "COULD_NOT_START"
            [attempt] = server.attempts(job)
            assert f"the node {attempt.node} cannot keep" in attempt.failure.message
            assert complaint in attempt.failure.message
    finally:
        cluster.startup_file.unlink()
    until(lambda: server.outcome(server.submit("true")) == "SUCCEEDED")  # Its last broken runner may take one more.


def test_two_servers_leave_each_other_alone_and_nothing_behind(cluster, serve, gate, tmp_path):
    (tmp_path / "other").mkdir()
    (token := tmp_path / "token").write_text("wrong")
    one, other_cli = cluster.serve(serve), Cli(tmp_path / "other")
    other = cluster.serve(partial(Server, other_cli), "--set", f"ray_token_file={token}")
    try:
        jobs = [
            server.submit(f"echo {word}; {gate}", require=["spot=no"])
            for server, word in ((one, "one"), (other, "other"))
        ]
        until(lambda: "wants another token" in other.why(jobs[1])[1])
        token.write_text(cluster.token_file.read_text())
        gate.wait_until_reached(2)
        until(lambda: other.state(jobs[1]) == "RUNNING" and other.log(jobs[1]))
        one.kill()
        assert one.cli.start("stop", "--kill", under=cluster.network.enter).wait() == 0
        until(lambda: cluster.usage() == {"CPU": 1, "busy": 1})
        assert sum(map(is_alive, gate.pids)) == 1
        assert (other.state(jobs[1]), other.log(jobs[1])) == ("RUNNING", b"other\n")

        gate.open()
        assert other.outcome(jobs[1]) == "SUCCEEDED"
        driver = driver_of(other)  # With it gone too, nobody has given back the idle slot or ended the agent.
        os.kill(driver, signal.SIGSTOP)
        other.kill()
        os.kill(driver, signal.SIGKILL)
        assert other_cli.start("stop", "--kill", under=cluster.network.enter).wait() == 0
    finally:
        other.stop(kill=True)
        other_cli.clean_up()
    until(lambda: cluster.usage() == {})
    until(lambda: not list(cluster.node_scratch.glob("batchctl-*")))
