"""How long a report of usage takes over many jobs, and a reading of `top` over many running tasks."""

from collections.abc import Iterator
from functools import partial

from batchctl.v1.usage_service_pb2 import ReadLoadsRequest, ReadUsageRequest
from batchctl.v1.usage_service_pb2_grpc import UsageServiceStub
from benchmarks import homes
from benchmarks.figures import Figure
from benchmarks.plan import Plan, seconds
from benchmarks.server import serving

RUNNING = 200


def measure(plan: Plan) -> Iterator[Figure]:
    jobs, tasks = plan.size(homes.MILLION), plan.size(RUNNING)
    with serving(homes.with_jobs(plan, jobs)) as server:
        stub = UsageServiceStub(server.channel)

        def report(by: str) -> None:
            assert sum(one.jobs for reply in stub.ReadUsage(ReadUsageRequest(by=by)) for one in reply.groups) >= jobs

        for by in ("user", "label:number"):
            took = [seconds(partial(report, by)) for _ in range(3)]
            yield Figure(f"`usage --by {by}` over {jobs:,} jobs", "s", took)

    with serving(plan.directory()) as server:
        stub = UsageServiceStub(server.channel)

        def count_loads() -> int:
            return sum(len(reply.loads) for reply in stub.ReadLoads(ReadLoadsRequest()))

        server.submit(command=["sleep", "600"], task_count=tasks, resources={"cpus": 0.001})
        while count_loads() < tasks:
            pass
        work = f"`top` with {tasks:,} tasks running, of which it measures for 0.5 s"
        yield Figure(work, "s", [seconds(count_loads) for _ in range(3)])
