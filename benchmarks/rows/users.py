"""How fast the server places the waiting jobs of 100 users, against the same jobs of one user.

As in `cluster`, the commit loop, `core` and SQLite are real, and the engine is a stand-in.
"""

import asyncio
import time
from collections.abc import Iterator
from functools import partial
from unittest import mock

from batchctl.app.app import App, running_app
from batchctl.app.config.settings import Settings
from batchctl.app.principals import own_user
from batchctl.core.model.declared import Limit
from batchctl.home import Home
from batchctl.spec.spec import MILLI, JobSpec, Policy, Shape, Submission
from benchmarks.figures import Figure, Target
from benchmarks.plan import Plan
from benchmarks.rows.cluster import BY_CPUS, BY_GPUS, settle
from benchmarks.simulated_engine import ENDS, SLOTS_A_NODE, STAYS, SimulatedEngine

USERS, JOBS = 100, 10_000
LOADS = {
    "cpus": "on a full machine",
    "gpus": "for GPUs, beside free CPUs",
    "blocked": "of which half never get their GPU",
    "limited": "of which half are over a limit",
}


async def drive(app: App, engine: SimulatedEngine, load: str, users: int, jobs: int) -> float:
    """Returns the rate at which a fifth of the jobs end and are replaced, so that most are waiting throughout."""
    runs = JobSpec(steps=ENDS, policy=Policy(BY_GPUS if load == "gpus" else BY_CPUS))
    specs = [runs] * jobs
    if load in ("blocked", "limited"):
        # One task keeps a GPU, so these never start. It takes the place of one of the machine's tasks.
        holder = JobSpec(steps=STAYS, policy=Policy(Shape(BY_CPUS.cpu_milli, gpu_milli=MILLI)))
        await app.submissions.submit(Submission(holder, "holder"), {}, own_user())
        specs[: jobs // 2] = [JobSpec(steps=STAYS, policy=Policy(Shape(gpu_milli=SLOTS_A_NODE * MILLI)))] * (jobs // 2)
    submissions = (Submission(spec, f"user{number % users}") for number, spec in enumerate(specs))
    await asyncio.gather(*(app.submissions.submit(one, {}, own_user()) for one in submissions))
    if load == "limited":
        await app.limits.set(None, Limit(gpu_milli=MILLI), own_user())
    await settle(app)

    engine.is_ending, start = True, time.perf_counter()
    engine.end_some()
    while engine.ended < jobs // 5:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    engine.is_ending = False
    return engine.ended / (time.perf_counter() - start)


def run(load: str, users: int, plan: Plan) -> float:
    async def serve(home: Home) -> float:
        async with running_app(home, Settings(), dispatch=True) as app:
            return await drive(app, engine, load, users, plan.size(JOBS, least=4 * USERS))

    engine = SimulatedEngine(nodes=1, task_seconds=60)
    with mock.patch("batchctl.app.host.engines.engine_for", return_value=engine):
        home = Home.locate(plan.directory())
        home.create()
        return asyncio.run(serve(home))


def measure(plan: Plan) -> Iterator[Figure]:
    jobs = plan.size(JOBS, least=4 * USERS)
    for load, title in LOADS.items():
        many, one = plan.take_turns({users: partial(run, load, users, plan) for users in (USERS, 1)}).values()
        work = f"{USERS} users with {jobs:,} waiting jobs, {title}"
        yield Figure(work, "jobs/s", many, "One user", one, Target("at least", 0.8))
