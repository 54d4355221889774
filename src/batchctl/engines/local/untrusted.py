"""Checks the messages of another OS user's runner, so that no value in them can fail a commit or another's call.

A message that passes may still be a lie, such as a wrong exit code. It counts only for that user's attempts.
"""

import re
import time
from typing import Any, TypeVar, get_args

from batchctl.runner import protocol, results
from batchctl.runner.ipc import json_lines

_Message = TypeVar("_Message")
_TYPES = {get_args(kind.__annotations__["type"])[0]: kind for kind in get_args(protocol.FromRunner)}
_ATTEMPT_ID = re.compile(r"-?\d{1,18}\.\d{1,9}\.\d{1,9}", re.ASCII)
_SMALL_NUMBERS = {"pid", "exit_code", "signal", "step"}  # They have 32 bits on the wire, and the others 64.
_LARGEST_SMALL, _LARGEST = 2**31 - 256, 2**53
_LONGEST_MESSAGE = 16 * 1024
_CLOCK_STEP = 86_400.0  # The clock may have been set back since the runner took a time.


def checked(message: _Message) -> _Message:
    """Returns the message with its texts cut to size and made valid UTF-8. Raises Garbled."""
    kind = message.get("type") if isinstance(message, dict) else None
    if not (isinstance(kind, str) and kind in _TYPES and json_lines.has_type(message, _TYPES[kind])):
        raise json_lines.Garbled("a line on the runner's socket is no message of the protocol")
    try:
        result: _Message = _cleaned(kind, message, time.time() + _CLOCK_STEP)
    except RecursionError:
        raise json_lines.Garbled("a message of the runner is nested too deeply") from None
    return result


def _cleaned(key: str, value: Any, latest: float) -> Any:
    if isinstance(value, dict):
        return {name: _cleaned(name, part, latest) for name, part in value.items()}
    if isinstance(value, list):
        return [_cleaned(key, part, latest) for part in value]
    if isinstance(value, str) and key == "result":
        try:
            return results.checked(value.encode(), results.LARGEST_ESCAPED)
        except ValueError:
            raise json_lines.Garbled("a message of the runner has a result that is no JSON object") from None
    if isinstance(value, str):
        if key in ("id", "attempts") and not _ATTEMPT_ID.fullmatch(value):
            raise json_lines.Garbled("a message of the runner names no attempt")
        return (value[:_LONGEST_MESSAGE] if key == "message" else value).encode(errors="replace").decode()
    if value is None or isinstance(value, bool):
        return value
    if not -1 <= value <= _largest_number(key, latest):  # NaN fails this too.
        raise json_lines.Garbled(f"a message of the runner has an impossible {key[:40]!r}")
    return value


def _largest_number(key: str, latest: float) -> float:
    if key in ("time", "end") or key.endswith(("_at", "_time")):
        return latest
    return _LARGEST_SMALL if key in _SMALL_NUMBERS else _LARGEST
