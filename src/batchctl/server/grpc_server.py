"""The gRPC server: its options, its port and its list of services."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import grpc
from google.protobuf.descriptor import ServiceDescriptor

from batchctl.api import health, reflection
from batchctl.api.auth import Authenticator
from batchctl.api.middleware import Middleware
from batchctl.api.services import (
    admin_service,
    artifact_service,
    blob_service,
    exec_group_service,
    exec_service,
    executor_service,
    job_service,
    limit_service,
    node_service,
    notifier_service,
    pipeline_service,
    pool_service,
    result_service,
    schedule_service,
    service_service,
    token_service,
    usage_service,
)
from batchctl.app.app import App
from batchctl.app.config.settings import Settings
from batchctl.app.config.values import Address
from batchctl.compat.cloudbatch.loading import CloudBatch
from batchctl.compat.skypilot import service as skypilot_service
from batchctl.server.ports import port_taken

_OPTIONS = [
    ("grpc.so_reuseport", 0),
    # Keepalive is set together with the client's: a ping that the other end finds too frequent is fatal.
    ("grpc.keepalive_time_ms", 300_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.http2.max_ping_strikes", 0),
    # Past its default of 1,000 calls that wait for the event loop, gRPC starts to cancel them.
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
    # With its probing, gRPC buffers megabytes of each message that nobody has asked for yet. Without, 64 KiB.
    ("grpc.http2.bdp_probe", 0),
]
# Older versions of gRPC may inflate a compressed message whole before they check its size: 16 MiB can become 16 GiB.
if tuple(map(int, grpc.__version__.split(".")[:2])) < (1, 86):
    _OPTIONS.append(("grpc.compression_enabled_algorithms_bitset", 1 << grpc.Compression.NoCompression))
_MIN_GRPC_MESSAGE_LIMIT = 16 * 1024 * 1024


def create(settings: Settings) -> grpc.aio.Server:
    # gRPC's own error for a large request names no setting. So its limit is well above the one in `RequestReader`.
    message_limit = max(2 * settings.max_request_size, _MIN_GRPC_MESSAGE_LIMIT)
    return grpc.aio.server(options=[*_OPTIONS, ("grpc.max_receive_message_length", message_limit)])


def add_port(server: grpc.aio.Server, wanted: Address, credentials: grpc.ServerCredentials | None) -> Address:
    """Returns the address that the server got, which differs if the wanted port is 0."""
    try:
        if credentials:
            return wanted._replace(port=server.add_secure_port(str(wanted), credentials))
        return wanted._replace(port=server.add_insecure_port(str(wanted)))
    except RuntimeError:
        raise port_taken(wanted, "listen") from None


@contextmanager
def services_added(
    server: grpc.aio.Server,
    app: App,
    middleware: Middleware,
    authenticator: Authenticator,
    address: Address,
    web_url: str,
) -> Iterator[None]:
    """Adds every service to the server. Cloud Batch's operations run until the block ends."""
    services = _services(app, address, web_url)
    names = [service.full_name for service in services]
    cloud_batch = CloudBatch(app, middleware, authenticator)
    health_servicer = health.Health(app, [*names, *cloud_batch.service_names])
    reflection_servicer = reflection.Reflection([*names, health.DESCRIPTOR.full_name], cloud_batch)

    handlers = [middleware.handler_for(service, servicer) for service, servicer in services.items()]
    handlers.append(middleware.handler_for(health.DESCRIPTOR, health_servicer, health.METHODS))
    handlers.append(middleware.handler_for(reflection.DESCRIPTOR, reflection_servicer))
    server.add_generic_rpc_handlers([*handlers, cloud_batch])
    with closing(cloud_batch):
        yield


def _services(app: App, address: Address, web_url: str) -> dict[ServiceDescriptor, object]:
    """Each service with its servicer. gRPC searches them in this order on every call, so the busiest come first."""
    return {
        skypilot_service.DESCRIPTOR: skypilot_service.JobsService(app),
        job_service.DESCRIPTOR: job_service.JobService(app),
        exec_service.DESCRIPTOR: exec_service.ExecService(app),
        exec_group_service.DESCRIPTOR: exec_group_service.ExecGroupService(app),
        artifact_service.DESCRIPTOR: artifact_service.ArtifactService(app),
        blob_service.DESCRIPTOR: blob_service.BlobService(app),
        pipeline_service.DESCRIPTOR: pipeline_service.PipelineService(app),
        pool_service.DESCRIPTOR: pool_service.PoolService(app),
        schedule_service.DESCRIPTOR: schedule_service.ScheduleService(app),
        service_service.DESCRIPTOR: service_service.ServiceService(app),
        node_service.DESCRIPTOR: node_service.NodeService(app),
        usage_service.DESCRIPTOR: usage_service.UsageService(app),
        result_service.DESCRIPTOR: result_service.ResultService(app),
        executor_service.DESCRIPTOR: executor_service.ExecutorService(app),
        limit_service.DESCRIPTOR: limit_service.LimitService(app),
        notifier_service.DESCRIPTOR: notifier_service.NotifierService(app),
        token_service.DESCRIPTOR: token_service.TokenService(app),
        admin_service.DESCRIPTOR: admin_service.AdminService(app, address, web_url),
    }
