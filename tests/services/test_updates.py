"""Updates, and the services of pipelines."""

import pytest

import batchctl
from batchctl.v1 import job_pb2
from batchctl.v1 import service_service_pb2 as pb
from harness.conditions import WAIT_TIMEOUT, is_alive, until
from harness.server import cause_of


@pytest.fixture
def answer(client, fetch):
    def ask(service):
        job = client.submit(fetch(service.name), needs=service.name)
        job.wait(WAIT_TIMEOUT, check=True)
        return b"".join(job.logs()).split()[0].decode()

    return ask


def test_old_replica_serves_until_the_new_one_is_ready_and_its_tasks_have_ended(
    client, new_service, answer, gate, tmp_path
):
    service = new_service(secrets={"WORD": "old"})
    [old] = service.wait(WAIT_TIMEOUT).replicas
    job = client.submit(str(gate), needs=service.name)
    gate.wait_until_reached()
    with pytest.raises(batchctl.NotReady, match="time to wait has run out"):
        service.update(env={"GATE": tmp_path / "gate", "WORD": "new"}, timeout=0)
    assert answer(service) == "old"

    (tmp_path / "gate").touch()
    until(lambda: not service.get().updating)
    assert answer(service) == "new"
    assert [(one.revision, one.retiring, one.tasks) for one in service.get().replicas] == [(1, True, 1), (2, False, 0)]
    assert is_alive(old.pid)
    gate.open()
    job.wait(WAIT_TIMEOUT, check=True)
    until(lambda: not is_alive(old.pid))


@pytest.mark.on_both_engines
def test_failed_update_leaves_the_old_replica_serving(server, new_service, answer):
    service = new_service(env={"WORD": "old"})
    [old] = service.wait(WAIT_TIMEOUT).replicas
    with pytest.raises(batchctl.NotReady, match=r"exited with code 7\. It stays at revision 1"):
        service.update("echo no such model; exit 7", timeout=WAIT_TIMEOUT)
    now = service.get()
    assert (list(now.replicas), now.failed_update.last_lines) == ([old], ["no such model"])
    assert b"".join(service.logs(revision=2)) == b"no such model\n"
    assert answer(service) == "old"


def test_update_keeps_what_it_does_not_name(new_service, answer):
    service = new_service(secrets={"WORD": "kept"}, replicas=2, ready_timeout=30)
    service.wait(WAIT_TIMEOUT)
    now = service.update(ready_tcp=True, ready_timeout=9.5, timeout=WAIT_TIMEOUT)
    assert [(replica.revision, replica.ready) for replica in now.replicas] == [(2, True)] * 2
    assert (now.spec.WhichOneof("probe"), now.spec.ready_timeout.ToMilliseconds()) == ("ready_tcp", 9500)
    assert answer(service) == "kept"
    assert service.update(replicas=1, timeout=WAIT_TIMEOUT).revision == 2


def test_update_sends_an_uploaded_directory_again(new_service, tmp_path):
    (tmp_path / "word").write_text("old")
    service = new_service("cat word; sleep 600", ready_exec="true", upload=tmp_path)
    (tmp_path / "word").write_text("newer")
    service.restart(timeout=WAIT_TIMEOUT)
    assert until(lambda: b"".join(service.logs())) == b"old"
    service.update(upload=tmp_path, timeout=WAIT_TIMEOUT)
    assert until(lambda: b"".join(service.logs())) == b"newer"
    assert not service.update(workdir=tmp_path, timeout=WAIT_TIMEOUT).spec.replica.workdir_tree


def test_update_without_free_capacity_stops_the_old_replica_first_and_brings_it_back(new_service, answer):
    service = new_service(cpus=40, env={"WORD": "old"})
    service.wait(WAIT_TIMEOUT)
    with pytest.raises(batchctl.NotReady, match="given up"):
        service.update("exit 1", timeout=WAIT_TIMEOUT)
    assert answer(service) == "old"
    service.update(env={"WORD": "new"}, timeout=WAIT_TIMEOUT)
    assert answer(service) == "new"


def test_pipelines_have_services_of_their_own_that_end_with_them(client, web_server, fetch, gate):
    def submit(word):
        model = {"kind": "service", "command": web_server, "ready_tcp": True, "env": {"WORD": word}}
        use = {"run": f"{gate}; {fetch('my-model')}", "needs": "my-model"}
        return client.submit_pipeline({"my-model": model, "use": use})

    pipelines = {word: submit(word) for word in ("one", "two")}
    gate.wait_until_reached(2)
    pids = [service.replicas[0].pid for service in client.services() if service.spec.name == "my-model"]
    assert len(pids) == 2
    gate.open()
    for word, pipeline in pipelines.items():
        pipeline.wait(WAIT_TIMEOUT, check=True)
        assert b"".join(client.job(pipeline.job_id("use")).logs()) == f"{word} 0".encode()
    assert not [service for service in client.services() if service.spec.name == "my-model"]
    until(lambda: not any(map(is_alive, pids)))


def test_pipelines_whose_services_would_leave_no_capacity_for_a_job_take_turns(
    server, client, web_server, fetch, tmp_path
):
    model = {
        "kind": "service",
        "command": web_server,
        "ready_tcp": True,
        "cpus": 30,
        "env": {"GATE": tmp_path / "gate"},
    }
    use = {"run": fetch("model"), "needs": "model", "cpus": 30}
    jobs = {"model": model, "use": use, "report": {"run": "true", "cpus": 30, "after": "use"}}
    first, second = client.submit_pipeline(jobs), client.submit_pipeline(jobs)
    assert "sleeps until other services" in server.why(second.job_id("use"))[1]
    (tmp_path / "gate").touch()
    for pipeline in (first, second):
        pipeline.wait(WAIT_TIMEOUT, check=True)


def test_one_of_two_services_with_an_idle_timeout_sleeps_if_neither_job_could_start(client, new_service, fetch):
    services = [new_service(cpus=30, idle_timeout=600) for _ in range(2)]
    jobs = [client.submit(fetch(one.name), needs=one.name, cpus=30) for one in services]
    until(lambda: any(job.get().state == job_pb2.JOB_STATE_SUCCEEDED for job in jobs))


def test_pipelines_service_sleeps_for_a_job_that_does_not_fit_beside_it(client, web_server, fetch):
    jobs = {
        "big": {"kind": "service", "command": web_server, "ready_tcp": True, "cpus": 40},
        "before": {"run": fetch("big"), "needs": "big"},
        "train": {"run": "true", "cpus": 40, "after": "before"},
        "later": {"run": fetch("big"), "needs": "big", "after": "train"},
    }
    client.submit_pipeline(jobs).wait(WAIT_TIMEOUT, check=True)


def test_pipeline_fails_if_its_service_never_starts_and_a_retry_starts_it_again(client, tmp_path):
    broken = {"kind": "service", "run": f"cat {tmp_path}/model && sleep 600", "ready_exec": f"test -e {tmp_path}/model"}
    pipeline = client.submit_pipeline({"broken": broken, "use": {"run": "true", "needs": "broken"}})
    [member] = pipeline.wait(WAIT_TIMEOUT).members
    assert cause_of(member.job) == "CRASH_LOOP"
    service = client.service("broken").get()
    assert service.state == pb.SERVICE_STATE_ENDED
    assert "No such file" in service.last_failure.last_lines[-1]

    (tmp_path / "model").touch()
    pipeline.retry()
    pipeline.wait(WAIT_TIMEOUT, check=True)
    with pytest.raises(batchctl.NotFound):
        client.service("broken").get()
