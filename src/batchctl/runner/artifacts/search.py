"""Finds the files that a job's artifact patterns name, and opens none that lies outside the task's directory.

`glob` would not do: it follows links wherever they lead, and passes over what it cannot read in silence.
"""

import itertools
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from typing import BinaryIO

from batchctl import provenance
from batchctl.errors import quoted
from batchctl.runner.files import lies_in
from batchctl.runner.launch_options import ArtifactPattern, Glob

_ANY_NAME = re.compile("")
_Part = str | re.Pattern[str] | None  # a name, a wildcard, or None for `**`


class LeftOut(Exception):
    """The message is the rest of a sentence that starts with a path or a pattern."""


class Search:
    def __init__(self, workdir: str, private: list[str], warn: Callable[[str], None]) -> None:
        """Nothing in the `private` directories is found, unless the task itself works below them."""
        self._root = os.path.realpath(workdir)
        self._spellings = (os.path.normpath(workdir), self._root)
        self._private = [path for path in map(os.path.realpath, private) if lies_in(self._root, path)]
        self._warn = warn
        self._real_paths: dict[str, str] = {}  # Resolving each directory from the top takes cubic time in depth.
        self.denied: list[str] = []  # the directories that we had no right to search

    def matches(self, pattern: ArtifactPattern, env: Mapping[str, str]) -> Iterator[str]:
        """Yields paths below the directory. A warning shows the pattern as typed, since a value may be a secret."""
        try:
            if unset := [name for name in pattern["variables"] if name not in env]:
                raise LeftOut(f"names ${unset[0]}, which the task does not have")
            values = {character: env[name] for name, character in pattern["variables"].items()}
            globs = [(self._parts(glob, values), glob["is_directory"]) for glob in pattern["globs"]]
            found = (path for parts, is_directory in globs for path in self._walk(parts, is_directory))
            if (first := next(found, None)) is None:
                raise LeftOut("matches no file")
        except LeftOut as reason:
            self._warn(f"the pattern {quoted(pattern['text'])} {reason}")
        else:
            yield first
            yield from found

    def open(self, path: str) -> BinaryIO:
        """Opens a match. Other tasks may change the directory meanwhile, so it checks where the opened file lies."""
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

    def _parts(self, glob: Glob, values: dict[str, str]) -> list[_Part]:
        """A value is literal text. It may hold slashes, and may be a whole path, as $BATCH_INPUT often is."""
        parts: list[_Part] = []
        for component in glob["components"]:
            if component["kind"] == "name":
                parts += component["text"].translate(str.maketrans(values)).split("/")
            elif component["kind"] == "wildcard":
                first, own = component["text"][0], dict(values)
                if first in values:
                    *directories, own[first] = values[first].split("/")
                    parts += directories
                escaped = {character: re.escape(value) for character, value in own.items()}
                parts.append(re.compile(component["regex"].translate(str.maketrans(escaped))))
            else:
                parts.append(None)
        if parts == [""]:
            raise LeftOut("is empty once its variables are filled in")
        for spelling in (spelling.rstrip("/").split("/") for spelling in self._spellings):
            if parts[: len(spelling)] == spelling:
                parts[: len(spelling)] = ["."]
        if parts[:1] == [""] or ".." in parts:
            raise LeftOut("leads outside the task's directory once its variables are filled in")
        return [part for part in parts if part not in ("", ".")]

    def _walk(self, parts: list[_Part], is_directory: bool) -> Iterator[str]:
        """Yields the files that match. A place is a path and how many parts it has matched."""
        waiting = [("", 0)]
        visited = set()
        while waiting:
            path, matched = place = waiting.pop()
            if matched < len(parts) and parts[matched] is None:
                if place in visited:  # Several `**` reach one place in many ways.
                    continue
                visited.add(place)
            try:
                if self._is_directory(path, matched - len(parts)):
                    waiting += sorted(self._next_places(path, matched, parts), reverse=True)
                elif matched >= len(parts) + is_directory:
                    yield path
            except LeftOut as reason:
                self._warn(f"{quoted(path or '.')} {reason}")
            except (FileNotFoundError, NotADirectoryError):
                pass
            except OSError as error:
                if isinstance(error, PermissionError):
                    self.denied.append(path)
                self._warn(f"{quoted(path or '.')} cannot be searched: {error.strerror}")

    def _is_directory(self, path: str, past_the_pattern: int) -> bool:
        whole = os.path.join(self._root, path)
        mode = os.lstat(whole).st_mode
        if not os.path.isdir(whole):
            if stat.S_ISLNK(mode) and past_the_pattern >= 0 and not os.path.exists(whole):
                raise LeftOut("is a link that leads nowhere")
            return False
        parent, name = os.path.split(path)
        is_plain = path and not stat.S_ISLNK(mode)
        real = os.path.join(self._real_paths[parent], name) if is_plain else os.path.realpath(whole)
        self._real_paths[path] = real
        self._check_place(real)
        if stat.S_ISLNK(mode) and past_the_pattern > 0:  # It could lead in a circle.
            raise LeftOut("is a link to a directory, which is followed only if a pattern names it")
        return True

    def _next_places(self, path: str, matched: int, parts: list[_Part]) -> Iterator[tuple[str, int]]:
        part = parts[matched] if matched < len(parts) else _ANY_NAME
        if isinstance(part, str):
            yield os.path.join(path, part), matched + 1
            return
        if part is None:
            yield path, matched + 1
        with os.scandir(os.path.join(self._root, path)) as entries:
            for entry in itertools.filterfalse(provenance.is_scratch, entries):
                if part is None:
                    if entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
                        yield os.path.join(path, entry.name), matched
                elif part.match(entry.name):
                    yield os.path.join(path, entry.name), matched + 1

    def _check_place(self, real_path: str) -> None:
        if not lies_in(self._root, real_path):
            raise LeftOut("is a link that leads outside the task's directory")
        if any(lies_in(private, real_path) for private in self._private):
            raise LeftOut("holds batchctl's own files, which are never collected")
