"""Finds the inputs of `each_file`.

It has its own directory walk because the libraries' walks silently skip what they cannot read.
"""

import itertools
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from batchctl import patterns, provenance
from batchctl.errors import Invalid, quoted
from batchctl.inputs import Warn, normalized, raise_if_shortage, too_many_tasks
from batchctl.spec.limits import MOST_TASKS

_MOST_WARNINGS = 10
_MISSING = "there is no such file"
_ONLY_DIRECTORIES = ("/", "/.")
_BRACE = re.compile(r"(?<!\\)\{")


class _Glob(NamedTuple):
    directory: str  # the leading directories that have no wildcard, as an absolute path
    components: tuple[str, ...]


@dataclass(frozen=True)
class Files:
    root: str
    paths: list[str]  # absolute, below the root, and sorted
    left_out: list[str]  # the matches that lie in the output directory, by their paths below it


def find(pattern: str, cwd: str, output_dir: str, warn: Warn, *, may_be_none: bool = False) -> Files:
    """The regular files that match, except those in `output_dir`. That and `cwd` are absolute.

    With `may_be_none`, a directory that exists may have no match.
    """
    if pattern.endswith(_ONLY_DIRECTORIES) and not _is_directory(pattern, cwd):
        raise Invalid("", f"{quoted(pattern)} matches directories only. End it with `*` for the files in them.")
    walk, paths = _Walk(output_dir), set()
    try:
        globs = _globs(pattern, cwd)
        for path in itertools.chain.from_iterable(map(walk.files, globs)):
            paths.add(path)
            if len(paths) > MOST_TASKS:
                raise too_many_tasks()
    except patterns.PatternError as error:
        raise Invalid("", str(error)) from None
    root = os.path.commonpath({glob.directory for glob in globs} or [cwd])
    unreadable = {path: reason for path, reason in walk.skipped.items() if reason != _MISSING}
    if not paths and not (may_be_none and os.path.isdir(root) and not unreadable):
        warn_of(unreadable, warn)
        raise Invalid("", f"no file matches {quoted(pattern)}. {_advice(pattern, cwd, root)}")
    warn_of(walk.skipped, warn)
    return Files(root, sorted(paths), sorted(walk.left_out))


def _is_directory(pattern: str, cwd: str) -> bool:
    return os.path.isdir(os.path.join(cwd, os.path.expanduser(pattern)))


def _globs(pattern: str, cwd: str) -> list[_Glob]:
    """One for each pattern that its braces stand for. A file that is really called `a[1].txt` is no pattern."""
    whole = _split("", pattern, cwd)
    rest = "/".join(whole.components)
    if "*" not in rest and os.path.isfile(os.path.join(whole.directory, rest)):
        return [_Glob(whole.directory, tuple(map(patterns.escape, whole.components)))]
    start = whole.directory if pattern.removesuffix(rest) else ""  # Otherwise a word may be absolute, or start with ~.
    globs = [
        _split(start, word, cwd)
        for word in patterns.expand_braces(rest)
        if word and not word.endswith(_ONLY_DIRECTORIES)
    ]
    if any(os.pardir in glob.components[:-1] for glob in globs):
        raise Invalid("", f"{quoted(pattern)} has `..` after a wildcard. Name the directory that it leads to.")
    return globs


def _split(start: str, pattern: str, cwd: str) -> _Glob:
    if not start:
        pattern = os.path.expanduser(pattern)
        start = "/" if os.path.isabs(pattern) else cwd
    components = [part for part in pattern.split("/") if part not in ("", os.curdir)] or [os.curdir]
    while len(components) > 1 and (name := _directory_name(start, components[0])):
        start = os.path.join(start, name)
        del components[0]
    return _Glob(normalized(start), tuple(components))


def _directory_name(parent: str, component: str) -> str | None:
    """None for a pattern. A directory that is really called `scans [2024]` is no pattern."""
    if "*" not in component and os.path.isdir(os.path.join(parent, component)):
        return component
    return None if _BRACE.search(component) else patterns.literal(component)


class _Walk:
    """Finds the files of several globs, and lists no directory twice."""

    def __init__(self, excluded: str) -> None:
        self._excluded = os.stat(excluded) if excluded and os.path.isdir(excluded) else None
        self._listings: dict[str, dict[str, os.DirEntry[str]]] = {}
        self.skipped: dict[str, str] = {}  # the reason, by path
        self.left_out: set[str] = set()  # the matches in the excluded directory, by their paths below it

    def files(self, glob: _Glob, is_wanted: Callable[[os.DirEntry[str]], bool] | None = None) -> Iterator[str]:
        components = (*glob.components, "*") if glob.components[-1] == patterns.ANY_DEPTH else glob.components
        waiting, seen = [(glob.directory, 0)], set()
        while waiting:
            directory, position = place = waiting.pop()
            if place in seen:  # Several `**` reach one place in many ways.
                continue
            seen.add(place)
            is_any_depth = components[position] == patterns.ANY_DEPTH
            if is_any_depth:
                waiting.append((directory, position + 1))
            for entry in self._matches(directory, components[position]):
                next_position = position if is_any_depth else position + 1
                try:
                    if position + 1 == len(components):
                        if (is_wanted or _is_input)(entry):
                            yield entry.path
                    elif self._is_excluded(entry):
                        self._note_left_out(_Glob(entry.path, components[next_position:]))
                    elif self._may_enter(entry, is_any_depth):
                        waiting.append((entry.path, next_position))
                except OSError as error:
                    self.skipped[entry.path] = str(error.strerror)
        name = patterns.literal(components[0]) if len(components) == 1 else None
        if name and name not in self._listing(glob.directory):
            self.skipped[os.path.join(glob.directory, name)] = _MISSING

    def _matches(self, directory: str, component: str) -> list[os.DirEntry[str]]:
        entries = self._listing(directory)
        if (name := patterns.literal(component)) is not None:
            return [entries[name]] if name in entries else []
        matches = re.compile(patterns.component_regex(component)).match
        return [entry for name, entry in entries.items() if matches(name) or name == component]

    def _listing(self, directory: str) -> dict[str, os.DirEntry[str]]:
        if directory not in self._listings:
            entries = self._listings[directory] = {}
            try:
                with os.scandir(directory) as found:
                    entries.update((entry.name, entry) for entry in found if not provenance.is_scratch(entry))
            except (FileNotFoundError, NotADirectoryError):
                pass
            except OSError as error:
                raise_if_shortage(error)
                self.skipped[directory] = str(error.strerror)
        return self._listings[directory]

    def _is_excluded(self, entry: os.DirEntry[str]) -> bool:
        return self._excluded is not None and entry.is_dir() and os.path.samestat(entry.stat(), self._excluded)

    def _note_left_out(self, glob: _Glob) -> None:
        """A walk of its own finds them, so that nothing in the output directory causes a warning or an error."""
        paths = _Walk("").files(glob, lambda entry: entry.is_file(follow_symlinks=False))
        self.left_out.update(path.removeprefix(f"{glob.directory}/") for path in paths)

    def _may_enter(self, entry: os.DirEntry[str], is_any_depth: bool) -> bool:
        if not entry.is_dir():
            if entry.is_symlink() and not os.path.exists(entry.path):
                self.skipped[entry.path] = "it is a link to nothing"
            return False
        if is_any_depth and entry.is_symlink():
            self.skipped[entry.path] = "`**` follows no link to a directory"
            return False
        return True


def _is_input(entry: os.DirEntry[str]) -> bool:
    if entry.is_symlink() and not os.path.exists(entry.path):
        raise Invalid(
            "",
            f"the input {quoted(entry.path)} is a link to {quoted(os.readlink(entry.path))}, which cannot be reached. "
            "Restore or mount that, remove the link, or narrow the pattern.",
        )
    return entry.is_file()


def warn_of(skipped: dict[str, str], warn: Warn) -> None:
    for path, reason in sorted(skipped.items())[:_MOST_WARNINGS]:
        warn(f"{quoted(path)} is left out: {reason}")
    if len(skipped) > _MOST_WARNINGS:
        warn(f"{len(skipped) - _MOST_WARNINGS:,} more paths are left out")


def _advice(pattern: str, cwd: str, root: str) -> str:
    if not os.path.isdir(root):
        return f"There is no directory {quoted(root)}."
    if _is_directory(pattern, cwd):
        return f"It is a directory: {quoted(os.path.join(pattern, '**'))} matches every file below it."
    return f"It was looked for in {quoted(root)}. Case matters, and `**/` reaches into subdirectories."
