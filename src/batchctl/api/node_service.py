"""`batchctl.v1.NodeService`."""

from batchctl.api.access import Call, for_readers
from batchctl.api.policies import shape_to
from batchctl.app.app import App
from batchctl.v1 import node_service_pb2 as pb

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["NodeService"]


class NodeService:
    def __init__(self, app: App) -> None:
        self._app = app

    @for_readers
    async def ListNodes(self, request: pb.ListNodesRequest, call: Call) -> pb.ListNodesResponse:
        return pb.ListNodesResponse(
            nodes=[
                pb.Node(name=name, total=shape_to(capacity.shape), used=shape_to(used), gpu_ids=capacity.gpus)
                for name, capacity, used in self._app.queries.nodes()
            ]
        )
