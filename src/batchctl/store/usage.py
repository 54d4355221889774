"""What jobs have used: a row for each job and each hour in which some of its attempts ended.

A row has its own copy of the job's owner, name and labels, and is never deleted, so it outlives the job. It is written
in the commit that ends those attempts, which costs one row for each job, however many of its tasks have ended.
"""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

from msgspec.structs import astuple
from sqlalchemy import ColumnElement, Integer, bindparam, case, cast, func, select
from sqlalchemy.dialects.sqlite import insert

from batchctl.core import accounting
from batchctl.core.accounting import AMOUNTS, COUNTS, PEAKS, Usage
from batchctl.core.model.decision import Decision
from batchctl.store.connections import ReadConnections
from batchctl.store.prepared import Query, Row
from batchctl.store.tables import attempts, labels, submissions, usage

COLUMNS = ("job_id", "of_job", "hour", "user", "os_user", "title", *Usage.__struct_fields__)
_NAME = select(submissions.c.name).where(submissions.c.job_id == bindparam("of_job"))
_LABELS = select(func.json_group_object(labels.c.key, labels.c.value)).where(labels.c.job_id == bindparam("of_job"))
_INSERT = insert(usage).values(
    name=func.coalesce(bindparam("title"), _NAME.scalar_subquery()), labels=_LABELS.scalar_subquery()
)
ADD = _INSERT.on_conflict_do_update(
    index_elements=usage.primary_key,
    set_={
        "started_at": func.min(usage.c.started_at, _INSERT.excluded.started_at),
        **{name: func.max(usage.c[name], _INSERT.excluded[name]) for name in ("ended_at", *PEAKS)},
        **{name: usage.c[name] + _INSERT.excluded[name] for name in (*COUNTS, *AMOUNTS)},
    },
)


def _total_of(name: str) -> ColumnElement[Any]:
    if name in (*COUNTS, *AMOUNTS):
        return func.sum(usage.c[name])
    return func.min(usage.c[name]) if name == "started_at" else func.max(usage.c[name])


_SUMS = [_total_of(name) for name in Usage.__struct_fields__]
_OF_JOB = Query(select(*_SUMS).where(usage.c.job_id == bindparam("job_id")).group_by(usage.c.job_id))


class Entry(NamedTuple):
    user: str
    os_user: str | None
    key: str  # by which it is grouped
    usage: Usage


class Grouping(NamedTuple):
    column: str  # user, name or label
    label: str = ""


def rows_of(decision: Decision) -> list[Row]:
    """The values of COLUMNS for ADD, one row for each job and hour in which the decision ends attempts."""
    rows = []
    for (job_id, hour), used in accounting.usage_ended_in(decision).items():
        job = decision.jobs[job_id]
        title = job.title if job.is_internal else None
        rows.append((job_id, job_id, hour, job.user, job.os_user, title, *astuple(used)))
    return rows


class UsageQueries:
    def __init__(self, connections: ReadConnections) -> None:
        self._connections = connections

    def of_job(self, job_id: int) -> Usage:
        return next((Usage(*row) for row in self._connections.all(_OF_JOB, job_id=job_id)), Usage())

    def has_gpu_samples(self, job_id: int) -> bool:
        """Whether its first attempt that ran has any. Without NVML none has."""
        first = select(attempts.c.gpu_utilization).where(attempts.c.job_id == job_id, attempts.c.cpu_time.is_not(None))
        return any(row[0] is not None for row in self._connections.all(first.limit(1)))

    def keys_of(self, job_ids: Collection[int], grouping: Grouping) -> dict[int, str]:
        """The names, or the values of a label, of those jobs that still exist."""
        ids = select(func.json_each(json.dumps(list(job_ids))).table_valued("value"))
        if grouping.label:
            query = select(labels.c.job_id, labels.c.value).where(labels.c.key == grouping.label)
        else:
            query = select(submissions.c.job_id, submissions.c.name)
        return dict(map(tuple, self._connections.all(query.where(query.selected_columns.job_id.in_(ids)))))

    def between(self, since: float, until: float, period: float, grouping: Grouping) -> list[Entry]:
        """Rows that lie within one period are summed here. One that spans several comes alone. Blocks."""

        def period_of(time: ColumnElement[float]) -> ColumnElement[int]:
            return cast((time - since) / period, Integer)

        start, end = usage.c.started_at, usage.c.ended_at
        key = _key_of(grouping)
        is_whole = (start >= since) & (end <= until) & (period_of(start) == period_of(end))
        part = case((is_whole, period_of(end)), else_=func.printf("%d.%d", usage.c.job_id, usage.c.hour))
        query = select(usage.c.user, usage.c.os_user, key, *_SUMS).where(end > since, start <= until)
        rows = self._connections.all(query.group_by(usage.c.user, usage.c.os_user, key, part))
        return [Entry(user, os_user, key or "", Usage(*sums)) for user, os_user, key, *sums in rows]


def _key_of(grouping: Grouping) -> ColumnElement[Any]:
    if not grouping.label:
        return usage.c[grouping.column].label("grouped_by")
    pairs = func.json_each(usage.c.labels).table_valued("key", "value")
    return select(pairs.c.value).where(pairs.c.key == grouping.label).scalar_subquery().label("grouped_by")
