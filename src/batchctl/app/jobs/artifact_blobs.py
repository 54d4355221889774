"""Moves the artifacts of ended attempts into the blob store, so that equal files are stored once.

A runner packs them into one file beside the log, since it cannot reach the blobs. They can be read from either place,
so those that a crash or the quota keeps from moving simply stay.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from batchctl import trees
from batchctl.app.commits.watchers import Watchers
from batchctl.app.files.blobs import Blobs, owner_of, pieces_of
from batchctl.app.maintenance.backups import Backups
from batchctl.core.model.decision import Decision
from batchctl.core.model.records import AttemptId
from batchctl.data import artifacts
from batchctl.data.artifacts import Damaged, Entry
from batchctl.data.blob_store import Piece
from batchctl.data.log_store import LogStore
from batchctl.errors import Exhausted, Invalid, NotFound
from batchctl.store.blobs import artifacts_of
from batchctl.store.store import Store

COLLECTED = "artifacts collected"


class ArtifactBlobs:
    def __init__(self, blobs: Blobs, logs: LogStore, store: Store, backups: Backups, watchers: Watchers) -> None:
        self._blobs = blobs
        self._logs = logs
        self._table = store.blobs
        self._backups = backups
        self._watchers = watchers
        self._collected: dict[tuple[int, str], list[AttemptId]] = defaultdict(list)  # by job and its owner

    def after_commit(self, decision: Decision) -> None:
        """Notes the attempts that have ended with artifacts, for `move_all`."""
        for attempt in decision.attempts.values():
            if attempt.collecting_at and attempt.state.is_final and (job := decision.jobs.get(attempt.id.job_id)):
                self._collected[job.id, owner_of(job)].append(attempt.id)
                self._watchers.wake([COLLECTED])

    async def move_all(self) -> None:
        """A duty. The attempts of a job that end meanwhile share their syncs and commits."""
        while self._collected:
            job_id, owner = next(iter(self._collected))
            with suppress(OSError, Exhausted, Invalid):
                await self._move(job_id, owner, self._collected.pop((job_id, owner)))
            if not self._logs.has_job(job_id):  # They were removed meanwhile.
                await self._blobs.collector.release([artifacts_of(job_id)])

    async def read(self, job_id: int, entry: Entry, start: int, most: int) -> bytes | None:
        """None if the job holds no such blob. A task can write any hash into its manifest, so that is checked."""
        if self._table.holds(artifacts_of(job_id), entry.sha256):
            with suppress(NotFound):
                return await self._blobs.read_ranges([(entry.sha256, start, min(most, entry.size - start))])
        return None

    async def _move(self, job_id: int, owner: str, attempt_ids: list[AttemptId]) -> None:
        moved: list[str] = []
        sent: set[str] = set()  # A second copy that cannot be read to its end would take the place of the first.

        def pieces() -> Iterator[Piece]:
            for directory in map(self._logs.artifacts_directory, attempt_ids):
                with suppress(OSError, Damaged), artifacts.open_data(directory) as data:
                    for _, entry in artifacts.items_after(directory, 0):
                        if isinstance(entry, Entry) and entry.sha256 not in sent:
                            data.seek(entry.offset)
                            yield from pieces_of(entry.sha256, entry.size, trees.take(data, entry.size))
                            sent.add(entry.sha256)
                    moved.append(directory)

        def remove_moved() -> None:
            for directory in moved:
                artifacts.remove_data(directory)

        await self._blobs.write_from(owner, pieces(), artifacts_of(job_id))
        await self._backups.wait_for_all()  # The database in a backup that is under way may not know these blobs.
        await asyncio.to_thread(remove_moved)
