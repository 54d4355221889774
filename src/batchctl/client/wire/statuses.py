"""Turns the status of a failed call into an exception of ours."""

import grpc

from batchctl.client.errors import BatchctlError, Denied, InvalidRequest, LimitReached, NotFound, Unavailable
from batchctl.client.wire.endpoint import Endpoint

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


class TooSlow(Unavailable):
    """The call's deadline passed."""


class Away(Unavailable):
    """The server cannot serve just now. Another try may find it back."""


class Unreachable(Away):
    """There was no server to say so."""


def explain(error: grpc.RpcError, server: Endpoint) -> BatchctlError:
    code, details = error.code(), error.details() or ""
    if code is grpc.StatusCode.UNIMPLEMENTED:
        return BatchctlError(f"{server} is older than this client, or is not batchctl. Upgrade it, and restart it.")
    if code is grpc.StatusCode.DEADLINE_EXCEEDED:
        return TooSlow(f"{server} did not answer in time. If this changes a job, look whether it did.")
    if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        is_ours = details.startswith("the server")
        return Away(details) if is_ours else Unreachable(f"cannot reach {server}. {_advice(server, details)}")
    return _ERRORS.get(code, BatchctlError)(details)


def _advice(server: Endpoint, details: str) -> str:
    if server.is_local or "refused" in details:
        return "Check that it runs."
    if not server.credentials:
        return "Check that it runs. If it speaks TLS, set BATCHCTL_TLS_CA to its authority's certificate."
    if "CERTIFICATE_VERIFY_FAILED" in details:
        return "Its certificate is not trusted. Set BATCHCTL_TLS_CA to that of its authority."
    if "verification" in details or "not in peer certificate" in details:
        return "Its certificate is for another name. Call it by the name that the certificate has."
    return (
        "If it runs, TLS failed. Set BATCHCTL_TLS_CLIENT_CERT and BATCHCTL_TLS_CLIENT_KEY if it demands a "
        "certificate, or BATCHCTL_TLS=off if it speaks none."
    )
