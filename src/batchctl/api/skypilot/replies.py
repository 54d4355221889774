"""How our jobs look to SkyPilot's clients."""

from batchctl.core.records import FailureKind, Job
from batchctl.core.specs.spec import MILLI, Remarks
from batchctl.core.transitions import JobState
from batchctl.jobs.v1 import jobs_pb2 as pb
from batchctl.store.views import JobView

UNKNOWN_JOB = 102
IN_PROGRESS = (pb.JOB_STATUS_PENDING, pb.JOB_STATUS_SETTING_UP, pb.JOB_STATUS_RUNNING)

_STATUSES = {
    JobState.CREATED: pb.JOB_STATUS_INIT,
    JobState.QUEUED: pb.JOB_STATUS_PENDING,
    JobState.RUNNING: pb.JOB_STATUS_RUNNING,
    JobState.CANCELLING: pb.JOB_STATUS_CANCELLED,
    JobState.SUCCEEDED: pb.JOB_STATUS_SUCCEEDED,
    JobState.FAILED: pb.JOB_STATUS_FAILED,
    JobState.CANCELLED: pb.JOB_STATUS_CANCELLED,
}
_DRIVER_FAILURES = {FailureKind.LOST, FailureKind.NEVER_QUEUED, FailureKind.ABORTED}
_EXIT_CODES = {
    pb.JOB_STATUS_FAILED: 100,
    pb.JOB_STATUS_FAILED_DRIVER: 100,
    pb.JOB_STATUS_FAILED_SETUP: 100,
    pb.JOB_STATUS_CANCELLED: 103,
}


def status_of(job: Job) -> pb.JobStatus.ValueType:
    """A job that is being stopped already shows how it will end, as it does in SkyPilot."""
    if job.failure and (job.is_stopping or job.state.is_final):
        if job.failure.kind in _DRIVER_FAILURES:
            return pb.JOB_STATUS_FAILED_DRIVER
        return pb.JOB_STATUS_FAILED_SETUP if job.failure.in_setup else pb.JOB_STATUS_FAILED
    if job.setting_up and job.setting_up == job.running and job.state is JobState.RUNNING:
        return pb.JOB_STATUS_SETTING_UP
    return _STATUSES[job.state]


def end_time_of(job: Job) -> float | None:
    return job.stopped_at or job.ended_at


def exit_code_of(job: Job) -> int:
    """For TailLogs, where an unfinished job, which only a caller who does not follow can see, counts as 0."""
    return _EXIT_CODES.get(status_of(job), 0)


def info_of(view: JobView, log_dir: str) -> pb.JobInfo:
    job = view.job
    shape = job.policy.shape
    amount = f"GPU:{shape.gpu_milli / MILLI:g}" if shape.gpu_milli else f"CPU:{shape.cpu_milli / MILLI:g}"
    remarks = view.remarks or Remarks("", f"1x[{amount}]", "{}")
    return pb.JobInfo(
        job_id=job.id,
        job_name=view.name or "-",
        username=job.username,
        submitted_at=job.created_at,
        status=status_of(job),
        run_timestamp=remarks.run_timestamp,
        start_at=job.started_at,
        end_at=end_time_of(job),
        resources=remarks.resources,
        pid=view.pid,
        log_path=log_dir,
        metadata=remarks.metadata,
    )
