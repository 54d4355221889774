"""The RPCs that several handles and commands share: creating a job, paging, waiting, and streams that resume."""

from __future__ import annotations

import sys
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import ClassVar, Protocol, TypeVar

from batchctl.client import log_warnings, logger, values
from batchctl.client.errors import Unavailable
from batchctl.client.requests import inheritance, paths
from batchctl.client.requests.paths import UNSENT
from batchctl.client.requests.submission import PreparedJob
from batchctl.client.wire.connection import Connection, Unary
from batchctl.v1 import event_pb2, job_pb2
from batchctl.v1 import job_service_pb2 as pb
from batchctl.v1.spec_pb2 import JobSpec
from batchctl.wire_text import from_wire


class _PagedRequest(Protocol):
    page_size: int
    page_token: str


class _PagedReply(Protocol):
    next_page_token: str


_Query = TypeVar("_Query", bound=_PagedRequest)
_Page = TypeVar("_Page", bound=_PagedReply)

LARGEST_PAGE = 1000
_LONGEST_WAIT = 60.0
_DEADLINE_MARGIN = 5.0
FINAL_STATES = (job_pb2.JOB_STATE_SUCCEEDED, job_pb2.JOB_STATE_FAILED, job_pb2.JOB_STATE_CANCELLED)


class NamedHandle:
    """The base of the handles of pools, services and schedules."""

    _noun: ClassVar[str]

    def __init__(self, connection: Connection, name: str, /) -> None:
        self._connection = connection
        with values.converting("name"):
            self._name = values.text(name)

    def __repr__(self) -> str:
        return f"<{self._noun} {self.name} on {self._connection.endpoint}>"

    @property
    def name(self) -> str:
        return self._name


def has_ended(job: job_pb2.Job) -> bool:
    return job.state in FINAL_STATES


def describe_failure(job: job_pb2.Job) -> str:
    """Says how a job ended that did not succeed."""
    return f"failed: {job.failure.message}" if job.state == job_pb2.JOB_STATE_FAILED else "was cancelled"


async def send_uploads(connection: Connection, spec: JobSpec, lists: Sequence[pb.CreateLargeJobRequest] = ()) -> None:
    """Sends the job's upload, if any, and puts its hash in the spec. Checks that the server has the other paths."""
    first_input = next((one for part in lists[:1] for one in part.inputs), "")
    await paths.compare_with_server(connection, spec, from_wire(first_input))
    if UNSENT in (spec.workdir_tree, spec.input_tree):
        from batchctl.client import uploads  # Slow to load.

        await uploads.send(connection, spec, lists)


async def create(connection: Connection, submission: PreparedJob) -> pb.CreateJobResponse:
    """Sends a prepared job: with CreateJob, or with CreateLargeJob if it has lists."""
    await inheritance.ensure_rlimits(connection, submission.request.inheritance)
    await send_uploads(connection, submission.spec, submission.lists)
    if submission.lists:
        first, last = pb.CreateLargeJobRequest(job=submission.request), pb.CreateLargeJobRequest(last=True)
        large = await connection.upload(lambda stubs: stubs.jobs.CreateLargeJob, [first, *submission.lists, last])
        reply = pb.CreateJobResponse(job=large.job, warnings=large.warnings)
    else:
        reply = await connection.call(lambda stubs: stubs.jobs.CreateJob, submission.request)
    log_warnings(reply.warnings)
    return reply


async def pages(connection: Connection, method: Unary[_Query, _Page], request: _Query) -> AsyncGenerator[_Page, None]:
    request.page_size = request.page_size or LARGEST_PAGE
    while True:
        page = await connection.call(method, request)
        yield page
        if not page.next_page_token:
            return
        request.page_token = page.next_page_token


async def job_pages(
    connection: Connection, wanted: pb.JobFilter, limit: int | None
) -> AsyncGenerator[pb.ListJobsResponse, None]:
    request = pb.ListJobsRequest(filter=wanted)
    left = sys.maxsize if limit is None else limit
    while left > 0:
        request.page_size = min(left, LARGEST_PAGE)
        page = await connection.call(lambda stubs: stubs.jobs.ListJobs, request)
        yield page
        if not page.next_page_token:
            return
        request.page_token = page.next_page_token
        left -= len(page.jobs)


async def wait(connection: Connection, job_id: int, until: float | None) -> job_pb2.Job:
    """Returns the job once it has ended, or as it is at `until`, a time on the monotonic clock."""
    await connection.connect()
    while True:
        job = await poll(connection, job_id, _LONGEST_WAIT, until)
        if has_ended(job) or (until is not None and time.monotonic() >= until):
            return job


async def poll(connection: Connection, job_id: int, seconds: float, until: float | None) -> job_pb2.Job:
    """Waits that long for the job to end, and longer while the server is unreachable, but never past `until`."""
    while True:
        left = seconds if until is None else min(seconds, max(until - time.monotonic(), 0))
        request = pb.WaitJobRequest(job_id=job_id)
        request.timeout.FromMicroseconds(round(left * 1e6))
        deadline = left + min(connection.timeout, _DEADLINE_MARGIN)
        try:
            return (await connection.call_once(lambda stubs: stubs.jobs.WaitJob, request, deadline)).job
        except Unavailable as error:
            await connection.wait_to_retry(error, until)


async def read_log(connection: Connection, request: pb.ReadLogRequest) -> AsyncGenerator[pb.ReadLogResponse, None]:
    async with aclosing(connection.stream(lambda stubs: stubs.jobs.ReadLog, request, follow=request.follow)) as pieces:
        async for piece in pieces:
            request.attempt, request.offset = piece.attempt, piece.offset + len(piece.data)
            if piece.dropped_bytes:
                if piece.dropped_bytes == piece.offset:  # A log that is cut for its size keeps its start.
                    cause = "the log is missing up to this point, as it was deleted or the disk filled"
                else:
                    cause = "the log passed max_log_size or was deleted, or the disk filled"
                logger.warning("%s bytes were not kept here: %s", f"{piece.dropped_bytes:,}", cause)
            yield piece


async def watch_events(connection: Connection, request: pb.WatchEventsRequest) -> AsyncGenerator[event_pb2.Event, None]:
    stream = connection.stream(lambda stubs: stubs.jobs.WatchEvents, request, follow=request.follow)
    async with aclosing(stream) as replies:
        async for reply in replies:
            request.after_sequence = reply.event.sequence
            yield reply.event
