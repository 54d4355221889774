"""Makes a pool, and acts on one."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from batchctl.client import calls, logger, values
from batchctl.client.submitting import inheritance, specs, submission
from batchctl.client.wire.connection import Connection
from batchctl.spec.options import JobOptions, PoolOptions, Text
from batchctl.v1 import pool_service_pb2 as pb


async def create(
    connection: Connection, name: str, command: Sequence[Text] | None, size: int, options: PoolOptions
) -> pb.Pool:
    request = await prepare(connection, name, command, size, options)
    reply = await connection.call(lambda stubs: stubs.pools.CreatePool, request)
    for warning in reply.warnings:
        logger.warning("%s", warning)
    return reply.pool


async def prepare(
    connection: Connection, name: str, command: Sequence[Text] | None, size: int, options: PoolOptions
) -> pb.CreatePoolRequest:
    """It also sends the workers' upload."""
    submission.check_names(options, PoolOptions.__annotations__)
    of_workers: Any = {key: value for key, value in options.items() if key in JobOptions.__annotations__}
    prepared = submission.prepare(command, of_workers, is_local=await connection.is_local())
    await calls.send_uploads(connection, prepared.request.spec)
    job = prepared.request
    request = pb.CreatePoolRequest(spec=pb.PoolSpec(worker=job.spec), request_id=job.request_id)
    if job.HasField("inheritance"):
        request.inheritance.CopyFrom(job.inheritance)
    with values.field("size"):
        request.spec.size = size
    for key, value in {**options, "name": name}.items():
        if key not in of_workers and value is not None:
            with values.field(key):
                request.spec.MergeFrom(pb.PoolSpec(**{key: specs.value_to(key, value)}))
    await inheritance.ensure_rlimits(connection, job.inheritance)
    return request


class AsyncPoolHandle:
    """One pool on one server. It holds nothing but the name, so every answer is fresh."""

    def __init__(self, connection: Connection, name: str, /) -> None:
        self._connection = connection
        with values.field("name"):
            self._name = values.text(name)

    def __repr__(self) -> str:
        return f"<pool {self.name} on {self._connection.endpoint}>"

    @property
    def name(self) -> str:
        return self._name

    async def get(self) -> pb.Pool:
        """The pool as it is now, with its workers."""
        return (await self._connection.call(lambda stubs: stubs.pools.GetPool, pb.GetPoolRequest(name=self.name))).pool

    async def resize(self, size: int) -> pb.Pool:
        """Changes how many workers it has. One that is asleep or has stopped starts again."""
        with values.field("size"):
            request = pb.ResizePoolRequest(name=self.name, size=size)
        return (await self._connection.call(lambda stubs: stubs.pools.ResizePool, request)).pool

    async def logs(self, worker: int | None = None) -> AsyncGenerator[bytes, None]:
        """Yields what a worker has printed outside its tasks: by default the newest that has printed anything."""
        with values.field("worker"):
            request = pb.ReadWorkerLogRequest(name=self.name, worker=worker)
        stream = self._connection.stream(lambda stubs: stubs.pools.ReadWorkerLog, request, follow=False)
        async with aclosing(stream) as pieces:
            async for piece in pieces:
                yield piece.data

    async def delete(self) -> None:
        """Removes the pool and fails its unfinished jobs. Returns when its workers are gone."""
        await self._connection.connect()
        # With no deadline, as a grace period may be of any length.
        await self._connection.call_once(
            lambda stubs: stubs.pools.DeletePool, pb.DeletePoolRequest(name=self.name), None
        )
