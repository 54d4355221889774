"""Notifiers, Connect and idempotency keys keep users apart."""

import json
from contextlib import closing

from batchctl.jobs.v1.jobs_pb2 import AddJobRequest
from batchctl.v1 import notifier_service_pb2 as pb
from batchctl.v1.notifier_service_pb2_grpc import NotifierServiceStub
from harness.dashboard import Dashboard
from harness.receiver import Receiver
from harness.server import refused


def test_a_user_may_name_roots_notifier_and_sees_only_its_name_owner_and_state(team):
    ann = team.as_user("ann")
    roots, anns = NotifierServiceStub(team.channel), NotifierServiceStub(ann.channel)
    with closing(Receiver()) as receiver:
        with refused("PERMISSION_DENIED", "notify_hosts"):
            anns.CreateNotifier(pb.CreateNotifierRequest(name="hers", url=receiver.url))
        roots.CreateNotifier(pb.CreateNotifierRequest(name="team", url=receiver.url))
        [seen] = anns.ListNotifiers(pb.ListNotifiersRequest()).notifiers
        ann.submit("echo oops; exit 1", notify=["team"])
        data = receiver.wait_for(1).json["data"]
        roots.DeleteNotifier(pb.DeleteNotifierRequest(name="team"))
    assert seen == pb.Notifier(name="team", user="root", state=pb.NOTIFIER_STATE_NEW)
    assert (data["user"], data["last_lines"]) == ("ann", ["oops"])


def test_curl_calls_as_its_os_user(team):
    def call(user, method, request):
        url = f"{Dashboard(team).url}/batchctl.v1.JobService/{method}"
        line = f"curl -sS -H content-type:application/json -d '{json.dumps(request)}' {url}"
        return json.loads(team.shell(user, line).stdout)

    job_id = int(call("ann", "CreateJob", {"spec": {"run": "id -un"}})["job"]["jobId"])
    assert team.tail(job_id)[0] == "ann\n"
    assert call("bob", "DeleteJob", {"job_id": job_id})["code"] == "permission_denied"


def test_an_idempotency_key_is_its_callers_whatever_name_the_request_claims(team):
    def add(user):
        return team.as_user(user).sky.AddJob(AddJobRequest(username="x"), metadata=[("idempotency-key", "k")]).job_id

    anns, bobs = add("ann"), add("bob")
    assert add("ann") == anns != bobs
    for job_id in (anns, bobs):
        team.cancel(job_id)
