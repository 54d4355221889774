"""The queries and removals of retention and of the sweep. Each removal is one short transaction.

`RetentionQueries` finds what is to go, and `Pruner` removes it. A method of `Pruner` that returns a bool returns
whether it should be called again.
"""

import sqlite3
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, delete, exists, func, select, text, tuple_, update

from batchctl.store import deleted_jobs
from batchctl.store.connections import BUSY_TIMEOUT, ReadConnections
from batchctl.store.prepared import Query, driver_of
from batchctl.store.tables import (
    attempts,
    counters,
    endings,
    event_runs,
    jobs,
    list_chunks,
    list_uses,
    submissions,
    swept_jobs,
    swept_lists,
)

SMALL_JOB_BYTES = 16 * 1024  # the most that a job of one attempt and a short spec takes in the database
# The most that one transaction removes.
_ROWS = 2000
_RUNS = 500
_EVENTS = 5000  # in those runs
_CHUNKS = 256
_PAGES = 256
_KEY = ("job_id", "task_index", "number")
_PLACE_OF_LOG = Query(
    select(attempts.c.log_size, attempts.c.log_segment).where(*(attempts.c[name] == bindparam(name) for name in _KEY))
)


class Ending(NamedTuple):
    """A job or a pool's worker that has ended. `position` rises in the order in which they did."""

    position: int
    job_id: int
    ended_at: float
    is_deleted: bool
    log_bytes: int | None
    worker: int | None = None


class RetentionQueries:
    def __init__(self, connections: ReadConnections) -> None:
        self._all = connections.all
        self._number = connections.number

    def place_of_log(self, attempt: tuple[int, int, int]) -> tuple[int | None, int | None]:
        """The attempt's `log_size` and `log_segment`."""
        job_id, task_index, number = attempt
        found = self._all(_PLACE_OF_LOG, job_id=job_id, task_index=task_index, number=number)
        return found[0] if found else (None, None)

    def log_segments_of(self, job_ids: Collection[int]) -> list[int]:
        query = select(attempts.c.log_segment).where(attempts.c.job_id.in_(job_ids), attempts.c.log_segment > 0)
        return [row.log_segment for row in self._all(query.distinct())]

    def endings_after(self, position: int, limit: int, *, unmeasured: bool = False) -> list[Ending]:
        query = select(endings).where(endings.c.position > position).order_by(endings.c.position).limit(limit)
        if unmeasured:
            query = query.where(endings.c.log_bytes.is_(None))
        return [Ending(*row) for row in self._all(query)]

    def ended_job_count(self) -> int:
        return self._number(select(func.count()).where(~endings.c.is_deleted))

    def large_jobs(self, job_ids: Collection[int]) -> set[int]:
        """Those that may take more than SMALL_JOB_BYTES."""
        is_large = (jobs.c.total + jobs.c.retried > 1) | (func.length(submissions.c.spec) > SMALL_JOB_BYTES // 4)
        query = select(jobs.c.id).join(submissions).where(jobs.c.id.in_(job_ids), is_large)
        return {row.id for row in self._all(query)}

    def last_position(self) -> int:
        return self._number(select(func.max(endings.c.position)))

    def logs_pruned_to(self) -> int:
        return self._number(select(counters.c.logs_pruned_to))

    def events_pruned_to(self) -> int:
        return self._number(select(counters.c.events_pruned_to))

    def log_bytes(self) -> int:
        """The total size of the ended jobs' logs that are measured and not yet removed."""
        return self._number(select(func.sum(endings.c.log_bytes)).where(endings.c.position > self.logs_pruned_to()))

    def database_bytes(self) -> int:
        """The size of the database, without its free pages."""
        pages, free, size = (self._number(text(f"PRAGMA {n}")) for n in ("page_count", "freelist_count", "page_size"))
        return (pages - free) * size

    def has_lost_logs(self, job_id: int) -> bool:
        is_pruned = endings.c.position <= select(counters.c.logs_pruned_to).scalar_subquery()
        return bool(self._all(select(endings).where(endings.c.job_id == job_id, is_pruned)))

    def hashes_to_sweep(self) -> dict[int, str]:
        """Some of the lists and blobs that deleted jobs used, each by its place in the queue."""
        query = select(swept_lists).order_by(swept_lists.c.id).limit(_CHUNKS // 2)
        return {row.id: row.hash for row in self._all(query)}

    def jobs_to_sweep(self, limit: int) -> list[int]:
        return [row.job_id for row in self._all(select(swept_jobs).order_by(swept_jobs.c.job_id).limit(limit))]


class Pruner:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._run = connection.execute

    def sweep_attempts(self, job_ids: Collection[int]) -> bool:
        key = (attempts.c.job_id, attempts.c.task_index, attempts.c.number)
        some = select(*key).where(attempts.c.job_id.in_(job_ids)).limit(_ROWS)
        with self._connection.begin():
            has_more = self._run(delete(attempts).where(tuple_(*key).in_(some))).rowcount == _ROWS
            if not has_more:
                self._run(delete(swept_jobs).where(swept_jobs.c.job_id.in_(job_ids)))
        return has_more

    def sweep_lists(self, hashes: Mapping[int, str]) -> None:
        """Removes some of the chunks of those that no job uses. They leave the queue with their last chunk."""
        key = list_chunks.c["hash", "number"]
        is_used = exists().where(list_uses.c.hash == list_chunks.c.hash)
        some = select(*key).where(list_chunks.c.hash.in_({*hashes.values()}), ~is_used).limit(_CHUNKS)
        with self._connection.begin():
            if self._run(delete(list_chunks).where(tuple_(*key).in_(some))).rowcount < _CHUNKS:
                self._run(delete(swept_lists).where(swept_lists.c.id <= max(hashes)))

    def prune_events(self, ended: Sequence[Ending]) -> bool:
        """Removes the oldest events of these jobs. After the last, it records that retention has got this far."""
        job_ids = [ending.job_id for ending in ended if ending.worker is None]
        last = event_runs.c.last_sequence
        query = select(last, event_runs.c.length).where(event_runs.c.job_id.in_(job_ids))
        with self._connection.begin():
            found = self._run(query.order_by(event_runs.c.job_id, last).limit(_RUNS)).all()
            totals = accumulate(run.length for run in found)
            runs = [run for run, total in zip(found, totals, strict=True) if total <= _EVENTS]
            sequences = [run.last_sequence for run in runs]
            self._run(delete(event_runs).where(last.in_(sequences)))

            before = self._run(select(counters)).one()
            self._set_counters(
                pruned_event_count=before.pruned_event_count + sum(run.length for run in runs),
                last_pruned_sequence=max([before.last_pruned_sequence, *sequences]),
            )
            has_more = len(runs) < len(found) or len(found) == _RUNS
            if not has_more:
                self._set_counters(events_pruned_to=max(before.events_pruned_to, ended[-1].position))
        return has_more

    def note_log_bytes(self, by_position: Mapping[int, int]) -> None:
        unmeasured = update(endings).where(endings.c.position == bindparam("key"), endings.c.log_bytes.is_(None))
        with self._connection.begin():
            self._run(unmeasured, [{"key": position, "log_bytes": size} for position, size in by_position.items()])

    def note_logs_pruned(self, position: int) -> None:
        with self._connection.begin():
            self._set_counters(logs_pruned_to=position)

    def forget_requests(self) -> bool:
        with self._connection.begin():
            return deleted_jobs.forget_requests(self._connection)

    def forget_deleted_jobs(self) -> bool:
        with self._connection.begin():
            return deleted_jobs.forget_records(self._connection)

    def forget_endings(self, position: int) -> None:
        """A pool's worker has nothing else in the store than its attempt, which goes with its ending."""
        workers = select(endings.c.job_id, endings.c.worker).where(endings.c.position <= position)
        with self._connection.begin():
            self._run(delete(attempts).where(tuple_(attempts.c.job_id, attempts.c.task_index).in_(workers)))
            self._run(delete(endings).where(endings.c.position <= position))

    def shrink(self) -> bool:
        """Shortens the file by some free pages. After the last, it empties the write-ahead log too."""
        # Through the driver: these cannot be in a transaction, and only a script is stepped to its end.
        driver = driver_of(self._connection)
        # If the disk is full or somebody is reading, next time will do. Damage is left for a commit to report.
        with suppress(sqlite3.DatabaseError):
            try:
                driver.executescript(f"PRAGMA busy_timeout=0; PRAGMA incremental_vacuum({_PAGES})")
                if driver.execute("PRAGMA freelist_count").fetchall()[0][0]:
                    return bool(driver.execute("PRAGMA auto_vacuum").fetchall()[0][0])
                driver.executescript("PRAGMA wal_checkpoint(TRUNCATE)")
            finally:
                driver.executescript(f"PRAGMA busy_timeout={round(1000 * BUSY_TIMEOUT)}")
        return False

    def _set_counters(self, **values: int) -> None:
        self._run(update(counters).values(values))
