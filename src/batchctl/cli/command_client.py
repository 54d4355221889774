"""The SDK's client, extended with what only commands need: raw replies, and the other gRPC services."""

from __future__ import annotations

from collections.abc import Generator
from functools import cached_property

from batchctl.client import calls
from batchctl.client.blocking import Client
from batchctl.client.wire.connection import Connection, Reply, Request, Unary
from batchctl.client.wire.transports import iterate_blocking, run_blocking
from batchctl.spec.limits import IDS_PER_REQUEST
from batchctl.v1 import job_service_pb2 as pb
from batchctl.v1.admin_service_pb2 import GetServerRequest, GetServerResponse
from batchctl.v1.job_pb2 import Job, Task
from batchctl.v1.token_service_pb2 import ROLE_ADMIN, ROLE_READ_ONLY


class CommandClient(Client):
    """The client that every command uses."""

    @property
    def connection(self) -> Connection:
        return self._inner._connection

    @property
    def is_local(self) -> bool:
        """Whether jobs get our directory and environment."""
        return run_blocking(self.connection.is_local())

    @property
    def submitter(self) -> str:
        """The user that we submit jobs as. Empty if we may only read, or are the server's own user."""
        endpoint = self.connection.endpoint
        is_shared = endpoint.metadata or endpoint.verified_address()
        return self.server.user if is_shared and self.server.role != ROLE_READ_ONLY else ""

    @property
    def restricted_to_user(self) -> str:
        """The only user whose jobs we may change. Empty if we are an administrator, or may only read."""
        return self.submitter if self.submitter and self.server.role != ROLE_ADMIN else ""

    @cached_property
    def output_directories(self) -> dict[int, str]:
        """Where to download the outputs of each job that this command has submitted with an upload, by its id."""
        return {}

    @cached_property
    def server(self) -> GetServerResponse:
        return self.call(lambda stubs: stubs.admin.GetServer, GetServerRequest())

    def connect_to_watch(self) -> None:
        """Connects, and starts no server from then on, so that a watching command does not undo `batchctl stop`."""
        run_blocking(self.connection.connect())
        self.connection.starts_server = False

    def call(self, method: Unary[Request, Reply], request: Request) -> Reply:
        return run_blocking(self.connection.call(method, request))

    def poll(self, job_id: int, seconds: float, until: float | None = None) -> Job:
        """The job once it has ended, or else after that many seconds. It waits out an outage, but not past `until`."""
        return run_blocking(calls.poll(self.connection, job_id, seconds, until))

    def task(self, job_id: int, index: int | None = None) -> Task:
        """The task with this index, or else the job's first."""
        request = pb.ListTasksRequest(job_id=job_id, task_index=index, page_size=1)
        return self.call(lambda stubs: stubs.jobs.ListTasks, request).tasks[0]

    def cancel_jobs(self, job_ids: list[int]) -> list[int]:
        """Takes rising ids, and returns those that it cancelled."""
        cancelled: list[int] = []
        # Newest first, so that queued jobs are cancelled before running ones free a slot for them.
        for end in range(len(job_ids), 0, -IDS_PER_REQUEST):
            request = pb.BatchCancelJobsRequest(job_ids=job_ids[max(end - IDS_PER_REQUEST, 0) : end])
            cancelled += self.call(lambda stubs: stubs.jobs.BatchCancelJobs, request).cancelled_job_ids
        return cancelled

    def job_pages(self, wanted: pb.JobFilter, limit: int | None = None) -> Generator[pb.ListJobsResponse, None, None]:
        return iterate_blocking(calls.job_pages(self.connection, wanted, limit))

    def read_log(self, request: pb.ReadLogRequest) -> Generator[pb.ReadLogResponse, None, None]:
        return iterate_blocking(calls.read_log(self.connection, request))
