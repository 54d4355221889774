"""A node's copies of what it has fetched, by hash. Past its size, those that were used longest ago are removed.

Several processes share it. It only saves time, so its errors are passed over.
"""

import os
import shutil
import threading
from contextlib import suppress

from batchctl.runner.processes import proc

_BLOCK = 4096  # Even an empty file takes some space.
_SLACK = 0.1  # of its size. Trimming lists every file, so it frees this much more than it has to.


class Cache:
    def __init__(self, directory: str, size: int) -> None:
        """With a `size` of 0 it keeps nothing."""
        self._directory = directory
        self._prefix = f"{directory}/{proc.boot_id()}-"  # Nothing is synced, so the files of another boot may be empty.
        self._size = size
        self._free = 0  # as far as this process knows
        self._lock = threading.Lock()

    def copy_out(self, key: str, place: str, mode: int) -> bool:
        """Returns whether it had the file. A task gets a copy and no link, as it may change its files."""
        if not self._size:
            return False
        try:
            os.utime(cached := self._prefix + key)
            shutil.copyfile(cached, place)
        except OSError:
            with suppress(FileNotFoundError):
                os.unlink(place)
            return False
        os.chmod(place, mode & 0o777)
        return True

    def copy_in(self, key: str, place: str, size: int) -> None:
        if (size := size + _BLOCK) > self._size * (1 - _SLACK):
            return
        unfinished = f"{self._prefix}{key}.{threading.get_native_id()}"
        try:
            with self._lock:
                if size > self._free:
                    self._trim(size)
                self._free -= size
            shutil.copyfile(place, unfinished)
            os.replace(unfinished, self._prefix + key)
        except OSError:
            with suppress(OSError):
                os.unlink(unfinished)

    def _trim(self, needed: int) -> None:
        """Other processes add files too, so this one lists them again after adding no more than the slack."""
        os.makedirs(self._directory, exist_ok=True)
        found = []
        for entry in os.scandir(self._directory):
            with suppress(FileNotFoundError):
                found.append((entry.stat().st_mtime, entry.stat().st_size + _BLOCK, entry.path))
        self._free = needed + int(self._size * _SLACK)
        excess = sum(size for _, size, _ in found) + self._free - self._size
        for _, size, path in sorted(found):
            if excess <= 0:
                return
            excess -= size
            with suppress(FileNotFoundError):
                os.unlink(path)
