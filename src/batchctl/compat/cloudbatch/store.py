"""Reads and writes Cloud Batch's two tables: the names of jobs, and the operations on them.

A job that was submitted through another API has no row here. It is listed in `OWN_PARENT`, and named for its id.
"""

from collections.abc import Collection, Mapping
from enum import StrEnum, auto
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import asdict, replace
from sqlalchemy import (
    ColumnElement,
    Executable,
    Select,
    Text,
    and_,
    bindparam,
    cast,
    delete,
    exists,
    false,
    func,
    insert,
    or_,
    select,
    true,
    update,
)

from batchctl.compat.cloudbatch.names import ANY, OWN_PARENT, OWN_PREFIX, Parent
from batchctl.core.model.records import Job
from batchctl.core.model.transitions import TaskState
from batchctl.core.state.state import State
from batchctl.store import rows
from batchctl.store.reader import IS_SHOWN, labels_of
from batchctl.store.store import Store
from batchctl.store.tables import attempts, cloud_jobs, jobs
from batchctl.store.tables import cloud_operations as operations


class Order(NamedTuple):
    by_name: bool  # or else by age
    descending: bool


class Verb(StrEnum):
    CREATE = auto()  # It is done at once, and stored only for its request id.
    CANCEL = auto()
    DELETE = auto()


class NewJob(Struct, frozen=True):
    """What `CreateJob` says of a job beside its spec."""

    parent: Parent
    job_id: str  # the last part of its name
    request_id: str | None
    message: bytes  # stored only to be returned

    @property
    def name(self) -> str:
        return f"{self.parent}/jobs/{self.job_id}"

    def add_rows(self, state: State, job_id: int) -> None:
        """Adds to the commit that creates the job, so that no crash leaves it without its name or request id."""
        job, extra_rows = state.decision.jobs[job_id], state.decision.extra_rows
        values = {"job_id": job_id, **self.parent._asdict(), "name": self.name, "message": self.message}
        extra_rows.append((cloud_jobs.name, values))
        if self.request_id:
            now = job.created_at
            creation = Operation(Verb.CREATE, job_id, self.name, job.user, self.request_id, now, now, is_shown=False)
            extra_rows.append((operations.name, creation.values()))


class NamedJob(Struct, frozen=True):
    name: str
    job: Job
    labels: Mapping[str, str]
    deleting_since: float | None


class Operation(Struct, frozen=True):
    verb: Verb
    job_id: int
    target: str  # the job's name
    user: str
    request_id: str | None
    created_at: float
    ended_at: float | None = None
    is_shown: bool = True
    id: int = 0  # The table assigns it.

    @property
    def parent(self) -> str:
        return self.target.rpartition("/jobs/")[0]

    def values(self) -> dict[str, object]:
        return {name: value for name, value in asdict(self).items() if name != "id"} | {"verb": self.verb.value}


_NAME = func.coalesce(cloud_jobs.c.name, OWN_PREFIX + cast(jobs.c.id, Text))
_DELETING_SINCE = select(func.min(operations.c.created_at)).where(
    operations.c.job_id == jobs.c.id, operations.c.verb == Verb.DELETE.value
)
_NAMED = select(jobs, _NAME.label("name"), _DELETING_SINCE.scalar_subquery().label("deleting_since")).outerjoin(
    cloud_jobs
)
_BY_ID = _NAMED.where(jobs.c.id == bindparam("id"))
_BY_NAME = _NAMED.where(cloud_jobs.c.name == bindparam("name"))
_MESSAGE = select(cloud_jobs.c.message).where(cloud_jobs.c.job_id == bindparam("id"))
_HAS_RUN = attempts.c.started_at.is_not(None) | (attempts.c.number > 0)
_COUNTS = select(
    func.count().filter(attempts.c.state == TaskState.ASSIGNED.value),
    func.count().filter(attempts.c.state == TaskState.CANCELLED.value, _HAS_RUN),
).where(attempts.c.job_id == bindparam("id"))


class JobTable:
    def __init__(self, store: Store) -> None:
        self._reading = store.reading

    def with_id(self, job_id: int) -> NamedJob | None:
        return next(iter(self._found(_BY_ID, id=job_id)), None)

    def with_name(self, name: str) -> NamedJob | None:
        return next(iter(self._found(_BY_NAME, name=name)), None)

    def in_parent(self, parent: Parent, order: Order, after: str | int | None, limit: int) -> list[NamedJob]:
        """`after` is a name or an id, according to the order."""
        parts = zip((cloud_jobs.c.project, cloud_jobs.c.location), parent, strict=True)
        is_in_parent = and_(true(), *(column == part for column, part in parts if part != ANY))
        key: Any = cloud_jobs.c.name if order.by_name else cloud_jobs.c.job_id
        if parent.covers(OWN_PARENT):  # It also holds the jobs that have no row in `cloud_jobs`.
            is_in_parent = or_(is_in_parent, cloud_jobs.c.job_id.is_(None))
            key = _NAME if order.by_name else jobs.c.id
        query = _NAMED.where(is_in_parent, IS_SHOWN)
        if after is not None:
            query = query.where(key < after if order.descending else key > after)
        return self._found(query.order_by(key.desc() if order.descending else key).limit(limit))

    def message(self, job_id: int) -> bytes | None:
        return next((row.message for row in self._reading.all(_MESSAGE, id=job_id)), None)

    def assigned_and_interrupted(self, job_id: int) -> tuple[int, int]:
        """How many tasks are on a node and yet to start, and how many were cancelled after they had run."""
        assigned, interrupted = self._reading.all(_COUNTS, id=job_id)[0]
        return assigned, interrupted

    def _found(self, query: Select[Any], **parameters: object) -> list[NamedJob]:
        found = self._reading.all(query, **parameters)
        labels = labels_of(self._reading, [row.id for row in found])
        return [NamedJob(row.name, rows.job_from(row), labels[row.id], row.deleting_since) for row in found]


class OperationTable:
    """The methods that write must run in `CommitLoop.write`."""

    def __init__(self, store: Store) -> None:
        self._writing = store.writing
        self._reading = store.reading

    def with_id(self, operation_id: int) -> Operation | None:
        return next(iter(self._where(operations.c.id == operation_id)), None)

    def of_request(self, request_id: str) -> list[Operation]:
        return self._where(operations.c.request_id == request_id)

    def unfinished(self) -> list[Operation]:
        return self._where(operations.c.ended_at.is_(None))

    def shown_in(self, parent: str, done: Collection[bool], after: int, limit: int) -> list[Operation]:
        """Oldest first."""
        prefix, is_done = f"{parent}/jobs/", operations.c.ended_at.is_not(None)
        is_there = operations.c.target.between(prefix, f"{prefix}~")
        is_wanted = or_(false(), *(is_done if one else ~is_done for one in done))
        return self._where(operations.c.is_shown, is_there, is_wanted, operations.c.id > after, limit=limit)

    def add(self, operation: Operation) -> Operation:
        with self._writing.begin():
            added = self._writing.execute(insert(operations), operation.values())
        return replace(operation, id=added.lastrowid)

    def end(self, operation_id: int, now: float) -> None:
        self._commit(update(operations).where(operations.c.id == operation_id).values(ended_at=now))

    def hide(self, operation_id: int) -> None:
        self._commit(update(operations).where(operations.c.id == operation_id).values(is_shown=False))

    def prune(self, now: float, kept_for: float) -> None:
        """A creation is kept while its job exists, and expires from the time when the job is first found deleted."""
        is_first_time = (operations.c.verb == Verb.CREATE.value) & (operations.c.ended_at == operations.c.created_at)
        has_job = exists().where(jobs.c.id == operations.c.job_id)
        self._commit(
            update(operations).where(is_first_time, ~has_job).values(ended_at=now),
            delete(operations).where(operations.c.ended_at < now - kept_for, ~is_first_time),
        )

    def _commit(self, *statements: Executable) -> None:
        with self._writing.begin():
            for statement in statements:
                self._writing.execute(statement)

    def _where(self, *conditions: ColumnElement[Any], limit: int | None = None) -> list[Operation]:
        found = self._reading.all(select(operations).where(*conditions).order_by(operations.c.id).limit(limit))
        return [Operation(**row._asdict() | {"verb": Verb(row.verb)}) for row in found]
