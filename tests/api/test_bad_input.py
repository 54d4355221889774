"""Bad input gets the right status code and a message that names the field."""

import pytest
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from batchctl.jobs.v1 import jobs_pb2 as sky
from batchctl.v1 import admin_service_pb2 as admin
from batchctl.v1 import job_service_pb2 as pb
from harness.server import cause_of, refused

UNKNOWN = 10**12


def newest_id(server):
    return [job.job_id for job in server.jobs.ListJobs(pb.ListJobsRequest(page_size=1)).jobs]


@pytest.mark.parametrize("job_id", [UNKNOWN, 0, -1, 2**63 - 1])
def test_an_unknown_id_is_not_found_by_every_method_that_takes_one(server, job_id):
    for method in pb.DESCRIPTOR.services_by_name["JobService"].methods:
        if "job_id" in method.input_type.fields_by_name:
            others = {"signal": "TERM"} if method.name == "SignalJob" else {}
            with refused("NOT_FOUND", "job_id", str(job_id)):
                list(getattr(server.jobs, method.name)(getattr(pb, method.input_type.name)(job_id=job_id, **others)))


def test_an_unknown_dependency_is_refused_and_nothing_is_stored(server):
    before = newest_id(server)
    with refused("NOT_FOUND", "after", str(UNKNOWN)):
        server.submit("true", after=[{"job_id": UNKNOWN}])
    assert newest_id(server) == before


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
        ({"run": "true", "resources": {"cpus": 65}}, "resources.cpus"),
        ({"run": "true", "resources": {"memory": 512}}, "resources.memory"),
        ({"run": "true", "resources": {"memory": 2**60}}, "resources.memory"),
        ({"run": "true", "resources": {"gpus": 1.5}}, "resources.gpus"),
        ({"run": "true", "resources": {"gpus": 999}}, "resources.gpus"),
        ({"run": "true", "resources": {"named": {"unheard-of": 1}}}, "resources.named"),
        ({"run": "true", "resources": {"named": {"a b": 1}}}, "resources.named"),
        ({"run": "true", "task_count": 0}, "task_count"),
        ({"run": "true", "task_count": 10_000_001}, "task_count"),
        ({"run": "true", "task_count": 2, "first_task_index": 2**31 - 2}, "first_task_index"),
        ({"run": "true", "task_count": 2, "inputs": ["a"]}, "inputs"),
        ({"run": "true", "inputs": ["a"], "task_env": [{}, {}]}, "task_env"),
        ({"run": "true", "inputs": ["a", "\0"]}, "inputs[1]"),
        ({"run": "true", "inputs": ["x" * 131_072]}, "inputs[0]"),
        ({"run": "true", "task_env": [{}, {"env": {"": "x"}}]}, "task_env[1]"),
        ({"run": "true", "input_root": "/in"}, "input_root"),
        ({"run": "true", "max_parallel": -1}, "max_parallel"),
        ({"run": "true", "max_parallel": 2, "in_order": True}, "in_order"),
        ({"run": "true", "retries": -1}, "retries"),
        ({"run": "true", "retry_on": [3]}, "retry_on"),
        (
            {"run": "true", "retries": 1, "retry_delay": {"seconds": 6}, "max_retry_delay": {"seconds": 5}},
            "retry_delay",
        ),
        ({"run": "true", "retries": 1, "retry_on": [3], "fail_on": [4]}, "retry_on"),
        ({"run": "true", "retries": 1, "fail_on": [256]}, "fail_on"),
        ({"run": "true", "timeout": {"seconds": -1}}, "timeout"),
        ({"run": "true", "start_after": {"seconds": 2**60}}, "start_after"),
        ({"run": "true", "env": {"A": "b"}, "secrets": {"A": "c"}}, "secrets"),
        ({"steps": [{"run": "true"}, {"run": "true", "setup": True}]}, "steps[1].setup"),
        ({"steps": [{"run": "true", "background": True}]}, "steps"),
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
        ({"resources_str": "65x[CPU:1]"}, "resources_str"),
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


def test_a_job_cannot_be_queued_twice_with_different_scripts(server, tmp_path):
    job_id = server.queue("echo first")
    with refused("FAILED_PRECONDITION", "job_id", "codegen"):
        server.sky.QueueJob(sky.QueueJobRequest(job_id=job_id, codegen="echo second", remote_log_dir=str(tmp_path)))
    assert not list(tmp_path.iterdir())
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


@pytest.mark.parametrize("name", ["cpus", "gpus", "memory"])
def test_what_nodes_offer_cannot_be_a_named_resource(server, name):
    with refused("INVALID_ARGUMENT", f"name: '{name}' cannot be a named resource"):
        server.admin.SetResource(admin.SetResourceRequest(name=name, total=1))
    with refused("INVALID_ARGUMENT", f"resources.named: '{name}' cannot be a named resource"):
        server.submit("true", resources={"named": {name: 1}})


@pytest.mark.parametrize(
    ("spec", "starts"),
    [
        ({"retry_delay": {"seconds": 600}}, ["retry_delay: has no effect"]),
        ({"lost_retries": 0, "max_retry_delay": {"nanos": 5}}, ["max_retry_delay: has no effect"]),
        ({"lost_retries": 1, "retry_delay": {"seconds": 5}}, []),
        ({"soft_memory": True}, ["soft_memory: has no effect"]),
        ({"soft_memory": True, "resources": {"memory": 2**30}}, []),
        ({"env": {"BATCH_JOB_ID": "1", "BATCH_POOL": "mine"}}, ["env: BATCH_JOB_ID has no effect"]),
        ({"secrets": {"BATCH_TASK_INDEX": "1"}}, ["secrets: BATCH_TASK_INDEX has no effect"]),
    ],
)
def test_a_field_with_no_effect_is_warned_of(server, spec, starts):
    reply = server.jobs.CreateJob(pb.CreateJobRequest(spec={"command": ["true"], **spec}))
    assert [warning.partition(",")[0] for warning in reply.warnings] == starts


def test_a_named_secret_that_batchctl_overrides_is_warned_of(serve, cli):
    cli.home.mkdir(mode=0o700)
    (cli.home / "config.toml").write_text('[secrets]\nkey = "hush"\n')
    spec = {"command": ["true"], "secret_refs": {"BATCH_JOB_ID": "key"}}
    [warning] = serve().jobs.CreateJob(pb.CreateJobRequest(spec=spec)).warnings
    assert warning.startswith("secret_refs: BATCH_JOB_ID has no effect")
