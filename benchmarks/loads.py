"""Many callers of `jobs.v1`. Every server that speaks it gets these same ones."""

import random
import time
from collections.abc import Callable, Sequence

from batchctl.jobs.v1 import jobs_pb2 as pb
from benchmarks.wire import SKYPILOT, Caller, Connection

CALLERS = 32
_IDS_A_CALL = 1000
_UNFINISHED = {pb.JOB_STATUS_INIT, pb.JOB_STATUS_PENDING, pb.JOB_STATUS_SETTING_UP, pb.JOB_STATUS_RUNNING}


def run_jobs(
    address: str, count: int, fields_of: Callable[[pb.AddJobResponse], dict[str, str]]
) -> tuple[float, list[str]]:
    """The seconds from the first AddJob until all have succeeded, and their log directories."""
    left, job_ids, log_dirs = iter(range(count)), [], []

    def submitter() -> Caller:
        for _ in left:
            # SkyPilot finds the job that it has just added by this field.
            request = pb.AddJobRequest(run_timestamp=str(time.time_ns()), metadata="{}")
            added = pb.AddJobResponse.FromString((yield SKYPILOT + "AddJob", request.SerializeToString()))
            request = pb.QueueJobRequest(job_id=added.job_id, **fields_of(added))
            yield SKYPILOT + "QueueJob", request.SerializeToString()
            job_ids.append(added.job_id)
            log_dirs.append(added.log_dir)

    def await_success(some: list[int]) -> Caller:
        request = pb.GetJobStatusRequest(job_ids=some).SerializeToString()
        while True:
            reply = pb.GetJobStatusResponse.FromString((yield SKYPILOT + "GetJobStatus", request))
            if (statuses := set(reply.job_statuses.values())) == {pb.JOB_STATUS_SUCCEEDED}:
                return
            assert statuses & _UNFINISHED, f"a job has failed: {statuses}"
            time.sleep((time.perf_counter() - start) / 200)  # It adds half a percent at most.

    with Connection(address) as connection:
        start = time.perf_counter()
        connection.drive(submitter() for _ in range(CALLERS))
        job_ids.sort()
        connection.drive([await_success(job_ids[-1:])])
        for first in range(0, count, _IDS_A_CALL):
            connection.drive([await_success(job_ids[first : first + _IDS_A_CALL])])
        return time.perf_counter() - start, log_dirs


def ask_statuses(
    address: str,
    job_ids: Sequence[int],
    duration: float,
    *,
    expected: int = pb.JOB_STATUS_SUCCEEDED,
    callers: int = CALLERS,
    pause: float = 0,
) -> list[float]:
    """The seconds that each call took. Each is for a random one of these jobs."""
    times = []

    def caller() -> Caller:
        while (start := time.perf_counter()) < end:
            job_id = random.choice(job_ids)
            reply = yield SKYPILOT + "GetJobStatus", pb.GetJobStatusRequest(job_ids=[job_id]).SerializeToString()
            times.append(time.perf_counter() - start)
            assert pb.GetJobStatusResponse.FromString(reply).job_statuses[job_id] == expected
            if pause:
                time.sleep(pause)

    with Connection(address) as connection:
        end = time.perf_counter() + duration
        connection.drive(caller() for _ in range(callers))
    return times
