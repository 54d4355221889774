"""Carries a caller's W3C trace context to the tasks of the jobs that its call makes."""

import re
from collections.abc import Mapping
from contextvars import ContextVar

from msgspec.structs import replace

from batchctl.spec.spec import JobSpec

_PARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
_STATE = re.compile(r"[ -~]{1,512}")
# A context variable, so that every way to make a job has it, whichever protocol the call came by.
_variables: ContextVar[dict[str, str] | None] = ContextVar("trace", default=None)


def note_call(metadata: Mapping[str, str]) -> None:
    """Remembers the trace headers of the call that is being served. A malformed `traceparent` is ignored."""
    variables = None
    if _PARENT.fullmatch(parent := metadata.get("traceparent", "")):
        variables = {"TRACEPARENT": parent}
        if _STATE.fullmatch(state := metadata.get("tracestate", "")):
            variables["TRACESTATE"] = state
    _variables.set(variables)


def current() -> dict[str, str] | None:
    """The environment variables that carry the present call's trace, if it has one."""
    return _variables.get()


def traced(spec: JobSpec) -> JobSpec:
    """The spec with the present call's trace."""
    return replace(spec, trace=variables) if (variables := _variables.get()) else spec
