"""What users do meanwhile. Each workload is repeated by a user of its own, and ends when its jobs have."""

import os
import sys
import time
from contextlib import suppress

import grpc

from batchctl import InvalidRequest, NotFound
from batchctl.jobs.v1 import jobs_pb2 as sky
from batchctl.v1 import job_pb2
from faults.services import piped_input, service
from faults.uploads import uploads
from harness.conditions import until
from harness.server import state_of

PLANNED_EXIT_CODE = 3
_QUICKLY = {"retry_delay": 0.02, "max_retry_delay": 0.1}
# A plain child, and one that has left its session and its parent.
_LINGER = "sleep 600 & (setsid sleep 600 &); sleep 600"
_WORKER = """
import os, time, batchctl.worker
for task in batchctl.worker.tasks():
    open(f"{os.environ['RUNS']}/{task.job_id}.{task.task_index}.{task.attempt}-{time.time_ns()}", "w").close()
"""


def single_job(load, chance):
    load.wait(load.submit(f"sleep {chance.uniform(0, 0.5):.2f}", priority=chance.randrange(100)))


def array_of_short_tasks(load, chance):
    retries = chance.choice([0, 5])
    load.wait(load.submit("true", array=chance.randint(30, 80), max_parallel=2, lost_retries=retries, **_QUICKLY))


def retries(load, chance):
    line = f"[ $BATCH_TASK_RETRY_ATTEMPT -ge {chance.randint(1, 3)} ] || exit {PLANNED_EXIT_CODE}"
    load.wait(load.submit(line, array=2, retries=2, **_QUICKLY))


def sweep(load, chance):
    """Each task that has succeeded has the result of its last attempt."""
    line = 'echo "{\\"got\\": $n, \\"attempt\\": $BATCH_TASK_RETRY_ATTEMPT}" > "$BATCH_RESULT"'
    job = load.submit(line, grid={"n": range(chance.randint(5, 30))}, max_parallel=2, lost_retries=5, **_QUICKLY)
    load.wait(job)
    tasks = load.retry(lambda: list(job.tasks()))
    for row, task in zip(load.retry(job.results), tasks, strict=True):
        if row["state"] == "SUCCEEDED":
            assert (row.get("got"), row.get("attempt")) == (row["n"], task.latest_attempt.attempt), f"{job.id}: {row}"


def dependency(load, chance):
    first = load.submit(f"exit {chance.choice([0, PLANNED_EXIT_CODE])}")
    second = load.wait(load.submit("true", after=first))
    assert state_of(load.wait(first)) == "SUCCEEDED" or not second.HasField("start_time")


def cancel(load, chance):
    job = load.submit(chance.choice(["", "trap '' TERM; "]) + _LINGER, array=chance.randint(1, 2), grace=0.1)
    time.sleep(chance.uniform(0, 0.2))
    if state_of(load.retry(job.cancel)) == "CANCELLING":
        load.saw(job.id, "CANCELLED")
    load.wait(job)
    assert not load.rig.task_pids(job.id), f"job {job.id} has ended before its processes"


def hold(load, chance):
    job = load.submit("true", array=30, max_parallel=2, hold=chance.random() < 0.5)
    try:
        for _ in range(4):
            load.retry(job.hold)
            time.sleep(chance.uniform(0, 0.05))
            load.retry(job.release)
    except InvalidRequest as error:
        if "has ended" not in str(error):
            raise
    load.wait(job)


def log_follower(load, chance):
    harm = load.rig.log_harm
    job = load.submit("for n in 1 2 3; do seq ${n}000 ${n}999; sleep 0.05; done")
    followed = load.retry(lambda: b"".join(job.logs(follow=True)))
    has_succeeded = state_of(load.wait(job)) == "SUCCEEDED"
    if harm == load.rig.log_harm and harm % 2 == 0:
        whole = b"".join(b"%d\n" % number for number in range(1000, 4000))
        assert followed == whole if has_succeeded else whole.startswith(followed), f"job {job.id} has a wrong log"


def skypilot(load, chance):
    name = load.new_name()
    key = [("idempotency-key", name)]
    job_id = load.sky(lambda stub: stub.AddJob(sky.AddJobRequest(job_name=name), metadata=key)).job_id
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


def outputs(load, chance):
    """An output is two files, so that half of one would show."""
    directory = load.rig.directory / load.new_name()
    line = 'mkdir "$BATCH_OUTPUT"; seq 100 > "$BATCH_OUTPUT/a"; seq 100 > "$BATCH_OUTPUT/b"'
    job = load.submit(line, array=8, output_dir=directory, lost_retries=chance.choice([0, 5]), **_QUICKLY)
    load.wait(job)
    whole = "".join(f"{number}\n" for number in range(1, 101))
    for task in load.retry(lambda: list(job.tasks())):
        output = directory / str(task.task_index)
        if task.state == job_pb2.TASK_STATE_SUCCEEDED or output.exists():
            found = {name: (output / name).read_text() for name in os.listdir(output)}
            assert found == {"a": whole, "b": whole}, f"{output} of job {job.id} is not whole"


def gang(load, chance):
    """No rank may pass the barrier before the other has reached it."""
    marks = f"{load.rig.directory}/{load.new_name()}.$BATCH_TASK_RETRY_ATTEMPT"
    fail_once = f"[ $NODE_RANK.$BATCH_TASK_RETRY_ATTEMPT != 1.0 ] || exit {chance.choice([0, PLANNED_EXIT_CODE])}"
    steps = [
        {"command": load.command(f": > {marks}.$NODE_RANK")},
        {"barrier": {}},
        {"command": ["sh", "-c", f"[ -e {marks}.0 ] && [ -e {marks}.1 ] || exit 9; {fail_once}"]},
    ]
    load.wait(load.submit_job(steps=steps, gang=2, cpus=0.5, retries=1, workdir="/", **_QUICKLY))


def pool(load, chance):
    name, worker = load.new_name(), [sys.executable, "-I", "-c", _WORKER]
    options = {"size": 2, "cpus": 0.5, "env": {"RUNS": load.rig.runs}, "workdir": "/", "request_id": name}
    made = load.retry(lambda: load.client.create_pool(name, worker, recycle_after=chance.choice([None, 20]), **options))
    for _ in range(2):
        load.wait(
            load.submit_job(pool=name, array=chance.randint(5, 50), lost_retries=chance.choice([0, 5]), **_QUICKLY)
        )
        load.retry(lambda: made.resize(chance.randint(1, 2)))
    with suppress(NotFound):  # The answer to the first try may have been lost.
        load.retry(made.delete)


def container(load, chance):
    """The working directory is mounted, so that a run can leave its file there."""
    options = {"image": str(load.rig.directory / "image"), "workdir": load.rig.runs, "grace": 0.1}
    if chance.random() < 0.5:
        load.wait(load.submit("true", **options))
        return
    job = load.submit("sleep 600 & sleep 600", **options)
    time.sleep(chance.uniform(0, 1))
    load.retry(job.cancel)
    load.wait(job)
    until(lambda: not load.rig.task_pids(job.id))


PLAIN = [single_job, array_of_short_tasks, retries, dependency, cancel, hold, log_follower, skypilot]
# Tasks that write files are here, as they would fail by themselves under a full disk or a limit on file sizes.
BEYOND_PLAIN_JOBS = [array_of_short_tasks, sweep, outputs, uploads, gang, pool, service, piped_input, container]
ON_RAY = [array_of_short_tasks, retries, dependency, log_follower, outputs, gang, pool, service]
