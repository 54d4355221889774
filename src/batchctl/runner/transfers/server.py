"""The server as a source and a sink. `batchctl.app.files.transfers` answers these requests.

They go to a socket in the runner's directory, on which its server listens, or on Ray its agent, which passes them on.
Any of them may be sent again, so while nobody answers they simply wait.
"""

import hashlib
import io
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from batchctl import trees
from batchctl.errors import quoted
from batchctl.provenance import SCRATCH_PREFIX
from batchctl.runner import files
from batchctl.runner.ipc import gateway, json_lines
from batchctl.runner.ipc.gateway import MOST_RANGES, TRANSFER_SIZE, TREE_LENGTH
from batchctl.runner.protocol import Launch
from batchctl.runner.transfers.cache import Cache
from batchctl.runner.transfers.remotes import Contents, Operation, TransferError
from batchctl.trees import Entry


def ask(operation: Operation, kind: str, data: bytes = b"", **fields: object) -> tuple[dict[str, Any], bytes]:
    """Sends a request until the server answers it. Raises TransferError."""
    request = {"type": kind, "id": operation.assignment["id"], **fields}
    while True:
        operation.check()
        with suppress(OSError):
            reply, content = gateway.exchange(request, data, operation.check)
            if "error" in reply:
                raise TransferError(reply["error"].rstrip("."))
            return reply, content
        operation.cancelled.wait(gateway.RETRY_DELAY)


def is_shared(operation: Operation, directory: str) -> bool:
    """Whether the server finds a file that is made here. Names, inodes and times are also equal on cloned machines."""
    while not os.path.lexists(directory):
        directory = os.path.dirname(directory)
    probe = os.path.join(directory, f"{SCRATCH_PREFIX}probe-{os.urandom(8).hex()}")
    try:
        os.mkdir(probe)
    except OSError:
        return False
    try:
        return bool(ask(operation, "look", path=probe)[0]["exists"])
    finally:
        with suppress(OSError):
            os.rmdir(probe)


class Blobs:
    """The blobs of the job's owner: uploaded inputs, and the upload or snapshot of the working directory."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def fetch(self, operation: Operation, input_path: str, place: str) -> bool:
        found, _ = ask(operation, "uploaded_input", path=input_path)
        self._save(operation, [(Entry(os.fsencode(input_path), found["mode"], found["size"], found["sha256"]), place)])
        return True

    def copy_workdir(self, operation: Operation, directory: str) -> None:
        """Fills an empty directory."""
        found, _ = ask(operation, "workdir")
        tree = io.BytesIO(b"".join(self._pieces(operation, found["sha256"], found["size"])))
        if hashlib.sha256(tree.getbuffer()).hexdigest() != found["sha256"]:
            raise self._damaged(operation, found["sha256"], "the list of its files does not match its checksum")
        self._save(operation, trees.lay_out(trees.read(tree), directory))

    def _save(self, operation: Operation, wanted: Iterable[tuple[Entry, str]]) -> None:
        """Writes each entry to its place, from the cache or from the server. Small files share a request."""
        batch: list[tuple[Entry, str]] = []
        size = 0
        for entry, place in wanted:
            if self._cache.copy_out(entry.content, place, entry.mode):
                continue
            if entry.size > TRANSFER_SIZE:
                self._save_one(operation, entry, place, self._pieces(operation, entry.content, entry.size))
                continue
            if size + entry.size > TRANSFER_SIZE or len(batch) == MOST_RANGES:
                self._save_batch(operation, batch)
                batch, size = [], 0
            batch.append((entry, place))
            size += entry.size
        if batch:
            self._save_batch(operation, batch)

    def _save_batch(self, operation: Operation, batch: list[tuple[Entry, str]]) -> None:
        data = io.BytesIO(ask(operation, "read", ranges=[(entry.content, 0, entry.size) for entry, _ in batch])[1])
        for entry, place in batch:
            self._save_one(operation, entry, place, trees.take(data, entry.size))

    def _save_one(self, operation: Operation, entry: Entry, place: str, pieces: Iterable[bytes]) -> None:
        try:
            trees.save(entry, place, pieces)
        except trees.Damaged as error:
            raise self._damaged(operation, entry.content, str(error)) from None
        self._cache.copy_in(entry.content, place, entry.size)

    @staticmethod
    def _pieces(operation: Operation, digest: str, size: int) -> Iterator[bytes]:
        for offset in range(0, size, TRANSFER_SIZE):
            yield ask(operation, "read", ranges=[(digest, offset, min(TRANSFER_SIZE, size - offset))])[1]

    @staticmethod
    def _damaged(operation: Operation, digest: str, problem: str) -> TransferError:
        ask(operation, "verify", sha256=digest)
        return TransferError(f"{problem}, so it is damaged on the server. Submit the job again")


class ServerFiles:
    """Inputs that are files on the server's machine."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def fetch(self, operation: Operation, input_path: str, place: str) -> bool:
        if not input_path.startswith("/"):
            return False
        found, _ = ask(operation, "input")
        if found["kind"] == "other" and not os.path.lexists(input_path):
            raise TransferError("this node cannot see it, and only files travel. Put it on a shared file system")
        if found["kind"] != "file":
            return False
        stamp = [found["size"], found["mtime_ns"]]
        with suppress(OSError):
            status = os.stat(input_path)
            if [status.st_size, status.st_mtime_ns] == stamp and status.st_ino == found["inode"]:  # It is shared.
                return False
        key = hashlib.sha256(json_lines.encode([input_path, found])).hexdigest()
        if not self._cache.copy_out(key, place, found["mode"]):
            with open(place, "xb") as file:
                os.fchmod(file.fileno(), found["mode"] & 0o777)
                for offset in range(0, found["size"], TRANSFER_SIZE):
                    file.write(ask(operation, "read_input", offset=offset, stamp=stamp)[1])
            self._cache.copy_in(key, place, found["size"])
        os.utime(place, ns=(found["mtime_ns"], found["mtime_ns"]))
        return True


class ServerOutputs:
    """Sends outputs to the server, which keeps them as blobs or publishes them, as the job's spec says."""

    def __init__(self, launch: Launch, may_be_shared: bool) -> None:
        self._output_dir = launch["output_dir"]
        self._is_shared = None if may_be_shared else False

    def is_reachable(self, operation: Operation) -> bool:
        if self._is_shared is None:
            self._is_shared = is_shared(operation, self._output_dir)
        return self._is_shared

    def store(self, operation: Operation, directory: str, contents: Contents) -> None:
        """It sends the length of the output's tree, the tree, and the contents of its files in that order."""
        entries = [_portable(trees.entry_of(directory, *found), directory) for found in trees.walk(directory)]
        while entries and not self._send(operation, _packed(entries, directory)):
            pass  # The server was restarted, and has lost the beginning.

    @staticmethod
    def _send(operation: Operation, pieces: Iterator[bytes]) -> bool:
        offset, unsent = 0, bytearray()
        for piece in pieces:
            unsent += piece
            while len(unsent) > TRANSFER_SIZE:
                if not ask(operation, "output", bytes(unsent[:TRANSFER_SIZE]), offset=offset, is_last=False)[0]["fits"]:
                    return False
                offset += TRANSFER_SIZE
                del unsent[:TRANSFER_SIZE]
        return bool(ask(operation, "output", bytes(unsent), offset=offset, is_last=True)[0]["fits"])


def _portable(entry: Entry, directory: str) -> Entry:
    """A link into the output must lead to the same file wherever that is stored."""
    if not (entry.is_link and os.path.isabs(entry.target)):
        return entry
    real = os.path.realpath(directory)
    if files.lies_in(real, entry.target):
        target = os.path.relpath(entry.target, os.path.dirname(os.path.join(real, entry.name)))
        return entry._replace(content=os.fsencode(target).hex())
    if files.lies_in(os.path.dirname(os.path.dirname(real)), os.path.realpath(entry.target)):
        raise TransferError(f"{quoted(entry.name)} is a link to a temporary copy on its node. Copy the file instead")
    return entry


def _packed(entries: list[Entry], directory: str) -> Iterator[bytes]:
    tree = b"".join(entry.record() for entry in entries)
    yield TREE_LENGTH.pack(len(tree)) + tree
    for entry in entries:
        if entry.is_file:
            yield from trees.pieces_of(os.path.join(directory, entry.name), 0, entry.size)
