"""Adds Cloud Batch's services to a server. Google's optional package is slow to import, so the first call does."""

import asyncio
from collections.abc import Iterable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

import grpc
from google.protobuf.descriptor import ServiceDescriptor

from batchctl.api import statuses
from batchctl.api.auth import Authenticator
from batchctl.api.middleware import Middleware
from batchctl.api.statuses import Context, NotInstalled
from batchctl.app.app import App
from batchctl.app.cancellation import uninterrupted
from batchctl.compat.cloudbatch.jobs import CloudJobs
from batchctl.compat.cloudbatch.operations import Operations
from batchctl.core.model.principal import Role
from batchctl.errors import WrongState

_SERVICE_NAMES = ("google.cloud.batch.v1.BatchService", "google.longrunning.Operations")
_PATHS = tuple(f"/{name}/" for name in _SERVICE_NAMES)
_PACKAGES = ("google.cloud.batch", "google.longrunning")  # with no version, which the names of files spell differently
_NOT_INSTALLED = (
    "this server lacks the extra cloudbatch. Run `pip install '.[cloudbatch]'` in batchctl's source, "
    "with the server's Python, and restart it."
)


class CloudBatch(grpc.GenericRpcHandler):
    def __init__(self, app: App, middleware: Middleware, authenticator: Authenticator) -> None:
        """Resumes the operations that the last server left unfinished."""
        self.service_names = _SERVICE_NAMES if _is_installed() else ()
        self._app = app
        self._middleware = middleware
        self._authenticator = authenticator
        self._jobs = CloudJobs(app)
        self._operations = Operations(app, self._jobs)
        self._loading: asyncio.Task[Mapping[ServiceDescriptor, object]] | None = None
        self._handlers: dict[str, Any] = {}

    def close(self) -> None:
        self._operations.close()

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any] | None":
        if not (path := handler_call_details.method).startswith(_PATHS):
            return None
        handle: Any = partial(self._handle, path)
        return grpc.stream_unary_rpc_method_handler(handle)

    async def descriptors_for(self, symbol: str) -> Iterable[ServiceDescriptor]:
        """What reflection needs in order to describe the symbol."""
        if not symbol.startswith(_PACKAGES):
            return ()
        if not self.service_names:
            # grpcurl would take UNIMPLEMENTED for a server without reflection, and hide the message.
            raise WrongState(_NOT_INSTALLED)
        return await self._servicers()

    async def _handle(self, path: str, requests: object, context: Context) -> Any:
        if path not in self._handlers:
            try:
                self._authenticator.admit(context, Role.READ_ONLY)
                self._add_handlers(await self._servicers())
            except Exception as error:
                await statuses.abort(context, error)
        if path not in self._handlers:
            await context.abort(grpc.StatusCode.UNIMPLEMENTED, "this service has no such method.")
        return await self._handlers[path](requests, context)

    def _add_handlers(self, servicers: Mapping[ServiceDescriptor, object]) -> None:
        for service, servicer in servicers.items():
            for method in service.methods:
                # The native services have methods of the same names, so the metrics name the service too.
                handler = self._middleware.method_handler(method, servicer, f"{service.name}.{method.name}")
                self._handlers.setdefault(f"/{service.full_name}/{method.name}", handler)

    async def _servicers(self) -> Mapping[ServiceDescriptor, object]:
        if not self.service_names:
            raise NotInstalled(_NOT_INSTALLED)
        if self._loading is None:
            self._loading = asyncio.create_task(asyncio.to_thread(self._load))
        return await uninterrupted(self._loading)

    def _load(self) -> Mapping[ServiceDescriptor, object]:
        from batchctl.compat.cloudbatch import messages, service

        return {
            messages.BATCH_SERVICE: service.BatchService(self._app, self._jobs, self._operations),
            messages.OPERATIONS: service.OperationsService(self._operations),
        }


def _is_installed() -> bool:
    try:
        return find_spec("google.cloud.batch_v1") is not None
    except ImportError:  # of a parent package
        return False
