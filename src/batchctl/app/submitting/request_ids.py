"""Makes a request safe to repeat: each request id of a user creates jobs only once."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from msgspec.structs import replace

from batchctl.errors import AlreadyExists, quoted
from batchctl.spec.spec import Submission
from batchctl.store.job_cache import JobCache
from batchctl.store.reader import Reader


class RequestIds:
    def __init__(self, job_cache: JobCache, reader: Reader) -> None:
        self._job_cache = job_cache
        self._reader = reader
        self._locks: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()

    @asynccontextmanager
    async def lock(self, request_id: str | None, user: str) -> AsyncIterator[int | None]:
        """Yields the id of the first job that this request id has made, or None if it has made none.

        Commit the new job inside the block. A repeat that arrives meanwhile waits, and then finds that job.
        """
        if request_id is None:
            yield None
            return
        async with self._locks.setdefault((user, request_id), asyncio.Lock()):
            job_id = self._reader.job_id_of_request(request_id, user)
            if job_id is None and (deleted := self._reader.deleted.made_by_request(request_id, user)):
                problem = f"{quoted(request_id)} already made {deleted}, which has been deleted. Use a new id."
                raise AlreadyExists(problem, field="request_id")
            yield job_id

    def check_is_repeat(self, submission: Submission, earlier_id: int) -> None:
        """Raises AlreadyExists if the request id was used before with a different spec."""
        if not self.is_repeat(submission, earlier_id):
            raise self.conflict(submission.request_id, earlier_id)

    def is_repeat(self, submission: Submission, earlier_id: int) -> bool:
        return _fingerprint(submission) == _fingerprint(self._job_cache.submission(earlier_id))

    def conflict(self, request_id: str | None, earlier_id: int) -> AlreadyExists:
        """The error for a request that differs from the first one with its id."""
        problem = f"{quoted(request_id or '')} already made {self._reader.title(earlier_id)}, from a different spec."
        return AlreadyExists(f"{problem} Use a new id.", field="request_id")


def _fingerprint(submission: Submission) -> object:
    """What a repeat must have in common with the first request. The fields left out vary with time or by release."""
    spec = submission.spec.unexpanded()
    spec = replace(
        spec,
        policy=replace(spec.policy, start_after=None),
        snapshot=None,
        trace={},
        has_priority=False,
        soft_cpus=False,
        unreadable_stdin=False,
    )
    return spec, submission.retry_of, submission.pool
