"""A node's copies of working directories. The tasks of a job share one, as they would share the original."""

import io
import os
import shutil
import tarfile
import time
from collections.abc import Collection
from pathlib import Path

_KEPT_FOR = 60.0


class Copies:
    """Its methods block, and only one may run at a time."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._wanted_at: dict[Path, float] = {}

    def path_of(self, name: str) -> str:
        return str(self._directory / name)

    def make(self, name: str, snapshot: str, content: bytes | None) -> bool:
        """Returns False if it needs the snapshot's `content`."""
        archive, copy = self._directory / f"{snapshot}.tar.gz", self._directory / name
        self._directory.mkdir(exist_ok=True)
        if copy not in self._wanted_at:
            if archive not in self._wanted_at and content is None:
                return False
            if content is not None:
                archive.write_bytes(content)
            self._wanted_at[archive] = time.monotonic()
            _unpack(archive.read_bytes(), copy)
        self._wanted_at[copy] = time.monotonic()
        return True

    def sweep(self, in_use: Collection[str]) -> None:
        now = time.monotonic()
        for path, wanted_at in list(self._wanted_at.items()):
            if path.name in in_use:
                self._wanted_at[path] = now
            elif now - wanted_at > _KEPT_FOR:
                del self._wanted_at[path]
                _remove(path)


def _unpack(content: bytes, copy: Path) -> None:
    _remove(copy)
    copy.mkdir()
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        archive.extraction_filter = lambda member, _: member  # The server made it, and its links may lead anywhere.
        members, now = archive.getmembers(), time.time()
        for member in members:  # A snapshot has neither owners nor times.
            member.mtime, member.uid, member.gid = now, os.getuid(), os.getgid()
        archive.extractall(copy, members)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        path.unlink()
