"""Who caused an input: a user, a role, and the OS user that its jobs run as."""

import posixpath
from enum import IntEnum
from typing import NamedTuple, Protocol

from batchctl import buckets
from batchctl.core.model.records import Job
from batchctl.errors import Forbidden, quoted


class Role(IntEnum):
    """Each role may do everything that the lower roles may."""

    READ_ONLY = 1
    READ_WRITE = 2
    ADMIN = 3


class Account(NamedTuple):
    """An OS user, with its home directory."""

    name: str
    directory: str

    def resolve(self, path: str, start: str | None = None) -> str:
        """Makes a caller's path absolute, as if this user had typed it in `start` or else in their home directory."""
        if buckets.is_url(path):
            return path
        if path == "~" or path.startswith("~/"):
            start, path = None, path[2:].lstrip("/")
        start = start or self.directory
        return posixpath.join(start, path) if path else start


class Owned(Protocol):
    """A job or a declared object. Both names identify its owner, since a token may have the name of an OS user."""

    @property
    def user(self) -> str: ...

    @property
    def os_user(self) -> str | None: ...


class Owner(NamedTuple):
    user: str
    os_user: str | None


class Principal(NamedTuple):
    user: str
    role: Role
    account: Account  # The paths that it names start from here.
    has_token: bool = False
    os_user: str | None = None  # Its jobs run as this OS user. None is the server's own.
    is_trusted: bool = True  # It may read what belongs to others.

    def owns(self, owned: Owned) -> bool:
        return owned.user == self.user and owned.os_user == self.os_user

    @property
    def may_read_all(self) -> bool:
        return self.is_trusted or self.role is Role.ADMIN

    @property
    def confined_to(self) -> Owner | None:
        """The owner to whose jobs a search by private fields is restricted. None if it may search everybody's."""
        return None if self.may_read_all else Owner(self.user, self.os_user)

    def may_read(self, owned: Owned) -> bool:
        """Whether it may see more than the public fields, which are the id, name, user, state and resources."""
        return self.may_read_all or self.owns(owned)

    def may_change(self, owned: Owned) -> bool:
        return self.role is Role.ADMIN or self.owns(owned)

    def check_may_read(self, owned: Owned, title: str = "") -> None:
        """Raises Forbidden unless it may. `title` names an object other than a job, as in "schedule nightly"."""
        if not self.may_read(owned):
            raise self._refusal(owned, title, "read")

    def check_may_change(self, owned: Owned, title: str = "") -> None:
        if not self.may_change(owned):
            raise self._refusal(owned, title, "change")

    def _refusal(self, owned: Owned, title: str, verb: str) -> Forbidden:
        title = title or (owned.title if isinstance(owned, Job) else "it")
        owner = quoted(owned.user)
        if owned.user == self.user:
            owner += f" as the OS user {owned.os_user}" if owned.os_user else " as the server's OS user"
        return Forbidden(f"{title} belongs to {owner}. Only they or an administrator may {verb} it.")
