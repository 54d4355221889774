"""Lists and reads artifacts. The store says which attempts have ended, and their manifests list the files."""

import asyncio
import hashlib
import os
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from itertools import groupby, islice
from typing import TypeVar

from msgspec import Struct

from batchctl.app.jobs.artifact_blobs import ArtifactBlobs
from batchctl.app.jobs.logs import has_pruned_logs
from batchctl.core.model.records import Attempt, AttemptId, FailureKind
from batchctl.core.model.transitions import TaskState
from batchctl.data import artifacts
from batchctl.data.artifacts import Damaged, Entry
from batchctl.data.log_store import LogStore
from batchctl.errors import Invalid, NotFound, Pruned, WrongState, quoted, unknown_attempt
from batchctl.spec import checks, limits
from batchctl.store.job_cache import JobCache
from batchctl.store.store import Store

_PIECE_SIZE = 64 * 1024  # A reader that stalls holds about four copies of a piece.
_PAST_THE_END = 2**62
_DAMAGED = "its artifacts are incomplete or damaged on the server"
_ABSENT = "its artifacts are missing: their collection was cut short, or a restored backup did not have them"
_Result = TypeVar("_Result")


class Artifact(Struct, frozen=True):
    attempt_id: AttemptId
    entry: Entry


class Omission(Struct, frozen=True):
    """Something that was declared and not collected."""

    attempt_id: AttemptId
    message: str


Position = tuple[int, ...]  # a task's index, an attempt's number, and a place in its manifest
_Listed = tuple[Position, Artifact | Omission]


class Artifacts:
    """Where the number of an attempt is None, it is the task's latest that has run and ended."""

    def __init__(self, logs: LogStore, moved: ArtifactBlobs, job_cache: JobCache, store: Store) -> None:
        self._moved = moved
        self._logs = logs
        self._job_cache = job_cache
        self._reader = store.reader
        self._store = store

    async def after(
        self, job_id: int, index: int | None, number: int | None, position: Position | None, limit: int
    ) -> list[_Listed]:
        """A page of the artifacts of one task, or of all. Each task's omissions come first, then its files by path."""
        first = self._job_cache.task_index(job_id, index)
        checks.check_not_negative("attempt", number or 0)
        if position and (index not in (None, position[0]) or number not in (None, position[1])):
            raise Invalid("page_token", "is from the list of another task or attempt. Leave it empty to start over.")
        if not self._job_cache.submission(job_id).spec.artifacts:
            return []
        self._check_not_pruned(job_id)
        if number is not None and (index is not None or self._job_cache.job(job_id).total == 1):
            self._attempts_of(job_id, first, number)
        page = islice(self._after(job_id, index, number, position), limit)
        found = await asyncio.to_thread(list, page)
        self._check_not_pruned(job_id)
        return found

    async def find(self, job_id: int, index: int | None, number: int | None, path: str) -> Artifact:
        index = self._job_cache.task_index(job_id, index)
        attempt = _chosen(self._attempts_of(job_id, index, number), number)
        if attempt is None:
            which = "no attempt has" if number is None else f"attempt {number} has not"
            raise NotFound(
                f"{which} run and ended in task {index} of job {job_id}, so it has no artifacts.", field="attempt"
            )
        self._check_not_pruned(job_id)
        self._check_not_lost(attempt)
        if entry := await self._in_directory(attempt.id, path, lambda directory: artifacts.find(directory, path)):
            return Artifact(attempt.id, entry)
        raise _no_such_artifact(attempt.id, path)

    async def read(self, artifact: Artifact, offset: int = 0) -> AsyncIterator[bytes]:
        """Yields at least one piece. It holds nothing open in between, so a reader that stalls costs nothing."""
        entry = artifact.entry
        checks.check_range("offset", offset, 0, entry.size)
        while True:
            piece = await self._in_directory(
                artifact.attempt_id, entry.path, partial(artifacts.read, entry=entry, start=offset, most=_PIECE_SIZE)
            )
            if piece is None:
                piece = await self._moved.read(artifact.attempt_id.job_id, entry, offset, _PIECE_SIZE)
            if piece is None:
                raise _damaged(artifact.attempt_id)
            yield piece
            offset += len(piece)
            if offset == entry.size:
                return

    async def verify(self, artifact: Artifact) -> None:
        """For a client that cannot check the SHA-256 itself, such as a browser."""
        digest = hashlib.sha256()
        async for piece in self.read(artifact):
            digest.update(piece)
        if digest.hexdigest() != artifact.entry.sha256:
            problem = f"the artifact {quoted(artifact.entry.path)} is damaged on the server: its SHA-256 has changed"
            raise WrongState(f"{_named(artifact.attempt_id)}: {problem}. Run the task again.")

    async def _in_directory(self, attempt_id: AttemptId, path: str, read: Callable[[str], _Result]) -> _Result:
        try:
            return await asyncio.to_thread(read, self._logs.artifacts_directory(attempt_id))
        except FileNotFoundError:
            self._check_not_pruned(attempt_id.job_id)
            raise _no_such_artifact(attempt_id, path) from None
        except Damaged:
            raise _damaged(attempt_id) from None

    def _after(
        self, job_id: int, index: int | None, number: int | None, position: Position | None
    ) -> Iterator[_Listed]:
        start = index or 0
        if position:
            # The page before may have stopped within an attempt that is no longer its task's latest.
            start = min(position[0], limits.HIGHEST_INDEX) + 1
            if attempt := _chosen(self._reader.task_attempts(job_id, position[0]), position[1]):
                yield from self._items(attempt, position[2])
            if index is not None:
                return
        attempts = self._reader.all_attempts_after(AttemptId(job_id, start, -1), one_task=index is not None)
        for _, of_task in groupby(attempts, lambda attempt: attempt.id.task_index):
            if attempt := _chosen(list(of_task), number):
                yield from self._items(attempt, 0)

    def _items(self, attempt: Attempt, after: int) -> Iterator[_Listed]:
        try:
            for place, item in artifacts.items_after(self._logs.artifacts_directory(attempt.id), after):
                found = Omission(attempt.id, item) if isinstance(item, str) else Artifact(attempt.id, item)
                yield (*attempt.id[1:], place), found
        except (FileNotFoundError, Damaged) as error:
            self._check_not_lost(attempt)
            if after < _PAST_THE_END:
                message = _DAMAGED if isinstance(error, Damaged) else _why_absent(attempt)
                yield (*attempt.id[1:], _PAST_THE_END), Omission(attempt.id, message)

    def _attempts_of(self, job_id: int, index: int, number: int | None) -> list[Attempt]:
        """The task's attempts. Raises NotFound if `number` is not among them."""
        attempts = self._reader.task_attempts(job_id, index)
        latest = max(len(attempts) - 1, 0)
        if number is not None and not 0 <= number <= latest:
            raise unknown_attempt(job_id, index, number, latest)
        return attempts

    def _check_not_pruned(self, job_id: int) -> None:
        if has_pruned_logs(self._job_cache.job(job_id), self._logs, self._store):
            raise Pruned(f"retention has removed the artifacts of job {job_id}, along with its logs.", field="job_id")

    def _check_not_lost(self, attempt: Attempt) -> None:
        """Raises Pruned if the attempt's artifacts were stored and have gone since.

        An attempt succeeds only once they are stored. For one that failed, a log that has gone too is the evidence.
        """
        has_lost_log = self._logs.log(attempt.id).is_missing()
        should_exist = attempt.collecting_at is not None and (attempt.state is TaskState.SUCCEEDED or has_lost_log)
        if should_exist and not os.path.lexists(self._logs.artifacts_directory(attempt.id)):
            cause = (
                "Retention has removed them, a restored backup did not have them, or they were deleted from the home"
            )
            raise Pruned(f"the artifacts of {_named(attempt.id)} are missing. {cause}.", field="job_id")


def _chosen(of_task: list[Attempt], number: int | None) -> Attempt | None:
    """The attempt with that number, or else the latest, among those that have run and ended."""
    for attempt in reversed(of_task):
        has_run = attempt.started_at or attempt.failure
        if has_run and attempt.state.is_final and number in (None, attempt.id.number):
            return attempt
    return None


def _why_absent(attempt: Attempt) -> str:
    is_lost = attempt.failure and attempt.failure.kind is FailureKind.LOST
    if attempt.collecting_at and not is_lost:
        return _ABSENT
    return f"nothing was collected ({attempt.failure.message})" if attempt.failure else "nothing was collected"


def _no_such_artifact(attempt_id: AttemptId, path: str) -> NotFound:
    advice = f"`batchctl download {attempt_id.job_id} --list` shows those that there are."
    return NotFound(f"{_named(attempt_id)} has no artifact {quoted(path)}. {advice}", field="path")


def _damaged(attempt_id: AttemptId) -> WrongState:
    return WrongState(f"{_named(attempt_id)}: {_DAMAGED}. Run the task again.")


def _named(attempt_id: AttemptId) -> str:
    return f"attempt {attempt_id.number} of task {attempt_id.task_index} of job {attempt_id.job_id}"
