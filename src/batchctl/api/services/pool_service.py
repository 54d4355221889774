"""`batchctl.v1.PoolService`: workers that stay running, and take one task after another."""

from collections.abc import AsyncIterator

from msgspec.structs import replace

from batchctl.api.auth import Call, for_readers, for_writers
from batchctl.api.requests import optional, submission_from
from batchctl.api.responses import POOL_STATES, failure_to, wait_reason_to
from batchctl.app.app import App
from batchctl.core.controllers import pools
from batchctl.core.controllers.pools import PoolView
from batchctl.core.model.records import Attempt
from batchctl.spec.wire import duration_to, pool_from, shape_to, time_to, worker_to
from batchctl.v1 import pool_service_pb2 as pb
from batchctl.v1 import spec_pb2

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["PoolService"]


class PoolService:
    def __init__(self, app: App) -> None:
        self._app = app
        self._pools = app.pools

    @for_writers
    async def CreatePool(self, request: pb.CreatePoolRequest, call: Call) -> pb.CreatePoolResponse:
        rules, worker = pool_from(request.spec, self._app.settings.spec_limits)
        spec = pools.spec_of_workers(worker, request.spec.size)
        workers = replace(submission_from(request, spec, call.by.user), pool=rules)
        await self._pools.create(workers, call.by)
        return pb.CreatePoolResponse(
            pool=await self._pool(request.spec.name, call),
            warnings=self._app.admission.warnings(spec, is_worker=True),
        )

    @for_readers
    async def GetPool(self, request: pb.GetPoolRequest, call: Call) -> pb.GetPoolResponse:
        return pb.GetPoolResponse(pool=await self._pool(request.name, call))

    @for_readers
    async def ListPools(self, request: pb.ListPoolsRequest, call: Call) -> pb.ListPoolsResponse:
        return pb.ListPoolsResponse(pools=map(_pool_to, await self._pools.all(call.by)))

    @for_writers
    async def ResizePool(self, request: pb.ResizePoolRequest, call: Call) -> pb.ResizePoolResponse:
        await self._pools.resize(request.name, request.size, call.by)
        return pb.ResizePoolResponse(pool=await self._pool(request.name, call))

    @for_writers
    async def DeletePool(self, request: pb.DeletePoolRequest, call: Call) -> pb.DeletePoolResponse:
        await self._pools.remove(request.name, call.by)
        return pb.DeletePoolResponse()

    @for_readers
    async def ReadWorkerLog(
        self, request: pb.ReadWorkerLogRequest, call: Call
    ) -> AsyncIterator[pb.ReadWorkerLogResponse]:
        worker = optional(request, "worker")
        async for data in self._pools.read_log(request.name, worker, call.by):
            yield pb.ReadWorkerLogResponse(data=data)

    async def _pool(self, name: str, call: Call) -> pb.Pool:
        view = await self._pools.get(name, call.by)
        message = _pool_to(view)
        if not call.by.may_read(view.job):
            return message
        message.spec.worker.CopyFrom(worker_to(self._pools.worker_spec(view)))
        message.crashed_workers.extend(map(_crashed_worker_to, await self._app.summaries.crashed_workers(view.job)))
        return message


def _pool_to(view: PoolView) -> pb.Pool:
    job, rules = view.job, view.rules
    return pb.Pool(
        spec=pb.PoolSpec(
            name=rules.name,
            size=view.size,
            worker=spec_pb2.JobSpec(resources=shape_to(job.policy.shape)),
            idle_timeout=duration_to(rules.idle_timeout),
            start_timeout=duration_to(rules.start_timeout),
            recycle_after=rules.recycle_after,
            model_id=rules.model_id,
            build_id=rules.build_id,
        ),
        user=job.user,
        state=POOL_STATES[view.state],
        failure=failure_to(view.failure),
        wait_reason=wait_reason_to(view.wait_reason),
        workers=[
            pb.Worker(
                number=worker.id.task_index,
                node=worker.slot.node,
                pid=worker.pid,
                gpu_ids=worker.slot.gpus,
                ready=worker.is_ready,
                job_id=job_id,
            )
            for worker, job_id in view.workers
            if worker.slot
        ],
        create_time=time_to(job.created_at),
    )


def _crashed_worker_to(worker: Attempt) -> pb.CrashedWorker:
    return pb.CrashedWorker(
        number=worker.id.task_index,
        node=worker.slot.node if worker.slot else "",
        failure=failure_to(worker.failure),
        end_time=time_to(worker.ended_at),
    )
