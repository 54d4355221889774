"""What a job of a million tasks costs the server, against a job of one.

The two take turns on a server with one slot, in which the first task sleeps while the job is read and cancelled.
"""

from collections.abc import Iterator
from functools import partial
from statistics import median

from batchctl.v1 import job_service_pb2 as pb
from benchmarks.figures import Figure, Target
from benchmarks.plan import Plan, seconds, timed
from benchmarks.server import Server, serving

TASKS = 1_000_000
JOBS_A_ROUND = 10


def life_of(server: Server, tasks: int) -> list[float]:
    """The seconds of CreateJob, GetJob and CancelJob."""
    create, job_id = timed(lambda: server.submit(command=["sleep", "600"], task_count=tasks))
    while not server.jobs.WaitJob(pb.WaitJobRequest(job_id=job_id, timeout={"nanos": 10_000_000})).job.tasks.running:
        pass
    get = seconds(lambda: server.job(job_id))
    cancel = seconds(lambda: server.cancel(job_id))
    assert server.wait(job_id).tasks.cancelled == tasks
    return [create, get, cancel]


def milliseconds(server: Server, tasks: int) -> list[float]:
    lives = [life_of(server, tasks) for _ in range(JOBS_A_ROUND)]
    return [1000 * median(times) for times in zip(*lives, strict=True)]


def measure(plan: Plan) -> Iterator[Figure]:
    tasks = plan.size(TASKS)
    with serving(plan.directory(), "--cpus", "1", "--set", f"max_task_count={tasks}") as server:
        life_of(server, 1)
        before = server.peak_megabytes()
        sides = {"large": partial(milliseconds, server, tasks), "small": partial(milliseconds, server, 1)}
        results = plan.take_turns(sides, times=3)
        growth = server.peak_megabytes() - before
    for position, work in enumerate([f"CreateJob for {tasks:,} tasks", "GetJob of that job", "CancelJob of that job"]):
        ours, theirs = ([times[position] for times in side] for side in results.values())
        yield Figure(work, "ms", ours, "For one task", theirs, Target("at most", 2))
    yield Figure("The memory that all those jobs add", "MB", [growth], target=Target("at most", 20))
