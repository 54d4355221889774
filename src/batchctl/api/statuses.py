"""Turns an exception into the status that a caller gets."""

import asyncio
import logging
from typing import Any, NoReturn, TypeAlias

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from batchctl import errors
from batchctl.errors import Unavailable, with_field
from batchctl.runner.errors import SHORTAGES
from batchctl.store import schema
from batchctl.store.store import StoreError

logger = logging.getLogger(__name__)

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

# gRPC drops a status whose trailers pass 8 KiB, and the caller would then see the wrong code.
_MESSAGE_BYTES = 1000
_FIELD_BYTES = 300


class NotInstalled(errors.UserError):
    """The request needs an extra that the server lacks."""


_CODES: dict[type[Exception], grpc.StatusCode] = {
    errors.Invalid: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFound: grpc.StatusCode.NOT_FOUND,
    errors.AlreadyExists: grpc.StatusCode.ALREADY_EXISTS,
    errors.WrongState: grpc.StatusCode.FAILED_PRECONDITION,
    errors.Exhausted: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
    errors.Pruned: grpc.StatusCode.OUT_OF_RANGE,
    errors.Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    errors.Forbidden: grpc.StatusCode.PERMISSION_DENIED,
    NotInstalled: grpc.StatusCode.UNIMPLEMENTED,
}


def code_of(error: Exception) -> grpc.StatusCode:
    kinds = type(refusal_for(error) or error).__mro__
    return next((_CODES[kind] for kind in kinds if kind in _CODES), grpc.StatusCode.INTERNAL)


async def abort(context: Context, error: Exception) -> NoReturn:
    """Ends the call with the status for this error."""
    if context.done():
        raise asyncio.CancelledError  # The caller has hung up, which may well be the error.
    code = code_of(error)
    if code is grpc.StatusCode.INTERNAL:
        logger.error("a call failed", exc_info=error)
    # The traceback's frames hold the request, in a cycle that only the garbage collector would free. They are dropped
    # and not cleared: several calls can share one error, and clearing the frame of a suspended coroutine closes it.
    error.__traceback__ = error.__context__ = error.__cause__ = None
    if code is grpc.StatusCode.INTERNAL:
        error = errors.UserError(f"the server failed with {type(error).__name__}. Its log has the details.")
    error = refusal_for(error) or error
    assert isinstance(error, errors.UserError)
    if error.field:
        error = with_field(error, _cut(error.field, _FIELD_BYTES))
    status = _status_of(error, code)
    await context.abort(code, status.message, rpc_status.to_status(status).trailing_metadata)


def _status_of(error: errors.UserError, code: grpc.StatusCode) -> status_pb2.Status:
    """The message is a whole sentence, for grpcurl. The details name its field and setting, for programs."""
    status = status_pb2.Status(code=code.value[0], message=_cut(str(error)))
    if isinstance(error, errors.Invalid):
        violation = {"field": error.field, "description": _cut(error.problem)}
        status.details.add().Pack(error_details_pb2.BadRequest(field_violations=[violation]))
    names = {"field": error.field, "mentions": ",".join(error.mentions), "setting": error.setting}
    metadata = {key: value for key, value in names.items() if value}
    info = error_details_pb2.ErrorInfo(reason=code.name, domain=errors.ERROR_DOMAIN, metadata=metadata)
    status.details.add().Pack(info)
    return status


def warn(context: Context, warnings: list[str]) -> None:
    """Warns of fields that had no effect, for a reply that has no field for warnings."""
    for warning in warnings:
        logger.warning("%s", warning)
    texts = (_cut(warning.encode("unicode_escape").decode()) for warning in warnings)
    context.set_trailing_metadata(tuple(("batchctl-warning", text) for text in texts))


def _cut(text: str, most_bytes: int = _MESSAGE_BYTES) -> str:
    return text.encode(errors="backslashreplace")[:most_bytes].decode(errors="ignore")


def refusal_for(error: Exception) -> Unavailable | None:
    """The error to show if the machine has run out of something, such as disk space or descriptors."""
    if isinstance(error, OSError) and error.errno in SHORTAGES:
        cause = error.strerror
    elif isinstance(error, StoreError) and schema.is_shortage(error.orig):
        cause = str(error.orig)
    else:
        return None
    return Unavailable(f"the server cannot do that just now ({cause}). Try again.")
