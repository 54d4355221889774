"""Ray's head: when it is away or cannot be joined, when it scales the cluster, and when it is the server's own."""

import os
import signal

import pytest

from batchctl.v1 import job_service_pb2 as pb
from harness.clusters import RayCluster
from harness.conditions import is_alive, pids_running, until
from harness.server import cause_of, state_of

pytestmark = pytest.mark.timeout(360)  # Starting a cluster takes many seconds of CPU, and one test starts two.

DOWN = "Ray's head at 127.0.0.1:6379 is down (Connection refused)"
FOR_ANOTHER_CLUSTER = {"RAY_AUTH_TOKEN": "another", "RAY_OVERRIDE_RESOURCES": '{"CPU": 0}'}


@pytest.fixture
def cluster(network):
    """With nothing started yet. Ask for it before `serve`, so that it outlasts the servers."""
    with RayCluster(network) as cluster:
        yield cluster


def test_the_api_answers_while_ray_is_away_and_work_resumes(cluster, serve, gate):
    server = cluster.serve(serve)
    first, cancelled = server.submit(gate), server.submit(gate)
    server.cancel(cancelled)
    assert server.outcome(cancelled) == "CANCELLED"
    until(lambda: server.why(first) == ("ENGINE", f"waits for the engine: {DOWN}"))

    server.process.send_signal(signal.SIGSTOP)  # so that it first sees the cluster with its false version
    cluster.start_head()
    cluster.fake_version(version="2.0.0")
    server.process.send_signal(signal.SIGCONT)
    until(lambda: "another version, Ray 2.0.0" in server.why(first)[1])
    cluster.fake_version(version=None)
    cluster.add_node(cpus=1)
    [pid] = gate.wait_until_reached()
    server.wait_until_running(first)

    cluster.kill_head()
    second = server.submit(gate)
    until(lambda: DOWN in server.why(second)[1])
    cluster.start_head()
    cluster.add_node(cpus=1)
    server.wait_until_running(second)
    assert cause_of(server.wait(first)) == "LOST"
    assert not is_alive(pid)


def test_the_autoscaler_grows_the_cluster_from_nothing_and_shrinks_it(cluster, serve, gate):
    cluster.start_autoscaling_head(node_types={"small": {"resources": {"CPU": 1}, "max_workers": 2}})
    server = cluster.serve(serve)
    huge = server.submit("true", resources={"cpus": 64})
    until(lambda: server.why(huge)[1].endswith("no node type can ever hold this"))
    gang = server.submit("true", gang=3)
    until(lambda: server.why(gang)[1].endswith("the autoscaler cannot add capacity for all its tasks"))

    job = server.submit(gate, task_count=5)
    assert server.why(job)[0] == "NODES_STARTING"
    gate.wait_until_reached(2)
    until(lambda: server.why(job)[0] == "RESOURCES")
    gate.open()
    assert server.outcome(job) == "SUCCEEDED"
    server.cancel(gang)
    until(lambda: [state for state in server.node_states().values() if state != "DEAD"] == ["IDLE"])


def test_its_own_ray_outlives_a_server_and_goes_with_the_last_task(network, serve, gate, cli):
    server = serve("--engine", "ray", "--cpus", "1", under=network.enter, is_open=False, env=FOR_ANOTHER_CLUSTER)
    job = server.submit(f"echo live; {gate}; exit 3")
    following = server.jobs.ReadLog(pb.ReadLogRequest(job_id=job, follow=True))
    assert next(piece.data for piece in following if piece.data) == b"live\n"
    server.wait_until_running(job)
    scratch = next(word for word in (server.home / "ray/head.json").read_text().split('"') if word.startswith("/tmp"))

    server.kill()
    refusal = cli("serve", "--listen", "127.0.0.1:0", code=125).stderr
    assert "the ray engine still has 1 task" in refusal
    elsewhere = ("serve", "--listen", "127.0.0.1:0", "--engine", "ray", "--ray-address", "127.0.0.1:1")
    assert "own Ray still has 1 task" in cli.start(*elsewhere, under=network.enter).communicate()[1]
    server.start()
    gate.open()
    ended = server.wait(job)
    assert (state_of(ended), ended.exit_code) == ("FAILED", 3)
    server.stop()
    until(lambda: not pids_running(scratch))
    assert not os.path.exists(scratch)


def test_its_own_ray_says_why_it_does_not_start(network, serve, tmp_path):
    (scripts := tmp_path / "fake/ray/scripts").mkdir(parents=True)
    (scripts.parent / "__init__.py").touch()
    (scripts / "scripts.py").write_text("raise SystemExit('no room in /dev/shm')")
    server = serve("--engine", "ray", env={"PYTHONPATH": f"{tmp_path}/fake"}, under=network.enter, is_open=False)
    job = server.submit("true")
    until(lambda: "own Ray does not start (no room in /dev/shm)" in server.why(job)[1])


def test_a_ray_of_another_version_is_refused_at_the_start(cli, tmp_path):
    (tmp_path / "ray-2.62.0.dist-info").mkdir()
    (tmp_path / "ray-2.62.0.dist-info/METADATA").write_text("Name: ray\nVersion: 2.62.0\n")
    refusal = cli("serve", "--engine", "ray", "--listen", "127.0.0.1:0", env={"PYTHONPATH": str(tmp_path)}, code=125)
    assert "needs Ray 2.61, and 2.62.0 is installed" in refusal.stderr


def test_the_engine_is_refused_where_its_extra_is_missing(cli, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['ray'] = None")
    refusal = cli("serve", "--engine", "ray", "--listen", "127.0.0.1:0", env={"PYTHONPATH": str(tmp_path)}, code=125)
    assert "its `ray` extra" in refusal.stderr
