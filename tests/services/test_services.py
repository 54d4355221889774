"""Replicas, their probes, and the jobs that need them."""

import os
import signal
import socket

import pytest

import batchctl
from batchctl.v1 import event_pb2, job_pb2
from batchctl.v1 import service_service_pb2 as pb
from harness.conditions import WAIT_TIMEOUT, is_alive, until
from harness.server import cause_of


def output_of(job, **which):
    job.wait(WAIT_TIMEOUT, check=True)
    return b"".join(job.logs(**which)).decode()


def history_of(server, service):
    types = [event.service.type for event in server.events() if event.service.name == service.name]
    return [event_pb2.ServiceEventType.Name(one).removeprefix("SERVICE_EVENT_TYPE_") for one in types]


@pytest.mark.on_both_engines
def test_job_waits_for_its_service_and_spreads_its_tasks(server, client, new_service, fetch, tmp_path):
    service = new_service(replicas=2, env={"GATE": tmp_path / "gate", "WORD": "hello"})
    job = client.submit(fetch(service.name), needs=service.name, array=4, in_order=True, hold=True)
    early = client.submit(fetch(service.name), needs=service.name)
    until(lambda: "cannot be reached" in server.why(early.id)[1])
    assert server.why(early.id)[0] == "SERVICE"
    assert server.why(early.id)[1].startswith(f"waits for the service {service.name}, which is not ready: http://")

    (tmp_path / "gate").touch()
    assert output_of(early).startswith("hello")
    assert len({replica.address for replica in service.wait(WAIT_TIMEOUT).replicas}) == 2
    job.release()
    assert sorted(output_of(job, task=index) for index in range(4)) == ["hello 0"] * 2 + ["hello 1"] * 2


@pytest.mark.on_both_engines
def test_probe_and_exec_run_with_the_replicas_variables(server, new_service, tmp_path):
    line = 'test -e "$MARK" -a -n "$BATCH_PORT" || { echo no mark; exit 3; }'
    service = new_service(["sleep", "600"], ready_exec=line, env={"MARK": tmp_path / "mark"}, ready_failures=2)
    until(lambda: "exited with code 3" in service.get().wait_reason.message)
    service.exec(["sh", "-c", 'touch "$MARK"']).wait()
    [replica] = service.wait(WAIT_TIMEOUT).replicas
    assert service.exec(["printenv", "BATCH_PORT"], 0).read().stdout.decode().strip() in replica.address
    assert history_of(server, service).count("EXEC") == 2
    with pytest.raises(batchctl.InvalidRequest, match="has no replica 5 running"):
        service.exec(["true"], 5)
    (tmp_path / "mark").unlink()
    failure = until(lambda: service.get().last_failure.failure.message)
    assert failure.startswith("failed its probe 2 times in a row")
    assert failure.endswith("printed 'no mark'")


def test_no_task_starts_while_the_probe_fails(server, client, new_service, fetch, tmp_path):
    service = new_service(env={"SICK": tmp_path / "sick"}, ready_failures=10**6)
    [replica] = service.wait(WAIT_TIMEOUT).replicas
    (tmp_path / "sick").touch()
    until(lambda: not service.get().replicas[0].ready)
    job = client.submit(fetch(service.name), needs=service.name)
    assert server.why(job.id)[1].endswith("answered with status 503")
    (tmp_path / "sick").unlink()
    output_of(job)
    assert service.get().replicas[0].pid == replica.pid


def test_short_tasks_that_were_sent_ahead_wait_for_the_next_replica(client, new_service, tmp_path):
    gate, seen = tmp_path / "gate", tmp_path / "seen"
    gate.touch()
    service = new_service(env={"GATE": gate}, ready_tcp=True)
    [old] = service.wait(WAIT_TIMEOUT).replicas
    line = f"echo $BATCH_SERVICE_{service.name.upper()} >> {seen}"
    job = client.submit(["sh", "-c", line], needs=service.name, array=100_000, max_parallel=1)
    until(lambda: job.get().tasks.succeeded > 30)
    gate.unlink()
    os.kill(old.pid, signal.SIGKILL)
    until(lambda: job.get().wait_reason.kind == job_pb2.WAIT_KIND_SERVICE and not job.get().tasks.running)
    seen.write_text("")
    gate.touch()
    [new] = service.wait(WAIT_TIMEOUT).replicas
    assert until(seen.read_text).split()[0] == new.address
    job.cancel()


def test_replica_that_dies_is_replaced_and_its_error_is_shown(server, new_service):
    service = new_service(ready_tcp=True)
    os.kill(service.wait(WAIT_TIMEOUT).replicas[0].pid, signal.SIGKILL)
    now = until(lambda: (now := service.get()).restarts and now.state == pb.SERVICE_STATE_READY and now)
    assert [replica.number for replica in now.replicas] == [1]
    assert (cause_of(now.last_failure), now.last_failure.last_lines) == ("SIGNAL", ["listening"])
    assert b"".join(service.logs(0)) == b"listening\n"
    assert history_of(server, service) == ["CREATED", "READY", "REPLICA_FAILED", "READY"]


@pytest.mark.parametrize(
    ("command", "options", "words"),
    [
        (["true"], {}, "must keep running"),
        (["no-such-server"], {}, "no program 'no-such-server'"),
        (["sleep", "600"], {"start_timeout": 0.1}, "It must listen on $BATCH_HOST and $BATCH_PORT"),
        (["sleep", "600"], {"start_timeout": 0.3, "ready_exec": "sleep 600", "ready_timeout": 0.05}, "timed out"),
    ],
)
def test_replica_that_never_serves_says_why(new_service, command, options, words):
    service = new_service(command, **options)
    assert words in until(lambda: service.get().last_failure.failure.message)
    assert service.get().state == pb.SERVICE_STATE_FAILING


def test_fixed_port_that_is_taken_is_named(new_service):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        service = new_service(port=port)
        assert f"its port, {port}, cannot be used" in until(lambda: service.get().last_failure.failure.message)
    assert service.wait(WAIT_TIMEOUT).replicas[0].address == f"127.0.0.1:{port}"
    [replica] = service.restart(timeout=WAIT_TIMEOUT).replicas
    assert (replica.revision, replica.address) == (2, f"127.0.0.1:{port}")


def test_http_probe_posts_with_a_secret_that_no_reply_shows(new_service, tmp_path):
    probe = {
        "ready_http": "/v1/chat",
        "ready_body": '{"key": "$KEY"}',
        "ready_headers": {"Authorization": "Bearer $KEY"},
    }
    service = new_service(secrets={"KEY": "hunter2"}, env={"REQUESTS": tmp_path / "request"}, ready_period=600, **probe)
    assert "hunter2" not in str(service.wait(WAIT_TIMEOUT))
    request = (tmp_path / "request").read_bytes()
    assert request.startswith(b"POST /v1/chat HTTP/1.1\r\n")
    assert request.endswith(b'authorization: Bearer hunter2\r\n\r\n{"key": "hunter2"}')


def test_idle_service_sleeps_until_the_next_job(server, client, new_service, fetch):
    service = new_service(idle_timeout=0.05)
    until(lambda: (now := service.get()).state == pb.SERVICE_STATE_ASLEEP and not now.replicas)
    assert output_of(client.submit(fetch(service.name), needs=service.name)) == "None 1"
    assert history_of(server, service)[:5] == ["CREATED", "READY", "SLEPT", "WOKEN", "READY"]


def test_removal_ends_the_replicas_and_fails_the_jobs(server, client, new_service, gate):
    service = new_service()
    [replica] = service.wait(WAIT_TIMEOUT).replicas
    job = client.submit(str(gate), needs=service.name)
    gate.wait_until_reached()
    service.delete()
    assert not is_alive(replica.pid)
    assert cause_of(job.wait(WAIT_TIMEOUT)) == "SERVICE_DELETED"
    with pytest.raises(batchctl.NotFound, match="there is no service"):
        job.retry()


@pytest.mark.on_both_engines
def test_job_that_could_never_fit_beside_its_service_is_refused(server, client, new_service, tmp_path):
    service = new_service(cpus=20, replicas=2, env={"GATE": tmp_path / "never"})
    with pytest.raises(batchctl.InvalidRequest, match="could never fit beside 2 replicas"):
        client.submit("true", needs=service.name, cpus=25)
    client.submit("true", needs=service.name, cpus=24)
    with pytest.raises(batchctl.InvalidRequest, match="which needs it, could never fit"):
        service.scale(3)


@pytest.mark.parametrize(
    ("name", "options", "field"),
    [
        ("a.b", {}, "name"),
        ("", {}, ""),
        ("x" * 65, {}, "name"),
        ("ok", {"ready_http": "http://localhost/health"}, "ready_http"),
        ("ok", {"ready_http": "/a\r\nHost: b"}, "ready_http"),
        ("ok", {"ready_http": ""}, "ready_http"),
        ("ok", {"ready_exec": " "}, "ready_exec"),
        ("ok", {"ready_http": "/", "ready_tcp": True}, ""),
        ("ok", {"ready_body": "{}"}, "ready_body"),
        ("ok", {"ready_http": "/", "ready_headers": {"a b": "c"}}, "ready_headers"),
        ("ok", {"ready_period": 0}, "ready_period"),
        ("ok", {"ready_failures": 0}, "ready_failures"),
        ("ok", {"port": 65536}, "port"),
        ("ok", {"port": 8000, "replicas": 2}, "replicas"),
        ("ok", {"replicas": 65}, "replicas"),
        ("ok", {"replicas": -1}, "replicas"),
    ],
)
def test_bad_service_is_refused_by_its_field(client, name, options, field):
    with pytest.raises(batchctl.InvalidRequest) as caught:
        client.create_service(name, "true", **options)
    assert caught.value.field == field
    assert name not in [service.name for service in client.services()]


def test_replicas_outlive_the_server_and_are_not_started_twice(serve, web_server, fetch):
    server = serve("--cpus", "4")
    with batchctl.Client(home=server.home, start_server=False) as client:
        service = client.create_service("model", web_server, ready_http="/", replicas=2)
        before = service.wait(WAIT_TIMEOUT).replicas
        server.kill()
        server.start()
        assert list(service.wait(WAIT_TIMEOUT).replicas) == list(before)
        assert output_of(client.submit(fetch("model"), needs="model")).startswith("None")
        server.stop(kill=True)
    assert not any(is_alive(replica.pid) for replica in before)
