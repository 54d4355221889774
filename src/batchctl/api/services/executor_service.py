"""`batchctl.v1.ExecutorService`: the server's side of the SDK's `concurrent.futures` executor."""

from collections.abc import AsyncIterator

from msgspec.structs import replace

from batchctl.api.auth import Call, for_readers, for_writers
from batchctl.api.requests import submission_from
from batchctl.api.responses import TASK_STATES, failure_to
from batchctl.app.app import App
from batchctl.core.controllers import pools
from batchctl.errors import Invalid
from batchctl.spec.wire import DEFAULTS, pool_from, spec_from
from batchctl.store.calls import Chunk
from batchctl.v1 import executor_service_pb2 as pb

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["ExecutorService"]
_CALL_OPTIONS = ("name", "labels", "pool", "timeout", "retries", "lost_retries", "retry_delay", "max_retry_delay")


class ExecutorService:
    def __init__(self, app: App) -> None:
        self._app = app
        self._executors = app.executors

    @for_writers
    async def CreateExecutor(self, request: pb.CreateExecutorRequest, call: Call) -> pb.CreateExecutorResponse:
        for field, _ in request.job.ListFields():
            if field.name not in _CALL_OPTIONS:
                raise Invalid(f"job.{field.name}", "is not an option of an executor's calls. Leave it out.")
        allowed = self._app.settings.spec_limits
        client_timeout = request.client_timeout.ToMilliseconds() / 1000
        rules, worker = pool_from(request.pool.spec, allowed)
        spec = pools.spec_of_workers(worker, request.pool.spec.size)
        workers = replace(submission_from(request.pool, spec, call.by.user), pool=rules)
        job = spec_from(request.job, DEFAULTS, allowed)
        job_id, size = await self._executors.create(workers, job, client_timeout, call.by)
        warnings = self._app.admission.warnings(spec, is_worker=True)
        return pb.CreateExecutorResponse(job_id=job_id, size=size, warnings=warnings)

    @for_writers
    async def AddCalls(self, request: pb.AddCallsRequest, call: Call) -> pb.AddCallsResponse:
        chunk = Chunk(request.first_index, list(request.calls))
        await self._executors.add(
            request.job_id, chunk, list(request.held_blobs), list(request.released_blobs), call.by
        )
        return pb.AddCallsResponse()

    @for_readers
    async def WatchCalls(self, request: pb.WatchCallsRequest, call: Call) -> AsyncIterator[pb.WatchCallsResponse]:
        async for statuses in self._executors.watch(request.job_id, request.first_index, call.by):
            reply = pb.WatchCallsResponse()
            for index, state, result, failure in statuses:
                reply.calls.add(index=index, state=TASK_STATES[state], result=result, failure=failure_to(failure))
            yield reply

    @for_writers
    async def CancelCalls(self, request: pb.CancelCallsRequest, call: Call) -> pb.CancelCallsResponse:
        cancelled = await self._executors.cancel(request.job_id, list(request.indexes), call.by)
        return pb.CancelCallsResponse(cancelled_indexes=cancelled)

    @for_writers
    async def DeleteExecutor(self, request: pb.DeleteExecutorRequest, call: Call) -> pb.DeleteExecutorResponse:
        await self._executors.delete(request.job_id, call.by)
        return pb.DeleteExecutorResponse()
