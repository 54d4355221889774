"""How many jobs finish in a second, if they are submitted as one pipeline and do not depend on each other."""

from collections.abc import Iterator

from batchctl.jobs.v1 import jobs_pb2
from batchctl.jobs.v1.jobs_pb2_grpc import JobsServiceStub
from batchctl.v1.job_service_pb2 import ReadLogRequest
from batchctl.v1.pipeline_service_pb2 import CreatePipelineRequest
from batchctl.v1.pipeline_service_pb2_grpc import PipelineServiceStub
from benchmarks.figures import Figure, Target
from benchmarks.machine import SLOTS
from benchmarks.peers import starters
from benchmarks.plan import Plan, timed
from benchmarks.server import Server, serving

JOBS = 1000
WARM_UP = 20


def run(server: Server, count: int) -> list[int]:
    """Returns the jobs' ids once all have succeeded."""
    jobs = [{"spec": {"name": f"job-{number}", "command": starters.COMMAND}} for number in range(count)]
    request = CreatePipelineRequest(jobs=jobs, last=True)
    job_ids = list(PipelineServiceStub(server.channel).CreatePipeline(iter([request])).job_ids)
    unfinished = job_ids
    while unfinished:
        assert (job := server.wait(max(unfinished))).tasks.succeeded, job
        reply = JobsServiceStub(server.channel).GetJobStatus(jobs_pb2.GetJobStatusRequest(job_ids=unfinished))
        unfinished = [job_id for job_id in unfinished if reply.job_statuses[job_id] != jobs_pb2.JOB_STATUS_SUCCEEDED]
    return job_ids


def our_rate(server: Server, count: int) -> float:
    took, job_ids = timed(lambda: run(server, count))
    for job_id in job_ids:
        log = b"".join(part.data for part in server.jobs.ReadLog(ReadLogRequest(job_id=job_id)))
        assert log.decode() == starters.OUTPUT, f"job {job_id} printed {log!r}"
    return count / took


def measure(plan: Plan) -> Iterator[Figure]:
    count = min(plan.size(JOBS), JOBS)  # No pipeline has more.
    with serving(plan.directory(), "--cpus", str(SLOTS)) as server:
        our_rate(server, WARM_UP)
        ours, theirs = plan.take_turns(
            {"ours": lambda: our_rate(server, count), "xargs": lambda: starters.xargs_rate(plan.directory(), count)}
        ).values()
    work = f"{count:,} independent jobs in one pipeline"
    yield Figure(work, "jobs/s", ours, starters.XARGS, theirs, Target("at least", 0.5))
