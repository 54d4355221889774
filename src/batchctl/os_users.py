"""Looks up OS users, turns a process of root's into one of theirs, and calls a function in such a process.

It uses the standard library only, as the runner and Ray's nodes need it too.
"""

import grp
import io
import os
import pickle
import pwd
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, TypeVar

from batchctl import errors
from batchctl.errors import Unavailable, UserError, WrongState, quoted

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_PR_SET_PDEATHSIG = 1  # from linux/prctl.h
# What Python needs to find its modules. The rest of the server's environment may hold secrets.
_PYTHON_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "LD_LIBRARY_PATH")


class OsUser(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    directory: str
    shell: str


def named(name: str) -> OsUser:
    """As the user database has it now. Raises WrongState."""
    try:
        entry = pwd.getpwnam(name)
    except (KeyError, ValueError):
        problem = f"{socket.gethostname()} has no OS user {quoted(name)}. Add that user there, or name another."
        raise WrongState(problem, field="os_user") from None
    groups = tuple(sorted(os.getgrouplist(entry.pw_name, entry.pw_gid)))
    return OsUser(entry.pw_name, entry.pw_uid, entry.pw_gid, groups, entry.pw_dir, entry.pw_shell or "/bin/sh")


def own() -> OsUser:
    """With this, `call_as` makes a new process for our own user too. That user need not be in the user database."""
    return OsUser("the server's user", os.geteuid(), os.getegid(), (), "/", "")


def from_list(fields: list[Any]) -> OsUser:
    """Of a user that has been through JSON."""
    user = OsUser(*fields)
    return user._replace(groups=tuple(user.groups))


def other(name: str | None) -> OsUser | None:
    """The user whom a process must become to act as `name`. None if it is that user already. Raises WrongState."""
    if name is None or (user := named(name)).uid == os.geteuid():
        return None
    if os.geteuid() != 0:
        problem = f"batchctl does not run as root on {socket.gethostname()}, so it cannot run anything as {name} there."
        raise WrongState(f"{problem} Start it as root.", field="os_user")
    return user


def is_listed(name: str, entries: Collection[str]) -> bool:
    """An entry is the name of a user, or @ and that of a group."""
    if name in entries:
        return True
    for group in (entry[1:] for entry in entries if entry.startswith("@")):
        with suppress(KeyError, WrongState):
            if grp.getgrnam(group).gr_gid in named(name).groups:
                return True
    return False


def is_admin(name: str, admins: Collection[str]) -> bool:
    """Whether the OS user is root, or is listed in the server's setting `admins`."""
    with suppress(KeyError):
        if pwd.getpwnam(name).pw_uid == 0:
            return True
    return is_listed(name, admins)


def become(user: OsUser) -> None:
    """Gives up root for good. The user may be unable to read Python's files, so import everything first."""
    os.setgroups(user.groups)
    os.setresgid(user.gid, user.gid, user.gid)
    os.setresuid(user.uid, user.uid, user.uid)


def python_environment() -> dict[str, str]:
    """For a Python process that is going to `become` a user."""
    return {"PATH": os.defpath} | {name: os.environ[name] for name in _PYTHON_VARIABLES if name in os.environ}


async def call_as(
    who: OsUser | str | None,
    function: Callable[_Arguments, _Result],
    /,
    *args: _Arguments.args,
    **kwargs: _Arguments.kwargs,
) -> _Result:
    """Calls a function that blocks, with the rights of that OS user and no others. None is the server's own user.

    For another user it runs in a new process, which ends if the caller is cancelled. So the function must be at the top
    level of a module, import nothing while it runs, and return only built-in types: None, numbers, str, bytes, and
    tuples, lists, sets and dicts of those. A UserError or an OSError that it raises is raised here.
    """
    import asyncio  # Every runner loads this module, and asyncio would be a quarter of its start.

    if (user := who if isinstance(who, OsUser) else other(who)) is None:
        return await asyncio.to_thread(function, *args, **kwargs)
    # Unlike a pipe, a socket cannot be opened again by a path that the user names, such as /proc/self/fd/0.
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            process = _start_process(theirs)
        try:
            reply = await _exchange(asyncio.get_running_loop(), ours, pickle.dumps((user, function, args, kwargs)))
        finally:
            process.kill()
            await asyncio.to_thread(process.wait)
    result: _Result = _result_in(reply, user)
    return result


def _start_process(channel: socket.socket) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-Xutf8", "-c", f"import {__name__}; {__name__}.answer_call()"],
        stdin=channel.fileno(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env=python_environment(),
        start_new_session=True,
    )


async def _exchange(loop: "AbstractEventLoop", channel: socket.socket, request: bytes) -> bytes:
    reply = bytearray()
    channel.setblocking(False)
    with suppress(ConnectionError):
        await loop.sock_sendall(channel, request)
        while data := await loop.sock_recv(channel, 1024 * 1024):
            reply += data
    return bytes(reply)


def answer_call() -> None:
    """The other process of `call_as`. Unpickling the call imports the function's module, while we are still root."""
    import ctypes  # Only this process needs it.

    with socket.socket(fileno=0) as channel, channel.makefile("rb") as requests:
        user, function, args, kwargs = pickle.load(requests)
        if user.uid != os.geteuid():
            become(user)
        # A call that never returns must not outlive a killed server. A change of user clears this, so it comes after.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
        os.umask(0o022)
        try:
            reply = "result", function(*args, **kwargs)
        except UserError as error:
            reply = type(error).__name__, vars(error)
        except OSError as error:
            reply = "OSError", (error.errno, error.strerror or str(error), error.filename and str(error.filename))
        except Exception as error:
            reply = "bug", repr(error)
        channel.sendall(pickle.dumps(reply))


class _PlainUnpickler(pickle.Unpickler):
    """Loads built-in types only, so that a reply can run no code here."""

    def find_class(self, module: str, name: str) -> Any:
        raise TypeError(f"a function that is called as another user cannot return a {module}.{name}")


def _result_in(reply: bytes, user: OsUser) -> Any:
    try:
        kind, value = _PlainUnpickler(io.BytesIO(reply)).load()
    except (EOFError, pickle.UnpicklingError):
        raise Unavailable(f"a process that worked as {user.name} was killed. Try again.") from None
    if kind == "result":
        return value
    if kind == "OSError":
        raise OSError(*value)
    if isinstance(error_type := getattr(errors, kind, None), type) and issubclass(error_type, UserError):
        error = error_type.__new__(error_type)
        vars(error).update(value)
        raise errors.with_field(error, error.field)
    raise RuntimeError(f"a call as {user.name} failed: {value}")
