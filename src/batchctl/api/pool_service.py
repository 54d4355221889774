"""`batchctl.v1.PoolService`."""

from collections.abc import AsyncIterator

from msgspec.structs import replace

from batchctl.api.access import Call, for_readers, for_writers
from batchctl.api.job_requests import submission_from
from batchctl.api.policies import shape_to
from batchctl.api.records import POOL_STATES, failure_to, wait_reason_to
from batchctl.api.specs import spec_from, spec_to
from batchctl.api.times import duration_to, limit_from, time_to
from batchctl.app.app import App
from batchctl.app.pools import PoolView
from batchctl.core import limits, pools
from batchctl.core.errors import Invalid
from batchctl.core.limits import SpecLimits
from batchctl.core.spec import JobSpec, PoolRules
from batchctl.v1 import pool_service_pb2 as pb
from batchctl.v1 import spec_pb2

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["PoolService"]

_OF_A_WORKER = {
    *("command", "run", "setup", "env", "secrets", "secret_refs", "workdir", "grace"),
    *("resources", "soft_memory", "priority", "require", "placement", "max_per_node"),
}


class PoolService:
    def __init__(self, app: App) -> None:
        self._app = app
        self._pools = app.pools

    @for_writers
    async def CreatePool(self, request: pb.CreatePoolRequest, call: Call) -> pb.CreatePoolResponse:
        spec = _workers_from(request.spec, self._app.settings.spec_limits)
        await self._pools.create(submission_from(request, spec, call.by.user))
        return pb.CreatePoolResponse(
            pool=await self._pool(request.spec.name), warnings=self._app.launches.warnings(spec)
        )

    @for_readers
    async def GetPool(self, request: pb.GetPoolRequest, call: Call) -> pb.GetPoolResponse:
        return pb.GetPoolResponse(pool=await self._pool(request.name))

    @for_readers
    async def ListPools(self, request: pb.ListPoolsRequest, call: Call) -> pb.ListPoolsResponse:
        return pb.ListPoolsResponse(pools=map(_pool_to, await self._pools.all()))

    @for_writers
    async def ResizePool(self, request: pb.ResizePoolRequest, call: Call) -> pb.ResizePoolResponse:
        await self._pools.resize(request.name, request.size, call.by)
        return pb.ResizePoolResponse(pool=await self._pool(request.name))

    @for_writers
    async def DeletePool(self, request: pb.DeletePoolRequest, call: Call) -> pb.DeletePoolResponse:
        await self._pools.remove(request.name, call.by)
        return pb.DeletePoolResponse()

    @for_readers
    async def ReadWorkerLog(
        self, request: pb.ReadWorkerLogRequest, call: Call
    ) -> AsyncIterator[pb.ReadWorkerLogResponse]:
        async for data in self._pools.read_log(request.name, request.worker if request.HasField("worker") else None):
            yield pb.ReadWorkerLogResponse(data=data)

    async def _pool(self, name: str) -> pb.Pool:
        view = await self._pools.get(name)
        message, worker = _pool_to(view), spec_to(self._pools.worker_spec(view))
        for field, _ in worker.ListFields():
            if field.name not in _OF_A_WORKER:
                worker.ClearField(field.name)  # type: ignore[arg-type]
        message.spec.worker.CopyFrom(worker)
        return message


def _workers_from(message: pb.PoolSpec, allowed: SpecLimits) -> JobSpec:
    for field, _ in message.worker.ListFields():
        if field.name not in _OF_A_WORKER:
            is_elsewhere = field.name in ("image", "volumes", "steps")
            remedy = "Start a container in its command, if need be." if is_elsewhere else "Give it with each job."
            raise Invalid(f"worker.{field.name}", f"is nothing that a pool's worker can have. {remedy}")
    rules = PoolRules(
        name=message.name,
        idle_timeout=limit_from("idle_timeout", message.idle_timeout),
        start_timeout=limit_from("start_timeout", message.start_timeout) or PoolRules("").start_timeout,
        recycle_after=message.recycle_after,
        model_id=message.model_id,
        build_id=message.build_id,
    )
    spec = spec_from(message.worker, JobSpec(), allowed)
    policy = replace(
        spec.policy, of_pool=rules, task_count=limits.HIGHEST_INDEX, max_parallel=message.size, has_setup=True
    )
    return replace(spec, policy=policy)


def _pool_to(view: PoolView) -> pb.Pool:
    job, rules = view.job, view.rules
    return pb.Pool(
        spec=pb.PoolSpec(
            name=rules.name,
            size=job.policy.most_slots,
            worker=spec_pb2.JobSpec(resources=shape_to(job.policy.shape)),
            idle_timeout=duration_to(rules.idle_timeout),
            start_timeout=duration_to(rules.start_timeout),
            recycle_after=rules.recycle_after,
            model_id=rules.model_id,
            build_id=rules.build_id,
        ),
        user=job.user,
        state=POOL_STATES[view.state],
        failure=failure_to(job.failure),
        wait_reason=wait_reason_to(view.wait_reason),
        workers=[
            pb.Worker(
                number=worker.id.task_index,
                node=worker.slot.node,
                pid=worker.pid,
                gpu_ids=worker.slot.gpus,
                ready=pools.is_ready(worker),
                job_id=job_id,
            )
            for worker, job_id in view.workers
            if worker.slot
        ],
        create_time=time_to(job.created_at),
    )
