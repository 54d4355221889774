"""The scratch directory that keeps a task's output out of sight until its attempt has succeeded.

It lies in the output directory, and so on the same file system:

    .batchctl-NAME/new/       what the task writes: its output, and whatever it puts beside that
    .batchctl-NAME/old-N      what the output replaces, until the output is durable
    .batchctl-NAME/request    how to publish an output of several parts
    .batchctl-NAME/moving     the same file, once `new` is synced and the first part may have moved

Short tasks of a job reuse scratch directories, because making and removing one can take longer than such a task.

Scripts cut BATCH_OUTPUT at a dot to change its extension, and the result must stay inside the scratch directory.
`${BATCH_OUTPUT%%.*}` cuts at the first dot, so the path goes through `batchctl-NAME`, a link to the hidden directory.
`${BATCH_OUTPUT%.*}` cuts at the last, so an output `0` is written as `new/0.batchctl/0`, which is cut to `new/0`.
"""

import itertools
import os
import re
import stat
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal, TypedDict

from batchctl.errors import quoted
from batchctl.provenance import SCRATCH_PREFIX, source_of
from batchctl.runner import files
from batchctl.runner.errors import CannotStart
from batchctl.runner.outputs.moves import rename
from batchctl.runner.protocol import JOURNAL, Assignment, Launch

NEW, REQUEST, MOVING = "new", "request", "moving"
INNER_SUFFIX = ".batchctl"
_OWN_NAMES = re.compile(rf"{NEW}|{REQUEST}|{MOVING}|old-\d+")
_LONGEST_NAME = 255

# "keep" sets the output aside for good, and "keep_partial" until a later attempt or job has published that output.
Action = Literal["publish", "keep", "keep_partial", "discard"]


class Request(TypedDict):
    """Says what a publisher is to do with the output of an attempt that has ended."""

    type: Action
    scratch: str
    partial: str  # where an unfinished output is kept
    journal: str  # the runner's journal, in which a server finds `scratch` after a power cut
    output_dir: str
    output: str  # its path below `output_dir`
    input: str  # the path of the task's input, or empty
    input_root: str
    umask: int
    run: str
    attempt_id: str
    task_index: int
    shared_since: float | None
    writers: list[int]  # the processes of a pool's worker, which may still have the output open
    grace: float
    is_reused: bool  # The scratch directory is to be emptied after a success, and not removed.
    is_repeat: bool  # Another publisher died while it had this request.
    is_temporary: bool  # It will be stored elsewhere before its task succeeds, so nothing here needs a sync.


class Staging:
    """The scratch directory of one attempt."""

    def __init__(self, launch: Launch, assignment: Assignment, runner_directory: str, spares: list["Staging"]) -> None:
        """`spares` are the job's emptied scratch directories. It takes over the last of them, if that fits."""
        self._launch = launch
        self._assignment = assignment
        self._runner_directory = runner_directory
        self.job_id = assignment["id"].partition(".")[0]
        self._name = assignment["output"].rpartition("/")[2]
        # An attempt's own output directory goes with the attempt, so a scratch directory that is reused lies beside it.
        is_own, output_dir = launch.get("has_own_output_dir"), launch["output_dir"]
        self._parent = os.path.dirname(output_dir) if is_own else _parent_for(output_dir, assignment["output"])
        self._is_reusable = is_own or self._parent == output_dir
        self._has_inner: bool = _has_inner(self._name)
        partial_parent = output_dir if is_own else self._parent
        self.partial = f"{partial_parent}/{SCRATCH_PREFIX}partial-{source_of(assignment['output'])}"
        name = f"{runner_directory.rpartition('/')[2]}-{assignment['id']}".replace(".", "-")
        self.scratch: str = f"{self._parent}/{SCRATCH_PREFIX}{name}"
        self._top: str = self.scratch  # how BATCH_OUTPUT names it, which may be by the link to it
        self._spare_name = ""
        self.exists = False
        if spares and self._is_reusable and spares[-1]._has_inner == self._has_inner:
            spare = spares.pop()
            self.scratch = spare.scratch
            self._top = spare._top
            self._spare_name = spare._name
            self.exists = True

    def prepare(self) -> str:
        """Makes the directory, and returns the value of BATCH_OUTPUT. A second call changes nothing."""
        try:
            if not self.exists:
                self._create()
            elif self._spare_name and self._has_inner:
                os.rename(files_directory(self.scratch, self._spare_name), files_directory(self.scratch, self._name))
        except OSError as error:  # Also a full disk: it is the user's, so waiting would not help.
            problem = f"cannot write in the output directory {quoted(self._parent)}"
            raise CannotStart(f"{problem}: {error.strerror}") from error
        self._spare_name = ""
        return f"{files_directory(self._top, self._name)}/{self._name}"

    def _create(self) -> None:
        launch = self._launch
        files.make_directory(files_directory(self.scratch, self._name), launch["umask"])
        self.exists = True
        # The link shows in listings, so it is made only where a script is likely to cut at the first dot. It cannot
        # help if the user's own path has a dot. Some file systems have no links.
        may_cut = launch["input_root"] or any("%%." in step["script"] for step in launch["steps"])
        if may_cut and "." not in self._parent:
            with suppress(OSError):
                os.symlink(os.path.basename(self.scratch), link := _link_to(self.scratch))
                self._top = link

    def request(self, action: Action, writers: Iterable[int] = (), is_reused: bool = False) -> Request:
        launch, assignment = self._launch, self._assignment
        given = assignment["identity"].get("BATCH_INPUT", "")
        root = launch["input_root"]
        return Request(
            type=action,
            scratch=self.scratch,
            partial=self.partial,
            journal=f"{self._runner_directory}/{JOURNAL}",
            output_dir=launch["output_dir"],
            output=assignment["output"],
            input=os.path.join(launch["workdir"], given) if given else "",
            input_root=os.path.join(launch["workdir"], root) if root else "",
            umask=launch["umask"],
            run=launch["run"],
            attempt_id=assignment["id"],
            task_index=int(assignment["id"].split(".")[1]),
            shared_since=launch["shared_since"],
            writers=list(writers),
            grace=launch["grace"],
            is_reused=is_reused and self._is_reusable,
            is_repeat=False,
            is_temporary=bool(launch.get("has_own_output_dir")),
        )


def files_directory(scratch: str, output: str) -> str:
    """The directory of BATCH_OUTPUT."""
    name = output.rpartition("/")[2]
    return f"{scratch}/{NEW}/{name}{INNER_SUFFIX}" if _has_inner(name) else f"{scratch}/{NEW}"


def writable_directory(batch_output: str) -> str:
    """The directory that holds all that a task may publish."""
    directory = os.path.dirname(batch_output)
    return os.path.dirname(directory) if directory.endswith(INNER_SUFFIX) else directory


def kept_path(scratch: str) -> str:
    """Where an output stays that could not be published."""
    return f"{scratch}-kept"


def discard(scratch: str) -> None:
    with suppress(OSError):
        os.unlink(_link_to(scratch))
    files.remove_tree(scratch)


def keep_partial(scratch: str, place: str) -> str:
    """As `keep`, for an unfinished output. It replaces that of an earlier attempt, so retries do not fill the disk."""
    if not has_data(scratch):
        discard(scratch)
        return ""
    files.remove_tree(place)
    return keep(scratch, place)


def keep(scratch: str, place: str) -> str:
    """Moves what the task wrote to `place`, and returns a message that says where it is."""
    directory = f"{scratch}/{NEW}"
    try:
        if misplaced(scratch):
            rename(scratch, place)
            discard(scratch)
            return kept_in(place)
        if len(names := os.listdir(directory)) == 1 and names[0].endswith(INNER_SUFFIX):
            names = os.listdir(directory := f"{directory}/{names[0]}")
        if names:
            rename(directory, place)
    except FileNotFoundError:
        names = []
    except OSError:
        return kept_in(directory)
    discard(scratch)
    return kept_in(place) if names else ""


def misplaced(scratch: str) -> list[str]:
    """The names that a task has written through `..`, above the directory that is published."""
    return list(itertools.filterfalse(_OWN_NAMES.fullmatch, os.listdir(scratch)))


def kept_in(directory: str) -> str:
    return f"What it wrote is kept in {directory!r}"


def has_data(scratch: str) -> bool:
    """Whether the task has written anything. Empty files and directories do not count, and unreadable ones do."""
    if not os.path.isdir(scratch):
        return False
    return any(not status or (status.st_size and not stat.S_ISDIR(status.st_mode)) for _, status in files.walk(scratch))


def empty(scratch: str, files_directory: str) -> bool:
    """Empties a scratch directory for its next task. Returns whether it is now as a new one would be."""
    own = {scratch, f"{scratch}/{NEW}", files_directory}
    try:
        for entry in [entry for path in own for entry in os.scandir(path) if entry.path not in own]:
            if entry.is_dir(follow_symlinks=False):
                files.remove_tree(entry.path)
            else:
                os.unlink(entry.path)
            if os.path.lexists(entry.path):
                return False
    except OSError:
        return False
    return True


def _link_to(scratch: str) -> str:
    parent, name = os.path.split(scratch)
    return os.path.join(parent, name.removeprefix("."))


def _has_inner(name: str) -> bool:
    """Whether the output is written in a directory of its own, whose name supplies a dot to cut at."""
    return "." not in name and len(os.fsencode(name + INNER_SUFFIX)) <= _LONGEST_NAME


def _parent_for(output_dir: str, output: str) -> str:
    """The output directory, unless the output's place is on another file system."""
    subdirectory = output
    while subdirectory := subdirectory.rpartition("/")[0]:
        with suppress(OSError):
            nearest = os.path.join(output_dir, subdirectory)
            return output_dir if os.stat(f"{nearest}/").st_dev == os.stat(output_dir).st_dev else nearest
    return output_dir
