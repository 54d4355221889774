"""The server's own user, the home directories of OS users, and the limit on each caller's open streams."""

import os
import pwd
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

from batchctl.core.model.principal import Account, Principal, Role
from batchctl.errors import Exhausted, quoted


@cache
def own_user() -> Principal:
    """The OS user that runs the server. It is an administrator."""
    name = str(os.geteuid())
    directory = os.path.expanduser("~")
    with suppress(KeyError):  # A container may run as a user who has no name.
        name = pwd.getpwuid(os.geteuid()).pw_name
    return Principal(name, Role.ADMIN, Account(name, directory if os.path.isdir(directory) else "/"))


def account_of(os_user: str | None) -> Account:
    """The OS user with its home directory, where its jobs' relative paths start. None is the server's own user."""
    if os_user is None:
        return own_user().account
    try:
        return Account(os_user, pwd.getpwnam(os_user).pw_dir)
    except KeyError:  # The error comes later, from the code that tries to become this user.
        return Account(os_user, "/")


class StreamLimit:
    """Counts open streams, so that no caller can keep another from opening one.

    Each administrator may hold `most` whatever the others do. All other callers share `most`, and each may take only
    half of what the rest have left.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._open: Counter[Principal] = Counter()
        self._shared = 0

    @contextmanager
    def stream_of(self, caller: Principal) -> Iterator[None]:
        """Counts one stream of the caller for the length of the block. Raises Exhausted."""
        held = self._open[caller]
        is_shared = caller.role is not Role.ADMIN
        allowed = self._most - self._shared if is_shared else self._most
        if held >= allowed:
            if held:
                problem = f"{quoted(caller.user)} has {held:,} streams open, the limit for one caller. Close some."
            else:
                problem = f"{self._most:,} streams are open, the limit. Try again later."
            raise Exhausted(f"{problem} The server's setting max_streams raises the limit.", setting="max_streams")
        self._open[caller] += 1
        self._shared += is_shared
        try:
            yield
        finally:
            self._shared -= is_shared
            self._open[caller] -= 1
            if not self._open[caller]:
                del self._open[caller]
