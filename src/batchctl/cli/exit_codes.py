"""The exit codes by which a command reports how its jobs ended."""

from collections.abc import Collection

from batchctl.v1 import job_pb2

FAILED = 100
NOT_FINISHED = 101
UNKNOWN = 102
CANCELLED = 103
OUR_ERROR = 125
INTERRUPTED = 130

_BY_STATE = {job_pb2.JOB_STATE_SUCCEEDED: 0, job_pb2.JOB_STATE_FAILED: FAILED, job_pb2.JOB_STATE_CANCELLED: CANCELLED}
_BY_TASK_STATE = {job_pb2.TASK_STATE_SUCCEEDED: 0, job_pb2.TASK_STATE_FAILED: FAILED}


def for_job(job: job_pb2.Job) -> int:
    return for_state(job.state)


def for_state(state: job_pb2.JobState.ValueType) -> int:
    return _BY_STATE.get(state, NOT_FINISHED)


def for_only_task(job: job_pb2.Job) -> int:
    """For `run`: the exit code of the job's only task if that has failed with one, and otherwise the job's."""
    return job.exit_code if job.exit_code and job.state == job_pb2.JOB_STATE_FAILED else for_job(job)


def for_ended_task(task: job_pb2.Task) -> int:
    """What `for_job` would be for a job of this one task."""
    return _BY_TASK_STATE.get(task.state, CANCELLED)


def worst(codes: Collection[int]) -> int:
    """The exit code for several jobs."""
    return next((code for code in (UNKNOWN, NOT_FINISHED, FAILED, CANCELLED) if code in codes), 0)
