"""Answers what the transfers of runners ask for. `batchctl.runner.transfers.server` sends those requests.

A runner may be any user's, and a node may have been cut off and given up on. So each request is checked: it must name
an attempt that is on a node now, and gets only what belongs to that attempt's job.
"""

import asyncio
import logging
import os
import stat
from contextlib import AsyncExitStack, suppress
from typing import Any, NamedTuple

from batchctl import os_users, trees
from batchctl.app.cancellation import uninterrupted
from batchctl.app.commits.loop import CommitLoop
from batchctl.app.commits.watchers import Watchers, end_of
from batchctl.app.config.settings import Settings
from batchctl.app.files.blobs import Blobs, owner_of, pieces_of
from batchctl.app.files.outputs import OutputPiece, Outputs
from batchctl.app.files.snapshots import Snapshots
from batchctl.app.launching import task_values
from batchctl.app.launching.launches import Launches
from batchctl.core.model.principal import Principal
from batchctl.core.model.records import Attempt, AttemptId, Job
from batchctl.engines.gateway import UNAVAILABLE, Message
from batchctl.engines.messages import start_message
from batchctl.errors import Forbidden, NotFound, Unavailable, UserError, WrongState, quoted
from batchctl.home import Home
from batchctl.runner.files import lies_in
from batchctl.runner.ipc.gateway import MOST_RANGES, TRANSFER_SIZE
from batchctl.runner.protocol import LogLimits
from batchctl.spec import checks
from batchctl.spec.spec import JobSpec
from batchctl.store.blobs import calls_of
from batchctl.store.job_cache import JobCache
from batchctl.store.store import Store

logger = logging.getLogger(__name__)
_MOST_PATHS = 100


class _Requester(NamedTuple):
    """The attempt on whose behalf a runner asks."""

    job: Job
    spec: JobSpec
    attempt: Attempt

    @property
    def owner(self) -> str:
        return owner_of(self.job)


class Transfers:
    def __init__(
        self,
        home: Home,
        store: Store,
        blobs: Blobs,
        outputs: Outputs,
        snapshots: Snapshots,
        job_cache: JobCache,
        commits: CommitLoop,
        launches: Launches,
        watchers: Watchers,
    ) -> None:
        self._home = str(home.path)
        self._reader = store.reader
        self._blobs = blobs
        self._outputs = outputs
        self._snapshots = snapshots
        self._job_cache = job_cache
        self._commits = commits
        self._launches = launches
        self._watchers = watchers
        self._trimmers: dict[int, asyncio.Task[None]] = {}  # by job
        # By job: the hash of a tree, and the task that pins it.
        self._new_snapshots: dict[int, tuple[asyncio.Future[str | None], asyncio.Task[None]]] = {}

    async def answer(self, message: Message, os_user: str | None) -> Message:
        """`os_user` is the runner's. None is the server's own, or a node's, which may run anybody's tasks."""
        request, data = message
        try:
            requester = self._requester(AttemptId.parse(request["id"]), os_user)
            return await self._answer(requester, request, data)
        except Unavailable:
            return UNAVAILABLE
        except UserError as error:
            return {"error": error.problem}, b""
        except OSError as error:
            place = f"{quoted(os.fsdecode(error.filename))} on the server" if error.filename else "the server"
            return {"error": f"{place}: {error.strerror}"}, b""
        except Exception:
            if (task := asyncio.current_task()) and task.cancelling():  # The server is stopping.
                return UNAVAILABLE
            logger.exception("internal error; a transfer fails")
            return {"error": "the server had an error, which its log shows"}, b""

    async def _answer(self, requester: _Requester, request: dict[str, Any], data: bytes) -> Message:
        os_user = requester.job.os_user
        match request:
            case {"type": "workdir"}:
                return await self._workdir(requester), b""
            case {"type": "uploaded_input", "path": str(path)} if requester.spec.input_tree:
                return await self._uploaded_input(requester.spec.input_tree, path), b""
            case {"type": "read", "ranges": list(ranges)} if len(ranges) <= MOST_RANGES:
                return {}, await self._read_blobs(requester, list(map(tuple, ranges)))
            case {"type": "store", "sha256": str(digest)} if requester.job.is_internal:
                pieces = pieces_of(digest, len(data), [data])
                await self._blobs.write_from(requester.owner, pieces, calls_of(requester.job.id))
                return {}, b""
            case {"type": "verify", "sha256": str(digest)}:
                self._blobs.sizes(requester.owner, [digest])  # This raises unless the blob is the owner's.
                await self._blobs.collector.remove_if_damaged(digest)
                return {}, b""
            case {"type": "look", "path": str(path)}:
                return {"exists": await os_users.call_as(os_user, os.path.lexists, path)}, b""
            case {"type": "input"}:
                return await os_users.call_as(os_user, _describe_input, self._input_of(requester), self._home), b""
            case {"type": "read_input", "offset": int(offset), "stamp": list(stamp)}:
                path = self._input_of(requester)
                return {}, await os_users.call_as(os_user, _read_input, path, self._home, offset, stamp)
            case {"type": "output", "offset": int(offset), "is_last": bool(is_last)} if requester.spec.output_dir:
                return {"fits": await self._receive_output(requester, OutputPiece(offset, data, is_last))}, b""
        raise WrongState("the server does not understand the request.")

    def _requester(self, attempt_id: AttemptId, os_user: str | None) -> _Requester:
        if not self._commits.is_writable:  # Its memory will be reloaded.
            raise Unavailable
        attempt = self._attempt(attempt_id)
        job = self._commits.state.live[attempt_id.job_id].job
        if os_user not in (None, job.os_user):
            raise Forbidden("it runs in a worker of another OS user, who may not read its files.")
        return _Requester(job, self._job_cache.submission(job.id).spec, attempt)

    def _attempt(self, attempt_id: AttemptId) -> Attempt:
        if attempt := self._commits.state.attempt_on_node(attempt_id):
            return attempt
        raise WrongState("the server has given up on this attempt.")

    async def _workdir(self, requester: _Requester) -> dict[str, Any]:
        """The hash and the size of the tree that the runner is to lay out as the working directory."""
        job, spec = requester.job, requester.spec
        top = spec.workdir_tree or spec.snapshot or ""
        if spec.snapshot and (spec.policy.after or spec.expand_at_start):
            if job.id not in self._new_snapshots:
                tree = asyncio.Future[str | None]()
                self._new_snapshots[job.id] = tree, asyncio.create_task(self._retake_snapshot(requester, tree))
            tree, _ = self._new_snapshots[job.id]
            if retaken := await uninterrupted(tree):
                top = retaken
        if archive := await asyncio.to_thread(self._reader.snapshot, top):  # as format 1 stored one
            top = await self._snapshots.convert(requester.owner, archive)

        launch, _ = self._launches.build(job, [requester.attempt], is_pinned=False)
        transfer = launch["transfer"]
        if transfer and transfer["directory"] and job.id not in self._trimmers:
            self._trimmers[job.id] = asyncio.create_task(self._trim_after_end(job, transfer["directory"]))
        return {"sha256": top, "size": self._blobs.sizes(requester.owner, [top])[top]}

    async def _retake_snapshot(self, requester: _Requester, tree: asyncio.Future[str | None]) -> None:
        """Takes a new snapshot for a job that has waited for others, and keeps it until the job ends.

        The job may read what those others have published in its working directory since it was submitted.
        """
        async with AsyncExitStack() as pins:
            try:
                tree.set_result(await self._snapshots.take(requester.spec, {}, requester.job, pins))
            except Exception as error:  # With the old snapshot, the job would silently miss those files.
                tree.set_exception(error)
            with suppress(UserError):
                await self._wait_for_end(requester.job)
        del self._new_snapshots[requester.job.id]

    async def _wait_for_end(self, job: Job) -> None:
        with self._watchers.watch(end_of(job.id)) as watch:
            while job.id in self._commits.state.live:
                await watch.changed()

    async def _trim_after_end(self, job: Job, directory: str) -> None:
        """Removes the files of its upload that the job has not changed. They would stay for as long as its logs."""
        from batchctl.runner.transfers.directories import remove_unchanged  # Only jobs with an upload need it.

        with suppress(UserError, RuntimeError):  # The second comes from a server that is stopping, and has no threads.
            await self._wait_for_end(job)
            await os_users.call_as(job.os_user, remove_unchanged, directory)
        del self._trimmers[job.id]

    async def _uploaded_input(self, top: str, path: str) -> dict[str, Any]:
        def find() -> trees.Entry | None:
            with self._blobs.files.path(top).open("rb") as tree:
                return trees.find(tree, os.fsencode(path).lstrip(b"/"))

        if not ((entry := await asyncio.to_thread(find)) and entry.is_file):
            raise NotFound("it is no file of the job's input_tree.")
        return {"sha256": entry.content, "size": entry.size, "mode": entry.mode}

    async def _read_blobs(self, requester: _Requester, ranges: list[Any]) -> bytes:
        sizes = self._blobs.sizes(requester.owner, {digest for digest, _, _ in ranges})
        are_within = all(0 <= offset <= offset + length <= sizes[digest] for digest, offset, length in ranges)
        if not are_within or sum(length for _, _, length in ranges) > TRANSFER_SIZE:
            raise WrongState("its tree gives a file the wrong size.")
        return await self._blobs.read_ranges(ranges)

    def _input_of(self, requester: _Requester) -> str:
        index = requester.attempt.id.task_index
        return task_values.of_task(requester.spec, index, self._job_cache.list_entry).input or ""

    async def _receive_output(self, requester: _Requester, piece: OutputPiece) -> bool:
        launch, assignments = self._launches.build(requester.job, [requester.attempt], is_pinned=False)
        [assignment] = start_message(launch, assignments, LogLimits(cap=0, disk_floor=0))["assignments"]
        return await self._outputs.receive(
            requester.job, launch, assignment, piece, lambda: self._attempt(requester.attempt.id)
        )


async def inodes_of(paths: list[str], by: Principal, settings: Settings) -> dict[str, int | None]:
    """None for a path that the caller's jobs would not find. Those that the nodes share are left out."""
    checks.check_count("paths", paths, _MOST_PATHS)
    own = [path for path in paths if not any(lies_in(shared, path) for shared in settings.shared_paths)]
    return await os_users.call_as(by.os_user, _inodes, own)


def _inodes(paths: list[str]) -> dict[str, int | None]:
    found: dict[str, int | None] = dict.fromkeys(paths)
    for path in paths:
        with suppress(OSError, ValueError):
            found[path] = os.stat(path).st_ino
    return found


def _describe_input(path: str, home: str) -> dict[str, Any]:
    """The home holds everybody's secrets, so nothing in it travels."""
    if not os.path.exists(path):
        return {"kind": "none"}
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode) or lies_in(os.path.realpath(home), os.path.realpath(path)):
        return {"kind": "other"}
    times = {"mtime_ns": status.st_mtime_ns, "ctime_ns": status.st_ctime_ns}
    return {"kind": "file", "size": status.st_size, "mode": status.st_mode, "inode": status.st_ino, **times}


def _read_input(path: str, home: str, offset: int, stamp: list[int]) -> bytes:
    found = _describe_input(path, home)
    if [found.get("size"), found.get("mtime_ns")] != stamp:
        raise WrongState("it has changed on the server meanwhile.")
    return b"".join(trees.pieces_of(path, offset, offset + TRANSFER_SIZE))
