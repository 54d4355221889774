"""Deletes jobs, and keeps just enough of each that its deletion changes nothing else.

Its record stays while its pipeline has a job, while a job names it in `after`, and while the job that it retried is
known. The record holds no spec and no secret. Its `request_id` stays for a day, so that a late repeat runs nothing.
"""

import time
from collections.abc import Collection
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    bindparam,
    case,
    delete,
    exists,
    func,
    insert,
    literal,
    select,
    tuple_,
    update,
)

from batchctl.core.model.records import Job, JobKind
from batchctl.serialization import from_json, to_json
from batchctl.store import rows
from batchctl.store.connections import ReadConnections
from batchctl.store.prepared import Query
from batchctl.store.tables import (
    deleted_jobs,
    deleted_requests,
    dependencies,
    endings,
    inheritances,
    jobs,
    list_uses,
    submissions,
    swept_jobs,
    swept_lists,
)

REQUESTS_KEPT_FOR = 24 * 3600.0
REQUESTER = func.coalesce(submissions.c.requested_by, jobs.c.user)
TITLE = case(
    (jobs.c.kind == JobKind.BATCH.value, func.printf("job %d", jobs.c.id)), else_=jobs.c.kind + " " + jobs.c.owner
)

_ROWS_A_STEP = 2000
_RECORD = Query(select(deleted_jobs.c.record).where(deleted_jobs.c.id == bindparam("id")))
_REQUESTED = Query(
    select(deleted_requests.c.title).where(
        deleted_requests.c.user == bindparam("user"),
        deleted_requests.c.request_id == bindparam("request_id"),
        deleted_requests.c.deleted_at > bindparam("since"),
    )
)


class DeletedJob(NamedTuple):
    job: Job
    name: str


class DeletedJobs:
    def __init__(self, connections: ReadConnections) -> None:
        self._all = connections.all

    def find(self, job_id: int) -> Job | None:
        return next((from_json(row.record, Job) for row in self._all(_RECORD, id=job_id)), None)

    def of_pipeline(self, pipeline_id: int) -> list[DeletedJob]:
        found = self._all(select(deleted_jobs).where(deleted_jobs.c.pipeline_id == pipeline_id))
        return [DeletedJob(from_json(row.record, Job), row.name) for row in found]

    def made_by_request(self, request_id: str, user: str) -> str | None:
        """The title, such as "job 7", of what this request made, if that was deleted in the last day."""
        found = self._all(_REQUESTED, request_id=request_id, user=user, since=time.time() - REQUESTS_KEPT_FOR)
        return next((row.title for row in found), None)


def delete_jobs(connection: Connection, job_ids: Collection[int]) -> None:
    """Deletes their rows, with their secrets. Their attempts and lists may be large, and are queued for the sweep."""
    run = connection.execute
    _remember(connection, job_ids, time.time())
    inherited = set(run(select(submissions.c.inheritance_hash).where(submissions.c.job_id.in_(job_ids))).scalars())
    run(insert(swept_lists).from_select(["hash"], select(list_uses.c.hash).where(list_uses.c.job_id.in_(job_ids))))
    run(insert(swept_jobs).from_select(["job_id"], select(jobs.c.id).where(jobs.c.id.in_(job_ids))))
    run(update(endings).where(endings.c.job_id.in_(job_ids)).values(is_deleted=True, log_bytes=0))
    run(delete(jobs).where(jobs.c.id.in_(job_ids)))
    is_in_use = exists().where(submissions.c.inheritance_hash == inheritances.c.hash)
    run(delete(inheritances).where(inheritances.c.hash.in_(inherited), ~is_in_use))


def _remember(connection: Connection, job_ids: Collection[int], now: float) -> None:
    """Copies what is to be kept, while the jobs' rows are still there."""
    of_them = jobs.c.id.in_(job_ids)
    pipeline_id = submissions.c.pipeline_id
    is_needed = _is_needed(jobs.c.id, pipeline_id, jobs.c.retry_of)
    needed = select(jobs, pipeline_id, submissions.c.name).join(submissions).where(of_them, is_needed)
    for row in connection.execute(needed).all():
        keys = {"id": row.id, "retry_of": row.retry_of, "pipeline_id": row.pipeline_id}
        connection.execute(insert(deleted_jobs), {**keys, "name": row.name, "record": to_json(rows.job_from(row))})
    requests = select(REQUESTER, submissions.c.request_id, TITLE, literal(now)).join_from(jobs, submissions)
    connection.execute(
        insert(deleted_requests)
        .prefix_with("OR REPLACE")
        .from_select(deleted_requests.c.keys(), requests.where(of_them, submissions.c.request_id.is_not(None)))
    )


def forget_records(connection: Connection) -> bool:
    """Removes some that are no longer needed. Returns whether it found any."""
    is_needed = _is_needed(deleted_jobs.c.id, deleted_jobs.c.pipeline_id, deleted_jobs.c.retry_of)
    some = select(deleted_jobs.c.id).where(~is_needed).limit(_ROWS_A_STEP).correlate(None)
    return connection.execute(delete(deleted_jobs).where(deleted_jobs.c.id.in_(some))).rowcount > 0


def forget_requests(connection: Connection) -> bool:
    """Removes some that have expired. Returns whether there may be more."""
    key = deleted_requests.c["user", "request_id"]
    some = select(*key).where(deleted_requests.c.deleted_at <= time.time() - REQUESTS_KEPT_FOR).limit(_ROWS_A_STEP)
    return connection.execute(delete(deleted_requests).where(tuple_(*key).in_(some))).rowcount == _ROWS_A_STEP


def _is_needed(
    job_id: ColumnElement[Any], pipeline_id: ColumnElement[Any], retry_of: ColumnElement[Any]
) -> ColumnElement[bool]:
    # Aliases, as the outer query reads the same tables.
    member, retried, retried_and_deleted = submissions.alias(), jobs.alias(), deleted_jobs.alias()
    return (
        exists().where(member.c.pipeline_id == pipeline_id)
        | exists().where(dependencies.c.other_id == job_id)
        | exists().where(retried.c.id == retry_of)
        | exists().where(retried_and_deleted.c.id == retry_of)
    )
