"""Puts one downloaded file below a directory: whole or not at all, and never through a link.

Each directory on the way is opened from the one before, so a link that appears meanwhile is not followed either.
"""

import errno
import hashlib
import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from batchctl.client.errors import BatchctlError, quoted


class InTheWay(Exception):
    """Something else has the file's place. The message says what."""


class Target:
    def __init__(self, directory: Path, path: str, overwrite: bool) -> None:
        """`path` comes from a server, which is not trusted with it."""
        *self._parents, self._name = parts = path.split("/")
        if "\0" in path or not {"", ".", ".."}.isdisjoint(parts):
            raise BatchctlError(f"the server named an artifact {quoted(path)}, which would not lie in {directory}.")
        self.path = directory / path
        self._directory = directory
        self._overwrite = overwrite
        self._parent: int | None = None
        self._unfinished = f".batchctl-{os.urandom(8).hex()}"
        self._file: BinaryIO | None = None

    def begin(self, size: int, sha256: str, executable: bool) -> bool:
        """Returns False if that very content is there already."""
        self._enter()
        with suppress(FileNotFoundError):
            status = os.lstat(self._name, dir_fd=self._parent)
            if stat.S_ISREG(status.st_mode) and status.st_size == size and self._checksum() == sha256:
                return False
            if stat.S_ISDIR(status.st_mode):
                raise InTheWay(f"{quoted(str(self.path))} is a directory. Move it away")
            if not self._overwrite:
                raise self._differs()
        flags, mode = os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o777 if executable else 0o666  # less the umask
        self._file = open(os.open(self._unfinished, flags, mode, dir_fd=self._parent), "wb")  # noqa: SIM115
        return True

    def write(self, data: bytes) -> None:
        assert self._file
        self._file.write(data)

    def finish(self) -> None:
        assert self._file
        self._file.close()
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
            with suppress(OSError):
                self._file.close()
            with suppress(FileNotFoundError):
                os.unlink(self._unfinished, dir_fd=self._parent)
        if self._parent is not None:
            os.close(self._parent)

    def _enter(self) -> None:
        if os.open not in os.supports_dir_fd:
            raise BatchctlError("this system cannot save files safely from links. Use the SDK's `read_artifact`.")
        with suppress(FileExistsError):  # Opening it gives the better error.
            self._directory.mkdir(parents=True)
        self._parent, reached = os.open(self._directory, os.O_RDONLY | os.O_DIRECTORY), self._directory
        for name in self._parents:
            reached /= name
            with suppress(FileExistsError):
                os.mkdir(name, dir_fd=self._parent)
            try:
                inner = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=self._parent)
            except OSError as error:
                if error.errno not in (errno.ENOTDIR, errno.ELOOP):
                    raise
                raise InTheWay(f"{quoted(str(reached))} is a link or a file, not a directory. Move it away") from None
            outer, self._parent = self._parent, inner
            os.close(outer)

    def _checksum(self) -> str:
        with open(os.open(self._name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=self._parent), "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _differs(self) -> InTheWay:
        return InTheWay(f"{quoted(str(self.path))} exists and differs. Replace it with --overwrite (overwrite=True)")
