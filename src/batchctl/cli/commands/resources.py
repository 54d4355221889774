"""`resource`."""

from typing import Annotated

from batchctl.cli.arguments import parsing
from batchctl.cli.arguments.options import Json
from batchctl.cli.arguments.signatures import Argument
from batchctl.cli.command_client import CommandClient
from batchctl.cli.display.output import print_json, print_table, say
from batchctl.client import values
from batchctl.v1 import admin_service_pb2 as pb

ResourceName = Annotated[str, Argument("NAME", help="What --resource calls it.")]


def ls(as_json: Json = False) -> None:
    """List the named resources."""
    with CommandClient() as client:
        reply = client.call(lambda stubs: stubs.admin.ListResources, pb.ListResourcesRequest())
    if as_json:
        print_json(reply)
    elif reply.resources:
        print_table(
            [("NAME", "USED", "TOTAL"), *((one.name, str(one.used), str(one.total)) for one in reply.resources)]
        )
    else:
        say("no named resources yet. Try: batchctl resource set downloads 4")


def set_total(
    name: ResourceName, total: Annotated[int, Argument("N", parser=parsing.count, help="How much there is.")]
) -> None:
    """Make a named resource, or change its total."""
    with CommandClient() as client:
        client.call(lambda stubs: stubs.admin.SetResource, pb.SetResourceRequest(name=values.text(name), total=total))
    say(f"the total of {name} is now {total}")


def rm(name: ResourceName) -> None:
    """Delete a named resource that no unfinished job needs."""
    with CommandClient() as client:
        client.call(lambda stubs: stubs.admin.DeleteResource, pb.DeleteResourceRequest(name=values.text(name)))
    say(f"deleted {name}")
