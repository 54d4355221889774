"""Whether memory, descriptors and disk stay flat over many jobs, with retention on.

Each caller submits a job that prints a line, waits for it, and goes on. Each job has an environment and an input of its
own, so that nothing is shared by chance.
"""

import os
import subprocess
import time
from collections.abc import Iterator
from typing import NamedTuple

from batchctl.v1 import job_service_pb2 as pb
from benchmarks import loads, machine
from benchmarks.figures import Figure, number
from benchmarks.plan import Plan
from benchmarks.server import Server, serving
from benchmarks.wire import NATIVE, Caller, Connection

JOBS = 200_000
KEPT_JOBS = 1000
SAMPLES = 10


class Gauge(NamedTuple):
    title: str
    unit: str


def footprint(server: Server) -> dict[Gauge, float]:
    pids = server.pid, *server.runner_pids()
    # du complains of the files that vanish under it.
    usage = subprocess.run(["du", "-sB1", server.home], capture_output=True, check=False).stdout
    return {
        Gauge("The server's memory", "MB"): machine.megabytes(pids[0], "VmRSS"),
        Gauge("The runners' memory", "MB"): sum(machine.megabytes(pid, "VmRSS") for pid in pids[1:]),
        Gauge("Descriptors of all", "open"): sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids),
        Gauge("The home on disk", "MB"): int(usage.split()[0]) / 1e6,
    }


def run_jobs(server: Server, numbers: range) -> dict[Gauge, float]:
    left, slowest = iter(numbers), 0.0

    def caller() -> Caller:
        nonlocal slowest
        for text in map(str, left):
            spec = {"command": ["/usr/bin/printenv", "BATCH_INPUT"], "inputs": [text], "labels": {"number": text}}
            request = pb.CreateJobRequest(spec=spec, request_id=text, inheritance={"env": {"NUMBER": text}})
            start = time.perf_counter()
            reply = yield NATIVE + "CreateJob", request.SerializeToString()
            slowest = max(slowest, time.perf_counter() - start)
            request = pb.WaitJobRequest(job_id=pb.CreateJobResponse.FromString(reply).job.job_id)
            reply = yield NATIVE + "WaitJob", request.SerializeToString()
            assert pb.WaitJobResponse.FromString(reply).job.tasks.succeeded == 1

    with Connection(server.address) as connection:
        connection.drive(caller() for _ in range(loads.CALLERS))
    return {Gauge("The slowest CreateJob", "ms"): 1000 * slowest}


def measure(plan: Plan) -> Iterator[Figure]:
    step = plan.size(JOBS // SAMPLES)
    with serving(plan.directory(), "--cpus", "8", "--set", f"keep_jobs_count={KEPT_JOBS}") as server:
        samples = [run_jobs(server, range(n * step, (n + 1) * step)) | footprint(server) for n in range(SAMPLES)]
    for gauge in samples[0]:
        values = [sample[gauge] for sample in samples]
        ends = f"{number(values[0])} at {step:,} jobs, and {number(values[-1])} at {SAMPLES * step:,}"
        yield Figure(f"{gauge.title}: {ends}", gauge.unit, values)
