"""How a command tells a script what became of its jobs."""

from collections.abc import Collection

from batchctl.v1 import job_pb2

FAILED = 100
NOT_FINISHED = 101
UNKNOWN = 102
CANCELLED = 103
OUR_ERROR = 125
INTERRUPTED = 130

_BY_STATE = {job_pb2.JOB_STATE_SUCCEEDED: 0, job_pb2.JOB_STATE_FAILED: FAILED, job_pb2.JOB_STATE_CANCELLED: CANCELLED}
_TASK_HAS_THE_SAY = (job_pb2.FAILURE_KIND_EXIT_CODE, job_pb2.FAILURE_KIND_SIGNAL, job_pb2.FAILURE_KIND_COULD_NOT_START)


def of_job(job: job_pb2.Job) -> int:
    return _BY_STATE.get(job.state, NOT_FINISHED)


def of_task(job: job_pb2.Job) -> int:
    """The code of a job's only task, if the task ended by itself."""
    return job.exit_code if job.exit_code and job.failure.kind in _TASK_HAS_THE_SAY else of_job(job)


def worst(codes: Collection[int]) -> int:
    return next((code for code in (UNKNOWN, NOT_FINISHED, FAILED, CANCELLED) if code in codes), 0)
