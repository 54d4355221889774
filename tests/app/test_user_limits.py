"""Users' limits, preemption, an administrator's hold and the cause of each event, on a real server."""

import json
import sys

import pytest

from batchctl import Client, Denied, InvalidRequest, LimitReached, NotFound
from batchctl.v1 import job_pb2
from harness.cli import Cli
from harness.conditions import until
from harness.dashboard import Dashboard
from harness.server import Server, cause_of, state_of

pytestmark = pytest.mark.slow

WORKER = [sys.executable, "-c", "import batchctl.worker\nfor _ in batchctl.worker.tasks(): pass"]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    cli = Cli(tmp_path_factory.mktemp("limits"))
    server = Server(cli, "--cpus", "4", "--set", "default_timeout=1h")
    server.tokens = {name: server.new_token(name) for name in ("ann", "bob")}
    yield server
    server.stop(kill=True)
    cli.clean_up()


@pytest.fixture
def admin(shared):
    with Client(home=shared.home) as client:
        yield client
        for job in list(client.jobs(state=["queued", "running"])):
            client.job(job.job_id).cancel()
            client.job(job.job_id).wait()
        for one in client.limits():
            if not one.inherited:
                client.delete_limit(one.user or None)


@pytest.fixture
def ann(shared, admin):
    with Client(shared.address, token=shared.tokens["ann"]) as client:
        yield client


@pytest.fixture
def bob(shared, admin):
    with Client(shared.address, token=shared.tokens["bob"]) as client:
        yield client


def test_work_over_a_limit_waits_and_delays_nobody_else(admin, ann, bob, gate):
    admin.set_limit("ann", cpus=2)
    first, second = ann.submit(run=str(gate)), ann.submit(["true"], cpus=2, priority=90)
    reason = second.get().wait_reason
    assert reason.kind == job_pb2.WAIT_KIND_LIMIT
    assert reason.message == "needs 2 CPUs, but the limit of ann is 2 CPUs; their work holds 1 CPU"
    assert state_of(bob.submit(["true"], cpus=3).wait()) == "SUCCEEDED"

    admin.set_limit("ann", cpus=3)
    assert (state_of(second.wait()), state_of(first.get())) == ("SUCCEEDED", "RUNNING")


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"cpus": 3}, "resources.cpus"),
        ({"gang": 3}, "resources.cpus"),
        ({"memory": "2G"}, "resources.memory"),
        ({"whole_node": True}, "resources.cpus"),
        ({"priority": 31}, "priority"),
        ({"priority": 50}, "priority"),
        ({"timeout": "11m"}, "timeout"),
    ],
)
def test_what_can_never_fit_is_refused(admin, ann, options, field):
    admin.set_limit(None, cpus=2, memory="1G", priority=99)
    admin.set_limit("ann", priority=30, timeout="10m")
    with pytest.raises(InvalidRequest, match="the limit of ann is") as refusal:
        ann.submit(["true"], **options)
    assert refusal.value.field == field


def test_a_job_gets_what_it_leaves_open_from_the_limit_or_the_server(admin, ann, bob):
    admin.set_limit("ann", priority=30, timeout=0.1)
    job = ann.submit(["sleep", "600"], request_id="same")
    assert (cause_of(job.wait()), job.get().spec.priority) == ("TIMEOUT", 30)
    assert ann.submit(["sleep", "600"], request_id="same").id == job.id
    timeouts = [bob.submit(["true"], **own).get().spec.timeout.seconds for own in ({}, {"timeout": "2h"})]
    assert timeouts == [3600, 7200]


def test_a_task_that_asks_for_no_memory_cannot_pass_the_limit(admin, ann):
    admin.set_limit("ann", memory="50M")
    hog = ann.submit([sys.executable, "-c", "import time; x = b'x' * (100 << 20); time.sleep(600)"])
    assert cause_of(hog.wait()) == "MEMORY_LIMIT"


def test_a_priority_cannot_stay_or_rise_above_the_limit(admin, ann):
    job = ann.submit(["true"], priority=90, hold=True)
    admin.set_limit("ann", priority=60)
    assert job.get().spec.priority == 60
    with pytest.raises(InvalidRequest, match="the limit of ann is 60"):
        job.update(priority=61)


def test_only_so_many_jobs_are_queued(admin, ann, gate):
    admin.set_limit("ann", queued=2)
    ann.submit(run=str(gate))
    first = ann.submit(["true"], hold=True)
    with pytest.raises(LimitReached, match="ann has 1 queued job, and 2 more would pass their limit of 2"):
        ann.submit_pipeline({name: {"command": ["true"]} for name in "ab"})
    ann.submit(["true"], hold=True)
    with pytest.raises(LimitReached):
        ann.submit(["true"])
    first.cancel()
    assert state_of(ann.submit(["true"]).wait()) == "SUCCEEDED"


def test_a_pools_workers_count(admin, ann):
    admin.set_limit("ann", cpus=1)
    with pytest.raises(InvalidRequest, match="the pool needs 2 CPUs in all"):
        ann.create_pool("large", WORKER, size=2)
    pool = ann.create_pool("small", WORKER, size=1)
    assert ann.submit(["true"]).get().wait_reason.kind == job_pb2.WAIT_KIND_LIMIT
    assert state_of(ann.submit(pool="small").wait()) == "SUCCEEDED"
    pool.delete()


def test_a_services_replicas_count(admin, ann):
    admin.set_limit("ann", cpus=2, priority=30)
    service = ann.create_service("counted", run="exec sleep 600", replicas=2, ready_exec="true", grace=0)
    assert ann.submit(["true"]).get().wait_reason.kind == job_pb2.WAIT_KIND_LIMIT
    with pytest.raises(InvalidRequest, match="the service needs 3 CPUs in all"):
        service.scale(3)
    service.update(env={"A": "1"})  # The priority that it never named is still no reason to refuse it.
    service.delete()


def test_an_administrators_hold_is_not_undone_by_the_owner_and_events_say_who_did_what(admin, ann, gate):
    job = ann.submit(run=str(gate), hold=True)
    admin.job(job.id).hold()
    job.hold()
    with pytest.raises(Denied, match="Only an administrator may release it"):
        job.release()
    admin.job(job.id).release()
    gate.wait_until_reached()
    until(lambda: state_of(job.get()) == "RUNNING")
    admin.job(job.id).cancel()
    job.wait()

    name = next(event.caused_by for event in job.events() if event.job.message == "held")
    assert name not in ("", "ann", "the server")
    assert [event.caused_by for event in job.events()] == ["ann"] * 3 + [name] * 2 + ["the server"] * 3 + [name] * 4


def test_a_preempted_task_gets_its_grace_and_runs_again_with_no_retries(ann, bob, new_gate):
    running, saving, urgent_gate = new_gate(), new_gate(), new_gate()
    line = f'[ $BATCH_TASK_RETRY_ATTEMPT = 1 ] && exit; trap "{saving}; exit 0" TERM; {running}'
    spot = ann.submit(run=line, cpus=4, preemptible=True, grace=600)
    running.wait_until_reached()
    urgent = bob.submit(run=str(urgent_gate), priority=51)
    saving.wait_until_reached()
    assert urgent.get().wait_reason.message == f"waits for the preempted tasks of job {spot.id} to end"
    saving.open()
    urgent_gate.wait_until_reached()
    assert spot.get().wait_reason.message.startswith(f"was preempted for job {urgent.id}, and needs 4 CPUs")
    urgent_gate.open()

    assert state_of(spot.wait()) == "SUCCEEDED"
    first, _ = spot.attempts()
    assert (cause_of(first), first.failure.message) == ("PREEMPTED", f"preempted for job {urgent.id}")
    assert f"job {urgent.id}" in [event.caused_by for event in spot.events()]


@pytest.mark.parametrize(
    ("user", "limit"),
    [("ann", {}), ("", {"cpus": 1}), ("ann", {"cpus": 0}), ("ann", {"priority": 100}), ("ann", {"timeout": 0})],
)
def test_a_bad_limit_is_refused(admin, user, limit):
    with pytest.raises(InvalidRequest):
        admin.set_limit(user, **limit)
    with pytest.raises(NotFound):
        admin.delete_limit("ann")


def test_the_commands_and_the_dashboard_show_limits_which_survive_a_restart(shared):
    server, cli = shared, shared.cli
    cli("limit", "set", "--default", "--cpus", "2", "--gpus", "0")
    cli("limit", "set", "<b>ann", "--memory", "1G", "--timeout", "2h")
    server.kill()
    server.start()
    assert cli("limit", "ls").stdout.splitlines()[2].split() == "<b>ann 0 of 2 0 of 0 0 of 1GiB - - 2h".split()  # noqa: SIM905
    assert "<b>ann 0 of 2 0 of 0 0B of 1GiB" in Dashboard(server).page("/limits").text

    cli("limit", "rm", "--default")
    [left] = json.loads(cli("limit", "ls", "--json").stdout)["limits"]
    assert left["limit"] == {"memory": str(2**30), "timeout": "7200s"}
    with Client(home=shared.home) as admin:
        admin.delete_limit("<b>ann")
