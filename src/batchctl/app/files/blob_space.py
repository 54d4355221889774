"""The disk space that blobs take: each owner's quota, and the unfinished blobs that broken streams have left."""

import asyncio
import time
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from batchctl import units
from batchctl.app.config.settings import Settings
from batchctl.data.blob_store import BlobStore
from batchctl.errors import Exhausted
from batchctl.runner.files import remove_tree
from batchctl.store.blobs import BlobTables


class BlobSpace:
    """The blobs' files and rows, with the lock and the counts of bytes that keep them in step."""

    def __init__(self, files: BlobStore, table: BlobTables, settings: Settings) -> None:
        self.files = files
        self.table = table
        self.lock = asyncio.Lock()  # Held to add, hold or remove blobs, so that none is removed as it comes into use.
        self.stored: dict[str, int] = {}  # bytes by owner. `usage` adds an owner.
        self.arriving: Counter[str] = Counter()  # bytes by owner
        self.open_streams: set[Path] = set()  # the directories that are being written
        self._settings = settings

    def expiry(self) -> float:
        """When a blob that is sent now will be removed, unless something uses it by then."""
        return time.time() + self._settings.unused_blob_timeout

    async def usage(self, owner: str) -> int:
        if owner not in self.stored:
            async with self.lock:
                self.stored[owner] = await asyncio.to_thread(self.table.bytes_of, owner)
        return self.stored[owner]

    async def check_fits(self, owner: str, size: int) -> None:
        """Raises Exhausted before hours are spent on a transfer. What is arriving may be an earlier try of it."""
        await self.usage(owner)
        if size:
            self._check(owner, size - min(size, self.arriving[owner]))

    def reserve(self, owner: str, sizes: Mapping[str, int]) -> None:
        """Counts blobs as arriving, or raises Exhausted. One that the owner has already needs no more quota."""
        size = sum(sizes.values())
        sent_again = 0
        if self.stored[owner] + self.arriving[owner] + size > self._settings.blob_quota:
            sent_again = sum(min(blob.size, sizes[name]) for name, blob in self.table.find(owner, sizes).items())
        self._check(owner, size, sent_again)
        self.arriving[owner] += size

    def _check(self, owner: str, size: int, sent_again: int = 0) -> None:
        quota = self._settings.blob_quota
        used = self.stored[owner] + self.arriving[owner]
        more = size - sent_again
        if more and used + more > quota:
            raise Exhausted(
                f"{units.size(more)} more would pass your quota for uploads, outputs and artifacts, which is "
                f"{units.size(quota)} with {units.size(used)} in use. Remove old jobs with `batchctl rm`, or send "
                "less. The server's setting blob_quota raises the limit.",
                setting="blob_quota",
            )
        if (free := self.files.free_space()) - size < self._settings.min_free_disk:
            problem = f"the server's disk has {units.size(free)} free, which is too little for {units.size(size)} more."
            raise Exhausted(f"{problem} Free some space there, as with `batchctl rm`.", setting="min_free_disk")

    def trim_unfinished(self, owner: str, obsolete: Collection[str]) -> None:
        """Removes the owner's unfinished blobs that are `obsolete` or stored, and any beyond the quota. Blocks."""
        bytes_left = self._settings.blob_quota
        for directory in set(self.files.unfinished(owner)) - self.open_streams:
            with suppress(OSError):
                for path in list(directory.iterdir()):
                    size = path.stat().st_size
                    if size > bytes_left or path.name in obsolete or self.table.find(owner, [path.name]):
                        path.unlink()
                    else:
                        bytes_left -= size
                directory.rmdir()

    def remove_old_unfinished(self) -> float | None:
        """Returns when the next one expires. Blocks."""
        expiries = []
        for directory in set(self.files.unfinished()) - self.open_streams:
            with suppress(FileNotFoundError):
                expiry = directory.stat().st_mtime + self._settings.unused_blob_timeout
                if expiry > time.time():
                    expiries.append(expiry)
                else:
                    remove_tree(directory)
        return min(expiries, default=None)
