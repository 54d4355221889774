"""Prepares what is sent to make or update a service. It needs no server."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from batchctl.client import values
from batchctl.client.errors import InvalidRequest
from batchctl.client.submitting import places, specs, submission
from batchctl.client.submitting.submission import Submission
from batchctl.errors import quoted
from batchctl.spec.options import JobOptions, ServiceOptions, Text
from batchctl.v1 import service_service_pb2 as pb

_PROBES = [field.name for field in pb.ServiceSpec.DESCRIPTOR.oneofs_by_name["probe"].fields]


def prepare(
    name: str, command: Sequence[Text] | None, options: Mapping[str, Any], *, is_local: bool
) -> pb.CreateServiceRequest:
    spec = pb.ServiceSpec()
    apply(spec, options)
    of_replicas: Any = for_replicas(options) | {"name": name}
    return request_for(spec, submission.prepare(command, of_replicas, is_local=is_local))


def request_for(service: pb.ServiceSpec, replica: Submission) -> pb.CreateServiceRequest:
    """`replica` is prepared as a job with the service's name."""
    job = replica.request
    if not job.spec.name:
        raise InvalidRequest("the service has no name, by which jobs would need it. Give it one.")
    if replica.lists:
        raise InvalidRequest("a service's replicas take no list of inputs. Give it to the job that needs the service.")
    request = pb.CreateServiceRequest(spec=service, request_id=job.request_id)
    request.spec.name = job.spec.name
    request.spec.replica.CopyFrom(job.spec)
    request.spec.replica.ClearField("name")
    request.spec.replica.ClearField("unreadable_stdin")  # That is for jobs that might mean to read the caller's.
    if job.HasField("inheritance"):
        request.inheritance.CopyFrom(job.inheritance)
    return request


def prepare_update(
    name: str, command: Sequence[Text] | None, options: Mapping[str, Any], *, is_local: bool
) -> pb.UpdateServiceRequest:
    """What is not given stays as it is, including the directory and the variables of whoever made the service."""
    request = pb.UpdateServiceRequest(name=name, request_id=submission.request_id_of(options.get("request_id")))
    apply(request.spec, options)
    replica, of_replicas = request.spec.replica, cast(JobOptions, for_replicas(options))
    specs.apply(replica, {"run" if isinstance(command, str) else "command": command, **of_replicas})
    if replica.workdir or options.get("upload") is not None:
        places.set_paths(replica, of_replicas, is_local=is_local, is_listed_later=False)
    return request


def apply(spec: pb.ServiceSpec, options: Mapping[str, Any]) -> None:
    """Sets the options that are the service's own."""
    submission.check_names(options, ServiceOptions.__annotations__)
    if len(both := [name for name in _PROBES if options.get(name) not in (None, False)]) > 1:
        raise InvalidRequest(f"a service has one probe. Give `{both[0]}` or `{both[1]}`, not both.", mentions=both[:2])
    for name, value in options.items():
        if name not in JobOptions.__annotations__ and value is not None and (value is not False or not both):
            with values.field(name):
                part = pb.ServiceSpec(**{name: specs.value_to(name, value)})
            spec.ClearField(name)  # type: ignore[arg-type]
            spec.MergeFrom(part)


def for_replicas(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in JobOptions.__annotations__}


def split_off(
    members: Mapping[str, Mapping[str, Any]], *, is_local: bool
) -> tuple[Mapping[str, Mapping[str, Any]], list[pb.ServiceSpec]]:
    """Returns the jobs of a pipeline, and its services, which are the members whose `kind` says so."""
    if not isinstance(members, Mapping):
        return members, []
    jobs, services = {}, []
    for name, given in members.items():
        with values.field(f"jobs[{quoted(name)}]"):
            options = dict(given)
            if (kind := options.pop("kind", "job")) == "job":
                jobs[name] = options
            elif kind == "service":
                services.append(prepare(name, options.pop("command", None), options, is_local=is_local).spec)
            else:
                raise InvalidRequest(f"{quoted(kind)} is neither 'job' nor 'service'.", field="kind")
    return jobs, services
