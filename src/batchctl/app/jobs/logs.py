"""Reads and follows the logs of tasks.

A follower pulls: it reads the next piece only when the last was taken, and holds no file open in between. So
one that stalls costs little memory, and delays nobody.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from batchctl.app.commits.watchers import Watch, Watchers, end_of
from batchctl.app.jobs import failures
from batchctl.core.model.records import Attempt, AttemptId, Job
from batchctl.data.log_files import Piece
from batchctl.data.log_store import Log, LogStore
from batchctl.engines.engine import Engine
from batchctl.errors import Pruned, unknown_attempt
from batchctl.store.job_cache import JobCache
from batchctl.store.store import Store

_PIECE_SIZE = 64 * 1024
# Each read opens the file anew. A stalled reader pins this much, and two copies of a piece.
_READ_SIZE = 4 * _PIECE_SIZE
_READ_AHEAD = 8 * 1024 * 1024
_WRITER_TIMEOUT = 1.0


class LogQuery(Struct, frozen=True):
    job_id: int
    task_index: int | None = None  # None is the first
    attempt: int | None = None  # None is the latest that has run
    offset: int = 0
    last_lines: int | None = None
    skip_lines: int = 0  # of those that are at the end when the reading starts
    follow: bool = False
    through_retries: bool = False
    timestamps: bool = False


class TaskLogs:
    def __init__(self, logs: LogStore, job_cache: JobCache, store: Store, watchers: Watchers, engine: Engine) -> None:
        self._logs = logs
        self._job_cache = job_cache
        self._store = store
        self._watchers = watchers
        self._engine = engine

    async def read(self, query: LogQuery) -> AsyncGenerator[tuple[int, Piece]]:
        """Yields an attempt's number with each piece of its log. An attempt's first piece may be empty."""
        attempt_id = self._choose_attempt(query)
        with self._watchers.watch(end_of(query.job_id), attempt_id[:2]) as watch:
            while True:
                async for piece in self._read_attempt(attempt_id, query, watch):
                    yield attempt_id.number, piece
                if not (query.through_retries and self._is_retried(attempt_id)):
                    return
                attempt_id = attempt_id._replace(number=attempt_id.number + 1)
                query = replace(query, offset=0, last_lines=None, skip_lines=0)

    def open(self, query: LogQuery) -> tuple[AttemptId, Log]:
        """The attempt that the query means, and its log. Raises as `read` does if the log is gone."""
        attempt_id = self._choose_attempt(query)
        return attempt_id, self._log_of(attempt_id)

    async def last_lines(self, job_id: int, index: int, count: int) -> list[str]:
        """The end of the log of a task's latest attempt, as `failures.last_lines` gives it."""
        return await asyncio.to_thread(failures.last_lines, self.open(LogQuery(job_id, index))[1], count)

    def _choose_attempt(self, query: LogQuery) -> AttemptId:
        """The attempt that the query means."""
        job = self._job_cache.job(query.job_id)
        index = self._job_cache.task_index(query.job_id, query.task_index)
        if has_pruned_logs(job, self._logs, self._store):
            raise Pruned(f"retention has removed the logs of job {job.id}.", field="job_id")
        attempts = self._store.reader.task_attempts(job.id, index) if job.retried else []
        latest = max(len(attempts) - 1, 0)
        if query.attempt is None:
            has_run = not attempts or attempts[-1].started_at or attempts[-1].failure
            return AttemptId(job.id, index, latest if has_run else max(latest - 1, 0))
        if not 0 <= query.attempt <= latest:
            raise unknown_attempt(job.id, index, query.attempt, latest)
        return AttemptId(job.id, index, query.attempt)

    def _log_of(self, attempt_id: AttemptId) -> Log:
        """Raises Pruned if the attempt wrote a log that is not there."""
        log = self._logs.log(attempt_id)
        _check_not_missing(attempt_id, log)
        return log

    async def _read_attempt(self, attempt_id: AttemptId, query: LogQuery, watch: Watch) -> AsyncIterator[Piece]:
        if not query.follow and not self._logs.log(attempt_id).has_file():
            await self._flush_writer(attempt_id, watch)
        log = self._log_of(attempt_id)
        size = log.size()
        start, stop = query.offset, size
        if query.last_lines is not None or query.skip_lines:
            start, stop = await asyncio.to_thread(_range_of_lines, log, query, size)
        yield Piece(start, b"")
        while True:
            async for piece in self._pieces(attempt_id, log, start, stop, timestamps=query.timestamps):
                yield piece
                start = piece.end
            if not query.follow:
                return
            start = max(start, size)
            size = stop = await self._wait_for_more(attempt_id, log, start, watch)
            if size <= start:
                return

    async def _wait_for_more(self, attempt_id: AttemptId, log: Log, start: int, watch: Watch) -> int:
        """Returns the log's size, once it is longer than `start` or its attempt has ended."""
        while True:
            # Checked before the size: a log is whole before its attempt shows as ended.
            if has_ended := self._has_ended(attempt_id):
                log.load_final_size()
            size = log.size()
            if size > start and log.has_final_size:
                _check_not_missing(attempt_id, log)
            if size > start or has_ended:
                return size
            self._engine.watch_log(attempt_id, start)
            await watch.changed()

    async def _flush_writer(self, attempt_id: AttemptId, watch: Watch) -> None:
        """Has the runner of a running task send what it has held back, or mark the log as a gap if it was deleted."""
        attempt = self._attempt(attempt_id)
        if attempt.started_at and not attempt.state.is_final:
            self._engine.watch_log(attempt_id, -1)
            with suppress(TimeoutError):
                async with asyncio.timeout(_WRITER_TIMEOUT):
                    await watch.changed()

    async def _pieces(
        self, attempt_id: AttemptId, log: Log, start: int, stop: int, *, timestamps: bool
    ) -> AsyncIterator[Piece]:
        cached_until = start
        while start < stop:
            # Only a thread waits for the disk. A thread for each small piece would halve the throughput.
            if start >= cached_until and log.has_file():
                cached_until = min(start + _READ_AHEAD, stop)
                await asyncio.to_thread(log.read_ahead, start, cached_until - start)
            read = log.read(start, min(_READ_SIZE, stop - start))
            if read.end == start:
                if self._job_cache.job(attempt_id.job_id).state.is_final and not log.exists():
                    raise Pruned(
                        f"retention has removed the logs of job {attempt_id.job_id} during this read.", field="job_id"
                    )
                return
            start = read.end
            for at in range(0, len(read.data) or 1, _PIECE_SIZE):
                piece = Piece(read.offset + at, read.data[at : at + _PIECE_SIZE], 0 if at else read.dropped)
                if timestamps:
                    for part in log.with_times(piece, self._start_time(attempt_id)):
                        yield part
                else:
                    yield piece

    def _attempt(self, attempt_id: AttemptId) -> Attempt:
        attempts = self._store.reader.task_attempts(attempt_id.job_id, attempt_id.task_index)
        return next((attempt for attempt in attempts if attempt.id == attempt_id), Attempt(attempt_id))

    def _has_ended(self, attempt_id: AttemptId) -> bool:
        job = self._job_cache.job(attempt_id.job_id)
        has_other_attempts = job.total > 1 or job.retried > 0
        return job.state.is_final or (has_other_attempts and self._attempt(attempt_id).state.is_final)

    def _is_retried(self, attempt_id: AttemptId) -> bool:
        return self._job_cache.job(attempt_id.job_id).retried > 0 and self._attempt(attempt_id).is_retried

    def _start_time(self, attempt_id: AttemptId) -> float:
        attempt = self._attempt(attempt_id)
        return attempt.started_at or attempt.assigned_at or 0.0


def _check_not_missing(attempt_id: AttemptId, log: Log) -> None:
    if log.is_missing():
        job_id, index, number = attempt_id
        raise Pruned(
            f"the log of job {job_id} (task {index}, attempt {number}) is missing. "
            "It was deleted from the home, lost in a power cut or to a full disk, or not in the restored backup.",
            field="job_id",
        )


def has_pruned_logs(job: Job, logs: LogStore, store: Store) -> bool:
    """Whether retention has removed the job's logs, and no restore has brought them back."""
    return job.state.is_final and not logs.has_job(job.id) and store.retention.has_lost_logs(job.id)


def _range_of_lines(log: Log, query: LogQuery, size: int) -> tuple[int, int]:
    """Where the lines that `query` asks for start and stop."""
    stop = log.start_of_last_lines(query.skip_lines, size)
    start = query.offset if query.last_lines is None else log.start_of_last_lines(query.last_lines, stop)
    return start, stop
