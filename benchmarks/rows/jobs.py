"""How many separate jobs finish in a second, if many callers submit them by AddJob and QueueJob."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks import loads
from benchmarks.figures import Figure, Target
from benchmarks.growth import Cost
from benchmarks.machine import SLOTS
from benchmarks.peers import skylet, starters
from benchmarks.peers.roster import SKYLET
from benchmarks.plan import Plan
from benchmarks.server import Server, serving

JOBS = 2000
FEW_JOBS = 20
SCRIPT = f"#!/bin/sh\n{starters.COMMAND[-1]}\n"


def our_rate(server: Server, count: int) -> float:
    took, log_dirs = loads.run_jobs(server.address, count, lambda _: {"codegen": SCRIPT})
    starters.check_outputs((Path(log_dir, "run.log") for log_dir in log_dirs), count)
    return count / took


def measure(plan: Plan) -> Iterator[Figure]:
    count, few = plan.size(JOBS), plan.size(FEW_JOBS)
    with serving(plan.directory(), "--cpus", str(SLOTS)) as server:
        our_rate(server, FEW_JOBS)
        ours, theirs = plan.take_turns(
            {"ours": lambda: our_rate(server, count), "xargs": lambda: starters.xargs_rate(plan.directory(), count)}
        ).values()
        yield Figure(_work(count), "jobs/s", ours, starters.XARGS, theirs, Target("at least", 0.35))

        sides = {"ours": lambda: our_rate(server, few)}
        if plan.peers.has(SKYLET):
            sides[SKYLET] = lambda: skylet.rate(plan.directory(), few)
        rates = plan.take_turns(sides)
        yield Figure(f"{few:,} such jobs", "jobs/s", rates["ours"], SKYLET.name, rates.get(SKYLET, ()))


def cost(plan: Plan) -> Cost:
    count = plan.size(JOBS)
    with serving(plan.directory(), "--cpus", str(SLOTS)) as server:
        our_rate(server, FEW_JOBS)
        return Cost(_work(count), count / our_rate(server, count), server.peak_megabytes())


def _work(count: int) -> str:
    return f"{count:,} jobs by AddJob and QueueJob, {loads.CALLERS} callers"
