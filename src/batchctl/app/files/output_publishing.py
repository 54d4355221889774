"""Unpacks an output that a runner has sent, and publishes it in a directory of the server's machine.

A packed output is the length of its tree, the tree, and then the contents of its files. Whatever touches the directory
runs as the job's OS user.
"""

import io
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO

from batchctl import os_users, trees
from batchctl.core.model.records import Job
from batchctl.errors import WrongState
from batchctl.runner.ipc.gateway import TREE_LENGTH
from batchctl.runner.outputs import staging
from batchctl.runner.protocol import Assignment, Launch

_LARGEST_TREE = 256 * 1024 * 1024
_OWN_UMASK = 0o077  # The server's. Its threads share it, so nothing here may change it.

Packed = str | bytes  # the path of a spool file, or the bytes of an output that came in one piece


async def publish(
    job: Job, launch: Launch, assignment: Assignment, packed: Packed, check_is_running: Callable[[], object]
) -> None:
    """`check_is_running` raises WrongState if the server has given up on the attempt. Nothing is published then."""
    from batchctl.runner.outputs import publisher  # Most servers never need it, and it loads much of the runner.

    request = await os_users.call_as(job.os_user, _unpack, launch, assignment, packed)
    try:
        check_is_running()
    except WrongState:
        await os_users.call_as(job.os_user, staging.discard, request["scratch"])
        raise
    if problem := await os_users.call_as(job.os_user, publisher.publish, request):
        raise WrongState(problem.removeprefix("cannot publish its output: "))


def append(spool: str, offset: int, data: bytes, umask: int) -> bool:
    """Writes a piece to a spool file. Returns False if the file lacks what comes before it."""
    _make_directory(os.path.dirname(spool), umask)
    with open(os.open(spool, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600), "wb") as file:
        if file.seek(0, os.SEEK_END) < offset:
            return False
        file.seek(offset)
        file.write(data)
        file.truncate()
    return True


def _unpack(launch: Launch, assignment: Assignment, packed: Packed) -> staging.Request:
    """Unpacks into a scratch directory, as if the task had written there. Returns the request that publishes it."""
    parent = os.path.dirname(assignment["output"])
    _make_directory(os.path.join(launch["output_dir"], parent), launch["umask"])
    output = staging.Staging(launch | {"umask": _OWN_UMASK}, assignment, "server", [])
    staging.discard(output.scratch)
    try:
        directory = os.path.dirname(output.prepare())
        prefix = os.fsencode(os.path.join(parent, ""))
        with opened(packed) as file:
            own = [one._replace(path=one.path[len(prefix) :]) for one in entries_in(file)]
            for entry, place in trees.lay_out(_checked([one for one in own if one.path]), directory):
                trees.save(entry, place, trees.take(file, entry.size))
    except BaseException:
        staging.discard(output.scratch)
        raise
    if isinstance(packed, str):
        os.unlink(packed)
    return output.request("publish")


def _checked(entries: list[trees.Entry]) -> Iterator[trees.Entry]:
    """Reads them as a tree again, which checks their paths as they are now."""
    return trees.read(io.BytesIO(b"".join(entry.record() for entry in entries)))


def _make_directory(path: str, umask: int) -> None:
    """Makes it and its parents, with the modes that the submitter's umask gives."""
    missing = []
    while not os.path.lexists(path):
        missing.append(path)
        path = os.path.dirname(path)
    for directory in reversed(missing):
        with suppress(FileExistsError):
            os.mkdir(directory)
            os.chmod(directory, stat.S_IMODE(os.stat(directory).st_mode) | 0o777 & ~umask)


@contextmanager
def opened(packed: Packed) -> Iterator[IO[bytes]]:
    with open(packed, "rb") if isinstance(packed, str) else io.BytesIO(packed) as file:
        try:
            yield file
        except trees.Damaged as error:
            raise WrongState(f"it arrived damaged: {error}.") from None


def entries_in(file: IO[bytes]) -> list[trees.Entry]:
    (length,) = TREE_LENGTH.unpack(file.read(TREE_LENGTH.size).ljust(TREE_LENGTH.size, b"\xff"))
    if length > _LARGEST_TREE:
        raise WrongState("it has too many files. Pack them with tar.")
    return list(trees.read(io.BytesIO(file.read(length))))
