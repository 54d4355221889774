"""Makes the directories in which the runners and jobs of other OS users write. Only a server that is root needs them.

Nobody but root can enter the home. So what a user's processes must reach by its path lies outside:

    HOME/users -> USERS_DIRECTORY/RANDOM/     root's, and others can only pass through
        runners/NAME/                         the user's: one runner's journal, scripts and containers
        scratch/JOB/                          the user's: the working directory of a job that names none

Logs stay in the home. `logs/JOB` belongs to the job's user, whose runner reaches it through a descriptor of `logs`.

Each of these lies in a directory that only root can write, so no user can put a link in its place. Inside them, root
opens files only with `log_files.open_plain`, and deletes them only with `files.remove_tree`.
"""

import errno
import os
import stat
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from batchctl.errors import WrongState
from batchctl.os_users import OsUser
from batchctl.runner import files

PASSABLE = 0o711


@dataclass(frozen=True, slots=True)
class UserFiles:
    logs: Path
    link: Path  # It leads to the directory outside the home.
    parent: Path  # of that directory

    def path_of(self, kind: str, name: str) -> Path:
        """Makes the directories above it. Raises OSError."""
        make_passable(parent := self.top() / kind)
        return parent / name

    def top(self) -> Path:
        """Makes it, unless it exists. Raises OSError."""
        with suppress(FileNotFoundError):
            if (top := self.link.readlink()).parent == self.parent and top.lstat().st_uid == 0:
                return top
        for directory in reversed((self.parent, *self.parent.parents)):
            make_passable(directory)
        for above in (self.parent.resolve(), *self.parent.resolve().parents):
            _check_is_safe(above)
        self._close_logs()
        top = Path(tempfile.mkdtemp(prefix="", dir=self.parent))
        top.chmod(PASSABLE)
        self.link.unlink(missing_ok=True)
        self.link.symlink_to(top)
        return top

    def _close_logs(self) -> None:
        """So far only the home's mode has protected them, and a copy or a `chmod -R` may have changed their own."""
        for directory in self.logs.glob("*"):
            with suppress(FileNotFoundError):
                if stat.S_ISDIR(mode := directory.lstat().st_mode) and mode & 0o077:
                    directory.chmod(0o700)


def give_to_user(directory: Path, user: OsUser) -> None:
    """Makes the directory the user's, with what root has put there. Raises OSError if it is another user's."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if (owner := directory.lstat().st_uid) == user.uid:
        return
    if owner != 0:
        raise PermissionError(errno.EPERM, f"it belongs to the uid {owner}", str(directory))
    directory.chmod(0o700)
    for path, _ in list(files.walk(str(directory))):
        os.lchown(path, user.uid, user.gid)
    os.lchown(directory, user.uid, user.gid)  # Last, as the user can change what is inside from then on.


def take_logs_back(logs: Path) -> None:
    """For a job that began on the local engine and goes on with Ray, whose driver writes its logs as root."""
    with suppress(OSError):
        if logs.lstat().st_uid != os.geteuid():
            logs.rename(f"{logs}.before-{time.time_ns()}")


def why_not_as_user(error: WrongState | OSError) -> str:
    if isinstance(error, WrongState):
        return error.problem
    return f"cannot prepare {error.filename or 'a runner'} for its OS user: {error.strerror}"


def make_passable(directory: Path) -> None:
    """Leaves one that exists as it is."""
    if not directory.exists():
        directory.mkdir()
        directory.chmod(PASSABLE)


def _check_is_safe(directory: Path) -> None:
    status = directory.stat()
    if status.st_uid != 0 or (status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not status.st_mode & stat.S_ISVTX):
        problem = "users other than root can change it"
    elif not status.st_mode & stat.S_IXOTH:
        problem = "other users cannot pass through it"
    else:
        return
    raise PermissionError(
        errno.EACCES, f"{problem}. Name a place outside it in users_directory, or for Ray in TMPDIR", str(directory)
    )
