"""Builds the requests that create or update a service. It needs no server."""

from collections.abc import Mapping, Sequence
from typing import Any

from batchctl.client.errors import InvalidRequest
from batchctl.client.requests import paths, specs, submission
from batchctl.client.requests.submission import PreparedJob
from batchctl.spec.options import ServiceOptions, Text
from batchctl.v1 import service_service_pb2 as pb

_PROBES = [field.name for field in pb.ServiceSpec.DESCRIPTOR.oneofs_by_name["probe"].fields]


def prepare(
    name: str, command: Sequence[Text] | None, options: Mapping[str, Any], *, is_local: bool
) -> pb.CreateServiceRequest:
    spec = pb.ServiceSpec()
    apply(spec, options)
    replica_options = submission.job_options_in({**options, "name": name})
    return request_for(spec, submission.prepare(command, replica_options, is_local=is_local))


def request_for(service: pb.ServiceSpec, replica: PreparedJob) -> pb.CreateServiceRequest:
    """Joins the service's own options and its `replica`, which is prepared as a job with the service's name."""
    if not replica.spec.name:
        raise InvalidRequest("the service has no name. Give it one, so that jobs can ask for it.")
    if replica.lists:
        raise InvalidRequest("a service's replicas take no list of inputs. Give it to the job that needs the service.")
    request = pb.CreateServiceRequest(
        spec=service, request_id=replica.request.request_id, inheritance=replica.inheritance
    )
    request.spec.name = replica.spec.name
    request.spec.replica.CopyFrom(replica.spec)
    request.spec.replica.ClearField("name")
    request.spec.replica.ClearField("unreadable_stdin")  # That is for jobs that might mean to read the caller's.
    return request


def prepare_update(
    name: str, command: Sequence[Text] | None, options: Mapping[str, Any], *, is_local: bool
) -> pb.UpdateServiceRequest:
    """What is not given stays as it is, including the directory and the variables of whoever made the service."""
    request = pb.UpdateServiceRequest(name=name, request_id=submission.request_id_or_new(options.get("request_id")))
    apply(request.spec, options)
    replica = request.spec.replica
    replica_options = submission.job_options_in(options)
    specs.apply(replica, {"command": command, **replica_options})
    if replica.workdir or options.get("upload") is not None:
        paths.set_paths(replica, replica_options, is_local=is_local, is_listed_later=False)
    return request


def apply(spec: pb.ServiceSpec, options: Mapping[str, Any]) -> None:
    """Sets the options that are the service's own."""
    submission.check_names(options, ServiceOptions.__annotations__)
    probes = [name for name in _PROBES if options.get(name) not in (None, False)]
    if len(probes) > 1:
        problem = f"a service has one probe. Give `{probes[0]}` or `{probes[1]}`, not both."
        raise InvalidRequest(problem, mentions=probes[:2])
    # Beside another probe, ready_tcp=False would replace that one.
    specs.apply(spec, {name: value for name, value in options.items() if not (probes and value is False)})
