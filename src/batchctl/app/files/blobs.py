"""What callers can do with blobs: ask which are missing, send them, read them, and keep them for a job.

A blob's file is in place before its row is written, and is removed after its row. So a crash can only leave a file
too many, which the next server removes.
"""

import asyncio
from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

from batchctl import trees, units
from batchctl.app.commits.loop import CommitLoop
from batchctl.app.commits.watchers import BLOBS_ADDED, Watchers
from batchctl.app.config.settings import Settings
from batchctl.app.files.blob_collector import BlobCollector
from batchctl.app.files.blob_space import BlobSpace
from batchctl.app.files.blob_stream import BlobStream
from batchctl.core.model.principal import Owned
from batchctl.data.blob_store import BlobStore, Piece, check_digest, name_for
from batchctl.errors import Exhausted, Invalid, NotFound
from batchctl.spec import checks
from batchctl.store.blobs import STEP, Blob, TreeState, in_steps, owner_key
from batchctl.store.store import Store

MOST_FOLLOWING = 1000  # blobs that one read may name after its first
_MOST_ASKED_FOR = 10_000

Range = tuple[str, int, int]  # a blob's hash, an offset and a length


class Blobs:
    def __init__(
        self, files: BlobStore, store: Store, settings: Settings, commits: CommitLoop, watchers: Watchers
    ) -> None:
        self.files = files
        self._table = store.blobs
        self._commits = commits
        self._watchers = watchers
        self._space = BlobSpace(files, store.blobs, settings)
        self.collector = BlobCollector(self._space, commits)

    async def usage(self, owner: str) -> int:
        """How many bytes of the owner's quota are in use."""
        return await self._space.usage(owner)

    async def check_fits(self, owner: str, size: int) -> None:
        await self._space.check_fits(owner, size)

    # Sending.

    async def missing(self, owner: str, plain: Sequence[str], tops: Sequence[str]) -> AsyncIterator[dict[str, int]]:
        """Yields pages of the hashes that the owner has yet to send, each with how many of its bytes have arrived.

        `tops` are the hashes of trees, whose files are looked for too.
        """
        asked = [*plain, *tops]
        checks.check_count("blobs", asked, _MOST_ASKED_FOR)
        for digest in asked:
            check_digest("sha256", digest)
        async with self._space.lock:
            if found := self._table.find(owner, asked):  # The caller will rely on these, so they are kept for longer.
                await self._commits.write(self._table.change, owner, found, check_at=self._space.expiry())
                self._watchers.wake([BLOBS_ADDED])
        absent = [digest for digest in asked if digest not in found]
        incomplete = [found[top] for top in tops if top in found and found[top].tree_state != TreeState.COMPLETE]
        if not absent and not incomplete:
            return

        received = await asyncio.to_thread(self.files.received_bytes, owner)
        if absent:
            yield {digest: received.get(digest, 0) for digest in absent}
        for tree in incomplete:
            async for page in self._missing_files(tree):
                yield {digest: received.get(digest, 0) for digest in page}

    async def missing_fingerprints(self, owner: str, sizes: Mapping[str, int]) -> dict[str, int]:
        """The fingerprints that none of the owner's blobs has, each with how many of its bytes have arrived."""
        if not sizes:
            return {}
        checks.check_count("fingerprints", sizes, _MOST_ASKED_FOR)
        for fingerprint, size in sizes.items():
            check_digest("fingerprints", fingerprint)
            if size < trees.LARGE_FILE:
                raise Invalid("fingerprints", f"a blob below {units.size(trees.LARGE_FILE)} has none. Give its hash.")
        trees.keep_freed_pieces()  # Large blobs are about to arrive.
        candidates = await asyncio.to_thread(self._table.of_sizes, owner, set(sizes.values()))
        absent = sizes.keys() - await asyncio.to_thread(self.files.fingerprints, candidates)
        await self.check_fits(owner, sum(sizes[fingerprint] for fingerprint in absent))
        received = await asyncio.to_thread(self.files.received_bytes, owner)
        return {fingerprint: received.get(name_for(fingerprint), 0) for fingerprint in absent}

    async def write(self, owner: str, messages: AsyncIterator[Sequence[Piece]], holder: str | None = None) -> None:
        """Stores the blobs that arrive whole, even if `messages` then fails."""
        await self._space.usage(owner)
        await BlobStream(self._space, self._commits, self._watchers, owner, holder).receive(messages)

    async def write_from(self, owner: str, pieces: Iterator[Piece], holder: str | None = None) -> None:
        """`write` for an iterator that blocks."""
        await self.write(owner, _in_messages(pieces), holder)

    # Reading.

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
        for ranges in _ranges_of_pieces(digests, sizes, offset):
            yield await self.read_ranges(ranges)

    async def read_ranges(self, ranges: Sequence[Range]) -> bytes:
        """The caller has checked who may read them."""
        parts = await asyncio.to_thread(self._read_while_whole, ranges)
        if len(parts) < len(ranges):
            digest, _, _ = ranges[len(parts)]
            await self.collector.remove_if_damaged(digest)
            raise unknown_blob(digest)
        return b"".join(parts)

    def _read_while_whole(self, ranges: Sequence[Range]) -> list[bytes]:
        """It stops at the first range whose file is missing or too short."""
        parts = []
        with suppress(FileNotFoundError):
            for digest, offset, length in ranges:
                data = self.files.read(digest, offset, length)
                if len(data) < length:
                    break
                parts.append(data)
        return parts

    def for_backup(self, *, with_artifacts: bool) -> Iterator[str]:
        """The hashes of the blobs to copy. Blocks."""
        for page in in_steps(self.files.digests()):
            yield from page if with_artifacts else set(page) - self._table.only_artifacts(page)

    # Keeping and letting go.

    @asynccontextmanager
    async def pinned(self, owner: str, tree: str, field: str) -> AsyncIterator[None]:
        """Keeps a tree until the job that names it is committed. Raises NotFound if any of it is missing."""
        check_digest(field, tree)
        with self.collector.pin(tree):
            async with self._space.lock:
                blob = self._table.find(owner, [tree]).get(tree)
            if not (blob and await self._is_complete(blob)):
                raise NotFound("some of its files are not on the server. Send them, and submit again.", field=field)
            yield

    async def hold(self, owner: str, holder: str, digests: Collection[str]) -> None:
        """Keeps them until the holder lets go. Raises NotFound unless the owner has them all."""
        async with self._space.lock:
            await self._commits.write(self._table.hold, owner, holder, self.sizes(owner, digests))

    async def let_go(self, owner: str, holder: str, digests: Collection[str]) -> None:
        await self._commits.write(self._table.let_go, owner, holder, digests)
        await self.collector.remove_unused()

    async def delete(self, owner: str, digest: str) -> None:
        """It stays if a job or a tree uses it."""
        check_digest("sha256", digest)
        await self._commits.write(self._table.change, owner, [digest], check_at=0)
        await self.collector.remove_unused()

    # The files of a tree.

    async def _is_complete(self, tree: Blob) -> bool:
        return tree.tree_state == TreeState.COMPLETE or await anext(self._missing_files(tree), None) is None

    async def _missing_files(self, tree: Blob) -> AsyncIterator[list[str]]:
        """Yields pages of hashes. If there are none, it records that the tree is complete."""
        owner, top = tree.owner, tree.hash
        if tree.tree_state == TreeState.UNREAD:
            try:
                await self._hold_files(owner, top)
            except FileNotFoundError:
                await self.collector.remove_if_damaged(top)
                yield [top]
                return
        try:
            await self.check_fits(owner, await asyncio.to_thread(self._table.missing_bytes, owner, top))
        except Exhausted:
            await self.delete(owner, top)
            raise
        after = ""
        while page := await asyncio.to_thread(self._table.missing_files, owner, top, after):
            yield page
            after = page[-1]
        if not after:
            await self._commits.write(self._table.change, owner, [top], tree_state=TreeState.COMPLETE)

    async def _hold_files(self, owner: str, top: str) -> None:
        """Reads a tree, and makes it the holder of each file that it lists, whether or not that has arrived."""
        with self.files.path(top).open("rb") as file:
            pages = in_steps((entry.content, entry.size) for entry in trees.read(file) if entry.is_file)
            async with self._space.lock:
                try:
                    while page := await asyncio.to_thread(next, pages, None):
                        await self._commits.write(self._table.hold, owner, top, dict(page))
                except trees.Damaged as error:
                    raise Invalid("trees", f"{top} is no valid tree: {error}.") from None
                await self._commits.write(
                    self._table.change,
                    owner,
                    [top],
                    tree_state=TreeState.HOLDS_ITS_FILES,
                    check_at=self._space.expiry(),
                )


def owner_of(owned: Owned) -> str:
    """The name under which the blobs of this job or caller are stored."""
    return owner_key(owned.user, owned.os_user)


def unknown_blob(digest: str) -> NotFound:
    return NotFound(f"you have no blob {digest}. It was never sent, has been removed, or was damaged.", field="sha256")


def pieces_of(digest: str, size: int, content: Iterable[bytes]) -> Iterator[Piece]:
    """Raises Invalid if the content is shorter than `size`."""
    offset = 0
    for data in content if size else [b""]:
        yield Piece(digest, size, offset, data)
        offset += len(data)
    if offset < size:
        raise Invalid("sha256", f"the content of {digest} is cut short.")


async def _in_messages(pieces: Iterator[Piece]) -> AsyncIterator[list[Piece]]:
    while message := await asyncio.to_thread(_next_message, pieces):
        yield message


def _next_message(pieces: Iterator[Piece]) -> list[Piece]:
    message: list[Piece] = []
    size = 0
    while size < trees.PIECE_SIZE and len(message) < STEP and (piece := next(pieces, None)):
        message.append(piece)
        size += len(piece.data)
    return message


def _ranges_of_pieces(digests: Sequence[str], sizes: Mapping[str, int], offset: int) -> Iterator[list[Range]]:
    """Cuts the blobs, laid end to end and from `offset` on, into pieces. A piece may span several small blobs."""
    ranges: list[Range] = []
    bytes_left = trees.PIECE_SIZE
    for digest in digests:
        while offset < sizes[digest]:
            length = min(bytes_left, sizes[digest] - offset)
            ranges.append((digest, offset, length))
            offset += length
            bytes_left -= length
            if not bytes_left:
                yield ranges
                ranges = []
                bytes_left = trees.PIECE_SIZE
        offset -= sizes[digest]
    if ranges:
        yield ranges
