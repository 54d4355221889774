"""The layout of a home: the one thing that a server and its local clients must agree on."""

import errno
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

# What the header of an SQLite file says if it is a database of ours.
APPLICATION_ID = int.from_bytes(b"bctl")
# A task has the variable, and a client sends its value as the header, so that the call acts as the job's owner.
JOB_VARIABLE, JOB_HEADER = "BATCHCTL_JOB", "batchctl-job"
# A server that starts on demand puts this before each warning on its stderr, for the client that has started it.
WARNING = "warning: "


@dataclass(frozen=True)
class Home:
    path: Path

    @classmethod
    def locate(cls, path: str | os.PathLike[str] | None = None) -> Self:
        """The home at `path`, else at $BATCHCTL_HOME, else in the user's state directory."""
        chosen = path or os.environ.get("BATCHCTL_HOME") or _usual_place()
        return cls(Path(os.path.abspath(os.path.expanduser(chosen))))

    @property
    def database(self) -> Path:
        return self.path / "batchctl.db"

    @property
    def identity(self) -> Path:
        """A copy of the id in the database, by which a restore knows the home when that is damaged."""
        return self.path / "home-id"

    @property
    def revoked_tokens(self) -> Path:
        """Their hashes. They lie outside the database, so that no restore brings one back."""
        return self.path / "revoked-tokens"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def blobs(self) -> Path:
        return self.path / "blobs"

    @cached_property
    def scratch(self) -> Path:
        """Holds the working directory of each job that names none, under the job's id."""
        return self.path / "scratch"

    @property
    def users(self) -> Path:
        """A link to the directory, outside the home, in which the runners and jobs of other OS users work."""
        return self.path / "users"

    @cached_property
    def jobs_home(self) -> Path:
        """Is `~` for jobs if the home directory of the server's user is this home."""
        return self.path / "jobs-home"

    @property
    def runners(self) -> Path:
        return self.path / "runners"

    @property
    def ray(self) -> Path:
        return self.path / "ray"

    @property
    def last_engine(self) -> Path:
        return self.path / "last-engine"

    @property
    def configuration(self) -> Path:
        return self.path / "config.toml"

    @property
    def last_settings(self) -> Path:
        return self.path / "last-serve.json"

    @property
    def last_web(self) -> Path:
        return self.path / "last-web.json"

    @property
    def web_sessions(self) -> Path:
        return self.path / "web-sessions.json"

    @property
    def server_log(self) -> Path:
        return self.path / "server.log"

    @property
    def server_lock(self) -> Path:
        """Locked by the server for as long as it lives, and holds its process id."""
        return self.path / "server.lock"

    @property
    def service(self) -> Path:
        """Exists once a service manager has run the server, and says how to start it. No client starts one then."""
        return self.path / "service"

    def create(self) -> None:
        """Raises OSError."""
        nearest = next(filter(Path.exists, (self.path, *self.path.parents)))
        # `sudo -E` keeps $HOME, and a home of root's there would lock its user out.
        if nearest != self.path and os.environ.get("SUDO_UID") == str(nearest.stat().st_uid) != str(os.geteuid()):
            problem = "it does not exist yet, and you could not use one that is made under sudo"
            raise PermissionError(errno.EACCES, problem, str(self.path))
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)

    def open(self) -> int:
        """Returns a descriptor of the home, for `socket_path`."""
        return os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)

    def has_server(self) -> bool:
        """Whether another process serves this home, or is just starting or ceasing to."""
        try:
            lock = os.open(self.server_lock, os.O_RDONLY)
        except (FileNotFoundError, NotADirectoryError):
            return False
        try:
            os.lockf(lock, os.F_TEST, 0)
        except (BlockingIOError, PermissionError):
            return True
        finally:
            os.close(lock)
        return False

    def server_pid(self) -> str | None:
        return self.server_lock.read_text().strip() if self.has_server() else None


def socket_path(home_fd: int) -> str:
    """The server's Unix socket, named through a descriptor: such a path ends near 107 bytes."""
    return f"/proc/self/fd/{home_fd}/server.sock"


def announcement_of(address: str) -> str:
    """The abstract Unix socket of a server that runs jobs as their submitters. The kernel says whose it is."""
    return f"\0batchctl/{address}"


def _usual_place() -> str:
    """By the XDG rules, which pass over a relative path. No other system than Linux has a server, or a home."""
    state = os.environ.get("XDG_STATE_HOME", "")
    return os.path.join(state if os.path.isabs(state) else "~/.local/state", "batchctl")
