"""No caller can take all of the server's streams, memory or time."""

import os
import queue
import threading

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from batchctl.app.commits.watchers import Watchers, end_of
from batchctl.core.model.decision import Decision
from batchctl.core.model.records import Attempt, AttemptId, Job
from batchctl.core.model.transitions import JobState
from batchctl.spec.spec import Policy
from batchctl.v1 import job_service_pb2 as pb
from batchctl.v1.pipeline_service_pb2 import CreatePipelineRequest
from batchctl.v1.pipeline_service_pb2_grpc import PipelineServiceStub
from harness.conditions import WAIT_TIMEOUT, until
from harness.server import refused


def bearer(server, name, role):
    return [("authorization", f"Bearer {server.new_token(name, role)}")]


def all_it_can_open(open_one):
    streams = []
    with refused("RESOURCE_EXHAUSTED", "max_streams"):
        for _ in range(100):
            next(stream := open_one())
            streams.append(stream)
    return streams


def test_each_caller_leaves_streams_for_others_and_an_administrator_always_gets_in(serve):
    server = serve("--set", "max_streams=8", "--require-token", is_open=False)
    request = pb.ReadLogRequest(job_id=server.submit("true", hold=True), follow=True)

    def follow_as(name, role):
        token = bearer(server, name, role)
        return all_it_can_open(lambda: server.jobs.ReadLog(request, metadata=token))

    with server.connect() as channel:
        held = [all_it_can_open(lambda: HealthStub(channel).Watch(HealthCheckRequest()))]
        held += [follow_as(f"reader{number}", "READ_ONLY") for number in range(4)]
        held += [follow_as("boss", "ADMIN")]

        assert list(map(len, held)) == [4, 2, 1, 1, 0, 8]
        assert server.output_of("echo in") == "in\n"


def test_a_commit_wakes_only_the_followers_of_the_tasks_that_it_changes():
    def commit(state, index):
        attempt = Attempt(AttemptId(1, index, 0))
        job = Job(1, "ann", state, Policy(), created_at=0, total=2, next_task=2)
        watchers.after_commit(Decision(jobs={1: job}, attempts={attempt.id: attempt}))

    watchers, woken = Watchers(), []
    with watchers.watch(end_of(1), (1, 0)) as first, watchers.watch(end_of(1), (1, 1)) as second:
        first.wake, second.wake = lambda: woken.append(0), lambda: woken.append(1)
        commit(JobState.RUNNING, 0)
        assert woken == [0]
        commit(JobState.FAILED, 0)
        assert set(woken[1:]) == {0, 1}


def test_the_follower_of_a_task_ends_with_it_while_its_job_goes_on(server, gate):
    job_id = server.submit(f'echo hi; [ "$BATCH_TASK_INDEX" = 0 ] || {{ {gate}; }}', task_count=2, hold=True)
    follower = server.jobs.ReadLog(pb.ReadLogRequest(job_id=job_id, task_index=0, follow=True), timeout=WAIT_TIMEOUT)
    next(follower)

    server.jobs.ReleaseJob(pb.ReleaseJobRequest(job_id=job_id))

    assert b"".join(reply.data for reply in follower) == b"hi\n"
    gate.open()
    assert server.outcome(job_id) == "SUCCEEDED"


def test_a_log_comes_in_pieces_that_are_cheap_to_hold_for_a_stalled_reader(server):
    job_id = server.wait(server.submit("head -c 3M /dev/zero")).job_id
    sizes = [len(reply.data) for reply in server.jobs.ReadLog(pb.ReadLogRequest(job_id=job_id))]
    assert (sum(sizes), max(sizes)) == (3 * 2**20, 64 * 1024)


@pytest.mark.parametrize(
    ("spec", "words"),
    [({"run": "#" * 2_500_000}, "64MiB together"), ({"command": ["a"] * 150_000}, "1,000,000 arguments")],
    ids=["bytes", "entries"],
)
def test_a_pipeline_that_never_ends_is_refused(server, spec, words):
    part = CreatePipelineRequest(jobs=[{"spec": spec}])
    with refused("INVALID_ARGUMENT", words):
        PipelineServiceStub(server.channel).CreatePipeline(iter(lambda: part, None), timeout=WAIT_TIMEOUT)


def test_the_uploads_of_one_caller_share_one_limit_and_others_go_on(serve):
    server = serve("--set", "max_upload_size=1M")
    ann = bearer(server, "ann", "READ_WRITE")

    start = pb.CreateLargeJobRequest(job={"spec": {"run": "true", "hold": True}})
    inputs = pb.CreateLargeJobRequest(inputs=[os.urandom(50_000).hex() for _ in range(6)])
    last, may_end = pb.CreateLargeJobRequest(last=True), threading.Event()

    def parts():
        yield from (start, inputs)
        may_end.wait(WAIT_TIMEOUT)
        yield last

    uploads = [server.jobs.CreateLargeJob.future(parts(), metadata=ann) for _ in range(2)]

    [too_much] = until(lambda: [upload for upload in uploads if upload.done()])
    with refused("RESOURCE_EXHAUSTED", "1MiB", "max_upload_size"):
        too_much.result()
    assert server.jobs.CreateLargeJob(iter([start, inputs, last])).job.tasks.total == 6
    may_end.set()
    assert {upload.code().name for upload in uploads} == {"OK", "RESOURCE_EXHAUSTED"}


def test_callers_that_never_send_their_request_block_nobody(server):
    never = queue.Queue()
    silent = server.channel.stream_unary("/batchctl.v1.JobService/GetJob")
    calls = [silent.future(iter(never.get, None)) for _ in range(20)]

    assert server.output_of("echo in") == "in\n"

    for _ in calls:
        never.put(None)
    assert {call.code() for call in calls} == {grpc.StatusCode.INVALID_ARGUMENT}


def test_a_compressed_request_is_measured_by_what_it_inflates_to(server):
    call = server.channel.unary_unary("/batchctl.v1.JobService/CreateJob").future
    code = call(bytes(20 * 2**20), compression=grpc.Compression.Gzip).code()
    assert code in (grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.UNIMPLEMENTED)  # An old gRPC takes none.
