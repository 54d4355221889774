"""A tree lists a directory: each file's mode and SHA-256, each link, and each directory. Standard library only.

It is a sequence of records `MODE SIZE CONTENT PATH`, each ended by a NUL and sorted by the bytes of the path. MODE is
octal, with the file's type as stat(2) gives it. CONTENT is in hexadecimal: a file's SHA-256, or a link's target. It is
empty for a directory, whose path ends in a slash.

A tree may come from anybody. `read` accepts an entry only if its parent is a directory of the same tree, so that no
name or link leads out of the new directory that `lay_out` fills.
"""

import bisect
import hashlib
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import IO, NamedTuple

from batchctl.errors import quoted

PIECE_SIZE = 1024 * 1024  # in which content travels
# From this size on, a file has a fingerprint. For a smaller one, the round trips would cost more than hashing it first.
LARGE_FILE = 16 * 1024 * 1024
_SAMPLE_SIZE = 64 * 1024
_LONGEST_RECORD = 16 * 1024
_RECORD = re.compile(
    rb"(?:(100[0-7]{3}) (\d{1,18}) ([0-9a-f]{64})|(120777) (0) ((?:(?!00)[0-9a-f]{2})+)|(40[0-7]{3}) (0) ()) (.+)",
    re.DOTALL,
)

# A path below some root, as a tree has it, with the status of the file there.
Found = tuple[bytes, os.stat_result]


class Damaged(Exception):
    """A tree is not valid, or content is not what its hash says. The message says which."""


class Entry(NamedTuple):
    """One record of a tree."""

    path: bytes
    mode: int
    size: int
    content: str

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.mode)

    @property
    def name(self) -> str:
        """Its path as text, with no slash at the end."""
        return os.fsdecode(self.path.rstrip(b"/"))

    @property
    def target(self) -> str:
        return os.fsdecode(bytes.fromhex(self.content))

    def record(self) -> bytes:
        return b"%o %d %b %b\0" % (self.mode, self.size, self.content.encode(), self.path)


def walk(root: str, keeps: Callable[[bytes], bool] | None = None) -> Iterator[Found]:
    """All that a tree can hold below `root`, in a tree's order. It enters no link, and no path that `keeps` refuses."""
    top = os.path.join(os.fsencode(root), b"")

    def listing(directory: bytes) -> Iterator[bytes]:
        with os.scandir(top + directory) as entries:
            names = [entry.name + b"/" if entry.is_dir(follow_symlinks=False) else entry.name for entry in entries]
        names.sort()
        return filter(keeps, map(directory.__add__, names))

    waiting = [listing(b"")]
    while waiting:
        for path in waiting[-1]:
            status = os.lstat(top + path)
            if stat.S_ISDIR(status.st_mode) and path.endswith(b"/"):
                yield path, status
                waiting.append(listing(path))
                break
            if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                yield path, status
        else:
            waiting.pop()


def entry_of(root: str, path: bytes, status: os.stat_result) -> Entry:
    """The entry for what `walk` has found. It reads a file to hash it."""
    whole = os.path.join(os.fsencode(root), path)
    permissions = status.st_mode & 0o777
    if stat.S_ISDIR(status.st_mode):
        return Entry(path, stat.S_IFDIR | permissions, 0, "")
    if stat.S_ISLNK(status.st_mode):
        return Entry(path, stat.S_IFLNK | 0o777, 0, os.readlink(whole).hex())
    checksum, size = hashlib.sha256(), 0
    for piece in pieces_of(whole, 0, status.st_size):  # No further, though somebody may be adding to it.
        checksum.update(piece)
        size += len(piece)
    return Entry(path, stat.S_IFREG | permissions, size, checksum.hexdigest())


@cache
def keep_freed_pieces() -> None:
    """Makes glibc reuse the memory of pieces. Their page faults would take over a third of a transfer's time.

    glibc gives freed memory back to the kernel unless it has seen a larger block freed: see M_MMAP_THRESHOLD in
    mallopt(3). This block is never touched.
    """
    bytes(8 * PIECE_SIZE)


def fingerprint(path: str, size: int) -> str:
    """A hash of a large file's size and its two ends. It can show that two files differ, but not that they match."""
    samples = *pieces_of(path, 0, _SAMPLE_SIZE), *pieces_of(path, size - _SAMPLE_SIZE, size)
    return hashlib.sha256(b"%d%b" % (size, b"".join(samples))).hexdigest()


def pieces_of(path: str | bytes, start: int, end: int) -> Iterator[bytes]:
    """A range of a file, or less if the file is shorter."""
    with open(path, "rb", buffering=0) as file:
        file.seek(start)
        yield from take(file, end - start)


def take(file: IO[bytes], size: int) -> Iterator[bytes]:
    """The file's next bytes, or fewer if it ends."""
    while size > 0 and (piece := file.read(min(size, PIECE_SIZE))):
        size -= len(piece)
        yield piece


def records(file: IO[bytes]) -> Iterator[bytes]:
    """Yields a tree's records without their NULs, and does not check them."""
    rest = b""
    while block := file.read(4 * _LONGEST_RECORD):
        *whole, rest = (rest + block).split(b"\0")
        yield from whole
        if len(rest) > _LONGEST_RECORD:
            break
    if rest:
        raise Damaged("one of its records does not end")


def read(file: IO[bytes]) -> Iterator[Entry]:
    """Yields a tree's entries. Raises Damaged at the first that is not valid."""
    above: list[tuple[bytes, set[bytes]]] = [(b"", set())]  # the directories that are open, with the names in each
    previous = b""
    for entry in map(_entry, records(file)):
        parent, slash, name = entry.path.removesuffix(b"/").rpartition(b"/")
        while not entry.path.startswith(above[-1][0]):
            above.pop()
        directory, names = above[-1]
        is_directory = stat.S_ISDIR(entry.mode)
        if name in (b"", b".", b"..") or directory != parent + slash or is_directory != entry.path.endswith(b"/"):
            raise Damaged(f"{quoted(entry.name)} is not a plain path in one of its directories")
        if entry.path <= previous or name in names:
            raise Damaged(f"{quoted(entry.name)} is listed twice, or out of order")
        names.add(name)
        previous = entry.path
        if is_directory:
            above.append((entry.path, set()))
        yield entry


def find(file: IO[bytes], path: bytes) -> Entry | None:
    """Finds the entry of a path by bisection, in a tree that `read` has accepted."""

    def entry_at(position: int) -> Entry | None:
        """The first that starts there or later."""
        file.seek(max(position - 1, 0))
        parts = file.read(2 * _LONGEST_RECORD + 2).split(b"\0", 2)[bool(position) : -1]
        return _entry(parts[0]) if parts else None

    def is_reached(position: int) -> bool:
        return (entry := entry_at(position)) is None or entry.path >= path

    found = entry_at(bisect.bisect_left(range(file.seek(0, os.SEEK_END)), True, key=is_reached))
    return found if found and found.path == path else None


def lay_out(entries: Iterable[Entry], directory: str) -> Iterator[tuple[Entry, str]]:
    """Makes the directories and links in an empty directory, and yields each file with its place, for `save`."""
    for entry in entries:
        place = os.path.join(directory, entry.name)
        if entry.is_file:
            yield entry, place
        elif entry.is_link:
            os.symlink(entry.target, place)
        else:
            os.mkdir(place)
            os.chmod(place, stat.S_IMODE(entry.mode) | stat.S_IRWXU)  # It has yet to be filled, and later removed.


def save(entry: Entry, place: str, pieces: Iterable[bytes]) -> None:
    """Writes a new file. Raises Damaged if the pieces are not the entry's content."""
    checksum = hashlib.sha256()
    with open(place, "xb") as file:
        os.fchmod(file.fileno(), stat.S_IMODE(entry.mode))
        for piece in pieces:
            checksum.update(piece)
            file.write(piece)
    if checksum.hexdigest() != entry.content:
        raise Damaged(f"{quoted(entry.name)} does not match its checksum")


def _entry(record: bytes) -> Entry:
    if len(record) > _LONGEST_RECORD or not (match := _RECORD.fullmatch(record)):
        raise Damaged(f"{quoted(os.fsdecode(record[:200]))} is not a valid record")
    mode, size, content, path = (group for group in match.groups() if group is not None)
    return Entry(path, int(mode, 8), int(size), content.decode())
