"""Bad input gets the right status code and a message that names the field."""

import grpc
import pytest
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from batchctl.jobs.v1 import jobs_pb2 as sky
from batchctl.v1 import job_service_pb2 as pb
from harness.server import cause_of, refused

UNKNOWN = 10**12


def newest_id(server):
    return [job.job_id for job in server.jobs.ListJobs(pb.ListJobsRequest(page_size=1)).jobs]


@pytest.mark.parametrize("method", ["GetJob", "WaitJob", "CancelJob", "ListAttempts", "ReadLog", "WatchEvents"])
@pytest.mark.parametrize("job_id", [UNKNOWN, 0, -1, 2**63 - 1])
def test_an_unknown_id_is_not_found(server, method, job_id):
    with refused("NOT_FOUND", "job_id", str(job_id)):
        list(getattr(server.jobs, method)(getattr(pb, f"{method}Request")(job_id=job_id)))


@pytest.mark.parametrize("method", ["QueueJob", "GetJobSubmittedTimestamp", "GetJobEndedTimestamp", "GetJobExitCodes"])
def test_an_unknown_id_is_not_found_in_skypilots_service(server, method):
    with refused("NOT_FOUND", "job_id", str(UNKNOWN)):
        getattr(server.sky, method)(getattr(sky, f"{method}Request")(job_id=UNKNOWN))


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        ({}, "spec"),
        ({"run": " \n"}, "run"),
        ({"run": "true", "command": ["true"]}, "spec"),
        ({"command": ["echo", "a\0b"]}, "command[1]"),
        ({"command": [""]}, "command[0]"),
        ({"command": ["echo", "x" * 131_072]}, "command[1]"),
        ({"command": ["echo", *["x" * 100_000] * 25]}, "command"),
        ({"steps": [{"run": "true"}, {}]}, "steps[1]"),
        ({"steps": [{"run": "true"}] * 101}, "steps"),
        ({"run": "true", "env": {"A=B": "c"}}, "env"),
        ({"run": "true", "env": {"A": "\0"}}, "env['A']"),
        ({"run": "true", "env": {"=" * 40_000: "c"}}, "env"),
        ({"run": "true", "name": "x" * 40_000}, "name"),
        ({"run": "true", "labels": {"": "x"}}, "labels"),
        ({"run": "true", "workdir": "a\0"}, "workdir"),
        ({"run": "true", "priority": 100}, "priority"),
        ({"run": "true", "grace": {"seconds": -1}}, "grace"),
        ({"run": "true", "resources": {"cpus": 0}}, "resources.cpus"),
        ({"run": "true", "resources": {"cpus": float("nan")}}, "resources.cpus"),
        ({"run": "true", "resources": {"cpus": 65}}, "resources"),
        ({"run": "#" * 3_500_000}, "spec"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_spec_is_refused_by_field_and_nothing_is_stored(server, spec, field):
    before = newest_id(server)

    with refused("INVALID_ARGUMENT", f"{field}: ") as caught:
        server.submit(**spec)

    detail = error_details_pb2.BadRequest()
    assert rpc_status.from_call(caught.value).details[0].Unpack(detail)
    assert detail.field_violations[0].field == field
    assert newest_id(server) == before


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"job_name": "a\0b"}, "job_name"),
        ({"metadata": "{oops"}, "metadata"),
        ({"metadata": "[" * 40_000}, "metadata"),
        ({"resources_str": "2x[CPU:1]"}, "resources_str"),
        ({"resources_str": "1x[CPU:500]"}, "resources_str"),
        ({"resources_str": "1x[A100:200]"}, "resources_str"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_add_job_is_refused_by_field(server, fields, field):
    with refused("INVALID_ARGUMENT", f"{field}: "):
        server.add(**fields)


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({}, "codegen"),
        ({"codegen": ""}, "codegen"),
        ({"codegen": "echo \0"}, "codegen"),
        ({"script_path": "/no/such/file"}, "script_path"),
        ({"codegen": "true", "remote_log_dir": "/dev/null/x"}, "remote_log_dir"),
        ({"codegen": "true", "spec": {"run": "true"}}, "spec"),
    ],
)
def test_a_bad_queue_job_leaves_the_job_ready_for_a_good_one(server, fields, field):
    job_id = server.add()

    with refused("INVALID_ARGUMENT", f"{field}: "):
        server.sky.QueueJob(sky.QueueJobRequest(job_id=job_id, **fields))

    server.sky.QueueJob(sky.QueueJobRequest(job_id=job_id, codegen="echo fine"))
    assert server.tail(job_id) == ("fine\n", 0)


def test_a_job_cannot_be_queued_twice_with_different_scripts(server):
    job_id = server.queue("echo first")
    with refused("FAILED_PRECONDITION", "job_id", "codegen"):
        server.sky.QueueJob(sky.QueueJobRequest(job_id=job_id, codegen="echo second"))
    assert server.tail(job_id) == ("first\n", 0)


@pytest.mark.parametrize("method", ["GetJobStatus", "CancelJobs", "GetLogDirsForJobs"])
def test_100_000_ids_are_too_many(server, method):
    with refused("INVALID_ARGUMENT", "job_ids", "10,000"):
        getattr(server.sky, method)(getattr(sky, f"{method}Request")(job_ids=range(100_000)))


def test_8000_unknown_ids_get_the_real_status_and_cancel_nothing(server, gate):
    job_id = server.submit(gate)
    with refused("NOT_FOUND", "job_ids", "7,995 more"):
        server.jobs.BatchCancelJobs(pb.BatchCancelJobsRequest(job_ids=[job_id, *range(UNKNOWN, UNKNOWN + 8000)]))
    gate.open()
    assert server.outcome(job_id) == "SUCCEEDED"


def test_a_name_that_looks_like_a_path_stays_a_label(serve, tmp_path):
    server = serve()
    job_id = server.queue("echo hi", job_name="../../x", username="../../y", run_timestamp="../../z")

    assert server.tail(job_id) == ("hi\n", 0)
    assert server.job(job_id).name == "../../x"
    assert not {"x", "y", "z"} & {path.name for path in [*tmp_path.rglob("*"), *tmp_path.parent.iterdir()]}


def test_a_missing_program_fails_its_job_with_its_name(server):
    job = server.wait(server.submit(command=["no-such-program", "x"]))

    assert (cause_of(job), job.exit_code) == ("COULD_NOT_START", 127)
    assert "no-such-program" in job.failure.message
    assert "no-such-program" in server.tail(job.job_id)[0]


def test_bytes_that_are_no_request_are_refused(server):
    with refused("INVALID_ARGUMENT", "AddJobRequest"):
        server.channel.unary_unary("/jobs.v1.JobsService/AddJob")(b"\xff\xff\xff")


@pytest.mark.parametrize("token", ["nonsense", "AAAA", "é"])
def test_a_page_token_that_we_did_not_make_is_refused(server, token):
    with refused("INVALID_ARGUMENT", "page_token"):
        server.jobs.ListJobs(pb.ListJobsRequest(page_token=token))


def test_a_request_past_grpcs_size_is_refused(server):
    with pytest.raises(grpc.RpcError) as caught:
        server.submit("#" * 5_000_000)
    assert caught.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
