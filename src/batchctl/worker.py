"""The loop of a pool's worker. It needs the standard library only, so this one file can be copied anywhere.

    import batchctl.worker

    model = load()
    for task in batchctl.worker.tasks():
        if task.input.endswith(".bad"):
            task.fail("cannot read that")
            continue
        save(model(task.input), task.output)

docs/pools.md has the protocol.
"""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress

__all__ = ["Task", "tasks"]

_DESCRIPTOR = "BATCH_POOL_FD"
_LONGEST_MESSAGE = 1000


class Task:
    """One task. It succeeds when the loop comes round to the next, unless `fail` was called."""

    __slots__ = ("_answer", "attempt", "env", "index", "input", "job_id", "output")

    def __init__(self, line: bytes) -> None:
        fields = json.loads(line)
        self.job_id: int = fields["job_id"]
        self.index: int = fields["index"]
        self.attempt: int = fields["attempt"]
        self.input: str = fields["input"]  # its line or file; empty if the job has none
        self.output: str = fields["output"]  # where to write; empty if the job has no output directory
        self.env: dict[str, str] = fields["env"]  # the job's variables and secrets
        self._answer = b"done\n"

    def __repr__(self) -> str:
        return f"<task {self.index} of job {self.job_id}>"

    def fail(self, message: object = "") -> None:
        """Fails this task, with a message or an exception. The worker goes on."""
        text = " ".join((str(message) or (type(message).__name__ if isinstance(message, Exception) else "")).split())
        self._answer = f"fail {text[:_LONGEST_MESSAGE]}\n".encode(errors="backslashreplace")


def tasks() -> Iterator[Task]:
    """Yields the tasks that the pool gives this worker, and ends when the worker is to leave."""
    if not os.environ.get(_DESCRIPTOR, "").isdecimal():
        raise SystemExit(
            "error: this program is a pool's worker. Start it with `batchctl pool create NAME -- PROGRAM`."
        )
    descriptor = int(os.environ[_DESCRIPTOR])
    os.set_inheritable(descriptor, False)
    answer = b""
    with open(descriptor, "rb", closefd=False) as lines, suppress(ConnectionError):
        while True:
            # What a task has printed must be in the pipe before its answer, or it would land in the next one's log.
            for stream in (sys.stdout, sys.stderr):
                if stream and not stream.closed:
                    stream.flush()
            os.write(descriptor, answer + b"next\n")
            if not (line := lines.readline()):
                return
            yield (task := Task(line))
            answer = task._answer
