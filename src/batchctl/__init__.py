"""A self-hosted control plane for batch jobs. `Client` and `AsyncClient` are its Python SDK."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = [
    "AsyncClient",
    "AsyncJobHandle",
    "AsyncPipelineHandle",
    "AsyncPoolHandle",
    "AsyncProcess",
    "AsyncScheduleHandle",
    "AsyncServiceHandle",
    "BatchctlError",
    "CallFailed",
    "Client",
    "Denied",
    "Executor",
    "InvalidRequest",
    "JobFailed",
    "JobHandle",
    "LimitReached",
    "NotFinished",
    "NotFound",
    "NotReady",
    "NothingToDo",
    "PipelineHandle",
    "PoolHandle",
    "Process",
    "ScheduleHandle",
    "ServiceHandle",
    "Tls",
    "Unavailable",
]

if TYPE_CHECKING:
    from batchctl.client.asynchronous import AsyncClient
    from batchctl.client.blocking import (
        Client,
        JobHandle,
        PipelineHandle,
        PoolHandle,
        Process,
        ScheduleHandle,
        ServiceHandle,
    )
    from batchctl.client.errors import (
        BatchctlError,
        CallFailed,
        Denied,
        InvalidRequest,
        JobFailed,
        LimitReached,
        NotFinished,
        NotFound,
        NothingToDo,
        NotReady,
        Unavailable,
    )
    from batchctl.client.executor import Executor
    from batchctl.client.jobs import AsyncJobHandle
    from batchctl.client.pipelines import AsyncPipelineHandle
    from batchctl.client.pools import AsyncPoolHandle
    from batchctl.client.processes import AsyncProcess
    from batchctl.client.schedules import AsyncScheduleHandle
    from batchctl.client.services import AsyncServiceHandle
    from batchctl.client.wire.endpoint import Tls
else:

    def __getattr__(name):
        # Loaded on first use: the runner imports this package too, and must not load gRPC.
        for module in ("errors", "wire.endpoint", "asynchronous", "blocking", "executor") if name in __all__ else ():
            if found := getattr(importlib.import_module(f"batchctl.client.{module}"), name, None):
                return found
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return [*globals(), *__all__]
