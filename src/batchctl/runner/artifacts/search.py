"""Finds the files that a job's artifact patterns name, and opens none that lies outside the task's directory.

`glob` would not do: it follows links wherever they lead, and passes over what it cannot read in silence.
"""

import fnmatch
import glob
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from string import Template
from typing import BinaryIO

from batchctl.runner.errors import quoted
from batchctl.runner.staging import SCRATCH_PREFIX

_ANY_DEPTH = "**"


class LeftOut(Exception):
    """The message reads on from a path or a pattern."""


class Search:
    def __init__(self, workdir: str, private: list[str], warn: Callable[[str], None]) -> None:
        """Nothing in the `private` directories is found, unless the task itself works below them."""
        self._root = os.path.realpath(workdir)
        self._spellings = (os.path.normpath(workdir), self._root)
        self._private = [path for path in map(os.path.realpath, private) if _lies_in(self._root, path)]
        self._warn = warn

    def matches(self, pattern: str, env: Mapping[str, str]) -> Iterator[str]:
        """Yields paths below the directory. A warning shows the pattern as typed, since a value may be a secret."""
        try:
            found = self._walk(self._parts(pattern, env))
            if (first := next(found, None)) is None:
                raise LeftOut("matches no file")
        except LeftOut as reason:
            self._warn(f"the pattern {quoted(pattern)} {reason}")
        else:
            yield first
            yield from found

    def open(self, path: str) -> BinaryIO:
        """Other tasks may change the directory meanwhile, so what counts is where the opened file lies."""
        try:
            handle = os.open(os.path.join(self._root, path), os.O_PATH)
        except FileNotFoundError:
            raise LeftOut("was removed before it could be copied") from None
        try:
            self._check_place(os.readlink(f"/proc/self/fd/{handle}"))
            if not stat.S_ISREG(os.fstat(handle).st_mode):
                raise LeftOut("is not an ordinary file")
            return open(f"/proc/self/fd/{handle}", "rb", buffering=0)
        finally:
            os.close(handle)

    def _parts(self, pattern: str, env: Mapping[str, str]) -> list[str]:
        template = Template(pattern)
        if unset := [name for name in template.get_identifiers() if name not in env]:
            raise LeftOut(f"names ${unset[0]}, which the task does not have")
        text = template.substitute({name: glob.escape(env[name]) for name in template.get_identifiers()})
        if not text:
            raise LeftOut("is empty once its variables are filled in")
        for spelling in self._spellings:  # A value may be a whole path, as $BATCH_INPUT often is.
            prefix = glob.escape(os.path.join(spelling, ""))
            if f"{text}/".startswith(prefix):
                text = f"./{text[len(prefix) :]}"
        parts = [part for part in text.split("/") if part not in ("", ".")]
        if text.startswith("/") or ".." in parts:
            raise LeftOut("leads outside the task's directory once its variables are filled in")
        while parts and parts[-1] == _ANY_DEPTH:  # A directory means all below it anyway.
            parts.pop()
        return parts

    def _walk(self, parts: list[str]) -> Iterator[str]:
        """Each place is a path and how many parts it has matched. Past them all, it lies in a directory that did."""
        waiting, forks = [("", 0)], set()
        while waiting:
            path, matched = place = waiting.pop()
            if matched < len(parts) and parts[matched] == _ANY_DEPTH:
                if place in forks:  # Several `**` reach one place in many ways.
                    continue
                forks.add(place)
            try:
                if self._is_directory(path, matched - len(parts)):
                    waiting += sorted(self._next_places(path, matched, parts), reverse=True)
                elif matched >= len(parts):
                    yield path
            except LeftOut as reason:
                self._warn(f"{quoted(path or '.')} {reason}")
            except (FileNotFoundError, NotADirectoryError):
                pass
            except OSError as error:
                self._warn(f"{quoted(path or '.')} cannot be searched: {error.strerror}")

    def _is_directory(self, path: str, past_the_pattern: int) -> bool:
        whole = os.path.join(self._root, path)
        mode = os.lstat(whole).st_mode
        if not os.path.isdir(whole):
            if stat.S_ISLNK(mode) and past_the_pattern >= 0 and not os.path.exists(whole):
                raise LeftOut("is a link that leads nowhere")
            return False
        self._check_place(os.path.realpath(whole))
        if stat.S_ISLNK(mode) and past_the_pattern > 0:  # It could lead in a circle.
            raise LeftOut("is a link to a directory, which is followed only if a pattern names it")
        return True

    def _next_places(self, path: str, matched: int, parts: list[str]) -> Iterator[tuple[str, int]]:
        part = parts[matched] if matched < len(parts) else None
        if part and not glob.has_magic(part):
            yield os.path.join(path, part), matched + 1
            return
        if part == _ANY_DEPTH:
            yield path, matched + 1
        with os.scandir(os.path.join(self._root, path)) as entries:
            for entry in entries:
                is_hidden = part and entry.name.startswith(".") and not part.startswith(".")
                if is_hidden or entry.name.startswith(SCRATCH_PREFIX):
                    continue
                if part == _ANY_DEPTH:
                    if entry.is_dir(follow_symlinks=False):
                        yield os.path.join(path, entry.name), matched
                elif part is None or fnmatch.fnmatchcase(entry.name, part):
                    yield os.path.join(path, entry.name), matched + 1

    def _check_place(self, real_path: str) -> None:
        if not _lies_in(self._root, real_path):
            raise LeftOut("is a link that leads outside the task's directory")
        if any(_lies_in(private, real_path) for private in self._private):
            raise LeftOut("holds batchctl's own files, which are never collected")


def _lies_in(directory: str, path: str) -> bool:
    return f"{path}/".startswith(os.path.join(directory, ""))
