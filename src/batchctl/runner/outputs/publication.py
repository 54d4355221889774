"""The steps that publish one output: sync it, plan its moves, make them all or none, and sync the directories.

They are a generator that yields what must be synced before it goes on, so that a publisher can sync for many at once.
"""

import itertools
import json
import os
import shutil
import stat
import time
from collections.abc import Generator, Iterator
from contextlib import nullcontext, suppress
from pathlib import Path

from batchctl import provenance, units
from batchctl.errors import quoted
from batchctl.runner import files
from batchctl.runner.ipc import json_lines
from batchctl.runner.outputs import staging, syncs
from batchctl.runner.outputs.conflicts import Conflict, Conflicts
from batchctl.runner.outputs.fencing import Fence, Refused
from batchctl.runner.outputs.moves import Move, Moves, is_on_same_mount, rename
from batchctl.runner.outputs.staging import MOVING, NEW, REQUEST, Request
from batchctl.runner.processes import proc

# Yields paths to sync, or none while it only waits. Returns a message for the user, which is empty if all went well.
Steps = Generator[list[str], None, str]
SPARE = "spare"  # is returned instead of the empty message if another task can use the scratch directory

_Tree = list[tuple[str, os.stat_result | None]]  # as `files.walk` gives it
_MOST_PLANS = 5  # A plan is made again if another node has changed a directory since.


def steps_of(request: Request, fence: Fence | None = None) -> Steps:
    """The steps that publish, keep or delete an output, as the request says."""
    scratch = request["scratch"]
    if request["type"] == "publish":
        with fence.expecting(request["attempt_id"]) if fence else nullcontext():
            return (yield from Publication(request, fence).run())
    if request["type"] == "keep" or _has_taken_its_input(request):
        return staging.keep(scratch, staging.kept_path(scratch))
    if request["type"] == "keep_partial":
        return staging.keep_partial(scratch, request["partial"])
    staging.discard(scratch)
    return ""


def steps_after_crash(scratch: str, partial: str) -> Steps:
    """For the scratch directory of a dead runner. An output of which a part may be in place is moved in full."""
    with suppress(FileNotFoundError, ValueError):
        request = json.loads(Path(scratch, MOVING).read_bytes())
        return (yield from Publication(request | {"is_repeat": True, "is_reused": False, "writers": []}).run())
    if os.path.exists(kept := staging.kept_path(scratch)):
        return staging.kept_in(kept)
    if not partial and staging.has_data(scratch):  # An older runner's tasks wrote right into it.
        return staging.kept_in(scratch)
    return staging.keep_partial(scratch, partial)


class Publication:
    def __init__(self, request: Request, fence: Fence | None = None) -> None:
        self._request = request
        self._fence = fence
        self._scratch = request["scratch"]
        self._new = f"{self._scratch}/{NEW}"
        self._files = staging.files_directory(self._scratch, request["output"])  # the directory of BATCH_OUTPUT
        self._output = os.path.join(request["output_dir"], request["output"])
        self._destination = os.path.dirname(self._output)
        self._conflicts = Conflicts(request)
        self._copies: list[str] = []  # further scratch directories, on other file systems
        self._moves = Moves()
        self._numbers = itertools.count(time.time_ns())

    def run(self) -> Steps:
        request = self._request
        kept = staging.kept_path(self._scratch)
        if request["is_repeat"] and os.path.exists(kept):
            return f"cannot publish its output. {staging.kept_in(kept)}"
        if request["is_repeat"] and not os.path.exists(self._scratch):
            return ""
        try:
            yield from self._wait_for_writers()
            if tree := self._gather():
                yield from self._publish(tree)
            elif request["is_repeat"]:  # The publisher that died may have moved it, and not synced that.
                yield list(filter(os.path.isdir, [self._destination, *self._directories_above()]))
        except Exception as error:  # Whatever went wrong, the output must be kept.
            return f"cannot publish its output: {_cause_of(error)}. {self._give_up(error)}".removesuffix(". ")
        self._remove_copies()
        if tree and os.access(request["partial"], os.F_OK):
            files.remove_tree(request["partial"])
        is_empty = len(tree) == len(self._moves.done) <= 1 and not (self._copies or request["is_repeat"])
        if request["is_reused"] and (is_empty or staging.empty(self._scratch, self._files)):
            return SPARE
        staging.discard(self._scratch)
        return ""

    def _give_up(self, error: Exception) -> str:
        """Takes back the parts that have moved. Returns where the output is kept."""
        if not self._moves.undo():
            return f"A part is in place. {staging.kept_in(self._scratch)}"
        self._remove_copies()
        if isinstance(error, Refused):
            return staging.keep_partial(self._scratch, self._request["partial"])
        return staging.keep(self._scratch, staging.kept_path(self._scratch))

    def _remove_copies(self) -> None:
        for copy in self._copies:
            files.remove_tree(copy)

    def _publish(self, tree: _Tree) -> Iterator[list[str]]:
        to_sync = self._prepare(tree)
        is_durable = not self._request["is_temporary"]
        # One rename is atomic. For more, the request is saved, so that a server can finish them after a crash.
        saved = Path(self._scratch, REQUEST) if len(tree) > 1 else None
        if saved:
            saved.write_bytes(json_lines.encode(self._request))
            to_sync += [str(saved), self._scratch, *filter(os.path.exists, [self._request["journal"]])]
        if is_durable:
            syncs.sync_ancestors(self._request["output_dir"], self._request["run"])
            yield to_sync
        path, status = tree[0]
        if saved or not (status and self._move_to_free_name(path)):
            yield from self._move_by_plan(saved)
        if is_durable:
            yield [*{os.path.dirname(move.target) for move in self._moves.done}, *self._directories_above()]

    def _move_to_free_name(self, path: str) -> bool:
        """The usual case needs no plan: there is one file, and nothing is in its place."""
        self._check_fence()
        with suppress(OSError):
            self._moves.make(Move(path, os.path.join(self._destination, path.rpartition("/")[2])))
        return bool(self._moves.done)

    def _move_by_plan(self, saved: Path | None) -> Iterator[list[str]]:
        files.make_directory(self._destination, self._request["umask"])
        for plans_left in reversed(range(_MOST_PLANS)):
            moves = yield from self._plan()
            self._check_fence()
            if saved:
                saved = saved.replace(f"{self._scratch}/{MOVING}")
            try:
                for move in moves:
                    self._moves.make(move)
                return
            except FileExistsError:
                if not plans_left or not self._moves.undo():
                    raise

    def _check_fence(self) -> None:
        if self._fence:
            self._fence.check(self._request["attempt_id"])

    def _wait_for_writers(self) -> Iterator[list[str]]:
        """A pool's worker lives on, and may have answered before its output was closed."""
        request = self._request
        if not request["writers"]:
            return
        began, scratch = time.monotonic(), os.path.realpath(self._scratch)
        while any(proc.writes_in(process.pid, scratch) for process in proc.trees(request["writers"])):
            if time.monotonic() - began > request["grace"]:
                late = f"its worker still had it open {units.duration(request['grace'])} after answering"
                raise Conflict(f"{late}. Close the output before the task ends")
            yield []

    def _gather(self) -> _Tree:
        """Returns all that the task wrote, after moving it into one directory."""
        misplaced = staging.misplaced(self._scratch)
        for path in dict.fromkeys((self._new, self._files)):
            if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
                files.make_directory(path, self._request["umask"])  # A script may prune empty directories.
                os.chmod(path, stat.S_IMODE(os.stat(path).st_mode) | stat.S_IRWXU)
        if self._new != self._files:  # `${BATCH_OUTPUT%.*}` names files beside it.
            inner, output = os.path.basename(self._files), os.path.basename(self._output)
            beside = set(os.listdir(self._new)) - {inner}
            misplaced += [name for name in beside if not name.startswith(output)]
            if not misplaced:
                for name in beside:
                    rename(f"{self._new}/{name}", f"{self._files}/{name}")
        if misplaced:
            problem = f"it wrote {quoted(min(misplaced))} above the directory of $BATCH_OUTPUT, which is temporary"
            raise Conflict(f"{problem}. Write it beside the output, or name its place without $BATCH_OUTPUT")
        return list(files.walk(self._files))

    def _prepare(self, tree: _Tree) -> list[str]:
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
        parts = {tree[0][0]} if len(tree) == 1 else self._parts_among([path for path, _ in tree])
        if not parts.issubset(own):  # The client could not count unmarked parts, so it goes by their names.
            parts = set()
        for path in own:
            origin = self._conflicts.provenance(len(parts) if path in parts else 0)
            with suppress(OSError):  # `Conflicts` goes by the time of a file that has none.
                try:
                    provenance.write(path, origin)
                except PermissionError:
                    with files.writable(path):
                        provenance.write(path, origin)
        return to_sync

    def _parts_among(self, paths: list[str]) -> set[str]:
        """The paths whose presence `skip_existing` checks: those named for the task, or else all its files."""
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

    def _plan(self) -> Generator[list[str], None, list[Move]]:
        """Returns the moves that put the output in place. Raises Conflict, before anything has moved."""
        moves, waiting = [], [(self._files, self._destination, self._scratch)]
        while waiting:
            sources, targets, scratch = waiting.pop()
            if not os.access(sources, os.W_OK):
                os.chmod(sources, stat.S_IRWXU)
            if not is_on_same_mount(scratch, targets):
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
                    moves.append(Move(entry.path, target))
                    continue
                if entry.is_dir(follow_symlinks=False) and os.path.isdir(target) and self._conflicts.adds_to(target):
                    waiting.append((entry.path, target, scratch))
                elif self._conflicts.replaces(entry.path, target):
                    moves.append(Move(entry.path, target, old, f"{scratch}/old-{next(self._numbers)}"))
        # The output's own name comes last, so that whoever sees it finds the rest there too.
        return sorted(moves, key=lambda move: move.target == self._output)

    def _directories_above(self) -> Iterator[str]:
        """The directories above the destination, up to the output directory. Any of them may have a new entry."""
        directory = self._destination
        for _ in range(self._request["output"].count("/")):
            if os.access(directory := os.path.dirname(directory), os.R_OK):
                yield directory


def _has_taken_its_input(request: Request) -> bool:
    """After `mv "$BATCH_INPUT" "$BATCH_OUTPUT"`, the output of a task that fails is all that is left of the input."""
    given = request["input"]
    if not request["input_root"] or os.path.lexists(given) or not os.path.isdir(os.path.dirname(given)):
        return False
    return staging.has_data(request["scratch"])


def _cause_of(error: Exception) -> str:
    if isinstance(error, Conflict | Refused):
        return str(error)
    if isinstance(error, shutil.Error):  # It lists the source, the target and the error of each file.
        _, target, cause = error.args[0][0]
        return f"cannot copy {quoted(os.path.basename(target))} to another file system: {cause.partition(':')[0]}"
    if isinstance(error, OSError) and error.strerror:
        return f"{quoted(str(error.filename))}: {error.strerror}" if error.filename else error.strerror
    return ascii(error)[:300]
