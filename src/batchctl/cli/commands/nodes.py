"""The commands `nodes`, `drain` and `undrain`, and the `resource` commands."""

from typing import Annotated

from batchctl import units
from batchctl.cli.arguments import parsing
from batchctl.cli.arguments.parsing import Json, duration_option
from batchctl.cli.arguments.signatures import Argument
from batchctl.cli.command_client import CommandClient
from batchctl.cli.display import formatting
from batchctl.cli.display.output import print_json, print_listing, print_table, report, say
from batchctl.client import values
from batchctl.v1 import admin_service_pb2 as pb
from batchctl.v1.node_service_pb2 import DrainNodeRequest, Gpu, ListNodesRequest, Node, UndrainNodeRequest

NodeName = Annotated[str, Argument("NODE", help="A name from `batchctl nodes`.")]
ResourceName = Annotated[str, Argument("NAME", help="The name that jobs give to --resource.")]


def nodes(as_json: Json = False) -> None:
    """List the nodes, and how much of each is in use."""
    with CommandClient() as client:
        reply = client.call(lambda stubs: stubs.nodes.ListNodes, ListNodesRequest())
    if as_json:
        print_json(reply)
    else:
        heads = ("NODE", "STATE", "CPUS USED", "MEMORY USED", "GPUS USED", "GPU IDS", "LABELS")
        print_table([heads, *map(_row, reply.nodes)], fit=False)
        if gpus := [_gpu_row(node, gpu) for node in reply.nodes for gpu in node.gpus]:
            print()
            print_table([("NODE", "GPU", "MODEL", "MEMORY FREE", "USED OUTSIDE THE QUEUE BY"), *gpus], fit=False)
    if reply.trouble:
        say(f"warning: {reply.trouble}")


def drain(
    node: NodeName,
    deadline: Annotated[
        float | None, duration_option("--deadline", "Stop and requeue its tasks after this long. Default: never.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Stop scheduling tasks on a node."""
    request = DrainNodeRequest(name=values.text(node), deadline=values.duration(deadline))
    with CommandClient() as client:
        reply = client.call(lambda stubs: stubs.nodes.DrainNode, request)
    fate = "may finish" if deadline is None else f"are requeued after {units.duration(deadline)}"
    report(reply, as_json, f"draining {node}: its running tasks {fate}")


def undrain(node: NodeName, as_json: Json = False) -> None:
    """Schedule tasks on a drained node again."""
    with CommandClient() as client:
        reply = client.call(lambda stubs: stubs.nodes.UndrainNode, UndrainNodeRequest(name=values.text(node)))
    report(reply, as_json, f"{node} takes work again")


def _row(node: Node) -> tuple[str, ...]:
    used, total = node.used, node.total
    return (
        node.name,
        formatting.enum_name(node),
        f"{used.cpus:g} of {total.cpus:g}",
        f"{units.size(used.memory) if used.memory else 0} of {units.size(total.memory)}",
        f"{used.gpus:g} of {total.gpus:g}" if total.gpus else "-",
        ",".join(node.gpu_ids) or "-",
        ",".join(f"{key}={value}" for key, value in sorted(node.labels.items()) if key != "ray.io/node-id") or "-",
    )


def _gpu_row(node: Node, gpu: Gpu) -> tuple[str, ...]:
    free = f"{units.size(gpu.free_memory)} of {units.size(gpu.memory)}" if gpu.memory else "-"
    outside = (f"pid {one.pid} of {one.user}" if one.user else f"pid {one.pid}" for one in gpu.outside_processes)
    return node.name, gpu.gpu_id, gpu.model, free, ", ".join(outside) or "-"


def ls(as_json: Json = False) -> None:
    """List the named resources."""
    with CommandClient() as client:
        reply = client.call(lambda stubs: stubs.admin.ListResources, pb.ListResourcesRequest())
    rows = [(one.name, str(one.used), str(one.total)) for one in reply.resources]
    hint = "no named resources yet. Try: batchctl resource set downloads 4"
    print_listing(reply, as_json, ("NAME", "USED", "TOTAL"), rows, if_empty=hint)


def set_total(
    name: ResourceName,
    total: Annotated[int, Argument("N", parser=parsing.count, help="The total amount.")],
    as_json: Json = False,
) -> None:
    """Create a named resource, or change its total."""
    with CommandClient() as client:
        reply = client.call(
            lambda stubs: stubs.admin.SetResource, pb.SetResourceRequest(name=values.text(name), total=total)
        )
    report(reply, as_json, f"the total of {name} is now {total}")


def rm(name: ResourceName, as_json: Json = False) -> None:
    """Delete a named resource that no unfinished job needs."""
    with CommandClient() as client:
        reply = client.call(lambda stubs: stubs.admin.DeleteResource, pb.DeleteResourceRequest(name=values.text(name)))
    report(reply, as_json, f"deleted {name}")
