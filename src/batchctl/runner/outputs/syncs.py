"""Syncs the files of many outputs together: with one syncfs(2) where that is cheaper, and otherwise from threads."""

import errno
import functools
import os
import re
import threading
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from batchctl import durable
from batchctl.runner import linux
from batchctl.runner.outputs.moves import opened

_MOST_SINGLE_SYNCS = 4  # For no more paths than this, syncing a whole file system is never worth it.
_MOST_THREADS = 16
# syncfs(2) also writes what others have left unwritten. It is used while that is less than the sum of these.
_TOLERATED_BYTES, _TOLERATED_BYTES_A_PATH = 64 * 1024**2, 256 * 1024
_UNWRITTEN = re.compile(rb"^(?:Dirty|Writeback):\s+(\d+) kB", re.MULTILINE)
# ext4, XFS, Btrfs, F2FS, ZFS, tmpfs and overlayfs. On others, such as FUSE, syncfs(2) may do less than fsync(2).
_HAVE_SYNCFS = {0xEF53, 0x58465342, 0x9123683E, 0xF2F52010, 0x2FC12FC1, 0x01021994, 0x794C7630}


def sync(wanted: dict[str, list[str]]) -> dict[str, OSError]:
    """`wanted` has the paths of each scratch directory. Returns an error for each with a path that is not synced."""
    paths = {path for own in wanted.values() for path in own}
    if len(paths) > _MOST_SINGLE_SYNCS:
        with suppress(OSError):  # Syncing each path then shows which output has the error.
            paths = _sync_file_systems(paths)
    if not (failed := _sync_each(paths)):
        return {}
    errors = {}
    for scratch, own in wanted.items():
        own_errors = [failed[path] for path in own if path in failed]
        try:
            for error in own_errors:
                if error.errno not in (errno.EACCES, errno.ENAMETOOLONG):
                    raise error
            if own_errors:  # A task may write what we cannot open or name, and only syncfs(2) reaches that.
                with opened(scratch) as fd:
                    linux.syncfs(fd)
        except OSError as error:
            errors[scratch] = error
    return errors


@functools.lru_cache(maxsize=16)
def sync_ancestors(output_dir: str, run: str) -> None:
    """Saves the names that lead to an output directory, as any of them may be new. Once is enough for a job's `run`."""
    directory = os.path.realpath(output_dir)
    while not os.path.ismount(directory):
        directory = os.path.dirname(directory)
        if os.access(directory, os.R_OK | os.W_OK):  # We have made nothing in the others.
            durable.sync(directory)


def _sync_file_systems(paths: Iterable[str]) -> set[str]:
    """Syncs whole file systems where that is cheaper than syncing each path. Returns the paths that are left."""
    by_device: dict[int, list[str]] = {}
    tolerated = _TOLERATED_BYTES
    for path in paths:
        status = os.stat(path)
        by_device.setdefault(status.st_dev, []).append(path)
        tolerated += status.st_size + _TOLERATED_BYTES_A_PATH
    is_quiet = 1024 * sum(map(int, _UNWRITTEN.findall(Path("/proc/meminfo").read_bytes()))) < tolerated
    left = set()
    for own in by_device.values():
        with opened(own[0]) as fd:
            if is_quiet and linux.file_system_type(fd) in _HAVE_SYNCFS:
                linux.syncfs(fd)
            else:
                left.update(own)
    return left


def _sync_each(paths: Collection[str]) -> dict[str, OSError]:
    """From several threads, as a file system commits its journal once for all the syncs that wait for it."""
    waiting, failed = list(paths), {}

    def work() -> None:
        with suppress(IndexError):
            while path := waiting.pop():
                try:
                    durable.sync(path)
                except OSError as error:
                    failed[path] = error

    threads: list[threading.Thread] = []
    with suppress(RuntimeError):  # There are no more threads to be had.
        while len(threads) < min(len(paths) // _MOST_SINGLE_SYNCS, _MOST_THREADS):
            thread = threading.Thread(target=work)
            thread.start()
            threads.append(thread)
    work()
    for thread in threads:
        thread.join()
    return failed
