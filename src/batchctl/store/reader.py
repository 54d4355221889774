"""Every query. They see committed state only, and none waits for the writer."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Engine, Executable, bindparam, func, select, tuple_

from batchctl.core.events import Event
from batchctl.core.records import Attempt, AttemptId, Job
from batchctl.core.spec import Inheritance, JobSpec, Remarks, Submission
from batchctl.core.states import JobState, TaskState
from batchctl.store import rows
from batchctl.store.tables import attempts, counters, events, inheritances, jobs, labels, submissions
from batchctl.store.views import JobFilter, JobView, LiveRecords

_IS_LIVE = jobs.c.state.in_([state.value for state in JobState if not state.is_final])
_JOB = select(jobs).where(jobs.c.id == bindparam("id"))
_JOBS = select(jobs).where(jobs.c.id.in_(bindparam("ids", expanding=True)))
_NEWEST_JOB_ID = select(func.max(jobs.c.id))
_REQUESTED_JOB_ID = select(submissions.c.job_id).where(submissions.c.request_id == bindparam("request_id"))
_SUBMISSION = (
    select(submissions, jobs.c.user, inheritances.c.content)
    .select_from(submissions.join(jobs).outerjoin(inheritances))
    .where(submissions.c.job_id == bindparam("id"))
)
_PID = (
    select(attempts.c.pid)
    .where(attempts.c.job_id == jobs.c.id, attempts.c.task_index == 0)
    .order_by(attempts.c.number.desc())
    .limit(1)
)
_VIEWS = select(
    jobs, submissions.c.name, submissions.c.summary, submissions.c.remarks, _PID.scalar_subquery().label("pid")
).join(submissions)
_VIEW = _VIEWS.where(jobs.c.id == bindparam("id"))
_LABELS = select(labels).where(labels.c.job_id.in_(bindparam("ids", expanding=True)))
_TASK_ATTEMPTS = (
    select(attempts)
    .where(attempts.c.job_id == bindparam("id"), attempts.c.task_index == bindparam("task_index"))
    .order_by(attempts.c.number)
)


class Reader:
    """Any thread may use it: each has a connection of its own."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._connections: dict[int, Connection] = {}

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()
        self._engine.dispose()

    def live_records(self) -> LiveRecords:
        unfinished = attempts.c.state.in_([state.value for state in TaskState if not state.is_final])
        live_attempts = select(attempts).where(attempts.c.job_id.in_(select(jobs.c.id).where(_IS_LIVE)), unfinished)
        return LiveRecords(
            last_job_id=self._all(select(counters))[0].last_job_id,
            jobs=[rows.job_from(row) for row in self._all(select(jobs).where(_IS_LIVE).order_by(jobs.c.id))],
            attempts=[rows.attempt_from(row) for row in self._all(live_attempts)],
        )

    def jobs(self, job_ids: Sequence[int]) -> list[Job]:
        found = self._all(_JOB, id=job_ids[0]) if len(job_ids) == 1 else self._all(_JOBS, ids=job_ids)
        return [rows.job_from(row) for row in found]

    def newest_job_id(self) -> int | None:
        newest: int | None = self._all(_NEWEST_JOB_ID)[0][0]
        return newest

    def job_id_of_request(self, request_id: str) -> int | None:
        return next((row.job_id for row in self._all(_REQUESTED_JOB_ID, request_id=request_id)), None)

    def submission(self, job_id: int) -> Submission | None:
        for row in self._all(_SUBMISSION, id=job_id):
            return Submission(
                spec=rows.from_json(row.spec, JobSpec),
                user=row.user,
                inheritance=rows.from_json(row.content, Inheritance) if row.content else None,
                request_id=row.request_id,
                remarks=_remarks_from(row),
            )
        return None

    def view(self, job_id: int) -> JobView | None:
        return next(iter(self._views_from(self._all(_VIEW, id=job_id))), None)

    def views(self, wanted: JobFilter, limit: int) -> list[JobView]:
        """Newest first."""
        return self._views_from(self._all(_VIEWS.where(*_conditions(wanted)).order_by(jobs.c.id.desc()).limit(limit)))

    def task_attempts(self, job_id: int, task_index: int) -> list[Attempt]:
        return [rows.attempt_from(row) for row in self._all(_TASK_ATTEMPTS, id=job_id, task_index=task_index)]

    def attempts_after(self, after: AttemptId, limit: int) -> list[Attempt]:
        """Those of the same job, by task and then by number."""
        position = (attempts.c.task_index, attempts.c.number)
        query = select(attempts).where(attempts.c.job_id == after.job_id, tuple_(*position) > after[1:])
        return [rows.attempt_from(row) for row in self._all(query.order_by(*position).limit(limit))]

    def events_after(self, sequence: int, job_id: int | None, limit: int) -> list[tuple[int, Event]]:
        query = select(events).where(events.c.sequence > sequence).order_by(events.c.sequence).limit(limit)
        if job_id is not None:
            query = query.where(events.c.job_id == job_id)
        return [(row.sequence, rows.event_from(row)) for row in self._all(query)]

    def _views_from(self, found: Sequence[Any]) -> list[JobView]:
        labels_of: dict[int, dict[str, str]] = defaultdict(dict)
        for label in self._all(_LABELS, ids=[row.id for row in found]):
            labels_of[label.job_id][label.key] = label.value
        return [
            JobView(rows.job_from(row), row.name, row.summary, labels_of[row.id], _remarks_from(row), row.pid)
            for row in found
        ]

    def _all(self, query: Executable, **parameters: object) -> Sequence[Any]:
        """Reads to the end at once, since a query left open would keep seeing an old commit."""
        thread = threading.get_ident()
        if thread not in self._connections:
            self._connections[thread] = self._engine.connect()
        return self._connections[thread].execute(query, parameters).all()


def _remarks_from(row: Any) -> Remarks | None:
    return rows.from_json(row.remarks, Remarks) if row.remarks else None


def _conditions(wanted: JobFilter) -> Iterator[ColumnElement[bool]]:
    if wanted.states:
        yield jobs.c.state.in_([state.value for state in wanted.states])
    if wanted.name is not None:
        yield submissions.c.name.bool_op("GLOB")(wanted.name.replace("[!", "[^"))
    for key, value in wanted.labels.items():
        yield jobs.c.id.in_(select(labels.c.job_id).where(labels.c.key == key, labels.c.value == value))
    if wanted.user is not None:
        yield jobs.c.user == wanted.user
    if wanted.min_id is not None:
        yield jobs.c.id >= wanted.min_id
    if wanted.max_id is not None:
        yield jobs.c.id <= wanted.max_id
