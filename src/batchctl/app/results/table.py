"""The table of one job and of the jobs that it retries, with one row for each task. Use it off the event loop.

It is read twice, a few hundred tasks at a time: once to learn its columns, and then for its rows. Filtering and sorting
compute only the columns that they read, so a row that is left out costs little.
"""

import heapq
import json
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from enum import StrEnum, auto
from functools import cached_property, partial
from itertools import chain, compress, islice
from typing import Any, NamedTuple

from msgspec import Struct

from batchctl import cells
from batchctl.app.launching import task_values
from batchctl.app.launching.task_values import TaskValues
from batchctl.app.results import conditions
from batchctl.app.results.conditions import Row, comparable
from batchctl.core.model.records import Job
from batchctl.core.model.transitions import TaskState
from batchctl.errors import Invalid, quoted
from batchctl.spec.indexes import IndexSet
from batchctl.spec.limits import RESULT_COLUMNS
from batchctl.spec.spec import JobSpec
from batchctl.store import results
from batchctl.store.store import Store

_WINDOW = 512  # tasks, each of whose results may have 64 KiB
_NAMES_ECHOED = 20
_SMALL_LIMIT = 2048
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class ColumnKind(StrEnum):
    TASK = auto()
    JOB = auto()
    STATE = auto()
    INPUT = auto()
    PARAMETER = auto()
    RESULT = auto()


class Column(NamedTuple):
    name: str
    kind: ColumnKind
    key: str = ""  # of the parameter or the result
    is_numeric: bool = False  # It is a parameter, and each of its values spells a number or is empty.


class Query(Struct, frozen=True):
    sort: tuple[str, ...] = ()  # names of columns, each maybe after a minus
    where: str = ""
    limit: int | None = None


class Source(NamedTuple):
    """A job that contributes rows, with the indexes of the tasks that it ran."""

    job: Job
    indexes: IndexSet


_Task = tuple[int, int, str, str | None]  # its index, its job, its state and its result


class Rows:
    """Some rows of the table. Their results are decoded, and their parameters computed, on first use."""

    def __init__(self, tasks: list[_Task], values_of: Callable[[int], TaskValues]) -> None:
        self._tasks = tasks
        self._values_of = values_of

    @cached_property
    def results(self) -> list[dict[str, Any]]:
        return list(json.loads(f"[{','.join([result or '{}' for _, _, _, result in self._tasks])}]"))

    @cached_property
    def values(self) -> list[TaskValues]:
        return [self._values_of(index) for index, _, _, _ in self._tasks]

    def cells(self, column: Column) -> list[Any]:
        """A cell is None where a task has no such value."""
        match column.kind:
            case ColumnKind.TASK:
                return [index for index, _, _, _ in self._tasks]
            case ColumnKind.JOB:
                return [job_id for _, job_id, _, _ in self._tasks]
            case ColumnKind.STATE:
                return [state.upper() for _, _, state, _ in self._tasks]
            case ColumnKind.INPUT:
                return [values.input for values in self.values]
            case ColumnKind.PARAMETER:
                return [values.env.get(column.key) for values in self.values]
            case ColumnKind.RESULT:
                return [result.get(column.key) for result in self.results]

    def select(self, columns: Iterable[Column]) -> Iterator[Row]:
        return zip(*map(self.cells, columns), strict=True)

    def only(self, are_kept: Iterable[bool]) -> "Rows":
        return Rows(list(compress(self._tasks, are_kept)), self._values_of)


class _TopFilter:
    """Keeps the `limit` best numbers so far in the first column of a sort. A row with a worse one is never shown."""

    def __init__(self, limit: int, *, is_descending: bool) -> None:
        self._limit = limit
        self._sign = -1 if is_descending else 1
        self._lowest: list[float] = []

    def may_be_shown(self, cells: list[Any]) -> list[bool]:
        keys = [None if isinstance(key, str | None) else self._sign * key for key in map(comparable, cells)]
        self._lowest = heapq.nsmallest(self._limit, self._lowest + [key for key in keys if key is not None])
        if len(self._lowest) < self._limit:
            return [True] * len(keys)
        return [key is not None and key <= self._lowest[-1] for key in keys]


class Table:
    def __init__(self, store: Store, spec: JobSpec, sources: Sequence[Source], warnings: list[str]) -> None:
        """`sources` start with the oldest job, which has all the tasks."""
        self.columns: list[Column] = []
        self.warnings = warnings
        self._store = store
        self._spec = spec
        self._sources = sources
        self._values_of = partial(task_values.of_task, spec, list_entry=task_values.list_reader(store.reader))
        self._parameters = dict.fromkeys(spec.sweep.names if spec.sweep else (), True)  # with whether each is numeric
        self._results: dict[str, None] = {}

    def find_columns(self) -> Iterator[None]:
        """Yields now and then, so that its caller can pause or give up."""
        if sweep := self._spec.sweep:
            for parameter in sweep.grid:
                self._parameters[parameter.name] = not parameter.width and all(map(_is_numeric, parameter.values))
        for rows in self._windows():
            if len(self._results) <= RESULT_COLUMNS and not self._spec.calls:  # The results of calls are pickles.
                self._results.update(dict.fromkeys(chain.from_iterable(rows.results)))
            if self._spec.task_env:
                for values in rows.values:
                    self._note_variables(values.env)
            yield
        if len(self._results) > RESULT_COLUMNS:
            self._results = dict.fromkeys(islice(self._results, RESULT_COLUMNS))
            self.warnings.append(
                f"the results have more than {RESULT_COLUMNS:,} names, and the rest get no column. "
                f"`batchctl tasks {self._sources[-1].job.id} --json` has them all"
            )
        self.columns = self._named_columns()

    def position_of(self, field: str, name: str) -> int:
        names = [column.name for column in self.columns]
        if name not in names:
            shown = ", ".join(one[:40] for one in names[:_NAMES_ECHOED])
            shown += ", ..." if len(names) > _NAMES_ECHOED else ""
            note = "" if self._results else " No task has given a result so far."
            raise Invalid(field, f"there is no column {quoted(name)}. The columns are {quoted(shown)[1:-1]}.{note}")
        return names.index(name)

    def rows(self, where: str) -> Iterator[Rows]:
        """The rows that match, in the order of their tasks and in batches. A batch may be empty."""
        if not where.strip():
            return self._windows()
        names = [column.name for column in self.columns]
        [state] = (column.name for column in self.columns if column.kind is ColumnKind.STATE)
        test, positions = conditions.parse(where, names, partial(self.position_of, "where"), state)
        tested = [self.columns[position] for position in positions]
        return (rows.only(map(test, rows.select(tested))) for rows in self._windows())

    def encoded_rows(self, query: Query) -> Generator[list[str], None, None]:
        """Batches of the rows that the query asks for, each row as a JSON array."""
        keys, windows = [self._key(text) for text in query.sort], self.rows(query.where)
        if keys and query.limit != 0:
            yield from self._sorted(windows, keys, query.limit)
            return
        left = sys.maxsize if query.limit is None else query.limit
        for rows in windows:
            page = list(map(_encode, rows.select(self.columns)))[:left]
            yield page
            left -= len(page)
            if not left:
                break

    def _sorted(
        self, windows: Iterator[Rows], keys: list[tuple[Column, bool]], limit: int | None
    ) -> Iterator[list[str]]:
        """Yields no row until it has read them all."""
        columns, descending = zip(*keys, strict=True)
        if limit and limit <= _SMALL_LIMIT:
            top = _TopFilter(limit, is_descending=descending[0])
            windows = (rows.only(top.may_be_shown(rows.cells(columns[0]))) for rows in windows)
        with closing(results.Sorter(descending)) as sorter:
            for rows in windows:
                sort_keys = [map(comparable, rows.cells(column)) for column in columns]
                sorter.add(sort_keys, map(_encode, rows.select(self.columns)))
                yield []
            ordered = sorter.sorted(limit)
            while page := list(islice(ordered, _WINDOW)):
                yield page

    def _key(self, text: str) -> tuple[Column, bool]:
        """The column, and whether it descends."""
        is_descending = text.startswith("-") and all(column.name != text for column in self.columns)
        return self.columns[self.position_of("sort", text[1:] if is_descending else text)], is_descending

    def _note_variables(self, env: dict[str, str]) -> None:
        for name, value in env.items():
            if name in self._parameters or len(self._parameters) < RESULT_COLUMNS:
                self._parameters[name] = self._parameters.get(name, True) and _is_numeric(value)

    def _named_columns(self) -> list[Column]:
        """Where two have one name, ours becomes `batch_NAME`, and a result beside a parameter `result.NAME`."""
        taken = {*self._parameters, *self._results}

        def free(name: str, prefix: str) -> str:
            while name in taken:
                name = prefix + name
            taken.add(name)
            return name

        kinds = [ColumnKind.TASK]
        if len(self._sources) > 1:
            kinds.append(ColumnKind.JOB)
        kinds.append(ColumnKind.STATE)
        if self._spec.inputs:
            kinds.append(ColumnKind.INPUT)
        columns = [Column(free(kind.value, "batch_"), kind) for kind in kinds]
        columns += (Column(key, ColumnKind.PARAMETER, key, is_numeric) for key, is_numeric in self._parameters.items())
        for key in self._results:
            columns.append(Column(free(key, "result.") if key in self._parameters else key, ColumnKind.RESULT, key))
        return columns

    def _windows(self) -> Iterator[Rows]:
        """All rows, in batches. A task that was retried is shown as its latest retry left it."""
        first, all_indexes = self._sources[0]
        start = all_indexes.start
        while first.total and start < all_indexes.stop:
            stop = start + _WINDOW
            tasks: dict[int, _Task] = {}
            for job, indexes in self._sources:
                if own := indexes.between(start, stop - 1):
                    found = {task[0]: task for task in results.latest(self._store.reading, job.id, start, stop)}
                    idle = TaskState.CANCELLED if job.is_stopping else TaskState.PENDING
                    tasks.update({index: found.get(index) or (index, job.id, idle, None) for index in chain(*own)})
            yield Rows(list(tasks.values()), self._values_of)
            start = all_indexes.first_from(stop)


def _is_numeric(text: str) -> bool:
    return not text or cells.is_plain_number(text)
