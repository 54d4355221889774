"""Takes blobs in within their owners' quotas, reads them, and removes them once nothing uses them.

A blob's file is in place before its row is written, and is removed after its row. So a crash can only leave a file
too many, which the next server removes.
"""

import asyncio
import os
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from itertools import islice
from typing import TypeVar

from batchctl import durable, trees, units
from batchctl.app.commits.loop import CommitLoop
from batchctl.app.commits.watchers import Watchers
from batchctl.app.config.settings import Settings
from batchctl.app.files.blob_space import Quota, UnfinishedBlobs
from batchctl.core.principal import Owned
from batchctl.data.blob_store import BlobStore, Incoming, Piece, Whole, check_digest, name_for
from batchctl.errors import Exhausted, Invalid, NotFound
from batchctl.runner import linux
from batchctl.spec import checks
from batchctl.store.blobs import ARTIFACTS, STEP, Blob, TreeState, owner_key
from batchctl.store.store import Store

BLOBS_ADDED = "blobs added"
MOST_FOLLOWING = 1000
_MOST_ASKED_FOR = 10_000
_MOST_SINGLE_SYNCS = 32  # For more files than this, one sync of their file system is quicker.
_Item = TypeVar("_Item")


def owner_of(owned: Owned) -> str:
    return owner_key(owned.user, owned.os_user)


def artifacts_of(job_id: int) -> str:
    """A holder of blobs, as `outputs_of` and the hash of a tree are."""
    return f"{ARTIFACTS}{job_id}"


def calls_of(job_id: int) -> str:
    """Holds the arguments and results of an executor. The job is that of its workers, and is deleted with its pool."""
    return f"calls {job_id}"


def outputs_of(job_id: int) -> str:
    return f"outputs {job_id}"


def in_steps(items: Iterable[_Item]) -> Iterator[list[_Item]]:
    """As many at a time as one transaction should take."""
    rest = iter(items)
    return iter(lambda: list(islice(rest, STEP)), [])


def pieces_of(digest: str, size: int, content: Iterable[bytes]) -> Iterator[Piece]:
    """Raises Invalid if the content is shorter than `size`."""
    offset = 0
    for data in content if size else [b""]:
        yield Piece(digest, size, offset, data)
        offset += len(data)
    if offset < size:
        raise Invalid("sha256", f"the content of {digest} is cut short.")


class Blobs:
    def __init__(
        self, store: BlobStore, database: Store, settings: Settings, commits: CommitLoop, watchers: Watchers
    ) -> None:
        self.files = store
        self._table = database.blobs
        self._settings = settings
        self._write = commits.write
        self._watchers = watchers
        self._changing = asyncio.Lock()  # Nothing is removed while a blob is named, held or pinned.
        self._pins: Counter[str] = Counter()
        self._quota = Quota(store, self._table, settings)
        self._unfinished = UnfinishedBlobs(store, self._table, settings)
        self._has_looked_for_strays = self._is_directory_synced = False

    async def usage(self, owner: str) -> int:
        if owner not in self._quota.stored:
            async with self._changing:
                self._quota.stored[owner] = await asyncio.to_thread(self._table.bytes_of, owner)
        return self._quota.stored[owner]

    async def missing(self, owner: str, plain: Sequence[str], tops: Sequence[str]) -> AsyncIterator[dict[str, int]]:
        """Yields what the owner lacks of plain blobs and of trees, each with how many of its bytes have arrived."""
        checks.check_count("blobs", asked := [*plain, *tops], _MOST_ASKED_FOR)
        for digest in asked:
            check_digest("sha256", digest)
        async with self._changing:
            if found := self._table.find(owner, asked):
                await self._write(self._table.change, owner, found, check_at=self._expiry())
                self._watchers.wake([BLOBS_ADDED])
        absent = [digest for digest in asked if digest not in found]
        unproven = [found[top] for top in tops if top in found and found[top].tree_state != TreeState.COMPLETE]
        received = await asyncio.to_thread(self.files.received_bytes, owner) if absent or unproven else {}

        def with_lengths(digests: list[str]) -> dict[str, int]:
            return {digest: received.get(digest, 0) for digest in digests}

        if absent:
            yield with_lengths(absent)
        for tree in unproven:
            async for page in self._missing_files(tree):
                yield with_lengths(page)

    async def missing_fingerprints(self, owner: str, sizes: Mapping[str, int]) -> dict[str, int]:
        """Those that none of the owner's blobs has, each with how many of its bytes have arrived."""
        if not sizes:
            return {}
        checks.check_count("fingerprints", sizes, _MOST_ASKED_FOR)
        for fingerprint, size in sizes.items():
            check_digest("fingerprints", fingerprint)
            if size < trees.LARGE_FILE:
                raise Invalid("fingerprints", f"a blob below {units.size(trees.LARGE_FILE)} has none. Give its hash.")
        trees.keep_freed_pieces()  # Large blobs are about to arrive.
        candidates = await asyncio.to_thread(self._table.of_sizes, owner, {*sizes.values()})
        absent = sizes.keys() - await asyncio.to_thread(self.files.fingerprints, candidates)
        await self.check_fits(owner, sum(sizes[one] for one in absent))
        received = await asyncio.to_thread(self.files.received_bytes, owner)
        return {one: received.get(name_for(one), 0) for one in absent}

    async def write(self, owner: str, messages: AsyncIterator[Sequence[Piece]], holder: str | None = None) -> None:
        """Stores the blobs that arrive whole, even if `messages` then fails."""
        await self.usage(owner)
        directory = self.files.new_unfinished(owner)
        self._unfinished.in_use.add(directory)  # Before it is made, or it could pass for a leftover.
        with _disk_errors():
            incoming = Incoming(self.files, owner, directory)
        arriving: dict[str, int] = {}  # sizes by name
        writing: asyncio.Future[None] = asyncio.ensure_future(asyncio.sleep(0))

        async def store_whole() -> None:
            for name in await self._store_whole(owner, incoming, holder):
                self._quota.arriving[owner] -= arriving.pop(name, 0)

        async def finish() -> None:
            try:
                with suppress(Exception):  # It is raised below.
                    await _uninterrupted(writing)
                await store_whole()
            finally:
                incoming.close()
                self._unfinished.in_use.discard(incoming.directory)
                self._quota.arriving[owner] -= sum(arriving.values())
                await asyncio.to_thread(self._unfinished.trim, owner, incoming.obsolete)
            writing.result()

        try:
            async for pieces in messages:  # The next one arrives while a thread writes the last.
                await _uninterrupted(writing)
                if len(incoming.whole) >= STEP:
                    await _uninterrupted(writing := asyncio.ensure_future(store_whole()))
                if new := _new_sizes(pieces, arriving):
                    self._quota.check_blobs(owner, new)
                    arriving |= new
                    self._quota.arriving[owner] += sum(new.values())
                writing = asyncio.get_running_loop().run_in_executor(None, _add_all, incoming, pieces)
        except BaseException:
            with suppress(Exception):  # The first error is the cause.
                await _uninterrupted(finish())
            raise
        await _uninterrupted(finish())

    async def write_from(self, owner: str, pieces: Iterator[Piece], holder: str | None = None) -> None:
        """`write` for an iterator that blocks."""

        def next_message() -> list[Piece]:
            message, size = list[Piece](), 0
            while size < trees.PIECE_SIZE and len(message) < STEP and (piece := next(pieces, None)):
                message.append(piece)
                size += len(piece.data)
            return message

        async def messages() -> AsyncIterator[list[Piece]]:
            while message := await asyncio.to_thread(next_message):
                yield message

        await self.write(owner, messages(), holder)

    def sizes(self, owner: str, digests: Collection[str]) -> dict[str, int]:
        """Raises NotFound unless the owner has them all."""
        found = self._table.find(owner, digests)
        for digest in digests:
            if digest not in found:
                check_digest("sha256", digest)
                raise unknown_blob(digest)
        return {digest: blob.size for digest, blob in found.items()}

    async def read(self, owner: str, digests: Sequence[str], offset: int) -> AsyncIterator[bytes]:
        """One blob after the other. It holds nothing open between pieces, so a reader that stalls costs nothing."""
        checks.check_count("followed_by", digests[1:], MOST_FOLLOWING)
        sizes = self.sizes(owner, digests)
        checks.check_range("offset", offset, 0, sum(sizes[digest] for digest in digests))
        ranges, space = list[tuple[str, int, int]](), trees.PIECE_SIZE
        for digest in digests:
            while offset < sizes[digest]:
                length = min(space, sizes[digest] - offset)
                ranges.append((digest, offset, length))
                offset, space = offset + length, space - length
                if not space:
                    yield await self.read_ranges(ranges)
                    ranges, space = [], trees.PIECE_SIZE
            offset -= sizes[digest]
        if ranges:
            yield await self.read_ranges(ranges)

    async def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> bytes:
        """Each is a hash, an offset and a length. The caller has checked who may read them."""
        parts: list[bytes] = []

        def read() -> None:
            for digest, offset, length in ranges:
                if len(data := self.files.read(digest, offset, length)) < length:
                    return
                parts.append(data)

        with suppress(FileNotFoundError):
            await asyncio.to_thread(read)
        if len(parts) < len(ranges):
            await self.verify(digest := ranges[len(parts)][0])
            raise unknown_blob(digest)
        return b"".join(parts)

    async def verify(self, digest: str) -> None:
        """Forgets the blob if its file is damaged or gone, so that it is not taken for sent."""
        if not await asyncio.to_thread(self.files.is_intact, digest):
            async with self._changing:
                await self._forget([digest])
                self.files.remove(digest)

    @asynccontextmanager
    async def pinned(self, owner: str, tree: str, field: str) -> AsyncIterator[None]:
        """Keeps a tree until the job that names it is committed. Raises NotFound if any of it is missing."""
        check_digest(field, tree)
        self._pins[tree] += 1
        try:
            async with self._changing:
                blob = self._table.find(owner, [tree]).get(tree)
            if not (blob and await self._is_complete(blob)):
                raise NotFound("some of its files are not on the server. Send them, and submit again.", field=field)
            yield
        finally:
            self._pins -= Counter([tree])

    async def delete(self, owner: str, digest: str) -> None:
        check_digest("sha256", digest)
        await self._write(self._table.change, owner, [digest], check_at=0)
        await self.remove_unused()

    async def hold(self, owner: str, holder: str, digests: Collection[str]) -> None:
        """Raises NotFound unless the owner has them all."""
        async with self._changing:
            await self._write(self._table.hold, owner, holder, self.sizes(owner, digests))

    async def let_go(self, owner: str, holder: str, digests: Collection[str]) -> None:
        await self._write(self._table.let_go, owner, holder, digests)
        await self.remove_unused()

    async def release(self, holders: Collection[str]) -> None:
        for holder in self._table.holding(holders):
            while await self._write(self._table.release, holder, None):
                pass
            await self.remove_unused()

    async def release_outputs(self, job_ids: Collection[int]) -> None:
        for job_id in self._table.with_outputs(job_ids):
            while await self._write(self._table.remove_outputs, job_id):
                pass
        await self.release(list(map(outputs_of, job_ids)))

    async def release_named(self, digests: Collection[str]) -> None:
        """For the hashes that deleted jobs named. Most are those of lists."""
        if owned := {*digests} - self._table.unowned(digests):
            await self._write(self._table.check_soon, owned)
            await self.remove_unused()

    async def remove_unused(self) -> float | None:
        """Returns when more may be."""
        while (next_check := self._table.next_check()) is not None and next_check <= time.time():
            async with self._changing:
                await self._check(await asyncio.to_thread(self._table.due, time.time()))
        return next_check

    async def clean_up(self) -> float | None:
        """A duty. It also removes what broken streams and crashes have left."""
        if not self._has_looked_for_strays:
            await self._match_files_and_rows()
            self._has_looked_for_strays = True
        times = [await self.remove_unused(), await asyncio.to_thread(self._unfinished.remove_old)]
        return min(filter(None, times), default=None)

    def for_backup(self, *, with_artifacts: bool) -> Iterator[str]:
        """Blocks."""
        for page in in_steps(self.files.digests()):
            yield from page if with_artifacts else {*page} - self._table.only_artifacts(page)

    async def check_fits(self, owner: str, size: int) -> None:
        """Raises Exhausted, before hours are spent on a transfer. What is arriving may be an earlier try of it."""
        await self.usage(owner)
        if size:
            self._quota.check(owner, size - min(size, self._quota.arriving[owner]))

    async def _match_files_and_rows(self) -> None:
        """A crash can leave a file with no row, and a restored backup a row with no file."""
        pages = in_steps(self.files.digests())
        while page := await asyncio.to_thread(next, pages, None):
            async with self._changing:
                await asyncio.to_thread(self._remove_files, page)
        after = ""
        while True:
            async with self._changing:
                page = await asyncio.to_thread(self._table.hashes_after, after)
                if absent := await asyncio.to_thread(self.files.absent, page):
                    await self._forget(absent)
            if not page:
                return
            after = page[-1]

    async def _forget(self, digests: Collection[str]) -> None:
        await self._write(self._table.forget_damaged, digests)
        for owner in self._quota.stored:
            self._quota.stored[owner] = await asyncio.to_thread(self._table.bytes_of, owner)

    async def _is_complete(self, tree: Blob) -> bool:
        return tree.tree_state == TreeState.COMPLETE or await anext(self._missing_files(tree), None) is None

    async def _missing_files(self, tree: Blob) -> AsyncIterator[list[str]]:
        owner, top, after = tree.owner, tree.hash, ""
        if tree.tree_state == TreeState.UNREAD:
            try:
                await self._hold_files(owner, top)
            except FileNotFoundError:
                await self.verify(top)
                yield [top]
                return
        try:
            await self.check_fits(owner, await asyncio.to_thread(self._table.missing_bytes, owner, top))
        except Exhausted:
            await self.delete(owner, top)
            raise
        while page := await asyncio.to_thread(self._table.missing_files, owner, top, after):
            yield page
            after = page[-1]
        if not after:
            await self._write(self._table.change, owner, [top], tree_state=TreeState.COMPLETE)

    async def _hold_files(self, owner: str, top: str) -> None:
        with self.files.path(top).open("rb") as file:
            pages = in_steps((entry.content, entry.size) for entry in trees.read(file) if entry.is_file)
            async with self._changing:
                try:
                    while page := await asyncio.to_thread(next, pages, None):
                        await self._write(self._table.hold, owner, top, dict(page))
                except trees.Damaged as error:
                    raise Invalid("trees", f"{top} is no valid tree: {error}.") from None
                state = TreeState.HOLDS_ITS_FILES
                await self._write(self._table.change, owner, [top], tree_state=state, check_at=self._expiry())

    async def _store_whole(self, owner: str, incoming: Incoming, holder: str | None) -> Collection[str]:
        """Returns the names under which they arrived."""
        if not incoming.whole:
            return ()
        with _disk_errors():
            await asyncio.to_thread(_sync, incoming)
            async with self._changing:
                whole, incoming.whole = incoming.whole, {}
                try:
                    await asyncio.to_thread(self._move_into_store, incoming, whole)
                    await self._add_rows(owner, whole.values(), holder)
                except BaseException:  # As when the server stops. The next one removes the files that have no rows.
                    incoming.keep_as_beginnings(whole)
                    raise
        self._watchers.wake([BLOBS_ADDED])
        return whole

    async def _add_rows(self, owner: str, sizes: Iterable[tuple[str, int]], holder: str | None) -> None:
        for page in map(dict, in_steps(sizes)):
            known = self._table.find(owner, page)
            await self._write(self._table.add, owner, page, self._expiry(), holder)
            self._quota.stored[owner] += sum(size for digest, size in page.items() if digest not in known)

    def _move_into_store(self, incoming: Incoming, whole: Whole) -> None:
        incoming.store(whole)
        durable.sync(self.files.directory)
        if not self._is_directory_synced:
            durable.sync(self.files.directory.parent)
            self._is_directory_synced = True

    async def _check(self, due: list[tuple[Blob, bool]]) -> None:
        by_owner: dict[str, list[tuple[Blob, bool]]] = defaultdict(list)
        for one in due:
            by_owner[one[0].owner].append(one)
        for owner, own in by_owner.items():
            pinned = [blob.hash for blob, _ in own if blob.hash in self._pins or self._is_being_sent(blob)]
            unused = {blob.hash: blob.size for blob, is_used in own if not is_used and blob.hash not in pinned}
            await self._write(self._table.change, owner, [blob.hash for blob, is_used in own if is_used], check_at=None)
            await self._write(self._table.change, owner, pinned, check_at=self._expiry())
            for tree in self._table.holding(unused):
                await self._write(self._table.change, owner, [tree], tree_state=TreeState.UNREAD)
                while await self._write(self._table.release, tree, owner):
                    pass
            await self._write(self._table.remove, owner, unused)
            if owner in self._quota.stored:
                self._quota.stored[owner] -= sum(unused.values())
            await asyncio.to_thread(self._remove_files, unused)

    def _is_being_sent(self, tree: Blob) -> bool:
        """An upload may take longer than `unused_blob_timeout`, and would then start again for ever."""
        return tree.tree_state == TreeState.HOLDS_ITS_FILES and self._quota.arriving[tree.owner] > 0

    def _remove_files(self, digests: Collection[str]) -> None:
        for digest in self._table.unowned(digests):
            self.files.remove(digest)

    def _expiry(self) -> float:
        return time.time() + self._settings.unused_blob_timeout


def unknown_blob(digest: str) -> NotFound:
    return NotFound(f"you have no blob {digest}. It was never sent, has been removed, or was damaged.", field="sha256")


async def _uninterrupted(work: Awaitable[None]) -> None:
    """It goes on if the caller is cancelled. An error is then dropped, which `asyncio.shield` may log."""
    future = asyncio.ensure_future(work)
    if not future.done():
        future.add_done_callback(lambda _: future.cancelled() or future.exception())
        await asyncio.wait([future])
    future.result()


def _new_sizes(pieces: Iterable[Piece], known: Collection[str]) -> dict[str, int]:
    """By name. Where pieces disagree about a size, the quota must count the largest."""
    sizes: dict[str, int] = {}
    for piece in pieces:
        if (name := piece.name) not in known:
            sizes[name] = max(piece.size, sizes.get(name, 0))
    return sizes


def _add_all(incoming: Incoming, pieces: Sequence[Piece]) -> None:
    with _disk_errors():
        for piece in pieces:
            incoming.add(piece)


def _sync(incoming: Incoming) -> None:
    if len(incoming.whole) <= _MOST_SINGLE_SYNCS:
        for name in incoming.whole:
            durable.sync(f"{incoming.directory}/{name}")
        return
    fd = os.open(incoming.directory, os.O_RDONLY)
    try:
        linux.syncfs(fd)
    finally:
        os.close(fd)


@contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Exhausted(f"the server cannot store a blob: {error.strerror}. Check its disk.") from error
