"""Content that is stored once, in a file that is named for its SHA-256. The database says who has and uses each.

    HASH                          a blob. It gets its name only when it is whole, verified and synced
    unfinished/OWNER-RANDOM/NAME  what one stream of that owner's has sent so far, under a hash or a fingerprint
    unfinished/outputs/           the outputs that runners are sending

Everything here blocks.
"""

import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from batchctl import durable, trees
from batchctl.errors import Invalid, Unavailable, quoted

DIGEST = re.compile(r"[0-9a-f]{64}")
_FINGERPRINT = ".fingerprint"  # ends a name, so that it cannot pass for the hash of a stored blob
_WRITE_BACK_SIZE = 8 * 1024 * 1024

Whole = dict[str, tuple[str, int]]  # the hashes and sizes of verified blobs, by the names under which they arrived


class Piece(NamedTuple):
    digest: str  # With a fingerprint, only the last piece needs it.
    size: int  # of the whole blob
    offset: int
    data: bytes
    fingerprint: str = ""

    @property
    def name(self) -> str:
        """The name of its blob's file until the blob is stored."""
        return name_for(self.fingerprint) if self.fingerprint else self.digest


def name_for(fingerprint: str) -> str:
    return fingerprint + _FINGERPRINT


def check_digest(field: str, digest: str) -> None:
    if not DIGEST.fullmatch(digest):
        raise Invalid(field, f"{quoted(digest)} is no SHA-256. Give 64 hexadecimal digits, in lower case.")


class BlobStore:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._unfinished = directory / "unfinished"
        self._is_parent_synced = False

    def path(self, digest: str) -> Path:
        return self.directory / digest

    def read(self, digest: str, offset: int, most: int) -> bytes:
        """Raises FileNotFoundError."""
        with open(f"{self.directory}/{digest}", "rb", buffering=0) as file:
            return os.pread(file.fileno(), most, offset)

    def sync_names(self) -> None:
        durable.sync(self.directory)
        if not self._is_parent_synced:
            durable.sync(self.directory.parent)
            self._is_parent_synced = True

    def is_intact(self, digest: str) -> bool:
        with suppress(FileNotFoundError), open(self.path(digest), "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == digest
        return False

    def fingerprints(self, sizes: Mapping[str, int]) -> set[str]:
        found = set()
        for digest, size in sizes.items():
            with suppress(FileNotFoundError):
                found.add(trees.fingerprint(str(self.path(digest)), size))
        return found

    def free_space(self) -> int:
        # The directory is made with the first blob.
        return shutil.disk_usage(self.directory if self.directory.exists() else self.directory.parent).free

    def absent(self, digests: Iterable[str]) -> list[str]:
        return [digest for digest in digests if not os.path.exists(f"{self.directory}/{digest}")]

    def remove(self, digest: str) -> None:
        self.path(digest).unlink(missing_ok=True)

    def digests(self) -> Iterator[str]:
        with suppress(FileNotFoundError), os.scandir(self.directory) as entries:
            yield from (entry.name for entry in entries if DIGEST.fullmatch(entry.name))

    def new_unfinished(self, owner: str) -> Path:
        """A name for the directory of a stream."""
        return self._unfinished / f"{_prefix(owner)}-{secrets.token_hex(8)}"

    def spool(self, name: str) -> Path:
        """A file for an output that is on its way here."""
        return self._unfinished / "outputs" / name

    def unfinished(self, owner: str | None = None) -> list[Path]:
        """The directories of streams that are under way or broke off. Default: everybody's."""
        return list(self._unfinished.glob("*" if owner is None else f"{_prefix(owner)}-*"))

    def received_bytes(self, owner: str) -> dict[str, int]:
        """By name, the length of the longest beginning that the owner has sent."""
        found: dict[str, int] = {}
        for directory in self.unfinished(owner):
            with suppress(FileNotFoundError), os.scandir(directory) as entries:  # Its stream may just have ended.
                for entry in entries:
                    found[entry.name] = max(entry.stat().st_size, found.get(entry.name, 0))
        return found

    def read_beginning(self, owner: str, name: str, length: int) -> Iterator[bytes]:
        """Yields nothing unless one of the owner's streams has sent that much."""
        for directory in self.unfinished(owner):
            with suppress(FileNotFoundError), open(directory / name, "rb", buffering=0) as file:
                if os.fstat(file.fileno()).st_size >= length:
                    yield from trees.take(file, length)
                    return


def _prefix(owner: str) -> str:
    return hashlib.blake2b(os.fsencode(owner), digest_size=8).hexdigest()


class Incoming:
    """Writes and verifies the blobs of one stream. One thread at a time may use it."""

    def __init__(self, store: BlobStore, owner: str, directory: Path) -> None:
        directory.mkdir(parents=True)
        self.directory = directory
        self.whole: Whole = {}  # those that wait to be stored
        self.obsolete: set[str] = set()  # names whose beginnings in earlier streams are wrong, or no longer needed
        self._store = store
        self._owner = owner
        self._file: BinaryIO | None = None
        self._expected = ("", 0, 0)  # the name, size and offset of the next piece, while there is a file
        self._checksum = hashlib.sha256()

    def add(self, piece: Piece) -> None:
        name, size, offset = piece.name, piece.size, piece.offset
        end = offset + len(piece.data)
        if not 0 <= offset <= end <= size:
            raise Invalid("offset", f"a piece of {quoted(name)} does not lie within its {size:,} bytes.")
        if self._file and (name, size, offset) != self._expected:
            raise Invalid("pieces", f"the blob {self._expected[0]} breaks off. Send its pieces in order.")
        file = self._file or self._begin(piece)
        self._write(file, piece.data)
        self._expected = name, size, end
        if end < size:
            return
        file.close()
        self._file = None
        is_right = self._checksum.hexdigest() == piece.digest
        if piece.fingerprint or not is_right:
            self.obsolete.add(name)
        if not is_right:
            (self.directory / name).unlink()
            problem = "its content has another hash. If a file has changed, send it again."
            raise Invalid(f"sha256[{piece.fingerprint or piece.digest!r}]", problem)
        self.whole[name] = piece.digest, size

    def store(self, whole: Whole) -> None:
        """Moves blobs that were synced into the store, durably."""
        for name, (digest, _) in whole.items():
            os.replace(f"{self.directory}/{name}", f"{self._store.directory}/{digest}")
        self._store.sync_names()

    def keep_as_unfinished(self, whole: Whole) -> None:
        """For blobs that were moved but got no rows, so that they need not be sent again. No piece may follow."""
        for name, (digest, _) in whole.items():
            self.obsolete.discard(name)
            with suppress(OSError):
                os.link(self._store.path(digest), self.directory / name)

    def close(self) -> None:
        """What is unfinished stays, for a later stream."""
        with suppress(OSError):
            if self._file:
                self._file.close()
            self.directory.rmdir()

    def _begin(self, first: Piece) -> BinaryIO:
        """Opens the blob's file. If the piece resumes an earlier stream, what that has sent is copied in.

        It is not moved, since that stream may not know yet that it is broken, and go on writing.
        """
        check_digest("fingerprint" if first.fingerprint else "sha256", first.fingerprint or first.digest)
        name, offset = first.name, first.offset
        if name in self.whole and self.whole.pop(name)[1] != first.size:  # The quota has counted the first size.
            raise Invalid("size", f"the blob {name} is sent twice, with different sizes.")
        file = self._file = open(f"{self.directory}/{name}", "wb")  # noqa: SIM115
        self._checksum = hashlib.sha256()
        if offset:
            for data in self._store.read_beginning(self._owner, name, offset):
                self._write(file, data)
            if file.tell() < offset:
                raise Unavailable(f"the server lacks the first {offset:,} bytes of {name}. Ask again what is missing.")
        return file

    def _write(self, file: BinaryIO, data: bytes) -> None:
        self._checksum.update(data)
        file.write(data)
        if file.tell() % _WRITE_BACK_SIZE < len(data):
            # Starts to write the new pages, so that the last sync is short, and frees those that are written. A large
            # blob then reuses the same memory, and does not push everything else out of the page cache.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
