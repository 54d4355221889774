"""Prints services, their replicas and their failures."""

from collections.abc import Iterator

from batchctl import units
from batchctl.cli.display import formatting
from batchctl.cli.display.output import cut, print_table, printable, seconds_of, short_time
from batchctl.v1 import service_service_pb2 as pb

HEADER = ("NAME", "USER", "STATE", "READY", "RESTARTS", "ADDRESS", "NOTE")
_LONGEST_COMMAND = 200


def print_service(service: pb.Service) -> None:
    spec = service.spec
    heading = f"service {service.name} is {formatting.enum_name(service)}"
    if not service.HasField("spec"):
        print(printable(f"{heading}, and belongs to {service.user}"))
        return
    print(f"{heading}, {'updating to' if service.updating else 'at'} revision {service.revision}")
    facts = [
        ("replicas", f"{_readiness(service)} ready, each with {formatting.shape(spec.replica.resources)}"),
        ("command", cut(spec.replica.run or " ".join(spec.replica.command) or spec.replica.image, _LONGEST_COMMAND)),
        ("probe", _probe_of(spec)),
        ("idle timeout", units.duration(seconds_of(spec.idle_timeout)) if spec.HasField("idle_timeout") else ""),
        ("pipeline", str(service.pipeline_id or "")),
        ("restarts", str(service.restarts or "")),
        ("note", _note_on(service)),
    ]
    print_table([(f"  {name}", value) for name, value in facts if value], fit=False)
    if service.replicas:
        header = ("REPLICA", "REVISION", "NODE", "PID", "GPUS", "ADDRESS", "TASKS", "STATE")
        print()
        print_table([header, *map(_replica_row, service.replicas)])
    for title, failed in (("the last error", service.last_failure), ("the last update failed", service.failed_update)):
        if failed.revision:
            print(f"\n{title}, at {short_time(failed.end_time)}:")
            print(*map(printable, [_cause_of(failed), *failure_log(service, failed)]), sep="\n")


def failure_log(service: pb.Service, failed: pb.ReplicaFailure) -> Iterator[str]:
    """The last lines of a failed replica's log, and the command that prints all of it."""
    yield from (f"  | {line}" for line in failed.last_lines)
    if failed.last_lines:
        which = f"--revision {failed.revision} --replica {failed.number}"
        yield f"`batchctl service logs {service.name} {which}` prints the whole log."


def _cause_of(failed: pb.ReplicaFailure) -> str:
    which = f"replica {failed.number}" if failed.HasField("number") else "a replica"
    return f"{which} of revision {failed.revision}: {failed.failure.message}"


def _readiness(service: pb.Service) -> str:
    return f"{sum(replica.ready for replica in service.replicas)} of {service.spec.replicas}"


def _note_on(service: pb.Service) -> str:
    subject = f"revision {service.revision}" if service.updating else "it"
    return f"{subject} {service.wait_reason.message}" if service.wait_reason.message else ""


def _probe_of(spec: pb.ServiceSpec) -> str:
    if spec.ready_http:
        return f"{'POST' if spec.ready_body else 'GET'} {spec.ready_http}"
    return spec.ready_exec or ("TCP" if spec.ready_tcp else "none, so a replica is ready once it has run for a moment")


def service_row(service: pb.Service) -> tuple[str, ...]:
    if not service.HasField("spec"):
        return service.name, service.user, formatting.enum_name(service), "-", "-", "-", "-"
    address = next((replica.address for replica in service.replicas if replica.ready), "-")
    cells = _readiness(service), str(service.restarts), address, _note_on(service) or "-"
    return service.name, service.user, formatting.enum_name(service), *cells


def _replica_row(replica: pb.Replica) -> tuple[str, ...]:
    state = "ready" if replica.ready else "not ready"
    if replica.retiring:
        state = "retiring"
    elif replica.probe_error:
        state += f": {replica.probe_error}"
    place = replica.node, str(replica.pid or "-"), ",".join(replica.gpu_ids) or "-", replica.address or "-"
    return str(replica.number), str(replica.revision), *place, str(replica.tasks), state
