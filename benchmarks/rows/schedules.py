"""What many schedules cost a server between their fires."""

import time
from collections.abc import Iterator
from pathlib import Path

from batchctl.v1 import job_service_pb2
from batchctl.v1 import schedule_service_pb2 as pb
from benchmarks import loads, machine
from benchmarks.figures import Figure, Target
from benchmarks.plan import Plan
from benchmarks.server import Server, serving
from benchmarks.wire import Caller, Connection

SCHEDULES = 10_000
IDLE_SECONDS = 65  # longer than the longest sleep of the server's timer
_CREATE = "/batchctl.v1.ScheduleService/CreateSchedule"


def _create(server: Server, count: int) -> None:
    left = iter(range(count))

    def creator() -> Caller:
        for number in left:
            job = {"command": ["echo", str(number)]}
            spec = {"name": f"leap-{number}", "cron": "0 3 29 2 *", "tz": "Europe/Berlin", "job": job}
            yield _CREATE, pb.CreateScheduleRequest(spec=spec).SerializeToString()

    with Connection(server.address) as connection:
        connection.drive(creator() for _ in range(loads.CALLERS))


def _cpu_seconds(pid: int) -> float:
    """Of all its threads. In an idle server nearly all of it is gRPC's, whose threads poll at an uneven pace."""
    return sum(int(file.read_text().split()[0]) for file in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def _idle_cpu(server: Server, seconds: float) -> float:
    """In milliseconds a minute."""
    time.sleep(1)
    before = _cpu_seconds(server.pid)
    time.sleep(seconds)
    return 60_000 * (_cpu_seconds(server.pid) - before) / seconds


def measure(plan: Plan) -> Iterator[Figure]:
    """One round is enough, as an idle server hardly varies."""
    count, seconds = plan.size(SCHEDULES), plan.size(IDLE_SECONDS)
    with serving(plan.directory()) as server:
        yield Figure("The CPU of an idle server", "ms a minute", [_idle_cpu(server, seconds)])
        _create(server, count)
        idle = _idle_cpu(server, seconds)
        yield Figure(
            f"The same with {count:,} schedules, between fires", "ms a minute", [idle], target=Target("at most", 60)
        )
        yield Figure("Its memory then", "MB", [machine.megabytes(server.pid, "VmRSS")])
        assert not server.jobs.ListJobs(job_service_pb2.ListJobsRequest()).jobs
