"""File operations that the standard library lacks. They block."""

import itertools
import os
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_CLOCK_REALTIME_COARSE = 5
_MOST_OPEN_LEVELS = 8


def remove_tree(top: str | os.PathLike[str]) -> None:
    """Removes all that it can. `shutil.rmtree` gives up on deep and on read-only directories.

    It follows no link, even one that takes a directory's place meanwhile. So root may use it on a user's tree.
    """
    with suppress(OSError), _entered(os.fspath(top), None) as root:
        names = (f".batchctl-{os.getpid()}-{number}" for number in itertools.count())
        moved_up: list[str] = []

        def empty(directory: int, depth: int) -> None:
            for entry in list(os.scandir(directory)):
                with suppress(OSError):
                    if entry.is_dir(follow_symlinks=False):
                        remove(entry.name, directory, depth + 1)
                    else:
                        os.unlink(entry.name, dir_fd=directory)

        def remove(name: str, parent: int, depth: int) -> None:
            with _entered(name, parent) as directory:
                if depth > _MOST_OPEN_LEVELS:
                    os.rename(name, nearer := next(names), src_dir_fd=parent, dst_dir_fd=root)
                    moved_up.append(nearer)
                    return
                empty(directory, depth)
            os.rmdir(name, dir_fd=parent)

        empty(root, 0)
        while moved_up:
            with suppress(OSError):
                remove(moved_up.pop(), root, 1)
    with suppress(OSError):
        os.rmdir(top)


@contextmanager
def _entered(name: str, parent: int | None) -> Iterator[int]:
    """Opens a directory, and first gives its owner the rights to empty it."""
    handle = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        if not os.access(path := f"/proc/self/fd/{handle}", os.R_OK | os.W_OK | os.X_OK):
            with suppress(OSError):
                os.chmod(path, stat.S_IRWXU)
        directory = os.open(path, os.O_RDONLY)
    finally:
        os.close(handle)
    try:
        yield directory
    finally:
        os.close(directory)


def now() -> float:
    """The time that a file would get. It moves in ticks, and lags behind `time.time()` by up to one."""
    return time.clock_gettime(_CLOCK_REALTIME_COARSE)


def lies_in(directory: str, path: str) -> bool:
    """Whether `path` is `directory` or lies below it, by their text alone."""
    return f"{path}/".startswith(os.path.join(directory, ""))


@contextmanager
def with_umask(umask: int) -> Iterator[None]:
    """Gives this process that umask meanwhile."""
    own = os.umask(umask)
    try:
        yield
    finally:
        os.umask(own)


def make_directory(path: str, umask: int) -> None:
    """Makes it, with those above it. `os.makedirs` recurses, and so gives up on a deep path."""
    missing = [path]
    while (parent := os.path.dirname(missing[-1])) and not os.path.exists(parent):
        missing.append(parent)
    with with_umask(umask):
        for directory in reversed(missing):
            try:
                os.mkdir(directory)
            except OSError:
                if not os.path.isdir(directory):
                    raise


def create(path: str) -> None:
    """Makes an empty file unless there is one, with the directories above it."""
    make_directory(os.path.dirname(path), 0o077)
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o600))


def copy_tree(source: str, target: str) -> None:
    """As `shutil.copytree` with `symlinks`, but at any depth. Its `shutil.Error` lists only the first failure."""
    directories = [(source, target)]
    for original, copy in directories:  # The list grows meanwhile.
        os.makedirs(copy)
        for entry in list(os.scandir(original)):
            paths = entry.path, os.path.join(copy, entry.name)
            if entry.is_dir(follow_symlinks=False):
                directories.append(paths)
                continue
            try:
                shutil.copy2(*paths, follow_symlinks=False)
            except OSError as error:
                raise shutil.Error([(*paths, str(error))]) from error
    for paths in reversed(directories):  # Last, since a directory may be read-only.
        shutil.copystat(*paths)


def walk(top: str) -> Iterator[tuple[str, os.stat_result | None]]:
    """All below `top`, at any depth and through no link. What is unreadable, or too deep to name, has no status."""
    waiting = [top]
    while waiting:
        directory = waiting.pop()
        try:
            with os.scandir(directory) as entries:
                for entry in entries:
                    status = entry.stat(follow_symlinks=False)
                    yield entry.path, status
                    if stat.S_ISDIR(status.st_mode):
                        waiting.append(entry.path)
        except OSError:
            yield directory, None


@contextmanager
def writable(path: str) -> Iterator[None]:
    """Lifts a read-only mode for the moment. It is put back through a descriptor, so the file may move meanwhile."""
    fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        handle, mode = f"/proc/self/fd/{fd}", stat.S_IMODE(os.fstat(fd).st_mode)
        os.chmod(handle, mode | stat.S_IWUSR)
        try:
            yield
        finally:
            os.chmod(handle, mode)
    finally:
        os.close(fd)
