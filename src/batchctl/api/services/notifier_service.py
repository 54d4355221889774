"""`batchctl.v1.NotifierService`: webhooks, mail and chat messages about jobs."""

from batchctl.api.auth import Call, for_readers, for_writers
from batchctl.api.responses import NOTICE_TYPES, NOTIFIER_STATES, states_from
from batchctl.app.app import App
from batchctl.app.notifications.notifiers import NotifierView
from batchctl.spec.wire import time_to
from batchctl.v1 import notifier_service_pb2 as pb

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["NotifierService"]


class NotifierService:
    def __init__(self, app: App) -> None:
        self._notifiers = app.notifiers

    @for_writers
    async def CreateNotifier(self, request: pb.CreateNotifierRequest, call: Call) -> pb.CreateNotifierResponse:
        on = states_from("on", request.on, NOTICE_TYPES)
        view, secret = await self._notifiers.create(request.name, request.url, on, request.all_jobs, call.by)
        return pb.CreateNotifierResponse(notifier=_notifier_to(view), secret=secret)

    @for_readers
    async def ListNotifiers(self, request: pb.ListNotifiersRequest, call: Call) -> pb.ListNotifiersResponse:
        return pb.ListNotifiersResponse(notifiers=map(_notifier_to, await self._notifiers.all(call.by)))

    @for_writers
    async def TestNotifier(self, request: pb.TestNotifierRequest, call: Call) -> pb.TestNotifierResponse:
        await self._notifiers.test(request.name, call.by)
        return pb.TestNotifierResponse()

    @for_writers
    async def DeleteNotifier(self, request: pb.DeleteNotifierRequest, call: Call) -> pb.DeleteNotifierResponse:
        await self._notifiers.delete(request.name, call.by)
        return pb.DeleteNotifierResponse()


def _notifier_to(view: NotifierView) -> pb.Notifier:
    state = NOTIFIER_STATES[view.state]
    details = view.details
    if details is None:  # It belongs to another user.
        return pb.Notifier(name=view.name, user=view.user, state=state)
    return pb.Notifier(
        name=view.name,
        user=view.user,
        state=state,
        target=view.target,
        on=[NOTICE_TYPES[kind] for kind in details.on],
        all_jobs=details.all_jobs,
        create_time=time_to(details.created_at),
        pending=view.pending,
        delivered=details.delivered,
        last_delivery_time=time_to(details.delivered_at),
        failures=details.failures,
        last_error=details.last_error,
    )
