"""Describes the services to grpcurl and other clients that have no stubs."""

from collections.abc import Iterable

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf.descriptor import Descriptor, FileDescriptor
from google.rpc import error_details_pb2
from grpc_reflection.v1alpha import reflection


def enable(server: grpc.aio.Server, service_names: Iterable[str]) -> None:
    """Python's stubs leave out the fields' JSON names. Without them grpcurl prints `job_id`, where proto3
    JSON, and so `--json`, has `jobId`. So the descriptors are served from a copy that has them."""
    names = [*service_names, reflection.SERVICE_NAME]
    files: dict[str, descriptor_pb2.FileDescriptorProto] = {}
    for name in names:
        _collect(descriptor_pool.Default().FindServiceByName(name).file, files)
    _collect(error_details_pb2.DESCRIPTOR, files)  # for the details of a status
    pool = descriptor_pool.DescriptorPool()
    for file in files.values():
        pool.Add(file)
    reflection.enable_server_reflection(names, server, pool)


def _collect(file: FileDescriptor, files: dict[str, descriptor_pb2.FileDescriptorProto]) -> None:
    if file.name not in files:
        for dependency in file.dependencies:
            _collect(dependency, files)
        copy = files[file.name] = descriptor_pb2.FileDescriptorProto.FromString(file.serialized_pb)
        for message in copy.message_type:
            _name_fields(message, file.message_types_by_name[message.name])


def _name_fields(copy: descriptor_pb2.DescriptorProto, original: Descriptor) -> None:
    for field in copy.field:
        field.json_name = original.fields_by_name[field.name].json_name
    for nested in copy.nested_type:
        _name_fields(nested, original.nested_types_by_name[nested.name])
