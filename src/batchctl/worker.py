"""The loop of a pool's worker. It needs the standard library only, so this one file can be copied anywhere.

    import batchctl.worker

    model = load()
    for task in batchctl.worker.tasks():
        if task.input.endswith(".bad"):
            task.fail("cannot read that")
            continue
        save(model(task.input), task.output)
        task.result = {"seconds": 1.5}

docs/reference/pools.md has the protocol.
"""

import json
import os
import stat
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

__all__ = ["Task", "tasks"]

_DESCRIPTOR = "BATCH_POOL_FD"
_LONGEST_MESSAGE = 1000


class Task:
    """One task. It succeeds when the loop comes round to the next, unless `fail` was called."""

    __slots__ = ("_answer", "attempt", "env", "input", "job_id", "output", "result", "task_index")

    def __init__(self, line: bytes) -> None:
        fields = json.loads(line.decode())
        self.job_id: int = fields["job_id"]
        self.task_index: int = fields["task_index"]
        self.attempt: int = fields["attempt"]
        self.input: str = fields["input"]  # its line or file; empty if the job has none
        self.output: str = fields["output"]  # where to write; empty if the job has no output directory
        self.env: dict[str, str] = fields["env"]  # its parameters, and the job's variables and secrets
        self.result: Mapping[str, object] | None = None  # Set it for `batchctl results`.
        self._answer = b"done\n"

    def __repr__(self) -> str:
        return f"<task {self.task_index} of job {self.job_id}>"

    def fail(self, message: object = "") -> None:
        """Fails this task, with a message or an exception. The worker goes on."""
        text = " ".join((str(message) or (type(message).__name__ if isinstance(message, Exception) else "")).split())
        self._answer = f"fail {text[:_LONGEST_MESSAGE]}\n".encode(errors="backslashreplace")


def _answer_of(task: Task) -> bytes:
    if task.result is not None:
        try:
            result = json.dumps(task.result, separators=(",", ":"), default=_plain)
            return b"result %b\n%b" % (result.encode(), task._answer)
        except (TypeError, ValueError, RecursionError) as error:
            task.fail(f"its result cannot be written as JSON: {error}")
    return task._answer


def _plain(value: Any) -> object:
    """NumPy's and PyTorch's numbers and arrays have `tolist`."""
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else json.JSONEncoder().default(value)


def tasks() -> Iterator[Task]:
    """Yields the tasks that the pool gives this worker, and ends when the worker is to leave."""
    descriptor, flush_c_streams, answer = _descriptor(), _c_flusher(), b""
    with open(descriptor, "rb", closefd=False) as lines, suppress(ConnectionError):
        while True:
            # What a task has printed must be in the pipe before its answer, or it would land in the next one's log.
            for stream in (sys.stdout, sys.stderr):
                if stream and not getattr(stream, "closed", False):
                    stream.flush()
            flush_c_streams(None)
            answer += b"next\n"
            while answer:  # A signal can cut a long write short.
                answer = answer[os.write(descriptor, answer) :]
            if not (line := lines.readline()):
                return
            yield (task := Task(line))
            answer = _answer_of(task)


def _descriptor() -> int:
    if not (number := os.environ.get(_DESCRIPTOR, "")).isdecimal():
        raise SystemExit(
            "error: this program is a pool's worker. Start it with `batchctl pool create NAME -- PROGRAM`."
        )
    with suppress(OSError):
        # If it was closed on the way here, the number may be that of one of the program's own files by now.
        if stat.S_ISSOCK(os.fstat(descriptor := int(number)).st_mode):
            os.set_inheritable(descriptor, False)
            return descriptor
    raise SystemExit(f"error: descriptor {number}, on which tasks come, was closed. Pass it on to this program.")


def _c_flusher() -> Callable[[None], object]:
    """Native libraries print through C's buffers, of which Python knows nothing."""
    try:
        import ctypes  # Some builds of Python lack it.

        return ctypes.CDLL(None).fflush
    except (ImportError, OSError, AttributeError):
        return lambda _: None
