"""Looks at the output directory before a job runs: which inputs are done, and whether any could be overwritten."""

import functools
import os
import re
import stat
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import PurePath

from batchctl import buckets, provenance
from batchctl.errors import Invalid, quoted
from batchctl.inputs import Warn
from batchctl.provenance import Provenance

_MOST_LINKS = 40  # as Linux follows
# As in `"$BATCH_OUTPUT".gz` and `${BATCH_OUTPUT%.*}_small.png`.
_ENDING = re.compile(r"""\$(?:BATCH_OUTPUT\b|\{BATCH_OUTPUT(?:%[^}]*)?\})["']*([\w.-]*)""")


def check_inputs_are_safe(inputs: Iterable[str], root: str, output_dir: str, workdir: str) -> None:
    """The runner protects only files below the root or beside its task's input. This refuses the other cases."""
    if buckets.is_url(root) or not os.path.isdir(output_dir):
        return
    real = functools.cache(os.path.realpath)
    real_output, start = real(output_dir), os.path.join(workdir, "")
    by_place: dict[str, str] = {}  # each input, by its real path and by that of each link to it
    outputs, unprotected, count = set(), set(), 0
    for given in inputs:
        destination, count = real_output, count + 1
        if root:
            subdirectory, _, name = below(root, given).rpartition("/")
            destination = real(f"{output_dir}/{subdirectory}")
            outputs.add(f"{destination}/{name}")
        if places := list(_places_of(given if given.startswith("/") else start + given, real)):
            by_place.update(dict.fromkeys(places, given))
            if not any(place.rpartition("/")[0] == destination for place in places):
                unprotected.add(destination)
    real_root = os.path.join(real(os.path.join(start, root)), "")
    for place, given in by_place.items():
        index = "" if root else place.removeprefix(f"{real_output}/").partition("/")[0]
        if place in outputs or (index.isdecimal() and int(index) < count):
            problem = f"an output would overwrite the input {quoted(given)}"
        elif place.rpartition("/")[0] in unprotected and not (root and place.startswith(real_root)):
            problem = f"an output could overwrite the input {quoted(given)}, which lies in the output directory"
        else:
            continue
        raise Invalid("", f"{problem}. Choose another `output_dir`.", mentions=["output_dir"])


def replaceable(paths: Iterable[str], names: Collection[str]) -> list[str]:
    """Those paths below the output directory that the outputs `names` could replace, under any extension."""
    whole_names = set(names)
    stems = {start for name in names for start in _starts_of(name)}
    return [
        path
        for path in paths
        if not stems.isdisjoint(_starts_of(path)) or not whole_names.isdisjoint(map(str, PurePath(path).parents))
    ]


def not_published(paths: Iterable[str], output_dir: str) -> list[str]:
    """Those of the files below `output_dir` that are not known as a task's output. Some file systems know of none."""
    unmarked = (path for path in paths if provenance.read(f"{output_dir}/{path}") is None)
    # An output that is a hard link gets no provenance, and replacing one of a file's names loses nothing.
    return [path for path in unmarked if _has_one_name(f"{output_dir}/{path}")]


def _has_one_name(path: str) -> bool:
    with suppress(OSError):
        return os.lstat(path).st_nlink == 1
    return False


class Existing:
    """Finds outputs by their provenance. Those that have none are recognized by their names."""

    def __init__(self, names: list[str], output_dir: str, command: str, warn: Warn) -> None:
        """`names` are the inputs' paths below their root. `command` is the text of what the job runs.

        `output_dir` is empty for a bucket, whose listing has no provenance.
        """
        self._output_dir = output_dir
        self._warn = warn
        self._names = {provenance.source_of(name): name for name in names}
        self._directories = {os.path.dirname(name) for name in names}
        self._endings = set(_ENDING.findall(command)) - {""}
        self._uses_own_name = "" in _ENDING.findall(command)

    def done(self) -> set[str]:
        """The names whose output is whole."""
        parts: dict[Provenance, list[str]] = defaultdict(list)
        unattributed = set()
        for path, origin in self._entries():
            if not origin or origin.source not in self._names:
                unattributed.add(path)
            elif origin.parts:
                parts[origin].append(path)
            elif self._is_beside(self._names[origin.source], path):
                unattributed.add(path)
        done, known, without_extension = set(), set(), set()
        for origin, paths in parts.items():
            known.add(name := self._names[origin.source])
            if len(paths) >= origin.parts and (name in paths or self._fit_the_command(paths)):
                done.add(name)
            if any(
                os.path.splitext(path)[0] == os.path.splitext(name)[0] and not path.startswith(name) for path in paths
            ):
                without_extension.add(name)
        unknown = set(self._names.values()) - known
        done |= self.done_by_name(unknown, unattributed, lambda path: os.path.exists(f"{self._output_dir}/{path}"))
        # `cat.png` would replace the `cat.webp` of `cat.jpg` without a word. In one job, their collision is found.
        stems = {os.path.splitext(name)[0] for name in set(self._names.values()) - done}
        return done - {name for name in without_extension if os.path.splitext(name)[0] in stems}

    def done_by_name(self, names: set[str], paths: set[str], exists: Callable[[str], bool]) -> set[str]:
        """Where some have their input's own name, a file beside that is only a log or the like."""
        return set(filter(exists, names & paths)) or self._by_other_names(names, paths, exists)

    def _entries(self) -> Iterator[tuple[str, Provenance | None]]:
        """By their paths below the output directory. A directory that is one task's output is not entered."""
        waiting = list(self._directories)
        has_provenance = provenance.is_supported(self._output_dir)
        while waiting:
            directory = waiting.pop()
            with suppress(OSError), os.scandir(os.path.join(self._output_dir, directory)) as entries:
                for entry in entries:
                    if provenance.is_scratch(entry):
                        continue
                    path, origin = os.path.join(directory, entry.name), provenance.read(entry.path)
                    yield path, origin
                    is_shared = has_provenance and entry.is_dir(follow_symlinks=False) and not (origin and origin.parts)
                    if is_shared and path not in self._directories:
                        waiting.append(path)

    def _fit_the_command(self, paths: list[str]) -> bool:
        """A job that writes `$BATCH_OUTPUT.xz` has no use for the `.gz` of an earlier one."""
        return not self._endings or any(ending in path for ending in self._endings for path in paths)

    @staticmethod
    def _is_beside(name: str, path: str) -> bool:
        return path.startswith(os.path.splitext(name)[0])

    def _by_other_names(self, names: set[str], paths: set[str], exists: Callable[[str], bool]) -> set[str]:
        """`a.txt.gz` and `a.gz` are both outputs of `a.txt`, unless another input fits as well."""
        owners: dict[str, list[str]] = defaultdict(list)  # by what an output's name would start with
        for name in self._names.values():
            for start in {name, os.path.splitext(name)[0]}:
                owners[start].append(name)
        endings: dict[str, set[str]] = defaultdict(set)  # by input
        for path in paths - self._directories:
            start = next((start for start in _starts_of(path) if start in owners), "")
            fitting = owners.get(start, [])
            if len(fitting) == 1 and fitting[0] in names and exists(path):
                endings[fitting[0]].add(path.removeprefix(start))
        seen = {ending for own in endings.values() for ending in own}
        if self._endings:
            needed = set() if self._uses_own_name else self._endings
        else:  # Where files can have a provenance, one that has none is not the work of an earlier run.
            needed = set() if self._output_dir and provenance.is_supported(self._output_dir) else seen
        done = {name for name, own in endings.items() if needed and _has_each(own, needed)}
        if endings and not done:
            name = min(endings)
            problem = "has a file of a similar name in the output directory, but no job has published that for it"
            self._warn(f"skip_existing: {quoted(name)} {problem}, so it is not skipped")
        return done


def _has_each(endings: Collection[str], needed: Collection[str]) -> bool:
    return all(any(ending.endswith(one) for ending in endings) for one in needed)


def _starts_of(path: str) -> Iterator[str]:
    """The path with ever fewer extensions: `a.b.c`, `a.b`, `a`."""
    yield path
    while (shorter := os.path.splitext(path)[0]) != path:
        yield (path := shorter)


def below(root: str, path: str) -> str:
    return os.path.normpath(path.removeprefix(root).lstrip("/"))


def _places_of(path: str, real: Callable[[str], str]) -> Iterator[str]:
    """Its own real path, and that of each link on the way. There are none for a line that names no file."""
    with suppress(OSError, ValueError):
        for _link in range(_MOST_LINKS):
            is_link = stat.S_ISLNK(os.lstat(path).st_mode)
            directory, _, name = path.rpartition("/")
            directory = real(f"{directory}/")
            yield os.path.normpath(os.path.join(directory, name))
            if not is_link:
                return
            path = os.path.join(directory, os.readlink(path))
