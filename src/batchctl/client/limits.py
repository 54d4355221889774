"""The SDK's calls about users' limits."""

from batchctl.client import values
from batchctl.client.wire.connection import Connection
from batchctl.spec.options import Duration, Size
from batchctl.v1 import limit_service_pb2 as pb


class LimitCalls:
    """Part of `AsyncClient`."""

    _connection: Connection

    async def limits(self) -> list[pb.UserLimit]:
        """The default limit and those of users, each with how much of it is in use."""
        return list((await self._connection.call(lambda stubs: stubs.limits.ListLimits, pb.ListLimitsRequest())).limits)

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
    ) -> pb.UserLimit:
        """Changes the given fields of a user's limit, or with None of the default. For administrators."""
        with values.field("memory"):
            size = None if memory is None else values.size(memory)
        with values.field("timeout"):
            longest = values.duration(timeout)
        with values.field("limit"):
            limit = pb.Limit(cpus=cpus, gpus=gpus, memory=size, queued=queued, priority=priority, timeout=longest)
        with values.field("user"):
            request = pb.SetLimitRequest(user=user or "", is_default=user is None, limit=limit)
        return (await self._connection.call(lambda stubs: stubs.limits.SetLimit, request)).limit

    async def delete_limit(self, user: str | None) -> None:
        """Removes a user's own limit, or with None the default. For administrators."""
        with values.field("user"):
            request = pb.DeleteLimitRequest(user=user or "", is_default=user is None)
        await self._connection.call(lambda stubs: stubs.limits.DeleteLimit, request)
