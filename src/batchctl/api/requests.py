"""Reads the fields that the requests of several services have in common."""

from typing import Any, Protocol

from batchctl.api.middleware import idempotency_key
from batchctl.spec import checks
from batchctl.spec.spec import Inheritance, JobSpec, Submission
from batchctl.spec.wire import inheritance_from


class _HasRequestId(Protocol):
    request_id: str


def optional(message: Any, field: str) -> Any:
    """The field's value, or None if it is not set."""
    return getattr(message, field) if message.HasField(field) else None


def request_id_from(request: _HasRequestId) -> str | None:
    """The request's own id, or else the one in the call's `idempotency-key` header."""
    checks.check_label("request_id", request.request_id)
    return request.request_id or idempotency_key()


def inheritance_in(request: Any) -> Inheritance | None:
    """The environment, umask and limits that the client sent for its job to inherit."""
    return inheritance_from(request.inheritance) if request.HasField("inheritance") else None


def submission_from(request: _HasRequestId, spec: JobSpec, user: str) -> Submission:
    return Submission(spec, user, inheritance_in(request), request_id_from(request))
