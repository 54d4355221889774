"""`batchctl.v1.ResultService`: the table of a job's parameters and results."""

from collections.abc import AsyncIterator

from batchctl.api import paging
from batchctl.api.auth import Call, for_readers
from batchctl.api.requests import optional
from batchctl.app.app import App
from batchctl.app.results.table import Column, Query
from batchctl.v1 import result_service_pb2 as pb

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["ResultService"]


class ResultService:
    def __init__(self, app: App) -> None:
        self._results = app.results

    @for_readers
    async def ReadResults(self, request: pb.ReadResultsRequest, call: Call) -> AsyncIterator[pb.ReadResultsResponse]:
        query = Query(tuple(request.sort), request.where, optional(request, "limit"))
        is_first = True
        async for table, rows in self._results.read(request.job_id, query, call.by):
            if is_first:
                yield pb.ReadResultsResponse(columns=map(_column_to, table.columns), warnings=table.warnings)
                is_first = False
            for page in paging.split(rows):
                yield pb.ReadResultsResponse(rows=page)


def _column_to(column: Column) -> pb.ResultColumn:
    name = column.name.encode(errors="backslashreplace").decode()  # JSON can spell half of a surrogate pair.
    return pb.ResultColumn(
        name=name, kind=pb.ColumnKind.Value(f"COLUMN_KIND_{column.kind.name}"), numeric=column.is_numeric
    )
