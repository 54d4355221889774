"""`batchctl.v1.AdminService`: the server itself, its backups and its named resources."""

import os
from collections.abc import AsyncIterator

from batchctl import __version__
from batchctl.api.auth import Call, for_admins, for_readers
from batchctl.api.responses import ROLES
from batchctl.app.app import App
from batchctl.app.config.values import Address
from batchctl.v1 import admin_service_pb2 as pb

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["AdminService"]


class AdminService:
    def __init__(self, app: App, address: Address, web_url: str) -> None:
        self._app = app
        self._address = address
        self._web_url = web_url

    @for_readers
    async def GetServer(self, request: pb.GetServerRequest, call: Call) -> pb.GetServerResponse:
        return pb.GetServerResponse(
            version=__version__,
            address=str(self._address),
            pid=os.getpid(),
            user=call.by.user,
            role=ROLES[call.by.role],
            web_url=self._web_url,
        )

    @for_admins
    async def StopServer(self, request: pb.StopServerRequest, call: Call) -> pb.StopServerResponse:
        await self._app.stop(request.kill, call.by)
        return pb.StopServerResponse()

    @for_admins
    async def Backup(self, request: pb.BackupRequest, call: Call) -> AsyncIterator[pb.BackupResponse]:
        async for data in self._app.backups.read(with_logs=not request.no_logs):
            yield pb.BackupResponse(data=data)

    @for_readers
    async def ListResources(self, request: pb.ListResourcesRequest, call: Call) -> pb.ListResourcesResponse:
        found = self._app.nodes.resources()
        return pb.ListResourcesResponse(
            resources=[pb.NamedResource(name=name, total=total, used=used) for name, total, used in found]
        )

    @for_admins
    async def SetResource(self, request: pb.SetResourceRequest, call: Call) -> pb.SetResourceResponse:
        await self._app.nodes.set_total(request.name, request.total, call.by)
        return pb.SetResourceResponse()

    @for_admins
    async def DeleteResource(self, request: pb.DeleteResourceRequest, call: Call) -> pb.DeleteResourceResponse:
        await self._app.nodes.set_total(request.name, None, call.by)
        return pb.DeleteResourceResponse()
