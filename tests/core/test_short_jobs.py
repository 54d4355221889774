"""On a real server, the jobs that wait in a slot behind another job are like any that wait."""

import pytest

from batchctl.v1 import job_service_pb2 as pb
from batchctl.v1.job_pb2 import TaskState
from batchctl.v1.pipeline_service_pb2 import CreatePipelineRequest
from batchctl.v1.pipeline_service_pb2_grpc import PipelineServiceStub
from harness.server import cause_of, state_of

SHORT, BEHIND = 30, 6


def submit_around(server, runs, script):
    """Short jobs, the script, and more short jobs. Returns the id of the script's job, and those behind it."""
    scripts = [f"echo {n} >> {runs}" for n in range(SHORT + BEHIND)]
    scripts.insert(SHORT, script)
    jobs = [{"spec": {"command": ["sh", "-c", one]}} for one in scripts]
    reply = PipelineServiceStub(server.channel).CreatePipeline(iter([CreatePipelineRequest(jobs=jobs, last=True)]))
    return reply.job_ids[SHORT], reply.job_ids[SHORT + 1 :]


def order_of(runs):
    return list(map(int, runs.read_text().split()))


def test_they_can_be_changed_and_leave_no_trace_of_a_start(serve, gate, tmp_path):
    server = serve("--cpus", "1")
    _, (cancelled, held, deleted, lowered, plain, raised) = submit_around(server, tmp_path / "runs", str(gate))
    gate.wait_until_reached()

    server.jobs.DeleteJob(pb.DeleteJobRequest(job_id=deleted))
    server.cancel(cancelled)
    assert server.state(cancelled) == "CANCELLED"
    server.jobs.HoldJob(pb.HoldJobRequest(job_id=held))
    server.jobs.UpdateJob(pb.UpdateJobRequest(job_id=lowered, priority=49))
    server.jobs.UpdateJob(pb.UpdateJobRequest(job_id=raised, priority=51))
    assert (server.state(plain), server.why(plain)[0]) == ("QUEUED", "RESOURCES")
    for job_id in (cancelled, held, lowered, plain, raised):
        assert not server.attempts(job_id)
        assert not any(event.HasField("task") for event in server.events(job_id))
    gate.open()

    server.wait(lowered)
    assert order_of(tmp_path / "runs") == [*range(SHORT), SHORT + 5, SHORT + 4, SHORT + 3]


@pytest.mark.parametrize("victim", ["runner", "server"])
def test_they_run_once_after_a_kill(serve, gate, tmp_path, victim):
    server = serve("--cpus", "1")
    pid = server.process.pid if victim == "server" else "$PPID"
    killer, behind = submit_around(server, tmp_path / "runs", f"{gate}; kill -9 {pid}")
    gate.open()
    if victim == "server":
        server.process.wait()
        server.start()

    assert {state_of(server.wait(job_id)) for job_id in behind} == {"SUCCEEDED"}
    assert order_of(tmp_path / "runs") == list(range(SHORT + BEHIND))
    assert victim == "server" or cause_of(server.job(killer)) == "LOST"


def test_a_hold_that_comes_as_a_job_starts_says_which_was_first(server, gate):
    job_id = server.submit(gate)
    job = server.jobs.HoldJob(pb.HoldJobRequest(job_id=job_id)).job
    states = {TaskState.Name(task.state) for task in server.tasks(job_id)}
    assert (state_of(job), *states) in [("RUNNING", "TASK_STATE_RUNNING"), ("QUEUED", "TASK_STATE_PENDING")]
    server.cancel(job_id)
