"""Bounds the disk space that blobs take: by each owner's quota, and by removing what broken streams have left."""

import time
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from batchctl import units
from batchctl.app.config.settings import Settings
from batchctl.data.blob_store import BlobStore
from batchctl.errors import Exhausted
from batchctl.runner import files
from batchctl.store.blobs import BlobTables


class Quota:
    def __init__(self, store: BlobStore, table: BlobTables, settings: Settings) -> None:
        self.stored: dict[str, int] = {}  # bytes, of the owners who have been asked about
        self.arriving: Counter[str] = Counter()  # bytes by owner
        self._files, self._table, self._settings = store, table, settings

    def check_blobs(self, owner: str, sizes: Mapping[str, int]) -> None:
        """`check` for blobs by their names. One that is sent again adds nothing."""
        size, stored = sum(sizes.values()), {}
        if self.stored[owner] + self.arriving[owner] + size > self._settings.blob_quota:
            stored = self._table.find(owner, sizes)
        self.check(owner, size, sent_again=sum(min(blob.size, sizes[name]) for name, blob in stored.items()))

    def check(self, owner: str, size: int, sent_again: int = 0) -> None:
        """Raises Exhausted. The owner must be in `stored`."""
        quota, used, more = self._settings.blob_quota, self.stored[owner] + self.arriving[owner], size - sent_again
        if more and used + more > quota:
            raise Exhausted(
                f"{units.size(more)} more would pass your quota for uploads, outputs and artifacts, which is "
                f"{units.size(quota)} with {units.size(used)} in use. Remove old jobs with `batchctl rm`, or send "
                "less. The server's setting blob_quota raises the limit.",
                setting="blob_quota",
            )
        if (free := self._files.free_space()) - size < self._settings.min_free_disk:
            problem = f"the server's disk has {units.size(free)} free, which is too little for {units.size(size)} more."
            raise Exhausted(f"{problem} Free some space there, as with `batchctl rm`.", setting="min_free_disk")


class UnfinishedBlobs:
    """Its methods block."""

    def __init__(self, store: BlobStore, table: BlobTables, settings: Settings) -> None:
        self.in_use: set[Path] = set()  # the directories that streams are writing
        self._files, self._table, self._settings = store, table, settings

    def trim(self, owner: str, obsolete: Collection[str]) -> None:
        """Removes beginnings that are `obsolete`, or whose blobs are stored. The rest may take as much as the quota."""
        space = self._settings.blob_quota
        for directory in {*self._files.unfinished(owner)} - self.in_use:
            with suppress(OSError):
                for path in list(directory.iterdir()):
                    size = path.stat().st_size
                    if size > space or path.name in obsolete or self._table.find(owner, [path.name]):
                        path.unlink()
                    else:
                        space -= size
                directory.rmdir()

    def remove_old(self) -> float | None:
        """Returns when the next will be old."""
        expiries = []
        for directory in {*self._files.unfinished()} - self.in_use:
            with suppress(FileNotFoundError):
                if (expiry := directory.stat().st_mtime + self._settings.unused_blob_timeout) > time.time():
                    expiries.append(expiry)
                else:
                    files.remove_tree(directory)
        return min(expiries, default=None)
