"""Tokens, and whose jobs they may change."""

import hashlib
import json
import uuid
from contextlib import closing

import pytest

import batchctl
from batchctl.jobs.v1 import jobs_pb2 as sky
from batchctl.v1 import job_service_pb2 as pb
from harness.receiver import Receiver
from harness.server import refused


def bearing(token):
    return [("authorization", f"Bearer {token}")]


@pytest.fixture
def new_user(server):
    """Returns a name that no other test has, and its token."""

    def make(role="READ_WRITE"):
        name = uuid.uuid4().hex
        return name, server.new_token(name, role)

    return make


def test_a_token_is_shown_once_stored_hashed_and_survives_a_restart(serve, cli):
    server = serve()
    token = cli("token", "create", "ann", "--trusted").stdout.strip()
    server.new_token("watcher", "READ_ONLY")
    with refused("ALREADY_EXISTS", "already"):
        server.new_token("ann")
    server.stop()
    server.start()

    listing = cli("token", "ls", "--json").stdout
    assert [(one["name"], one["role"]) for one in json.loads(listing)["tokens"]] == [
        ("ann", "ROLE_READ_WRITE"),
        ("watcher", "ROLE_READ_ONLY"),
    ]
    assert not any(token.encode() in path.read_bytes() for path in cli.directory.rglob("*") if path.is_file())
    assert cli("run", "-c", "echo ${BATCHCTL_TOKEN-unset}", env={"BATCHCTL_TOKEN": token}).stdout == "unset\n"
    assert server.job(1).user == "ann"


def test_revoking_a_token_ends_its_open_calls_and_not_its_jobs(server, new_user, gate):
    name, token = new_user()
    job = server.jobs.CreateJob(pb.CreateJobRequest(spec={"run": str(gate)}), metadata=bearing(token)).job
    waiting = server.jobs.WaitJob.future(pb.WaitJobRequest(job_id=job.job_id), metadata=bearing(token))
    streams = [
        server.jobs.ReadLog(pb.ReadLogRequest(job_id=job.job_id, follow=True), metadata=bearing(token)),
        server.jobs.WatchEvents(pb.WatchEventsRequest(job_id=job.job_id, follow=True), metadata=bearing(token)),
    ]
    for stream in streams:
        next(stream)

    server.cli("token", "rm", name)

    for finish in (waiting.result, *(lambda stream=stream: list(stream) for stream in streams)):
        with refused("UNAUTHENTICATED", "revoked"):
            finish()
    assert "revoked" in server.cli("ls", env={"BATCHCTL_TOKEN": token}, code=125).stderr
    gate.open()
    assert server.outcome(job.job_id) == "SUCCEEDED"


def test_revoking_a_token_pauses_its_schedules_even_if_the_server_dies_halfway(serve, cli):
    server = serve()
    tokens = {name: server.new_token(name) for name in ("ann", "bob", "cid")}
    for name, token in tokens.items():
        with batchctl.Client(server.address, token=token) as client:
            client.create_schedule(name, run="true", every="1h")
    cli("token", "rm", "ann")
    server.stop()
    with open(server.home / "revoked-tokens", "a") as file:  # the first step of revoking bob
        file.write("\n" + hashlib.sha256(tokens["bob"].encode()).hexdigest())
    server.start()

    ann, bob, cid = json.loads(cli("schedule", "ls", "--json").stdout)["schedules"]
    assert [one["state"].removeprefix("SCHEDULE_STATE_") for one in (ann, bob, cid)] == ["PAUSED", "PAUSED", "ACTIVE"]
    assert "the token ann was revoked" in cli("schedule", "status", "ann").stdout


def test_the_notifier_of_a_revoked_token_sends_nothing_even_if_the_name_gets_a_new_token(server, new_user):
    name, token = new_user("ADMIN")
    with closing(Receiver()) as receiver, batchctl.Client(home=server.home, start_server=False) as ours:
        with batchctl.Client(server.address, token=token) as theirs:
            theirs.create_notifier(name, f"{receiver.url}/revoked", all_jobs=True)
        server.cli("token", "rm", name)
        server.new_token(name, "ADMIN")
        ours.create_notifier(f"{name}.kept", receiver.url)
        ours.submit("true", notify=f"{name}.kept").wait()
        receiver.wait_for(1)

        with pytest.raises(batchctl.BatchctlError, match="was revoked"):
            ours.submit("true", notify=name)
        [listed] = (one for one in ours.notifiers() if one.name == name)
        ours.delete_notifier(name)
        ours.delete_notifier(f"{name}.kept")
    assert (listed.pending, listed.delivered, len(receiver.posts)) == (0, 0, 1)
    assert "was revoked" in listed.last_error


def test_an_administrator_can_revoke_their_own_token(server, new_user):
    name, token = new_user("ADMIN")
    server.cli("token", "rm", name, env={"BATCHCTL_TOKEN": token})
    server.cli("token", "ls", env={"BATCHCTL_TOKEN": token}, code=125)


def test_only_its_user_or_an_administrator_changes_a_job(server, new_user):
    (_, ann), (_, bob), (_, admin) = new_user(), new_user(), new_user("ADMIN")
    job_id = server.sky.AddJob(sky.AddJobRequest(), metadata=bearing(ann)).job_id
    changes = [
        (server.sky.QueueJob, sky.QueueJobRequest(job_id=job_id, codegen="true")),
        (server.sky.CancelJobs, sky.CancelJobsRequest(job_ids=[job_id])),
        (server.jobs.BatchCancelJobs, pb.BatchCancelJobsRequest(job_ids=[job_id])),
        (server.jobs.CancelJob, pb.CancelJobRequest(job_id=job_id, task_index=0)),
        (server.jobs.SignalJob, pb.SignalJobRequest(job_id=job_id, signal="TERM")),
        *(
            (getattr(server.jobs, name), getattr(pb, f"{name}Request")(job_id=job_id))
            for name in ("CancelJob", "UpdateJob", "RetryJob", "HoldJob", "ReleaseJob", "DeleteJob")
        ),
    ]

    for method, request in changes:
        with refused("PERMISSION_DENIED", "belongs to"):
            method(request, metadata=bearing(bob))
    assert not server.sky.CancelJobs(sky.CancelJobsRequest(cancel_all=True), metadata=bearing(bob)).cancelled_job_ids

    assert server.jobs.HoldJob(pb.HoldJobRequest(job_id=job_id), metadata=bearing(ann)).job.held
    server.jobs.CancelJob(pb.CancelJobRequest(job_id=job_id), metadata=bearing(admin))
    assert server.state(job_id) == "CANCELLED"


def test_fair_share_goes_by_the_token_and_a_claimed_name_is_only_a_label(serve, gate, new_gate):
    server, forever = serve("--cpus", "4"), new_gate()
    ann, bob = server.new_token("ann"), server.new_token("bob")
    server.submit(gate, resources={"cpus": 4})
    for token, claimed in ((ann, "one"), (ann, "two"), (ann, "bob"), (bob, "bob")):
        job_id = server.sky.AddJob(sky.AddJobRequest(username=claimed), metadata=bearing(token)).job_id
        request = sky.QueueJobRequest(job_id=job_id, spec={"run": str(forever), "task_count": 9})
        server.sky.QueueJob(request, metadata=bearing(token))

    gate.open()
    forever.wait_until_reached(4)

    assert [len(server.attempts(job_id)) for job_id in (2, 3, 4, 5)] == [2, 0, 0, 2]
    assert [server.job(job_id).user for job_id in (4, 5)] == ["ann", "bob"]
    assert [info.job_id for info in server.sky.GetJobQueue(sky.GetJobQueueRequest(user_hash="bob")).jobs] == [5, 4]


def test_selectors_and_last_keep_to_the_callers_own_jobs(server, new_user):
    ann, bob = ({"BATCHCTL_TOKEN": new_user()[1]} for _ in range(2))
    request = pb.CreateJobRequest(spec={"run": "true", "hold": True})
    first, second, bobs = (
        server.jobs.CreateJob(request, metadata=bearing(env["BATCHCTL_TOKEN"])).job.job_id for env in (ann, ann, bob)
    )

    server.cli("cancel", "last", env=ann)
    assert [server.state(job_id) for job_id in (first, second, bobs)] == ["QUEUED", "CANCELLED", "QUEUED"]
    server.cli("cancel", "--all", env=ann)
    assert [server.state(job_id) for job_id in (first, bobs)] == ["CANCELLED", "QUEUED"]
    assert "belongs to" in server.cli("cancel", bobs, env=ann, code=125).stderr
    server.cli("rm", bobs, env=bob)


def test_the_sdk_raises_denied(server, new_user):
    with batchctl.Client(server.address, token=new_user("READ_ONLY")[1]) as client:
        list(client.jobs(limit=1))
        with pytest.raises(batchctl.Denied, match="read-write"):
            client.submit("true")


@pytest.mark.parametrize("token", ["two words", "naïve"])
def test_what_cannot_be_a_token_is_refused_without_being_shown(cli, token):
    complaint = cli("ls", env={"BATCHCTL_TOKEN": token}, code=125).stderr
    assert "BATCHCTL_TOKEN" in complaint
    assert token not in complaint
