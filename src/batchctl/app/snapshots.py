"""Packs a working directory for nodes that cannot see it. The same content always gives the same bytes."""

import gzip
import hashlib
import io
import os
import stat
import tarfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from batchctl import units
from batchctl.core.errors import Invalid, echo

_CHUNK_SIZE = 256 * 1024
_ENTRY_SIZE = 512  # what tar spends on each, so that empty files count too
_LARGEST_RULES = 1024 * 1024


class Snapshot(NamedTuple):
    digest: str
    chunks: list[bytes]


class _Rules(NamedTuple):
    directory: str
    spec: GitIgnoreSpec


_Listing = list[tuple[str, os.stat_result]]


class Snapshots:
    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._last: tuple[object, Snapshot] | None = None  # Jobs come in runs from one directory.

    def take(self, workdir: str, but: Collection[str]) -> Snapshot:
        """Leaves out the directories in `but`, `.git`, and what Git would ignore. Blocks."""
        root = os.path.realpath(workdir)
        try:
            listing = self._list(root, {os.path.realpath(path) for path in but})
            signature = root, [(path, entry.st_ino, entry.st_size, entry.st_ctime_ns) for path, entry in listing]
            if (last := self._last) is None or last[0] != signature:
                last = self._last = signature, _pack(root, listing)
        except OSError as error:
            problem = f"cannot read {echo(error.filename or root)} for its snapshot: {error.strerror or error}."
            raise Invalid("workdir", f"{problem} Add it to .gitignore, or submit again.") from error
        return last[1]

    def _list(self, root: str, but: Collection[str]) -> _Listing:
        listing, size = [], 0
        for path, entry in _walk(root, _rules_above(root), but):
            listing.append((path, entry))
            size += _ENTRY_SIZE + (entry.st_size if stat.S_ISREG(entry.st_mode) else 0)
            if size > self._most_bytes:
                raise Invalid(
                    "workdir",
                    f"{echo(root)} travels to the nodes, and passes the limit of {units.size(self._most_bytes)} at "
                    f"{echo(os.path.relpath(path, root))}. Leave data out with .gitignore, or give a smaller "
                    "--workdir. If the nodes share it, name it in the server's setting shared_paths. The setting "
                    "max_snapshot_size raises the limit.",
                )
        return listing


def _walk(root: str, rules: list[_Rules], but: Collection[str]) -> Iterator[tuple[str, os.stat_result]]:
    waiting = [(root, rules)]
    while waiting:
        directory, above = waiting.pop()
        rules = [*above, *_rules_in(directory, ".gitignore")]
        for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
            is_directory = entry.is_dir(follow_symlinks=False)
            is_packable = is_directory or entry.is_symlink() or entry.is_file()
            if is_packable and entry.name != ".git" and entry.path not in but:  # noqa: SIM102
                if not _is_ignored(entry.path + "/" * is_directory, rules):
                    yield entry.path, entry.stat(follow_symlinks=False)
                    if is_directory:
                        waiting.append((entry.path, rules))


def _is_ignored(path: str, rules: list[_Rules]) -> bool:
    """The nearest file that says anything about it decides."""
    verdicts = (one.spec.check_file(path[len(one.directory) :].lstrip("/")).include for one in reversed(rules))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _rules_above(root: str) -> list[_Rules]:
    """Those of the repository that `root` lies in, unless they ignore `root` itself."""
    top = next((path for path in (Path(root), *Path(root).parents) if (path / ".git").exists()), None)
    if top is None:
        return []
    between = [path for path in reversed(Path(root).parents) if path.is_relative_to(top)]
    rules = _rules_in(str(top), ".git/info/exclude") + [
        one for at in between for one in _rules_in(str(at), ".gitignore")
    ]
    return [] if between and _is_ignored(f"{root}/", rules) else rules


def _rules_in(directory: str, name: str) -> list[_Rules]:
    if not (file := Path(directory, name)).is_file():
        return []
    with open(file, encoding="utf-8-sig", errors="surrogateescape") as text:
        return [_Rules(directory, GitIgnoreSpec.from_lines(filter(_is_pattern, text.read(_LARGEST_RULES).split("\n"))))]


def _is_pattern(line: str) -> bool:
    """Git passes over a line that makes no sense."""
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True


def _pack(root: str, listing: _Listing) -> Snapshot:
    packed = io.BytesIO()
    with (
        gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=1, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as archive,
    ):
        for path, entry in listing:
            member = tarfile.TarInfo(os.path.relpath(path, root))
            member.mode = stat.S_IMODE(entry.st_mode) & 0o777 | 0o600
            if stat.S_ISREG(entry.st_mode):
                member.size = entry.st_size
                with open(path, "rb") as file:
                    archive.addfile(member, file)
                continue
            if stat.S_ISLNK(entry.st_mode):
                member.type, member.linkname = tarfile.SYMTYPE, os.readlink(path)
            else:
                member.type = tarfile.DIRTYPE
            archive.addfile(member)
    content = packed.getvalue()
    chunks = [content[start : start + _CHUNK_SIZE] for start in range(0, len(content), _CHUNK_SIZE)]
    return Snapshot(hashlib.sha256(content).hexdigest(), chunks)
