"""What users do meanwhile. A workload is run again and again, and ends when its jobs have."""

import sys
import time
from contextlib import contextmanager, suppress

import grpc

from batchctl import CallFailed, Executor, InvalidRequest, NotFound
from batchctl.jobs.v1 import jobs_pb2 as sky
from harness.conditions import until
from harness.server import state_of

PLANNED_EXIT_CODE = 3
QUICKLY = {"retry_delay": 0.02, "max_retry_delay": 0.1}
# A plain child, and one that has left its session and its parent.
_LINGER = "sleep 600 & (setsid sleep 600 &); sleep 600"
_WORKER = """
import os, time, batchctl.worker
for task in batchctl.worker.tasks():
    open(f"{os.environ['RUNS']}/{task.job_id}.{task.task_index}.{task.attempt}-{time.time_ns()}", "w").close()
"""
_CALL = "open(run + str(__import__('time').time_ns()), 'w').close() or data"


def single_job(load, chance):
    load.wait(load.submit(f"sleep {chance.uniform(0, 0.5):.2f}", priority=chance.randrange(100)))


def array_of_short_tasks(load, chance):
    retries = chance.choice([0, 5])
    load.wait(load.submit("true", array=chance.randint(15, 50), max_parallel=2, lost_retries=retries, **QUICKLY))


def separate_jobs(load, chance):
    """Only one fits at a time. So once they have proved short, most wait in its slot, behind tasks of other jobs."""
    lines = [chance.choice(["true"] * 15 + ["sleep 0.3"]) for _ in range(chance.randint(8, 14))]
    options = {"cpus": 4.5, "priority": 99}
    first = load.submit("true", hold=True, **options)
    jobs = [first, *(load.submit(line, after=first, **options) for line in lines)]
    with _unless_ended():
        load.retry(first.release)
    if chance.random() < 0.3:
        time.sleep(chance.uniform(0, 0.1))
        load.retry(chance.choice(jobs[1:]).cancel)
    for job in jobs:
        load.wait(job)


def pipeline(load, chance):
    """It is stored whole or not at all, and a member starts only if those before it have succeeded."""
    name = load.new_name()
    middle = [f"{name}-{number}" for number in range(chance.randint(2, 8))]
    after = {f"{name}-first": [], **{one: [f"{name}-first"] for one in middle}, f"{name}-last": middle}
    options = {"workdir": "/", "env": {"RUNS": load.rig.runs}, "cpus": 3, "lost_retries": chance.choice([0, 5])}
    members = {one: {"command": load.command("true"), "after": after[one], **options, **QUICKLY} for one in after}
    made = load.retry(lambda: load.client.submit_pipeline(members, request_id=name))
    jobs = {member.job.name: member.job for member in load.retry(made.wait).members}
    assert load.kept_jobs or jobs.keys() == after.keys(), f"{name} has the members {list(jobs)}"
    for one, job in jobs.items():
        load.acknowledged(job.job_id, one)
        load.saw(job.job_id, state_of(job))
        may_start = all(state_of(jobs[earlier]) == "SUCCEEDED" for earlier in after[one] if earlier in jobs)
        assert may_start or not job.HasField("start_time"), f"job {job.job_id} has started too soon"


def retries(load, chance):
    line = f"[ $BATCH_TASK_RETRY_ATTEMPT -ge {chance.randint(1, 3)} ] || exit {PLANNED_EXIT_CODE}"
    load.wait(load.submit(line, array=2, retries=2, **QUICKLY))


def sweep(load, chance):
    """Each task that has succeeded has the result of its last attempt."""
    line = 'echo "{\\"got\\": $n, \\"attempt\\": $BATCH_TASK_RETRY_ATTEMPT}" > "$BATCH_RESULT"'
    job = load.submit(line, grid={"n": range(chance.randint(5, 30))}, max_parallel=2, lost_retries=5, **QUICKLY)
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
    with _unless_ended():
        for _ in range(4):
            load.retry(job.hold)
            time.sleep(chance.uniform(0, 0.05))
            load.retry(job.release)
    load.wait(job)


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


def gang(load, chance):
    """No rank may pass the barrier before the other has reached it."""
    marks = f"{load.rig.directory}/{load.new_name()}.$BATCH_TASK_RETRY_ATTEMPT"
    fail_once = f"[ $NODE_RANK.$BATCH_TASK_RETRY_ATTEMPT != 1.0 ] || exit {chance.choice([0, PLANNED_EXIT_CODE])}"
    steps = [
        {"command": load.command(f": > {marks}.$NODE_RANK")},
        {"barrier": {}},
        {"command": ["sh", "-c", f"[ -e {marks}.0 ] && [ -e {marks}.1 ] || exit 9; {fail_once}"]},
    ]
    load.wait(load.submit_job(steps=steps, gang=2, cpus=0.5, retries=1, workdir="/", **QUICKLY))


def pool(load, chance):
    name, worker = load.new_name(), [sys.executable, "-I", "-c", _WORKER]
    options = {"size": 2, "cpus": 0.5, "env": {"RUNS": load.rig.runs}, "workdir": "/", "request_id": name}
    options["recycle_after"] = chance.choice([None, 20])  # Each try must send the same request.
    made = load.retry(lambda: load.client.create_pool(name, worker, **options))
    for _ in range(2):
        load.wait(
            load.submit_job(pool=name, array=chance.randint(5, 50), lost_retries=chance.choice([0, 5]), **QUICKLY)
        )
        load.retry(lambda: made.resize(chance.randint(1, 2)))
    with suppress(NotFound):  # The answer to the first try may have been lost.
        load.retry(made.delete)


def executor(load, chance):
    """A call returns its argument, unless it was lost. The larger size travels as a blob."""
    arguments = [chance.randbytes(chance.choice([10, 10, 100_000])) for _ in range(chance.randint(3, 15))]
    options = {"name": load.new_name(), "cpus": 0.5, "workdir": "/", "env": {"RUNS": load.rig.runs}}
    with load.retry(lambda: Executor(1, client=load.client, client_timeout=60, **options)) as workers:
        load.acknowledged(workers.job.id, options["name"])
        runs = [f"{load.rig.runs}/{workers.job.id}.{index}.0-" for index in range(len(arguments))]
        futures = [workers.submit(eval, _CALL, {"run": run, "data": data}) for run, data in zip(runs, arguments)]  # noqa: B905
        for future, data in zip(futures, arguments, strict=True):
            with suppress(CallFailed):  # A check looks at the cause.
                assert future.result() == data, f"job {workers.job.id} has a wrong result"
    load.wait(workers.job)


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


@contextmanager
def _unless_ended():
    try:
        yield
    except InvalidRequest as error:
        if "has ended" not in str(error):
            raise
