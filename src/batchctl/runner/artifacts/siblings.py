"""Distinguishes a task's files from those of its siblings, the other tasks of an array that work in the same directory.

Linux does not record who wrote a file. So this goes by when a file last changed, and by whose index or input it is
named after.
"""

import math
import os
import re
import time
from collections import deque
from collections.abc import Container, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from weakref import WeakSet

from batchctl import provenance
from batchctl.runner import files
from batchctl.runner.protocol import Assignment
from batchctl.runner.slots import Work

_MOST_ENDED = 10_000
_CLOCK_SKEW = 2.0  # how far a file server's clock may be from ours
_WORD = re.compile(r"[^\W\d_]+|\d+")
_LONGEST_NAME = 16  # in words


class _Owner(Enum):
    THIS_TASK = auto()
    THIS_TASK_BY_TIME = auto()  # No sibling ran when the file changed.
    THIS_TASK_BY_NAME = auto()  # A sibling ran too, and the file is named after this task.
    SIBLING = auto()
    UNKNOWN = auto()  # A sibling ran too, and the name does not say whose the file is.


@dataclass(eq=False)
class Run:
    """The time during which one attempt could write."""

    job_id: str
    task_index: int
    input: str
    start: float
    end: float = math.inf

    @property
    def input_names(self) -> set[tuple[str, ...]]:
        """How its input may be spelled in the name of a file, as words."""
        name = os.path.basename(self.input.rstrip("/"))
        spellings = (self.input, name, os.path.splitext(name)[0])
        return {words for words in map(_words, spellings) if 0 < len(words) <= _LONGEST_NAME}


class Siblings:
    """The attempts of one runner that belong to arrays with artifacts."""

    def __init__(self) -> None:
        self._running: WeakSet[Run] = WeakSet()  # An attempt that an error has cut short never calls `end`.
        self._ended: deque[Run] = deque(maxlen=_MOST_ENDED)

    def begin(self, assignment: Assignment) -> Run:
        job_id, task_index, _ = assignment["id"].split(".")
        given = assignment["identity"].get("BATCH_INPUT", "")
        self._running.add(run := Run(job_id, int(task_index), given, files.now()))
        return run

    def end(self, run: Run) -> None:
        run.end = time.time()
        self._running.discard(run)
        self._ended.append(run)

    def around(self, run: Run) -> list[Run]:
        """The job's attempts that ran at some time since the task's first attempt here began."""
        of_job = [other for other in (run, *self._running, *self._ended) if other.job_id == run.job_id]
        since = min(other.start for other in of_job if other.task_index == run.task_index) - _CLOCK_SKEW
        return [other for other in of_job if other.end > since]


class Ownership:
    def __init__(self, work: Work, run: Run, runs: list[Run]) -> None:
        self._launch, self._run, self._runs = work.launch, run, runs
        self._task_count = int(work.assignment["identity"]["BATCH_TASK_COUNT"])
        self._by_input_name: dict[tuple[str, ...], set[int]] = {}
        for one in runs:
            for name in one.input_names:
                self._by_input_name.setdefault(name, set()).add(one.task_index)
        # The next task of the slot must start in a later tick of the files' clock than this one's last write.
        while 0 < run.end - files.now() < _CLOCK_SKEW:
            time.sleep(0.001)

    def sort_out(self, paths: Iterable[str]) -> tuple[list[str], list[str]]:
        """Returns the task's own files, and those that may be either its own or a sibling's."""
        owners = {path: owner for path in paths if (owner := self._owner_of(path)) is not _Owner.SIBLING}
        # If task 1 may have written r2.csv, the numbers in such names are not indexes, and r1.csv may be a sibling's.
        misleading = {
            _without_numbers(path)
            for path, owner in owners.items()
            if owner in (_Owner.THIS_TASK_BY_TIME, _Owner.UNKNOWN)
            and not self._named_after(path, [self._run.task_index])
        }
        own, unknown = [], []
        for path, owner in owners.items():
            if owner is _Owner.UNKNOWN or (owner is _Owner.THIS_TASK_BY_NAME and _without_numbers(path) in misleading):
                unknown.append(path)
            else:
                own.append(path)
        return own, unknown

    def _owner_of(self, path: str) -> _Owner:
        whole, index = os.path.join(self._launch["workdir"], path), self._run.task_index
        try:
            changed = os.lstat(whole).st_ctime
        except OSError:  # The copy reports the error.
            return _Owner.THIS_TASK
        origin = provenance.read(whole)
        if origin and origin.run == self._launch["run"]:
            return _Owner.THIS_TASK if origin.task_index == index else _Owner.SIBLING
        running = {one.task_index for one in self._runs if one.start <= changed <= one.end}
        if not running:
            return _Owner.THIS_TASK if self._owns_file_from_other_time(path, changed) else _Owner.SIBLING
        if index not in running:
            return _Owner.SIBLING
        if len(running) == 1:
            return _Owner.THIS_TASK_BY_TIME
        named = self._named_after(path, running)
        if named == {index}:
            return _Owner.THIS_TASK_BY_NAME
        return _Owner.SIBLING if named and index not in named else _Owner.UNKNOWN

    def _owns_file_from_other_time(self, path: str, changed: float) -> bool:
        """Decides on a file that changed while no task that this runner remembers was running."""
        run, named = self._run, self._named_after(path, range(self._task_count))
        if changed < (self._launch["shared_since"] or 0):  # It is everybody's, or one task's from an earlier job.
            return run.task_index in named or not named
        # It is a sibling's that has long ended or has just begun, unless the clocks differ.
        is_near = run.start - _CLOCK_SKEW < changed < run.end + _CLOCK_SKEW
        return is_near and (run.task_index in named or (not named and changed < run.start))

    def _named_after(self, path: str, tasks: Container[int]) -> set[int]:
        """Those of `tasks` whose index or input is in the path. Whole components come first, then the longest match."""
        words, candidates = _words(path), [[_words(component) for component in path.split("/")]]
        for length in range(min(len(words), _LONGEST_NAME), 0, -1):
            candidates.append([words[at : at + length] for at in range(len(words) - length + 1)])
        for names in candidates:
            found = {int(name[0]) for name in names if len(name) == 1 and name[0].isdecimal()}
            found.update(*(self._by_input_name.get(name, ()) for name in names))
            if found := {index for index in found if index in tasks}:
                return found
        return set()


def _words(text: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(text))


def _without_numbers(path: str) -> str:
    return re.sub(r"\d+", "#", path)
