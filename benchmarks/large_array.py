"""What a job of a million tasks costs the server, against a job of one.

The two take turns on a server with one slot, in which the first task sleeps while the job is read and cancelled.
"""

from statistics import median

from batchctl.v1 import job_service_pb2 as pb
from batchctl.v1.job_service_pb2_grpc import JobServiceStub
from harness import batchctl_server, print_machine, seconds, spread, status_megabytes

TASKS = 1_000_000
ROUNDS = 100
GROUPS = 10  # The spread is between the medians of these.
CALLS = ("CreateJob", "GetJob", "CancelJob")


def life_of(stub: JobServiceStub, tasks: int) -> list[float]:
    """The seconds that each of CALLS takes."""
    request, replies = pb.CreateJobRequest(spec={"command": ["sleep", "600"], "task_count": tasks}), []
    create = seconds(lambda: replies.append(stub.CreateJob(request)))
    job_id = replies[0].job.job_id
    while not stub.WaitJob(pb.WaitJobRequest(job_id=job_id, timeout={"nanos": 10_000_000})).job.tasks.running:
        pass
    get = seconds(lambda: stub.GetJob(pb.GetJobRequest(job_id=job_id)))
    cancel = seconds(lambda: stub.CancelJob(pb.CancelJobRequest(job_id=job_id)))
    assert stub.WaitJob(pb.WaitJobRequest(job_id=job_id)).job.tasks.cancelled == tasks
    return [create, get, cancel]


def main() -> None:
    print_machine()
    with batchctl_server("--cpus", "1") as server:
        stub = JobServiceStub(server.channel)
        life_of(stub, 1)
        before = status_megabytes(server.pid, "VmHWM")
        rounds = [(life_of(stub, TASKS), life_of(stub, 1)) for _ in range(ROUNDS)]
        growth = status_megabytes(server.pid, "VmHWM") - before
    for position, call in enumerate(CALLS):
        large, small = ([times[position] for times in side] for side in zip(*rounds, strict=True))
        ratios = [median(large[first::GROUPS]) / median(small[first::GROUPS]) for first in range(GROUPS)]
        print(f"{call:<10} {1000 * median(large):.1f} ms; ratio to one task {spread(ratios)}; target: 2 or less")
    print(f"the server's peak memory grew by {growth:.1f} MB in all; target: 20 or less")


if __name__ == "__main__":
    main()
