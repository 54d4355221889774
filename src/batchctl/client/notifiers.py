"""The SDK's calls about notifiers."""

from batchctl.client import values
from batchctl.client.wire.connection import Connection
from batchctl.spec.options import States
from batchctl.v1 import notifier_service_pb2 as pb


class NotifierCalls:
    """Part of `AsyncClient`."""

    _connection: Connection

    async def create_notifier(
        self, name: str, url: str, *, on: States = (), all_jobs: bool = False
    ) -> pb.CreateNotifierResponse:
        """Makes a notifier that reports `on`, by default every end. The reply has the `secret` of a webhook."""
        with values.field("on"):
            kinds = values.members(pb.NoticeType.DESCRIPTOR, on)
        request = pb.CreateNotifierRequest(name=values.text(name), url=values.text(url), on=kinds, all_jobs=all_jobs)
        return await self._connection.call(lambda stubs: stubs.notifiers.CreateNotifier, request)

    async def notifiers(self) -> list[pb.Notifier]:
        """All notifiers, by name."""
        reply = await self._connection.call(lambda stubs: stubs.notifiers.ListNotifiers, pb.ListNotifiersRequest())
        return list(reply.notifiers)

    async def test_notifier(self, name: str) -> None:
        """Sends one notice now. Raises InvalidRequest, with the cause, if the receiver does not take it."""
        request = pb.TestNotifierRequest(name=values.text(name))
        await self._connection.call(lambda stubs: stubs.notifiers.TestNotifier, request)

    async def delete_notifier(self, name: str) -> None:
        """Removes a notifier, with the notices that it has not delivered."""
        request = pb.DeleteNotifierRequest(name=values.text(name))
        await self._connection.call(lambda stubs: stubs.notifiers.DeleteNotifier, request)
