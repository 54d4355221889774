"""Takes in the outputs that runners send: into the blob store for a client to download, or into a directory here.

An output arrives in pieces, which wait in a spool file until the last has come. Nothing of it is visible until it is
whole, and its attempt is found to be still on its node.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakValueDictionary

from msgspec import Struct, field

from batchctl import os_users, trees
from batchctl.app.commits.loop import CommitLoop
from batchctl.app.commits.watchers import Watchers
from batchctl.app.files import output_publishing
from batchctl.app.files.blobs import MOST_FOLLOWING, Blobs, owner_of, pieces_of, unknown_blob
from batchctl.core.model.principal import Principal
from batchctl.core.model.records import AttemptId, Job
from batchctl.core.model.transitions import TaskState
from batchctl.data.blob_store import Piece
from batchctl.errors import UserError, WrongState, quoted
from batchctl.provenance import SCRATCH_PREFIX
from batchctl.runner.protocol import Assignment, Launch
from batchctl.spec import checks
from batchctl.store.blobs import Output, in_steps, outputs_of
from batchctl.store.job_cache import JobCache
from batchctl.store.store import Store


class OutputPiece(NamedTuple):
    offset: int
    data: bytes
    is_last: bool


class _Spool(Struct):
    path: str
    os_user: str | None  # who writes it
    is_written: bool = False
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # A request may be sent again while it is being answered.


class _Arrival(Struct, eq=False):
    """One attempt's whole output, which waits to be stored as blobs."""

    outputs: list[Output]
    pieces: list[Piece]  # that are not stored yet
    error: UserError | None = None


class _Batch(Struct, weakref=True):
    arrivals: list[_Arrival] = []
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # Whoever holds it stores all that have arrived.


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
                has_ended = self._job_cache.job(job_id).state.is_final
                page = self._table.outputs_after(job_id, after)
                attempt_ids = {output.attempt_id for _, output in page}
                states = {attempt_id: self._state_of(attempt_id) for attempt_id in attempt_ids}
                ready = []
                must_wait = not page
                for sequence, output in page:
                    state = states[output.attempt_id]
                    if follow and not state.is_final:  # An output is stored just before its attempt ends.
                        must_wait = True
                        break
                    after = sequence
                    if state is TaskState.SUCCEEDED:
                        ready.append((sequence, output))
                if ready:
                    yield ready
                if not page and (has_ended or not follow):
                    return
                if must_wait:
                    await watch.changed()
                else:
                    await asyncio.sleep(0)

    def read(self, job_id: int, digests: Sequence[str], offset: int, by: Principal) -> AsyncIterator[bytes]:
        job = self._job_cache.job(job_id)
        by.check_may_read(job)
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
        piece: OutputPiece,
        check_is_running: Callable[[], object],
    ) -> bool:
        """Returns False if the pieces before this one are missing, as after a restart of the server."""
        attempt_id = AttemptId.parse(assignment["id"])
        goes_to_blobs = self._job_cache.submission(job.id).spec.store_outputs
        spool = self._spools.get(attempt_id)
        if spool is None:
            spool = self._new_spool(job, attempt_id, "" if goes_to_blobs else launch["output_dir"])

        async with spool.lock:
            is_only_piece = piece.offset == 0 and piece.is_last
            if not is_only_piece:
                if goes_to_blobs:
                    await self._blobs.check_fits(owner_of(job), piece.offset + len(piece.data))
                spool.is_written = True
                arguments = spool.path, piece.offset, piece.data, launch["umask"]
                if not await os_users.call_as(spool.os_user, output_publishing.append, *arguments):
                    return False
            if piece.is_last:
                packed = piece.data if is_only_piece else spool.path
                if goes_to_blobs:
                    await self._store(job, await self._unpack(job, attempt_id, assignment["output"], packed))
                else:
                    await output_publishing.publish(job, launch, assignment, packed, check_is_running)
        return True

    async def _unpack(
        self, job: Job, attempt_id: AttemptId, task_output: str, packed: output_publishing.Packed
    ) -> _Arrival:
        """The files of a large output are stored at once. Those of a small one are left in the result."""
        with output_publishing.opened(packed) as file:
            entries = await asyncio.to_thread(output_publishing.entries_in, file)
            files = (entry for entry in entries if entry.is_file)
            pieces = (piece for one in files for piece in pieces_of(one.content, one.size, trees.take(file, one.size)))
            if isinstance(packed, str):
                await self._blobs.write_from(owner_of(job), pieces, outputs_of(job.id))
            name = os.fsencode(task_output)
            part_count = sum(os.path.dirname(entry.name) == os.path.dirname(task_output) for entry in entries)
            # The directories above the output are not the task's own. Each would have a row for every task in it.
            own = (entry for entry in entries if not (entry.path.endswith(b"/") and name.startswith(entry.path)))
            outputs = [Output._make((*attempt_id, name, part_count, *entry)) for entry in own]
            return _Arrival(outputs, list(pieces))

    async def _store(self, job: Job, arrival: _Arrival) -> None:
        """The small outputs of a job that arrive together share their syncs and commits."""
        batch = self._batches.setdefault(job.id, _Batch())
        batch.arrivals.append(arrival)
        async with batch.lock:
            if arrival in batch.arrivals:  # Otherwise an earlier holder of the lock has stored it.
                taken = list(batch.arrivals)
                await self._store_together(job, taken)
                del batch.arrivals[: len(taken)]
        if arrival.error:
            raise arrival.error

    async def _store_together(self, job: Job, arrivals: list[_Arrival]) -> None:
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
                if (state := self._state_of(other.attempt_id)) is TaskState.SUCCEEDED or not state.is_final:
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
        cleaner = asyncio.create_task(self._remove_after_end(attempt_id, spool))
        self._cleaners.add(cleaner)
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
