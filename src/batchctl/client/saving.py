"""Saves one downloaded file: whole or not at all, and never through a link.

Each directory on the way is opened from the one before, so a link that appears meanwhile is not followed either.
"""

from __future__ import annotations

import errno
import hashlib
import os
import stat
from contextlib import suppress
from io import BufferedRandom
from pathlib import Path

from batchctl.client.errors import BatchctlError
from batchctl.errors import quoted
from batchctl.provenance import SCRATCH_PREFIX

_OWN_ACCESS = stat.S_IRUSR | stat.S_IWUSR  # A later download must be able to open an unfinished file.


class PathConflict(Exception):
    """Something else exists at the file's path. The message says what."""


class Target:
    """One file that is being saved below `directory`. It is written under a temporary name until `finish`."""

    def __init__(self, directory: Path, path: str, overwrite: bool) -> None:
        """`path` comes from a server, which is not trusted with it."""
        parts = path.split("/")
        *self._parents, self._name = parts
        if "\0" in path or not {"", ".", ".."}.isdisjoint(parts):
            raise BatchctlError(f"the server named a file {quoted(path)}, which would not lie in {directory}.")
        self.path = directory / path
        self._directory = directory
        self._overwrite = overwrite
        self._parent: int | None = None
        self._unfinished = f"{SCRATCH_PREFIX}{os.urandom(8).hex()}"
        self._mode = 0
        self.keeps_beginning = False  # If the download does not finish, the temporary file stays for the next one.
        self._file: BufferedRandom | None = None

    @property
    def unfinished_path(self) -> Path:
        """Where the file lies between `begin` and `finish`."""
        return self.path.with_name(self._unfinished)

    def begin(self, size: int, sha256: str, mode: int, resumes: bool = False) -> bool:
        """Opens the temporary file, or returns False if the same content is there already. The umask applies."""
        # With `resumes` the temporary name follows from the content, so that a later download finds it.
        self._enter(self._parents)
        with suppress(FileNotFoundError):
            status = os.lstat(self._name, dir_fd=self._parent)
            if stat.S_ISREG(status.st_mode) and status.st_size == size and self._checksum() == sha256:
                return False
            self._check_may_replace(status)
        self._mode = mode
        if resumes:
            self._resume(f"{SCRATCH_PREFIX}{hashlib.sha256(os.fsencode(self._name + sha256)).hexdigest()[:16]}")
        self._file = self._file or self._open(self._unfinished)
        return True

    def _resume(self, name: str) -> None:
        """Takes over the file that an earlier download has left, unless another is writing it now."""
        import fcntl  # Windows lacks it, and has been refused by now.

        file = self._open(name)
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(file.fileno()), os.lstat(name, dir_fd=self._parent)):
                self._file, self._unfinished, self.keeps_beginning = file, name, True
                return
        file.close()

    def _open(self, name: str) -> BufferedRandom:
        flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        return open(os.open(name, flags, self._mode | _OWN_ACCESS, dir_fd=self._parent), "r+b")

    def beginning(self) -> tuple[int, hashlib._Hash]:
        """The length and the checksum of what an earlier download has kept."""
        assert self._file
        checksum = hashlib.file_digest(self._file, "sha256")
        return self._file.tell(), checksum

    def link(self, target: str) -> bool:
        """Makes it a symbolic link. Returns False if the same link exists already."""
        self._enter(self._parents)
        with suppress(FileNotFoundError):
            status = os.lstat(self._name, dir_fd=self._parent)
            if stat.S_ISLNK(status.st_mode) and os.readlink(self._name, dir_fd=self._parent) == target:
                return False
            self._check_may_replace(status)
            os.unlink(self._name, dir_fd=self._parent)
        os.symlink(target, self._name, dir_fd=self._parent)
        return True

    def make_directory(self) -> None:
        self._enter([*self._parents, self._name])

    def write(self, data: bytes) -> None:
        assert self._file
        self._file.write(data)

    def finish(self) -> None:
        assert self._file
        self._file.flush()
        self.keeps_beginning = False
        if lacking := _OWN_ACCESS & ~self._mode:
            os.fchmod(self._file.fileno(), stat.S_IMODE(os.fstat(self._file.fileno()).st_mode) & ~lacking)
        if not self._overwrite:
            try:
                # Unlike a rename, it spares a file that has appeared meanwhile.
                os.link(self._unfinished, self._name, src_dir_fd=self._parent, dst_dir_fd=self._parent)
                return
            except FileExistsError:
                raise self._differs() from None
            except OSError:  # The file system has no hard links.
                pass
        os.replace(self._unfinished, self._name, src_dir_fd=self._parent, dst_dir_fd=self._parent)

    def close(self) -> None:
        if self._file:
            if not self.keeps_beginning:
                with suppress(FileNotFoundError):
                    os.unlink(self._unfinished, dir_fd=self._parent)
            with suppress(OSError):
                self._file.close()
        if self._parent is not None:
            os.close(self._parent)

    def _check_may_replace(self, status: os.stat_result) -> None:
        if stat.S_ISDIR(status.st_mode):
            raise PathConflict(f"{quoted(str(self.path))} is a directory. Move it away")
        if not self._overwrite:
            raise self._differs()

    def _enter(self, names: list[str]) -> None:
        """Makes and opens each directory on the way, and keeps the last one open as `_parent`."""
        if os.open not in os.supports_dir_fd:
            raise BatchctlError("this system cannot save files safely from links. Use the SDK's `read_artifact`.")
        with suppress(FileExistsError):  # Opening it gives the better error.
            self._directory.mkdir(parents=True)
        self._parent = os.open(self._directory, os.O_RDONLY | os.O_DIRECTORY)
        reached = self._directory
        for name in names:
            reached /= name
            with suppress(FileExistsError):
                os.mkdir(name, dir_fd=self._parent)
            try:
                inner = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=self._parent)
            except OSError as error:
                if error.errno not in (errno.ENOTDIR, errno.ELOOP):
                    raise
                raise PathConflict(
                    f"{quoted(str(reached))} is a link or a file, not a directory. Move it away"
                ) from None
            outer, self._parent = self._parent, inner
            os.close(outer)

    def _checksum(self) -> str:
        with open(os.open(self._name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=self._parent), "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _differs(self) -> PathConflict:
        return PathConflict(
            f"{quoted(str(self.path))} exists and differs. Replace it with --overwrite (overwrite=True)"
        )
