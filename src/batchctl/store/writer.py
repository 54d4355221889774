"""Commits a decision: its records and its events, in one transaction."""

import hashlib
from collections.abc import Callable, Iterator
from operator import itemgetter

from sqlalchemy import Engine, ValuesBase, bindparam, exists, insert, select, update

from batchctl.core.decision import Decision
from batchctl.store import rows
from batchctl.store.rows import Values
from batchctl.store.tables import attempts, counters, events, inheritances, jobs, labels, submissions

_SET_LAST_JOB_ID = update(counters)
_INSERT_JOB = insert(jobs)
_UPDATE_JOB = update(jobs).where(jobs.c.id == bindparam("key"))
_INSERT_INHERITANCE = insert(inheritances).from_select(
    ["hash", "content"],
    select(bindparam("key"), bindparam("text")).where(~exists().where(inheritances.c.hash == bindparam("key"))),
)
_INSERT_SUBMISSION = insert(submissions)
_UPDATE_SUBMISSION = update(submissions).where(submissions.c.job_id == bindparam("key"))
_INSERT_LABEL = insert(labels)
_INSERT_ATTEMPT = insert(attempts)
_UPDATE_ATTEMPT = update(attempts).where(
    attempts.c.job_id == bindparam("key_job"),
    attempts.c.task_index == bindparam("key_task"),
    attempts.c.number == bindparam("key_number"),
)
_INSERT_EVENT = insert(events)

_Writes = Iterator[tuple[ValuesBase, list[Values]]]
_Picker = Callable[[Values], tuple[object, ...]]


class Writer:
    """The only writer of a database. One thread at a time may use it."""

    def __init__(self, engine: Engine) -> None:
        self._connection = engine.connect()
        self._compiled: dict[ValuesBase, tuple[str, _Picker]] = {}

    def commit(self, decision: Decision) -> None:
        """Returns when the decision is on disk. Blocks."""
        writes = [*_job_writes(decision), *_submission_writes(decision), *_attempt_writes(decision)]
        writes.append((_INSERT_EVENT, [rows.event_values(event) for event in decision.events]))
        with self._connection.begin():
            for statement, values in writes:
                if values:
                    self._execute(statement, values)

    def _execute(self, statement: ValuesBase, values: list[Values]) -> None:
        """Compiles each statement once and binds its values here. SQLAlchemy's binding, which our plain
        types do not need, costs more than SQLite's write."""
        if statement not in self._compiled:
            compiled = statement.compile(self._connection, column_keys=list(values[0]))
            self._compiled[statement] = compiled.string, _picker(compiled.positiontup or [])
        sql, in_order = self._compiled[statement]
        self._connection.exec_driver_sql(sql, list(map(in_order, values)))

    def close(self) -> None:
        self._connection.close()
        self._connection.engine.dispose()


def _picker(names: list[str]) -> _Picker:
    return itemgetter(*names) if len(names) > 1 else lambda row: (row[names[0]],)


def _job_writes(decision: Decision) -> _Writes:
    new = decision.submissions
    if new:
        yield _SET_LAST_JOB_ID, [{"last_job_id": max(new)}]
    yield _INSERT_JOB, [rows.new_job_values(decision.jobs[job_id]) for job_id in new]
    yield (
        _UPDATE_JOB,
        [{"key": job.id, **rows.job_values(job)} for job in decision.jobs.values() if job.id not in new],
    )


def _submission_writes(decision: Decision) -> _Writes:
    contents: dict[str, str] = {}
    submitted = []
    for job_id, submission in decision.submissions.items():
        digest = None
        if submission.inheritance:
            content = rows.to_json(submission.inheritance)
            digest = hashlib.sha256(content.encode()).hexdigest()
            contents[digest] = content
        submitted.append(
            {
                "job_id": job_id,
                "request_id": submission.request_id,
                "inheritance_hash": digest,
                "remarks": rows.to_json(submission.remarks) if submission.remarks else None,
                **rows.spec_values(submission.spec),
            }
        )
    yield _INSERT_INHERITANCE, [{"key": digest, "text": content} for digest, content in contents.items()]
    yield _INSERT_SUBMISSION, submitted
    yield (_UPDATE_SUBMISSION, [{"key": job_id, **rows.spec_values(spec)} for job_id, spec in decision.specs.items()])
    # A job that is added has no labels until the spec that replaces its first one.
    specs = {job_id: submission.spec for job_id, submission in decision.submissions.items()} | decision.specs
    yield (
        _INSERT_LABEL,
        [
            {"job_id": job_id, "key": key, "value": value}
            for job_id, spec in specs.items()
            for key, value in spec.labels.items()
        ],
    )


def _attempt_writes(decision: Decision) -> _Writes:
    new, changed = [], []
    for attempt in decision.attempts.values():
        job_id, task_index, number = attempt.id
        values = rows.attempt_values(attempt)
        if attempt.id in decision.new_attempts:
            new.append({"job_id": job_id, "task_index": task_index, "number": number, **values})
        else:
            changed.append({"key_job": job_id, "key_task": task_index, "key_number": number, **values})
    yield _INSERT_ATTEMPT, new
    yield _UPDATE_ATTEMPT, changed
