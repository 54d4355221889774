"""Turns the status of a failed call into one of the SDK's exceptions."""

from collections.abc import Mapping
from typing import Any

import grpc

from batchctl.client.errors import (
    BatchctlError,
    DeadlineExceeded,
    Denied,
    InvalidRequest,
    LimitReached,
    NotFound,
    NothingToDo,
    Retriable,
    Unreachable,
)
from batchctl.client.wire.endpoint import Endpoint
from batchctl.errors import ERROR_DOMAIN

_ERRORS: dict[grpc.StatusCode, type[BatchctlError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidRequest,
    grpc.StatusCode.ALREADY_EXISTS: InvalidRequest,
    grpc.StatusCode.FAILED_PRECONDITION: InvalidRequest,
    grpc.StatusCode.RESOURCE_EXHAUSTED: LimitReached,
    grpc.StatusCode.NOT_FOUND: NotFound,
    grpc.StatusCode.OUT_OF_RANGE: NotFound,
    grpc.StatusCode.UNAUTHENTICATED: Denied,
    grpc.StatusCode.PERMISSION_DENIED: Denied,
}


def error_from(error: grpc.RpcError, server: Endpoint) -> BatchctlError:
    code, details = error.code(), error.details() or ""
    if code is grpc.StatusCode.UNIMPLEMENTED:
        return BatchctlError(f"{server} is older than this client, or is not batchctl. Upgrade it, and restart it.")
    if code is grpc.StatusCode.DEADLINE_EXCEEDED:
        return DeadlineExceeded(
            f"{server} did not answer in time. If the call changes a job, check whether it took effect."
        )
    data = _error_data(error)
    if data is None and code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        return Unreachable(f"cannot reach {server}. {_advice(server, details)}")
    data = data or {}
    field = data.get("field", "")
    problem = details.removeprefix(f"{field}: ")
    if code is grpc.StatusCode.ALREADY_EXISTS and field == "unless_running":
        return NothingToDo(problem)
    kind = Retriable if code is grpc.StatusCode.UNAVAILABLE else _ERRORS.get(code, BatchctlError)
    mentions = data["mentions"].split(",") if data.get("mentions") else []
    return kind(problem, field=field, mentions=mentions, setting=data.get("setting", ""))


def _error_data(error: grpc.RpcError) -> Mapping[str, str] | None:
    """The data that a server sends with each of its errors. None if the status comes from gRPC or from a proxy."""
    trailers: Any = error.trailing_metadata() or ()  # Pairs, in both the blocking API and the asyncio one.
    if (packed := next((value for key, value in trailers if key == "grpc-status-details-bin"), None)) is None:
        return None
    from google.rpc import error_details_pb2, status_pb2  # Slow to load.

    info = error_details_pb2.ErrorInfo()
    for detail in status_pb2.Status.FromString(packed).details:
        if detail.Unpack(info) and info.domain == ERROR_DOMAIN:
            return dict(info.metadata)
    return None


def _advice(server: Endpoint, details: str) -> str:
    """gRPC has no code for the ways in which a connection fails, only its own text."""
    if server.is_local or "refused" in details:
        return "Check that it runs."
    if not server.credentials:
        return "Check that it runs. If it uses TLS, set BATCHCTL_TLS_CA to its authority's certificate."
    if "CERTIFICATE_VERIFY_FAILED" in details:
        return "Its certificate is not trusted. Set BATCHCTL_TLS_CA to that of its authority."
    if "verification" in details or "not in peer certificate" in details:
        return "Its certificate is for another name. Call it by the name that the certificate has."
    return (
        "If it runs, TLS failed. Set BATCHCTL_TLS_CLIENT_CERT and BATCHCTL_TLS_CLIENT_KEY if it requires a "
        "certificate, or BATCHCTL_TLS=off if it has no TLS."
    )
