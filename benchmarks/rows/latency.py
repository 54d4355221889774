"""How long one job of `true` takes on an idle server, from its submission until the caller knows that it has ended."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from statistics import median

from batchctl.jobs.v1 import jobs_pb2 as sky
from batchctl.v1 import job_service_pb2 as pb
from benchmarks import machine
from benchmarks.figures import Figure, Target, number
from benchmarks.peers import task_spooler
from benchmarks.peers.roster import TASK_SPOOLER
from benchmarks.plan import Plan, seconds
from benchmarks.server import serving
from benchmarks.wire import NATIVE, SKYPILOT, Caller, Connection

JOBS_A_ROUND = 20
REST = 0.015  # so that nothing of one job is still under way at the next


def by_create_job() -> Caller:
    reply = yield NATIVE + "CreateJob", pb.CreateJobRequest(spec={"command": ["true"]}).SerializeToString()
    job_id = pb.CreateJobResponse.FromString(reply).job.job_id
    reply = yield NATIVE + "WaitJob", pb.WaitJobRequest(job_id=job_id).SerializeToString()
    assert pb.WaitJobResponse.FromString(reply).job.tasks.succeeded == 1


def by_add_job(**what: object) -> Caller:
    job_id = sky.AddJobResponse.FromString((yield SKYPILOT + "AddJob", b"")).job_id
    yield SKYPILOT + "QueueJob", sky.QueueJobRequest(job_id=job_id, **what).SerializeToString()
    reply = yield SKYPILOT + "TailLogs", sky.TailLogsRequest(job_id=job_id, follow=True).SerializeToString()
    assert sky.TailLogsResponse.FromString(reply) == sky.TailLogsResponse(exit_code=0)


WAYS = {
    "One job of `true`, by CreateJob and WaitJob": by_create_job,
    "The same by AddJob, QueueJob and TailLogs": partial(by_add_job, spec={"command": ["true"]}),
    "The same as a `codegen`, which starts bash": partial(by_add_job, codegen="true"),
}


def milliseconds(work: Callable[[], object], count: int) -> float:
    times = []
    for _ in range(count):
        time.sleep(REST)
        times.append(seconds(work))
    return 1000 * median(times)


def measure(plan: Plan) -> Iterator[Figure]:
    with serving(plan.directory()) as server, Connection(server.address) as connection, ExitStack() as stack:
        works = {title: lambda way=way: connection.drive([way()]) for title, way in WAYS.items()}
        if plan.peers.has(TASK_SPOOLER):
            works[TASK_SPOOLER] = stack.enter_context(task_spooler.running_true(plan.directory()))
        for work in works.values():
            work()
        count = plan.size(JOBS_A_ROUND, least=5)
        sides = {name: partial(milliseconds, work, count) for name, work in works.items()}
        times = plan.take_turns(sides | {"fsync": partial(machine.fsync_milliseconds, plan.scratch)}, times=3)
    fsyncs, theirs = 3 * median(times["fsync"]), times.get(TASK_SPOOLER, ())
    baseline = f"{TASK_SPOOLER.name}, after three fsyncs ({number(fsyncs)} ms)"
    for title in WAYS:
        yield Figure(title, "ms", times[title], baseline, theirs, Target("at most", 2), allowance=fsyncs)
