"""The calls of an executor. They are a list that grows, so each chunk has the number of its first entry."""

import json
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import bindparam, func, select

from batchctl.core.model.records import Failure
from batchctl.core.model.transitions import TaskState
from batchctl.store import lists, rows
from batchctl.store.connections import ReadConnections
from batchctl.store.prepared import Query
from batchctl.store.tables import attempts, list_chunks

_IS_OF_LIST = list_chunks.c.hash == bindparam("key")
_START = select(func.max(list_chunks.c.number)).where(_IS_OF_LIST, list_chunks.c.number <= bindparam("index"))
_CHUNK = Query(
    select(*list_chunks.c["number", "content"]).where(
        _IS_OF_LIST, list_chunks.c.number == _START.correlate(None).scalar_subquery()
    )
)
_LATEST = Query(
    select(*attempts.c["task_index", "state", "result", "failure"]).where(
        attempts.c.job_id == bindparam("id"),
        attempts.c.task_index.in_(select(func.json_each(bindparam("indexes")).table_valued("value"))),
        ~attempts.c.is_retried,
    )
)


class Chunk(NamedTuple):
    start: int
    calls: list[str]


class Status(NamedTuple):
    task_index: int
    state: TaskState
    result: str | None
    failure: Failure | None


def row_of(key: str, chunk: Chunk) -> tuple[str, dict[str, object]]:
    """For `Decision.extra_rows`. No call may hold a NUL."""
    content = zlib.compress("\0".join(chunk.calls).encode(), 1)
    return list_chunks.name, {"hash": key, "number": chunk.start, "content": content}


def chunk_with(connections: ReadConnections, key: str, index: int) -> Chunk:
    [(start, content)] = connections.all(_CHUNK, key=key, index=index)
    return Chunk(start, lists.unpack(content))


def statuses(connections: ReadConnections, job_id: int, indexes: Sequence[int]) -> list[Status]:
    """Of those tasks that have an attempt."""
    return [
        Status(index, TaskState(state), result, rows.failure_from(failure))
        for index, state, result, failure in connections.all(_LATEST, id=job_id, indexes=json.dumps(indexes))
    ]
