"""Whether memory, descriptors and disk stay flat over 200,000 jobs, with retention on.

32 callers each submit a job that prints a line, wait for it, and go on. Each has an environment and an input of its
own, so that nothing is shared by chance. `python benchmarks/soak.py N` runs N jobs.
"""

import asyncio
import os
import subprocess
import sys
import time
from pathlib import Path

import grpc

from batchctl.v1 import job_service_pb2 as pb
from batchctl.v1.job_service_pb2_grpc import JobServiceStub
from harness import CHANNEL_OPTIONS, Server, batchctl_server, print_machine, status_megabytes

CALLERS = 32
KEPT_JOBS = 1000
SAMPLES = 10


def footprint(server: Server) -> str:
    [runner] = map(int, Path(f"/proc/{server.pid}/task/{server.pid}/children").read_text().split())
    # du complains of the files that vanish under it.
    usage = subprocess.run(["du", "-sk", server.home], capture_output=True, check=False).stdout
    memory = "  ".join(f"{status_megabytes(pid, 'VmRSS'):9.1f}" for pid in (server.pid, runner))
    descriptors = sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in (server.pid, runner))
    return f"{memory}  {descriptors:11}  {int(usage.split()[0]) / 1000:7.1f}"


async def run_jobs(stub: JobServiceStub, numbers: range) -> float:
    """Returns the seconds of the slowest CreateJob."""
    left, slowest = iter(numbers), 0.0

    async def caller() -> None:
        nonlocal slowest
        for number in map(str, left):
            spec = {"command": ["/usr/bin/printenv", "BATCH_INPUT"], "inputs": [number], "labels": {"number": number}}
            request = pb.CreateJobRequest(spec=spec, request_id=number, inheritance={"env": {"NUMBER": number}})
            start = time.perf_counter()
            job_id = (await stub.CreateJob(request)).job.job_id
            slowest = max(slowest, time.perf_counter() - start)
            assert (await stub.WaitJob(pb.WaitJobRequest(job_id=job_id))).job.tasks.succeeded == 1

    await asyncio.gather(*(caller() for _ in range(CALLERS)))
    return slowest


async def soak(server: Server, jobs: int) -> None:
    print("   jobs  server MB  runner MB  descriptors  disk MB  slowest CreateJob")
    async with grpc.aio.insecure_channel(server.address, CHANNEL_OPTIONS) as channel:
        for first in range(0, jobs, jobs // SAMPLES):
            numbers = range(first, first + jobs // SAMPLES)
            slowest = await run_jobs(JobServiceStub(channel), numbers)
            print(f"{numbers.stop:7,}  {footprint(server)}  {1000 * slowest:14.0f} ms", flush=True)


def main() -> None:
    print_machine()
    with batchctl_server("--cpus", "8", "--set", f"keep_jobs_count={KEPT_JOBS}") as server:
        asyncio.run(soak(server, int(sys.argv[1]) if sys.argv[1:] else 200_000))


if __name__ == "__main__":
    main()
