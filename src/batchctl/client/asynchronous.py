"""The client for asyncio. Each kind of handle has a module of its own, and `blocking` wraps them all."""

import os
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from datetime import UTC, datetime
from typing import Any, ClassVar, Self, Unpack

from batchctl.client import calls, pipelines, pools, schedules, services, values
from batchctl.client.jobs import AsyncJobHandle
from batchctl.client.pipelines import AsyncPipelineHandle
from batchctl.client.pools import AsyncPoolHandle
from batchctl.client.requests import service_specs, submission
from batchctl.client.schedules import AsyncScheduleHandle
from batchctl.client.services import AsyncServiceHandle
from batchctl.client.wire.connection import DEFAULT_TIMEOUT, Connection
from batchctl.client.wire.endpoint import Endpoint, Tls
from batchctl.client.wire.transports import AsyncioTransport, Transport
from batchctl.spec.options import Duration, JobOptions, PoolOptions, ScheduleOptions, ServiceOptions, Size, States, Text
from batchctl.v1 import job_pb2
from batchctl.v1 import job_service_pb2 as pb
from batchctl.v1 import limit_service_pb2 as limit_pb
from batchctl.v1 import notifier_service_pb2 as notifier_pb
from batchctl.v1.event_pb2 import Event
from batchctl.v1.job_pb2 import Job
from batchctl.v1.limit_service_pb2 import UserLimit
from batchctl.v1.notifier_service_pb2 import CreateNotifierResponse, Notifier
from batchctl.v1.pool_service_pb2 import ListPoolsRequest, Pool
from batchctl.v1.schedule_service_pb2 import ListSchedulesRequest, Schedule
from batchctl.v1.service_service_pb2 import ListServicesRequest, Service
from batchctl.v1.usage_service_pb2 import Load, ReadLoadsRequest, ReadUsageRequest, Usage


class AsyncClient:
    """A client of one server, for use within one event loop."""

    _transport: ClassVar[Transport] = AsyncioTransport()

    def __init__(
        self,
        address: str | None = None,
        *,
        home: str | os.PathLike[str] | None = None,
        token: str | None = None,
        tls: Tls | bool | None = None,
        timeout: Duration = DEFAULT_TIMEOUT,
        start_server: bool = True,
    ) -> None:
        """Connects on first use: to `address`, `home`, $BATCHCTL_SERVER or $BATCHCTL_HOME, in that order.

        `token` and `tls` stand in for $BATCHCTL_TOKEN and the variables of TLS. `timeout` is the deadline of each
        call. With `start_server`, a home that has no server gets one.
        """
        with values.converting("timeout"):
            seconds = values.seconds(timeout)
        self._connection = Connection(
            Endpoint.locate(address, home, token, tls), self._transport, seconds, start_server
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Ends the calls that are under way. Jobs go on."""
        await self._connection.close()

    async def submit(self, command: Sequence[Text] | None = None, **options: Unpack[JobOptions]) -> AsyncJobHandle:
        """Queues a job. A list is a program and its arguments, run with no shell; a string is a line for bash."""
        is_local = await self._connection.is_local()
        prepared = await self._transport.offload(lambda: submission.prepare(command, options, is_local=is_local))
        return self.job((await calls.create(self._connection, prepared)).job.job_id)

    def job(self, job_id: int) -> AsyncJobHandle:
        """The handle of a job that exists already. This asks the server nothing."""
        return AsyncJobHandle(self._connection, job_id)

    async def submit_pipeline(
        self, jobs: Mapping[str, Mapping[str, Any]], *, request_id: str | None = None
    ) -> AsyncPipelineHandle:
        """Queues all of the jobs, or none. Each is a name and the arguments of `submit`, where `after` takes names.

        One whose `kind` is "service" has the arguments of `create_service`, and ends with the pipeline.
        """
        is_local = await self._connection.is_local()
        members = await self._transport.offload(lambda: pipelines.prepare(jobs, is_local=is_local))
        return self.pipeline((await pipelines.create(self._connection, members, request_id)).pipeline.pipeline_id)

    def pipeline(self, job_id: int) -> AsyncPipelineHandle:
        """The handle of the pipeline that a job is in. This asks the server nothing."""
        return AsyncPipelineHandle(self._connection, job_id)

    async def create_pool(
        self, name: str, command: Sequence[Text] | None = None, *, size: int, **options: Unpack[PoolOptions]
    ) -> AsyncPoolHandle:
        """Makes a pool of `size` workers that each run `command`. It does not wait for them."""
        await pools.create(self._connection, name, command, size, options)
        return self.pool(name)

    def pool(self, name: str) -> AsyncPoolHandle:
        """The handle of a pool that exists already. This asks the server nothing."""
        return AsyncPoolHandle(self._connection, name)

    async def create_service(
        self, name: str, command: Sequence[Text] | None = None, **options: Unpack[ServiceOptions]
    ) -> AsyncServiceHandle:
        """Makes a service whose replicas each run `command`. It does not wait for them."""
        request = service_specs.prepare(name, command, options, is_local=await self._connection.is_local())
        await services.create(self._connection, request)
        return self.service(name)

    def service(self, name: str) -> AsyncServiceHandle:
        """The handle of a service that exists already. This asks the server nothing."""
        return AsyncServiceHandle(self._connection, name)

    async def services(self) -> list[Service]:
        """All services, by name."""
        reply = await self._connection.call(lambda stubs: stubs.services.ListServices, ListServicesRequest())
        return list(reply.services)

    async def pools(self) -> list[Pool]:
        """All pools, by name."""
        return list((await self._connection.call(lambda stubs: stubs.pools.ListPools, ListPoolsRequest())).pools)

    async def create_schedule(
        self, name: str, /, command: Sequence[Text] | None = None, **options: Unpack[ScheduleOptions]
    ) -> AsyncScheduleHandle:
        """Makes a schedule that submits a job, or a `pipeline`, at the times of `cron` or `every`."""
        spec = schedules.rules_message(name, options)
        is_local = await self._connection.is_local()
        members = await self._transport.offload(lambda: schedules.prepare(command, options, is_local=is_local))
        await schedules.create(self._connection, spec, members, options.get("request_id"))
        return self.schedule(name)

    def schedule(self, name: str) -> AsyncScheduleHandle:
        """The handle of a schedule that exists already. This asks the server nothing."""
        return AsyncScheduleHandle(self._connection, name)

    async def schedules(self) -> list[Schedule]:
        """All schedules, by name, each with its last fire."""
        pages = calls.pages(self._connection, lambda stubs: stubs.schedules.ListSchedules, ListSchedulesRequest())
        return [schedule async for page in pages for schedule in page.schedules]

    async def preview_schedule(
        self, cron: str, *, tz: str | None = None, from_time: datetime | None = None, count: int = 5
    ) -> list[datetime]:
        """The times in UTC at which a cron expression would fire, after `from_time` or else from now on."""
        request = schedules.preview_request(cron, tz, from_time, count)
        reply = await self._connection.call(lambda stubs: stubs.schedules.PreviewSchedule, request)
        return [time.ToDatetime(UTC) for time in reply.times]

    async def limits(self) -> list[UserLimit]:
        """The default limit and those of users, each with how much of it is in use."""
        return list(
            (await self._connection.call(lambda stubs: stubs.limits.ListLimits, limit_pb.ListLimitsRequest())).limits
        )

    async def set_limit(
        self,
        user: str | None,
        *,
        cpus: float | None = None,
        gpus: float | None = None,
        memory: Size | None = None,
        queued: int | None = None,
        priority: int | None = None,
        timeout: Duration | None = None,
    ) -> UserLimit:
        """Changes the given fields of a user's limit, or of the default limit if `user` is None. For administrators."""
        with values.converting("memory"):
            size = None if memory is None else values.size(memory)
        with values.converting("timeout"):
            longest = values.duration(timeout)
        with values.converting("limit"):
            limit = limit_pb.Limit(cpus=cpus, gpus=gpus, memory=size, queued=queued, priority=priority, timeout=longest)
        with values.converting("user"):
            request = limit_pb.SetLimitRequest(user=user or "", is_default=user is None, limit=limit)
        return (await self._connection.call(lambda stubs: stubs.limits.SetLimit, request)).limit

    async def delete_limit(self, user: str | None) -> None:
        """Removes a user's own limit, or the default limit if `user` is None. For administrators."""
        with values.converting("user"):
            request = limit_pb.DeleteLimitRequest(user=user or "", is_default=user is None)
        await self._connection.call(lambda stubs: stubs.limits.DeleteLimit, request)

    async def create_notifier(
        self, name: str, url: str, *, on: States = (), all_jobs: bool = False
    ) -> CreateNotifierResponse:
        """Creates a notifier for the events `on`, by default every end. The reply has a webhook's signing `secret`."""
        with values.converting("on"):
            kinds = values.members(notifier_pb.NoticeType.DESCRIPTOR, on)
        request = notifier_pb.CreateNotifierRequest(
            name=values.text(name), url=values.text(url), on=kinds, all_jobs=all_jobs
        )
        return await self._connection.call(lambda stubs: stubs.notifiers.CreateNotifier, request)

    async def notifiers(self) -> list[Notifier]:
        """All notifiers, by name."""
        reply = await self._connection.call(
            lambda stubs: stubs.notifiers.ListNotifiers, notifier_pb.ListNotifiersRequest()
        )
        return list(reply.notifiers)

    async def test_notifier(self, name: str) -> None:
        """Sends one notice now. Raises InvalidRequest, with the cause, if the receiver does not take it."""
        request = notifier_pb.TestNotifierRequest(name=values.text(name))
        await self._connection.call(lambda stubs: stubs.notifiers.TestNotifier, request)

    async def delete_notifier(self, name: str) -> None:
        """Removes a notifier, with the notices that it has not delivered."""
        request = notifier_pb.DeleteNotifierRequest(name=values.text(name))
        await self._connection.call(lambda stubs: stubs.notifiers.DeleteNotifier, request)

    async def usage(
        self, *, since: datetime | Duration = "30d", until: datetime | Duration | None = None, by: str = "user"
    ) -> list[Usage]:
        """What jobs were granted and used, by `user`, `name` or `label:KEY`. A duration counts back from now."""
        with values.converting("by"):
            request = ReadUsageRequest(by=values.text(by))
        for name, value in (("since", since), ("until", until)):
            if value is not None:
                with values.converting(name):
                    getattr(request, name).FromDatetime(values.past_moment(value))
        replies = self._connection.download(lambda stubs: stubs.usage.ReadUsage, request)
        return [group async for reply in replies for group in reply.groups]

    async def top(self) -> list[Load]:
        """What each running task uses now, the busiest first. It measures for half a second."""
        replies = self._connection.download(lambda stubs: stubs.usage.ReadLoads, ReadLoadsRequest())
        return [load async for reply in replies for load in reply.loads]

    async def jobs(
        self,
        *,
        state: States = (),
        name: str = "",
        labels: Mapping[str, Text] | None = None,
        user: str = "",
        limit: int | None = None,
    ) -> AsyncGenerator[Job, None]:
        """Yields the jobs that match, newest first and without their specs. `name` is a glob."""
        with values.converting("filter"):
            wanted = pb.JobFilter(name=values.text(name), labels=values.texts(labels or {}), user=user)
            wanted.states.extend(values.members(job_pb2.JobState.DESCRIPTOR, state))
        async with aclosing(calls.job_pages(self._connection, wanted, limit)) as pages:
            async for page in pages:
                for job in page.jobs:
                    yield job

    def events(self, *, after_sequence: int = 0, follow: bool = False) -> AsyncGenerator[Event, None]:
        """Yields the events of all jobs, in order. With `follow` it never ends."""
        request = pb.WatchEventsRequest(after_sequence=after_sequence, follow=follow)
        return calls.watch_events(self._connection, request)
