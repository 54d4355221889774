"""SkyPilot's generated client, grpcurl and Qwak's classes, each against a real server."""

import json
import subprocess
import sys

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from batchctl.jobs.v1 import jobs_pb2
from harness import outside
from harness.conditions import is_alive, until

pytestmark = pytest.mark.slow


@pytest.fixture
def skypilot(server):
    command = [sys.executable, "-P", outside.ROOT / "tests/harness/skypilot_client.py", outside.wheel("skypilot")]
    with subprocess.Popen([*command, server.address], stdin=-1, stdout=-1, text=True) as process:

        def call(method, **fields):
            print(json.dumps([method, fields]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield call


@pytest.fixture
def grpcurl(server):
    program = outside.program("grpcurl")

    def run(*words, **request):
        body = ["-d", json.dumps(request)] if request else []
        return subprocess.check_output([program, "-plaintext", *body, server.address, *words], text=True)

    return run


def test_skypilots_client_adds_queues_polls_and_tails(skypilot, tmp_path):
    added = skypilot("AddJob", job_name="train", username="ann", resources_str="1x[CPU:2]", metadata='{"a": 1}')
    job_id = int(added["job_id"])
    script = str(tmp_path / "sky_job_1")
    codegen = r"import os; os.write(1, b'%d\n' % (6 * 7))"  # One write, and so one chunk. `print` makes two.
    skypilot("QueueJob", job_id=job_id, codegen=codegen, script_path=script, remote_log_dir=added["log_dir"])

    assert skypilot("TailLogs", job_id=job_id, follow=True) == [{"log_line": "42\n"}, {}]
    assert skypilot("GetJobStatus", job_ids=[job_id]) == {"job_statuses": {str(job_id): "JOB_STATUS_SUCCEEDED"}}
    assert skypilot("GetJobExitCodes", job_id=job_id) == {"exit_codes": [0]}
    assert skypilot("GetLogDirsForJobs", job_ids=[job_id]) == {"job_log_dirs": {str(job_id): added["log_dir"]}}
    [info] = skypilot("GetJobQueue", user_hash="ann", all_jobs=True)["jobs"]
    assert (info["job_name"], info["resources"], info["metadata"]) == ("train", "1x[CPU:2]", '{"a": 1}')
    assert info["submitted_at"] <= info["start_at"] <= info["end_at"]
    assert skypilot("GetJobSubmittedTimestamp", job_id=job_id)["timestamp"] == pytest.approx(info["end_at"], abs=256)
    assert skypilot("GetJobEndedTimestamp", job_id=job_id)["timestamp"] == pytest.approx(info["end_at"], abs=256)
    assert skypilot("UpdateStatus") == {}
    assert skypilot("SetJobInfoWithoutJobId") == "UNIMPLEMENTED"


def test_skypilots_client_cancels(skypilot, gate):
    job_id = int(skypilot("AddJob")["job_id"])
    skypilot("QueueJob", job_id=job_id, codegen=str(gate))
    [pid] = gate.wait_until_reached()

    assert skypilot("CancelJobs", job_ids=[job_id]) == {"cancelled_job_ids": [str(job_id)]}
    assert skypilot("TailLogs", job_id=job_id, follow=True)[-1] == {"exit_code": 103}
    assert not is_alive(pid)


def test_every_field_of_skypilots_has_its_number_and_type_here(skypilot):
    def facts(serialized):
        file = FileDescriptorProto.FromString(serialized)
        return {
            *((value.name, value.number) for enum in file.enum_type for value in enum.value),
            *((rpc.name, rpc.input_type, rpc.output_type, rpc.server_streaming) for rpc in file.service[0].method),
            *(
                (message.name, field.name, field.number, field.type, field.label, field.proto3_optional)
                for message in file.message_type
                for field in message.field
            ),
        }

    missing = facts(bytes.fromhex(skypilot("descriptor"))) - facts(jobs_pb2.DESCRIPTOR.serialized_pb)
    assert {fact[0].removesuffix("Request").removesuffix("Response") for fact in missing} == {"SetJobInfoWithoutJobId"}


def test_grpcurl_adds_queues_polls_tails_and_cancels(grpcurl, gate):
    job_id = json.loads(grpcurl("jobs.v1.JobsService/AddJob", job_name="hello"))["jobId"]
    grpcurl("jobs.v1.JobsService/QueueJob", job_id=job_id, codegen=f"echo hello; {gate}")

    until(lambda: "JOB_STATUS_RUNNING" in grpcurl("jobs.v1.JobsService/GetJobStatus", job_ids=[job_id]))
    until(lambda: '"hello\\n"' in grpcurl("jobs.v1.JobsService/TailLogs", job_id=job_id))
    assert json.loads(grpcurl("jobs.v1.JobsService/CancelJobs", job_ids=[job_id])) == {"cancelledJobIds": [job_id]}
    assert '"exitCode": 103' in grpcurl("jobs.v1.JobsService/TailLogs", job_id=job_id, follow=True)


def test_grpcurl_finds_the_services_and_their_health(grpcurl):
    assert {"jobs.v1.JobsService", "batchctl.v1.JobService", "grpc.health.v1.Health"} <= set(grpcurl("list").split())
    assert "job_name" in grpcurl("describe", "jobs.v1.AddJobRequest")
    assert json.loads(grpcurl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}


def test_json_output_is_what_grpcurl_prints(grpcurl, server):
    job_id = server.wait(server.submit("exit 3", name="naïve", labels={"a": "b"})).job_id

    ours = server.cli("status", job_id, "--json").stdout
    assert json.loads(ours) == json.loads(grpcurl("batchctl.v1.JobService/GetJob", job_id=job_id))


def read_with_qwak(events):
    names = {"job": "BatchJobEventMessage", "task": "BatchTaskEventMessage", "pool": "WarmupEventMessage"}
    details = [(event.WhichOneof("detail"), event) for event in events]
    lines = [f"{names[kind]} {getattr(event, kind).SerializeToString().hex()}" for kind, event in details]
    command = [sys.executable, "-P", outside.ROOT / "tests/harness/qwak_reader.py", outside.wheel("frogml-core")]
    return list(map(json.loads, subprocess.check_output(command, input="\n".join(lines), text=True).splitlines()))


def test_qwaks_classes_read_the_events_of_a_pool(server):
    flags = ["--size", 2, "--cpus", 1.5, "--memory", "1G", "--idle-timeout", "1h", "--model-id", "m", "--build-id", "b"]
    server.cli("pool", "create", "qwak", *flags, "--", "sleep", 600)
    server.cli("pool", "rm", "qwak")

    created, removed = read_with_qwak(event for event in server.events() if event.pool_name == "qwak")

    assert "COMMITTED" in created["warmup_job_event_type"]
    assert "CANCEL" in removed["warmup_job_event_type"]
    assert created["model_identifier"].items() >= {"model_id": "m", "build_id": "b"}.items()
    size = created["warmup_size"]
    assert (size["num_of_pods"], size["timeout_seconds"]) == (2, 3600)
    assert size["pod_compute_resources"] == {
        "cpu_resources": {"cpu": 1.5, "memory_amount": 1024, "memory_units": "MIB"}
    }


def test_qwaks_classes_read_our_events(server):
    job_id = server.wait(server.submit(command=["no-such-program"])).job_id

    read = read_with_qwak(server.events(job_id))

    assert {event["batch_job_id"] for event in read} == {str(job_id)}
    kinds = [event.get("batch_job_event_type") or event["batch_task_event_type"] for event in read]
    expected = ["COMMITTED", "PREPARED", "TASKS_CREATED", "START", "FAILED", "FINISHED", "CLEANUP"]
    assert all(word in kind for word, kind in zip(expected, kinds, strict=True)), kinds
    assert (read[4]["batch_task_id"], read[4]["failures"]) == ("0", 1)
    assert "no-such-program" in read[4]["batch_task_failure_reason"]["task_failure_reason_details"]
