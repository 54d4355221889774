"""Checks the JSON object that a task gives as its result, in the file BATCH_RESULT or on a worker's socket."""

import json
import os
import stat

from batchctl import units
from batchctl.runner.outcome import Outcome

LARGEST = 64 * 1024
LARGEST_ESCAPED = 6 * LARGEST  # of what `checked` returns
_DEEPEST = 32
_KINDS = {list: "an array", str: "a string", bool: "true or false", type(None): "null"}
_EXAMPLE = '{"score": 0.9}'


def checked(data: bytes, largest: int = LARGEST) -> str:
    """Returns it as ASCII without spaces. Raises ValueError, whose text reads on from "its result"."""
    if len(data) > largest:
        raise ValueError(f"is larger than {units.size(LARGEST)}, the limit. Write large data to $BATCH_OUTPUT")
    if not data.strip():
        raise ValueError(f"is empty. Write one JSON object, such as {_EXAMPLE}")
    try:
        value = json.loads(data)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise ValueError(f"is not valid JSON: {error}. Write one object, such as {_EXAMPLE}") from None
    if not isinstance(value, dict):
        raise ValueError(f"is {_KINDS.get(type(value), 'a number')}, not a JSON object. Name it, as in {_EXAMPLE}")
    _check_depth(value, _DEEPEST)
    return json.dumps(value, separators=(",", ":"))


def take(data: bytes, outcome: Outcome) -> None:
    """An attempt that has failed already keeps that failure, and a result if it is good."""
    try:
        outcome.result["result"] = checked(data)
    except ValueError as error:
        outcome.fail("result", f"its result {error}", code=0)


def take_file(path: str, outcome: Outcome) -> None:
    """Removes the file, if the task has written one."""
    if not os.access(path, os.F_OK, follow_symlinks=False):
        return
    try:
        # A container could link to a file of the node, and a pipe would block the runner.
        if not stat.S_ISREG(os.lstat(path).st_mode):
            outcome.fail("result", "its result is not an ordinary file. Write the JSON to $BATCH_RESULT itself", code=0)
            return
        with open(path, "rb") as file:
            take(file.read(LARGEST + 1), outcome)
        os.unlink(path)
    except OSError as error:
        outcome.fail("result", f"its result cannot be read: {error.strerror}", code=0)


def _check_depth(value: object, levels: int) -> None:
    if isinstance(value, dict | list):
        if not levels:
            raise _too_deep()
        for part in value.values() if isinstance(value, dict) else value:
            _check_depth(part, levels - 1)


def _too_deep() -> ValueError:
    return ValueError(f"is nested more than {_DEEPEST} levels deep, the limit. Write such data to $BATCH_OUTPUT")
