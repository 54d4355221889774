"""How long a server takes to start, and then to show the first page of `ls`, with many jobs stored and with none."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from batchctl.v1 import job_service_pb2 as pb
from benchmarks import homes
from benchmarks.figures import Figure, Target
from benchmarks.growth import Cost
from benchmarks.plan import Plan, timed
from benchmarks.server import serving


class Restart(NamedTuple):
    answer: float  # milliseconds, from the start of its process
    listing: float  # milliseconds, of the whole process of `ls`
    megabytes: float


def restart(home: Path, jobs: int) -> Restart:
    start = time.perf_counter()
    with serving(home) as server:
        newest = server.jobs.ListJobs(pb.ListJobsRequest(page_size=1)).jobs
        answer = time.perf_counter() - start
        listing, text = timed(lambda: server.command("ls"))
        assert not jobs or (newest[0].job_id >= jobs and str(jobs) in text.split())
        return Restart(1000 * answer, 1000 * listing, server.peak_megabytes())


def measure(plan: Plan) -> Iterator[Figure]:
    jobs = plan.size(homes.MILLION)
    full, empty = homes.with_jobs(plan, jobs), plan.directory()
    restart(empty, 0)  # It makes the database.
    results = plan.take_turns({"full": lambda: restart(full, jobs), "empty": lambda: restart(empty, 0)})
    for work, field in (
        (f"A restart with {jobs:,} jobs stored", "answer"),
        ("The first `batchctl ls` then", "listing"),
    ):
        ours, theirs = ([getattr(result, field) for result in side] for side in results.values())
        yield Figure(work, "ms", ours, "An empty home", theirs, Target("at most", 2))


def cost(plan: Plan) -> Cost:
    jobs = plan.size(homes.MILLION)
    result = restart(homes.with_jobs(plan, jobs), jobs)
    work = f"A restart and `ls` with {jobs:,} jobs stored"
    return Cost(work, (result.answer + result.listing) / 1000, result.megabytes)
