"""`google.longrunning.Operations`, for what CancelJob and DeleteJob have begun."""

from google.protobuf.empty_pb2 import Empty

from batchctl.api import paging
from batchctl.api.access import Call, for_readers, for_writers
from batchctl.api.cloudbatch import listing, messages, names
from batchctl.api.cloudbatch.messages import Message
from batchctl.api.times import seconds_from, time_to
from batchctl.app.app import App
from batchctl.store.cloud_operations import Operation, Verb


class OperationsService:
    def __init__(self, app: App) -> None:
        self._operations = app.operations

    @for_readers
    async def GetOperation(self, request: Message, call: Call) -> Message:
        return operation_to(self._named_in(request))

    @for_readers
    async def ListOperations(self, request: Message, call: Call) -> Message:
        parent = names.parent_from("name", request.name.removesuffix("/operations"))
        size, (after,) = paging.page_size(request.page_size), paging.position_in(request.page_token, 1) or (0,)
        found = await self._operations.in_parent(parent, listing.doneness_from(request.filter), after, size + 1)
        page, token = paging.page_of(map(operation_to, found), size, lambda last: (names.operation_from(last.name)[1],))
        return messages.ListOperationsResponse(operations=page, next_page_token=token)

    @for_readers
    async def WaitOperation(self, request: Message, call: Call) -> Message:
        timeout = seconds_from("timeout", request.timeout) if request.HasField("timeout") else None
        return operation_to(await self._operations.wait(self._named_in(request), timeout))

    @for_writers
    async def CancelOperation(self, request: Message, call: Call) -> Empty:
        self._operations.cancel(self._named_in(request))
        return Empty()

    @for_writers
    async def DeleteOperation(self, request: Message, call: Call) -> Empty:
        await self._operations.hide(self._named_in(request), call.by)
        return Empty()

    def _named_in(self, request: Message) -> Operation:
        return self._operations.get(*names.operation_from(request.name))


def operation_to(operation: Operation) -> Message:
    message = messages.Operation(name=names.operation_to(operation.parent, operation.id))
    metadata = messages.OperationMetadata(
        create_time=time_to(operation.created_at),
        end_time=time_to(operation.ended_at),
        target=operation.target,
        verb=operation.verb.value,
        api_version="v1",
    )
    message.metadata.Pack(metadata)
    if operation.ended_at is not None:
        message.done = True
        message.response.Pack(messages.CancelJobResponse() if operation.verb is Verb.CANCEL else Empty())
    return message
