"""What SkyPilot's clients rely on."""

from pathlib import Path

import pytest

from batchctl.jobs.v1 import jobs_pb2 as sky
from batchctl.v1.job_service_pb2 import DeleteJobRequest
from harness.conditions import is_alive
from harness.server import cause_of, refused


def listed(server, **fields):
    return [info.job_id for info in server.sky.GetJobQueue(sky.GetJobQueueRequest(**fields)).jobs]


def cancelled(server, **fields):
    return list(server.sky.CancelJobs(sky.CancelJobsRequest(**fields)).cancelled_job_ids)


def test_a_job_goes_from_init_through_pending_and_running_to_its_end(serve, gate):
    server = serve("--cpus", "1")
    first, second = server.queue(gate), server.add()
    assert (first, second) == (1, 2)
    assert server.status(second) == "INIT"

    server.sky.QueueJob(sky.QueueJobRequest(job_id=second, codegen="exit 9"))
    server.wait_until_running(first)
    assert (server.status(first), server.status(second)) == ("RUNNING", "PENDING")
    with refused("NOT_FOUND", "not ended"):
        server.sky.GetJobEndedTimestamp(sky.GetJobEndedTimestampRequest(job_id=first))

    gate.open()
    assert server.tail(second) == ("", 100)
    assert (server.status(first), server.status(second), server.status(3)) == ("SUCCEEDED", "FAILED", "UNSPECIFIED")


def test_statuses_of_stored_jobs_follow_ends_and_deletions(serve):
    server = serve()
    succeeded, failed = (server.wait(server.queue(script)).job_id for script in ("true", "exit 3"))
    cancelled, waiting = server.add(), server.add()
    server.sky.CancelJobs(sky.CancelJobsRequest(job_ids=[cancelled]))
    server.stop()
    server.start()

    def statuses():
        return [server.status(job_id) for job_id in (succeeded, failed, cancelled, waiting, -1, 2**63 - 1)]

    assert statuses() == ["SUCCEEDED", "FAILED", "CANCELLED", "INIT", "UNSPECIFIED", "UNSPECIFIED"]
    server.jobs.DeleteJob(DeleteJobRequest(job_id=succeeded))
    server.sky.CancelJobs(sky.CancelJobsRequest(job_ids=[waiting]))
    assert statuses()[:4] == ["UNSPECIFIED", "FAILED", "CANCELLED", "CANCELLED"]


def test_an_absent_id_means_the_newest_job(serve):
    server = serve()
    assert not server.sky.GetJobStatus(sky.GetJobStatusRequest()).job_statuses
    assert server.tail(None) == ("", 102)
    server.queue("exit 1")
    newest = server.queue("echo newest; exit 2")

    assert server.tail(None) == ("newest\n", 100)
    assert server.sky.GetJobStatus(sky.GetJobStatusRequest()).job_statuses == {newest: sky.JOB_STATUS_FAILED}
    assert server.sky.GetJobExitCodes(sky.GetJobExitCodesRequest()).exit_codes == [2]
    assert list(server.sky.GetLogDirsForJobs(sky.GetLogDirsForJobsRequest()).job_log_dirs) == [newest]
    assert list(server.sky.GetLogDirsForJobs(sky.GetLogDirsForJobsRequest(job_ids=[1, 99])).job_log_dirs) == [1]


def test_the_queue_is_newest_first_and_filtered(serve, gate):
    server = serve("--cpus", "1")
    done = server.wait(server.queue("true", username="ann")).job_id
    running, pending = server.queue(gate, username="ann"), server.queue("true", username="bob")
    added = server.add(username="bob")

    assert listed(server) == [pending, running]
    assert listed(server, all_jobs=True) == [added, pending, running, done]
    assert listed(server, all_jobs=True, user_hash="ann") == [running, done]
    assert server.sky.GetJobQueue(sky.GetJobQueueRequest()).jobs[0].job_name == "-"


def test_cancel_lists_only_what_it_cancelled(serve, gate):
    server = serve()
    done = server.wait(server.queue("true")).job_id
    anns, bobs, added = server.queue(gate, username="ann"), server.queue(gate, username="bob"), server.add()

    assert cancelled(server) == []
    assert cancelled(server, job_ids=[done, added, 99]) == [added]
    assert cancelled(server, cancel_all=True, user_hash="bob") == [bobs]
    assert cancelled(server, cancel_all=True) == [anns]
    assert [server.status(job_id) for job_id in (done, anns, bobs, added)] == ["SUCCEEDED", *["CANCELLED"] * 3]


def test_fail_all_ends_the_processes_of_added_jobs_and_spares_native_ones(serve, new_gate):
    server, theirs, ours = serve("--cpus", "2"), new_gate(), new_gate()
    running, added, native = server.queue(theirs), server.add(), server.submit(str(ours))
    [pid] = theirs.wait_until_reached()

    server.sky.FailAllInProgressJobs(sky.FailAllInProgressJobsRequest())

    assert (server.status(running), server.status(added)) == ("FAILED_DRIVER", "FAILED_DRIVER")
    assert cause_of(server.wait(running)) == "ABORTED"
    assert not is_alive(pid)
    ours.open()
    assert server.outcome(native) == "SUCCEEDED"


def test_a_job_that_is_never_queued_expires(serve):
    server = serve("--set", "queue_within=0.1")
    job_id = server.add()

    assert cause_of(server.wait(job_id)) == "NEVER_QUEUED"
    assert server.status(job_id) == "FAILED_DRIVER"
    with refused("FAILED_PRECONDITION", "before it was queued"):
        server.sky.QueueJob(sky.QueueJobRequest(job_id=job_id, codegen="true"))


def test_a_repeated_queue_job_runs_the_job_once(server, tmp_path):
    request = sky.QueueJobRequest(job_id=server.add(), codegen=f"echo ran >> {tmp_path}/runs")
    for call in [server.sky.QueueJob.future(request) for _ in range(10)]:
        call.result()
    server.wait(request.job_id)
    server.sky.QueueJob(request)

    assert len(server.attempts(request.job_id)) == 1
    assert (tmp_path / "runs").read_text() == "ran\n"


@pytest.mark.parametrize(
    ("codegen", "script_path"),
    [
        ("echo $((6 * 7))", ""),
        ("[[ 1 ]] && echo 42", "job.sh"),
        ("print(6 * 7)", "sky_job_3"),
        ("#!/bin/sh\necho 42", "sky_job_3"),
        ("#!/usr/bin/env python3\nprint(42)", ""),
    ],
)
def test_the_shebang_or_else_the_script_path_chooses_the_interpreter(server, codegen, script_path):
    job_id = server.add()
    server.sky.QueueJob(sky.QueueJobRequest(job_id=job_id, codegen=codegen, script_path=script_path))
    assert server.tail(job_id) == ("42\n", 0)


def test_without_codegen_the_file_at_script_path_runs(server):
    (server.cli.directory / "uploaded").write_text("print('from the file')")
    job_id = server.add()
    server.sky.QueueJob(sky.QueueJobRequest(job_id=job_id, script_path="~/uploaded"))
    assert server.tail(job_id) == ("from the file\n", 0)


def test_no_file_of_the_callers_is_overwritten(server, tmp_path):
    script, log = tmp_path / "job.sh", tmp_path / "run.log"
    script.write_text("mine")
    log.write_text("mine too")
    request = sky.QueueJobRequest(
        job_id=server.add(), codegen="echo hi", script_path=str(script), remote_log_dir=str(tmp_path)
    )

    _, call = server.sky.QueueJob.with_call(request)

    assert server.tail(request.job_id) == ("hi\n", 0)
    assert (script.read_text(), log.read_text()) == ("mine", "mine too")
    assert "remote_log_dir" in dict(call.trailing_metadata())["batchctl-warning"]


def test_the_log_is_run_log_in_both_directories(server, tmp_path):
    added = server.sky.AddJob(sky.AddJobRequest())
    server.sky.QueueJob(sky.QueueJobRequest(job_id=added.job_id, codegen="echo hi", remote_log_dir=f"{tmp_path}/a/b"))
    server.wait(added.job_id)

    assert Path(added.log_dir, "run.log").read_text() == (tmp_path / "a/b/run.log").read_text() == "hi\n"


def test_managed_job_is_warned_about_by_name(server):
    request = sky.QueueJobRequest(job_id=server.add(), codegen="true", managed_job={"name": "x"})
    _, call = server.sky.QueueJob.with_call(request)
    assert dict(call.trailing_metadata())["batchctl-warning"].startswith("managed_job")


@pytest.mark.parametrize(
    ("resources", "cpus"), [("1x[CPU:4]", 4), ("1x[CPU:0.5+][Spot]", 0.5), ("a big one, please", 1), ("", 1)]
)
def test_resources_str_sets_the_shape_or_stays_a_label(server, resources, cpus):
    assert server.job(server.queue("true", resources_str=resources)).spec.resources.cpus == cpus


def test_a_whole_spec_can_be_queued(server):
    job_id = server.add(job_name="kept")
    server.sky.QueueJob(sky.QueueJobRequest(job_id=job_id, spec={"command": ["printenv", "A"], "env": {"A": "b"}}))

    assert server.tail(job_id) == ("b\n", 0)
    assert server.job(job_id).name == "kept"


def test_a_queue_too_large_for_one_reply_names_the_paged_rpc(serve):
    server = serve()
    for _ in range(70):
        server.add(metadata=f'"{"x" * 65_000}"')
    with refused("RESOURCE_EXHAUSTED", "ListJobs"):
        listed(server, all_jobs=True)
