"""Puts jobs into words."""

import time

from batchctl.cli.output import seconds_of
from batchctl.v1 import job_pb2


def state_of(job: job_pb2.Job) -> str:
    return enum_name(job_pb2.JobState, job.state, "JOB_STATE_")


def enum_name(enum: object, value: int, prefix: str) -> str:
    """A newer server may send a value that has no name here."""
    member = enum.DESCRIPTOR.values_by_number.get(value)  # type: ignore[attr-defined]
    return str(member.name).removeprefix(prefix) if member else str(value)


def outcome_of(job: job_pb2.Job) -> str:
    state = state_of(job).lower()
    if job.state == job_pb2.JOB_STATE_FAILED:
        return f"job {job.job_id} failed: {job.failure.message}"
    if job.state == job_pb2.JOB_STATE_CANCELLED:
        return f"job {job.job_id} was cancelled"
    return f"job {job.job_id} {state}" if job.HasField("end_time") else f"job {job.job_id} is still {state}"


def run_time_of(job: job_pb2.Job) -> str:
    if not job.HasField("start_time"):
        return ""
    end = seconds_of(job.end_time) if job.HasField("end_time") else time.time()
    return duration(end - seconds_of(job.start_time))


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{max(seconds, 0):.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 24:
        return f"{hours // 24}d{hours % 24:02}h"
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{rest:02}s"
