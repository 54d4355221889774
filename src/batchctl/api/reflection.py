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
    """gRPC's reflection service, over a copy of the descriptors in which each field has its JSON name.

    Python's stubs leave those names out. grpcurl would then print `job_id`, where `--json` has `jobId`.
    """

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
        async for reply in self._servicer.ServerReflectionInfo(
            self._with_descriptors_loaded(requests, call), call.context
        ):
            yield reply

    async def _with_descriptors_loaded(
        self, requests: AsyncIterator[ServerReflectionRequest], call: Call
    ) -> AsyncIterator[ServerReflectionRequest]:
        async for request in requests:
            call.count_memory(request.ByteSize())  # The reply repeats the request, and the caller may never read it.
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
                _add_json_names(message, file.message_types_by_name[message.name])
            self._pool.Add(copy)
            self._copied.add(file.name)


def _add_json_names(copy: descriptor_pb2.DescriptorProto, original: Descriptor) -> None:
    for field in copy.field:
        field.json_name = original.fields_by_name[field.name].json_name
    for nested in copy.nested_type:
        _add_json_names(nested, original.nested_types_by_name[nested.name])
