"""Jobs by the names that they have in Cloud Batch's service.

A job that came in another way has no row of its own here. It lies in `OWN_PARENT`, and is named for its id.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Select, Text, UpdateBase, and_, bindparam, cast, func, insert, or_, select, true

from batchctl.core.decision import Decision
from batchctl.core.records import Job
from batchctl.core.transitions import TaskState
from batchctl.store import rows
from batchctl.store.cloud_operations import Verb
from batchctl.store.prepared import Values
from batchctl.store.read_connections import ReadConnections
from batchctl.store.reader import IS_SHOWN, labels_of
from batchctl.store.tables import attempts, cloud_jobs, cloud_operations, jobs

ANY = "-"


class Parent(NamedTuple):
    project: str
    location: str

    def __str__(self) -> str:
        return f"projects/{self.project}/locations/{self.location}"

    def covers(self, other: "Parent") -> bool:
        return all(mine in (ANY, theirs) for mine, theirs in zip(self, other, strict=True))


OWN_PARENT = Parent("batchctl", "local")
OWN_PREFIX = f"{OWN_PARENT}/jobs/job-"


class Order(NamedTuple):
    by_name: bool  # or else by age
    descending: bool


@dataclass(frozen=True, slots=True)
class NamedJob:
    name: str
    job: Job
    labels: Mapping[str, str]
    deleting_since: float | None


_NAME = func.coalesce(cloud_jobs.c.name, OWN_PREFIX + cast(jobs.c.id, Text))
_DELETING_SINCE = select(func.min(cloud_operations.c.created_at)).where(
    cloud_operations.c.job_id == jobs.c.id, cloud_operations.c.verb == Verb.DELETE.value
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
_INSERT_JOB = insert(cloud_jobs)
_INSERT_OPERATION = insert(cloud_operations)


class CloudJobTable:
    def __init__(self, connections: ReadConnections) -> None:
        self._connections = connections
        self._all = connections.all

    def with_id(self, job_id: int) -> NamedJob | None:
        return next(iter(self._found(_BY_ID, id=job_id)), None)

    def with_name(self, name: str) -> NamedJob | None:
        return next(iter(self._found(_BY_NAME, name=name)), None)

    def in_parent(self, parent: Parent, order: Order, after: str | int | None, limit: int) -> list[NamedJob]:
        """`after` is a name or an id, as the order has it."""
        parts = zip((cloud_jobs.c.project, cloud_jobs.c.location), parent, strict=True)
        is_there = and_(true(), *(column == part for column, part in parts if part != ANY))
        key: Any = cloud_jobs.c.name if order.by_name else cloud_jobs.c.job_id
        if parent.covers(OWN_PARENT):
            is_there, key = or_(is_there, cloud_jobs.c.job_id.is_(None)), _NAME if order.by_name else jobs.c.id
        query = _NAMED.where(is_there, IS_SHOWN).order_by(key.desc() if order.descending else key).limit(limit)
        return self._found(query if after is None else query.where(key < after if order.descending else key > after))

    def message(self, job_id: int) -> bytes | None:
        return next((row.message for row in self._all(_MESSAGE, id=job_id)), None)

    def assigned_and_interrupted(self, job_id: int) -> tuple[int, int]:
        """How many tasks are on a node and yet to start, and how many were cancelled after they had run."""
        assigned, interrupted = self._all(_COUNTS, id=job_id)[0]
        return assigned, interrupted

    def _found(self, query: Select[Any], **parameters: object) -> list[NamedJob]:
        found = self._all(query, **parameters)
        labels = labels_of(self._connections, [row.id for row in found])
        return [NamedJob(row.name, rows.job_from(row), labels[row.id], row.deleting_since) for row in found]


def writes(decision: Decision) -> Iterator[tuple[UpdateBase, list[Values]]]:
    """A name and a request's id go into the commit that makes their job, so that no crash parts them."""
    named, requested = [], []
    for job_id, submission in decision.submissions.items():
        if (cloud := submission.cloud) is None:
            continue
        parent = {"project": cloud.project, "location": cloud.location}
        named.append({"job_id": job_id, **parent, "name": cloud.name, "message": cloud.message})
        if cloud.request_id:
            job = decision.jobs[job_id]
            request = {"verb": Verb.CREATE.value, "user": job.user, "request_id": cloud.request_id, "is_shown": False}
            times = {"created_at": job.created_at, "ended_at": job.created_at}
            requested.append({"job_id": job_id, "target": cloud.name, **request, **times})
    yield _INSERT_JOB, named
    yield _INSERT_OPERATION, requested
