"""Creates and updates services, and reports how their replicas start."""

import sys
import time
from collections.abc import Generator
from contextlib import closing, suppress

from batchctl import units
from batchctl.cli import exit_codes
from batchctl.cli.command_client import CommandClient
from batchctl.cli.display.output import report, say
from batchctl.cli.display.services import failure_log
from batchctl.cli.transfers import showing_uploads
from batchctl.client import services, values
from batchctl.client.errors import NotReady
from batchctl.client.wire.transports import iterate_blocking, run_blocking
from batchctl.spec.options import Duration
from batchctl.v1 import job_pb2
from batchctl.v1 import service_service_pb2 as pb

_WATCH_AFTER_CREATE = 2.0  # Long enough to catch a mistyped program or a missing module.
_QUIET_FOR = 2.0
_NOT_QUEUED = (job_pb2.WAIT_KIND_UNSPECIFIED, job_pb2.WAIT_KIND_SERVICE)


def create(client: CommandClient, request: pb.CreateServiceRequest, *, wait: bool = False) -> pb.CreateServiceResponse:
    """Watches the new service for a moment, or with `wait` until all replicas are ready or one has failed."""
    with showing_uploads(client):
        reply = run_blocking(services.create(client.connection, request))
    service = reply.service
    name, size = service.name, service.spec.replicas
    say(f"made the service {name} of {units.count(size, 'replica')}. Jobs use it with --needs {name}.")

    def is_settled(now: pb.Service) -> bool:
        is_ready = sum(one.ready for one in now.replicas) >= size
        is_queued = now.wait_reason.kind not in _NOT_QUEUED
        return is_ready or now.HasField("last_failure") or (is_queued and not wait)

    states = _watch(client, name, None if wait else _WATCH_AFTER_CREATE, shows_progress=wait)
    with suppress(NotReady), closing(states):
        while not is_settled(service := next(states)):
            pass
    if service.HasField("last_failure"):
        say(f"warning: a replica has failed, and is restarted with back-off: {service.last_failure.failure.message}")
        _say_log(service, service.last_failure)
        if wait:
            sys.exit(exit_codes.FAILED)
    else:
        _say_state(service)
    return pb.CreateServiceResponse(service=service, warnings=reply.warnings)


def update(client: CommandClient, request: pb.UpdateServiceRequest, timeout: Duration | None, as_json: bool) -> None:
    with showing_uploads(client):
        reply = run_blocking(services.begin_update(client.connection, request))
    revision = reply.revision
    service = pb.Service()
    has_warned = False
    try:
        with closing(_watch(client, request.name, timeout, shows_progress=True)) as states:
            while not services.is_updated(service := next(states), revision):
                if service.stops_old_first and not has_warned:
                    has_warned = True
                    say("a new replica does not fit beside the old ones, so an old one stops first")
    except NotReady as error:
        say(f"error: {error}")
        if service.failed_update.revision == revision:
            _say_log(service, service.failed_update)
        sys.exit(exit_codes.NOT_FINISHED if service.revision == revision else exit_codes.FAILED)
    except KeyboardInterrupt:
        say(f"the update goes on. `batchctl service status {request.name}` shows it.")
        sys.exit(exit_codes.INTERRUPTED)
    reply.service.CopyFrom(service)
    report(reply, as_json, f"{service.name} is at revision {revision}")
    _say_state(service)


def _watch(
    client: CommandClient, name: str, timeout: Duration | None, *, shows_progress: bool
) -> Generator[pb.Service, None, None]:
    """Yields the service again and again. With `shows_progress` it says what that waits for, after a while."""
    said = ""
    quiet_until = time.monotonic() + _QUIET_FOR
    with closing(iterate_blocking(services.watch(client.connection, name, values.deadline(timeout)))) as states:
        for service in states:
            yield service
            if shows_progress and service.wait_reason.message not in (said, "") and time.monotonic() > quiet_until:
                said = service.wait_reason.message
                quiet_until = time.monotonic() + _QUIET_FOR
                say(services.describe(service))


def _say_state(service: pb.Service) -> None:
    addresses = [replica.address for replica in service.replicas if replica.ready]
    say(f"it is ready at {', '.join(addresses)}" if addresses else services.describe(service))


def _say_log(service: pb.Service, failed: pb.ReplicaFailure) -> None:
    for line in failure_log(service, failed):
        say(line)
