"""What differs between the tasks of one job: the input, the variables and the name of the output."""

import json
import os
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from batchctl.errors import NotFound
from batchctl.spec.spec import JobSpec
from batchctl.spec.sweeps import Point
from batchctl.store.lists import CHUNK_LENGTH
from batchctl.store.reader import Reader

# Gives an entry of a list, by the list's hash and the position.
ListEntry = Callable[[str, int], str]


class TaskValues(NamedTuple):
    input: str | None
    env: dict[str, str]  # with its parameters
    point: Point


def of_task(spec: JobSpec, index: int, list_entry: ListEntry) -> TaskValues:
    sweep = spec.sweep
    if sweep and not spec.policy.awaits_inputs:
        point = sweep.point(index)
    else:
        point = Point(index - spec.policy.first_index, 0, {})
    env = point.values
    if spec.task_env and sweep and sweep.columns:
        row = json.loads(list_entry(spec.task_env, point.row))
        env = dict.fromkeys(sweep.columns, "") | row | env
    elif spec.task_env:
        env = json.loads(list_entry(spec.task_env, point.entry)) | env
    task_input = list_entry(spec.inputs, point.entry) if spec.inputs else None
    return TaskValues(task_input, env, point)


def output_of(spec: JobSpec, index: int, values: TaskValues) -> str:
    """The task's path below the output directory."""
    name = str(values.point.entry if spec.sweep else index)
    if values.input is not None and spec.input_root:
        name = os.path.normpath(values.input.removeprefix(spec.input_root).lstrip("/"))
    if not (spec.output_dir and spec.sweep and spec.sweep.names):
        return name
    point = spec.sweep.output_name(values.point, values.env)
    return f"{point}/{name}" if spec.inputs or spec.sweep.entries > 1 else point


def list_reader(reader: Reader) -> ListEntry:
    """For a scan off the event loop, where `JobCache.list_entry` may not be used."""
    chunk_of = lru_cache(maxsize=16)(reader.list_chunk)

    def list_entry(digest: str, position: int) -> str:
        number, offset = divmod(position, CHUNK_LENGTH)
        if (chunk := chunk_of(digest, number)) is None:
            raise NotFound("the job has just been deleted.", field="job_id")
        return chunk[offset]

    return list_entry
