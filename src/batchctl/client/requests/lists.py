"""Packs a job's inputs and its tasks' variables into the messages of CreateLargeJob."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from batchctl.client import values
from batchctl.client.errors import InvalidRequest
from batchctl.inputs import list_too_large, too_many_tasks
from batchctl.spec.limits import LIST_BYTES, MOST_TASKS
from batchctl.spec.options import Text
from batchctl.v1.job_service_pb2 import CreateLargeJobRequest
from batchctl.v1.spec_pb2 import TaskEnv

_MESSAGE_BYTES = 1_000_000
_FRAMING_BYTES = 4
_BATCH = 4096


def pack_inputs(inputs: Iterable[Text]) -> list[CreateLargeJobRequest]:
    pieces = (piece for batch in _batches(inputs) for piece in _split_to_fit(_as_text(batch)))
    return _packed("inputs", pieces)


def pack_task_env(task_env: Iterable[Mapping[str, Text]]) -> list[CreateLargeJobRequest]:
    entries = (TaskEnv(env=values.texts(env)) for batch in _batches(task_env) for env in batch)
    return _packed("task_env", (([entry], entry.ByteSize() + _FRAMING_BYTES) for entry in entries))


def _batches(entries: Iterable[Any]) -> Iterator[list[Any]]:
    if isinstance(entries, str | bytes | Mapping):
        raise InvalidRequest("give a list, with one entry for each task.")
    if isinstance(entries, Sized) and len(entries) > MOST_TASKS:
        raise too_many_tasks()
    remaining, count = iter(entries), 0
    while batch := list(itertools.islice(remaining, _BATCH)):
        count += len(batch)
        if count > MOST_TASKS:
            raise too_many_tasks()
        yield batch
    if not count:
        raise InvalidRequest("the list is empty, so there would be no task. Give it at least one entry.")


def _as_text(batch: list[Any]) -> list[str]:
    is_plain = set(map(type, batch)) == {str} and all(map(str.isascii, batch))
    return batch if is_plain else list(map(values.text, batch))


def _split_to_fit(batch: list[str]) -> Iterator[tuple[list[str], int]]:
    """Halves a batch until each piece fits a message. Yields each piece with its size in bytes."""
    size = len("".join(batch).encode()) + _FRAMING_BYTES * len(batch)
    if size <= _MESSAGE_BYTES or len(batch) == 1:
        yield batch, size
    else:
        yield from _split_to_fit(batch[: len(batch) // 2])
        yield from _split_to_fit(batch[len(batch) // 2 :])


def _packed(field: str, pieces: Iterable[tuple[list[Any], int]]) -> list[CreateLargeJobRequest]:
    messages: list[CreateLargeJobRequest] = []
    free = count = total = 0
    for entries, size in pieces:
        count += len(entries)
        total += size - _FRAMING_BYTES * len(entries)
        if total > LIST_BYTES:
            raise list_too_large()
        if size > _MESSAGE_BYTES:
            raise InvalidRequest(f"entry {count} is longer than a program can be given. Put long data in a file.")
        if size > free:
            messages.append(CreateLargeJobRequest())
            free = _MESSAGE_BYTES
        getattr(messages[-1], field).extend(entries)
        free -= size
    return messages
