"""Reads tables of results for callers and for the dashboard, without holding up the event loop."""

import asyncio
import json
import random
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from batchctl.app.dashboard.scans import ScanCache, ScanResult
from batchctl.app.results.conditions import Row, comparable
from batchctl.app.results.table import Column, ColumnKind, Query, Source, Table
from batchctl.core.model.principal import Principal
from batchctl.core.model.records import Job
from batchctl.errors import Invalid
from batchctl.spec import checks, limits
from batchctl.store.job_cache import JobCache
from batchctl.store.store import Store

_Item = TypeVar("_Item")
_DOTS = 1500
_HIGHEST = 1e300  # An axis must be able to go a little further.


class Dot(NamedTuple):
    """One task in the plot."""

    x: Any
    y: float
    row: Row  # its first two cells, which say what task it is


class Plot(Struct, frozen=True):
    x: str
    y: str
    dots: list[Dot]  # a sample, with the lowest and the highest, if there are many
    count: int


class View(Struct, frozen=True):
    """What the dashboard's page of results shows."""

    columns: list[Column]
    rows: list[Row]
    plot: Plot | None
    warnings: list[str]
    error: Invalid | None = None  # in the query, which the page shows beside its form


class Results:
    def __init__(self, job_cache: JobCache, store: Store) -> None:
        self._job_cache = job_cache
        self._store = store
        self._scans = ScanCache()
        self._one_thread = asyncio.Lock()  # More threads would only keep the GIL from the event loop.

    async def read(self, job_id: int, query: Query, by: Principal) -> AsyncIterator[tuple[Table, list[str]]]:
        """Yields the rows as JSON arrays, some at a time. It yields at least once, for the columns."""
        checks.check_count("sort", query.sort, limits.SORT_KEYS)
        checks.check_not_negative("limit", query.limit or 0)
        table = self._table(job_id, by)
        async for _ in self._in_thread(table.find_columns()):
            pass
        async for rows in self._in_thread(table.encoded_rows(query)):
            if rows:
                yield table, rows
        yield table, []

    async def view(self, job: Job, query: Query, start: int, x: str, y: str, by: Principal) -> ScanResult[View]:
        """`query.limit` rows from `start` on, and a plot of the column `y` against `x`. Both have defaults."""
        table = self._table(job.id, by)

        def scan() -> View:
            for _ in table.find_columns():
                pass
            try:
                with closing(table.encoded_rows(replace(query, limit=start + (query.limit or 0)))) as pages:
                    rows = list(map(json.loads, islice(chain.from_iterable(pages), start, None)))
                return View(table.columns, rows, _plot(table, query.where, x, y, rows), table.warnings)
            except Invalid as error:
                return View(table.columns, [], None, table.warnings, error)

        return await self._scans.get((job.id, query, start, x, y), (job, table.warnings[:]), scan)

    def _table(self, job_id: int, by: Principal) -> Table:
        job = self._job_cache.job(job_id)
        by.check_may_read(job)
        sources = [self._source(job)]
        deleted = []
        # A retry that ran only some of the tasks takes the other rows from the job that it retried.
        is_partial = bool(self._job_cache.submission(job.id).subset)
        wanted = job.retry_of
        while wanted and is_partial:
            if earlier := self._job_cache.find([wanted]).get(wanted):
                by.check_may_read(earlier)
                sources.insert(0, self._source(earlier))
                is_partial = bool(self._job_cache.submission(wanted).subset)
            else:
                deleted.append(wanted)
                earlier = self._store.reader.deleted.find(wanted)
            wanted = earlier.retry_of if earlier else None
        warnings = [f"job {one} was deleted, so the results of the tasks that it ran are missing" for one in deleted]
        return Table(self._store, self._job_cache.submission(job_id).spec, sources, warnings)

    def _source(self, job: Job) -> Source:
        return Source(job, self._job_cache.submission(job.id).indexes)

    async def _in_thread(self, steps: Iterator[_Item]) -> AsyncIterator[_Item]:
        """Takes each step in a thread. So a caller who leaves ends the work, and a large table delays no small one."""
        while True:
            async with self._one_thread:
                found = await asyncio.to_thread(lambda: list(islice(steps, 1)))
            if not found:
                return
            yield found[0]


def _plot(table: Table, where: str, x: str, y: str, shown: list[Row]) -> Plot | None:
    columns = table.columns
    results = [(number, one.name) for number, one in enumerate(columns) if one.kind is ColumnKind.RESULT]
    if not results:
        return None
    x = x or next((one.name for one in columns if one.kind is ColumnKind.PARAMETER), columns[0].name)
    if not y:
        numeric = (name for position, name in results if any(_height(row[position]) is not None for row in shown))
        y = next(numeric, results[0][1])
    plotted = [columns[table.position_of("x", x)], columns[table.position_of("y", y)], *columns[:2]]
    cells = chain.from_iterable(rows.select(plotted) for rows in table.rows(where))
    dots = (
        Dot(across, height, row)
        for across, up, *row in cells
        if across is not None and (height := _height(up)) is not None
    )
    return Plot(x, y, *_sample(dots))


def _sample(dots: Iterable[Dot]) -> tuple[list[Dot], int]:
    """A reservoir sample, with the lowest and the highest dot added, and the number of all dots."""
    sample: list[Dot] = []
    extremes: list[Dot] = []
    chance, count = random.Random(0), 0
    for count, dot in enumerate(dots, 1):
        if not extremes or not extremes[0].y <= dot.y <= extremes[1].y:
            extremes = [pick([*extremes, dot], key=lambda one: one.y) for pick in (min, max)]
        if len(sample) < _DOTS:
            sample.append(dot)
        elif (place := chance.randrange(count)) < _DOTS:
            sample[place] = dot
    return sample + [one for one in extremes if one not in sample], count


def _height(cell: Any) -> float | None:
    value = comparable(cell)
    return float(value) if isinstance(value, int | float) and abs(value) < _HIGHEST else None
