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
    """Returns its hash. Unless a job comes to use it, it is kept for the server's `unused_blob_timeout`."""
    await send(connection, pb.FindMissingBlobsRequest(blobs=[content.sha256]), lambda: [content])
    return content.sha256


async def delete(connection: Connection, sha256: str) -> None:
    await connection.call(lambda stubs: stubs.blobs.DeleteBlob, pb.DeleteBlobRequest(sha256=sha256))


async def read(
    connection: Connection, request: pb.ReadBlobRequest, checksum: hashlib._Hash | None = None
) -> AsyncGenerator[bytes, None]:
    """Verifies it at the end. With an offset, `checksum` must have seen the bytes before that."""
    checksum = checksum or hashlib.sha256()
    async with aclosing(_read(connection, request)) as pieces:
        async for data in pieces:
            checksum.update(data)
            yield data
    _verify(request.sha256, checksum)


async def read_together(connection: Connection, job_id: int, sizes: dict[str, int]) -> dict[str, bytes]:
    """Small outputs of a job, by hash, in one round trip."""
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
            request.offset += len(data := piece.data)
            yield data


def _verify(sha256: str, checksum: hashlib._Hash) -> None:
    if checksum.hexdigest() != sha256:
        raise Damaged(f"the blob {sha256} does not match its checksum, so it is damaged. Make it again.")


async def send(
    connection: Connection,
    wanted: pb.FindMissingBlobsRequest,
    contents: Callable[[], Iterable[Content]],
    on_progress: OnProgress | None = None,
) -> None:
    """Returns once the server has all that is `wanted`. `contents` lists it, and may be called several times."""
    sender = _Sender(contents, on_progress)
    while missing := await _find_missing(connection, wanted):
        requests = sender.requests(missing)
        try:
            await connection.send_once(lambda stubs: stubs.blobs.WriteBlobs, requests)
        except Unavailable as error:
            await connection.wait_to_retry(error, sender.active_at + connection.timeout)
        except InvalidRequest as error:
            changed = next((one for one in contents() if one.name and one.sha256 in error.problem), None)
            raise _changed(changed) if changed else error from None
        if sender.error:
            raise sender.error


class _Missing:
    """A set of hashes. They are packed, as a set of strings would take five times the memory."""

    def __init__(self) -> None:
        self.offsets: dict[str, int] = {}  # of those whose beginning the server has
        self._by_prefix: defaultdict[str, bytearray] = defaultdict(bytearray)

    def __bool__(self) -> bool:
        return any(self._by_prefix.values())

    def add(self, sha256: str, offset: int) -> None:
        if (packed := bytes.fromhex(sha256)) not in (bucket := self._by_prefix[sha256[:3]]):
            bucket += packed
        if offset:
            self.offsets[sha256] = offset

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


class _Sender:
    def __init__(self, contents: Callable[[], Iterable[Content]], on_progress: OnProgress | None) -> None:
        self.error: Exception | None = None
        self.active_at = time.monotonic()
        self._contents = contents
        self._on_progress = on_progress
        self._files = self._bytes = 0

    def requests(self, missing: _Missing) -> Iterator[pb.WriteBlobsRequest]:
        """gRPC would only log an error in here, so it ends the stream and is kept in `error`."""
        try:
            chosen, bytes_to_send = self._choose(missing)
            total, request, size = self._bytes + bytes_to_send, pb.WriteBlobsRequest(), 0
            for content, offset, data in _pieces_of(compress(self._contents(), chosen), missing.offsets):
                if size and (size + len(data) > trees.PIECE_SIZE or len(request.pieces) == _MOST_PIECES):
                    yield request
                    self._report(total)
                    request, size = pb.WriteBlobsRequest(), 0
                request.pieces.add(sha256=content.sha256, size=content.size, offset=offset, data=data)
                size += len(data) + _PIECE_OVERHEAD
                self._bytes += len(data)
                self._files += bool(content.name) and offset + len(data) == content.size
            yield request
            self._report(total)
        except Exception as error:
            self.error = error

    def _choose(self, missing: _Missing) -> tuple[bytearray, int]:
        """Whether each of the contents is to be sent, and how many bytes that makes."""
        chosen, size = bytearray(), 0
        for content in self._contents():
            chosen.append(is_missing := missing.remove(content.sha256))
            size += content.size - missing.offsets.get(content.sha256, 0) if is_missing else 0
        if missing:
            raise BatchctlError("the server asks for a blob that is no part of this upload. Submit again.")
        return chosen, size

    def _report(self, total: int) -> None:
        self.active_at = time.monotonic()
        if self._on_progress:
            self._on_progress(Progress(self._files, self._bytes, total))


def _pieces_of(contents: Iterable[Content], offsets: dict[str, int]) -> Iterator[tuple[Content, int, bytes]]:
    for content in contents:
        offset = min(offsets.get(content.sha256, 0), content.size)
        for data in content.read(offset) if offset < content.size else [b""]:
            yield content, offset, data
            offset += len(data)
        if offset < content.size:
            raise _changed(content)


def of_file(path: str, sha256: str, size: int) -> Content:
    return Content(sha256, size, partial(trees.pieces_of, path, end=size), path)


def _changed(content: Content) -> InvalidRequest:
    return InvalidRequest(f"{quoted(content.name)} changed while it was being sent. Submit again when it is finished.")
