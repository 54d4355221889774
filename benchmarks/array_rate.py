"""How many tasks of `sh -c 'echo hi'` finish in a second, against `xargs -P` with as many slots as CPUs.

Ours are timed from CreateJob until WaitJob returns. Each has its attempt and its events committed and a log
file of its own. xargs keeps nothing, and all its output goes to one file.
"""

import os
import subprocess
from pathlib import Path

from batchctl.v1 import job_service_pb2 as pb
from batchctl.v1.job_service_pb2_grpc import JobServiceStub
from harness import Server, batchctl_server, print_machine, seconds, spread

COMMAND = ["sh", "-c", "echo hi"]
TASKS = 5000
ROUNDS = 7
SLOTS = len(os.sched_getaffinity(0))


def our_rate(server: Server, count: int = TASKS) -> float:
    stub, jobs = JobServiceStub(server.channel), []

    def run() -> None:
        job_id = stub.CreateJob(pb.CreateJobRequest(spec={"command": COMMAND, "task_count": count})).job.job_id
        jobs.append(stub.WaitJob(pb.WaitJobRequest(job_id=job_id)).job)

    rate = count / seconds(run)
    assert [log.read_text() for log in server.home.glob(f"logs/{jobs[0].job_id}/**/*.log")] == ["hi\n"] * count
    return rate


def xargs_rate(output: Path) -> float:
    command = ["xargs", "-n1", f"-P{SLOTS}", *COMMAND]
    with open(output, "wb") as file:
        rate = TASKS / seconds(lambda: subprocess.run(command, input=b"x\n" * TASKS, stdout=file, check=True))
    assert output.read_text() == "hi\n" * TASKS
    return rate


def main() -> None:
    print_machine()
    with batchctl_server("--cpus", str(SLOTS)) as server:
        rounds = [(our_rate(server), xargs_rate(server.home.parent / "xargs")) for _ in range(ROUNDS + 1)][1:]
    print(f"batchctl  {spread([ours for ours, _ in rounds], ',.0f')} tasks/s")
    print(f"xargs -P  {spread([theirs for _, theirs in rounds], ',.0f')} tasks/s")
    print(f"ratio     {spread([ours / theirs for ours, theirs in rounds])}; target: 0.5 or more")


if __name__ == "__main__":
    main()
