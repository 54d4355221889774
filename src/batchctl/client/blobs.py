"""Sends, reads and deletes blobs. Only what the server lacks is sent, and a broken transfer goes on where it ended."""

from __future__ import annotations

import hashlib
import io
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import aclosing
from functools import partial
from itertools import compress
from typing import NamedTuple

from batchctl import trees
from batchctl.client.errors import BatchctlError, InvalidRequest, Unavailable
from batchctl.client.wire.connection import Connection
from batchctl.errors import quoted
from batchctl.v1 import blob_service_pb2 as pb

_MOST_PIECES = 2000  # in one message
_PIECE_OVERHEAD = 100


class Damaged(BatchctlError):
    """What has arrived does not match its hash."""


class Content(NamedTuple):
    """A blob that can be sent."""

    sha256: str
    size: int
    read: Callable[[int], Iterable[bytes]]  # from that offset on, in pieces of up to `trees.PIECE_SIZE`
    name: str = ""  # of its file, for errors
    # If set, `sha256` is only a fingerprint, and this gives the hash once all has been read.
    final_sha256: Callable[[], str] | None = None


class Progress(NamedTuple):
    """How far a transfer is. `files` counts those that are whole."""

    files: int
    done_bytes: int
    total_bytes: int | None
    is_reading: bool = False  # An upload first reads its files, to find those that have changed.


OnProgress = Callable[[Progress], None]


def content_of(data: bytes) -> Content:
    return Content(hashlib.sha256(data).hexdigest(), len(data), partial(in_pieces, data))


def in_pieces(data: bytes, offset: int) -> Iterator[bytes]:
    return (data[start : start + trees.PIECE_SIZE] for start in range(offset, len(data), trees.PIECE_SIZE))


async def put(connection: Connection, content: Content) -> str:
    """Sends one blob, and returns its hash. Unless a job uses it, it is kept for `unused_blob_timeout`."""
    await send(connection, pb.FindMissingBlobsRequest(blobs=[content.sha256]), lambda: [content])
    return content.sha256


async def delete(connection: Connection, sha256: str) -> None:
    await connection.call(lambda stubs: stubs.blobs.DeleteBlob, pb.DeleteBlobRequest(sha256=sha256))


async def read(
    connection: Connection, request: pb.ReadBlobRequest, checksum: hashlib._Hash | None = None
) -> AsyncGenerator[bytes, None]:
    """Yields a blob's bytes, and verifies them at the end. With an offset, `checksum` has the bytes before it."""
    checksum = checksum or hashlib.sha256()
    async with aclosing(_read(connection, request)) as pieces:
        async for data in pieces:
            checksum.update(data)
            yield data
    _verify(request.sha256, checksum)


async def read_together(connection: Connection, job_id: int, sizes: dict[str, int]) -> dict[str, bytes]:
    """Reads several small outputs of a job in one round trip, and returns them by hash."""
    first, *others = sizes
    request = pb.ReadBlobRequest(sha256=first, followed_by=others, job_id=job_id)
    joined = io.BytesIO(b"".join([data async for data in _read(connection, request)]))
    contents = {sha256: joined.read(size) for sha256, size in sizes.items()}
    for sha256, data in contents.items():
        _verify(sha256, hashlib.sha256(data))
    return contents


async def _read(connection: Connection, request: pb.ReadBlobRequest) -> AsyncGenerator[bytes, None]:
    async with aclosing(connection.stream(lambda stubs: stubs.blobs.ReadBlob, request, follow=False)) as pieces:
        async for piece in pieces:
            data = piece.data  # Each access would copy it.
            request.offset += len(data)
            yield data


def _verify(sha256: str, checksum: hashlib._Hash) -> None:
    if checksum.hexdigest() != sha256:
        raise Damaged(f"the blob {sha256} does not match its checksum, so it is damaged. Make it again.")


async def send(
    connection: Connection, wanted: pb.FindMissingBlobsRequest, contents: Callable[[], Iterable[Content]]
) -> None:
    await Sender(connection).send(wanted, contents)


class _Missing:
    """The hashes that the server lacks. They are packed, as a set of strings would take five times the memory."""

    def __init__(self) -> None:
        self._offsets: dict[str, int] = {}  # of those whose beginning the server has
        self._by_prefix: defaultdict[str, bytearray] = defaultdict(bytearray)

    def __bool__(self) -> bool:
        return any(self._by_prefix.values())

    def add(self, sha256: str, offset: int) -> None:
        if (packed := bytes.fromhex(sha256)) not in (bucket := self._by_prefix[sha256[:3]]):
            bucket += packed
        if offset:
            self._offsets[sha256] = offset

    def start_of(self, content: Content) -> int:
        """The offset to send from. The last byte is always sent, since reading it gives the `final_sha256`."""
        return min(self._offsets.get(content.sha256, 0), max(content.size - 1, 0))

    def remove(self, sha256: str) -> bool:
        """Returns whether it was there."""
        packed, bucket = bytes.fromhex(sha256), self._by_prefix[sha256[:3]]
        if (start := bucket.find(packed)) >= 0:
            del bucket[start : start + len(packed)]
        return start >= 0


async def _find_missing(connection: Connection, wanted: pb.FindMissingBlobsRequest) -> _Missing:
    missing = _Missing()
    async with aclosing(connection.stream(lambda stubs: stubs.blobs.FindMissingBlobs, wanted, follow=False)) as pages:
        async for page in pages:
            for sha256, offset in page.received_bytes.items():
                missing.add(sha256, offset)
    return missing


class Sender:
    """Sends the blobs that the server lacks. The progress that it reports adds up over all calls of `send`."""

    def __init__(self, connection: Connection, on_progress: OnProgress | None = None) -> None:
        self._on_progress = on_progress
        self._connection = connection
        self._error: Exception | None = None
        self._active_at = time.monotonic()
        self._files = self._bytes = 0

    async def send(self, wanted: pb.FindMissingBlobsRequest, contents: Callable[[], Iterable[Content]]) -> None:
        """Returns once the server has all that is `wanted`. `contents` lists it, and may be called several times."""
        connection = self._connection
        self._error = None
        self._active_at = time.monotonic()
        while missing := await _find_missing(connection, wanted):
            requests = self._requests(contents, missing)
            try:
                await connection.send_once(lambda stubs: stubs.blobs.WriteBlobs, requests)
            except Unavailable as error:
                await connection.wait_to_retry(error, self._active_at + connection.timeout)
            except InvalidRequest as error:
                for content in contents():
                    if content.name and error.field == f"sha256[{content.sha256!r}]":
                        raise changed(content.name) from None
                raise
            else:
                # Asking again might never end: the fingerprint of a file that has changed since stays missing.
                if wanted.fingerprints and not self._error:
                    return
            if self._error:
                raise self._error

    def _requests(self, contents: Callable[[], Iterable[Content]], missing: _Missing) -> Iterator[pb.WriteBlobsRequest]:
        """Yields the messages of WriteBlobs. gRPC would only log an exception, so one is kept in `_error` instead."""
        try:
            chosen, bytes_to_send = self._choose(contents(), missing)
            total = self._bytes + bytes_to_send
            request, size = pb.WriteBlobsRequest(), 0
            for content, offset, data in _pieces_of(compress(contents(), chosen), missing):
                if size and (size + len(data) > trees.PIECE_SIZE or len(request.pieces) == _MOST_PIECES):
                    yield request
                    self._report(total)
                    request, size = pb.WriteBlobsRequest(), 0
                piece = request.pieces.add(sha256=content.sha256, size=content.size, offset=offset, data=data)
                is_last = offset + len(data) == content.size
                if content.final_sha256:
                    piece.fingerprint = content.sha256
                    piece.sha256 = content.final_sha256() if is_last else ""
                size += len(data) + _PIECE_OVERHEAD
                self._bytes += len(data)
                if content.name and is_last:
                    self._files += 1
            yield request
            self._report(total)
        except Exception as error:
            self._error = error

    @staticmethod
    def _choose(contents: Iterable[Content], missing: _Missing) -> tuple[bytearray, int]:
        """Whether each of the contents is to be sent, and how many bytes that makes."""
        chosen, size = bytearray(), 0
        for content in contents:
            is_missing = missing.remove(content.sha256)
            chosen.append(is_missing)
            if is_missing:
                size += content.size - missing.start_of(content)
        if missing:
            raise BatchctlError("the server asks for a blob that is not part of this upload. Submit again.")
        return chosen, size

    def _report(self, total: int) -> None:
        self._active_at = time.monotonic()
        if self._on_progress:
            self._on_progress(Progress(self._files, self._bytes, total))


def _pieces_of(contents: Iterable[Content], missing: _Missing) -> Iterator[tuple[Content, int, bytes]]:
    for content in contents:
        offset = missing.start_of(content)
        for data in content.read(offset) if content.size else [b""]:
            yield content, offset, data
            offset += len(data)
        if offset < content.size:
            raise changed(content.name)


def changed(name: str) -> InvalidRequest:
    return InvalidRequest(f"{quoted(name)} changed while it was being sent. Submit again when it is finished.")
