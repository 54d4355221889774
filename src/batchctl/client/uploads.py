"""Takes the snapshots of a job's `upload` and of its inputs, and sends what the server lacks of them."""

import hashlib
import io
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import IO

from batchctl import snapshots, trees
from batchctl.client import blobs
from batchctl.client.errors import InvalidRequest
from batchctl.client.submitting.places import UNSENT
from batchctl.client.wire.connection import Connection
from batchctl.ostext import from_wire
from batchctl.v1.blob_service_pb2 import FindMissingBlobsRequest
from batchctl.v1.job_service_pb2 import CreateLargeJobRequest
from batchctl.v1.spec_pb2 import JobSpec

_MOST_IN_MEMORY = 4 * 1024 * 1024
_MOST_STAMP_FILES = 100


class _Snapshot:
    def __init__(self, root: str, tree: IO[bytes]) -> None:
        self._root, self._tree = root, tree
        self._size = tree.tell()
        tree.seek(0)
        self.sha256: str = hashlib.file_digest(tree, "sha256").hexdigest()  # type: ignore[call-overload]

    def contents(self) -> Iterator[blobs.Content]:
        yield blobs.Content(self.sha256, self._size, self._read)
        self._tree.seek(0)
        for entry in trees.read(self._tree):
            if entry.is_file:
                yield blobs.of_file(os.path.join(self._root, entry.name), entry.content, entry.size)

    def _read(self, offset: int) -> Iterator[bytes]:
        self._tree.seek(offset)
        return trees.take(self._tree, self._size - offset)


async def send(connection: Connection, spec: JobSpec, lists: Sequence[CreateLargeJobRequest]) -> None:
    """Puts the hashes of the trees into the spec."""
    with ExitStack() as files:
        try:
            taken = await connection.transport.offload(partial(_take_all, spec, lists, connection, files))
            await blobs.send(
                connection,
                FindMissingBlobsRequest(trees=[one.sha256 for one in taken]),
                lambda: (content for one in taken for content in one.contents()),
                connection.on_upload,
            )
        except OSError as error:
            raise InvalidRequest(snapshots.problem_with(error), field="upload") from None


def _take_all(
    spec: JobSpec, lists: Sequence[CreateLargeJobRequest], connection: Connection, files: ExitStack
) -> list[_Snapshot]:
    taken: list[_Snapshot] = []

    def take(key: str, root: str, found: Iterable[trees.Found]) -> str:
        tree = files.enter_context(tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY))  # noqa: SIM115
        taken.append(_take(key, root, _reported(found, connection.on_upload), tree))
        return taken[-1].sha256

    if spec.workdir_tree == UNSENT:
        root = os.path.realpath(from_wire(spec.workdir))
        # The home of a local server holds secrets, and the upload itself.
        left_out = filter(None, (from_wire(spec.output_dir), str(connection.endpoint.home.path), _stamps_directory()))
        spec.workdir_tree = take(root, root, snapshots.of_directory(root, list(map(os.path.realpath, left_out))))
    if spec.input_tree == UNSENT:
        inputs = [from_wire(one) for message in lists for one in message.inputs]
        key = f"inputs in {from_wire(spec.input_root) or os.path.dirname(inputs[0])}"
        spec.input_tree = take(key, "/", snapshots.of_files(inputs))
    return taken


def _reported(found: Iterable[trees.Found], on_progress: blobs.OnProgress | None) -> Iterator[trees.Found]:
    size = next_at = 0
    for count, one in enumerate(found):
        if on_progress and size >= next_at:
            on_progress(blobs.Progress(count, size, None, is_reading=True))
            next_at = size + trees.PIECE_SIZE
        yield one
        size += one[1].st_size


def _take(key: str, root: str, found: Iterable[trees.Found], tree: IO[bytes]) -> _Snapshot:
    """The stamps are kept for the next snapshot with the same `key`, if there is a place for them."""
    directory = _stamps_directory()
    path = os.path.join(directory, hashlib.sha256(os.fsencode(key)).hexdigest()[:32])
    with ExitStack() as files:
        earlier: IO[bytes] = io.BytesIO()
        with suppress(OSError):
            earlier = files.enter_context(open(path, "rb"))
        stamps = files.enter_context(tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY))
        snapshots.write(root, found, earlier, stamps, tree)
        with suppress(OSError):
            _keep(stamps, path)
    return _Snapshot(root, tree)


def _keep(stamps: IO[bytes], path: str) -> None:
    os.makedirs(directory := os.path.dirname(path), mode=0o700, exist_ok=True)
    size, unfinished = stamps.tell(), f"{path}.{os.urandom(8).hex()}"
    stamps.seek(0)
    with open(unfinished, "wb") as file:
        file.writelines(trees.take(stamps, size))
    os.replace(unfinished, path)
    for old in sorted(os.scandir(directory), key=lambda entry: entry.stat().st_mtime)[:-_MOST_STAMP_FILES]:
        os.unlink(old)


def _stamps_directory() -> str:
    cache = os.environ.get("XDG_CACHE_HOME", "")
    return os.path.join(cache if os.path.isabs(cache) else os.path.expanduser("~/.cache"), "batchctl", "uploads")
