"""The steps that publish one output: sync it, plan its moves, make them all or none, and sync the directories.

They are a generator that yields what must be synced before it goes on, so that a publisher can sync for many at once.
"""

import errno
import fcntl
import itertools
import json
import os
import re
import shutil
import stat
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from batchctl import provenance, units
from batchctl.errors import quoted
from batchctl.runner import files, json_lines, linux, proc
from batchctl.runner.outputs import staging
from batchctl.runner.outputs.conflicts import Conflict, Conflicts
from batchctl.runner.outputs.permits import Permits, Refused
from batchctl.runner.outputs.staging import MOVING, NEW, REQUEST, Request

# Yields paths to sync, or none while it only waits. Returns a message for the user, which is empty if all went well.
Steps = Generator[list[str], None, str]
SPARE = "spare"  # is returned instead of the empty message if another task can use the scratch directory

_OWN_NAMES = re.compile(rf"{NEW}|{REQUEST}|{MOVING}|old-\d+")  # in a scratch directory
_MOST_PLANS = 5  # A plan is made again if another node has changed a directory since.


class _Move(NamedTuple):
    source: str
    target: str
    replaced: os.stat_result | None = None
    backup: str = ""  # where the replaced file stays until the new one is durable


def steps_of(request: Request, permits: Permits | None = None) -> Steps:
    scratch = request["scratch"]
    if request["type"] == "publish":
        if request["is_temporary"]:
            return (yield from _without_syncs(Publication(request).run()))
        with permits.expecting(request["attempt_id"]) if permits else nullcontext():
            return (yield from Publication(request, permits).run())
    if request["type"] == "keep" or _has_taken_its_input(request):
        return _keep(scratch, staging.kept_path(scratch))
    if request["type"] == "keep_partial":
        return _keep_partial(scratch, request["partial"])
    staging.discard(scratch)
    return ""


def _without_syncs(steps: Steps) -> Steps:
    try:
        while True:
            if not next(steps):
                yield []
    except StopIteration as end:
        return str(end.value)


def steps_after_crash(scratch: str, partial: str) -> Steps:
    """For the scratch directory of a dead runner. An output of which a part may be in place is moved in full."""
    with suppress(FileNotFoundError, ValueError):
        request = json.loads(Path(scratch, MOVING).read_bytes())
        return (yield from Publication(request | {"is_repeat": True, "is_reused": False, "writers": []}).run())
    if os.path.exists(kept := staging.kept_path(scratch)):
        return _kept_in(kept)
    if not partial and has_data(scratch):  # An older runner's tasks wrote right into it.
        return _kept_in(scratch)
    return _keep_partial(scratch, partial)


def _keep_partial(scratch: str, place: str) -> str:
    """The new partial output replaces that of an earlier attempt, so that retries do not fill the disk."""
    if not has_data(scratch):
        staging.discard(scratch)
        return ""
    files.remove_tree(place)
    return _keep(scratch, place)


def _keep(scratch: str, place: str) -> str:
    """Moves what the task wrote to `place`, and returns a message that says where it is."""
    directory = f"{scratch}/{NEW}"
    try:
        if _misplaced(scratch):
            _rename(scratch, place)
            staging.discard(scratch)
            return _kept_in(place)
        if len(names := os.listdir(directory)) == 1 and names[0].endswith(staging.INNER_SUFFIX):
            names = os.listdir(directory := f"{directory}/{names[0]}")
        if names:
            _rename(directory, place)
    except FileNotFoundError:
        names = []
    except OSError:
        return _kept_in(directory)
    staging.discard(scratch)
    return _kept_in(place) if names else ""


def _misplaced(scratch: str) -> list[str]:
    """The names that a task has written through `..`, above the directory that is published."""
    return list(itertools.filterfalse(_OWN_NAMES.fullmatch, os.listdir(scratch)))


class Publication:
    def __init__(self, request: Request, permits: Permits | None = None) -> None:
        self._request = request
        self._permits = permits
        self._scratch = request["scratch"]
        self._new = f"{self._scratch}/{NEW}"
        self._files = staging.files_directory(self._scratch, request["output"])
        self._output = os.path.join(request["output_dir"], request["output"])
        self._destination = os.path.dirname(self._output)
        self._conflicts = Conflicts(request)
        self._copies: list[str] = []  # further scratch directories, on other file systems
        self._done: list[_Move] = []
        self._numbers = itertools.count(time.time_ns())

    def run(self) -> Steps:
        request, kept = self._request, staging.kept_path(self._scratch)
        if request["is_repeat"] and os.path.exists(kept):
            return f"cannot publish its output. {_kept_in(kept)}"
        if request["is_repeat"] and not os.path.exists(self._scratch):
            return ""
        try:
            yield from self._wait_for_writers()
            tree = self._gather()
            if tree:
                yield from self._publish(tree)
        except Exception as error:  # Whatever went wrong, the output must be kept.
            failure = f"cannot publish its output: {_cause_of(error)}"
            if not self._undo():
                return f"{failure}. A part is in place. {_kept_in(self._scratch)}"
            for copy in self._copies:
                files.remove_tree(copy)
            is_lost = isinstance(error, Refused)
            where = _keep_partial(self._scratch, request["partial"]) if is_lost else _keep(self._scratch, kept)
            return ". ".join(filter(None, (failure, where)))
        for copy in self._copies:
            files.remove_tree(copy)
        if tree and os.access(request["partial"], os.F_OK):
            files.remove_tree(request["partial"])
        is_empty = len(tree) == len(self._done) <= 1 and not (self._copies or request["is_repeat"])
        if request["is_reused"] and (is_empty or self._empty_scratch()):
            return SPARE
        staging.discard(self._scratch)
        return ""

    def _empty_scratch(self) -> bool:
        """Returns whether it is now as a new one would be."""
        own = {self._scratch, self._new, self._files}
        try:
            for entry in [entry for path in own for entry in os.scandir(path) if entry.path not in own]:
                if entry.is_dir(follow_symlinks=False):
                    files.remove_tree(entry.path)
                    if os.path.lexists(entry.path):
                        return False
                else:
                    os.unlink(entry.path)
        except OSError:
            return False
        return True

    def _publish(self, tree: list[tuple[str, os.stat_result | None]]) -> Iterator[list[str]]:
        to_sync = self._prepare(tree)
        # One rename is atomic. For more, the request is saved, so that a server can finish them after a crash.
        saved = Path(self._scratch, REQUEST) if len(tree) > 1 else None
        if saved:
            saved.write_bytes(json_lines.encode(self._request))
            to_sync += [str(saved), self._scratch, *filter(os.path.exists, [self._request["journal"]])]
        yield to_sync
        if not os.path.isdir(self._destination):
            files.make_directory(self._destination, self._request["umask"])
        for plans_left in reversed(range(_MOST_PLANS)):
            moves = yield from self._plan()
            if self._permits:
                self._permits.check(self._request["attempt_id"])
            if saved:
                saved = saved.replace(f"{self._scratch}/{MOVING}")
            try:
                for move in moves:
                    self._move(move)
                break
            except FileExistsError:
                if not plans_left or not self._undo():
                    raise
        yield [*{os.path.dirname(move.target) for move in self._done}, *self._directories_above()]

    def _wait_for_writers(self) -> Iterator[list[str]]:
        """A pool's worker lives on, and may have answered before its output was closed."""
        request, began = self._request, time.monotonic()
        scratch = os.path.realpath(self._scratch) if request["writers"] else ""
        while scratch and any(proc.writes_in(process.pid, scratch) for process in proc.trees(request["writers"])):
            if time.monotonic() - began > request["grace"]:
                late = f"its worker still had it open {units.duration(request['grace'])} after answering"
                raise Conflict(f"{late}. Close the output before the task ends")
            yield []

    def _gather(self) -> list[tuple[str, os.stat_result | None]]:
        """Returns all that the task wrote, after moving it into one directory."""
        misplaced = _misplaced(self._scratch)
        for path in dict.fromkeys((self._new, self._files)):
            if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
                files.make_directory(path, self._request["umask"])  # A script may prune empty directories.
                os.chmod(path, stat.S_IMODE(os.stat(path).st_mode) | stat.S_IRWXU)
        if self._new != self._files:  # `${BATCH_OUTPUT%.*}` names files beside it.
            inner, output = os.path.basename(self._files), os.path.basename(self._output)
            beside = set(os.listdir(self._new)) - {inner}
            misplaced += [name for name in beside if not name.startswith(output)]
            for name in () if misplaced else beside:
                _rename(f"{self._new}/{name}", f"{self._files}/{name}")
        if misplaced:
            problem = f"it wrote {quoted(min(misplaced))} above the directory of $BATCH_OUTPUT, which is temporary"
            raise Conflict(f"{problem}. Write it beside the output, or name its place without $BATCH_OUTPUT")
        return list(files.walk(self._files))

    def _prepare(self, tree: list[tuple[str, os.stat_result | None]]) -> list[str]:
        """Points links at final places and records the provenance. Returns what to sync."""
        to_sync, own = [], []
        for path, status in tree:
            if status and stat.S_ISLNK(status.st_mode):
                self._repoint(path)
            elif not status or stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode):
                to_sync.append(path)
                # A hard link may be an input, which must not be marked.
                if status and (stat.S_ISDIR(status.st_mode) or status.st_nlink == 1):
                    own.append(path)
        parts = self._parts_among([path for path, _ in tree])
        if not parts.issubset(own):  # The client could not count unmarked parts, so it goes by their names.
            parts = set()
        of_a_part, of_the_rest = self._conflicts.provenance(len(parts)), self._conflicts.provenance(0)
        for path in own:
            with suppress(OSError):  # `Conflicts` goes by the time of a file that has none.
                try:
                    provenance.write(path, of_a_part if path in parts else of_the_rest)
                except PermissionError:
                    with files.writable(path):
                        provenance.write(path, of_a_part if path in parts else of_the_rest)
        return to_sync

    def _parts_among(self, paths: list[str]) -> set[str]:
        """What `skip_existing` looks for: all that is named for the task, or else all its files."""
        parts, within = set(), set()
        for path in paths:
            if os.path.dirname(path) in within:
                within.add(path)
            elif self._conflicts.is_named_for_task(path):
                parts.add(path)
                within.add(path)
        return parts or set(paths) - set(map(os.path.dirname, paths))

    def _repoint(self, link: str) -> None:
        """A link must lead to the same thing after the move. One that leads nowhere was meant for its final place."""
        text, new = os.readlink(link), os.path.realpath(self._new)
        directory, name = os.path.split(os.path.join(os.path.dirname(link), text).rstrip("/") or "/")
        target = os.path.normpath(os.path.join(os.path.realpath(directory), name))
        real_files, destination = os.path.realpath(self._files), os.path.realpath(self._destination)
        if os.path.isabs(text):
            if not files.lies_in(new, target):
                return
            text = self._destination + target.removeprefix(real_files if files.lies_in(real_files, target) else new)
        else:
            is_within = files.lies_in(self._files, os.path.normpath(os.path.join(os.path.dirname(link), text)))
            if is_within or files.lies_in(new, target) or not os.path.lexists(target):
                return
            text = os.path.relpath(target, os.path.dirname(destination + link.removeprefix(self._files)))
        with files.writable(os.path.dirname(link)):
            os.unlink(link)
            os.symlink(text, link)

    def _plan(self) -> Generator[list[str], None, list[_Move]]:
        """Raises Conflict before anything has moved."""
        moves, waiting = [], [(self._files, self._destination, self._scratch)]
        while waiting:
            sources, targets, scratch = waiting.pop()
            if not os.access(sources, os.W_OK):
                os.chmod(sources, stat.S_IRWXU)
            if not _is_on_same_mount(scratch, targets):
                scratch = os.path.join(targets, f"{os.path.basename(self._scratch)}-copy")
                self._copies.append(scratch)
                files.remove_tree(scratch)
                files.copy_tree(sources, f"{scratch}/{NEW}")
                sources = f"{scratch}/{NEW}"
                yield [path for path, _ in files.walk(sources) if not os.path.islink(path)]
            for entry in list(os.scandir(sources)):
                target = os.path.join(targets, entry.name)
                try:
                    old = os.lstat(target)
                except FileNotFoundError:
                    moves.append(_Move(entry.path, target))
                    continue
                if entry.is_dir(follow_symlinks=False) and os.path.isdir(target) and self._conflicts.adds_to(target):
                    waiting.append((entry.path, target, scratch))
                elif self._conflicts.replaces(entry.path, target):
                    moves.append(_Move(entry.path, target, old, f"{scratch}/old-{next(self._numbers)}"))
        # The output's own name comes last, so that whoever sees it finds the rest there too.
        return sorted(moves, key=lambda move: move.target == self._output)

    def _move(self, move: _Move) -> None:
        """Raises FileExistsError if the target is no longer what the plan found."""
        source, target, replaced, backup = move
        if not replaced:
            _rename(source, target)
            self._done.append(move)
            return
        with _locked(os.path.dirname(target)):
            if not (os.path.lexists(target) and os.path.samestat(os.lstat(target), replaced)):
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target)
            if not stat.S_ISDIR(os.lstat(source).st_mode) and _try_to_link(target, backup):
                os.replace(source, target)  # A reader finds the old file or the new, and never neither.
                self._done += [_Move(target, backup), _Move(source, target)]
            else:
                for step in (_Move(target, backup), _Move(source, target)):
                    self._move(step)

    def _undo(self) -> bool:
        """Returns whether all is as it was."""
        with suppress(OSError):
            while self._done:
                _rename(self._done[-1].target, self._done[-1].source)
                self._done.pop()
        return not self._done

    def _directories_above(self) -> Iterator[str]:
        """Those above the destination, up to the parent of the output directory. Any of them may have a new entry."""
        directory = self._destination
        for _ in range(self._request["output"].count("/") + 1):
            if os.access(directory := os.path.dirname(directory), os.R_OK):
                yield directory


def _rename(source: str, target: str) -> None:
    """Never replaces anything."""
    try:
        _rename_to_new_name(source, target)
    except PermissionError:
        if not stat.S_ISDIR(os.lstat(source).st_mode) or os.access(source, os.W_OK):
            raise
        with files.writable(source):  # A directory that moves has its `..` rewritten.
            _rename_to_new_name(source, target)


def _rename_to_new_name(source: str, target: str) -> None:
    try:
        linux.rename_noreplace(source, target)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS):
            raise OSError(error.errno, error.strerror, target) from None
        if _try_to_link(source, target):
            os.unlink(source)
        elif os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target) from None
        else:
            os.rename(source, target)


def _try_to_link(path: str, second_name: str) -> bool:
    """A directory can have no second name, and on some file systems nothing can."""
    with suppress(OSError):
        os.link(path, second_name, follow_symlinks=False)
        return True
    return False


@contextmanager
def _locked(directory: str) -> Iterator[None]:
    """Keeps other publishers out, as far as the file system has locks."""
    fd = os.open(directory, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)


def _is_on_same_mount(scratch: str, directory: str) -> bool:
    """Two mounts of one disk have one device number. But rename(2) compares mounts before it looks for the file."""
    if os.path.dirname(scratch) == directory:
        return True
    try:
        os.rename(f"{scratch}/absent", f"{directory}/{os.path.basename(scratch)}-absent")
    except OSError as error:
        if error.errno == errno.EXDEV:
            return False
    return os.stat(scratch).st_dev == os.stat(directory).st_dev


def _has_taken_its_input(request: Request) -> bool:
    """After `mv "$BATCH_INPUT" "$BATCH_OUTPUT"`, the output of a task that fails is all that is left of the input."""
    given = request["input"]
    if not request["input_root"] or os.path.lexists(given) or not os.path.isdir(os.path.dirname(given)):
        return False
    return has_data(request["scratch"])


def has_data(scratch: str) -> bool:
    """Empty files and directories do not count. What cannot be read does."""
    if not os.path.isdir(scratch):
        return False
    return any(not status or (status.st_size and not stat.S_ISDIR(status.st_mode)) for _, status in files.walk(scratch))


def _kept_in(directory: str) -> str:
    return f"What it wrote is kept in {directory!r}"


def _cause_of(error: Exception) -> str:
    if isinstance(error, Conflict | Refused):
        return str(error)
    if isinstance(error, shutil.Error):  # It lists the source, the target and the error of each file.
        _, target, cause = error.args[0][0]
        return f"cannot copy {quoted(os.path.basename(target))} to another file system: {cause.partition(':')[0]}"
    if isinstance(error, OSError) and error.strerror:
        return f"{quoted(str(error.filename))}: {error.strerror}" if error.filename else error.strerror
    return ascii(error)[:300]
