"""Decides what an output may replace: an earlier run's output, but never an input or the output of another task."""

import filecmp
import functools
import os
import stat
import time
from itertools import chain

from batchctl import provenance
from batchctl.errors import quoted
from batchctl.provenance import Provenance
from batchctl.runner import files
from batchctl.runner.outputs.staging import Request


class Conflict(Exception):
    """The message says what is in the output's way, and what to do."""


def _mentions(name: str, word: str) -> bool:
    """Whether `word` is in `name`, and is not part of a longer word or number."""
    joins = str.isdigit if word.isdigit() else str.isalnum
    start = name.find(word)
    while start >= 0:
        before, after = name[:start], name[start + len(word) :]
        if not joins(before[-1:]) and not after[:1].isalnum():
            return True
        start = name.find(word, start + 1)
    return False


class Conflicts:
    """The rules for one task's output, applied to each path where something is in its way."""

    def __init__(self, request: Request) -> None:
        self._request = request
        output = request["output"]
        self._output = os.path.join(request["output_dir"], output)
        name = os.path.basename(output)
        self._stem = name[:1] + name[1:].partition(".")[0]
        is_line = request["input"] and not request["input_root"]  # Its output is named only by its index.
        self._source = provenance.source_of(f"{output} {request['input']}" if is_line else output)

    def provenance(self, parts: int) -> Provenance:
        return Provenance(self._request["run"], self._request["task_index"], self._source, parts)

    def is_named_for_task(self, path: str) -> bool:
        """True of `cat.jpg`, `cat.png` and `cat_frames` for the output `cat.jpg`, and not of a shared `masks`."""
        return path == self._output or _mentions(os.path.basename(path), self._stem)

    def adds_to(self, target: str) -> bool:
        """Whether a directory of the output is merged into this one. Otherwise it takes its place."""
        if not self.is_named_for_task(target) or self._may_be_input(target):
            return True
        if not target.startswith(self._output) and not provenance.read(target):
            return True  # `photos` may be the user's own, and not what an earlier run made of `photos.zip`.
        return not os.path.islink(target) and self._is_shared(target)

    def replaces(self, source: str, target: str) -> bool:
        """Whether `source` must be moved over `target`, which it need not if they are the same.

        Raises Conflict if `target` must stay.
        """
        name = quoted(target)
        origin = provenance.read(target)
        old = os.lstat(target)
        if self._may_be_input(target):
            if os.path.samestat(os.lstat(source), old):
                return False
            raise Conflict(f"it would overwrite {name}, which is among the inputs. Choose another output directory")
        if self._is_from_another_task(origin, old):
            if _is_same(source, target):
                return False
            who = f"task {origin.task_index}" if origin else "another task"
            raise Conflict(f'{who} has published {name} too. Give each its own name, such as "$BATCH_OUTPUT.EXT"')
        is_directory = stat.S_ISDIR(old.st_mode)
        is_own = origin is not None and self._is_own(origin)
        if os.path.islink(source) and not is_directory:
            return True
        if os.path.isdir(source) and not os.path.islink(source):
            if not (os.path.isdir(target) or is_own or self.is_named_for_task(target)):
                raise Conflict(f"the file {name} is in the place of a directory. Move it away")
        elif os.path.isdir(target) and target != self._output and not is_directory:
            raise Conflict(f"{name}, a link to a directory, is in the place of a file. Move it away")
        elif is_directory and (not is_own or self.adds_to(target)):
            raise Conflict(f"the directory {name} is in the place of a file. Move it away")
        return True

    def _is_own(self, origin: Provenance) -> bool:
        """Whether this task has published the file, in this job or in an earlier one."""
        if origin.source == self._source:  # An input, or a point of a sweep, may have had another index.
            return True
        return not self._request["input_root"] and origin.task_index == self._request["task_index"]

    def _is_from_another_task(self, origin: Provenance | None, status: os.stat_result) -> bool:
        if origin:
            return origin.run == self._request["run"] and origin.task_index != self._request["task_index"]
        # Links have no provenance, and some file systems keep none. There, whatever is newer than the job counts.
        since = self._request["shared_since"]
        return since is not None and status.st_ctime - self._clock_offset >= since

    def _is_shared(self, directory: str) -> bool:
        """Whether other tasks have published anything in the directory."""
        for path, status in chain([(directory, os.lstat(directory))], files.walk(directory)):
            origin = provenance.read(path)
            # The time of a directory, or of a file with several names, also changes for other reasons.
            is_dated = status and not stat.S_ISDIR(status.st_mode) and status.st_nlink == 1
            if status and (origin or is_dated) and self._is_from_another_task(origin, status):
                return True
            if origin and directory != self._output and not self._is_own(origin):
                return True
        return False

    def _may_be_input(self, target: str) -> bool:
        """A node knows only its own task's input. So any file beside an input may be one, but this task's outputs."""
        request, place = self._request, _place_of(target)
        if any(files.lies_in(place, own) for own in self._own_input):
            return True
        if target == self._output and not request["input_root"]:  # The client has checked the names of indexes.
            return False
        origin = provenance.read(target)
        if origin and origin.source == self._source:
            return False
        for directory in self._input_directories:
            is_set_aside = directory != self._output_dir and files.lies_in(directory, self._output_dir)
            if is_set_aside and files.lies_in(self._output_dir, place):
                continue
            if files.lies_in(directory, place) or files.lies_in(place, directory):
                return True
        return False

    @functools.cached_property
    def _clock_offset(self) -> float:
        """How far the file system's clock is ahead of ours."""
        os.utime(self._request["scratch"])
        return round(os.stat(self._request["scratch"]).st_ctime - time.time(), 1)

    @functools.cached_property
    def _own_input(self) -> list[str]:
        """The input's path, and its target if it is a link. Empty for a line that names no file."""
        given = self._request["input"]
        return [_place_of(given), os.path.realpath(given)] if os.path.lexists(given) else []

    @functools.cached_property
    def _input_directories(self) -> set[str]:
        root = self._request["input_root"]
        directories = set(map(os.path.dirname, self._own_input))
        if root:
            directories.add(os.path.realpath(root))
        return directories

    @functools.cached_property
    def _output_dir(self) -> str:
        return os.path.realpath(self._request["output_dir"])


def _place_of(path: str) -> str:
    """Resolves every link in the path except the last component."""
    directory, name = os.path.split(path)
    return os.path.normpath(os.path.join(os.path.realpath(directory), name))


def _is_same(one: str, other: str) -> bool:
    if os.path.islink(one) or os.path.islink(other):
        return os.path.islink(one) and os.path.islink(other) and os.readlink(one) == os.readlink(other)
    return filecmp.cmp(one, other, shallow=False)
