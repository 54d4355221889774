"""Where an executor's calls run, what travels there, and when its pool goes."""

import concurrent.futures as futures
import os
import signal
import subprocess
import sys

import pytest

import batchctl
from batchctl.v1 import job_pb2
from batchctl.v1.executor_service_pb2 import AddCallsRequest
from batchctl.v1.executor_service_pb2_grpc import ExecutorServiceStub
from harness.conditions import WAIT_TIMEOUT, is_alive, until
from harness.dashboard import Dashboard
from harness.server import refused

WITH_ITS_OWN_CODE = """
    import dataclasses, functools, os, batchctl, beside
    MODEL = None

    @dataclasses.dataclass
    class Score:
        value: int
        def model(self):
            return MODEL

    def load(factor):
        global MODEL
        MODEL = factor

    def evaluate(score):
        from package import lazy
        return Score(beside.double(score.value) * MODEL + lazy.ONE)

    @functools.cache
    def loaded_once():
        return os.urandom(8)

    with batchctl.Executor(1, initializer=load, initargs=[100]) as pool:
        [score] = pool.map(evaluate, [Score(3)])
        assert len(set(pool.map(functools.partial(lambda *_: loaded_once(), 1), range(3)))) == 1
        print(pool.submit(os.getcwd).result() == os.getcwd(), pool.submit(lambda: batchctl.Client.__name__).result())
    MODEL = "ours"
    print(score == Score(601), score.model())
"""


def pools_of(client):
    return {pool.spec.name for pool in client.pools()}


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_script_uses_its_own_functions_classes_and_modules(server, script, tmp_path, is_remote):
    (tmp_path / "package").mkdir()
    for name, text in {"beside": "double = (2).__mul__", "package/__init__": "", "package/lazy": "ONE = 1"}.items():
        (tmp_path / f"{name}.py").write_text(text)
    remote = {"BATCHCTL_SERVER": server.address, "BATCHCTL_TOKEN": server.new_token("scripts")} if is_remote else {}
    output, _ = script(WITH_ITS_OWN_CODE, server.cli.env | remote).communicate(timeout=WAIT_TIMEOUT)
    assert output == f"{not is_remote} Client\nTrue ours\n"


@pytest.mark.on_both_engines
def test_large_arguments_and_results_go_as_blobs_that_do_not_stay(server, client):
    def blobs():
        return {path for path in server.home.glob("blobs/**/*") if path.is_file()}

    before, data, table = blobs(), os.urandom(9_000_000), os.urandom(100_000)
    with batchctl.Executor(1, client=client, initializer=len, initargs=[table]) as pool:
        assert list(pool.map(lambda one: one + table, [data, data, b""])) == [data + table, data + table, table]
        until(lambda: all(path.stat().st_size < 4_000_000 for path in blobs() - before if path.exists()))
        assert pool.submit(len, data).result() == len(data)
    until(lambda: blobs() <= before)


def test_another_python_on_the_worker_gets_a_clear_error(client, tmp_path):
    (python := tmp_path / "python").write_text(
        f'#!/bin/sh\nexec {sys.executable} -c "import sys; sys.version_info = (3, 4); exec(sys.argv[1])" "$2"'
    )
    python.chmod(0o755)
    with batchctl.Executor(1, client=client, python=python) as pool:
        call = pool.submit(abs, 1)
    with pytest.raises(futures.BrokenExecutor, match=r"the worker has Python 3\.4, at .* as `python`"):
        call.result()


def test_it_has_as_many_workers_as_fit_and_refuses_a_worker_that_does_not(client, monkeypatch, caplog):
    before = pools_of(client)
    with batchctl.Executor(8, client=client, cpus=40) as pool:
        assert [one.spec.size for one in client.pools() if one.spec.name not in before] == [1]
        pool.submit(abs, 1).result()
        monkeypatch.setattr("batchctl.client.futures._QUIET_WAIT", 0)
        with batchctl.Executor(1, client=client, cpus=40):
            until(lambda: "has no worker yet" in caplog.text)
    assert (pools_of(client), pool.job.get().state) == (before, job_pb2.JOB_STATE_SUCCEEDED)
    with pytest.raises(batchctl.InvalidRequest, match="CPUs"):
        batchctl.Executor(client=client, cpus=65)


def test_cancelling_its_job_fails_its_calls(client, gate):
    before = pools_of(client)
    with batchctl.Executor(1, client=client) as pool:
        calls = [pool.submit(subprocess.call, str(gate), shell=True) for _ in range(2)]
        gate.wait_until_reached()
        pool.job.cancel()
        assert all("was cancelled" in str(one.exception()) for one in calls)
    assert pools_of(client) == before


@pytest.mark.parametrize(
    ("ending", "number"),
    [("pass", None), ("pool.shutdown()", signal.SIGINT), ("call.result()", signal.SIGINT), ("pass", signal.SIGKILL)],
)
def test_no_pool_outlives_its_client(server, client, script, gate, ending, number):
    before = pools_of(client)
    process = script(
        f"""
        import batchctl, subprocess
        pool = batchctl.Executor(1, client_timeout={0.5 if number == signal.SIGKILL else 600})
        call = pool.submit(subprocess.call, {str(gate)!r}, shell=True)
        call.add_done_callback(lambda _: print("done"))
        {ending}
        """,
        server.cli.env,
    )
    [shell] = gate.wait_until_reached()
    process.send_signal(number) if number else gate.open()
    output, _ = process.communicate(timeout=WAIT_TIMEOUT)
    if number == signal.SIGKILL:
        until(lambda: pools_of(client) == before and not is_alive(shell))
    assert (pools_of(client), is_alive(shell)) == (before, False)
    assert number or output == "done\n"


def test_calls_survive_a_restart_and_run_once(serve, gate, tmp_path):
    def note(n):
        subprocess.call(line, shell=True)
        with open(tmp_path / "ran", "a") as file:
            print(n, file=file)
        return bytes([n]) * (100_000 if n == 1 else 1)

    server, line = serve("--cpus", "2"), str(gate)
    with batchctl.Client(home=server.home, start_server=False) as client, batchctl.Executor(2, client=client) as pool:
        calls = [pool.submit(note, n) for n in range(10)]
        gate.wait_until_reached(2)
        server.kill()
        gate.open()
        calls += [pool.submit(note, n) for n in range(10, 20)]
        server.start()
        assert [one.result(WAIT_TIMEOUT)[0] for one in calls] == list(range(20))
    assert sorted(map(int, (tmp_path / "ran").read_text().split())) == list(range(20))


def test_calls_run_as_their_submitter_and_nobody_else_may_add_one(team):
    code = (
        "import batchctl, os; pool = batchctl.Executor(1); print(pool.job.id, "
        "pool.submit(lambda data: (os.getuid(), data), bytes(99999)).result() == (os.getuid(), bytes(99999)))"
    )
    job_id, is_hers = team.shell("ann", f"cd; python -c '{code}'").stdout.split()
    assert is_hers == "True"
    for caller in (team, team.as_user("bob")):
        with refused("PERMISSION_DENIED", "executor of your own"):
            ExecutorServiceStub(caller.channel).AddCalls(AddCallsRequest(job_id=int(job_id), calls=["x"]))


def test_the_dashboard_shows_its_job_before_and_after_a_call(server, client):
    web = Dashboard(server)
    with batchctl.Executor(1, client=client) as pool:
        path = f"/jobs/{pool.job.id}"
        assert all("executor" in web.get(path + tab).text for tab in ("", "/tasks", "/timeline", "/spec"))
        pool.submit(int, "x").exception()
    assert "invalid literal" in web.get(path).text
    assert not any(word in web.get(path + tab).html for tab in ("", "/tasks/0") for word in ("/retry", 'id="result"'))
    assert pool.job.results() == [{"task": 0, "state": "FAILED"}]
