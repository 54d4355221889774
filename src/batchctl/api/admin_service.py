"""`batchctl.v1.AdminService`."""

import os

from batchctl import __version__
from batchctl.api.statuses import Context
from batchctl.app.app import App
from batchctl.app.settings import Address
from batchctl.v1 import admin_service_pb2 as pb

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["AdminService"]


class AdminService:
    def __init__(self, app: App, address: Address) -> None:
        self._app = app
        self._address = address

    async def GetServer(self, request: pb.GetServerRequest, context: Context) -> pb.GetServerResponse:
        return pb.GetServerResponse(version=__version__, address=str(self._address), pid=os.getpid())

    async def StopServer(self, request: pb.StopServerRequest, context: Context) -> pb.StopServerResponse:
        await self._app.stop(request.kill)
        return pb.StopServerResponse()

    async def ListResources(self, request: pb.ListResourcesRequest, context: Context) -> pb.ListResourcesResponse:
        found = self._app.queries.resources()
        return pb.ListResourcesResponse(
            resources=[pb.NamedResource(name=name, total=total, used=used) for name, total, used in found]
        )

    async def SetResource(self, request: pb.SetResourceRequest, context: Context) -> pb.SetResourceResponse:
        await self._app.commands.set_total(request.name, request.total)
        return pb.SetResourceResponse()

    async def DeleteResource(self, request: pb.DeleteResourceRequest, context: Context) -> pb.DeleteResourceResponse:
        await self._app.commands.set_total(request.name, None)
        return pb.DeleteResourceResponse()
