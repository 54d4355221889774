"""Builds an attempt's result, from the exits of its steps and the JSON object that the task may give as its own."""

import json
import os
import signal
import stat
import time

from batchctl import units
from batchctl.runner.protocol import Ended, Failure, FailureKind, Step

LARGEST = 64 * 1024
LARGEST_ESCAPED = 6 * LARGEST  # of what `checked` returns
_DEEPEST = 32
_KINDS = {list: "an array", str: "a string", bool: "true or false", type(None): "null"}
_EXAMPLE = '{"score": 0.9}'


class ResultBuilder:
    """Fills in the report `ended` as an attempt's steps exit."""

    def __init__(self, attempt_id: str) -> None:
        self.ended: Ended = {
            "type": "ended",
            "id": attempt_id,
            "time": time.time(),
            "exit_code": None,
            "signal": None,
            "failure": None,
            "stopped": False,
            "warned_at": None,
            "collecting_at": None,
            "peak_memory": None,
            "cpu_time": None,
        }
        self._has_exit_code = False

    @property
    def is_good(self) -> bool:
        return not self.ended["failure"] and not self.ended["stopped"]

    def stop(self) -> None:
        self.ended["stopped"] = True
        self.ended["failure"] = None

    def fail(self, kind: FailureKind, message: str, step: Step | None = None, code: int | None = None) -> None:
        """Only the first failure counts. Without a `code`, the attempt gets the exit code of the next step to exit."""
        if self.is_good:
            in_setup = bool(step and step["setup"])
            message = f"{message}, in its setup" if in_setup else message
            self.ended["failure"] = Failure(kind=kind, message=message, in_setup=in_setup)
            self.ended["exit_code"] = None
            if code is not None:
                self._set_exit_code(code)

    def on_exit(self, step: Step, code: int) -> None:
        """`code` is negative for a signal."""
        if not self.is_good:
            if not self._has_exit_code and not step["background"]:
                self._set_exit_code(code)
        elif code == 0 or step["ignore_exit_status"]:
            self.ended["exit_code"] = 0
        elif code > 0:
            self.fail("exit_code", f"exited with code {code}", step, code)
        else:
            self.fail("signal", f"killed by signal {-code} ({signal.strsignal(-code)})", step, code)

    def _set_exit_code(self, code: int) -> None:
        self._has_exit_code = True
        self.ended["exit_code"] = code if code >= 0 else None
        self.ended["signal"] = -code if code < 0 else None


def failed_outright(attempt_id: str, kind: FailureKind, message: str) -> Ended:
    """The result of an attempt that no runner saw end."""
    result = ResultBuilder(attempt_id)
    result.fail(kind, message)
    return result.ended


def checked(data: bytes, largest: int = LARGEST) -> str:
    """Returns a task's JSON object as compact ASCII. Raises ValueError, whose text follows "its result"."""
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


def take(data: bytes, result: ResultBuilder) -> None:
    """Adds the task's JSON object to the result. If it is not valid, that fails an attempt that has not failed yet."""
    try:
        result.ended["result"] = checked(data)
    except ValueError as error:
        result.fail("result", f"its result {error}", code=0)


def take_file(path: str, result: ResultBuilder) -> None:
    """Takes the JSON object in the file, if the task has written one, and removes the file."""
    if not os.access(path, os.F_OK, follow_symlinks=False):
        return
    try:
        # A container could link to a file of the node, and a pipe would block the runner.
        if not stat.S_ISREG(os.lstat(path).st_mode):
            result.fail("result", "its result is not an ordinary file. Write the JSON to $BATCH_RESULT itself", code=0)
            return
        with open(path, "rb") as file:
            take(file.read(LARGEST + 1), result)
        os.unlink(path)
    except OSError as error:
        result.fail("result", f"its result cannot be read: {error.strerror}", code=0)


def _check_depth(value: object, levels: int) -> None:
    if isinstance(value, dict | list):
        if not levels:
            raise _too_deep()
        for part in value.values() if isinstance(value, dict) else value:
            _check_depth(part, levels - 1)


def _too_deep() -> ValueError:
    return ValueError(f"is nested more than {_DEEPEST} levels deep, the limit. Write such data to $BATCH_OUTPUT")
