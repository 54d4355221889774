"""Takes in the outputs that runners send: into the blob store for a client to download, or into a directory here.

An output arrives in pieces, as the length of its tree, the tree, and the contents of its files. All but the last piece
wait in a spool file. Nothing of it is visible until it is whole, and its attempt is found to be still on its node.
"""

import asyncio
import io
import os
import stat
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO
from weakref import WeakValueDictionary

from batchctl import os_users, trees
from batchctl.app.commits.loop import CommitLoop
from batchctl.app.commits.watchers import Watchers
from batchctl.app.files.blobs import MOST_FOLLOWING, Blobs, owner_of, pieces_of, unknown_blob
from batchctl.core.model.principal import Principal
from batchctl.core.model.records import AttemptId, Job
from batchctl.core.model.transitions import TaskState
from batchctl.data.blob_store import Piece
from batchctl.errors import UserError, WrongState, quoted
from batchctl.provenance import SCRATCH_PREFIX
from batchctl.runner.ipc.gateway import TREE_LENGTH
from batchctl.runner.outputs import publisher, staging
from batchctl.runner.protocol import Assignment, Launch
from batchctl.spec import checks
from batchctl.store.blobs import Output, in_steps, outputs_of
from batchctl.store.job_cache import JobCache
from batchctl.store.store import Store

_LARGEST_TREE = 256 * 1024 * 1024
_OWN_UMASK = 0o077  # The server's. Its threads share it, so nothing here may change it.


@dataclass(slots=True)
class _Spool:
    path: str
    os_user: str | None  # who writes it
    is_written: bool = False
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # A request may be sent again while it is being answered.


@dataclass(slots=True, eq=False)
class _Arrival:
    outputs: list[Output]
    pieces: list[Piece]  # that are not stored yet
    error: UserError | None = None


@dataclass(slots=True, weakref_slot=True)
class _Batch:
    arrivals: list[_Arrival] = field(default_factory=list)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # Its holder records all that have arrived.


class Outputs:
    def __init__(
        self, blobs: Blobs, store: Store, job_cache: JobCache, commits: CommitLoop, watchers: Watchers
    ) -> None:
        self._blobs = blobs
        self._table = store.blobs
        self._reader = store.reader
        self._job_cache = job_cache
        self._commits = commits
        self._watchers = watchers
        self._spools: dict[AttemptId, _Spool] = {}
        self._cleaners: set[asyncio.Task[None]] = set()
        self._batches: WeakValueDictionary[int, _Batch] = WeakValueDictionary()  # by job

    async def watch(
        self, job_id: int, after: int, by: Principal, *, follow: bool
    ) -> AsyncIterator[list[tuple[int, Output]]]:
        """Yields pages of the outputs of attempts that have succeeded, each with its sequence number."""
        by.check_may_read(self._job_cache.job(job_id))
        with self._watchers.watch(job_id) as watch:
            while True:
                has_ended, ready, is_waiting = self._job_cache.job(job_id).state.is_final, [], False
                page = self._table.outputs_after(job_id, after)
                states = {key: self._state_of(AttemptId(*key)) for key in {output[:3] for _, output in page}}
                for sequence, output in page:
                    # An output is stored just before its attempt ends.
                    if is_waiting := follow and not states[output[:3]].is_final:
                        break
                    after = sequence
                    ready += [(sequence, output)] if states[output[:3]] is TaskState.SUCCEEDED else []
                if ready:
                    yield ready
                if not page and (has_ended or not follow):
                    return
                await (watch.changed() if is_waiting or not page else asyncio.sleep(0))

    def read(self, job_id: int, digests: Sequence[str], offset: int, by: Principal) -> AsyncIterator[bytes]:
        by.check_may_read(job := self._job_cache.job(job_id))
        checks.check_count("followed_by", digests[1:], MOST_FOLLOWING)
        for digest in digests:
            if not self._table.holds(outputs_of(job_id), digest):
                raise unknown_blob(digest)
        return self._blobs.read(owner_of(job), digests, offset)

    async def receive(
        self,
        job: Job,
        launch: Launch,
        assignment: Assignment,
        piece: tuple[int, bytes, bool],
        check_is_running: Callable[[], object],
    ) -> bool:
        """`piece` is an offset, bytes, and whether they are the last. Returns False if the beginning is missing."""
        offset, data, is_last = piece
        attempt_id, is_blob = AttemptId.parse(assignment["id"]), self._job_cache.submission(job.id).spec.store_outputs
        spool = self._spools.get(attempt_id) or self._new_spool(
            job, attempt_id, "" if is_blob else launch["output_dir"]
        )
        async with spool.lock:
            if offset or not is_last:
                if is_blob:
                    await self._blobs.check_fits(owner_of(job), offset + len(data))
                spool.is_written = True
                if not await os_users.call_as(spool.os_user, _append, spool.path, offset, data, launch["umask"]):
                    return False
            if is_last:
                packed = spool.path if offset else data
                if is_blob:
                    await self._keep(job, attempt_id, assignment["output"], packed)
                else:
                    await _publish(job, launch, assignment, packed, check_is_running)
        return True

    async def _keep(self, job: Job, attempt_id: AttemptId, task_output: str, packed: str | bytes) -> None:
        """The small outputs of a job that arrive together share their syncs and commits."""
        with _opened(packed) as file:
            entries = await asyncio.to_thread(_entries_in, file)
            files = (entry for entry in entries if entry.is_file)
            pieces = (piece for one in files for piece in pieces_of(one.content, one.size, trees.take(file, one.size)))
            if isinstance(packed, str):
                await self._blobs.write_from(owner_of(job), pieces, outputs_of(job.id))
            name = os.fsencode(task_output)
            count = sum(os.path.dirname(entry.name) == os.path.dirname(task_output) for entry in entries)
            # The directories above the output are not the task's own. Each would have a row for every task in it.
            own = (entry for entry in entries if not (entry.path.endswith(b"/") and name.startswith(entry.path)))
            arrival = _Arrival([Output._make((*attempt_id, name, count, *entry)) for entry in own], list(pieces))
        batch = self._batches.setdefault(job.id, _Batch())
        batch.arrivals.append(arrival)
        async with batch.lock:
            if arrival in batch.arrivals:
                await self._record(job, taken := list(batch.arrivals))
                del batch.arrivals[: len(taken)]
        if arrival.error:
            raise arrival.error

    async def _record(self, job: Job, arrivals: list[_Arrival]) -> None:
        try:
            if pieces := [piece for arrival in arrivals for piece in arrival.pieces]:
                await self._blobs.write_from(owner_of(job), iter(pieces), outputs_of(job.id))
            for page in in_steps(await asyncio.to_thread(self._without_collisions, job.id, arrivals)):
                await self._commits.write(self._table.add_outputs, page)
        except UserError as error:
            for arrival in arrivals:
                arrival.error = error

    def _without_collisions(self, job_id: int, arrivals: list[_Arrival]) -> list[Output]:
        """An arrival gets an error if another task has something else at one of its paths."""
        first_at: dict[bytes, Output] = {}
        for paths in in_steps({one.path.rstrip(b"/") for arrival in arrivals for one in arrival.outputs}):
            for other in self._table.outputs_at(job_id, [*paths, *(path + b"/" for path in paths)]):
                if (state := self._state_of(AttemptId(*other[:3]))) is TaskState.SUCCEEDED or not state.is_final:
                    first_at.setdefault(other.path.rstrip(b"/"), other)
        for arrival in arrivals:
            for own in arrival.outputs:
                other = first_at.get(own.path.rstrip(b"/"), own)
                if other.task_index != own.task_index and other.content != own.content:
                    problem = f"task {other.task_index} has written {quoted(os.fsdecode(own.path))} too"
                    arrival.error = WrongState(f'{problem}. Give each its own name, such as "$BATCH_OUTPUT.EXT".')
            if not arrival.error:
                first_at.update((own.path.rstrip(b"/"), own) for own in arrival.outputs)
        return [one for arrival in arrivals if not arrival.error for one in arrival.outputs]

    def _state_of(self, attempt_id: AttemptId) -> TaskState:
        attempts = self._reader.task_attempts(attempt_id.job_id, attempt_id.task_index)
        return next((one.state for one in attempts if one.id == attempt_id), TaskState.CANCELLED)

    def _new_spool(self, job: Job, attempt_id: AttemptId, output_dir: str) -> _Spool:
        """It lies where the output is going, and is removed when the attempt has ended."""
        name = f"{SCRATCH_PREFIX}arriving-{attempt_id}"
        if output_dir:
            spool = _Spool(f"{output_dir}/{name}", job.os_user)
        else:
            spool = _Spool(str(self._blobs.files.spool(name)), None)
        self._spools[attempt_id] = spool
        self._cleaners.add(cleaner := asyncio.create_task(self._remove_after_end(attempt_id, spool)))
        cleaner.add_done_callback(self._cleaners.discard)
        return spool

    async def _remove_after_end(self, attempt_id: AttemptId, spool: _Spool) -> None:
        # A server that is stopping has no more threads, which is a RuntimeError.
        with self._watchers.watch(attempt_id[:2]) as watch, suppress(UserError, OSError, RuntimeError):
            while self._commits.state.attempt_on_node(attempt_id):
                await watch.changed()
            async with spool.lock:
                del self._spools[attempt_id]
                if spool.is_written:
                    await os_users.call_as(spool.os_user, os.unlink, spool.path)


async def _publish(
    job: Job, launch: Launch, assignment: Assignment, packed: str | bytes, check_is_running: Callable[[], object]
) -> None:
    request = await os_users.call_as(job.os_user, _unpack, launch, assignment, packed)
    try:
        check_is_running()
    except WrongState:
        await os_users.call_as(job.os_user, staging.discard, request["scratch"])
        raise
    if problem := await os_users.call_as(job.os_user, publisher.publish, request):
        raise WrongState(problem.removeprefix("cannot publish its output: "))


def _append(spool: str, offset: int, data: bytes, umask: int) -> bool:
    _make_directory(os.path.dirname(spool), umask)
    with open(os.open(spool, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600), "wb") as file:
        if file.seek(0, os.SEEK_END) < offset:
            return False
        file.seek(offset)
        file.write(data)
        file.truncate()
    return True


def _unpack(launch: Launch, assignment: Assignment, packed: str | bytes) -> staging.Request:
    """Into a scratch directory, as if the task had written there. Returns the request that publishes it."""
    parent = os.path.dirname(assignment["output"])
    _make_directory(os.path.join(launch["output_dir"], parent), launch["umask"])
    output = staging.Staging(launch | {"umask": _OWN_UMASK}, assignment, "server", [])
    staging.discard(output.scratch)
    try:
        directory, start = os.path.dirname(output.prepare()), os.fsencode(os.path.join(parent, ""))
        with _opened(packed) as file:
            own = [one._replace(path=one.path[len(start) :]) for one in _entries_in(file)]
            for entry, place in trees.lay_out(_checked([one for one in own if one.path]), directory):
                trees.save(entry, place, trees.take(file, entry.size))
    except BaseException:
        staging.discard(output.scratch)
        raise
    if isinstance(packed, str):
        os.unlink(packed)
    return output.request("publish")


def _checked(entries: list[trees.Entry]) -> Iterator[trees.Entry]:
    return trees.read(io.BytesIO(b"".join(entry.record() for entry in entries)))


def _make_directory(path: str, umask: int) -> None:
    """With the modes that the submitter's umask gives."""
    missing = []
    while not os.path.lexists(path):
        missing.append(path)
        path = os.path.dirname(path)
    for directory in reversed(missing):
        with suppress(FileExistsError):
            os.mkdir(directory)
            os.chmod(directory, stat.S_IMODE(os.stat(directory).st_mode) | 0o777 & ~umask)


@contextmanager
def _opened(packed: str | bytes) -> Iterator[IO[bytes]]:
    with open(packed, "rb") if isinstance(packed, str) else io.BytesIO(packed) as file:
        try:
            yield file
        except trees.Damaged as error:
            raise WrongState(f"it arrived damaged: {error}.") from None


def _entries_in(file: IO[bytes]) -> list[trees.Entry]:
    (length,) = TREE_LENGTH.unpack(file.read(TREE_LENGTH.size).ljust(TREE_LENGTH.size, b"\xff"))
    if length > _LARGEST_TREE:
        raise WrongState("it has too many files. Pack them with tar.")
    return list(trees.read(io.BytesIO(file.read(length))))
