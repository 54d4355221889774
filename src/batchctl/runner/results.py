"""Builds an attempt's result from the exits of its steps. The first failure is the one that is reported."""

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
    def __init__(self, attempt_id: str) -> None:
        self.result = Ended(
            type="ended",
            id=attempt_id,
            time=time.time(),
            exit_code=None,
            signal=None,
            failure=None,
            stopped=False,
            warned_at=None,
            collecting_at=None,
            peak_memory=None,
            cpu_time=None,
        )
        self._has_exit_code = False

    @property
    def is_good(self) -> bool:
        return not self.result["failure"] and not self.result["stopped"]

    def stop(self) -> None:
        self.result["stopped"], self.result["failure"] = True, None

    def fail(self, kind: FailureKind, message: str, step: Step | None = None, code: int | None = None) -> None:
        """Without a `code`, the attempt's is that of the next step to exit."""
        if self.is_good:
            in_setup = bool(step and step["setup"])
            message = f"{message}, in its setup" if in_setup else message
            self.result["failure"] = Failure(kind=kind, message=message, in_setup=in_setup)
            self.result["exit_code"] = None
            if code is not None:
                self._set_exit_code(code)

    def on_exit(self, step: Step, code: int) -> None:
        """`code` is negative for a signal."""
        if not self.is_good:
            if not self._has_exit_code and not step["background"]:
                self._set_exit_code(code)
        elif code == 0 or step["ignore_exit_status"]:
            self.result["exit_code"] = 0
        elif code > 0:
            self.fail("exit_code", f"exited with code {code}", step, code)
        else:
            self.fail("signal", f"killed by signal {-code} ({signal.strsignal(-code)})", step, code)

    def _set_exit_code(self, code: int) -> None:
        self._has_exit_code = True
        self.result["exit_code"], self.result["signal"] = (code, None) if code >= 0 else (None, -code)


def failed_outright(attempt_id: str, kind: FailureKind, message: str) -> Ended:
    """The result of an attempt that no runner saw end."""
    outcome = ResultBuilder(attempt_id)
    outcome.fail(kind, message)
    return outcome.result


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


def take(data: bytes, outcome: ResultBuilder) -> None:
    """An attempt that has failed already keeps that failure, and a result if it is good."""
    try:
        outcome.result["result"] = checked(data)
    except ValueError as error:
        outcome.fail("result", f"its result {error}", code=0)


def take_file(path: str, outcome: ResultBuilder) -> None:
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
