"""Packs and unpacks a backup, which is a tar file that is written and read in bounded memory.

    batchctl.db           the database
    revoked-tokens        as in the home
    blobs/HASH            as in the home. Unfinished jobs need them, so only artifacts are left out with the logs
    logs/...              as in the home, but a running attempt's small log has a file
    parts/OFFSET/...      what follows a hole in that file. The part of a log that was not kept is a hole of any size
    manifest.json         the version, whether logs were included, and a checksum

The manifest comes last, as a tar file that is cut off between two members looks whole. The checksum is the sum of a
CRC-32 of each member's name and content.
"""

import errno
import io
import logging
import os
import re
import stat
import tarfile
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec

from batchctl.data import log_files
from batchctl.data.blob_store import DIGEST
from batchctl.data.log_segments import SEGMENT_NAME
from batchctl.data.log_store import JOB_DIRECTORY, SEGMENTS, LogStore
from batchctl.errors import CannotServe, quoted
from batchctl.home import Home

logger = logging.getLogger(__name__)

_PIECE_SIZE = 64 * 1024

_VERSION = 1
_MANIFEST = "manifest.json"
_DECOMPRESSORS = {b"\x1f\x8b": "gunzip", b"BZh": "bunzip2", b"\xfd7zXZ\0": "unxz", b"\x28\xb5\x2f\xfd": "unzstd"}
_DEEPEST = 32  # Ours are 3 deep, but SkyPilot's clients write files of their own beside a log.
_MEMBER = re.compile(
    rf"(?:parts/(?P<offset>[0-9]{{1,18}})/(?=logs/|blobs/))?"
    rf"(?P<path>batchctl\.db|revoked-tokens|blobs/{DIGEST.pattern}"
    rf"|logs/{SEGMENTS}/{SEGMENT_NAME.pattern}"
    rf"|logs/{JOB_DIRECTORY.pattern}(?:/(?!\.\.?(?:/|\Z))[^/\0]+){{1,{_DEEPEST}}})"
)


class _Manifest(msgspec.Struct):
    version: int
    has_logs: bool
    checksum: int


def pack(database: BinaryIO, home: Home, blobs: Iterable[str], logs: LogStore | None) -> Iterator[bytes]:
    """Yields the tar file in pieces. It closes `database`, which is a copy."""
    return _in_even_pieces(_pack(database, home, blobs, logs))


def _pack(database: BinaryIO, home: Home, blobs: Iterable[str], logs: LogStore | None) -> Iterator[bytes]:
    packer = _Packer()
    with database:
        yield from packer.member(home.database.name, database, 0, os.fstat(database.fileno()).st_size)
    yield from packer.file(home.path, home.revoked_tokens.name)
    for digest in blobs:
        yield from packer.file(home.path, f"{home.blobs.name}/{digest}")
    if logs:
        # Memory comes first, as a log moves from there into a file or a segment.
        for attempt, log in logs.running.copy().items():
            name = os.path.relpath(logs.path_for_writing(attempt), home.path)
            yield from packer.member(name, io.BytesIO(log.data), 0, len(log.data))
        for number in logs.segments.numbers():
            yield from packer.file(home.path, f"{home.logs.name}/{SEGMENTS}/{number}")
        for name in _log_files(home):
            yield from packer.file(home.path, name, trusted_parts=2)
    manifest = msgspec.json.encode(_Manifest(_VERSION, logs is not None, packer.checksum))
    yield from packer.member(_MANIFEST, io.BytesIO(manifest), 0, len(manifest))
    yield bytes(2 * tarfile.BLOCKSIZE)


def unpack(backup: Path, target: Home) -> bool:
    """Fills an empty directory, and returns whether the backup has logs. It writes nothing but plain files there."""
    manifest = None
    checksum = 0
    try:
        with open(backup, "rb") as file:
            _check_not_compressed(backup, file.read(tarfile.BLOCKSIZE))
            for member in _members(backup):
                name = member.name.removeprefix("./")
                content = _content(file, member)
                if name == _MANIFEST and member.isreg():
                    manifest = msgspec.json.decode(next(content, b""), type=_Manifest)
                elif (match := _MEMBER.fullmatch(name)) and member.isreg() and not member.issparse():
                    checksum += _write(target.path / match["path"], int(match["offset"] or 0), name, content)
                elif not member.isdir():
                    raise _unusable(backup, f"it holds {quoted(member.name)}, which this batchctl does not put in one")
    except (tarfile.TarError, ValueError, OverflowError, RecursionError, msgspec.DecodeError) as error:
        raise _unusable(backup, f"it is damaged, cut off, or no tar file: {error}") from None
    if manifest and manifest.version > _VERSION:
        raise CannotServe(f"{backup} is from a newer batchctl. Upgrade batchctl.")
    if manifest is None or not target.database.exists():
        raise _unusable(backup, "it is cut off, or was not made by `batchctl backup`")
    if manifest.checksum != checksum:
        raise _unusable(backup, "it is damaged, as its checksum does not match")
    return manifest.has_logs


class _Packer:
    def __init__(self) -> None:
        self.checksum = 0

    def file(self, directory: Path, name: str, trusted_parts: int | None = None) -> Iterator[bytes]:
        """Packs a file up to its present size. It yields nothing if the file is gone, as after retention.

        Only the first `trusted_parts` of `name` are the server's. A task may have put a link in place of the others.
        """
        parts = name.split("/")
        try:
            if trusted_parts is None:
                fd = os.open(directory / name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            else:
                fd = log_files.open_plain(str(directory.joinpath(*parts[:trusted_parts])), *parts[trusted_parts:])
        except OSError as error:
            _leave_out(error)
            return
        with open(fd, "rb", buffering=0) as file:
            status = os.fstat(fd)
            if stat.S_ISREG(status.st_mode):
                for start, end in _ranges_between_holes(fd, status.st_size):
                    member_name = f"parts/{start}/{name}" if start else name
                    yield from self.member(member_name, file, start, end, status.st_mtime)

    def member(self, name: str, file: BinaryIO, start: int, end: int, mtime: float | None = None) -> Iterator[bytes]:
        header = tarfile.TarInfo(name)
        header.size = end - start
        header.mode = 0o600
        header.mtime = int(time.time() if mtime is None else mtime)
        yield header.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
        crc = _crc_of_name(name)
        file.seek(start)
        for offset in range(start, end, _PIECE_SIZE):
            size = min(_PIECE_SIZE, end - offset)
            data = file.read(size).ljust(size, b"\0")  # The header has promised this much, even if the file shrinks.
            crc = zlib.crc32(data, crc)
            yield data
        self.checksum += crc
        yield bytes(-header.size % tarfile.BLOCKSIZE)


def _in_even_pieces(pieces: Iterable[bytes]) -> Iterator[bytes]:
    buffer = bytearray()
    for piece in pieces:
        buffer += piece
        while len(buffer) >= _PIECE_SIZE:
            yield bytes(buffer[:_PIECE_SIZE])
            del buffer[:_PIECE_SIZE]
    yield bytes(buffer)


def _log_files(home: Home) -> Iterator[str]:
    """A log comes before the list of its gaps, so that the list names every hole in the copy."""
    with suppress(FileNotFoundError), os.scandir(home.logs) as jobs:
        for job in jobs:
            if JOB_DIRECTORY.fullmatch(job.name) and job.is_dir(follow_symlinks=False):
                yield from _files_below(home.path, f"{home.logs.name}/{job.name}", _DEEPEST)


def _files_below(root: Path, directory: str, depth: int) -> Iterator[str]:
    try:
        entries = sorted(os.scandir(root / directory), key=lambda entry: entry.name)
    except OSError as error:
        _leave_out(error)
        return
    for entry in entries:
        if entry.is_file(follow_symlinks=False):
            yield f"{directory}/{entry.name}"
        elif entry.is_dir(follow_symlinks=False) and depth > 1:
            yield from _files_below(root, f"{directory}/{entry.name}", depth - 1)


def _leave_out(error: OSError) -> None:
    """What one task did to its own files must not prevent every backup. Any other error does."""
    if error.errno in (errno.EACCES, errno.ENAMETOOLONG):
        logger.warning("a backup leaves out %s: %s", error.filename, error.strerror)
    elif error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
        raise error


def _ranges_between_holes(fd: int, size: int) -> Iterator[tuple[int, int]]:
    """The ranges between a file's holes. The first starts at 0 and the last ends at `size`, so either may be empty."""
    start = 0
    while (end := _seek(fd, start, os.SEEK_HOLE, size)) < size:
        yield start, end
        start = _seek(fd, end, os.SEEK_DATA, size)
    yield start, size


def _seek(fd: int, offset: int, whence: int, size: int) -> int:
    try:
        return min(os.lseek(fd, offset, whence), size)
    except OSError as error:
        if error.errno != errno.ENXIO:  # Which means that there is nothing more.
            raise
        return size


def _check_not_compressed(backup: Path, start: bytes) -> None:
    """Through a decompressor, the file's size would no longer limit what a restore reads and writes."""
    for magic, command in _DECOMPRESSORS.items():
        if start.startswith(magic):
            fix = f"Decompress it with `{command}`, and restore the result."
            raise CannotServe(f"cannot restore {backup}: it is compressed. Nothing was changed. {fix}")


class _SmallReads(io.FileIO):
    """A file that refuses large reads, because `tarfile` reads an extended header whole, whatever its length."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or not 0 <= size <= _PIECE_SIZE:
            raise tarfile.ReadError("a header is too long")
        return super().read(size)


def _members(backup: Path) -> Iterator[tarfile.TarInfo]:
    with _SmallReads(backup) as file, tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as tar:
        while member := tar.next():
            if member.size < 0:
                raise tarfile.ReadError("a size is negative")
            tar.members.clear()  # type: ignore[attr-defined]  # It would keep all, and there may be millions.
            yield member


def _content(file: BinaryIO, member: tarfile.TarInfo) -> Iterator[bytes]:
    file.seek(member.offset_data)
    left = member.size
    while left:
        if not (data := file.read(min(left, _PIECE_SIZE))):
            raise tarfile.ReadError("unexpected end of data")
        left -= len(data)
        yield data


def _write(path: Path, offset: int, name: str, content: Iterator[bytes]) -> int:
    """Returns the member's CRC."""
    crc = _crc_of_name(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        if offset > file.seek(0, os.SEEK_END):
            file.truncate(offset)
        file.seek(offset)
        for data in content:
            crc = zlib.crc32(data, crc)
            file.write(data)
    return crc


def _crc_of_name(name: str) -> int:
    return zlib.crc32(name.encode(errors="surrogateescape"))


def _unusable(backup: Path, problem: str) -> CannotServe:
    return CannotServe(f"cannot restore {backup}: {problem}. Nothing was changed. Use another backup.")
