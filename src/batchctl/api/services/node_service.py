"""`batchctl.v1.NodeService`: lists and drains nodes."""

from batchctl.api.auth import Call, for_admins, for_readers
from batchctl.api.responses import NODE_STATES
from batchctl.app.app import App
from batchctl.core.inputs.nodes import NodeView
from batchctl.core.model.cluster import Gpu
from batchctl.spec.wire import seconds_from, shape_to, time_to
from batchctl.v1 import node_service_pb2 as pb

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["NodeService"]


class NodeService:
    def __init__(self, app: App) -> None:
        self._nodes = app.nodes

    @for_readers
    async def ListNodes(self, request: pb.ListNodesRequest, call: Call) -> pb.ListNodesResponse:
        await self._nodes.refresh_gpus()
        return pb.ListNodesResponse(nodes=map(_node_to, self._nodes.all()), trouble=self._nodes.trouble or "")

    @for_admins
    async def DrainNode(self, request: pb.DrainNodeRequest, call: Call) -> pb.DrainNodeResponse:
        within = seconds_from("deadline", request.deadline) if request.HasField("deadline") else None
        return pb.DrainNodeResponse(node=_node_to(await self._nodes.drain(request.name, within, call.by)))

    @for_admins
    async def UndrainNode(self, request: pb.UndrainNodeRequest, call: Call) -> pb.UndrainNodeResponse:
        return pb.UndrainNodeResponse(node=_node_to(await self._nodes.undrain(request.name, call.by)))


def _node_to(view: NodeView) -> pb.Node:
    return pb.Node(
        name=view.name,
        total=shape_to(view.node.capacity.shape),
        used=shape_to(view.used),
        gpu_ids=view.node.capacity.gpus,
        state=NODE_STATES[view.state],
        labels=view.node.labels,
        drain_deadline=time_to(view.drain.deadline if view.drain else None),
        gpus=map(_gpu_to, view.node.gpus, view.node.gpus.values()),
    )


def _gpu_to(gpu_id: str, gpu: Gpu) -> pb.Gpu:
    return pb.Gpu(
        gpu_id=gpu_id,
        model=gpu.model,
        memory=gpu.memory,
        free_memory=gpu.free_memory,
        outside_processes=(pb.GpuProcess(pid=one.pid, user=one.user) for one in gpu.outside),
    )
