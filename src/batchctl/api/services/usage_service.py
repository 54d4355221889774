"""`batchctl.v1.UsageService`: the CPU, memory and GPU time that jobs were granted and used."""

from collections.abc import AsyncIterator

from batchctl.api.auth import Call, for_readers
from batchctl.app.app import App
from batchctl.app.monitoring.usage_reports import Load, Span, grouping_from
from batchctl.core.accounting import HOUR, Usage
from batchctl.spec.wire import duration_to, shape_to, time_from, time_to
from batchctl.v1 import usage_service_pb2 as pb

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["UsageService"]
_ROWS_PER_REPLY = 500


class UsageService:
    def __init__(self, app: App) -> None:
        self._accounts = app.usage_reports

    @for_readers
    async def ReadUsage(self, request: pb.ReadUsageRequest, call: Call) -> AsyncIterator[pb.ReadUsageResponse]:
        since = time_from("since", request.since) if request.HasField("since") else None
        until = time_from("until", request.until) if request.HasField("until") else None
        groups = await self._accounts.report(Span.of(since, until), grouping_from(request.by), call.by)
        for first in range(0, len(groups), _ROWS_PER_REPLY):
            page = groups[first : first + _ROWS_PER_REPLY]
            yield pb.ReadUsageResponse(groups=(_usage_to(group.total, group.key) for group in page))

    @for_readers
    async def GetJobUsage(self, request: pb.GetJobUsageRequest, call: Call) -> pb.GetJobUsageResponse:
        usage, overrequests = self._accounts.of_job(request.job_id, call.by)
        return pb.GetJobUsageResponse(usage=_usage_to(usage), overrequests=overrequests)

    @for_readers
    async def ReadLoads(self, request: pb.ReadLoadsRequest, call: Call) -> AsyncIterator[pb.ReadLoadsResponse]:
        loads = await self._accounts.top(call.by)
        for first in range(0, len(loads), _ROWS_PER_REPLY):
            yield pb.ReadLoadsResponse(loads=map(_load_to, loads[first : first + _ROWS_PER_REPLY]))


def _usage_to(usage: Usage, key: str = "") -> pb.Usage:
    return pb.Usage(
        key=key,
        jobs=usage.jobs,
        attempts=usage.attempts,
        cpu_hours_granted=usage.cpus_granted / HOUR,
        cpu_hours_used=usage.cpus_used / HOUR,
        gpu_hours_granted=usage.gpus_granted / HOUR,
        gpu_hours_used=usage.gpus_used / HOUR,
        peak_memory=usage.peak_memory,
        peak_gpu_memory=usage.peak_gpu_memory,
        wait_time=duration_to(usage.wait_time),
    )


def _load_to(load: Load) -> pb.Load:
    job, attempt, sample, cpus = load.running
    assert attempt.slot
    return pb.Load(
        job_id=0 if job.is_internal else job.id,
        task_index=attempt.id.task_index,
        name=load.name,
        user=job.user,
        node=attempt.slot.node,
        start_time=time_to(attempt.started_at),
        granted=shape_to(load.granted),
        gpu_ids=attempt.slot.gpus,
        cpus=cpus,
        memory=sample.get("memory"),
        gpu_utilization=sample.get("gpu_utilization"),
        gpu_memory=sample.get("gpu_memory"),
    )
