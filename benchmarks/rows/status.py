"""How many calls of GetJobStatus are answered in a second, each for a random stored job."""

from collections.abc import Iterator
from functools import partial

from batchctl.jobs.v1.jobs_pb2 import JOB_STATUS_UNSPECIFIED
from benchmarks import homes, loads
from benchmarks.figures import Figure, Target
from benchmarks.growth import Cost
from benchmarks.peers import bare_grpc
from benchmarks.plan import Plan, timed
from benchmarks.server import serving

FEW_JOBS = 1000
SECONDS = 0.5


def rate(address: str, jobs: int, **options: int) -> float:
    took, calls = timed(lambda: loads.ask_statuses(address, range(1, jobs + 1), SECONDS, **options))
    return len(calls) / took


def measure(plan: Plan) -> Iterator[Figure]:
    many = plan.size(homes.MILLION, least=2 * FEW_JOBS)
    with (
        serving(homes.with_jobs(plan, FEW_JOBS)) as small,
        serving(homes.with_jobs(plan, many)) as large,
        bare_grpc.serving() as empty,
    ):
        sides = {
            "empty": partial(rate, empty, FEW_JOBS, expected=JOB_STATUS_UNSPECIFIED),
            "small": partial(rate, small.address, FEW_JOBS),
            "large": partial(rate, large.address, many),
        }
        for side in sides.values():
            side()
        rates = plan.take_turns(sides, times=3)
    work, target = f"GetJobStatus, {loads.CALLERS} callers", Target("at least", 0.9)
    yield Figure(work, "calls/s", rates["small"], "An empty `grpc.aio` handler", rates["empty"], target)
    work = f"The same with {many:,} jobs stored"
    yield Figure(work, "calls/s", rates["large"], f"With {FEW_JOBS:,}", rates["small"], target)


def cost(plan: Plan) -> Cost:
    jobs, calls = plan.size(homes.MILLION), 10_000
    with serving(homes.with_jobs(plan, jobs)) as server:
        rate(server.address, jobs)
        work = f"{calls:,} calls of GetJobStatus with {jobs:,} jobs stored"
        return Cost(work, calls / rate(server.address, jobs), server.peak_megabytes())
