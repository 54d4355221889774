"""What users do meanwhile. Each story is repeated by a user of its own, and ends when its jobs have."""

import time

import grpc

from batchctl import InvalidRequest
from batchctl.jobs.v1 import jobs_pb2 as sky
from harness.server import state_of

PLANNED_EXIT_CODE = 3
_QUICKLY = {"retry_delay": 0.02, "max_retry_delay": 0.1}
# A plain child, and one that has left its session and its parent.
_LINGER = "sleep 600 & (setsid sleep 600 &); sleep 600"


def single_job(load, chance):
    load.wait(load.submit(f"sleep {chance.uniform(0, 0.5):.2f}", priority=chance.randrange(100)))


def array_of_short_tasks(load, chance):
    retries = chance.choice([0, 5])
    load.wait(load.submit("true", array=chance.randint(30, 80), max_parallel=2, lost_retries=retries, **_QUICKLY))


def retries(load, chance):
    line = f"[ $BATCH_TASK_RETRY_ATTEMPT -ge {chance.randint(1, 3)} ] || exit {PLANNED_EXIT_CODE}"
    load.wait(load.submit(line, array=2, retries=2, **_QUICKLY))


def dependency(load, chance):
    first = load.submit(f"exit {chance.choice([0, PLANNED_EXIT_CODE])}")
    second = load.wait(load.submit("true", after=first))
    assert state_of(load.wait(first)) == "SUCCEEDED" or not second.HasField("start_time")


def cancel(load, chance):
    job = load.submit(chance.choice(["", "trap '' TERM; "]) + _LINGER, array=chance.randint(1, 2), grace=0.1)
    time.sleep(chance.uniform(0, 0.2))
    if state_of(load.insist(job.cancel)) == "CANCELLING":
        load.saw(job.id, "CANCELLED")
    load.wait(job)
    assert not load.rig.task_pids(job.id), f"job {job.id} has ended before its processes"


def hold(load, chance):
    job = load.submit("true", array=30, max_parallel=2, hold=chance.random() < 0.5)
    try:
        for _ in range(4):
            load.insist(job.hold)
            time.sleep(chance.uniform(0, 0.05))
            load.insist(job.release)
    except InvalidRequest as error:
        if "has ended" not in str(error):
            raise
    load.wait(job)


def log_follower(load, chance):
    harm = load.rig.log_harm
    job = load.submit("for n in 1 2 3; do seq ${n}000 ${n}999; sleep 0.05; done")
    followed = load.insist(lambda: b"".join(job.logs(follow=True)))
    has_succeeded = state_of(load.wait(job)) == "SUCCEEDED"
    if harm == load.rig.log_harm and harm % 2 == 0:
        whole = b"".join(b"%d\n" % number for number in range(1000, 4000))
        assert followed == whole if has_succeeded else whole.startswith(followed), f"job {job.id} has a wrong log"


def skypilot(load, chance):
    name = load.new_name()
    job_id = load.sky(lambda stub: stub.AddJob(sky.AddJobRequest(job_name=name))).job_id
    load.acknowledged(job_id, name)
    script = load.script("echo hello; sleep 0.1")
    try:
        load.sky(lambda stub: stub.QueueJob(sky.QueueJobRequest(job_id=job_id, codegen=script)))
    except grpc.RpcError as error:
        if "before it was queued" not in error.details():  # A step of the clock can use up its time for that.
            raise
    if chance.random() < 0.3:
        load.sky(lambda stub: stub.CancelJobs(sky.CancelJobsRequest(job_ids=[job_id])))
    load.sky(lambda stub: list(stub.TailLogs(sky.TailLogsRequest(job_id=job_id, follow=True))))
    load.wait(load.client.job(job_id))


STORIES = [single_job, array_of_short_tasks, retries, dependency, cancel, hold, log_follower, skypilot]
