"""Takes the snapshots of a job's `upload` and of its inputs, and sends what the server lacks of them.

A file is hashed first, so that it is sent only if the server lacks it. A large one would then be read twice. So if its
fingerprint shows that it is new to the server, it is hashed while it is sent.
"""

import hashlib
import io
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import IO

from batchctl import snapshots, trees
from batchctl.client import blobs
from batchctl.client.errors import InvalidRequest
from batchctl.client.requests.paths import UNSENT
from batchctl.client.wire.connection import Connection
from batchctl.v1.blob_service_pb2 import FindMissingBlobsRequest
from batchctl.v1.job_service_pb2 import CreateLargeJobRequest
from batchctl.v1.spec_pb2 import JobSpec
from batchctl.wire_text import from_wire

_MOST_IN_MEMORY = 4 * 1024 * 1024
_MOST_STAMP_FILES = 100
_MOST_LARGE_FILES = 5000  # of one snapshot. FindMissingBlobs takes the fingerprints of two.


async def send(connection: Connection, spec: JobSpec, lists: Sequence[CreateLargeJobRequest]) -> None:
    """Snapshots and sends each tree that the spec marks as UNSENT, and puts its hash in the spec."""
    offload = connection.transport.offload
    sender = blobs.Sender(connection, connection.on_upload)
    with ExitStack() as files:
        try:
            taken = await offload(partial(_take_all, spec, lists, connection, files))
            if large := [file for one in taken.values() for file in one.large_files]:
                await _send_while_hashing(sender, [file.content for file in large])
            for field, one in taken.items():
                setattr(spec, field, await offload(one.finish))
            await sender.send(
                FindMissingBlobsRequest(trees=[one.sha256 for one in taken.values()]),
                lambda: (content for one in taken.values() for content in one.contents()),
            )
        except OSError as error:
            raise InvalidRequest(snapshots.problem_with(error), field="upload") from None


async def _send_while_hashing(sender: blobs.Sender, contents: list[blobs.Content]) -> None:
    """Sends those whose fingerprints are new to the server. What is left is sent by its hash, with the tree."""
    trees.keep_freed_pieces()
    wanted = FindMissingBlobsRequest(fingerprints={content.sha256: content.size for content in contents})
    with suppress(InvalidRequest):  # The server has the beginning of another file with the same fingerprint.
        await sender.send(wanted, lambda: contents)


class _LargeFile:
    """A file that is known by its fingerprint at first, and is hashed while it is sent."""

    def __init__(self, file: snapshots.Unhashed) -> None:
        self._file = file
        self._size = file.status.st_size
        self._sha256 = ""
        fingerprint = trees.fingerprint(file.path, self._size)
        self.content = blobs.Content(fingerprint, self._size, self._read, file.path, lambda: self._sha256)

    def set_hash(self) -> None:
        """Writes the hash into the tree. It reads the file if that was not sent, or has changed meanwhile."""
        if not self._sha256 or self._file.has_changed:
            entry = trees.entry_of("", os.fsencode(self._file.path), self._file.status)
            if entry.size < self._size:  # The tree has its size already.
                raise blobs.changed(self._file.path)
            self._sha256 = entry.content
        self._file.set_hash(self._sha256)

    def _read(self, offset: int) -> Iterator[bytes]:
        """A thread hashes each piece while it is sent. The hash is known before the last one is yielded."""
        checksum, end = hashlib.sha256(), offset
        for piece in trees.pieces_of(self._file.path, 0, offset):
            checksum.update(piece)
        with ThreadPoolExecutor(1) as thread:
            hashing = thread.submit(checksum.update, b"")
            for piece in trees.pieces_of(self._file.path, offset, self._size):
                earlier, hashing = hashing, thread.submit(checksum.update, piece)
                earlier.result()
                if (end := end + len(piece)) == self._size:
                    hashing.result()
                    self._sha256 = checksum.hexdigest()
                yield piece


class _Snapshot:
    """One tree that is being uploaded. `files` closes its temporary files."""

    def __init__(self, key: str, root: str, found: Iterable[trees.Found], files: ExitStack) -> None:
        """Its stamps are kept for the next snapshot with the same `key`, if there is a place for them."""
        self._root = root
        self._stamps_path = os.path.join(_stamps_directory(), hashlib.sha256(os.fsencode(key)).hexdigest()[:32])
        self._tree: IO[bytes] = files.enter_context(tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY))  # noqa: SIM115
        self._stamps: IO[bytes] = files.enter_context(tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY))  # noqa: SIM115
        earlier: IO[bytes] = io.BytesIO()
        with suppress(OSError):
            earlier = files.enter_context(open(self._stamps_path, "rb"))  # noqa: SIM115
        unhashed = snapshots.write(root, found, earlier, self._stamps, self._tree, _MOST_LARGE_FILES)
        self.large_files = list(map(_LargeFile, unhashed))
        self.sha256 = ""
        self._size = self._tree.tell()

    def finish(self) -> str:
        """Completes the tree with the hashes of its large files, and returns its own hash."""
        for file in self.large_files:
            file.set_hash()
        with suppress(OSError):
            _save_stamps(self._stamps, self._stamps_path)
        checksum = hashlib.sha256()
        for piece in self._read(0):
            checksum.update(piece)
        self.sha256 = checksum.hexdigest()
        return self.sha256

    def contents(self) -> Iterator[blobs.Content]:
        yield blobs.Content(self.sha256, self._size, self._read)
        self._tree.seek(0)
        for entry in trees.read(self._tree):
            if entry.is_file:
                path = os.path.join(self._root, entry.name)
                yield blobs.Content(entry.content, entry.size, partial(trees.pieces_of, path, end=entry.size), path)

    def _read(self, offset: int) -> Iterator[bytes]:
        self._tree.seek(offset)
        return trees.take(self._tree, self._size - offset)


def _take_all(
    spec: JobSpec, lists: Sequence[CreateLargeJobRequest], connection: Connection, files: ExitStack
) -> dict[str, _Snapshot]:
    """Takes the snapshots, and returns each by the field of the spec that gets its hash."""
    taken = {}
    if spec.workdir_tree == UNSENT:
        root = os.path.realpath(from_wire(spec.workdir))
        # The home of a local server holds secrets, and the upload itself.
        left_out = filter(None, (from_wire(spec.output_dir), str(connection.endpoint.home.path), _stamps_directory()))
        found = snapshots.walk_directory(root, list(map(os.path.realpath, left_out)))
        taken["workdir_tree"] = _Snapshot(root, root, _reported(found, connection.on_upload), files)
    if spec.input_tree == UNSENT:
        inputs = [from_wire(one) for message in lists for one in message.inputs]
        key = f"inputs in {from_wire(spec.input_root) or os.path.dirname(inputs[0])}"
        taken["input_tree"] = _Snapshot(key, "/", _reported(snapshots.walk_files(inputs), connection.on_upload), files)
    return taken


def _reported(found: Iterable[trees.Found], on_progress: blobs.OnProgress | None) -> Iterator[trees.Found]:
    size = next_at = 0
    for count, one in enumerate(found):
        if on_progress and size >= next_at:
            on_progress(blobs.Progress(count, size, None, is_reading=True))
            next_at = size + trees.PIECE_SIZE
        yield one
        size += one[1].st_size


def _save_stamps(stamps: IO[bytes], path: str) -> None:
    """Writes them to the cache, and removes the oldest files there."""
    directory = os.path.dirname(path)
    os.makedirs(directory, mode=0o700, exist_ok=True)
    unfinished = f"{path}.{os.urandom(8).hex()}"
    size = stamps.seek(0, os.SEEK_END)
    stamps.seek(0)
    with open(unfinished, "wb") as file:
        file.writelines(trees.take(stamps, size))
    os.replace(unfinished, path)
    for old in sorted(os.scandir(directory), key=lambda entry: entry.stat().st_mtime)[:-_MOST_STAMP_FILES]:
        os.unlink(old)


def _stamps_directory() -> str:
    cache = os.environ.get("XDG_CACHE_HOME", "")
    return os.path.join(cache if os.path.isabs(cache) else os.path.expanduser("~/.cache"), "batchctl", "uploads")
