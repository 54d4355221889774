"""Commits a decision: its records and its events, in one transaction."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress

from sqlalchemy import Connection, Text, UpdateBase, bindparam, delete, exists, insert, select, update
from sqlalchemy.dialects import sqlite
from sqlalchemy.exc import DBAPIError

from batchctl.core.model.decision import Decision
from batchctl.core.model.declared import Schedule
from batchctl.core.model.records import Attempt
from batchctl.serialization import to_json
from batchctl.spec.limits import FIRES
from batchctl.store import deleted_jobs, event_log, prepared, rows, usage
from batchctl.store.prepared import Row, Values, driver_of
from batchctl.store.tables import (
    DECLARED,
    attempts,
    counters,
    dependencies,
    drains,
    endings,
    event_runs,
    inheritances,
    jobs,
    labels,
    list_chunks,
    list_uses,
    metadata,
    prefetched_jobs,
    recent_use,
    resources,
    schedule_fires,
    submissions,
    user_limits,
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
_DELETE_LIMIT = delete(user_limits).where(user_limits.c.user == _KEY)
_INSERT_LIMIT = insert(user_limits)
_PUT_RECENT_USE = insert(recent_use).prefix_with("OR REPLACE")
_PUT_DECLARED = {kind: insert(table).prefix_with("OR REPLACE") for kind, table in DECLARED.items()}
_DELETE_DECLARED = {kind: delete(table).where(table.c[0] == bindparam("key")) for kind, table in DECLARED.items()}
_PUT_FIRE = insert(schedule_fires).prefix_with("OR REPLACE")
_DELETE_FIRES = delete(schedule_fires).where(
    schedule_fires.c.schedule_id == bindparam("key"), schedule_fires.c.number <= bindparam("last")
)
_PUT_PREFETCHED_JOB = insert(prefetched_jobs).prefix_with("OR REPLACE")
_DELETE_PREFETCHED_JOB = delete(prefetched_jobs).where(prefetched_jobs.c.job_id == bindparam("key"))
_INSERT_ENDING = insert(endings)
_INSERT_RUN = insert(event_runs)
_INSERTS = {name: insert(table) for name, table in metadata.tables.items()}
_MOST_JOBS_STAGED = 64


class Writer:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._driver = driver_of(connection)
        self._staged: Decision | None = None

    def commit(self, decision: Decision) -> None:
        """Returns when the decision is on disk. Blocks."""
        is_staged = self._staged is decision
        self._staged = None
        if _needs_sqlalchemy(decision):
            with self._connection.begin():
                self._write(decision)
            return
        with prepared.rolled_back_on_error(self._driver):
            if not is_staged:
                prepared.begin(self._driver)
                self._write(decision)
            prepared.run(self._driver, "COMMIT")

    def _write(self, decision: Decision) -> None:
        """Runs all the statements of a decision. The conditions only save time."""
        last_sequence = event_log.last_sequence(self._driver)
        self._write_jobs(decision)
        for digest, chunks in decision.lists.items():
            self._write_list(digest, chunks)
        if decision.submissions or decision.specs:
            self._write_submissions(decision)
            self._write_labels_and_references(decision)
        self._write_attempts(decision)
        self._execute(_INSERT_RUN, event_log.COLUMNS, list(event_log.runs_of(decision.events, last_sequence)))

        if decision.declared:
            self._write_declared_objects(decision)
        if decision.totals or decision.drains or decision.limits or decision.recent_use:
            self._write_scheduler_records(decision)
        for table, row in decision.extra_rows:
            self._put(_INSERTS[table], [row])
        if decision.deleted:
            deleted_jobs.delete_jobs(self._connection, decision.deleted)

    def _write_jobs(self, decision: Decision) -> None:
        changed = decision.jobs.values()
        self._execute(_PUT_JOB, rows.JOB_COLUMNS, [rows.job_row(job) for job in changed])
        ended = [job for job in changed if job.state.is_final]
        self._put(_INSERT_ENDING, [{"job_id": job.id, "ended_at": job.ended_at, "is_deleted": False} for job in ended])
        if prefetched := decision.prefetched_jobs.items():
            self._put(_DELETE_PREFETCHED_JOB, [{"key": job_id} for job_id, slot in prefetched if not slot])
            self._put(
                _PUT_PREFETCHED_JOB,
                [{"job_id": job_id, "slot": to_json(slot)} for job_id, slot in prefetched if slot],
            )

    def _write_submissions(self, decision: Decision) -> None:
        texts: dict[str, str] = {}  # of inheritances, by their hashes
        submitted: list[Values] = []
        inheritance = digest = None
        for job_id, submission in decision.submissions.items():
            if submission.inheritance != inheritance:  # The jobs of a pipeline share one, which can be a megabyte.
                inheritance = submission.inheritance
                digest = None
                if inheritance:
                    text = to_json(inheritance)
                    digest = hashlib.sha256(text.encode()).hexdigest()
                    texts[digest] = text
            submitted.append(rows.submission_values(job_id, submission, digest))
        self._put(_INSERT_INHERITANCE, [{"key": digest, "text": text} for digest, text in texts.items()])
        self._put(_INSERT_SUBMISSION, submitted)
        self._put(_UPDATE_SUBMISSION, [{"key": key, **rows.spec_values(spec)} for key, spec in decision.specs.items()])
        self._put(_UPDATE_JOB, [{"key": old_id, "retried_by": new_id} for old_id, new_id in decision.retried.items()])

        if ids := [job_id for job_id in decision.submissions if not decision.jobs[job_id].is_internal]:
            self._put(_UPDATE_COUNTERS, [{"last_job_id": max(ids)}])
        if ids := [job_id for job_id in decision.submissions if decision.jobs[job_id].is_internal]:
            self._put(_UPDATE_COUNTERS, [{"last_internal_id": min(ids)}])

    def _write_labels_and_references(self, decision: Decision) -> None:
        """The rows that let queries find a job by its labels, by the lists that it uses, and by what it waits for."""
        # SkyPilot's AddJob makes a job with none of these. They come with the spec that replaces its first one.
        specs = {job_id: submission.spec for job_id, submission in decision.submissions.items()} | decision.specs
        labelled, used, awaited = [], [], []
        for job_id, spec in specs.items():
            labelled += [{"job_id": job_id, "key": key, "value": value} for key, value in spec.labels.items()]
            hashes = {spec.inputs, spec.task_env, spec.calls, spec.snapshot, spec.workdir_tree, spec.input_tree}
            used += [{"job_id": job_id, "hash": digest} for digest in hashes if digest]
            others = {dependency.job_id for dependency in spec.policy.after}
            awaited += [{"job_id": job_id, "other_id": other} for other in others]
        self._put(_INSERT_LABEL, labelled)
        self._put(_INSERT_DEPENDENCY, awaited)
        self._put(_INSERT_LIST_USE, used)

    def _write_attempts(self, decision: Decision) -> None:
        changed = decision.attempts.values()
        self._execute(_PUT_ATTEMPT, rows.ATTEMPT_COLUMNS, [rows.attempt_row(attempt) for attempt in changed])
        self._execute(usage.ADD, usage.COLUMNS, usage.rows_of(decision))
        if internal_ids := {job.id for job in decision.jobs.values() if job.is_internal}:
            # An internal job may never end, so retention takes its workers one by one.
            ended = [attempt for attempt in changed if attempt.id.job_id in internal_ids and attempt.state.is_final]
            self._put(_INSERT_ENDING, [_ending_of_worker(worker) for worker in ended])

    def _write_list(self, digest: str, chunks: list[bytes]) -> None:
        """Stores a list, unless a job uses it already. So this must come before the new jobs' references."""
        if not self._connection.scalar(select(exists().where(list_uses.c.hash == digest))):
            self._put(_DELETE_LIST, [{"key": digest}])  # One that is no longer in use may be half swept.
            numbered = [(digest, number, chunk) for number, chunk in enumerate(chunks)]
            self._execute(_INSERT_CHUNK, ("hash", "number", "content"), numbered)

    def _write_declared_objects(self, decision: Decision) -> None:
        for (kind, key), record in decision.declared.items():
            if record is None:
                self._put(_DELETE_DECLARED[kind], [{"key": key}])
            else:
                self._put(_PUT_DECLARED[kind], [{DECLARED[kind].c[0].name: key, "record": to_json(record)}])
        self._write_fires(decision)

    def _write_fires(self, decision: Decision) -> None:
        """A schedule keeps only its latest fires, and they are removed with it."""
        for schedule_id, fire in decision.fires:
            self._put(_PUT_FIRE, [{"schedule_id": schedule_id, "number": fire.number, "record": to_json(fire)}])
            self._put(_DELETE_FIRES, [{"key": schedule_id, "last": fire.number - FIRES}])
        for (kind, key), record in decision.declared.items():
            if kind is Schedule and record is None:
                self._put(_DELETE_FIRES, [{"key": key, "last": rows.LARGEST_INTEGER}])

    def _write_scheduler_records(self, decision: Decision) -> None:
        for name, total in decision.totals.items():
            self._put(_DELETE_RESOURCE, [{"key": name}])
            if total is not None:
                self._put(_INSERT_RESOURCE, [{"name": name, "total": total}])
        for node, drain in decision.drains.items():
            self._put(_DELETE_DRAIN, [{"key": node}])
            if drain:
                self._put(_INSERT_DRAIN, [{"node": node, "deadline": drain.deadline}])
        for user, limit in decision.limits.items():
            self._put(_DELETE_LIMIT, [{"key": user}])
            if limit:
                self._put(_INSERT_LIMIT, [{"user": user, "record": to_json(limit)}])
        self._put(_PUT_RECENT_USE, [{"user": user, **use._asdict()} for user, use in decision.recent_use.items()])

    def _put(self, statement: UpdateBase, values: list[Values]) -> None:
        """`_execute` for rows as dictionaries. They must all have the same keys, in the same order."""
        if values:
            self._execute(statement, tuple(values[0]), [tuple(row.values()) for row in values])

    def _execute(self, statement: UpdateBase, names: tuple[str, ...], values: Sequence[Row]) -> None:
        if values:
            prepared.write(self._driver, statement, names, values)

    def stage(self, decision: Decision) -> None:
        """Runs the statements of a small decision early. `commit` must follow, and then only waits for the disk.

        This waits for no lock. If a statement fails, `commit` starts again. The many attempts of an array are left to
        `commit` too: they take few statements, which would hold up other callers for long.
        """
        if len(decision.attempts) <= len(decision.jobs) <= _MOST_JOBS_STAGED and not _needs_sqlalchemy(decision):
            with suppress(DBAPIError), prepared.rolled_back_on_error(self._driver):
                # `_write` reads first, and SQLite does not wait for the lock in a transaction that has read.
                prepared.run(self._driver, "BEGIN DEFERRED")
                self._write(decision)
                self._staged = decision

    def probe(self) -> None:
        """Commits something that changes nothing, to find out whether commits work."""
        with self._connection.begin():
            for step in (1, -1):  # SQLite skips the write of a page that stays the same.
                self._connection.execute(update(counters).values(last_job_id=counters.c.last_job_id + step))


def _needs_sqlalchemy(decision: Decision) -> bool:
    """Whether some of its statements are built on the spot, and so run through SQLAlchemy.

    SQLAlchemy must then begin the transaction too, as it would roll back one that the driver has begun.
    """
    return bool(decision.lists or decision.deleted)


def _ending_of_worker(worker: Attempt) -> Values:
    job_id, number, _ = worker.id
    return {"job_id": job_id, "worker": number, "ended_at": worker.ended_at, "is_deleted": True}
