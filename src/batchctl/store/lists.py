"""Lists with an entry for each task. They are cut into chunks, so that one entry is read without the rest.

A chunk is its entries, separated by NUL and compressed with zlib. A list is known by the hash of all of them.
"""

import hashlib
import zlib
from collections.abc import Iterable

CHUNK_LENGTH = 256


class ListBuilder:
    """Builds a list piece by piece. It compresses each chunk as it fills, so a long list takes little memory."""

    def __init__(self) -> None:
        self.length = 0  # in entries
        self.size = 0  # in bytes, before compression
        self._chunks: list[bytes] = []
        self._compressed_size = 0
        self._rest: list[str] = []
        self._hash = hashlib.sha256()

    @property
    def memory(self) -> int:
        """About how many bytes it holds."""
        return self._compressed_size + sum(map(len, self._rest))

    def extend(self, entries: Iterable[str]) -> None:
        """No entry may hold a NUL."""
        waiting = [*self._rest, *entries]
        self.length += len(waiting) - len(self._rest)
        whole = len(waiting) - len(waiting) % CHUNK_LENGTH
        for start in range(0, whole, CHUNK_LENGTH):
            self._pack(waiting[start : start + CHUNK_LENGTH])
        self._rest = waiting[whole:]

    def finish(self) -> tuple[str, list[bytes]]:
        """Returns the list's hash and its chunks."""
        if self._rest:
            self._pack(self._rest)
        return self._hash.hexdigest(), self._chunks

    def _pack(self, entries: list[str]) -> None:
        data = "\0".join(entries).encode(errors="surrogateescape")
        self.size += len(data)
        self._hash.update(data + b"\0")
        self._chunks.append(zlib.compress(data, 1))
        self._compressed_size += len(self._chunks[-1])


def unpack(chunk: bytes) -> list[str]:
    return zlib.decompress(chunk).decode(errors="surrogateescape").split("\0")
