"""Commands that change jobs."""

from batchctl.cli.output import connect, say
from batchctl.cli.selecting import All, Ids, Labels, Name, Selection, States
from batchctl.cli.words import outcome_of
from batchctl.client import jobs
from batchctl.v1 import job_pb2
from batchctl.v1 import job_service_pb2 as pb

_IDS_PER_REQUEST = 10_000
_UNFINISHED = (job_pb2.JOB_STATE_CREATED, job_pb2.JOB_STATE_QUEUED, job_pb2.JOB_STATE_RUNNING)


def cancel(
    ids: Ids = None, every: All = False, name: Name = None, labels: Labels = None, states: States = None
) -> None:
    """Cancel jobs: SIGTERM now, and SIGKILL after their grace period."""
    selection = Selection.of(ids, every, name, labels, states)
    if not ids and not states:
        selection.wanted.states.extend(_UNFINISHED)  # No need to list a year of finished jobs.
    with connect() as connection:
        job_ids, cancelled = selection.resolve(connection), []
        # From the newest down: the jobs that wait go before those that would free a slot for them.
        for end in range(len(job_ids), 0, -_IDS_PER_REQUEST):
            request = pb.BatchCancelJobsRequest(job_ids=job_ids[max(end - _IDS_PER_REQUEST, 0) : end])
            cancelled += connection.call(lambda stubs: stubs.jobs.BatchCancelJobs, request).cancelled_job_ids
        if len(job_ids) == 1 and not cancelled:
            say(f"nothing to cancel: {outcome_of(jobs.get(connection, job_ids[0]))}")
        else:
            say(f"cancelled job {cancelled[0]}" if len(cancelled) == 1 else f"cancelled {len(cancelled)} jobs")
