"""The server's peak resident memory, when it is idle and when many jobs wait behind one that holds the only slot."""

from collections.abc import Iterator
from typing import NamedTuple

from batchctl.v1 import job_service_pb2 as pb
from benchmarks import loads, machine
from benchmarks.figures import Figure, Target
from benchmarks.growth import Cost
from benchmarks.plan import Plan, seconds
from benchmarks.server import serving
from benchmarks.wire import NATIVE, Caller, Connection

JOBS = 100_000


class Filling(NamedTuple):
    idle: float
    full: float
    runner: float
    seconds: float


def fill(plan: Plan, count: int) -> Filling:
    left = iter(range(count))

    def submitter() -> Caller:
        for number in left:  # No two are the same, so that nothing is shared by chance.
            request = pb.CreateJobRequest(spec={"name": f"job-{number}", "command": ["echo", str(number)]})
            yield NATIVE + "CreateJob", request.SerializeToString()

    options = "--cpus", "1", "--set", f"max_unfinished_jobs={count + 1}"
    with serving(plan.directory(), *options) as server, Connection(server.address) as connection:
        server.run(command=["true"])
        idle = machine.megabytes(server.pid, "VmHWM")
        holder = server.submit(command=["sleep", "infinity"])
        took = seconds(lambda: connection.drive(submitter() for _ in range(loads.CALLERS)))
        assert [server.job(holder + number).tasks.waiting for number in (1, count)] == [1, 1]
        return Filling(idle, *(machine.megabytes(pid, "VmHWM") for pid in (server.pid, server.runner_pid())), took)


def measure(plan: Plan) -> Iterator[Figure]:
    """One round is enough, as memory hardly varies."""
    count = plan.size(JOBS)
    result = fill(plan, count)
    yield Figure("The memory of an idle server", "MB", [result.idle], target=Target("at most", 120))
    yield Figure(f"The same with {count:,} jobs waiting", "MB", [result.full], target=Target("at most", 250))
    yield Figure("Its runner, beside that", "MB", [result.runner])


def cost(plan: Plan) -> Cost:
    count = plan.size(JOBS)
    result = fill(plan, count)
    return Cost(f"Adding {count:,} jobs that wait", result.seconds, result.full - result.idle)
