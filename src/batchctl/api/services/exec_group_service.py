"""`batchctl.v1.ExecGroupService`: the record of programs that were started together, as by `srun`."""

from msgspec.structs import asdict

from batchctl.api import paging
from batchctl.api.auth import Call, for_readers, for_writers
from batchctl.api.requests import optional
from batchctl.app.app import App
from batchctl.spec.wire import time_to
from batchctl.store.exec_groups import ExecGroup
from batchctl.v1 import exec_group_service_pb2 as pb

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["ExecGroupService"]


class ExecGroupService:
    def __init__(self, app: App) -> None:
        self._groups = app.exec_groups

    @for_writers
    async def StartExecGroup(self, request: pb.StartExecGroupRequest, call: Call) -> pb.StartExecGroupResponse:
        index = optional(request, "task_index")
        group = await self._groups.start(request.job_id, index, request.name, request.size, request.cpus, call.by)
        return pb.StartExecGroupResponse(group=_group_to(group))

    @for_writers
    async def EndExecGroup(self, request: pb.EndExecGroupRequest, call: Call) -> pb.EndExecGroupResponse:
        group = request.group
        await self._groups.end(
            group.job_id, _position_of(group), group.exit_code, group.signal, group.gang_tasks, call.by
        )
        return pb.EndExecGroupResponse()

    @for_readers
    async def ListExecGroups(self, request: pb.ListExecGroupsRequest, call: Call) -> pb.ListExecGroupsResponse:
        size = paging.page_size(request.page_size)
        found = await self._groups.after(request.job_id, paging.position_in(request.page_token, 3), size + 1, call.by)
        groups, token = paging.page_of(map(_group_to, found), size, _position_of)
        return pb.ListExecGroupsResponse(groups=groups, next_page_token=token)


def _position_of(group: pb.ExecGroup) -> tuple[int, int, int]:
    return group.task_index, group.attempt, group.number


def _group_to(group: ExecGroup) -> pb.ExecGroup:
    fields = asdict(group)
    start, end = time_to(fields.pop("started_at")), time_to(fields.pop("ended_at"))
    return pb.ExecGroup(**fields, start_time=start, end_time=end)
