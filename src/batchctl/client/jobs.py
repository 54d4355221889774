"""The calls that take more than one message: they page, wait or resume."""

import time
from collections.abc import Iterator

from batchctl.client.connection import Connection, Stubs
from batchctl.v1 import event_pb2, job_pb2
from batchctl.v1 import job_service_pb2 as pb

_LARGEST_PAGE = 1000
_DEADLINE_MARGIN = 5.0


def get(connection: Connection, job_id: int) -> job_pb2.Job:
    job: job_pb2.Job = connection.call(lambda stubs: stubs.jobs.GetJob, pb.GetJobRequest(job_id=job_id)).job
    return job


def pages(connection: Connection, wanted: pb.JobFilter, limit: int | None = None) -> Iterator[pb.ListJobsResponse]:
    request = pb.ListJobsRequest(filter=wanted)
    while limit is None or limit > 0:
        request.page_size = min(limit or _LARGEST_PAGE, _LARGEST_PAGE)
        page = connection.call(lambda stubs: stubs.jobs.ListJobs, request)
        yield page
        if not page.next_page_token:
            return
        request.page_token = page.next_page_token
        limit = None if limit is None else limit - len(page.jobs)


def wait(connection: Connection, job_id: int, until: float | None = None) -> job_pb2.Job:
    """Returns the job once it has ended, or as it is at `until`, a time on the monotonic clock."""

    def attempt(stubs: Stubs) -> Iterator[job_pb2.Job]:
        request, deadline = pb.WaitJobRequest(job_id=job_id), None
        if until is not None:
            left = max(until - time.monotonic(), 0)
            request.timeout.FromMicroseconds(round(left * 1e6))
            deadline = left + _DEADLINE_MARGIN
        yield stubs.jobs.WaitJob(request, timeout=deadline).job

    [job] = connection.persist(attempt, until)
    return job  # type: ignore[no-any-return]


def read_log(connection: Connection, request: pb.ReadLogRequest) -> Iterator[pb.ReadLogResponse]:
    def attempt(stubs: Stubs) -> Iterator[pb.ReadLogResponse]:
        stream = stubs.jobs.ReadLog(request)
        try:
            for piece in stream:
                request.attempt, request.offset = piece.attempt, piece.offset + len(piece.data)
                yield piece
        finally:
            stream.cancel()

    return connection.persist(attempt)


def watch_events(connection: Connection, request: pb.WatchEventsRequest) -> Iterator[event_pb2.Event]:
    def attempt(stubs: Stubs) -> Iterator[event_pb2.Event]:
        stream = stubs.jobs.WatchEvents(request)
        try:
            for reply in stream:
                request.after_sequence = reply.event.sequence
                yield reply.event
        finally:
            stream.cancel()

    return connection.persist(attempt)
