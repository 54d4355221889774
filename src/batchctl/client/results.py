"""Reads the table of a job's parameters and results."""

import json
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from batchctl import cells
from batchctl.client import log_warnings, values
from batchctl.client.wire.connection import Connection
from batchctl.v1.result_service_pb2 import ReadResultsRequest, ResultColumn

Page = tuple[list[ResultColumn], list[list[Any]]]


async def pages(
    connection: Connection, job_id: int, sort: str | Sequence[str], where: str, limit: int | None
) -> AsyncGenerator[Page, None]:
    """Yields the columns, and some rows with their parameters as they were typed. The first page may have no row."""
    with values.converting("sort"):
        keys = [key.strip() for key in sort.split(",") if key.strip()] if isinstance(sort, str) else sort
        request = ReadResultsRequest(job_id=job_id, sort=map(values.text, keys))
    with values.converting("where"):
        request.where = values.text(where or "")
    with values.converting("limit"):
        request.MergeFrom(ReadResultsRequest(limit=limit))
    columns: list[ResultColumn] = []
    async with aclosing(connection.download(lambda stubs: stubs.results.ReadResults, request)) as replies:
        async for reply in replies:
            columns += reply.columns
            log_warnings(reply.warnings)
            yield columns, json.loads(f"[{','.join(reply.rows)}]")


def records(page: Page) -> list[dict[str, Any]]:
    """Each row by the names of the columns. A parameter whose values all spell numbers has them as numbers."""
    columns, rows = page
    names = [column.name for column in columns]
    numeric = [column.name for column in columns if column.numeric]
    found = [dict(zip(names, row, strict=True)) for row in rows]
    for record in found:
        record.update((name, cells.number_in(record[name] or "")) for name in numeric)
    return found
