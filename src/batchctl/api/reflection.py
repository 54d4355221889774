"""Describes the services to grpcurl and other clients that have no stubs."""

from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any, Protocol

from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf.descriptor import Descriptor, FileDescriptor, ServiceDescriptor
from google.rpc import error_details_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest

from batchctl.api.auth import Call, for_anybody

DESCRIPTOR: Any = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]


class LazyServices(Protocol):
    """Services whose descriptors are loaded only when somebody asks for them."""

    @property
    def service_names(self) -> Sequence[str]: ...

    async def descriptors_for(self, symbol: str) -> Iterable[ServiceDescriptor]: ...


class Reflection:
    """Python's stubs leave out the fields' JSON names. Without them grpcurl prints `job_id`, where proto3
    JSON, and so `--json`, has `jobId`. So the descriptors are served from a copy that has them."""

    def __init__(self, service_names: Iterable[str], lazy: LazyServices) -> None:
        names = [*service_names, reflection.SERVICE_NAME]
        self._lazy = lazy
        self._pool = descriptor_pool.DescriptorPool()
        self._copied: set[str] = set()
        self._servicer: Any = reflection.aio.ReflectionServicer([*names, *lazy.service_names], self._pool)
        self._files = [descriptor_pool.Default().FindServiceByName(name).file for name in names]
        self._files.append(error_details_pb2.DESCRIPTOR)  # for the details of a status

    @for_anybody
    async def ServerReflectionInfo(
        self, requests: AsyncIterator[ServerReflectionRequest], call: Call
    ) -> AsyncIterator[Any]:
        for file in self._files:  # Not at the start, as most servers are never asked.
            self._copy(file)
        async for reply in self._servicer.ServerReflectionInfo(self._prepared(requests, call), call.context):
            yield reply

    async def _prepared(
        self, requests: AsyncIterator[ServerReflectionRequest], call: Call
    ) -> AsyncIterator[ServerReflectionRequest]:
        async for request in requests:
            call.hold(request.ByteSize())  # The reply repeats it, and the caller may not take that.
            symbol = request.file_containing_symbol or request.file_by_filename.replace("/", ".")
            for service in await self._lazy.descriptors_for(symbol):
                self._copy(service.file)
            yield request

    def _copy(self, file: FileDescriptor) -> None:
        if file.name not in self._copied:
            for dependency in file.dependencies:
                self._copy(dependency)
            copy = descriptor_pb2.FileDescriptorProto.FromString(file.serialized_pb)
            for message in copy.message_type:
                _name_fields(message, file.message_types_by_name[message.name])
            self._pool.Add(copy)
            self._copied.add(file.name)


def _name_fields(copy: descriptor_pb2.DescriptorProto, original: Descriptor) -> None:
    for field in copy.field:
        field.json_name = original.fields_by_name[field.name].json_name
    for nested in copy.nested_type:
        _name_fields(nested, original.nested_types_by_name[nested.name])
