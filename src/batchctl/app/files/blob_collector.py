"""Garbage collection of blobs: removes those that nothing uses, those that are damaged, and what a crash has left.

Whatever stops using a blob marks its row to be checked, so only marked blobs are looked at.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from batchctl.app.cancellation import uninterrupted
from batchctl.app.commits.loop import CommitLoop
from batchctl.app.files.blob_space import BlobSpace
from batchctl.store.blobs import Blob, TreeState, in_steps, outputs_of


class BlobCollector:
    def __init__(self, space: BlobSpace, commits: CommitLoop) -> None:
        self._space = space
        self._files = space.files
        self._table = space.table
        self._write = commits.write
        self._pins: Counter[str] = Counter()
        self._has_repaired = False

    async def collect(self) -> float | None:
        """A duty. Returns when it is next due."""
        if not self._has_repaired:
            await self._remove_files_without_rows()
            await self._remove_rows_without_files()
            self._has_repaired = True
        times = [await self.remove_unused(), await asyncio.to_thread(self._space.remove_old_unfinished)]
        return min((one for one in times if one), default=None)

    async def remove_unused(self) -> float | None:
        """Checks the blobs that are due. Returns when the next one is."""
        while (next_check := self._table.next_check()) is not None and next_check <= time.time():
            # Quotas and files must follow the rows, even if the caller hangs up.
            await uninterrupted(self._check_due())
        return next_check

    async def _check_due(self) -> None:
        async with self._space.lock:
            by_owner: dict[str, list[tuple[Blob, bool]]] = defaultdict(list)
            for blob, is_used in await asyncio.to_thread(self._table.due, time.time()):
                by_owner[blob.owner].append((blob, is_used))
            for owner, due in by_owner.items():
                await self._check(owner, due)

    async def _check(self, owner: str, due: list[tuple[Blob, bool]]) -> None:
        used: list[str] = []
        postponed: list[str] = []
        unused: dict[str, int] = {}
        for blob, is_used in due:
            if blob.hash in self._pins or self._is_being_sent(blob):
                postponed.append(blob.hash)
            elif is_used:
                used.append(blob.hash)
            else:
                unused[blob.hash] = blob.size
        await self._write(self._table.change, owner, used, check_at=None)
        await self._write(self._table.change, owner, postponed, check_at=self._space.expiry())

        for tree in self._table.holding(unused):
            await self._write(self._table.change, owner, [tree], tree_state=TreeState.UNREAD)
            while await self._write(self._table.release, tree, owner):
                pass
        await self._write(self._table.remove, owner, unused)
        if owner in self._space.stored:
            self._space.stored[owner] -= sum(unused.values())
        await asyncio.to_thread(self._remove_unowned_files, unused)

    def _is_being_sent(self, tree: Blob) -> bool:
        """An upload may take longer than `unused_blob_timeout`, and would then start again for ever."""
        return tree.tree_state == TreeState.HOLDS_ITS_FILES and self._space.arriving[tree.owner] > 0

    def _remove_unowned_files(self, digests: Collection[str]) -> None:
        for digest in self._table.unowned(digests):
            self._files.remove(digest)

    @contextmanager
    def pin(self, digest: str) -> Iterator[None]:
        """The blob is not removed meanwhile, even if nothing uses it."""
        self._pins[digest] += 1
        try:
            yield
        finally:
            self._pins -= Counter([digest])

    # The blobs of jobs that are deleted.

    async def release(self, holders: Collection[str]) -> None:
        """Removes all that the holders hold, unless something else uses it."""
        for holder in self._table.holding(holders):
            while await self._write(self._table.release, holder, None):
                pass
            await self.remove_unused()

    async def release_outputs(self, job_ids: Collection[int]) -> None:
        for job_id in self._table.with_outputs(job_ids):
            while await self._write(self._table.remove_outputs, job_id):
                pass
        await self.release([outputs_of(job_id) for job_id in job_ids])

    async def release_named(self, digests: Collection[str]) -> None:
        """For the hashes that the specs of deleted jobs named. Most are those of lists, and not of blobs."""
        if blobs := set(digests) - self._table.unowned(digests):
            await self._write(self._table.check_soon, blobs)
            await self.remove_unused()

    # Repairs.

    async def remove_if_damaged(self, digest: str) -> None:
        """The next upload then finds the blob missing, and sends it again."""
        if not await asyncio.to_thread(self._files.is_intact, digest):
            await uninterrupted(self._remove_damaged(digest))

    async def _remove_damaged(self, digest: str) -> None:
        async with self._space.lock:
            await self._remove_rows([digest])
            self._files.remove(digest)

    async def _remove_files_without_rows(self) -> None:
        """A crash can leave those."""
        pages = in_steps(self._files.digests())
        while page := await asyncio.to_thread(next, pages, None):
            async with self._space.lock:
                await asyncio.to_thread(self._remove_unowned_files, page)

    async def _remove_rows_without_files(self) -> None:
        """A restored backup can have those."""
        after = ""
        while True:
            async with self._space.lock:
                page = await asyncio.to_thread(self._table.hashes_after, after)
                if absent := await asyncio.to_thread(self._files.absent, page):
                    await self._remove_rows(absent)
            if not page:
                return
            after = page[-1]

    async def _remove_rows(self, digests: Collection[str]) -> None:
        await self._write(self._table.forget_damaged, digests)
        for owner in self._space.stored:
            self._space.stored[owner] = await asyncio.to_thread(self._table.bytes_of, owner)
