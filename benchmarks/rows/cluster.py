"""How fast the server places tasks on 1,000 nodes, against itself on 16, and how much memory that takes.

The commit loop, `core` and SQLite are real. The engine is a stand-in in the same process, and there is no gRPC.
Tasks are said to take a minute, so none is prefetched, and each is a decision of its own with its attempt and events.
"""

import asyncio
import gc
import math
import os
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from unittest import mock

from batchctl.app.app import App, running_app
from batchctl.app.config.settings import Settings
from batchctl.app.principals import own_user
from batchctl.home import Home
from batchctl.spec.spec import MILLI, JobSpec, Placement, Policy, Shape, Submission
from benchmarks import machine
from benchmarks.figures import Figure
from benchmarks.plan import Plan
from benchmarks.simulated_engine import ENDS, NODE, SLOTS_A_NODE, STAYS, SimulatedEngine

BY_CPUS, BY_GPUS = Shape(cpu_milli=8 * MILLI), Shape(gpu_milli=MILLI)  # The second leaves CPUs free on a full node.
NODES, FEW_NODES = 1000, 16
TASKS, JOBS = 1_000_000, 10_000
SECONDS = 2
LOADS = {
    "array": "One array",
    "gpus": "On GPUs",
    "spread": "With `placement: spread`",
    "gang": "While a gang waits",  # Capacity is reserved for it, and it never gets all.
    "short": "Of tasks short enough to prefetch",
    "jobs": "In many jobs",
    "jobs-gpus": "In many jobs, on GPUs",
}


@dataclass(frozen=True)
class Result:
    fill: float  # seconds, from the first submission until every slot has a task
    rate: float  # of the tasks that ended and were replaced
    reads: list[float]  # the seconds that each took, with its wait for the event loop
    megabytes: float


def specs_of(load: str, nodes: int, plan: Plan) -> list[JobSpec]:
    shape, placement = BY_GPUS if load.endswith("gpus") else BY_CPUS, Placement.SPREAD if load == "spread" else None
    if load.startswith("jobs"):  # Each runs as few tasks at once as will still fill the cluster.
        jobs = plan.size(JOBS)
        most = math.ceil(nodes * SLOTS_A_NODE / jobs)
        policy = Policy(shape, task_count=TASKS // jobs, max_parallel=most)
        return [JobSpec(steps=ENDS, policy=policy)] * jobs
    array = JobSpec(steps=ENDS, policy=Policy(shape, task_count=TASKS, placement=placement))
    if load == "gang":  # It will want whole nodes, so a task that never ends on each keeps it waiting.
        return [JobSpec(steps=STAYS, policy=Policy(shape, task_count=nodes, max_per_node=1)), array]
    return [array]


async def submit(app: App, specs: list[JobSpec]) -> list[int]:
    return await asyncio.gather(*(app.submissions.submit(Submission(spec, "user"), {}, own_user()) for spec in specs))


async def settle(app: App) -> None:
    """Returns once all that the engine has reported is on disk."""
    await submit(app, [JobSpec(steps=STAYS, policy=Policy(held=True))])


async def timed_read(app: App, job_id: int) -> float:
    """What GetJob does, for a call that arrives in 10 ms."""
    arrival = time.perf_counter() + 0.01
    await asyncio.sleep(0.01)
    app.jobs.view(job_id), app.jobs.spec(job_id), app.jobs.wait_reason(job_id)
    return time.perf_counter() - arrival


async def drive(app: App, engine: SimulatedEngine, load: str, plan: Plan) -> Result:
    nodes = len(engine.cluster.nodes)
    specs, start = specs_of(load, nodes, plan), time.perf_counter()
    job_ids = await submit(app, specs)
    fill = time.perf_counter() - start
    slots, tasks = nodes * SLOTS_A_NODE, sum(spec.policy.task_count for spec in specs)
    assert engine.placed == slots
    if load == "gang":
        gang = Policy(Shape(NODE.capacity.cpu_milli), priority=60, task_count=nodes // FEW_NODES, is_gang=True)
        await submit(app, [JobSpec(steps=STAYS, policy=gang)])

    await settle(app)
    engine.is_ending, start, reads = True, time.perf_counter(), []
    engine.end_some()
    while time.perf_counter() - start < SECONDS and engine.ended < tasks - slots:
        reads.append(await timed_read(app, job_ids[-1]))
    rate = engine.ended / (time.perf_counter() - start)
    engine.is_ending, megabytes = False, machine.megabytes(os.getpid(), "VmHWM")

    await settle(app)
    assert sum(app.jobs.view(job_id).job.succeeded for job_id in job_ids) == engine.ended > 0
    return Result(fill, rate, reads, megabytes)


def run(load: str, nodes: int, plan: Plan) -> Result:
    async def serve(home: Home) -> Result:
        async with running_app(home, Settings(), dispatch=True) as app:
            gc.freeze()  # As a server does. Otherwise the slowest read is a collection that walks every module.
            return await drive(app, engine, load, plan)

    engine = SimulatedEngine(nodes, task_seconds=0.001 if load == "short" else 60)
    with mock.patch("batchctl.app.host.engines.engine_for", return_value=engine):
        home = Home.locate(plan.directory())
        home.create()
        return asyncio.run(serve(home))


def measure(plan: Plan) -> Iterator[Figure]:
    nodes = plan.size(NODES, least=2 * FEW_NODES)
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as processes:  # so that each run's memory is its own

        def compare(load: str) -> dict[int, list[Result]]:
            sides = {n: lambda n=n: processes.submit(run, load, n, plan).result() for n in (nodes, FEW_NODES)}
            return plan.take_turns(sides)

        for load, title in LOADS.items():
            many, few = compare(load).values()
            ours, theirs = ([result.rate for result in side] for side in (many, few))
            yield Figure(f"{title}, on {nodes:,} nodes", "tasks/s", ours, f"On {FEW_NODES}", theirs)
            yield Figure("Filling that cluster", "s", [result.fill for result in many])
            yield Figure("Its peak memory", "MB", [result.megabytes for result in many])
            yield Figure("Its slowest read", "ms", [1000 * max(result.reads) for result in many])
