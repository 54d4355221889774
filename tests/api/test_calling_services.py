"""What a service that calls us needs: safe retries, streams that resume, one final event, and its trace in the task."""

import json
from concurrent.futures import ThreadPoolExecutor

from batchctl.jobs.v1 import jobs_pb2 as sky
from batchctl.v1 import job_service_pb2 as pb
from batchctl.v1 import schedule_service_pb2 as schedule_pb
from batchctl.v1.schedule_service_pb2_grpc import ScheduleServiceStub
from batchctl.v1.spec_pb2 import JobSpec
from harness.server import refused

PARENT = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"
OTHER_PARENT = PARENT.replace("00f0", "11f1")
RECEIVED, START = "batchctl-received-bytes", "batchctl-log-start"


def add(server, key, **fields):
    return server.sky.AddJob(sky.AddJobRequest(**fields), metadata=[("idempotency-key", key)]).job_id


def tail(server, job_id, metadata, **fields):
    replies = server.sky.TailLogs(sky.TailLogsRequest(job_id=job_id, **fields), metadata=list(metadata.items()))
    return "".join(reply.log_line for reply in replies)


def test_add_job_with_a_key_makes_one_job(server):
    with ThreadPoolExecutor(4) as pool:
        [job_id] = set(pool.map(lambda _: add(server, "once", job_name="a"), range(4)))
    server.sky.QueueJob(sky.QueueJobRequest(job_id=job_id, codegen="true"))
    assert add(server, "once", job_name="a") == job_id
    for different in ({"job_name": "b"}, {"job_name": "a", "metadata": "[]"}):
        with refused("ALREADY_EXISTS", "idempotency-key", f"job {job_id}"):
            add(server, "once", **different)


def test_the_key_stands_in_for_the_request_id_of_a_native_call(server):
    request, metadata = pb.CreateJobRequest(spec=JobSpec(run="true")), [("idempotency-key", "native")]
    assert len({server.jobs.CreateJob(request, metadata=metadata).job.job_id for _ in range(2)}) == 1


def test_a_key_and_a_tail_both_resume_after_a_kill(serve, gate):
    server = serve()
    job_id = add(server, "k")
    server.sky.QueueJob(sky.QueueJobRequest(job_id=job_id, codegen=rf"printf 'a\né\xff\n'; {gate}; echo b; echo c"))
    gate.wait_until_reached()
    call, before = server.sky.TailLogs(sky.TailLogsRequest(job_id=job_id, follow=True, tail=1)), ""
    while not before.endswith("\n"):
        before += next(call).log_line
    cursor = {RECEIVED: str(len(before.encode())), START: dict(call.initial_metadata())[START]}
    server.kill()
    gate.open()
    server.start()
    assert add(server, "k") == job_id
    assert before + tail(server, job_id, cursor, follow=True, tail=1) == "é\ufffd\nb\nc\n"


def test_tail_logs_resumes_at_any_character_also_through_retries(server):
    job_id = server.submit(r"printf 'é\xff%s\n' $BATCH_TASK_RETRY_ATTEMPT; exit 1", retries=1, retry_delay={})
    whole, _ = server.tail(job_id)
    assert whole == "é\ufffd0\né\ufffd1\n"
    for cut in range(len(whole) + 1):
        assert tail(server, job_id, {RECEIVED: str(len(whole[:cut].encode()))}) == whole[cut:]
    with refused("INVALID_ARGUMENT", RECEIVED):
        tail(server, job_id, {RECEIVED: "-1"})
    with refused("INVALID_ARGUMENT", START):
        tail(server, job_id, {RECEIVED: "1"}, tail=1)


def test_one_event_of_a_job_is_final_and_the_command_resumes_after_any(server):
    cancelled, succeeded = server.submit("true", hold=True), server.submit("true")
    server.cancel(cancelled)
    for job_id in (cancelled, succeeded):
        ended, events = server.wait(job_id), server.events(job_id)
        assert [event.job_state for event in events if event.final] == [ended.state]
    lines = server.cli("events", succeeded, "-f", "--json", "--after", events[-3].sequence).stdout.splitlines()
    assert [int(json.loads(line)["event"]["sequence"]) for line in lines] == [one.sequence for one in events[-2:]]


def test_a_callers_trace_reaches_the_task(server):
    def create(parent, request_id="", **spec):
        request = pb.CreateJobRequest(spec=JobSpec(run="echo $TRACEPARENT $TRACESTATE", **spec), request_id=request_id)
        return server.jobs.CreateJob(request, metadata=[("traceparent", parent), ("tracestate", "a=b")]).job.job_id

    assert server.tail(job_id := create(PARENT, "traced"))[0] == f"{PARENT} a=b\n"
    assert create(OTHER_PARENT, "traced") == job_id
    assert server.tail(create("nonsense"))[0] == "\n"
    assert server.tail(create(PARENT, env={"TRACEPARENT": "own"}))[0] == "own a=b\n"


def test_the_trace_of_a_trigger_reaches_the_job_and_its_follow_up(server):
    schedules = ScheduleServiceStub(server.channel)
    job = {"run": "echo $TRACEPARENT", "on_success": "echo $TRACEPARENT"}
    schedules.CreateSchedule(schedule_pb.CreateScheduleRequest(spec={"name": "traced", "cron": "@yearly", "job": job}))
    trigger = schedule_pb.TriggerScheduleRequest(name="traced")
    [job_id] = schedules.TriggerSchedule(trigger, metadata=[("traceparent", PARENT)]).fire.job_ids
    schedules.DeleteSchedule(schedule_pb.DeleteScheduleRequest(name="traced"))
    assert server.tail(job_id)[0] == f"{PARENT}\n"
    [follow_up] = server.jobs.ListJobs(pb.ListJobsRequest(filter={"name": "traced-on-success"})).jobs
    assert server.tail(follow_up.job_id)[0] == f"{PARENT}\n"


def test_the_trace_of_add_job_reaches_the_task_unless_queue_job_has_one(server):
    for metadata, expected in (([], PARENT), ([("traceparent", OTHER_PARENT)], OTHER_PARENT)):
        job_id = server.sky.AddJob(sky.AddJobRequest(), metadata=[("traceparent", PARENT)]).job_id
        for _ in range(2):
            server.sky.QueueJob(sky.QueueJobRequest(job_id=job_id, codegen="echo $TRACEPARENT"), metadata=metadata)
        assert server.tail(job_id)[0] == f"{expected}\n"


def test_the_command_sends_its_own_trace(server):
    env = {"TRACEPARENT": PARENT, "TRACESTATE": "not\nvalid", "BATCHCTL_SERVER": server.address}
    assert server.cli("run", "-c", "echo $TRACEPARENT", env=env).stdout == f"{PARENT}\n"
