"""Commits a decision: its records and its events, in one transaction."""

import hashlib
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from sqlalchemy import Connection, Text, UpdateBase, bindparam, delete, exists, insert, select, update
from sqlalchemy.dialects import sqlite
from sqlalchemy.exc import DBAPIError

from batchctl.core.model.decision import Decision
from batchctl.core.model.records import Attempt
from batchctl.spec.limits import FIRES
from batchctl.store import deleted_jobs, event_log, prepared, rows, usage
from batchctl.store.prepared import Row, Values, driver_of
from batchctl.store.tables import (
    attempts,
    counters,
    dependencies,
    drains,
    endings,
    event_runs,
    fires,
    inheritances,
    jobs,
    labels,
    limits,
    list_chunks,
    list_uses,
    metadata,
    pools,
    prefetched_jobs,
    recent_use,
    resources,
    schedules,
    services,
    submissions,
    swept_jobs,
    swept_lists,
)

_KEY = bindparam("key", type_=Text)
_UPDATE_COUNTERS = update(counters)
_INSERT_JOB = sqlite.insert(jobs)
# Not OR REPLACE, which would delete the rows that refer to the job.
_PUT_JOB = _INSERT_JOB.on_conflict_do_update(
    index_elements=jobs.primary_key,
    set_={name: _INSERT_JOB.excluded[name] for name in rows.JOB_COLUMNS if name != "id"},
)
_UPDATE_JOB = update(jobs).where(jobs.c.id == bindparam("key"))
_INSERT_INHERITANCE = insert(inheritances).from_select(
    ["hash", "content"], select(_KEY, bindparam("text")).where(~exists().where(inheritances.c.hash == _KEY))
)
_DELETE_LIST = delete(list_chunks).where(list_chunks.c.hash == _KEY)
_INSERT_CHUNK = insert(list_chunks)
_INSERT_LIST_USE = insert(list_uses).prefix_with("OR REPLACE")
_INSERT_SUBMISSION = insert(submissions)
_UPDATE_SUBMISSION = update(submissions).where(submissions.c.job_id == bindparam("key"))
# A spec is written again when its job's inputs have been listed.
_INSERT_LABEL = insert(labels).prefix_with("OR REPLACE")
_INSERT_DEPENDENCY = insert(dependencies).prefix_with("OR REPLACE")
_PUT_ATTEMPT = insert(attempts).prefix_with("OR REPLACE")
_DELETE_RESOURCE = delete(resources).where(resources.c.name == _KEY)
_INSERT_RESOURCE = insert(resources)
_DELETE_DRAIN = delete(drains).where(drains.c.node == _KEY)
_INSERT_DRAIN = insert(drains)
_DELETE_LIMIT = delete(limits).where(limits.c.user == _KEY)
_INSERT_LIMIT = insert(limits)
_PUT_RECENT_USE = insert(recent_use).prefix_with("OR REPLACE")
_DELETE_POOL = delete(pools).where(pools.c.job_id == bindparam("key"))
_INSERT_POOL = insert(pools)
_PUT_SCHEDULE = insert(schedules).prefix_with("OR REPLACE")
_DELETE_SCHEDULE = delete(schedules).where(schedules.c.id == bindparam("key"))
_PUT_FIRE = insert(fires).prefix_with("OR REPLACE")
_DELETE_FIRES = delete(fires).where(fires.c.schedule_id == bindparam("key"), fires.c.number <= bindparam("last"))
_DELETE_SERVICE = delete(services).where(services.c.name == _KEY)
_INSERT_SERVICE = insert(services)
_PUT_PREFETCHED_JOB = insert(prefetched_jobs).prefix_with("OR REPLACE")
_DELETE_PREFETCHED_JOB = delete(prefetched_jobs).where(prefetched_jobs.c.job_id == bindparam("key"))
_INSERT_ENDING = insert(endings)
_INSERT_RUN = insert(event_runs)
_INSERTS = {name: insert(table) for name, table in metadata.tables.items()}
_MOST_JOBS_STAGED = 64

_Writes = Iterator[tuple[UpdateBase, list[Values]]]


class Writer:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._driver = driver_of(connection)
        self._staged: Decision | None = None

    def stage(self, decision: Decision) -> None:
        """Runs the statements of a small decision, so that `commit` has only the disk to wait for. It must follow.

        This waits for no lock. If a statement fails, `commit` starts again. The many attempts of an array are left to
        `commit` too: they take few statements, which would hold up other callers for long.
        """
        if len(decision.attempts) <= len(decision.jobs) <= _MOST_JOBS_STAGED and not _needs_sqlalchemy(decision):
            with suppress(DBAPIError), prepared.rolled_back_on_error(self._driver):
                # `_write` reads first, and SQLite does not wait for the lock in a transaction that has read.
                prepared.run(self._driver, "BEGIN DEFERRED")
                self._write(decision)
                self._staged = decision

    def commit(self, decision: Decision) -> None:
        """Returns when the decision is on disk. Blocks."""
        staged, self._staged = self._staged, None
        if _needs_sqlalchemy(decision):
            with self._connection.begin():
                self._write(decision)
            return
        with prepared.rolled_back_on_error(self._driver):
            if staged is not decision:
                prepared.begin(self._driver)
                self._write(decision)
            prepared.run(self._driver, "COMMIT")

    def probe(self) -> None:
        """Commits something that changes nothing, to find out whether commits work."""
        with self._connection.begin():
            for step in (1, -1):  # SQLite skips the write of a page that stays the same.
                self._connection.execute(update(counters).values(last_job_id=counters.c.last_job_id + step))

    def _write(self, decision: Decision) -> None:
        runs = event_log.runs_of(decision.events, event_log.last_sequence(self._driver))
        self._execute(_PUT_JOB, rows.JOB_COLUMNS, list(map(rows.job_row, decision.jobs.values())))
        for digest, chunks in decision.lists.items():
            self._store_once(digest, chunks)
        for statement, values in _writes(decision):
            if values:
                self._execute(statement, tuple(values[0]), [tuple(row.values()) for row in values])
        self._execute(_PUT_ATTEMPT, rows.ATTEMPT_COLUMNS, list(map(rows.attempt_row, decision.attempts.values())))
        self._execute(usage.ADD, usage.COLUMNS, usage.rows_of(decision))
        self._execute(_INSERT_RUN, event_log.COLUMNS, list(runs))
        if decision.deleted:
            self._delete(decision.deleted)

    def _store_once(self, digest: str, chunks: list[bytes]) -> None:
        if not self._connection.scalar(select(exists().where(list_uses.c.hash == digest))):
            self._execute(_DELETE_LIST, ["key"], [(digest,)])  # One that is no longer in use may be half swept.
            self._execute(_INSERT_CHUNK, ["hash", "number", "content"], [(digest, *one) for one in enumerate(chunks)])

    def _delete(self, job_ids: Collection[int]) -> None:
        """Their secrets go at once. What may be large is left for `Pruner`."""
        run, now = self._connection.execute, time.time()
        deleted_jobs.remember(self._connection, job_ids, now)
        inherited = set(run(select(submissions.c.inheritance_hash).where(submissions.c.job_id.in_(job_ids))).scalars())
        run(insert(swept_lists).from_select(["hash"], select(list_uses.c.hash).where(list_uses.c.job_id.in_(job_ids))))
        run(insert(swept_jobs).from_select(["job_id"], select(jobs.c.id).where(jobs.c.id.in_(job_ids))))
        run(update(endings).where(endings.c.job_id.in_(job_ids)).values(is_deleted=True, log_bytes=0))
        run(delete(jobs).where(jobs.c.id.in_(job_ids)))
        is_in_use = exists().where(submissions.c.inheritance_hash == inheritances.c.hash)
        run(delete(inheritances).where(inheritances.c.hash.in_(inherited), ~is_in_use))

    def _execute(self, statement: UpdateBase, names: Sequence[str], values: list[Row]) -> None:
        if values:
            prepared.write(self._driver, statement, names, values)


def _needs_sqlalchemy(decision: Decision) -> bool:
    """SQLAlchemy would roll back a transaction that the driver has begun, to begin one of its own."""
    return bool(decision.lists or decision.deleted)


def _writes(decision: Decision) -> _Writes:
    """The rows of one statement have the same keys, in the same order. Rows for what has not changed are not built."""
    yield from _job_writes(decision)
    if decision.submissions or decision.specs:
        yield from _submission_writes(decision)
        yield from _spec_writes(decision)
    if prefetched := decision.prefetched_jobs.items():
        yield _DELETE_PREFETCHED_JOB, [{"key": job_id} for job_id, slot in prefetched if not slot]
        yield _PUT_PREFETCHED_JOB, [{"job_id": n, "slot": rows.to_json(slot)} for n, slot in prefetched if slot]
    if decision.schedules:
        yield from _schedule_writes(decision)
    if decision.pools or decision.services:
        yield from _pool_and_service_writes(decision)
    if decision.totals or decision.drains or decision.limits or decision.recent_use:
        yield from _scheduler_writes(decision)
    for table, row in decision.extra_rows:
        yield _INSERTS[table], [row]


def _job_writes(decision: Decision) -> _Writes:
    new = decision.submissions
    internal = {job.id for job in decision.jobs.values() if job.is_internal}
    if ids := new.keys() - internal:
        yield _UPDATE_COUNTERS, [{"last_job_id": max(ids)}]
    if ids := new.keys() & internal:
        yield _UPDATE_COUNTERS, [{"last_pool_id": -min(ids)}]
    yield _UPDATE_JOB, [{"key": old_id, "retried_by": new_id} for old_id, new_id in decision.retried.items()]
    ended = (job for job in decision.jobs.values() if job.state.is_final)
    yield _INSERT_ENDING, [{"job_id": job.id, "ended_at": job.ended_at, "is_deleted": False} for job in ended]
    if internal:
        workers = (one for one in decision.attempts.values() if one.id.job_id in internal and one.state.is_final)
        yield _INSERT_ENDING, list(map(_ending_of_worker, workers))


def _ending_of_worker(worker: Attempt) -> Values:
    job_id, number, _ = worker.id
    return {"job_id": job_id, "worker": number, "ended_at": worker.ended_at, "is_deleted": True}


def _submission_writes(decision: Decision) -> _Writes:
    contents: dict[str, str] = {}
    submitted = []
    inheritance = digest = None
    for job_id, submission in decision.submissions.items():
        if submission.inheritance != inheritance:  # The jobs of a pipeline share one, which can be a megabyte.
            inheritance, digest = submission.inheritance, None
            if inheritance:
                content = rows.to_json(inheritance)
                digest = hashlib.sha256(content.encode()).hexdigest()
                contents[digest] = content
        submitted.append(
            {
                "job_id": job_id,
                "request_id": submission.request_id,
                "requested_by": submission.requested_by,
                "inheritance_hash": digest,
                "remarks": rows.to_json(submission.annotations) if submission.annotations else None,
                "subset": rows.subset_json(submission.subset),
                **rows.spec_values(submission.spec),
            }
        )
    yield _INSERT_INHERITANCE, [{"key": digest, "text": content} for digest, content in contents.items()]
    yield _INSERT_SUBMISSION, submitted
    yield _UPDATE_SUBMISSION, [{"key": job_id, **rows.spec_values(spec)} for job_id, spec in decision.specs.items()]


def _spec_writes(decision: Decision) -> _Writes:
    # A job that is added has no labels, lists or dependencies until the spec that replaces its first one.
    specs = {job_id: submission.spec for job_id, submission in decision.submissions.items()} | decision.specs
    labelled, used, awaited = [], [], []
    for job_id, spec in specs.items():
        labelled += [{"job_id": job_id, "key": key, "value": value} for key, value in spec.labels.items()]
        hashes = {spec.inputs, spec.task_env, spec.calls, spec.snapshot, spec.workdir_tree, spec.input_tree}
        used += [{"job_id": job_id, "hash": digest} for digest in hashes if digest]
        awaited += [{"job_id": job_id, "other_id": other} for other in {one.job_id for one in spec.policy.after}]
    yield _INSERT_LABEL, labelled
    yield _INSERT_DEPENDENCY, awaited
    yield _INSERT_LIST_USE, used


def _pool_and_service_writes(decision: Decision) -> _Writes:
    yield _DELETE_POOL, [{"key": job_id} for job_id in decision.pools]
    yield _INSERT_POOL, [{"job_id": n, "record": rows.to_json(pool)} for n, pool in decision.pools.items() if pool]
    yield _DELETE_SERVICE, [{"key": name} for name in decision.services]
    yield (
        _INSERT_SERVICE,
        [{"name": one.name, "record": rows.to_json(one)} for one in decision.services.values() if one],
    )


def _scheduler_writes(decision: Decision) -> _Writes:
    totals = decision.totals
    yield _DELETE_RESOURCE, [{"key": name} for name in totals]
    yield _INSERT_RESOURCE, [{"name": name, "total": total} for name, total in totals.items() if total is not None]
    yield _DELETE_DRAIN, [{"key": node} for node in decision.drains]
    yield _INSERT_DRAIN, [{"node": node, "deadline": one.deadline} for node, one in decision.drains.items() if one]
    yield _DELETE_LIMIT, [{"key": user} for user in decision.limits]
    yield _INSERT_LIMIT, [{"user": user, "record": rows.to_json(one)} for user, one in decision.limits.items() if one]
    yield _PUT_RECENT_USE, [{"user": user, **use._asdict()} for user, use in decision.recent_use.items()]


def _schedule_writes(decision: Decision) -> _Writes:
    kept = [schedule for schedule in decision.schedules.values() if schedule]
    removed = [schedule_id for schedule_id, schedule in decision.schedules.items() if not schedule]
    yield _PUT_SCHEDULE, [{"id": one.id, "record": rows.to_json(one)} for one in kept]
    yield (
        _PUT_FIRE,
        [{"schedule_id": n, "number": one.number, "record": rows.to_json(one)} for n, one in decision.fires],
    )
    yield _DELETE_FIRES, [{"key": n, "last": one.number - FIRES} for n, one in decision.fires]
    yield _DELETE_FIRES, [{"key": n, "last": rows.LARGEST_INTEGER} for n in removed]
    yield _DELETE_SCHEDULE, [{"key": n} for n in removed]
