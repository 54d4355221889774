"""The format of an attempt's artifacts, and reading them.

Their directory holds two files, so no name in it comes from a task. `data` has the bytes of all artifacts, end to end.
`manifest` has one JSON object a line: a header, the warnings, and then the artifacts, sorted by path. It is written
last, and its header gives the size of both files, so a collection or a copy that was cut short shows as none.
The server may then move the bytes into the blob store, and removes `data`.

The directory may have come from another machine. So a reader follows no link, and checks every line.
"""

import bisect
import errno
import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO, NamedTuple

from batchctl.data import log_files

DATA = "data"
MANIFEST = "manifest"
_VERSION = 1
_LONGEST_LINE = 32 * 1024  # JSON takes up to 6 bytes for each of a path's 4,095
_SURROGATE = re.compile("[\ud800-\udfff]")
_SHA256 = re.compile(r"[0-9a-f]{64}")


class Entry(NamedTuple):
    path: str
    size: int
    sha256: str
    executable: bool
    offset: int  # in `data`


class Damaged(Exception):
    """The directory is not as a finished collection leaves it."""


def manifest_of(warnings: list[str], entries: list[Entry], data_size: int) -> bytes:
    records = [*({"warning": warning} for warning in warnings), *(entry._asdict() for entry in sorted(entries))]
    body = b"".join(map(_line, records))
    return _line({"version": _VERSION, "data_size": data_size, "body_size": len(body)}) + body


def items_after(directory: str, position: int) -> Iterator[tuple[int, Entry | str]]:
    """Yields the warnings and entries, each with its position. The first comes after 0."""
    with _manifest(directory) as manifest:
        while found := manifest.item_after(position):
            yield found
            position = found[0]


def find(directory: str, path: str) -> Entry | None:
    """It bisects the manifest. Otherwise a download of many small files would read all of it for each."""
    with _manifest(directory) as manifest:

        def is_reached(position: int) -> bool:
            found = manifest.item_after(position)
            return found is None or (isinstance(found[1], Entry) and found[1].path >= path)

        found = manifest.item_after(bisect.bisect_left(range(manifest.size), True, key=is_reached))
        return found[1] if found and isinstance(found[1], Entry) and found[1].path == path else None


def read(directory: str, entry: Entry, start: int, most: int) -> bytes | None:
    """None if the bytes have moved into the blob store."""
    wanted = min(most, entry.size - start)
    try:
        data = open_data(directory)
    except FileNotFoundError:
        _open(directory, MANIFEST).close()  # This raises if the whole directory is gone.
        return None
    with data:
        data.seek(entry.offset + start)
        if len(piece := data.read(wanted)) < wanted:
            raise Damaged
        return piece


def open_data(directory: str) -> BinaryIO:
    return _open(directory, DATA)


def remove_data(directory: str) -> None:
    """It follows no link, since the task's user may have made one."""
    with ExitStack() as opened:
        fd = None
        for name in os.path.split(directory):
            fd = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
            opened.callback(os.close, fd)
        os.unlink(DATA, dir_fd=fd)


class _Manifest:
    def __init__(self, file: BinaryIO, data_size: int | None) -> None:
        """`data_size` is None once `data` has moved."""
        self.size = os.fstat(file.fileno()).st_size
        self._file = file
        match _record(file.readline(_LONGEST_LINE)):
            case {"version": version, "data_size": int(stated), "body_size": body_size} if (
                version == _VERSION and data_size in (None, stated) and body_size == self.size - file.tell()
            ):
                self._data_size = stated
            case _:
                raise Damaged

    def item_after(self, position: int) -> tuple[int, Entry | str] | None:
        """The first whose line starts past `position`, with where it starts."""
        self._file.seek(min(position, self.size))
        self._file.readline(_LONGEST_LINE)
        start = self._file.tell()
        line = self._file.readline(_LONGEST_LINE)
        return (start, self._item(_record(line))) if line else None

    def _item(self, record: object) -> Entry | str:
        match record:
            case {"warning": str(warning)} if not _SURROGATE.search(warning):
                return warning
            case {"path": str(path), "size": size, "sha256": str(sha256), "executable": bool(flag), "offset": offset}:
                is_in_data = type(size) is type(offset) is int and 0 <= offset <= offset + size <= self._data_size
                if is_in_data and _is_plain(path) and _SHA256.fullmatch(sha256):
                    return Entry(path, size, sha256, flag, offset)
        raise Damaged


@contextmanager
def _manifest(directory: str) -> Iterator[_Manifest]:
    with _open(directory, MANIFEST) as file:
        data_size = None
        with suppress(FileNotFoundError), open_data(directory) as data:
            data_size = os.fstat(data.fileno()).st_size
        yield _Manifest(file, data_size)


def _open(directory: str, name: str) -> BinaryIO:
    """Raises FileNotFoundError or Damaged."""
    try:
        return open(log_files.open_plain(*os.path.split(directory), name), "rb")
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENOTDIR, errno.EAGAIN):
            raise Damaged from None
        raise


def _is_plain(path: str) -> bool:
    with suppress(UnicodeError):
        parts = path.encode(errors="surrogateescape").split(b"/")
        return "\0" not in path and {b"", b".", b".."}.isdisjoint(parts)
    return False


def _line(record: object) -> bytes:
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"


def _record(line: bytes) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        raise Damaged from None
