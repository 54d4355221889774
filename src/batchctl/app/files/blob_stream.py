"""Receives one stream of blobs: writes their pieces to disk, and stores each blob once it is whole and verified."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from batchctl import durable
from batchctl.app.cancellation import uninterrupted
from batchctl.app.commits.loop import CommitLoop
from batchctl.app.commits.watchers import BLOBS_ADDED, Watchers
from batchctl.app.files.blob_space import BlobSpace
from batchctl.data.blob_store import Incoming, Piece
from batchctl.errors import Exhausted
from batchctl.runner import linux
from batchctl.store.blobs import STEP, in_steps

_MOST_SINGLE_SYNCS = 32  # For more files than this, one sync of their file system is quicker.


class BlobStream:
    def __init__(
        self, space: BlobSpace, commits: CommitLoop, watchers: Watchers, owner: str, holder: str | None
    ) -> None:
        """`space` must have read the owner's usage. With a `holder`, each blob is held by it from the start."""
        self._space = space
        self._commits = commits
        self._watchers = watchers
        self._owner = owner
        self._holder = holder
        self._reserved: dict[str, int] = {}  # the sizes of the blobs that count as arriving, by name
        self._work: asyncio.Future[None] | None = None  # the last write or store, which may still be under way

        directory = space.files.new_unfinished(owner)
        space.open_streams.add(directory)  # Before it is made, or it could pass for a leftover.
        with _disk_errors():
            self._incoming = Incoming(space.files, owner, directory)

    async def receive(self, messages: AsyncIterator[Sequence[Piece]]) -> None:
        """Stores the blobs that arrive whole, even if `messages` then fails or the caller is cancelled."""
        try:
            async for pieces in messages:  # The next one arrives while a thread writes the last.
                await self._wait_for_work()
                if len(self._incoming.whole) >= STEP:
                    self._work = asyncio.create_task(self._store_whole_blobs())
                    await self._wait_for_work()
                self._reserve_quota(pieces)
                self._work = asyncio.get_running_loop().run_in_executor(None, self._write, pieces)
        except BaseException:
            with suppress(Exception):  # The first error is the cause.
                await uninterrupted(self._finish())
            raise
        await uninterrupted(self._finish())

    def _reserve_quota(self, pieces: Iterable[Piece]) -> None:
        new: dict[str, int] = {}
        for piece in pieces:
            if (name := piece.name) not in self._reserved:
                new[name] = max(piece.size, new.get(name, 0))  # If pieces disagree about a size, the largest counts.
        if new:
            self._space.reserve(self._owner, new)
            self._reserved |= new

    def _write(self, pieces: Iterable[Piece]) -> None:
        with _disk_errors():
            for piece in pieces:
                self._incoming.add(piece)

    async def _store_whole_blobs(self) -> None:
        if not self._incoming.whole:
            return
        with _disk_errors():
            await asyncio.to_thread(self._sync_whole_blobs)
            async with self._space.lock:
                whole, self._incoming.whole = self._incoming.whole, {}
                try:
                    await asyncio.to_thread(self._incoming.store, whole)
                    await self._add_rows(whole.values())
                except BaseException:  # As when the server stops. The next one removes the files that have no rows.
                    self._incoming.keep_as_unfinished(whole)
                    raise
        self._watchers.wake([BLOBS_ADDED])
        for name in whole:
            self._space.arriving[self._owner] -= self._reserved.pop(name, 0)

    def _sync_whole_blobs(self) -> None:
        if len(self._incoming.whole) <= _MOST_SINGLE_SYNCS:
            for name in self._incoming.whole:
                durable.sync(f"{self._incoming.directory}/{name}")
            return
        fd = os.open(self._incoming.directory, os.O_RDONLY)
        try:
            linux.syncfs(fd)
        finally:
            os.close(fd)

    async def _add_rows(self, sizes: Iterable[tuple[str, int]]) -> None:
        space, owner = self._space, self._owner
        for page in map(dict, in_steps(sizes)):
            known = space.table.find(owner, page)
            await self._commits.write(space.table.add, owner, page, space.expiry(), self._holder)
            space.stored[owner] += sum(size for digest, size in page.items() if digest not in known)

    async def _finish(self) -> None:
        try:
            with suppress(Exception):  # It is raised below, once the blobs before it are stored.
                await self._wait_for_work()
            await self._store_whole_blobs()
        finally:
            self._incoming.close()
            self._space.open_streams.discard(self._incoming.directory)
            self._space.arriving[self._owner] -= sum(self._reserved.values())
            await asyncio.to_thread(self._space.trim_unfinished, self._owner, self._incoming.obsolete)
        await self._wait_for_work()

    async def _wait_for_work(self) -> None:
        if self._work:
            await uninterrupted(self._work)


@contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Exhausted(f"the server cannot store a blob: {error.strerror}. Check its disk.") from error
