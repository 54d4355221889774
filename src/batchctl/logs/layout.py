"""Where logs lie, and what can lie beside one.

A log holds the task's bytes alone, each at the offset at which the task wrote it.

`LOG.times` has a mark for each tenth of a second in which output arrived: the offset of its first byte, and
the time. Bytes before the first mark were written as the attempt started, so a short task has no such file.

`LOG.gaps` is a JSON list of the `[start, end]` ranges that were not kept. They are holes in the log.

`LOG.artifacts/` holds all that was collected when the attempt ended, in the format of `batchctl.logs.artifacts`.
"""

import struct
from pathlib import Path

TIME_MARK = struct.Struct("<Qd")
_TASKS_PER_DIRECTORY = 10_000


def job_directory(logs: Path, job_id: int) -> Path:
    return logs / str(job_id)


def log_path(logs: Path, job_id: int, task_index: int, attempt: int) -> str:
    if task_index == attempt == 0:
        return f"{logs}/{job_id}/run.log"  # where SkyPilot's clients look
    if task_index < _TASKS_PER_DIRECTORY:
        return f"{logs}/{job_id}/{task_index}.{attempt}.log"
    return f"{logs}/{job_id}/{task_index // _TASKS_PER_DIRECTORY}/{task_index}.{attempt}.log"


def times_path(log: str) -> str:
    return f"{log}.times"


def gaps_path(log: str) -> str:
    return f"{log}.gaps"


def artifacts_path(log: str) -> str:
    return f"{log}.artifacts"
