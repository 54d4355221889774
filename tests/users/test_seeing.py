"""Of another user's work, every RPC and every page shows only id, name, user, state and needs, and changes nothing.

The RPCs come from the server's reflection and the pages from its routes. Requests are filled in by their fields' names,
so one that is added later is called too.
"""

import hashlib
import itertools
import json
import re
import sqlite3
from contextlib import closing
from functools import partial
from urllib.parse import urlsplit

import grpc
import pytest
from google.protobuf import message_factory
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from batchctl.compat.cloudbatch.names import OWN_PARENT, OWN_PREFIX
from batchctl.jobs.v1 import jobs_pb2 as sky
from batchctl.v1 import job_service_pb2 as pb
from batchctl.v1.exec_group_service_pb2 import StartExecGroupRequest
from batchctl.v1.exec_group_service_pb2_grpc import ExecGroupServiceStub
from batchctl.v1.schedule_service_pb2 import GetScheduleRequest
from batchctl.v1.schedule_service_pb2_grpc import ScheduleServiceStub
from batchctl.web.server import ROUTES
from harness.conditions import until
from harness.dashboard import Dashboard
from harness.receiver import Receiver
from harness.server import refused
from harness.users import TeamServer

PRIVATE = "hunter2"
NAME = "public"  # of each of ann's jobs and objects
JOBS = (1, 2, 3, 4, 5, 6, 7, 8)
BLOB = hashlib.sha256(PRIVATE.encode()).hexdigest()
_QUERIES = {"artifact": f"?path={PRIVATE}", "search": "?q=nter", "usage": "?label=team"}
# ann's work has PRIVATE in everything but its names. The first job fails, and leaves an artifact and a log.
_WORK = """
import pathlib, sys, batchctl
private, name, url = sys.argv[1:]
pathlib.Path(private).write_text(private)
with batchctl.Client() as client:
    client.create_notifier(name, f"{url}/{private}", on=["cancelled"])
    options = dict(name=name, env={"A": private}, secrets={"B": private}, notify=[name])
    job = dict(options, labels={"team": private}, inputs=[private], artifacts=[private], stdout_file=f"{private}.out")
    result = f"printf '{{\\"{private}\\": 1}}' > $BATCH_RESULT"
    client.submit(f"{result}; echo {private}; exit 3", on_success=private, **job).wait()
    client.submit([f"/{private}"], grid={"C": [private]}, **options).wait()
    running = client.submit(f"echo {private}; exec sleep 600", **job)
    client.submit_pipeline({name: dict(command=["echo", private], hold=True)})
    client.submit("true", upload=".", **options).wait()
    client.submit("true", each_line=f"{private}.none", expand_at_start=True, **options).wait()
    running.exec(["echo", private]).wait()
    line = f"echo {private}; exec sleep 600"
    client.create_pool(name, line, size=1, model_id=private)
    client.create_service(name, run=line, ready_http=f"/{private}", ready_headers={"A": private})
    client.create_schedule(name, run=line, cron="0 0 1 1 *", tz="UTC", labels={"team": private})
"""


@pytest.fixture(scope="module")
def server(machine, tmp_path_factory):
    """Of its own, since bob calls whatever he can. JOBS are ann's."""
    (machine.directory / "work.py").write_text(_WORK)
    receiver = Receiver()
    hosts = f"notify_hosts={urlsplit(receiver.url).netloc}"
    with closing(receiver), closing(TeamServer(machine, tmp_path_factory.mktemp("seeing"), "--set", hosts)) as server:
        work = f"python {machine.directory}/work.py {PRIVATE} {NAME} {receiver.url}"
        server.shell("ann", f"mkdir -p {PRIVATE}.d; cd {PRIVATE}.d; {work}")
        ann = server.as_user("ann")
        ann.output_of(f"printf {PRIVATE} >$BATCH_OUTPUT.{PRIVATE}", store_outputs=True, output_dir="/out")
        assert ann.add(job_name=NAME, metadata=f'"{PRIVATE}"', run_timestamp=PRIVATE) == JOBS[-1]
        ExecGroupServiceStub(ann.channel).StartExecGroup(StartExecGroupRequest(job_id=3, name=PRIVATE))
        server.kill()  # It would answer from memory.
        with closing(sqlite3.connect(server.home / "batchctl.db")) as database, database:  # Only Ray's nodes give one.
            database.execute("UPDATE jobs SET warning = ? WHERE id = 1", [PRIVATE])
        server.start()
        assert server.as_user("ann").job(1).warning == PRIVATE
        until(lambda: server.log(3))
        yield server


def _values(field):
    """Those that name something of ann's."""
    if re.fullmatch(r"job_ids?", field.name) and field.type != FieldDescriptor.TYPE_STRING:
        return [JOBS] if field.name.endswith("s") else [*JOBS, None]
    if field.type != FieldDescriptor.TYPE_STRING or not field.containing_type.file.package.startswith("google."):
        by_name = {"all_jobs": [True], "cancel_all": [True], "user": ["", "ann"], "signal": ["KILL"], "size": [2]}
        by_name |= {"name": [NAME], "service": [NAME], "pool": [NAME], "schedule": [NAME], "path": [PRIVATE]}
        by_name |= {"sha256": [BLOB], "by": ["label:team"]}
        return [] if field.message_type else by_name.get(field.name, [])
    jobs = [f"{OWN_PREFIX}{number}" for number in (1, 2, 3)]
    groups = [f"{job}/taskGroups/group0" for job in jobs]
    return [str(OWN_PARENT), *jobs, *groups, f"{groups[1]}/tasks/0"] if field.name in ("name", "parent") else []


def _requests(descriptor):
    """Every combination of those values, also in the messages directly inside the request."""
    choices = {field.name: values for field in descriptor.fields if (values := _values(field))}
    for values in itertools.product(*choices.values()):
        yield dict(zip(choices, values, strict=True))
    for field in descriptor.fields:
        if field.message_type and any(inner.name == "job_id" for inner in field.message_type.fields):
            inner = {"job_id": 3} | ({"command": ["cat", PRIVATE]} if field.name == "start" else {})
            yield {field.name: [inner] if field.is_repeated else inner}
        elif field.name == "spec" and descriptor.name.startswith("Update"):
            yield {"spec": {"name": NAME}}


def _replies(caller, only_reading=False):
    """By method, all the bytes that came back, and the statuses."""
    database = ProtoReflectionDescriptorDatabase(caller.channel)
    pool, replies = DescriptorPool(database), {}
    services = [name for name in database.get_services() if not name.startswith("grpc.")]
    for method in (method for name in services for method in pool.FindServiceByName(name).methods):
        if only_reading and not method.name.startswith(("Get", "List", "Read", "Tail", "Watch")):
            continue
        path, received = f"/{method.containing_service.full_name}/{method.name}", b""
        for fields in _requests(method.input_type):
            request = message_factory.GetMessageClass(method.input_type)(**fields).SerializeToString()
            try:
                for reply in caller.channel.unary_stream(path)(request, timeout=0.1 if "Wait" in path else 30):
                    received += reply
            except grpc.RpcError as error:
                if error.code().name in ("INTERNAL", "UNKNOWN"):
                    raise
                received += error.details().replace(f"'{PRIVATE}'", "").encode()  # It may quote the request's path.
        replies[path] = received
    return replies


def _pages(server, user, methods, job_ids=JOBS):
    web = Dashboard(server)
    web.address = server.relay(user, web.address)
    web.url, pages = f"http://{web.address}", {}
    for route in ROUTES:
        [method] = route.methods - {"HEAD"}
        for job_id in job_ids if "{job_id}" in route.path else (0,):
            values = {"job_id": job_id, "task": 0, "node": server.nodes()[0].name}
            path = re.sub(r"\{(\w+)[^}]*\}", lambda match, values=values: str(values.get(match[1], NAME)), route.path)
            query = _QUERIES.get(path.rpartition("/")[2], "")
            if method in methods and path != "/changes":
                reply = web.post(path) if method == "POST" else web.get(path + query)
                assert reply.status < 500, (path, reply.text)
                pages[path] = reply.data
    return pages


def _everything(server):
    """No event has a cause but ann and the server, until somebody else changes something."""
    causes = {event.caused_by for event in server.events() if event.job_id <= JOBS[-1]}
    schedule = ScheduleServiceStub(server.channel).GetSchedule(GetScheduleRequest(name=NAME))
    return [server.job(job_id) for job_id in JOBS], causes, schedule


def _showing(replies):
    return {name.rpartition("/")[2] for name, data in replies.items() if PRIVATE.encode() in data}


def test_no_rpc_shows_or_changes_what_is_another_users(server):
    before = _everything(server)

    assert _showing(_replies(server.as_user("bob"))) == set()

    assert _everything(server) == before
    # The same requests do get the owner her data, and so they are good ones.
    assert _showing(_replies(server.as_user("ann"), only_reading=True)) >= {
        *("GetJob", "ListJobs", "ListTasks", "ListAttempts", "ListFailures", "ReadLog", "WatchEvents", "GetPipeline"),
        *("ListArtifacts", "ReadArtifact", "GetPool", "ListPools", "ReadWorkerLog", "TailLogs", "GetJobQueue"),
        *("GetTask", "GetService", "GetSchedule", "ReadResults", "ReadBlob", "ReadUsage", "ListExecGroups"),
        *("ListServices", "ReadReplicaLog", "WatchOutputs"),
    }


def test_no_page_shows_or_changes_what_is_another_users(server):
    before = _everything(server)

    assert _showing(_pages(server, "bob", ("GET", "POST"))) == set()

    assert _everything(server) == before
    assert _showing(_pages(server, "ann", ("GET",), [1, 3])) >= {
        *("", "1", "spec", "log", "artifact", "window", "search", "results", "usage", "events", NAME)
    }


def test_the_same_holds_over_http(server):
    web = Dashboard(server)
    web.address = server.relay("bob", web.address)
    call = partial(web.get, "/batchctl.v1.JobService/GetJob", "POST", '{"jobId": 1}', content_type="application/json")

    assert (json.loads(call().data)["job"]["redacted"], PRIVATE in call().html) == (True, False)
    assert call(x_forwarded_for="192.0.2.1").status == 401


def test_others_see_id_name_user_state_and_needs(server):
    job = server.as_user("bob").job(1)

    assert {field.name for field, _ in job.ListFields()} == {
        *("job_id", "name", "user", "state", "spec", "redacted", "tasks", "create_time", "start_time", "end_time")
    }
    assert [field.name for field, _ in job.spec.ListFields()] == ["resources"]
    shown = server.shell("bob", "batchctl ls; batchctl status 1 && batchctl wait 1", code=100)
    assert re.search(rf"1 +{NAME} +ann +FAILED.*needs 1 CPU", shown.stdout)
    assert "belongs to" not in shown.stderr


def test_a_search_does_not_reveal_labels_or_commands(server):
    by_label = pb.ListJobsRequest(filter={"labels": {"team": PRIVATE}})
    assert [len(server.as_user(user).jobs.ListJobs(by_label).jobs) for user in ("ann", "bob")] == [2, 0]
    for user, is_found in (("ann", True), ("bob", False)):
        web = Dashboard(server)
        web.address = server.relay(user, web.address)
        for query in (f"q={PRIVATE}", "label=team"):
            assert ('id="job-1"' in web.page(f"/?{query}").html) == is_found


def test_the_events_of_a_deleted_job_stay_its_owners(server):
    ann, bob = server.as_user("ann"), server.as_user("bob")
    job_id = ann.submit("true", hold=True)
    server.jobs.DeleteJob(pb.DeleteJobRequest(job_id=job_id))

    seen = [[event for event in caller.events() if event.job_id == job_id] for caller in (server, ann, bob)]

    assert seen[0]
    assert seen[1:] == [seen[0], []]


def test_a_pool_takes_no_job_of_another_os_user(server):
    for caller in (server.as_user("bob"), server):
        with refused("PERMISSION_DENIED", "pool of your own"):
            caller.submit(pool=NAME, inputs=["a"])


def test_skypilots_paths_are_used_as_the_jobs_user(server, machine):
    bob, foreign = server.as_user("bob"), machine.home_of("ann")
    (foreign / "script.sh").touch()
    job_id = bob.add(username="ann")

    with refused("INVALID_ARGUMENT", "no file"):
        bob.sky.QueueJob(sky.QueueJobRequest(job_id=job_id, script_path=f"{foreign}/script.sh"))
    with refused("INVALID_ARGUMENT", "Permission denied"):
        bob.sky.QueueJob(sky.QueueJobRequest(job_id=job_id, codegen="id -un", remote_log_dir=f"{foreign}/logs"))
    for _repeat in range(2):
        bob.sky.QueueJob(sky.QueueJobRequest(job_id=job_id, codegen="id -un", remote_log_dir="~/sky_logs/1"))
        assert bob.wait(job_id).user == "bob"
    assert server.shell("bob", "cat sky_logs/1/run.log").stdout == "bob\n"
