"""Creates a pool, and has the handle of one."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from batchctl.client import calls, log_warnings, values
from batchctl.client.requests import inheritance, specs, submission
from batchctl.client.wire.connection import Connection
from batchctl.spec.options import PoolOptions, Text
from batchctl.v1 import pool_service_pb2 as pb


async def create(
    connection: Connection, name: str, command: Sequence[Text] | None, size: int, options: PoolOptions
) -> pb.CreatePoolResponse:
    request = await prepare(connection, name, command, size, options)
    reply = await connection.call(lambda stubs: stubs.pools.CreatePool, request)
    log_warnings(reply.warnings)
    return reply


async def prepare(
    connection: Connection, name: str, command: Sequence[Text] | None, size: int, options: PoolOptions
) -> pb.CreatePoolRequest:
    """Builds the request, and sends the workers' upload if they have one."""
    submission.check_names(options, PoolOptions.__annotations__)
    worker = submission.prepare(command, submission.job_options_in(options), is_local=await connection.is_local())
    await calls.send_uploads(connection, worker.spec)
    with values.converting("size"):
        spec = pb.PoolSpec(worker=worker.spec, size=size)
    specs.apply(spec, {**options, "name": name})
    await inheritance.ensure_rlimits(connection, worker.request.inheritance)
    return pb.CreatePoolRequest(spec=spec, request_id=worker.request.request_id, inheritance=worker.inheritance)


class AsyncPoolHandle(calls.NamedHandle):
    """One pool on one server. It holds nothing but the name, so every answer is fresh."""

    _noun = "pool"

    async def get(self) -> pb.Pool:
        """The pool as it is now, with its workers."""
        return (await self._connection.call(lambda stubs: stubs.pools.GetPool, pb.GetPoolRequest(name=self.name))).pool

    async def resize(self, size: int) -> pb.Pool:
        """Changes how many workers it has. One that is asleep or has stopped starts again."""
        with values.converting("size"):
            request = pb.ResizePoolRequest(name=self.name, size=size)
        return (await self._connection.call(lambda stubs: stubs.pools.ResizePool, request)).pool

    async def logs(self, worker: int | None = None) -> AsyncGenerator[bytes, None]:
        """Yields what a worker has printed outside its tasks: by default the newest that has printed anything."""
        with values.converting("worker"):
            request = pb.ReadWorkerLogRequest(name=self.name, worker=worker)
        stream = self._connection.stream(lambda stubs: stubs.pools.ReadWorkerLog, request, follow=False)
        async with aclosing(stream) as pieces:
            async for piece in pieces:
                yield piece.data

    async def delete(self) -> None:
        """Removes the pool and fails its unfinished jobs. Returns when its workers are gone."""
        request = pb.DeletePoolRequest(name=self.name)
        # A grace period may be of any length.
        await self._connection.connect_and_call_once(lambda stubs: stubs.pools.DeletePool, request, has_deadline=False)
