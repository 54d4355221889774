"""The table of one job and of the jobs that it retries, with one row for each task. All of it blocks.

It is read twice, a few hundred tasks at a time: once to learn its columns, and then for its rows.
"""

import json
import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from batchctl import cells
from batchctl.app.launching import task_values
from batchctl.app.results import conditions
from batchctl.app.results.conditions import Row, comparable
from batchctl.core.records import Job
from batchctl.core.transitions import TaskState
from batchctl.errors import Invalid, quoted
from batchctl.spec.indexes import IndexSet
from batchctl.spec.limits import RESULT_COLUMNS
from batchctl.spec.spec import JobSpec
from batchctl.store import results
from batchctl.store.store import Store

_WINDOW = 512  # tasks, each of whose results may have 64 KiB
_NAMES_ECHOED = 20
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
    is_numeric: bool = False  # It is a parameter, and each of its values spells a number or is empty.


@dataclass(frozen=True, slots=True)
class Query:
    sort: tuple[str, ...] = ()  # names of columns, each maybe after a minus
    where: str = ""
    limit: int | None = None


class Source(NamedTuple):
    job: Job
    indexes: IndexSet


class _Task(NamedTuple):
    task_index: int
    job_id: int
    state: str
    result: str | None


class Table:
    def __init__(self, store: Store, spec: JobSpec, sources: Sequence[Source], warnings: list[str]) -> None:
        """`sources` start with the oldest job, which has all the tasks."""
        self.columns: list[Column] = []
        self.warnings = warnings
        self._store = store
        self._spec = spec
        self._sources = sources
        self._list_entry = task_values.list_reader(store.reader)
        sweep = spec.sweep
        self._parameters = dict.fromkeys(sweep.names if sweep else (), True)  # with whether each is numeric
        self._results: dict[str, None] = {}

    def find_columns(self) -> Iterator[None]:
        """Yields now and then, so that its caller can pause or give up."""
        spec = self._spec
        for parameter in spec.sweep.grid if spec.sweep else ():
            self._parameters[parameter.name] = not parameter.width and all(map(_is_numeric, parameter.values))
        for tasks in self._windows():
            for task in tasks:
                if task.result and len(self._results) <= RESULT_COLUMNS:
                    self._results.update(dict.fromkeys(json.loads(task.result)))
                if spec.task_env:
                    for name, value in task_values.of_task(spec, task.task_index, self._list_entry).env.items():
                        if name in self._parameters or len(self._parameters) < RESULT_COLUMNS:
                            self._parameters[name] = self._parameters.get(name, True) and _is_numeric(value)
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
            shown = ", ".join(one[:40] for one in names[:_NAMES_ECHOED]) + ", ..." * (len(names) > _NAMES_ECHOED)
            note = "" if self._results else " No task has given a result so far."
            raise Invalid(field, f"there is no column {quoted(name)}. The columns are {quoted(shown)[1:-1]}.{note}")
        return names.index(name)

    def rows(self, where: str) -> Iterator[list[Row]]:
        """Some at a time, by task, and maybe none. A cell is None where a task has no such value."""
        names, state = [one.name for one in self.columns], [one.kind for one in self.columns].index(ColumnKind.STATE)
        test = conditions.parse(where, names, partial(self.position_of, "where"), state) if where.strip() else None
        return (list(filter(test, map(self._row, tasks))) for tasks in self._windows())

    def encoded_rows(self, query: Query) -> Generator[list[str], None, None]:
        """The same as JSON arrays, sorted and cut."""
        keys = [self._key(text) for text in query.sort]
        pages, left = self.rows(query.where), math.inf if query.limit is None else query.limit
        if not keys:
            for rows in pages:
                yield list(map(_encode, rows if left >= len(rows) else rows[: int(left)]))
                if (left := left - len(rows)) <= 0:
                    break
            return
        with closing(results.Sorter([is_descending for _, is_descending in keys])) as sorter:
            for rows in pages:
                sorter.add(([comparable(row[position]) for position, _ in keys], _encode(row)) for row in rows)
                yield []
            ordered = sorter.sorted(query.limit)
            while page := list(islice(ordered, _WINDOW)):
                yield page

    def _key(self, text: str) -> tuple[int, bool]:
        """The column's position, and whether it descends."""
        is_descending = text.startswith("-") and all(column.name != text for column in self.columns)
        return self.position_of("sort", text[1:] if is_descending else text), is_descending

    def _named_columns(self) -> list[Column]:
        """Users' names stay as they are, and ours give way. A result named as a parameter becomes `result.NAME`."""
        taken = {*self._parameters, *self._results}

        def free(name: str, prefix: str) -> str:
            while name in taken:
                name = prefix + name
            taken.add(name)
            return name

        own = [ColumnKind.TASK, *[ColumnKind.JOB] * (len(self._sources) > 1), ColumnKind.STATE]
        own += [ColumnKind.INPUT] * bool(self._spec.inputs)
        return [
            *(Column(free(kind.value, "batch_"), kind) for kind in own),
            *(Column(name, ColumnKind.PARAMETER, is_numeric) for name, is_numeric in self._parameters.items()),
            *(
                Column(free(name, "result.") if name in self._parameters else name, ColumnKind.RESULT)
                for name in self._results
            ),
        ]

    def _row(self, task: _Task) -> list[Any]:
        index, job_id, state, result = task
        given, env, _ = task_values.of_task(self._spec, index, self._list_entry)
        row: list[Any] = [index, job_id, state.upper()] if len(self._sources) > 1 else [index, state.upper()]
        if given is not None:
            row.append(given)
        row += map(env.get, self._parameters)
        row += map((json.loads(result) if result else {}).get, self._results)
        return row

    def _windows(self) -> Iterator[list[_Task]]:
        """Each task as the newest job that has it left it."""
        first, all_indexes = self._sources[0]
        start = all_indexes.start
        while first.total and start < all_indexes.stop:
            stop, tasks = start + _WINDOW, dict[int, _Task]()
            for job, indexes in self._sources:
                if (lowest := indexes.first_from(start)) >= min(stop, indexes.stop):
                    continue
                idle = TaskState.CANCELLED if job.is_stopping else TaskState.PENDING
                found = {row[0]: row for row in results.latest(self._store.reading, job.id, lowest, stop)}
                for index in range(lowest, min(stop, indexes.stop)):
                    if row := found.get(index):
                        tasks[index] = _Task(index, job.id, row[1], row[2])
                    elif index in indexes:
                        tasks[index] = _Task(index, job.id, idle, None)
            yield list(tasks.values())
            start = all_indexes.first_from(stop)


def _is_numeric(text: str) -> bool:
    return not text or cells.is_plain_number(text)
