"""The `service` commands."""

import dataclasses
import sys
from typing import Annotated, Any

import click

from batchctl import units
from batchctl.cli.arguments import parsing
from batchctl.cli.arguments.job_flags import Command, JobFlags, check_what_runs, flags_for
from batchctl.cli.arguments.parsing import Json
from batchctl.cli.arguments.signatures import Argument, Option
from batchctl.cli.command_client import CommandClient
from batchctl.cli.display.output import print_json, print_listing, report
from batchctl.cli.display.services import HEADER, print_service, service_row
from batchctl.cli.submitting import services
from batchctl.client.requests import service_specs, submission
from batchctl.spec.options import ServiceOptions
from batchctl.v1 import service_service_pb2 as pb

ServiceName = Annotated[str, Argument("NAME", help="The name that jobs give to --needs.")]
Timeout = Annotated[float | None, parsing.duration_option("--timeout", "Stop waiting after this long.")]


@dataclasses.dataclass(frozen=True)
class ServiceFlags:
    """The flags of `service create` and `service update`."""

    command: Command = None
    file: Annotated[
        str | None, Option("-f", "--file", metavar="FILE", help="A native or SkyPilot file. - is stdin.")
    ] = None
    given: Annotated[dict[str, Any], flags_for(ServiceOptions)] = dataclasses.field(default_factory=dict)

    def to_request(self, name: str, *, is_local: bool) -> pb.CreateServiceRequest:
        if self.file is None:
            return service_specs.prepare(name, self.command, self.given, is_local=is_local)
        from batchctl.cli.submitting import files  # Slow to load.

        flags = JobFlags(self.command, self.file, given=dict(submission.job_options_in(self.given)))
        return files.service_request(name, flags, self.given, is_local=is_local)


def create(
    name: ServiceName,
    flags: ServiceFlags,
    wait: Annotated[
        bool, Option("--wait", help="Wait until all replicas are ready, and exit with 100 if one fails.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Start a service, whose replicas are health-checked and restarted if they fail.

    Each replica must listen on $BATCH_HOST and $BATCH_PORT. Options such as --cpus and --env apply to each one.
    """
    check_what_runs(flags.command, flags.given, "-f FILE", is_required=flags.file is None)
    with CommandClient() as client:
        reply = services.create(client, flags.to_request(name, is_local=client.is_local), wait=wait)
    if as_json:
        print_json(reply)


def ls(as_json: Json = False) -> None:
    """List the services."""
    with CommandClient() as client:
        found = client.services()
    hint = "no services yet. Try: batchctl service create --help"
    print_listing(pb.ListServicesResponse(services=found), as_json, HEADER, map(service_row, found), if_empty=hint)


def status(name: ServiceName, as_json: Json = False) -> None:
    """Show a service, its replicas, and its last error with the end of that log."""
    with CommandClient() as client:
        service = client.service(name).get()
    if as_json:
        print_json(pb.GetServiceResponse(service=service))
    else:
        print_service(service)


def logs(
    name: ServiceName,
    replica: Annotated[
        int | None, parsing.count_option("--replica", "This replica. Default: the newest with any output.")
    ] = None,
    revision: Annotated[
        int | None, parsing.count_option("--revision", "A replica of this revision. Default: the current one.")
    ] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Follow the log until the replica ends.")] = False,
    tail: Annotated[int | None, parsing.count_option("--tail", "Only the last N lines.")] = None,
) -> None:
    """Print a replica's stdout and stderr."""
    with CommandClient() as client:
        for piece in client.service(name).logs(replica, revision=revision, follow=follow, tail=tail):
            sys.stdout.buffer.write(piece)
            sys.stdout.buffer.flush()


def update(name: ServiceName, flags: ServiceFlags, timeout: Timeout = None, as_json: Json = False) -> None:
    """Change a service, and replace its replicas one by one.

    Options that you leave out keep their values, but -f replaces everything. An old replica is stopped when a new one
    is ready, or earlier if both do not fit. If a new one fails, the old revision stays and this exits with 100.
    """
    check_what_runs(flags.command, flags.given, "-f FILE", is_required=False)
    if not (flags.command or flags.given or flags.file is not None):
        raise click.UsageError(f"say what to change. `batchctl service restart {name}` needs no change.")
    with CommandClient() as client:
        if flags.file is None:
            request = service_specs.prepare_update(name, flags.command, flags.given, is_local=client.is_local)
        else:
            whole = flags.to_request(name.partition("@")[0], is_local=client.is_local)
            fields = {field.name: value for field, value in whole.ListFields()}
            request = pb.UpdateServiceRequest(name=name, replace=True, **fields)
        services.update(client, request, timeout, as_json)


def scale(
    name: ServiceName,
    replicas: Annotated[int, Argument("N", parser=parsing.count, help="How many replicas.")],
    as_json: Json = False,
) -> None:
    """Change how many replicas a service has. A replica is stopped only when no task uses it."""
    with CommandClient() as client:
        service = client.service(name).scale(replicas)
    report(pb.ScaleServiceResponse(service=service), as_json, f"{name} is scaled to {units.count(replicas, 'replica')}")


def restart(name: ServiceName, timeout: Timeout = None, as_json: Json = False) -> None:
    """Replace a service's replicas one by one, as `update` does."""
    with CommandClient() as client:
        services.update(client, service_specs.prepare_update(name, None, {}, is_local=False), timeout, as_json)


def rm(name: ServiceName, as_json: Json = False) -> None:
    """Remove a service. The unfinished jobs that need it fail."""
    with CommandClient() as client:
        client.service(name).delete()
    report(pb.DeleteServiceResponse(), as_json, f"removed {name}")
