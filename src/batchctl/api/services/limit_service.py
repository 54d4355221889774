"""`batchctl.v1.LimitService`: what each user may run and queue at a time."""

from batchctl.api.auth import Call, for_admins, for_readers
from batchctl.app.app import App
from batchctl.core.inputs.limits import LimitView
from batchctl.core.model.declared import Limit
from batchctl.errors import Invalid
from batchctl.spec import checks, limits
from batchctl.spec.spec import MILLI, Shape
from batchctl.spec.wire import duration_to, shape_from, shape_to, timeout_from
from batchctl.v1 import limit_service_pb2 as pb
from batchctl.v1.spec_pb2 import Resources

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["LimitService"]


class LimitService:
    def __init__(self, app: App) -> None:
        self._limits = app.limits

    @for_readers
    async def ListLimits(self, request: pb.ListLimitsRequest, call: Call) -> pb.ListLimitsResponse:
        return pb.ListLimitsResponse(limits=map(_view_to, await self._limits.all()))

    @for_admins
    async def SetLimit(self, request: pb.SetLimitRequest, call: Call) -> pb.SetLimitResponse:
        view = await self._limits.set(_user_from(request), _limit_from(request.limit), call.by)
        return pb.SetLimitResponse(limit=_view_to(view))

    @for_admins
    async def DeleteLimit(self, request: pb.DeleteLimitRequest, call: Call) -> pb.DeleteLimitResponse:
        await self._limits.remove(_user_from(request), call.by)
        return pb.DeleteLimitResponse()


def _user_from(request: pb.SetLimitRequest | pb.DeleteLimitRequest) -> str | None:
    if request.is_default and request.user:
        raise Invalid("user", "is given beside `is_default`. Give only one of them.", mentions=["is_default"])
    return None if request.is_default else request.user


def _limit_from(message: pb.Limit) -> Limit:
    given = {field.name: value for field, value in message.ListFields()}
    amounts = Resources(cpus=given.get("cpus"), gpus=given.get("gpus"), memory=given.get("memory"))
    shape = shape_from(amounts, Shape())
    timeout = timeout_from("timeout", message.timeout)
    checks.check_not_negative("queued", message.queued)
    checks.check_range("priority", message.priority, 0, limits.HIGHEST_PRIORITY)
    for name, value in (("memory", shape.memory), ("timeout", timeout)):
        if name in given and not value:
            raise Invalid(name, "is zero, which no task could keep to. Give more, or remove the limit.")
    return Limit(
        cpu_milli=shape.cpu_milli if "cpus" in given else None,
        gpu_milli=shape.gpu_milli if "gpus" in given else None,
        memory=given.get("memory"),
        queued=given.get("queued"),
        priority=given.get("priority"),
        timeout=timeout,
    )


def _view_to(view: LimitView) -> pb.UserLimit:
    limit = view.limit
    message = pb.Limit(
        cpus=None if limit.cpu_milli is None else limit.cpu_milli / MILLI,
        gpus=None if limit.gpu_milli is None else limit.gpu_milli / MILLI,
        memory=limit.memory,
        queued=limit.queued,
        priority=limit.priority,
        timeout=duration_to(limit.timeout),
    )
    return pb.UserLimit(
        user=view.user, limit=message, inherited=not view.is_declared, used=shape_to(view.held), queued=view.queued
    )
