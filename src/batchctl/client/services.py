"""Creates, updates and watches a service, and has the handle of one."""

import time
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from typing import Unpack

from batchctl.client import calls, log_warnings, processes, values
from batchctl.client.errors import NotReady, Unavailable
from batchctl.client.processes import AsyncProcess, Input
from batchctl.client.requests import inheritance, service_specs
from batchctl.client.wire.connection import Connection
from batchctl.spec.fields import short_names
from batchctl.spec.options import Duration, ServiceOptions, Text
from batchctl.v1 import service_service_pb2 as pb
from batchctl.v1.exec_service_pb2 import ExecRequest, ExecStart

_FIRST_POLL, _LONGEST_POLL = 0.02, 0.5


async def create(connection: Connection, request: pb.CreateServiceRequest) -> pb.CreateServiceResponse:
    await calls.send_uploads(connection, request.spec.replica)
    await inheritance.ensure_rlimits(connection, request.inheritance)
    reply = await connection.call(lambda stubs: stubs.services.CreateService, request)
    log_warnings(reply.warnings)
    return reply


async def begin_update(connection: Connection, request: pb.UpdateServiceRequest) -> pb.UpdateServiceResponse:
    """The reply has the revision to wait for."""
    await calls.send_uploads(connection, request.spec.replica)
    await inheritance.ensure_rlimits(connection, request.inheritance)
    reply = await connection.call(lambda stubs: stubs.services.UpdateService, request)
    log_warnings(reply.warnings)
    return reply


async def watch(connection: Connection, name: str, until: float | None) -> AsyncGenerator[pb.Service, None]:
    """Yields the service again and again, also across a restart of the server. Raises NotReady at `until`."""
    request, pause = pb.GetServiceRequest(name=name), _FIRST_POLL
    await connection.connect()
    while True:
        try:
            reply = await connection.call_once(lambda stubs: stubs.services.GetService, request, connection.timeout)
        except Unavailable as error:
            await connection.wait_to_retry(error, until)
            continue
        yield reply.service
        if until is not None and time.monotonic() >= until:
            raise NotReady(f"the time to wait has run out: {describe(reply.service)}")
        await connection.transport.sleep(pause)
        pause = min(pause * 1.2, _LONGEST_POLL)


def describe(service: pb.Service) -> str:
    """One sentence on what the service waits for, or else on its state."""
    state = short_names(pb.ServiceState.DESCRIPTOR).get(service.state, "unknown").lower()
    subject = f"revision {service.revision} of" if service.updating else "the service"
    return f"{subject} {service.name} {service.wait_reason.message or f'is {state}'}"


def is_updated(service: pb.Service, revision: int) -> bool:
    """Whether the update is over, and the old replicas that no task uses are gone. Raises NotReady if it has failed."""
    if service.failed_update.revision == revision:
        problem = f"its replica failed: {service.failed_update.failure.message.removesuffix('.')}"
        outcome = f"It stays at revision {service.revision}."
        raise NotReady(f"the update of {service.name} is given up, as {problem}. {outcome}")
    if service.revision != revision:
        raise NotReady(f"the update of {service.name} was replaced by a later one before it had finished.")
    return not service.updating and not any(one.retiring and not one.tasks for one in service.replicas)


class AsyncServiceHandle(calls.NamedHandle):
    """One service on one server. It holds nothing but the name, so every answer is fresh."""

    _noun = "service"

    async def get(self) -> pb.Service:
        """The service as it is now, with its replicas and their addresses."""
        request = pb.GetServiceRequest(name=self.name)
        return (await self._connection.call(lambda stubs: stubs.services.GetService, request)).service

    async def wait(self, timeout: Duration | None = None) -> pb.Service:
        """Returns the service once all its replicas are ready. Raises NotReady after `timeout`."""
        return await self._until(lambda now: sum(one.ready for one in now.replicas) >= now.spec.replicas, timeout)

    async def update(
        self,
        command: Sequence[Text] | None = None,
        *,
        timeout: Duration | None = None,
        **options: Unpack[ServiceOptions],
    ) -> pb.Service:
        """Changes what is given, and replaces the replicas one by one. Returns when the new ones are ready.

        Raises NotReady if one of them fails, and the old ones stay. After `timeout` it raises that too, while the
        update goes on.
        """
        request = service_specs.prepare_update(self.name, command, options, is_local=await self._connection.is_local())
        revision = (await begin_update(self._connection, request)).revision
        return await self._until(lambda now: is_updated(now, revision), timeout)

    async def restart(self, *, timeout: Duration | None = None) -> pb.Service:
        """Replaces the replicas one by one, as `update` does, and changes nothing else."""
        return await self.update(timeout=timeout)

    async def scale(self, replicas: int) -> pb.Service:
        """Changes how many replicas it has, and does not wait for them."""
        with values.converting("replicas"):
            request = pb.ScaleServiceRequest(name=self.name, replicas=replicas)
        return (await self._connection.call(lambda stubs: stubs.services.ScaleService, request)).service

    async def logs(
        self, replica: int | None = None, *, revision: int | None = None, follow: bool = False, tail: int | None = None
    ) -> AsyncGenerator[bytes, None]:
        """Yields what a replica has printed: by default the newest that has printed anything."""
        with values.converting("replica"):
            request = pb.ReadReplicaLogRequest(
                name=self.name, replica=replica, revision=revision or 0, follow=follow, tail_lines=tail
            )
        async with aclosing(self._connection.download(lambda stubs: stubs.services.ReadReplicaLog, request)) as pieces:
            async for piece in pieces:
                yield piece.data

    async def exec(
        self,
        command: Sequence[Text],
        replica: int | None = None,
        *,
        stdin: Input = b"",
        env: Mapping[str, Text] | None = None,
        tty: bool = False,
        size: tuple[int, int] | None = None,
    ) -> AsyncProcess:
        """Starts a program beside a replica, as a job's `exec` does beside a task. By default, a ready replica."""
        start = processes.program(command, env, tty, size)
        with values.converting("replica"):
            start.MergeFrom(ExecStart(service=self.name, task_index=replica))
        return await processes.start(self._connection, ExecRequest(start=start), stdin)

    async def delete(self) -> None:
        """Removes the service, and fails the unfinished jobs that need it. Returns when its replicas are gone."""
        request = pb.DeleteServiceRequest(name=self.name)
        # A grace period may be of any length.
        await self._connection.connect_and_call_once(
            lambda stubs: stubs.services.DeleteService, request, has_deadline=False
        )

    async def _until(self, is_done: Callable[[pb.Service], bool], timeout: Duration | None) -> pb.Service:
        async with aclosing(watch(self._connection, self.name, values.deadline(timeout))) as states:
            while not is_done(service := await anext(states)):
                pass
        return service
