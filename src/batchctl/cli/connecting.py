"""The SDK's client, with what only commands need: whole replies, and the services beside that of jobs."""

from __future__ import annotations

from collections.abc import Generator
from functools import cached_property

from batchctl.client import calls
from batchctl.client.blocking import Client
from batchctl.client.connection import Connection, Reply, Request, Unary
from batchctl.client.transports import drive, iterate
from batchctl.v1 import job_service_pb2 as pb
from batchctl.v1.admin_service_pb2 import GetServerRequest, GetServerResponse
from batchctl.v1.job_pb2 import Job, Task
from batchctl.v1.token_service_pb2 import ROLE_ADMIN, ROLE_READ_ONLY


class CommandClient(Client):
    @property
    def connection(self) -> Connection:
        return self._inner._connection

    @property
    def submitter(self) -> str:
        """The user whose jobs our token makes. Empty without a token that can."""
        has_token = bool(self.connection.endpoint.metadata)
        return self._server.user if has_token and self._server.role != ROLE_READ_ONLY else ""

    @property
    def confined_to(self) -> str:
        """The only user whose jobs we may change, if there is just one."""
        return self.submitter if self.submitter and self._server.role != ROLE_ADMIN else ""

    @cached_property
    def _server(self) -> GetServerResponse:
        return self.call(lambda stubs: stubs.admin.GetServer, GetServerRequest())

    def attach(self) -> None:
        """For a command that watches: from now on it starts no server, since whoever stops this one means to."""
        drive(self.connection.greet())
        self.connection.starts_server = False

    def call(self, method: Unary[Request, Reply], request: Request) -> Reply:
        return drive(self.connection.call(method, request))

    def poll(self, job_id: int, seconds: float, until: float | None = None) -> Job:
        return drive(calls.poll(self.connection, job_id, seconds, until))

    def task(self, job_id: int, index: int | None = None) -> Task:
        """Default: the job's first."""
        request = pb.ListTasksRequest(job_id=job_id, task_index=index, page_size=1)
        return self.call(lambda stubs: stubs.jobs.ListTasks, request).tasks[0]

    def job_pages(self, wanted: pb.JobFilter, limit: int | None = None) -> Generator[pb.ListJobsResponse, None, None]:
        return iterate(calls.job_pages(self.connection, wanted, limit))

    def read_log(self, request: pb.ReadLogRequest) -> Generator[pb.ReadLogResponse, None, None]:
        return iterate(calls.read_log(self.connection, request))
