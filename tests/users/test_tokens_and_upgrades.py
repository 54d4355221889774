"""Whom a token or a task acts as, and what becomes of work without an OS user under `--run-as submitter`."""

import subprocess
from contextlib import suppress
from urllib.parse import urlsplit

import pytest

from batchctl import Client, Denied, Unavailable
from batchctl.v1.token_service_pb2 import AssignOsUserRequest, CreateTokenRequest, DeleteTokenRequest
from batchctl.v1.token_service_pb2_grpc import TokenServiceStub
from harness.conditions import until
from harness.receiver import Receiver
from harness.server import refused, state_of
from harness.users import UIDS, Relay, TeamServer

_WORKER = "while echo next >&3 && read -r task <&3; do id -un; echo done >&3; done"


def output_of(job):
    job.wait()
    return b"".join(job.logs()).decode()


def test_a_token_that_may_submit_must_say_whom_it_runs_as(server):
    for role in ([], ["--admin"]):
        problem = server.cli("token", "create", "unsaid", *role, code=125).stderr
        assert ("--os-user" in problem, "--trusted" in problem) == (True, True)
    with refused("FAILED_PRECONDITION", "no OS user 'no-such-user'"):
        server.new_token("unsaid", os_user="no-such-user")


def test_a_task_of_a_trusted_token_acts_as_that_token(server):
    held = server.submit("true", hold=True)
    with Client(server.address, token=server.new_token("tasked")) as client:
        assert "belongs to" in output_of(client.submit(f"batchctl cancel {held}"))
    assert server.state(held) == "QUEUED"
    server.cancel(held)


def test_no_token_is_root_unless_root_is_named(team):
    for fields in ({}, {"trusted": True}, {"role": "ROLE_ADMIN"}):
        with refused("INVALID_ARGUMENT", "needs an OS user"):
            TokenServiceStub(team.channel).CreateToken(CreateTokenRequest(name="unsaid", **fields))
    job_id = team.wait(team.submit("true")).job_id
    with Client(team.address, token=team.new_token("viewer", "READ_ONLY")) as viewer:
        assert viewer.job(job_id).get().redacted


def test_a_token_runs_as_its_os_user_and_owns_nothing_of_its_namesake(team):
    ann = team.as_user("ann")
    hers = ann.wait(ann.submit("echo private")).job_id
    with Client(team.address, token=team.new_token("ann", os_user="bob")) as client:
        assert output_of(client.submit("id -un; echo ${PYTEST_CURRENT_TEST:-nothing inherited}")) == (
            "bob\nnothing inherited\n"
        )
        with pytest.raises(Denied, match="as the OS user ann"):
            list(client.job(hers).logs())
    TokenServiceStub(team.channel).DeleteToken(DeleteTokenRequest(name="ann"))


def test_a_task_acts_as_its_jobs_owner_but_never_as_an_administrator(team):
    line = "batchctl submit --hold -- true; batchctl token ls; echo $BATCHCTL_JOB"
    with Client(team.address, token=team.new_token("robot", "ADMIN", os_user="cat")) as client:
        made, refusal, reference = output_of(client.submit(line)).splitlines()

    assert (team.cancel(int(made)).user, "administrator" in refusal) == ("robot", True)
    asked = team.shell("bob", f"BATCHCTL_JOB={reference} batchctl submit --hold -- true").stdout
    assert team.cancel(int(asked)).user == "bob"


def test_a_home_changes_over_without_anything_running_as_root(machine, tmp_path, gate):
    receiver = Receiver()
    server = TeamServer(machine, tmp_path, "--set", f"notify_hosts={urlsplit(receiver.url).netloc}", run_as="server")
    try:
        tokens = {"ci": server.new_token("ci"), "robot": server.new_token("robot", os_user="bob")}
        old = server.wait(server.submit("echo private; seq $((BATCH_TASK_INDEX ? 0 : 2000))", task_count=2)).job_id
        subprocess.run(["chmod", "-R", "a+rX", server.home / "logs"], check=True)  # as a careless copy leaves them
        with Client(home=server.home, token=tokens["robot"]) as robot:
            line = f"id -un; cat /proc/$PPID/fd/*/{{{old}/run.log,segments/1}} 2>/dev/null"
            assert output_of(robot.submit(line, workdir="/")) == "bob\n"
        with Client(home=server.home, token=tokens["ci"], start_server=False) as ci:
            pool = ci.create_pool("warm", _WORKER, size=1, workdir="/")
            assert output_of(ended := ci.submit(pool="warm")) == "root\n"
            ci.create_notifier("hook", receiver.url)
            waiting, running = ci.submit("id -un", workdir="/", hold=True, notify=["hook"]), ci.submit(str(gate))
            in_pool = server.submit(pool="warm", hold=True)
            gate.wait_until_reached()
            server.stop()
            server.start("--run-as", "submitter", "--set", "admins=@ml", *server.options)

            with pytest.raises(Denied, match="batchctl user assign ci"):
                waiting.get()
            server.shell("ann", f"batchctl release {waiting.id}")
            assert "has no OS user" in server.why(waiting.id)[1]
            assign = TokenServiceStub(server.channel).AssignOsUser
            request = AssignOsUserRequest(user="ci", os_user="cat")
            until(lambda: assign(request).running == [f"job {running.id}"])  # The pool's worker has been stopped.
            gate.open()
            server.wait(running.id)
            server.cli("user", "assign", "ci", "--os-user", "cat")

            assert [output_of(job) for job in (waiting, ci.submit(pool="warm"), ended)] == ["cat\n", "cat\n", "root\n"]
            assert receiver.wait_for(1).json["data"]["job_id"] == waiting.id
            assign(AssignOsUserRequest(user="root", os_user="root"))
            assert server.wait(in_pool).failure.message.startswith("pool warm now runs as the OS user cat")
            pool.delete()
    finally:
        receiver.close()
        server.close()


def test_tasks_outlive_the_server_and_no_other_listener_gets_an_environment(machine, tmp_path, monkeypatch, server):
    team, flag = TeamServer(machine, tmp_path), machine.home_of("ann") / "go"
    monkeypatch.setenv("PRIVATE", "hunter2")
    try:
        job_id = team.as_user("ann").submit(f"echo 1; until [ -e {flag} ]; do sleep 0.02; done; echo 2")
        with Client(team.address, timeout=0.5) as client:

            def submit_in_time():
                with suppress(Unavailable):  # The short timeout is for the refusal below, and a busy server misses it.
                    return client.submit("echo $PRIVATE")

            assert team.log(until(submit_in_time).id, follow=True) == b"hunter2\n"
            until(lambda: team.log(job_id))
            team.kill()
            usurper = Relay(server.address, UIDS["bob"], team.address)
            with pytest.raises(Unavailable):
                client.submit("true")
            usurper.close()
        assert usurper.sent == b""
        team.start()
        flag.touch()
        assert (state_of(team.wait(job_id)), team.log(job_id)) == ("SUCCEEDED", b"1\n2\n")
    finally:
        team.close()
