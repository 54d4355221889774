"""`batchctl.v1.ServiceService`: long-running replicas, such as those of a model server."""

from collections.abc import AsyncIterator

from batchctl.api.auth import Call, for_readers, for_writers
from batchctl.api.requests import inheritance_in, optional, request_id_from, submission_from
from batchctl.api.responses import SERVICE_STATES, failure_to, wait_reason_to
from batchctl.app.app import App
from batchctl.app.workloads.services import ReplicaLogQuery
from batchctl.core.controllers.service_requests import ReplicaView, ServiceView, rules_of
from batchctl.core.model.declared import NewService, ReplicaFailure
from batchctl.core.model.principal import Principal
from batchctl.spec import checks
from batchctl.spec.spec import JobSpec, ServiceRules
from batchctl.spec.wire import duration_to, shape_to, time_to
from batchctl.spec.wire.services import changes_only_rules, service_from, service_to, with_update
from batchctl.v1 import service_service_pb2 as pb
from batchctl.v1 import spec_pb2

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["ServiceService"]


class ServiceService:
    def __init__(self, app: App) -> None:
        self._app = app
        self._services = app.services

    @for_writers
    async def CreateService(self, request: pb.CreateServiceRequest, call: Call) -> pb.CreateServiceResponse:
        rules, spec = service_from(request.spec, self._app.settings.spec_limits)
        submission = submission_from(request, spec, call.by.user)
        await self._services.create(NewService(rules, submission), call.by)
        warnings = self._app.admission.warnings(spec)
        return pb.CreateServiceResponse(service=await self._service(rules.name, call), warnings=warnings)

    @for_readers
    async def GetService(self, request: pb.GetServiceRequest, call: Call) -> pb.GetServiceResponse:
        return pb.GetServiceResponse(service=await self._service(request.name, call))

    @for_readers
    async def ListServices(self, request: pb.ListServicesRequest, call: Call) -> pb.ListServicesResponse:
        return pb.ListServicesResponse(services=[_summary_to(view, call.by) for view in await self._services.all()])

    @for_writers
    async def UpdateService(self, request: pb.UpdateServiceRequest, call: Call) -> pb.UpdateServiceResponse:
        def amend(rules: ServiceRules, spec: JobSpec) -> tuple[ServiceRules, JobSpec]:
            whole = request.spec if request.replace else with_update(rules, spec, request.spec)
            whole.name = spec.name
            return service_from(whole, self._app.settings.spec_limits)

        if not request.replace and changes_only_rules(request.spec):
            await self._services.set_rules(request.name, amend, call.by)
            service = await self._service(request.name, call)
            return pb.UpdateServiceResponse(service=service, revision=service.revision)
        inheritance = inheritance_in(request)
        request_id = request_id_from(request)
        revision, spec = await self._services.update(request.name, amend, inheritance, request_id, call.by)
        service = await self._service(request.name, call)
        return pb.UpdateServiceResponse(service=service, revision=revision, warnings=self._app.admission.warnings(spec))

    @for_writers
    async def ScaleService(self, request: pb.ScaleServiceRequest, call: Call) -> pb.ScaleServiceResponse:
        await self._services.scale(request.name, request.replicas, call.by)
        return pb.ScaleServiceResponse(service=await self._service(request.name, call))

    @for_writers
    async def DeleteService(self, request: pb.DeleteServiceRequest, call: Call) -> pb.DeleteServiceResponse:
        await self._services.remove(request.name, call.by)
        return pb.DeleteServiceResponse()

    @for_readers
    async def ReadReplicaLog(
        self, request: pb.ReadReplicaLogRequest, call: Call
    ) -> AsyncIterator[pb.ReadReplicaLogResponse]:
        checks.check_not_negative("tail_lines", request.tail_lines)
        replica = optional(request, "replica")
        last_lines = optional(request, "tail_lines")
        query = ReplicaLogQuery(replica, request.revision or None, request.follow, last_lines)
        async for data in self._services.read_log(request.name, query, call.by):
            yield pb.ReadReplicaLogResponse(data=data)

    async def _service(self, name: str, call: Call) -> pb.Service:
        return await _details_to(self._app, await self._services.get(name), call.by)


def _summary_to(view: ServiceView, by: Principal) -> pb.Service:
    """What a listing shows. `_details_to` adds the whole spec, and the log lines of failures."""
    service = view.record
    shown = pb.Service(name=service.name, user=service.user, state=SERVICE_STATES[view.state])
    if not by.may_read(service):
        return shown
    spec = pb.ServiceSpec(
        name=service.name.partition("@")[0],
        replicas=service.size,
        replica=spec_pb2.JobSpec(resources=shape_to(view.job.policy.shape)),
        idle_timeout=duration_to(service.idle_timeout),
    )
    shown.MergeFrom(
        pb.Service(
            spec=spec,
            replicas=map(_replica_to, view.replicas),
            wait_reason=wait_reason_to(view.wait_reason),
            revision=service.revision.number,
            updating=service.fallback is not None,
            stops_old_first=view.stops_old_first,
            last_failure=_failure_to(service.last_failure),
            failed_update=_failure_to(service.failed_update),
            restarts=service.restarts,
            pipeline_id=service.pipeline_id,
            create_time=time_to(service.created_at),
        )
    )
    return shown


async def _details_to(app: App, view: ServiceView, by: Principal) -> pb.Service:
    service = view.record
    message = _summary_to(view, by)
    if by.may_read(service):
        message.spec.CopyFrom(service_to(rules_of(service), app.services.spec(view)))
        if service.last_failure:
            message.last_failure.last_lines.extend(await app.services.last_lines(service.last_failure))
        if service.failed_update:
            message.failed_update.last_lines.extend(await app.services.last_lines(service.failed_update))
    return message


def _replica_to(replica: ReplicaView) -> pb.Replica:
    attempt = replica.attempt
    assert attempt.slot
    return pb.Replica(
        revision=replica.revision,
        number=attempt.id.task_index,
        node=attempt.slot.node,
        pid=attempt.pid,
        gpu_ids=attempt.slot.gpus,
        address=attempt.address or "",
        ready=replica.is_ready,
        probe_error=attempt.probe_error or "",
        retiring=replica.is_retiring,
        tasks=replica.tasks,
        start_time=time_to(attempt.started_at),
    )


def _failure_to(failed: ReplicaFailure | None) -> pb.ReplicaFailure | None:
    if failed is None:
        return None
    return pb.ReplicaFailure(
        revision=failed.revision.number,
        number=failed.attempt_id.task_index if failed.attempt_id else None,
        failure=failure_to(failed.failure),
        end_time=time_to(failed.time),
    )
